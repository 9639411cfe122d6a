"""The `rlhf` command."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rlhf.cli import stages
from rlhf.cli.shared import AsJson, ConfigFile, Overrides, Resume, examine, exit_with
from rlhf.cli.status import DEGENERATE, HEALTHY, quieten_libraries
from rlhf.cli.training import run_training
from rlhf.config import Config, load_config
from rlhf.config.yaml_file import by_key
from rlhf.core.errors import StorageError
from rlhf.display import tables
from rlhf.display.progress import TerminalObserver
from rlhf.display.streams import expendable_output
from rlhf.loop.observer import Observer
from rlhf.reports.comparison import Comparison
from rlhf.reports.diagnose import diagnose
from rlhf.reports.page import write_comparison, write_page
from rlhf.reports.terminal import print_verdict
from rlhf.runs.storage import strict_json

app = typer.Typer(
    help="RLHF with PPO that does not hand back a ruined model.\n\n"
    "Exit status: 0 healthy, 2 bad input, 3 a guard stopped the run or degeneration was found.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


Step = Annotated[int | None, typer.Option(metavar="N", help="A kept checkpoint, in place of actor/.")]


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, resume: Resume = False) -> None:
    """Train an actor with PPO, under the guards."""
    exit_with(lambda: run_training(load_config(config, overrides or [], resume), resume))


stages.register(app)


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: AsJson = False,
    on: Annotated[
        str | None, typer.Option(metavar="8x80GB", help="Only plan the run, for a machine with these GPUs.")
    ] = None,
) -> None:
    """Validate a config, probe its reward with junk, and estimate memory and time."""

    def command() -> int:
        settings = load_config(config, overrides or [])

        def work(observer: TerminalObserver) -> dict[str, Any]:
            from rlhf.tasks.check import check as check_run

            return check_run(settings, observer, on)

        return examine(work, tables.print_check, as_json)

    exit_with(command)


@app.command("eval")
def evaluate(
    run_dir: Path,
    overrides: Overrides = None,
    step: Step = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Your own prompts. Every one of them is answered.")
    ] = None,
    answers: Annotated[int, typer.Option(min=2, help="Answers to sample from each model.")] = 128,
    samples: Annotated[
        int | None,
        typer.Option(min=1, metavar="K", help="Answers to each prompt, for pass@k or the best of k."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Write every answer, with its row and rewards.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set a run's actor against the model it started from, on held-out prompts."""

    def work(observer: TerminalObserver) -> dict[str, Any]:
        from rlhf.tasks.evaluate import evaluate_run
        from rlhf.tasks.stored_run import StoredRun

        changes = ({"data.path": data} if data else {}) | by_key(overrides or [])
        return evaluate_run(StoredRun(run_dir, step), changes, answers, observer, samples, save)

    exit_with(lambda: examine(work, tables.print_evaluation, as_json))


@app.command()
def generate(
    run_dir: Path,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT...] [KEY.PATH=VALUE...]", help="Default: some held-out prompts."),
    ] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Show the starting model's answer beside the trained one's."""
    overrides = [word for word in words or () if _is_override(word)]
    prompts = [word for word in words or () if not _is_override(word)]

    def work(observer: TerminalObserver) -> dict[str, Any]:
        from rlhf.tasks.answers import answer
        from rlhf.tasks.stored_run import StoredRun

        return answer(StoredRun(run_dir, step), prompts, overrides, observer)

    exit_with(lambda: examine(work, tables.print_examples, as_json))


def _is_override(word: str) -> bool:
    """A prompt such as `2+2=` or `x=3, so` is none."""
    key = re.match(r"(\w+)(\.\w+)*=", word)
    return key is not None and key[1] in Config.model_fields


@app.command()
def export(
    run_dir: Path,
    out_dir: Path,
    overrides: Overrides = None,
    step: Step = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="The LoRA adapter alone, for PEFT.")] = False,
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16|fp16", help="The type of the weights.")] = "fp32",
    as_json: AsJson = False,
) -> None:
    """Write a run's actor, or a checkpoint, as a Hugging Face folder with a model card."""

    def work(observer: TerminalObserver) -> dict[str, Any]:
        from rlhf.tasks.handover import hand_over
        from rlhf.tasks.stored_run import StoredRun

        return hand_over(StoredRun(run_dir, step), out_dir, adapter, dtype, overrides or [], observer)

    exit_with(lambda: examine(work, tables.print_export, as_json))


@app.command()
def audit(
    words: Annotated[list[str] | None, typer.Argument(metavar="[MODEL] [KEY.PATH=VALUE...]")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that training started from.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Prompts, best ones that it was not trained on.")
    ] = None,
    before: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Saved answers from before training, in place of models."),
    ] = None,
    after: Annotated[str | None, typer.Option(metavar="FILE", help="Saved answers from after it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Judge any model against the one it started from, or two files of their answers."""
    overrides = list(words or ())
    model = overrides.pop(0) if overrides and not _is_override(overrides[0]) else None

    def work(observer: TerminalObserver) -> dict[str, Any]:
        from rlhf.tasks.audit_answers import are_saved_answers, audit_answers

        if are_saved_answers((model, reference, data), (before, after)):
            return audit_answers(str(before), str(after), overrides, observer.note)
        from rlhf.tasks.audit import audit as audit_model

        return audit_model(model, reference, data, overrides, observer)

    exit_with(lambda: examine(work, tables.print_audit, as_json, loads_models=model is not None))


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

    def command() -> int:
        with TerminalObserver(Console(stderr=True)) as observer:
            diagnosis = diagnose(source)
            _print(diagnosis, print_verdict, as_json)
            read = diagnosis.log.path
            default = read / "report.html" if read.is_dir() else Path(f"{read.stem}.report.html")
            _write(partial(write_page, diagnosis), html, default, observer)
        return DEGENERATE if diagnosis.degenerate else HEALTHY

    exit_with(command)


@app.command()
def compare(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR RUN_DIR...")],
    html: Annotated[
        Path | None, typer.Option(help="The page to write. Default: comparison.html here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the settings that differ between runs, their results and their curves."""

    def command() -> int:
        with TerminalObserver(Console(stderr=True)) as observer:
            comparison = Comparison.of(run_dirs)
            _print(comparison, tables.print_comparison, as_json)
            _write(partial(write_comparison, comparison), html, Path("comparison.html"), observer)
        return DEGENERATE if comparison.degenerate else HEALTHY

    exit_with(command)


def _print(outcome: Any, show: Callable[[Any, Console], None], as_json: bool) -> None:
    if as_json:
        print(strict_json(outcome.as_json(), indent=2))
    else:
        show(outcome, Console())


def _write(write: Callable[[Path], None], chosen: Path | None, default: Path, observer: Observer) -> None:
    try:
        write(chosen or default)
        observer.note(f"Report: {chosen or default}")
    except StorageError:
        if chosen:
            raise
        observer.note(f"Cannot write {default}: choose another place with --html.")


@app.command()
def demo(
    output_dir: Annotated[Path | None, typer.Option(help="Default: a new folder under runs/.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Reproduce the collapse offline on a tiny model, unguarded beside guarded."""

    def command() -> int:
        with expendable_output(), TerminalObserver(Console()) as observer:
            from rlhf.api.demonstration import print_demo, run_demo

            quieten_libraries()
            results = run_demo(output_dir, seed, observer)
            print_demo(results, observer.console)
        return results[-1].exit_code

    exit_with(command)
