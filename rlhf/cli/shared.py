"""What the commands share: their usual arguments, and how work becomes output and an exit status."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rlhf.cli.status import BAD_INPUT, DEGENERATE, HEALTHY, exit_status, quieten_libraries
from rlhf.display.progress import TerminalObserver
from rlhf.runs.storage import strict_json

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG.yaml")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY.PATH=VALUE...", help="Settings to override.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from output_dir's newest checkpoint.")]


def exit_with(command: Callable[[], int]) -> None:
    raise typer.Exit(exit_status(command))


def examine(
    work: Callable[[TerminalObserver], dict[str, Any]],
    show: Callable[[dict[str, Any], Console], None],
    as_json: bool,
    loads_models: bool = True,
) -> int:
    # Whatever a library or a reward function prints must not get into the JSON.
    with redirect_stdout(sys.stderr), TerminalObserver(Console(stderr=True)) as observer:
        if loads_models:
            quieten_libraries()
        outcome = work(observer)
    if as_json:
        print(strict_json(outcome, indent=2))
    else:
        show(outcome, Console())
    if any(finding["kind"] == "does_not_fit" for finding in outcome["findings"]):
        return BAD_INPUT
    return DEGENERATE if outcome["findings"] else HEALTHY
