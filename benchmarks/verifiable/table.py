"""The summary table, one line a run."""

from typing import Any

ROW = "{:<8}{:<6}{:<11}{:<15}{:<13}{:<6}{:<10}{:<9}{}"
HEADER = ROW.format("Task", "Seed", "Arm", "Accuracy", "Tokens", "Exit", "Exported", "Seconds", "Events")


def change(record: dict[str, Any], figure: str, form: str) -> str:
    before, after = record[f"{figure}_before"], record[f"{figure}_after"]
    return f"{before:{form}} -> {'none' if after is None else format(after, form)}"


def line(record: dict[str, Any]) -> str:
    return ROW.format(
        record["task"],
        record["seed"],
        record["arm"],
        change(record, "accuracy", ".0%"),
        change(record, "tokens", ".0f"),
        record["exit_code"],
        str(record["exported_step"]),
        record["seconds"],
        "; ".join(record["events"]),
    )
