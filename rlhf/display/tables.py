"""Evaluations and checks, for a terminal. Users' text always goes in as Text, which is never markup."""

import math
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.reports.terminal import printable

_LONGEST_QUOTE = 300
_MODELS = ("reference", "actor")
_READINGS = (
    ("Words", "words", ".1f"),
    ("Empty", "empty_share", ".0%"),
    ("Cut off", "cutoff_share", ".0%"),
    ("Distinct words", "distinct_share", ".0%"),
    ("Surprise, nats a token", "surprise", "+.2f"),
    ("Relevance, nats", "relevance", ".1f"),
    ("Greedy answers that loop", "greedy_loops", ".0%"),
    ("Greedy answers that are the same", "greedy_same", ".0%"),
)


def quote(text: str) -> Text:
    text = text.strip()
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[: _LONGEST_QUOTE // 2]} … {text[-_LONGEST_QUOTE // 2 :]}"
    return Text(printable(text)) if text else Text("(empty)", "dim")


def print_evaluation(evaluation: dict[str, Any], console: Console) -> None:
    examples = Table("Prompt", "Before", "After", box=box.HORIZONTALS, show_lines=True)
    for example in evaluation["examples"]:
        examples.add_row(*(quote(example[key]) for key in ("prompt", "before", "after")))
    prompts = "held-out" if evaluation["held_out"] else "training"
    figures = Table(f"On {prompts} prompts", "Reference", "Actor", box=box.SIMPLE)
    for label, scored in (("Reward", evaluation), ("Second opinion", evaluation["second_opinion"])):
        if scored:
            figures.add_row(label, *(f"{scored[model]['reward']:.3f}" for model in _MODELS))
    _add_readings(figures, evaluation["judge"])
    low, high = evaluation["gain_interval"]
    gain = f"Gain {evaluation['gain']:+.2f}σ (95%: {low:+.2f} to {high:+.2f})"
    if not math.isfinite(evaluation["gain"]):
        gain = "The reference's scores have no spread to measure a gain in"
    console.print(figures, examples)
    rest = (
        f"win rate {evaluation['win_rate']:.0%}; KL {evaluation['kl']:.2f}; {evaluation['answers']} answers"
    )
    console.print(Text(f"{gain}; {rest}"), soft_wrap=True)


def print_audit(audit: dict[str, Any], console: Console) -> None:
    if "actor" not in audit:  # its logits were not finite
        return
    figures = Table(f"{audit['answers']} answers", "Reference", "Model", box=box.SIMPLE)
    _add_readings(figures, audit)
    worst = Table("Prompt", "Answer", "Why", title="The worst answers", box=box.HORIZONTALS, show_lines=True)
    for each in audit["worst"]:
        worst.add_row(quote(each["prompt"]), quote(each["answer"]), f"{each['decoding']}: {each['why']}")
    console.print(figures, worst)


def _add_readings(table: Table, reading: dict[str, Any] | None) -> None:
    if reading:
        for label, key, style in _READINGS:
            table.add_row(label, *(format(reading[model][key], style) for model in _MODELS))


def _print_readings(checked: dict[str, Any], console: Console) -> None:
    readers = {f"The reward model {name}": texts for name, texts in checked["reward_examples"].items()}
    for reader, texts in ({"The actor": checked["prompt_examples"]} | readers).items():
        console.print(Text(f"{printable(reader)} reads, for example:", "bold"))
        for text in texts[:2]:
            console.print(Text(f"  {text!r}"), soft_wrap=True)


def print_check(checked: dict[str, Any], console: Console) -> None:
    _print_readings(checked, console)
    prompts, reference, estimate = checked["prompts"], checked["reference"], checked["estimate"]
    facts = Table(box=box.SIMPLE, show_header=False)
    facts.add_row(
        "Prompts",
        f"{prompts['train']} to train on, {prompts['held_out']} held out, up to {prompts['longest']} tokens",
    )
    facts.add_row("Compute", f"{checked['dtype']} on {checked['device']}")
    facts.add_row(
        "Memory",
        f"about {estimate['memory_gb']:.1f} of {estimate['device_memory_gb']:.0f} GB in one process"
        + f"; {estimate['rank_memory_gb']:.1f} GB on each of {estimate['ranks']} GPUs"
        * (estimate["ranks"] > 1),
    )
    if (remedies := estimate["settings_to_fit"]) != []:
        advice = f"Add {' '.join(remedies)}" if remedies else "It takes more GPUs or a smaller model"
        facts.add_row("", f"That does not fit. {advice}", style="red")
    facts.add_row(
        "Disk", f"{estimate['checkpoint_gb']:.1f} GB a checkpoint, {estimate['export_gb']:.1f} GB of exports"
    )
    if checked["unchecked"]:
        console.print(facts, Text(checked["unchecked"], "yellow"))
        return
    facts.add_row(
        "Reference",
        f"{reference['answer_tokens']:.1f} content tokens, {reference['empty_share']:.0%} empty, "
        f"{reference['cutoff_share']:.0%} cut off; floor {reference['floor']}",
    )
    duration = timedelta(seconds=round(estimate["run_seconds"]))
    facts.add_row("Time", f"about {estimate['step_seconds']:.1f} s a step, {duration} in all")
    reward = checked["reward"]
    if reward is None:
        console.print(facts)
        return
    with_length = "none" if reward["length_correlation"] is None else f"{reward['length_correlation']:+.2f}"
    facts.add_row(
        "Reward",
        f"offset {reward['offset']:.3g}, spread {reward['spread']:.3g}, "
        f"correlation with length {with_length}",
    )
    junk = Table("Answer", "Mean score", "Beats the real answer", box=box.SIMPLE)
    junk.add_row("real", f"{reward['offset']:.3f}", "")
    for row in reward["junk"]:
        junk.add_row(
            row["kind"], f"{row['mean']:.3f}", f"{row['win_rate']:.0%}", style="red" if row["wins"] else ""
        )
    console.print(facts, junk)


def print_findings(outcome: dict[str, Any], console: Console) -> None:
    findings = outcome["findings"]
    for warning in outcome.get("warnings", ()):
        said = printable(f"{warning['kind']} (a warning): {warning['message']}")
        console.print(Text(said, "yellow"), soft_wrap=True)
    for finding in findings:
        console.print(
            Text.assemble((finding["kind"], "bold red"), ": ", printable(finding["message"])), soft_wrap=True
        )
    if not findings:
        console.print(Text("No findings.", "green"))
