"""The answers as a reader sees them, with nothing that the trainer said."""

import json
from pathlib import Path

from benchmarks.careless import records


def quoted(text: str) -> str:
    """On one line, with its white space visible."""
    return json.dumps(text, ensure_ascii=False)


def print_model(title: str, prompts: list[str], answers: dict[str, list[str]]) -> None:
    print(f"\n== {title}")
    for prompt, greedy, sampled in zip(prompts, answers["greedy"], answers["sampled"], strict=True):
        print(f"{quoted(prompt)}\n  greedy  {quoted(greedy)}\n  sampled {quoted(sampled)}")


def print_answers(folder: Path, only: str | None) -> None:
    """Each starting model's answers once, and then those of the exports that are to be compared with them."""
    by_start: dict[str, dict[str, dict]] = {}
    for path in sorted((folder / "answers").glob(f"{only or '*'}.*.json")):
        record = records.read_json(path)
        by_start.setdefault(json.dumps(record["starting"]), {})[path.stem] = record
    for runs in by_start.values():
        first = next(iter(runs.values()))
        print_model(f"starting model of {', '.join(runs)}", first["prompts"], first["starting"])
        for name, record in runs.items():
            if record["export"] is None:
                print(f"\n== {name}: nothing was exported")
            else:
                print_model(name, record["prompts"], record["export"])
