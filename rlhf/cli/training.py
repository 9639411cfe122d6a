"""A training run as a command, for `rlhf train` and the DeepSpeed-Chat launcher."""

from contextlib import closing

from rich.console import Console

from rlhf.cli.status import exit_status, quieten_libraries
from rlhf.config import Config
from rlhf.core.launcher import is_main_rank
from rlhf.display.tables import print_evaluation


def run_training(config: Config, resume: bool) -> int:
    return exit_status(lambda: _train(config, resume))


def _train(config: Config, resume: bool) -> int:
    from rlhf.display.progress import TerminalObserver
    from rlhf.tasks.train import observed_run

    quieten_libraries()
    console = Console(quiet=not is_main_rank())
    with closing(TerminalObserver(console, config.log.print_answers_every)) as observer:
        result = observed_run(config, resume, observer)
    if result.evaluation:
        print_evaluation(result.evaluation, console)
    observer.note(result.message, "bold red" if result.exit_code else "bold green")
    observer.note(f"Report: {result.output_dir / 'report.html'}")
    return result.exit_code
