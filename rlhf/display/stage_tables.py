"""A check of the stages before RL, and the plan of any stage, for a terminal."""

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
        if "estimate" in own:
            add_plan(facts, own["estimate"], with_host=True)
        if "run_seconds" in own:
            facts.add_row("Time", f"about {clock(own['run_seconds'])}")
        console.print(facts)


def add_plan(facts: Table, estimate: dict[str, Any], with_host: bool) -> None:
    where = f"on each of {estimate['ranks']} GPUs" if estimate["ranks"] > 1 else "in one process"
    needed = f"about {estimate['rank_memory_gb']:.1f} of {estimate['device_memory_gb']:.0f} GB {where}"
    facts.add_row(
        "Memory", needed + _slowness(estimate), style="" if estimate["settings_to_fit"] == [] else "red"
    )
    for option in estimate["options"]:
        host = f" and {option['host_memory_gb']:.0f} GB of host memory" * with_host
        figures = f"{option['rank_memory_gb']:.1f} GB{host}{_slowness(option)}"
        facts.add_row("", f"{figures} with {' '.join(option['settings'])}")
    if with_host:
        facts.add_row("Host memory", f"about {estimate['host_memory_gb']:.0f} GB on each node")
    facts.add_row(
        "Disk",
        f"up to {estimate['disk_gb']:.1f} GB: {estimate['checkpoint_gb']:.1f} GB a checkpoint, "
        f"{estimate['export_gb']:.1f} GB of exports",
    )


def _slowness(figures: dict[str, Any]) -> str:
    return " (slow: every layer is gathered for every token)" if figures["gathers_every_token"] else ""
