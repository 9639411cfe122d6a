"""The records as a table: each setting's mean over its seeds, at each step that was measured."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from benchmarks.race.runs import Record


def lines(records: Iterable[Record]) -> Iterator[str]:
    settings = defaultdict(list)
    for record in records:
        key = record["task"], record["side"], record["threads"], record["steps"], *record["overrides"]
        settings[key].append(record)
    for (task, side, threads, _, *overrides), runs in sorted(settings.items()):
        seeds = ",".join(str(run["seed"]) for run in runs)
        start = f"from {runs[0]['before']:.3f}"
        yield " ".join([f"{task}: {side}", *overrides]) + f" (seeds {seeds}; {threads} threads; {start})"
        points = defaultdict(list)
        for point in (point for run in runs for point in run["curve"]):
            points[point["answers_sampled"]].append(point)
        for answers, own in sorted(points.items()):
            reward, kl, seconds = ([point[name] for point in own] for name in ("reward", "kl", "seconds"))
            yield (
                f"  {answers:5} answers  reward {_with_error(reward):13}  KL {fmean(kl):6.2f}  "
                f"{fmean(seconds):6.1f} s  [{' '.join(f'{each:.2f}' for each in reward)}]"
            )
        yield from (f"  seed {run['seed']}: {', '.join(run['events'])}" for run in runs if run["events"])


def _with_error(values: Sequence[float]) -> str:
    """The standard error of the mean over seeds."""
    error = f" ± {stdev(values) / len(values) ** 0.5:.3f}" if len(values) > 1 else ""
    return f"{fmean(values):.3f}{error}"
