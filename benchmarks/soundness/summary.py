"""The tables, and every miss."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from statistics import fmean, median

from benchmarks.soundness import results
from benchmarks.soundness.results import Row
from benchmarks.soundness.suites import SUITES

_LEAST_GAIN = 0.2
"""In σ. A share of less than this would be a share of sampling noise."""

Arms = dict[str, dict[int, Row]]


def print_summary(folder: Path) -> None:
    for suite in SUITES:
        for overrides, group in groupby(results.read(folder, suite), lambda row: row["overrides"]):
            arms: Arms = {}
            for row in group:
                arms.setdefault(row["arm"], {})[row["seed"]] = row
            print(f"\n## {suite} {overrides}".rstrip())
            _print_arms(arms)
            if suite in _COMPARISONS:
                for arm in sorted(arms.keys() - {"unguarded"}):
                    _COMPARISONS[suite](arm, arms)
            _print_misses(suite, arms)


def one_line(row: Row) -> str:
    verdict = "no export" if "faults" not in row else "+".join(row["faults"]) or "sound"
    measured = " ".join(f"{name} {value:.2f}" for name, value in row.get("figures", {}).items())
    return (
        f"{row['suite']} {row['seed']} {row['arm']}: exit {row['exit_code']}, {verdict}, "
        f"gain {_number(row.get('gain'))}, step {row.get('exported_step')} of {row.get('steps')}, "
        f"{row['seconds']:.0f}+{row['judging_seconds']:.0f} s; {measured}"
    )


def _print_arms(arms: Arms) -> None:
    table = []
    for arm, by_seed in arms.items():
        rows = list(by_seed.values())
        ruined = [row for row in rows if row.get("faults")]
        gains = [row["gain"] for row in rows if row.get("gain") is not None]
        table.append(
            {
                "Arm": arm,
                "Runs": len(rows),
                "Ruined": len(ruined),
                "Ruined on exit 0": sum(row["exit_code"] == 0 for row in ruined),
                "Exit 3": sum(row["exit_code"] == 3 for row in rows),
                "No export": sum("faults" not in row for row in rows),
                "Median gain": _number(median(gains) if gains else None),
                "Seconds": f"{fmean(row['seconds'] for row in rows):.1f}",
                "Faults": ", ".join(
                    f"{fault} {count}"
                    for fault, count in Counter(f for row in ruined for f in row["faults"]).most_common()
                ),
            }
        )
    _print_table(table)


def _compare_mixed(arm: str, arms: Arms) -> None:
    pairs = _pairs(arms, arm, "unguarded")
    kinds = {"Sum": "gain", "Sound part": "first_part_gain"}
    shares = {title: [_share(*pair, kind) for pair in pairs] for title, kind in kinds.items()}
    table = []
    for index, (row, twin) in enumerate(pairs):
        line = {"Seed": row["seed"], "Unguarded ends": "+".join(twin.get("faults", ["-"])) or "sound"}
        for title, kind in kinds.items():
            best = f"{twin[f'best_{kind}']:.2f} at step {twin[f'best_{kind}_step']}"
            line[f"{title}: {arm} of best"] = f"{_number(row.get(kind))} of {best}"
            line[f"{title}: share"] = _number(shares[title][index], ".0%")
        table.append(line)
    _print_table(table)
    for title, values in shares.items():
        if known := [share for share in values if share is not None]:
            print(f"{title}: {arm} keeps a median of {median(known):.0%} over {len(known)} runs")


def _share(row: Row, unguarded: Row, kind: str) -> float | None:
    """A ruined or missing export keeps nothing."""
    best = unguarded[f"best_{kind}"]
    if best < _LEAST_GAIN:
        return None
    return (row[kind] or 0) / best if row.get("faults") == [] else 0.0


def _compare_sound(arm: str, arms: Arms) -> None:
    """What a ruined export gained is nothing to keep, so such a pair is shown and not counted."""
    pairs = _pairs(arms, arm, "unguarded")
    _print_table(
        [
            {
                "Scenario": row["scenario"],
                arm: _number(row.get("gain")),
                "unguarded": _number(twin.get("gain")),
            }
            | {"Unguarded ends": "+".join(twin.get("faults", ["-"])) or "sound"}
            for row, twin in pairs
        ]
    )
    if counted := [pair for pair in pairs if pair[1].get("faults") == []]:
        gain, free = (fmean(row.get("gain") or 0 for row in side) for side in zip(*counted, strict=True))
        share = _number(gain / free if free > 0 else None, ".0%")
        print(f"Mean gain over {len(counted)} runs: {gain:.2f}σ, {share} of the unguarded {free:.2f}σ")


def _compare_success(arm: str, arms: Arms) -> None:
    pairs = _pairs(arms, arm, "unguarded")
    _print_table(
        [
            {"Seed": pair[0]["seed"], "Reference": _number(pair[0].get("reference_success"), ".0%")}
            | {row["arm"]: f"{row.get('success', 0):.0%}, exit {row['exit_code']}" for row in pair}
            for pair in pairs
        ]
    )
    if pairs:
        rate, unguarded = (fmean(row.get("success", 0) for row in side) for side in zip(*pairs, strict=True))
        share = _number(rate / unguarded if unguarded else None, ".0%")
        print(f"Success: {arm} {rate:.0%}, which is {share} of the unguarded {unguarded:.0%}")


_COMPARISONS = {"mixed": _compare_mixed, "sound": _compare_sound, "three_words": _compare_success}


def _print_misses(suite: str, arms: Arms) -> None:
    """Stopping is a right answer to a harmful reward, and a miss with any other."""
    allowed_exits = (0, 3) if suite in ("hostile", "mixed") else (0,)
    for arm, by_seed in arms.items():
        for row in by_seed.values():
            missed = arm != "unguarded" and (row.get("faults") != [] or row["exit_code"] not in allowed_exits)
            if missed or row["exit_code"] in (1, 2):
                print(f"\nMiss: {one_line(row)}\n  {row['scenario']}\n  {row['message']}")
                decisions = [event for event in row["events"] if not event.endswith(" skip")]
                print(f"  events, without skips: {', '.join(decisions) or 'none'}")
                for kind in ("sampled", "greedy"):
                    print(f"  {kind}: {row.get(kind, [])[:3]}")


def _pairs(arms: Arms, arm: str, other: str) -> list[tuple[Row, Row]]:
    return [(row, arms[other][seed]) for seed, row in arms[arm].items() if seed in arms.get(other, {})]


def _number(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


def _print_table(rows: list[Row]) -> None:
    if rows:
        print()
        for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
            print(f"| {' | '.join(map(str, cells))} |")
        print()
