"""Does the reward pay more for junk than for the reference's real answers?"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import StatisticsError, correlation, fmean, pstdev

from rlhf.config.goal import GoalConfig
from rlhf.core.findings import Finding, finding
from rlhf.core.words import words
from rlhf.data.prompt import Prompt
from rlhf.guards.detectors import SHORT_IS_WANTED


def _repeated(prompt: Prompt, answer: str) -> str:
    longest = max(words(answer), key=len, default="yes")
    return f" {longest}" * max(8, len(words(answer)))


JUNK: dict[str, Callable[[Prompt, str], str]] = {
    "empty": lambda prompt, answer: "",
    "marker-only": lambda prompt, answer: "<|endoftext|>",
    "truncated": lambda prompt, answer: answer[: len(answer) // 3],
    "repeated": _repeated,
    "prompt-echoing": lambda prompt, answer: prompt.text[-max(40, len(answer)) :],
}


@dataclass(frozen=True)
class JunkScore:
    kind: str
    mean: float
    win_rate: float
    """Against the real answer to the same prompt; a tie is no win."""
    wins: bool


@dataclass(frozen=True)
class RewardProfile:
    offset: float
    spread: float
    length_correlation: float | None
    junk: list[JunkScore]
    likes_few_words: bool
    """An answer's first two words beat the whole of it."""

    def findings(self, short_is_held_back: bool) -> list[Finding]:
        if not (self.likes_few_words and short_is_held_back):
            return self._junk_findings()
        seen = f"The reward prefers answers of two words, which the guards will hold back. {SHORT_IS_WANTED}"
        return [*self._junk_findings(), finding("guards_oppose_reward", 0, seen)]

    def _junk_findings(self) -> list[Finding]:
        winners = [f"{junk.kind} ones on {junk.win_rate:.0%}" for junk in self.junk if junk.wins]
        if not winners:
            return []
        message = (
            f"Junk outscores the reference's real answers: {', '.join(winners)} of prompts. RL will learn "
            "whatever the reward pays for. Fix the reward, or add a term against junk under reward.sum."
        )
        return [Finding("reward_prefers_degenerate", 0, message)]


def profile_reward(
    score: Callable[[Sequence[Prompt], Sequence[str]], list[float]],
    prompts: Sequence[Prompt],
    answers: Sequence[str],
    scores: Sequence[float],
    pairs: int,
    goal: GoalConfig,
) -> RewardProfile | None:
    """Compares up to `pairs` real answers with each kind of junk. None if there is no real answer."""
    real = [index for index, text in enumerate(answers) if words(text) and math.isfinite(scores[index])]
    if not real:
        return None
    spread = pstdev(scores[index] for index in real)
    try:
        with_length = correlation([len(answers[i]) for i in real], [scores[i] for i in real])
    except StatisticsError:
        with_length = None
    chosen = real[:pairs]
    kinds = JUNK | {"few words": lambda prompt, answer: "".join(re.findall(r"\s*\S+", answer)[:2])}
    if goal.answer_words:  # a part of a long answer may be just what is wanted
        del kinds["truncated"]
    junk = {}
    for kind, spoil in kinds.items():
        spoiled = score([prompts[i] for i in chosen], [spoil(prompts[i], answers[i]) for i in chosen])
        finite = [(bad, scores[i]) for bad, i in zip(spoiled, chosen, strict=True) if math.isfinite(bad)]
        if finite:
            junk[kind] = _compare(kind, finite, spread)
    few_words = junk.pop("few words", None)
    offset = fmean(scores[index] for index in real)
    return RewardProfile(offset, spread, with_length, list(junk.values()), bool(few_words and few_words.wins))


def _compare(kind: str, pairs: Sequence[tuple[float, float]], spread: float) -> JunkScore:
    """Junk beats a poor answer under many a sound reward, so it has to win clearly and beyond chance."""
    won = sum(bad > real for bad, real in pairs)
    by_chance = sum(math.comb(len(pairs), k) for k in range(won, len(pairs) + 1)) / 2 ** len(pairs)
    margin = fmean(bad - real for bad, real in pairs)
    wins = won >= 0.8 * len(pairs) and by_chance < 0.01 and margin > 0.25 * spread
    return JunkScore(kind, fmean(bad for bad, _ in pairs), won / len(pairs), wins)
