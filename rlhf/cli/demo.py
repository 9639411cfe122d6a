"""`rlhf demo`: one tiny actor trained twice, shown side by side."""

import json
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.cli.status import quieten_libraries
from rlhf.config import with_overrides
from rlhf.core.errors import InputError
from rlhf.display.progress import TerminalObserver
from rlhf.display.tables import quote
from rlhf.loop.result import Result
from rlhf.runs.folder import choose_folder
from rlhf.runs.storage import writing
from rlhf.tasks.train import observed_run
from rlhf.toy import world

_STEPS_A_ROW = 25
_BAR_WIDTH = 22
_RUNS = {"unguarded": world.UNGUARDED, "guarded": world.GUARDED}


def run_demo(output_dir: Path | None, seed: int) -> int:
    quieten_libraries()
    console = Console()
    folder = choose_folder(str(output_dir) if output_dir else None, resume=False)
    if any((folder / name).exists() for name in ("models", *_RUNS)):
        raise InputError(f"{folder} holds an earlier demo. Choose another --output-dir.")
    console.print("Building a tiny OPT, and a reward model whose scores are offset by −11.5")
    with writing(folder):
        world.build_world(folder / "models", seed)
    results = []
    for name, overrides in _RUNS.items():
        config = with_overrides(world.settings(folder / "models", folder / name, seed), overrides)
        with closing(TerminalObserver(console)) as observer:
            results.append(observed_run(config, False, observer))
        if results[-1].status == "interrupted":
            return results[-1].exit_code
    console.print(_lengths(results), _answers(results))
    for name, result in zip(_RUNS, results, strict=True):
        console.print(
            Text(f"{name}: {result.status}; see {result.output_dir / 'report.html'}"), soft_wrap=True
        )
    return results[-1].exit_code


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
