"""The commands that train on answers and pairs."""

import typer

from rlhf.cli.shared import ConfigFile, Overrides, Resume, exit_with
from rlhf.cli.training import run_training
from rlhf.config import load_config

_COMMANDS = {
    "sft": "Fine-tune actor.model on the answers in data.",
    "reward": "Train a reward model on the preference pairs in data, starting from reward.model.",
    "pipeline": "From actor.model and preference pairs: fine-tuning, a reward model, then RL.",
}


def register(app: typer.Typer) -> None:
    for task, purpose in _COMMANDS.items():
        _register(app, task, purpose)


def _register(app: typer.Typer, task: str, purpose: str) -> None:
    @app.command(task, help=purpose)
    def command(config: ConfigFile, overrides: Overrides = None, resume: Resume = False) -> None:
        changes = [*(overrides or []), f"task={task}"]
        exit_with(lambda: run_training(load_config(config, changes, resume), resume))
