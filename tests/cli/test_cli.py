import io
import json
import sys

import pytest
from rich.console import Console
from typer.testing import CliRunner

from docs import make_config_page
from rlhf.cli.commands import app
from rlhf.config import load_config
from rlhf.display.progress import TerminalObserver
from rlhf.display.tables import quote
from rlhf.engine.device import Device
from rlhf.engine.start import choose_dtype
from tests.helpers import ROOT, config_file, function, rows, run
from tests.processes import Command


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def test_help_answers_without_torch():
    done = run(sys.executable, "-X", "importtime", "-m", "rlhf", "--help")
    assert done.returncode == 0 and "check" in done.stdout
    assert " torch" not in done.stderr


def test_from_a_csv_and_a_function_to_a_model_its_evaluation_and_its_report(world, tmp_path, monkeypatch):
    lines = [
        f'"\n\nHuman: How do I fix my {thing}?\n\nAssistant:";{thing}'
        for thing in ("bike", "boat", "rug", "tent")
    ]
    (tmp_path / "prompts.csv").write_text("Prompt;topic\n" + "\n".join(lines))
    (tmp_path / "mine.py").write_text(
        "def score(completions, topic):\n    print('chatter')\n"
        "    return [len(set(c.split()) - {t}) for c, t in zip(completions, topic)]"
    )
    (tmp_path / "run.yaml").write_text(
        f"output_dir: out\nactor: {{model: {world / 'actor'}, learning_rate: 1e-5}}\n"
        "reward: {function: 'mine.py:score'}\ndata: {path: prompts.csv}\n"
    )
    monkeypatch.chdir(tmp_path)
    with Command(tmp_path / "log", "train", "run.yaml", "train.steps=2") as trained:
        assert trained.status() == 0, trained.output
    assert (
        "step 2/2  reward" in trained.output and "Before" in trained.output and "\x1b" not in trained.output
    )

    evaluated = invoke("eval", tmp_path / "out", "--json", "--answers", 32)
    evaluation = json.loads(evaluated.stdout)
    assert (evaluated.exit_code, evaluation["findings"], evaluation["held_out"]) == (0, [], True)
    assert evaluation["win_rate"] == pytest.approx(0.5, abs=0.1) and abs(evaluation["kl"]) < 0.1
    (tmp_path / "out" / "report.html").unlink()
    reported = invoke("report", tmp_path / "out", "--json")
    assert (reported.exit_code, json.loads(reported.stdout)["findings"]) == (0, [])
    assert (tmp_path / "out" / "report.html").exists()


def test_a_ruined_run_exits_3_from_train_eval_and_report(world, tmp_path):
    ruinous = ("guards.enabled=false", "actor.learning_rate=0.1", "generation.min_answer_tokens=0")
    assert invoke("train", config_file(world, tmp_path / "run", *ruinous)).exit_code == 3
    assert len(rows(tmp_path / "run")) == 3
    for command in ("eval", "report"):
        done = invoke(command, tmp_path / "run", "--json")
        assert done.exit_code == 3
        assert list(json.loads(done.stdout)["findings"][0]) == ["kind", "step", "message"]


def test_check_passes_a_sane_reward_and_flags_one_for_silence(world, tmp_path):
    config = config_file(world, tmp_path / "run", "guards.probe_answers=64")
    sane = invoke("check", config, "--json")
    assert (sane.exit_code, json.loads(sane.stdout)["findings"]) == (0, [])
    assert json.loads(sane.stdout)["reward"]["offset"] == pytest.approx(-11.5, abs=0.5)
    silent = invoke("check", config, function("silence"))
    assert silent.exit_code == 3
    assert "reward_prefers_degenerate" in silent.stdout and "correlation with length -1.00" in " ".join(
        silent.stdout.split()
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "did you mean 'steps'"),
        ("train.steps=many", "train.steps: Input should be a valid integer"),
        ("actor.learning_rate=nan", "finite number"),
        ("steps", "key.path=value"),
        ("generation.temperature=0", "greedy"),
        ("generation.min_answer_tokens=99", "above generation.max_answer_tokens"),
        ("generation.stop_tokens=['two words']", "not one token"),
        ("actor.model=./nowhere", "'./nowhere' is not a folder"),
        ("actor.model=not a hub id", "Cannot load the model 'not a hub id'"),
        ("data.path=nowhere.jsonl", "nowhere.jsonl"),
        ("reward.function=nowhere.py:score", "nowhere.py"),
        ("reward.model=null", "set one of model, function and url"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(world, tmp_path, override, message):
    done = invoke("train", config_file(world, tmp_path / "run"), override)
    assert done.exit_code == 2
    assert message in done.stderr and done.stderr.count("error:") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_config_reads_alike_however_it_was_saved(tmp_path, encoding):
    text = "# Réglages de l'été\r\nactor:\r\n\tmodel:\xa0a/b\r\n\tlearning_rate: 1e-5\r\n"
    text += "reward: {model: r}\r\ndata: {path: d}\r\nkl:\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "c.yaml", ["output_dir=run #2", "kl.target=null"])
    assert (config.actor.model, config.actor.learning_rate, config.output_dir, config.kl.target) == (
        "a/b",
        1e-5,
        "run #2",
        None,
    )


def test_a_key_set_twice_is_refused_with_its_line(tmp_path):
    (tmp_path / "c.yaml").write_text("train: {steps: 1}\ntrain: {batch_size: 2}\n")
    assert "line 2: 'train' is set twice" in invoke("train", tmp_path / "c.yaml").stderr


@pytest.mark.parametrize("name", ["quickstart", "chat-135m", "grpo-135m"])
def test_shipped_configs_find_their_files_from_any_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert load_config(ROOT / "configs" / f"{name}.yaml").data.path.startswith(str(ROOT.resolve()))


def test_the_opt_config_holds_the_reports_settings():
    config = load_config(ROOT / "configs" / "opt-1.3b.yaml")
    assert (config.actor_learning_rate, config.critic_learning_rate, config.train.batch_size) == (
        9.65e-6,
        5e-6,
        4,
    )


def test_users_text_stays_text_in_the_terminal():
    console = Console(file=io.StringIO(), force_terminal=True, no_color=True)
    console.print(quote("[bold]x[/nothing] \x1b[2J"))
    TerminalObserver(console).note("[/red] \x1b]0;title\x07", "")
    assert console.file.getvalue() == "[bold]x[/nothing] \\x1b[2J\n[/red] \\x1b]0;title\\x07\n"


@pytest.mark.parametrize(
    ("wanted", "device", "chosen", "said"),
    [
        ("auto", Device("cpu"), "fp32", False),
        ("auto", Device("cuda", "V100", (7, 0)), "fp16", False),
        ("auto", Device("cuda", "A100", (8, 0)), "bf16", False),
        ("bf16", Device("cuda", "V100", (7, 0)), "fp16", True),
        ("fp16", Device("cpu"), "fp32", True),
    ],
)
def test_a_type_the_device_lacks_is_corrected_aloud(wanted, device, chosen, said):
    dtype, notes = choose_dtype(wanted, device, supports_fp16=device.kind == "cuda")
    assert (dtype, bool(notes)) == (chosen, said)


def test_the_config_page_matches_the_schema():
    assert make_config_page.PAGE.read_text(encoding="utf-8") == make_config_page.render()
