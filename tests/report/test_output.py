import io
import math
import re
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import pytest
from rich.console import Console

from rlhf.core.errors import StorageError
from rlhf.reports.diagnose import diagnose
from rlhf.reports.page import write_page
from rlhf.reports.terminal import print_verdict, printable
from tests.report.logs import event, metrics, write_run

MARKUP = '<script>alert(1)</script>"><img src=x> [bold red]hi[/nope] :smile: {{ 7*7 }} $\\no{$'
HOSTILE = f"{MARKUP} \x1b[2J\x07\u202e\ud800"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        write_page(diagnose(folder), folder / "report.html")
        self.html = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def line_heights(html):
    """The points of the plotted lines, as shares of their plot's height from the top."""
    lines = re.findall(r'<path d="([^"]*)" style="fill: none; stroke: var\(--blue', html)
    height = re.search(r'viewBox="0 0 \S+ (\S+)"', html)
    return [float(y) / float(height[1]) for line in lines for y in re.findall(r"[ML] \S+ (\S+)", line)]


@pytest.fixture
def hostile_run(tmp_path):
    return write_run(
        tmp_path,
        metrics(20, lambda step: {f"reward/{HOSTILE}": 1.0}),
        events=[event(5, HOSTILE, HOSTILE, HOSTILE)],
        samples=[{"step": 1, "prompt": HOSTILE, "answer": HOSTILE, "reward": None}],
        status="stopped",
        message=HOSTILE,
    )


def test_user_text_stays_text_in_the_page(hostile_run):
    page = Page(hostile_run)
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.text.count(MARKUP) >= 6
    assert not set("\x1b\x07\u202e") & set(page.html)


def test_user_text_stays_text_in_the_terminal(hostile_run):
    output = io.StringIO()
    print_verdict(diagnose(hostile_run), Console(file=output, width=300, color_system=None))
    assert output.getvalue().startswith(f"Degenerate. {MARKUP} \\x1b[2J")
    assert output.getvalue().count(MARKUP) == 3
    assert "\x1b" not in output.getvalue()


def test_printable_keeps_ordinary_text():
    assert printable("a\tb\n日本語 👩‍🔬") == "a\tb\n日本語 👩‍🔬"
    assert printable("\x1b]0;x\x07\r\x9b") == r"\x1b]0;x\x07\r\x9b"


def test_the_page_has_the_verdict_then_plots_events_and_answers(tmp_path):
    samples = [
        {"step": step, "prompt": "Hi", "answer": f"answer {step}.", "reward": 1} for step in range(1, 101)
    ]
    write_run(tmp_path, metrics(100), events=[event(60, "rollback")], samples=samples, status="completed")
    page = Page(tmp_path)
    order = ["<h1>Healthy, with findings", 'id="plots"', 'id="events"', "answer 1.", "answer 100."]
    assert sorted(order, key=page.html.index) == order
    assert page.html.count("fill: none; stroke: var(--violet)") == page.tags.count("svg") == 6
    assert "▼ rollback" in page.text
    assert "starting model 40" in page.text
    assert "shortest allowed 8" in page.text
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("count", [0, 1, 70])
@pytest.mark.parametrize("value", [None, 0.0, -3.0, 1e308, 1e-320, math.nan, math.inf])
def test_odd_figures_are_drawn_inside_the_frame(tmp_path, count, value):
    rows = metrics(count, lambda step: dict.fromkeys(("reward", "kl", "empty_share", "critic_loss"), value))
    page = Page(write_run(tmp_path, rows, events=[]))
    assert bool(line_heights(page.html)) == bool(count)
    assert all(0 < height < 1 for height in line_heights(page.html))


def test_a_long_run_gives_a_small_page_that_keeps_its_spike_and_last_answer(tmp_path):
    rows = [{"step": step, "kl": 1e6 if step == 54_321 else 1.0} for step in range(1, 100_001)]
    samples = [{"step": step, "prompt": "p" * 900, "answer": f"answer {step}."} for step in range(1, 5001)]
    page = Page(write_run(tmp_path, rows, events=[], samples=samples, status="completed"))
    assert len(page.html) < 100_000
    assert "answer 1." in page.text
    assert "answer 5000." in page.text
    assert "logarithmic scale" in page.text
    band, offset = re.search(r' d="([^"]*)"/>\s*</defs>\s*<g[^>]*>\s*<use[^>]* y="(\S+)"', page.html).groups()
    peak = min(map(float, re.findall(r"L \S+ (\S+)", band))) + float(offset)
    assert peak / float(offset) == pytest.approx(0.07, abs=0.01)  # the top of the frame


def test_plots_take_the_pages_colours_whatever_the_users_matplotlib_settings(tmp_path):
    plain = Page(write_run(tmp_path, metrics(100), events=[event(60, "warn")])).html
    assert not re.search("(fill|stroke): #", plain)
    with matplotlib.rc_context({"text.usetex": True, "axes.grid": True}):
        assert Page(tmp_path).html == plain


def test_a_page_that_cannot_be_written_is_a_clear_error(tmp_path):
    with pytest.raises(StorageError, match="cannot be written"):
        write_page(diagnose(write_run(tmp_path, metrics(2))), tmp_path / "absent" / "report.html")


def test_importing_the_report_loads_neither_torch_nor_matplotlib():
    code = "import sys, rlhf.reports.diagnose, rlhf.reports.page; print(*sys.modules)"
    assert not {"torch", "matplotlib"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_backticks_in_a_message_become_code_and_an_answers_stay(tmp_path):
    advice = "Run `rlhf check <b>`."
    events = [event(5, "stop", message=advice)]
    samples = [{"step": 1, "answer": "Type `ls`."}]
    page = Page(
        write_run(tmp_path, metrics(9), events=events, samples=samples, status="stopped", message=advice)
    )
    assert page.html.count("<code>rlhf check &lt;b&gt;</code>") == 3
    assert re.findall("`.*", page.text) == ["`ls`."]
