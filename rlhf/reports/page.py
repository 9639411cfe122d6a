"""The diagnosis as one self-contained HTML page."""

import contextlib
import os
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from rlhf.core.errors import StorageError, first_line
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.log import Log, Sample
from rlhf.reports.plots import draw_plots, marked_steps
from rlhf.reports.terminal import printable

MAX_LISTED = 200
SAMPLE_STEPS = 10
SAMPLES_A_STEP = 4
TREND_ROWS = 10
TRENDS = {"reward": "Reward", "kl": "KL", "answer_tokens": "Answer tokens", "loss": "Loss"}

Item = TypeVar("Item")


def write_page(diagnosis: Diagnosis, destination: Path) -> None:
    page = _render(diagnosis)
    draft = destination.with_name(f".{destination.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(page, encoding="utf-8")
        draft.replace(destination)
    except OSError as error:
        raise StorageError(
            f"{destination} cannot be written: {error.strerror or first_line(error)}"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _render(diagnosis: Diagnosis) -> str:
    environment = Environment(
        loader=PackageLoader("rlhf.reports", ""),
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _prose
    log = diagnosis.log
    return environment.get_template("page.html.j2").render(
        diagnosis=diagnosis,
        log=log,
        name=log.path.resolve().name,
        facts=_facts(log),
        findings=_ends(diagnosis.findings),
        plots=draw_plots(diagnosis),
        actions=marked_steps(diagnosis),
        events=_ends(log.events),
        samples=_over_time(log.samples),
    )


def _inert(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(message: str) -> Markup:
    """What a message puts between backticks is set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(message)))))


def _ends(items: Sequence[Item]) -> Sequence[Item]:
    return items if len(items) <= MAX_LISTED else [*items[: MAX_LISTED // 2], *items[-MAX_LISTED // 2 :]]


def _over_time(samples: Sequence[Sample]) -> list[Sample]:
    steps = [list(same) for _, same in groupby(samples, lambda sample: sample.step)]
    places = {place * (len(steps) - 1) // (SAMPLE_STEPS - 1) for place in range(SAMPLE_STEPS)}
    return [sample for place in sorted(places) if steps for sample in steps[place][:SAMPLES_A_STEP]]


def _facts(log: Log) -> list[tuple[str, str]]:
    facts = [(f"Last {log.step_name}", f"{log.rows[-1].step:,}")] if log.rows else []
    if log.ending:
        facts.append(("Status", log.ending.status))
        if log.ending.exported_step is not None:
            facts.append(("Exported step", f"{log.ending.exported_step:,}"))
    for name, label in TRENDS.items():
        # A logged loss is an average already, and one spike would swamp its neighbours.
        size = 1 if name == "loss" else min(TREND_ROWS, len(log.rows) // 10 + 1)
        first, last = (
            [row.values[name] for row in rows if name in row.values]
            for rows in (log.rows[:size], log.rows[-size:])
        )
        if first and last:
            change = [f"{sum(values) / len(values):.3g}" for values in (first, last)]
            facts.append((label, " → ".join(change) if len(log.rows) > 1 else change[0]))
    return facts
