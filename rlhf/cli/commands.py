"""The `rlhf` command."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rlhf.cli.shared import AsJson, ConfigFile, Overrides, Resume, examine, exit_with
from rlhf.cli.status import DEGENERATE, HEALTHY
from rlhf.cli.training import run_training
from rlhf.config import load_config
from rlhf.core.errors import StorageError
from rlhf.display import tables
from rlhf.display.progress import TerminalObserver
from rlhf.runs.storage import strict_json

app = typer.Typer(
    help="RLHF with PPO that does not hand back a ruined model.\n\n"
    "Exit status: 0 healthy, 2 bad input, 3 a guard stopped the run or degeneration was found.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, resume: Resume = False) -> None:
    """Train an actor with PPO, under the guards."""
    exit_with(lambda: run_training(load_config(config, overrides or []), resume))


@app.command()
def check(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Validate a config, probe its reward with junk, and estimate memory and time."""

    def command() -> int:
        settings = load_config(config, overrides or [])

        def work(observer: TerminalObserver) -> dict[str, Any]:
            from rlhf.tasks.check import check as check_run

            return check_run(settings, observer)

        return examine(work, tables.print_check, as_json)

    exit_with(command)


@app.command("eval")
def evaluate(
    run_dir: Path,
    overrides: Overrides = None,
    answers: Annotated[int, typer.Option(min=2, help="Answers to sample from each model.")] = 128,
    as_json: AsJson = False,
) -> None:
    """Compare a run's actor with the reference on held-out prompts, with no floor."""

    def work(observer: TerminalObserver) -> dict[str, Any]:
        from rlhf.tasks.evaluate import evaluate_run

        return evaluate_run(run_dir, overrides or [], answers, observer)

    exit_with(lambda: examine(work, tables.print_evaluation, as_json))


@app.command()
def audit(
    model: str,
    reference: Annotated[str, typer.Option(metavar="MODEL", help="The model that training started from.")],
    data: Annotated[str, typer.Option(metavar="PATH", help="Prompts, best ones that it was not trained on.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Judge any model's answers against those of the model it started from."""

    def work(observer: TerminalObserver) -> dict[str, Any]:
        from rlhf.tasks.audit import audit as audit_model

        return audit_model(model, reference, data, overrides or [], observer)

    exit_with(lambda: examine(work, tables.print_audit, as_json))


@app.command()
def report(
    source: Annotated[Path, typer.Argument(metavar="RUN_DIR_OR_LOG")],
    html: Annotated[
        Path | None,
        typer.Option(
            help="The page to write. Default: report.html in a run's folder, else NAME.report.html here."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Diagnose one of our runs, or another trainer's log."""
    from rlhf.reports.diagnose import diagnose
    from rlhf.reports.page import write_page
    from rlhf.reports.terminal import print_verdict

    def command() -> int:
        diagnosis = diagnose(source)
        if as_json:
            print(strict_json(diagnosis.as_json(), indent=2))
        else:
            print_verdict(diagnosis, Console())
        read = diagnosis.log.path
        page = html or (read / "report.html" if read.is_dir() else Path(f"{read.stem}.report.html"))
        notes = TerminalObserver(Console(stderr=True))
        try:
            write_page(diagnosis, page)
            notes.note(f"Report: {page}")
        except StorageError:
            if html:
                raise
            notes.note(f"Cannot write {page}: choose another place with --html.")
        return DEGENERATE if diagnosis.degenerate else HEALTHY

    exit_with(command)


@app.command()
def demo(
    output_dir: Annotated[Path | None, typer.Option(help="Default: a new folder under runs/.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Reproduce the collapse offline on a tiny model, unguarded beside guarded."""

    def command() -> int:
        from rlhf.cli.demo import run_demo

        return run_demo(output_dir, seed)

    exit_with(command)
