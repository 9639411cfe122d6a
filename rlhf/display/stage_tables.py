"""A check of the stages before RL, for a terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.core.countdown import clock


def print_stage_check(checked: dict[str, Any], console: Console) -> None:
    for stage, own in checked["stages"].items():
        console.print(Text(stage, "bold"))
        for text in own.get("examples", [])[:2]:
            console.print(Text(f"  {text!r}"), soft_wrap=True)
        facts = Table(box=box.SIMPLE, show_header=False)
        facts.add_row("Rows", f"{own['train']:,} to train on, {own['held_out']:,} held out")
        facts.add_row("Steps", f"{own['steps']:,}")
        if "state_gb" in own:
            facts.add_row("Memory", f"{own['state_gb']:.1f} GB in one process, before activations")
            facts.add_row("Disk", f"{own['checkpoint_gb']:.1f} GB a checkpoint")
        if "run_seconds" in own:
            facts.add_row("Time", f"about {clock(own['run_seconds'])}")
        console.print(facts)
