"""A diagnosis, or a comparison, as one self-contained HTML page."""

import contextlib
import os
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from rlhf.core.countdown import clock
from rlhf.core.errors import StorageError, first_line
from rlhf.reports.comparison import Comparison
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.log import Log, Sample
from rlhf.reports.onsets import habits_with_onsets
from rlhf.reports.outcome import Evaluation, before_and_after, gain_of, prompts_of, reward_rows
from rlhf.reports.overlays import RUN_COLOURS, draw_overlays
from rlhf.reports.plots import draw_plots, marked_steps
from rlhf.reports.terminal import printable

MAX_LISTED = 200
SAMPLE_STEPS = 10
SAMPLES_A_STEP = 4
TREND_ROWS = 10
TRENDS = {"reward": "Reward", "kl": "KL", "answer_tokens": "Answer tokens", "loss": "Loss"}

Item = TypeVar("Item")


def write_page(diagnosis: Diagnosis, destination: Path) -> None:
    log, evaluation = diagnosis.log, diagnosis.log.evaluation
    page = _template("page.html.j2").render(
        diagnosis=diagnosis,
        log=log,
        name=log.path.resolve().name,
        trained=_what_was_trained(log),
        facts=_facts(log),
        rewards=reward_rows(evaluation or {}),
        habits=habits_with_onsets(log),
        gain=evaluation and gain_of(evaluation),
        prompts=evaluation and prompts_of(evaluation),
        examples=_ranked_examples(evaluation or {}),
        measured=evaluation and before_and_after(evaluation),
        findings=_ends(diagnosis.findings),
        plots=draw_plots(diagnosis),
        actions=marked_steps(diagnosis),
        events=_ends(log.events),
        samples=_over_time(log.samples),
    )
    _write(page, destination)


def write_comparison(comparison: Comparison, destination: Path) -> None:
    plots = draw_overlays([run.log for run in comparison.runs.values()])
    page = _template("comparison.html.j2").render(comparison=comparison, plots=plots, colours=RUN_COLOURS)
    _write(page, destination)


def _write(page: str, destination: Path) -> None:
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


def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("rlhf.reports", ""),
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _prose
    return environment.get_template(name)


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


def _ranked_examples(evaluation: Evaluation) -> list[tuple[str, dict[str, Any]]]:
    extremes = evaluation.get("extremes", {})
    usual = [("", example) for example in evaluation.get("examples", ()) if example not in extremes.values()]
    return [*usual, *extremes.items()]


def _what_was_trained(log: Log) -> list[str]:
    """The model and the algorithm, where the log has its settings."""
    task, actor = log.settings.get("task", "rl"), log.settings.get("actor")
    if not (isinstance(actor, dict) and isinstance(model := actor.get("model"), str)):
        return []
    method = {"sft": "fine-tuning", "reward": "reward model"}.get(str(task))
    return [model, method or str(log.settings.get("algorithm", "ppo")).upper()]


def _facts(log: Log) -> list[tuple[str, str]]:
    facts = [(f"Last {log.step_name}", f"{log.rows[-1].step:,}")] if log.rows else []
    if log.ending:
        if log.ending.is_blend:
            facts.append(("Exported", log.ending.exported))
        elif log.ending.exported_step is not None:
            facts.append(("Exported step", f"{log.ending.exported_step:,}"))
    if log.live:
        facts.append(("Time left", clock(log.live.seconds_left)))
    # Beside an evaluation, these would be a second set of figures that disagrees with the first.
    for name, label in () if log.evaluation else TRENDS.items():
        # A logged loss is an average already, and one spike would swamp its neighbours.
        size = 1 if name == "loss" else min(TREND_ROWS, len(log.rows) // 10 + 1)
        first, last = (
            [row.values[name] for row in rows if name in row.values]
            for rows in (log.rows[:size], log.rows[-size:])
        )
        if first and last:
            change = [f"{sum(values) / len(values):.3g}" for values in (first, last)]
            facts.append((f"{label} in training", " → ".join(change) if len(log.rows) > 1 else change[0]))
    return facts
