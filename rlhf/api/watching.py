"""Whether and where a function shows what its command would print."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console

from rlhf.core.launcher import is_main_rank
from rlhf.display.progress import NotebookObserver, TerminalObserver, in_notebook
from rlhf.display.streams import expendable_output
from rlhf.loop.observer import Callback, Observer

Outcome = TypeVar("Outcome")


def watched(
    work: Callable[[Observer], Outcome],
    show: Callable[[Outcome, Console], None],
    progress: bool | None,
    callbacks: Sequence[Callback] = (),
    print_answers_every: int = 0,
) -> Outcome:
    if progress is None:  # a program that has set up logging gets the notes there
        is_watched = sys.stderr is not None and sys.stderr.isatty()
        progress = in_notebook() or (is_watched and not logging.getLogger("rlhf").hasHandlers())
    with expendable_output():
        if not (progress and is_main_rank()):
            return work(Observer(callbacks))
        # Left to itself, rich makes each line an output of its own in a notebook.
        console = Console(stderr=not in_notebook(), force_jupyter=False)
        kind = NotebookObserver if in_notebook() else TerminalObserver
        with kind(console, print_answers_every, callbacks) as observer, _quiet_transformers():
            outcome = work(observer)
        show(outcome, console)
        return outcome


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its bars would bury ours. They are the caller's again afterwards."""
    from transformers.utils import logging as theirs

    level, had_bars = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity_error()
    theirs.disable_progress_bar()
    try:
        yield
    finally:
        theirs.set_verbosity(level)
        if had_bars:
            theirs.enable_progress_bar()
