"""`rlhf demo`: one tiny actor trained twice, shown side by side."""

import json
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.api.watching import watched
from rlhf.config import with_overrides
from rlhf.core.errors import InputError
from rlhf.display.tables import quote
from rlhf.loop.observer import Observer
from rlhf.loop.result import Result
from rlhf.runs.folder import choose_folder
from rlhf.runs.storage import writing
from rlhf.tasks.train import observed_run
from rlhf.toy import world

_STEPS_A_ROW = 25
_BAR_WIDTH = 22
_RUNS = {"unguarded": world.UNGUARDED, "guarded": world.GUARDED}


def demo(
    output_dir: str | PathLike[str] | None = None, *, seed: int = 0, progress: bool | None = None
) -> list[Result]:
    """Reproduce the collapse offline on a tiny model. Returns the unguarded run, then the guarded one."""
    return watched(lambda observer: run_demo(output_dir, seed, observer), print_demo, progress)


def run_demo(output_dir: str | PathLike[str] | None, seed: int, observer: Observer) -> list[Result]:
    folder = choose_folder(str(Path(output_dir)) if output_dir else None, resume=False)
    if any((folder / name).exists() for name in ("models", *_RUNS)):
        raise InputError(f"{folder} holds an earlier demo. Choose another --output-dir.")
    observer.note("Building a tiny OPT, and a reward model whose scores are offset by −11.5")
    with writing(folder):
        world.build_world(folder / "models", seed)
    results = []
    for name, overrides in _RUNS.items():
        config = with_overrides(world.settings(folder / "models", folder / name, seed), overrides)
        results.append(observed_run(config, False, observer))
        if results[-1].status == "interrupted":
            break
    return results


def print_demo(results: list[Result], console: Console) -> None:
    if results[-1].status != "interrupted":
        console.print(_lengths(results), _answers(results))
    for name, result in zip(_RUNS, results, strict=False):
        console.print(
            Text(f"{name}: {result.status}; see {result.output_dir / 'report.html'}"), soft_wrap=True
        )


def _rows(result: Result, log: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (result.output_dir / f"{log}.jsonl").read_text().splitlines()]


def _lengths(results: list[Result]) -> Table:
    curves = [[row["answer_tokens"] for row in _rows(result, "metrics")] for result in results]
    starts = range(0, min(map(len, curves)), _STEPS_A_ROW)
    means = [[fmean(curve[start : start + _STEPS_A_ROW]) for curve in curves] for start in starts]
    longest = max(map(max, means)) or 1
    table = Table("Steps", "Unguarded", "Guarded", title="Content tokens in an answer", box=box.SIMPLE)
    for start, pair in zip(starts, means, strict=True):
        bars = (
            Text(f"{mean:4.1f} {'█' * round(_BAR_WIDTH * mean / longest)}", colour)
            for mean, colour in zip(pair, ("red", "green"), strict=True)
        )
        table.add_row(f"{start + 1}–{start + _STEPS_A_ROW}", *bars)
    return table


def _answers(results: list[Result]) -> Table:
    table = Table(
        "Prompt",
        "Unguarded",
        "Guarded",
        title="Answers at the last step",
        box=box.HORIZONTALS,
        show_lines=True,
    )
    for unguarded, guarded in zip(*(_rows(result, "samples")[-3:] for result in results), strict=True):
        table.add_row(quote(guarded["prompt"]), quote(unguarded["answer"]), quote(guarded["answer"]))
    return table
