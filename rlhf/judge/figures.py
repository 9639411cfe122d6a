"""What the scored answers from before and after training come to: means, intervals, best of k, examples."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from rlhf.core.estimate import Estimate, wilson_interval
from rlhf.data.prompt import Prompt
from rlhf.rewards.total import Scores

_EXAMPLES = 4


class Side(NamedTuple):
    texts: list[str]
    scores: Scores


class Paired(NamedTuple):
    """An index is the same prompt, and the same random numbers, on both sides."""

    prompts: Sequence[Prompt]
    before: Side
    after: Side
    same: list[bool]
    """The same answer is a tie, though another batch may round its score another way."""

    @classmethod
    def of_nothing(cls) -> "Paired":
        return cls([], Side([], Scores([], {})), Side([], Scores([], {})), [])

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.before, self.after

    def by_prompt(self, values: Sequence[float], rows: Sequence[int]) -> list[list[float]]:
        groups = defaultdict(list)
        for row in rows:
            groups[self.prompts[row].text].append(values[row])
        return list(groups.values())


def compare(paired: Paired) -> dict[str, Any]:
    old, new = (side.scores.total for side in paired.sides)
    scored = _scored_on_both_sides(old, new)
    spread = pstdev(old[row] for row in scored) if scored else math.nan
    change = _estimate(paired, [a - b for a, b in zip(new, old, strict=True)], scored)
    won = [0.5 if tie or a == b else a > b for a, b, tie in zip(new, old, paired.same, strict=True)]
    parts = paired.after.scores.sources
    pass_or_fail = [name for name in parts if _are_0_or_1(paired.before.scores.sources[name] + parts[name])]
    reference, actor = (_side(paired, side.scores, scored, pass_or_fail) for side in paired.sides)
    return {
        "answers": len(scored),
        "actor": actor,
        "reference": reference | {"reward_std": spread},
        "pass_or_fail": pass_or_fail,
        "gain": change.mean / spread if spread else math.nan,
        "gain_interval": [end / spread if spread else math.nan for end in change.interval],
        "raw_gain": change.mean,
        "raw_gain_interval": change.interval,
        "win_rate": _estimate(paired, won, scored).mean,
    }


def best_of(paired: Paired, scores: Sequence[float], samples: int) -> dict[str, float]:
    """By k, the expected best reward among k of a prompt's answers. For a reward of 0 or 1 that is pass@k."""
    groups = paired.by_prompt(scores, [row for row, score in enumerate(scores) if math.isfinite(score)])
    return {
        str(k): fmean([expected_best(group, min(k, len(group))) for group in groups] or [math.nan])
        for k in range(1, samples + 1)
    }


def expected_best(scores: Sequence[float], k: int) -> float:
    """Over every way to draw k of them: a score is the best of those that draw the rest from below it."""
    draws = math.comb(len(scores), k)
    return sum(score * (math.comb(below, k - 1) / draws) for below, score in enumerate(sorted(scores)))


def examples(paired: Paired) -> list[dict[str, Any]]:
    """The first answers that differ from the reference's."""
    return [_example(paired, row) for row in _changed_first(paired)[:_EXAMPLES]]


def extremes(paired: Paired) -> dict[str, dict[str, Any]]:
    """The actor's best and worst answers, unless all score alike."""
    scores = paired.after.scores.total
    rows = [row for row in _changed_first(paired) if math.isfinite(scores[row])]
    if len({scores[row] for row in rows}) < 2:
        return {}
    best, worst = (pick(rows, key=scores.__getitem__) for pick in (max, min))
    return {"best": _example(paired, best), "worst": _example(paired, worst)}


def records(paired: Paired) -> Iterator[dict[str, Any]]:
    """Every answer of both models, with its row's columns and each reward."""
    for model, side in zip(("reference", "actor"), paired.sides, strict=True):
        for row, (prompt, text) in enumerate(zip(paired.prompts, side.texts, strict=True)):
            said = {"model": model, "prompt": prompt.text, "answer": text}
            yield said | side.scores.of_answer(row) | {"columns": prompt.columns}


def _changed_first(paired: Paired) -> list[int]:
    return sorted(
        range(len(paired.prompts)), key=lambda row: paired.after.texts[row] == paired.before.texts[row]
    )


def _example(paired: Paired, row: int) -> dict[str, Any]:
    old, new = paired.sides
    return {
        "prompt": paired.prompts[row].text,
        "before": old.texts[row],
        "after": new.texts[row],
        "columns": paired.prompts[row].shown_columns(),
        "scores": {"before": old.scores.of_answer(row), "after": new.scores.of_answer(row)},
    }


def _side(paired: Paired, scores: Scores, scored: list[int], pass_or_fail: list[str]) -> dict[str, Any]:
    total, means, intervals = _estimate(paired, scores.total, scored), {}, {}
    for name, own in scores.sources.items():
        rows = _scored_on_both_sides(*(side.scores.sources[name] for side in paired.sides))
        part = _estimate(paired, own, rows)
        means[name], intervals[name] = (
            part.mean,
            _share_interval(part) if name in pass_or_fail else part.interval,
        )
    return {
        "reward": total.mean,
        "reward_interval": total.interval,
        "rewards": means,
        "reward_intervals": intervals,
    }


def _scored_on_both_sides(old: Sequence[float], new: Sequence[float]) -> list[int]:
    return [row for row in range(len(new)) if math.isfinite(old[row] + new[row])]


def _are_0_or_1(scores: Sequence[float]) -> bool:
    given = set(filter(math.isfinite, scores))
    return bool(given) and given <= {0.0, 1.0}


def _estimate(paired: Paired, values: Sequence[float], rows: list[int]) -> Estimate:
    """Answers to one prompt are not independent, so the error is at least that between prompts."""
    if not rows:
        return Estimate(math.nan, math.nan)
    overall, groups = Estimate.of([values[row] for row in rows]), paired.by_prompt(values, rows)
    between = Estimate.of(list(map(fmean, groups))).error if len(groups) > 1 else 0.0
    return Estimate(overall.mean, max(overall.error, between), len(groups))


def _share_interval(share: Estimate) -> list[float]:
    variance = share.mean * (1 - share.mean)
    return wilson_interval(share.mean, variance / share.error**2 if variance else share.count)
