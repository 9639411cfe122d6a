"""The functions that read logs, and need no torch. Each returns what its command prints under --json."""

from os import PathLike
from pathlib import Path
from typing import Any

from rlhf.api.watching import watched
from rlhf.display.tables import print_comparison
from rlhf.reports.comparison import Comparison
from rlhf.reports.diagnose import diagnose
from rlhf.reports.page import write_comparison, write_page
from rlhf.reports.terminal import print_verdict

Location = str | PathLike[str]


def report(source: Location, *, html: Location | None = None, progress: bool | None = None) -> dict[str, Any]:
    """Diagnose one of our runs, or another trainer's log. The page is written only if `html` names it."""
    diagnosis = watched(lambda _: diagnose(Path(source)), print_verdict, progress)
    if html:
        write_page(diagnosis, Path(html))
    return diagnosis.as_json()


def compare(
    *run_dirs: Location, html: Location | None = None, progress: bool | None = None
) -> dict[str, Any]:
    """The settings that differ between runs, and their results. The page, with curves, goes to `html`."""
    comparison = watched(lambda _: Comparison.of(list(map(Path, run_dirs))), print_comparison, progress)
    if html:
        write_comparison(comparison, Path(html))
    return comparison.as_json()
