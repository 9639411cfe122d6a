"""A training run as a command, for `rlhf train` and the DeepSpeed-Chat launcher."""

import os

from rich.console import Console

from rlhf.cli.status import exit_status, quieten_libraries
from rlhf.config import Config
from rlhf.core.importing import collector_paused
from rlhf.core.launcher import find_launch, is_main_rank
from rlhf.display.progress import TerminalObserver
from rlhf.display.streams import expendable_output
from rlhf.display.tables import print_result


def run_training(config: Config, resume: bool) -> int:
    with expendable_output():
        return exit_status(lambda: _train(config, resume))


def _train(config: Config, resume: bool) -> int:
    if find_launch():  # torch warns of each call to a lost node's store, with a page of C++ frames
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    console = Console(quiet=not is_main_rank())
    with TerminalObserver(console, config.log.print_answers_every) as observer:
        with collector_paused():
            from rlhf.tasks.train import observed_run

        quieten_libraries()
        result = observed_run(config, resume, observer)
    print_result(result, console)
    return result.exit_code
