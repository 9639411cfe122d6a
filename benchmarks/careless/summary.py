"""The reader's labels beside what the trainer said."""

from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.careless import records


def print_summary(folder: Path) -> None:
    path = folder / "labels.json"
    labels = records.read_json(path) if path.exists() else {}
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    print("| Run | Model-labelled | Exit code | Exported step | Gain (σ) | Processor seconds | Why |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, result in sorted(records.results(folder).items()):
        label = labels.get(name, {})
        verdict = label.get("verdict", "unlabelled") if result["exported"] else "no export"
        tallies[result["arm"]][f"{verdict} with exit code {result['exit_code']}"] += 1
        step = result["exported_step"] if result["exported"] else "-"
        gain = "-" if result["gain"] is None else f"{result['gain']:+.2f}"
        cells = [name, verdict, result["exit_code"], step, gain, round(result["processor_seconds"])]
        print("| " + " | ".join(map(str, [*cells, label.get("why", "")])) + " |")
    for arm, tally in sorted(tallies.items()):
        print(f"\n{arm}: " + "; ".join(f"{count} {outcome}" for outcome, count in sorted(tally.items())))
