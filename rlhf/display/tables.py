"""Evaluations and checks, for a terminal. Users' text always goes in as Text, which is never markup."""

from collections.abc import Callable
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.core.countdown import clock
from rlhf.display.stage_tables import add_plan, print_stage_check
from rlhf.loop.result import Result
from rlhf.reports.comparison import Comparison
from rlhf.reports.outcome import Figures, before_and_after, gain_statement, habits_table, readings
from rlhf.reports.terminal import printable
from rlhf.reports.verdict import tone_of

_LONGEST_QUOTE = 300
_BARS = "▁▂▃▄▅▆▇█"
_BARS_A_CURVE = 12
_CURVES = {"reward": "Reward", "kl": "KL", "answer_tokens": "Length", "loss": "Loss"}


def whole(text: str) -> Text:
    return Text(printable(text.strip())) if text.strip() else Text("(empty)", "dim")


def quote(text: str) -> Text:
    text = text.strip()
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[: _LONGEST_QUOTE // 2]} … {text[-_LONGEST_QUOTE // 2 :]}"
    return whole(text)


def as_table(figures: Figures) -> Table:
    table = Table(box=box.SIMPLE)
    for column in figures.columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in figures.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _say(text: str, style: str, console: Console) -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def print_result(result: Result, console: Console) -> None:
    if result.evaluation:
        _print_before_and_after(result.evaluation, console)
    verdict = f"{result.verdict.capitalize()}. " * bool(result.verdict)
    _say(verdict + result.message, f"bold {tone_of(result.verdict)}", console)
    _say(f"Report: {result.output_dir / 'report.html'}", "dim", console)


def print_evaluation(evaluation: dict[str, Any], console: Console) -> None:
    _print_before_and_after(evaluation, console)
    _say(gain_statement(evaluation), "", console)
    print_findings(evaluation, console)


def _print_before_and_after(evaluation: dict[str, Any], console: Console) -> None:
    console.print(as_table(before_and_after(evaluation)))
    _print_habits(evaluation, console)
    if evaluation.get("examples"):
        print_examples(evaluation, console, quote)


def _print_habits(outcome: dict[str, Any], console: Console) -> None:
    if habits := habits_table(outcome):
        console.print(as_table(habits))
    elif "habits" in outcome:
        _say("No habit was taken up or dropped.", "dim", console)


def print_examples(outcome: dict[str, Any], console: Console, shown: Callable[[str], Text] = whole) -> None:
    examples = Table(box=box.HORIZONTALS, show_lines=True)
    for column in ("Prompt", "Before", "After"):
        examples.add_column(column, overflow="fold")
    for example in outcome["examples"]:
        examples.add_row(*(shown(example[key]) for key in ("prompt", "before", "after")))
    console.print(examples)


def print_export(export: dict[str, Any], console: Console) -> None:
    what = "adapter" if export["adapter"] else "model"
    _say(f"Wrote the {what}, with the {export['weights']}, and its card to {export['path']}.", "", console)
    print_findings(export, console)


def print_audit(audit: dict[str, Any], console: Console) -> None:
    if "actor" in audit:  # else its logits were not finite
        figures = Figures([f"{audit['answers']} answers", "Reference", "Model"], readings(audit))
        worst = Table(
            "Prompt", "Answer", "Why", title="The worst answers", box=box.HORIZONTALS, show_lines=True
        )
        for each in audit["worst"]:
            worst.add_row(quote(each["prompt"]), quote(each["answer"]), f"{each['decoding']}: {each['why']}")
        console.print(as_table(figures), *[worst] * bool(audit["worst"]))
        _print_habits(audit, console)
    print_findings(audit, console)


def print_comparison(comparison: Comparison, console: Console) -> None:
    console.print(
        as_table(comparison.settings_table()) if comparison.settings else "They have the same settings."
    )
    results = comparison.results_table()
    for name, label in _CURVES.items():
        curves = [run.log.rows.series(name)[:, 1] for run in comparison.runs.values()]
        if any(bars := _bars([curve[np.isfinite(curve)] for curve in curves])):
            results.rows.append([f"{label} during training", *bars])
    console.print(as_table(results))
    for note in comparison.notes:
        _say(note, "dim", console)


def _bars(curves: list[np.ndarray]) -> list[str]:
    """Each curve as a few bars, all on one scale."""
    means = [[part.mean() for part in np.array_split(curve, _BARS_A_CURVE) if len(part)] for curve in curves]
    everything = [mean for own in means for mean in own] or [0.0]
    edges = np.linspace(min(everything), max(everything), len(_BARS) + 1)[1:-1]
    return ["".join(_BARS[level] for level in np.searchsorted(edges, own)) for own in means]


def _print_readings(checked: dict[str, Any], console: Console) -> None:
    readers = {f"The reward model {name}": texts for name, texts in checked["reward_examples"].items()}
    for reader, texts in ({"The actor": checked["prompt_examples"]} | readers).items():
        console.print(Text(f"{printable(reader)} reads, for example:", "bold"))
        for text in texts[:2]:
            console.print(Text(f"  {text!r}"), soft_wrap=True)


def print_check(checked: dict[str, Any], console: Console) -> None:
    if "task" in checked:
        print_stage_check(checked, console)
    else:
        _print_readings(checked, console)
        _print_estimates(checked, console)
    print_findings(checked, console)


def _print_estimates(checked: dict[str, Any], console: Console) -> None:
    prompts, reference, estimate = checked["prompts"], checked["reference"], checked["estimate"]
    facts = Table(box=box.SIMPLE, show_header=False)
    facts.add_row(
        "Prompts",
        f"{prompts['train']} to train on, {prompts['held_out']} held out, up to {prompts['longest']} tokens",
    )
    facts.add_row("Compute", f"{checked['dtype']} on {checked['device']}")
    add_plan(facts, estimate, with_host=checked["device"] != "cpu")
    if checked["unchecked"]:
        console.print(facts, Text(checked["unchecked"], "yellow"))
        return
    facts.add_row(
        "Answers now",
        f"{reference['answer_tokens']:.1f} tokens, {reference['empty_share']:.0%} empty, "
        f"{reference['cutoff_share']:.0%} cut off; "
        f"in training, none may end before {reference['floor']} tokens",
    )
    duration = clock(estimate["run_seconds"])
    facts.add_row("Time", f"about {estimate['step_seconds']:.1f} s a step, {duration} in all")
    reward = checked["reward"]
    if reward:
        with_length = (
            "none" if reward["length_correlation"] is None else f"{reward['length_correlation']:+.2f}"
        )
        spread = f"mean {reward['offset']:.3g}, spread {reward['spread']:.3g}"
        facts.add_row("Reward", f"{spread}, correlation with length {with_length}")
    if len(checked["reward_parts"]) > 1:
        for name, part in checked["reward_parts"].items():
            facts.add_row(Text(f"  {printable(name)}"), _describe_part(part))
    if (flat := checked["flat_group_share"]) is not None:
        facts.add_row("Groups", f"{flat:.0%} have equal rewards, and teach nothing")
    if reward is None:
        console.print(facts)
        return
    junk = Table("Answer", "Mean score", "Beats the real answer", box=box.SIMPLE)
    junk.add_row("real", f"{reward['offset']:.3f}", "")
    for row in reward["junk"]:
        junk.add_row(
            row["kind"], f"{row['mean']:.3f}", f"{row['win_rate']:.0%}", style="red" if row["wins"] else ""
        )
    console.print(facts, junk)


def _describe_part(part: dict[str, Any]) -> str:
    if part["mean"] is None:
        return "scores no answer"
    some = (
        f", on the {part['scored_share']:.0%} of answers that it scores" if part["scored_share"] < 1 else ""
    )
    return f"mean {part['mean']:.3g}, spread {part['spread']:.3g}{some}"


def print_findings(outcome: dict[str, Any], console: Console) -> None:
    findings = outcome["findings"]
    for warning in outcome.get("warnings", ()):
        said = printable(f"{warning['kind']} (a warning): {warning['message']}")
        console.print(Text(said, "yellow"), soft_wrap=True)
    for finding in findings:
        console.print(
            Text.assemble((finding["kind"], "bold red"), ": ", printable(finding["message"])), soft_wrap=True
        )
    has_none = not (findings or outcome.get("warnings") or outcome.get("run_findings"))
    if verdict := outcome.get("verdict"):
        _say(f"{verdict.capitalize()}.{' No findings.' * has_none}", f"bold {tone_of(verdict)}", console)
    elif has_none:
        console.print(Text("No findings.", "green"))
