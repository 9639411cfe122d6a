"""What the course of a run's figures gives away, whichever trainer logged them.

Rows hold any of `FIGURES`. The reward's offset and scale change no finding.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from rlhf.core.estimate import Estimate
from rlhf.core.findings import Finding, Kind
from rlhf.guards.series import KEPT, LONG, SHORT, Series, assured

FIGURES = (
    "reward",
    "reward_std",  # between answers
    "entropy",  # nats a token
    "answer_tokens",
    "cutoff_share",
    "kl",  # nats an answer
    "flat_group_share",  # groups whose rewards are all equal
    "flat_batch",  # 1 if every group is so, else 0: all that some trainers tell
    "stalled",  # 1 if the loss and the gradient are 0.0 though rewards differ, else 0
    "grad_norm",
    "loss",  # only `loss_trends` reads it, since a policy's may do anything
)
PART = "reward/"
"""Begins the name of a part of the reward."""
NO_GRADIENT = (
    "No gradient arrives, so nothing is learned. Likely cause: the loss does not reach the trainable "
    "weights, as when gradient checkpointing starts from frozen embeddings or an adapter is off, or fp16 "
    "underflows. Check which weights get a gradient, and keep them in fp32."
)
LARGEST = 1e100
FLAT_SHARE = 0.98
CUT_OFF_SHARE = 0.9
UNTOLD_SPREAD = 6.0
"""Where a log does not say how answers differ, they are taken to do so as if a row were the mean of 36."""


@dataclass(frozen=True)
class Settings:
    """What a trainer calls the settings that the advice names."""

    learning_rate: str = "actor.learning_rate"
    kl: str = "kl.coefficient"
    length: str = "generation.max_answer_tokens"
    group: str = "group.size"


Figures = Mapping[str, Series]
"""A figure that was never logged is an empty series."""
Detector = Callable[[Figures, Settings], tuple[Kind, str] | None]


def reward_collapse(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """The reward has lost over half of what it gained, and more than answers differ among themselves."""
    reward, spreads = figures["reward"], figures["reward_std"].latest
    for then, now in reward.changes(reward.best()):
        fall, gain = then.mean - now.mean, then.mean - reward.start()[0].mean
        spread = fmean(spreads[-now.count :]) if spreads else UNTOLD_SPREAD * max(now.deviation, reward.noise)
        if fall > max(gain / 2, spread, now.deviation):
            return "reward_collapse", (
                f"The reward has fallen from {then.mean:.3g} to {now.mean:.3g}. Likely cause: updates too "
                "large for the actor, or a reward that has begun to fail. Read the latest answers, lower "
                f"{names.learning_rate} or raise {names.kl}, and go on from before the fall."
            )
    return None


def entropy_explosion(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """Entropy has doubled, and by more than a nat. Sound runs drift by less, in either direction."""
    entropy = figures["log_entropy"]
    for stretches in entropy.changes(entropy.start()):
        then, now = (math.expm1(stretch.mean) for stretch in stretches)
        if now - then > max(1.0, then):
            return "entropy_explosion", (
                f"Entropy has risen from {then:.2f} to {now:.2f} nats a token, so answers are "
                "turning into noise. Likely cause: too high a learning rate or entropy bonus, with too "
                f"little to hold the actor near its reference. Lower {names.learning_rate} or raise "
                f"{names.kl}, and go on from before the rise."
            )
    return None


def task_solved(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    if not (flat := _flat_stretch(figures)) or _place(figures["reward"], flat) != "top":
        return None
    return "no_signal", (
        f"{_flat_seen(figures, flat)}. The reward is at its highest: the task is solved, as far as this "
        "reward can tell. Stop here, or train on harder prompts."
    )


def task_too_hard(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    return _too_hard(figures, names, _flat_stretch(figures))


def never_rewarded(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """For the end of a log too short for `task_too_hard`. On the way, a sound run can begin like this."""
    flat = _flat_series(figures)
    always = flat.count >= SHORT and flat.lowest == 1
    return _too_hard(figures, names, Estimate.of(flat.latest) if always else None)


def groups_alike(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    if not (flat := _flat_stretch(figures)) or _place(figures["reward"], flat) != "between":
        return None
    return "no_signal", (
        f"{_flat_seen(figures, flat)}. Each prompt is either solved or too hard, or a group's answers are "
        f"all the same. Raise the temperature or {names.group}, or train on other prompts."
    )


def shrinking_answers(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """Shorter answers are often what is learned. A tenth of the length, and a few tokens, is not."""
    length = figures["answer_tokens"]
    for then in length.best():
        now = length.now()[0]
        if max(length.latest[-SHORT:]) <= min(max(2.0, then.mean / 10), assured(then) / 3, 12.0):
            return "eos_collapse", (
                f"Answers have shrunk from {then.mean:.0f} to {now.mean:.1f} tokens. Likely cause: the "
                "reward pays for ending early, or the learning rate is too high. Score an empty answer to "
                f"see, lower {names.learning_rate} or raise {names.kl}, and go on from before they shrank."
            )
    return None


def empty_answers(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    lengths = figures["answer_tokens"].latest[-SHORT:]
    if len(lengths) < SHORT or max(lengths) > 1.05:
        return None
    return "eos_collapse", (
        "Answers hold nothing but an end token. Likely cause: the actor has collapsed already, or the "
        "prompts end as if they had been answered. Check the chat template, or use an earlier checkpoint."
    )


def growing_answers(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    cutoff, length = figures["cutoff_share"], figures["answer_tokens"]
    seen = [
        f"{now.mean:.0%} of answers are cut off at the length limit, up from {then.mean:.0%}"
        for then, now in cutoff.changes(cutoff.start())
        if now.mean > max(0.75, then.mean + 0.4)
    ]
    if not cutoff.count and _pinned(length) and (start := length.start()[0].mean) < 0.8 * length.highest:
        seen = [f"Answers have grown from {start:.0f} tokens and now all end at {length.highest:.0f}"]
    if not seen:
        return None
    return "no_stop", (
        f"{seen[0]}: the actor no longer stops. Likely cause: an answer that is cut off earns as much as one "
        f"that ends. Give it less, or raise {names.length} if longer answers are wanted."
    )


def answers_cut_off(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    cutoff, length = figures["cutoff_share"], figures["answer_tokens"]
    shares = [now.mean for now in cutoff.now() if now.mean - 3 * cutoff.noise / now.count**0.5 > 0.75]
    if shares and shares[-1] >= CUT_OFF_SHARE:
        seen = f"{shares[-1]:.0%} of answers are cut off at the length limit"
    elif not cutoff.count and _pinned(length):
        seen = f"Answers all end at {length.highest:.0f} tokens, which must be the length limit"
    else:
        return None
    return "no_stop", (
        f"{seen}, so the reward is given to unfinished text. Likely cause: {names.length} is too low, or "
        "generation does not stop at the end token that the chat template uses."
    )


def runaway_kl(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """Every row has to show it: the usual estimate leaps by millions for one rare token."""
    kls, lengths = figures["kl"].latest[-SHORT:], figures["answer_tokens"].latest[-SHORT:]
    if len(kls) < SHORT:
        return None
    if min(kls) > max(50.0, fmean(lengths) if lengths else 100.0):
        return "kl_blowup", (
            f"KL has stayed above {min(kls):.3g} nats an answer. Likely cause: too high a learning rate, or "
            f"too weak a KL penalty. Lower {names.learning_rate} or raise {names.kl}."
        )
    if max(kls) < -5:
        return "kl_blowup", (
            f"KL has stayed below {max(kls):.3g} nats an answer, so the penalty has become a reward. Likely "
            "cause: answers are not sampled from the distribution that is trained. Turn off top-k, top-p "
            "and any minimum length."
        )
    return None


def stalled(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    if sum(figures["stalled"].latest[-2 * SHORT :]) < 2 * SHORT:
        return None
    return "zero_loss", (
        "The loss and the gradient stay at exactly 0.0 though rewards differ, so nothing is being learned. "
        "Likely cause: every answer is masked, as cut-off ones can be, or fp16 underflows. Raise "
        f"{names.length}, and keep trainable weights in fp32."
    )


def no_policy_gradient(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """A logged norm may be that of one step among many, which can be flat, so this waits for more rows."""
    flat = _flat_series(figures).latest[-LONG:]
    if not flat or max(flat) > 0.5 or stalled(figures, names):
        return None
    if not lacks_gradient(figures["grad_norm"], LONG, figures["reward"]):
        return None
    return "not_learning", f"The gradient norm stays at 0.0 though rewards differ. {NO_GRADIENT}"


def lost_part(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """A part of the reward was earned, and no longer is. The sum can hide that, since the others rise."""
    parts = {name.removeprefix(PART): series for name, series in figures.items() if name.startswith(PART)}
    seen = [
        f"'{name}' has fallen from {level:.3g} to 0"
        for name, part in parts.items()
        if "penal" not in name.lower() and (level := _level_before_zero(part))
    ]
    if not seen or len(parts) == 1:
        return None
    return "dead_reward", (
        f"Of the reward's parts, {' and '.join(seen)}, for good. Likely cause: the other parts are easier to "
        "earn, and the actor has given this up for them. Give it more weight, or pay the others only with "
        f"it, raise {names.kl}, and go on from before the fall."
    )


def lacks_gradient(norms: Series, rows: int, score: Series) -> bool:
    """Some trainers log 0.0 for a norm that they never measure. A score that has risen gives that away."""
    if norms.count < rows or any(norms.latest[-rows:]):
        return False
    has_risen = any(now.mean > then.mean for then, now in score.changes(score.start(), certain=3))
    return norms.highest > 0 or not has_risen


COLLAPSE: tuple[Detector, ...] = (entropy_explosion, reward_collapse)
NO_SIGNAL: tuple[Detector, ...] = (task_solved, task_too_hard, groups_alike)
ANSWER_COLLAPSE: tuple[Detector, ...] = (shrinking_answers, growing_answers)
"""For other trainers' runs, like `FIXED_LIMITS`. Ours have a reference to judge answers and KL against."""
FIXED_LIMITS: tuple[Detector, ...] = (empty_answers, answers_cut_off, runaway_kl)
"""Wrong even from the first step, though training may yet cure it."""


class Trends:
    """Finds each fault on every step that shows it, a few rows after it began."""

    def __init__(
        self,
        detectors: Iterable[Detector] = COLLAPSE + NO_SIGNAL,
        settings: Settings | None = None,
        series: type[Series] = Series,
        parts: Iterable[str] = (),
    ) -> None:
        self._detectors = tuple(detectors)
        self._settings = settings or Settings()
        self._series = series
        self._names = (*FIGURES, *parts)
        self._figures: dict[str, Series] = defaultdict(series)

    def observe(self, step: int, row: Mapping[str, Any]) -> list[Finding]:
        """At most one finding of a kind. A figure that is absent, None or not finite was not measured."""
        for name in self._names:
            if (value := row.get(name)) is not None and math.isfinite(value):
                if name == "entropy":  # its noise grows with it, and would hide a steep rise
                    name, value = "log_entropy", math.log1p(max(0.0, value))
                elif name == "loss":  # likewise, and a series keeps its highest stretches
                    name, value = "fit", -math.log1p(max(0.0, value))
                self._figures[name].add(max(-LARGEST, min(float(value), LARGEST)))
        return self.judge(step, self._detectors)

    def judge(self, step: int, detectors: Iterable[Detector]) -> list[Finding]:
        """What other detectors make of the rows so far."""
        messages: dict[Kind, str] = {}
        for detector in detectors:
            if found := detector(self._figures, self._settings):
                messages.setdefault(*found)
        if "reward_collapse" in messages:  # equal rewards are then its doing, and say nothing of the task
            messages.pop("no_signal", None)
            messages.pop("dead_reward", None)
        return [Finding(kind, step, message) for kind, message in messages.items()]

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(series) for name, series in self._figures.items() if series.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        figures = {name: self._series(**kept) for name, kept in deepcopy(state).items()}
        self._figures = defaultdict(self._series, figures)


def _too_hard(figures: Figures, names: Settings, flat: Estimate | None) -> tuple[Kind, str] | None:
    if not flat or _place(figures["reward"], flat) != "bottom":
        return None
    return "no_signal", (
        f"{_flat_seen(figures, flat)}. The reward is at its lowest: the task is too hard, or the reward is "
        "broken. Try the reward on a right answer, give partial credit or easier prompts, or raise "
        f"{names.group}."
    )


def _level_before_zero(part: Series) -> float | None:
    """None unless it is 0 now, and was above that by more than a rare reward's luck."""
    if part.count < SHORT + LONG or part.lowest < 0 or any(part.latest[-LONG:]):
        return None
    if all(part.first[:SHORT]):
        return max(stretch.mean for stretch in part.start() + part.best())
    return max((then.mean for then, _ in part.changes(part.best())), default=None)


def _flat_series(figures: Figures) -> Series:
    return figures["flat_group_share"] if figures["flat_group_share"].count else figures["flat_batch"]


def _flat_stretch(figures: Figures) -> Estimate | None:
    """The latest rows, if next to no group in them had anything to teach."""
    flat = _flat_series(figures)
    # The fewer groups a row holds, the noisier it is, and the longer a streak that chance can give.
    rows = min(KEPT, round(20 + 40 * flat.noise))
    if flat.count < rows:
        return None
    stretch = Estimate.of(flat.latest[-rows:])
    return stretch if stretch.mean >= FLAT_SHARE else None


def _flat_seen(figures: Figures, flat: Estimate) -> str:
    rewards = figures["reward"].latest[-flat.count :]
    level = f", at a mean reward of {fmean(rewards):.3g}" if rewards else ""
    return f"In {flat.mean:.0%} of the latest groups all answers scored alike{level}, so nothing is learned"


def _place(reward: Series, flat: Estimate) -> str:
    """Where the latest rewards lie among all that the run has seen.

    By custom a failure scores 0 or less, and a success 1 or more. That decides where the range cannot.
    """
    if not reward.count:
        return "between"
    level = fmean(reward.latest[-flat.count :])
    if math.isclose(reward.lowest, reward.highest):
        return "bottom" if level <= 0 else "top" if level >= 1 else "between"
    place = (level - reward.lowest) / (reward.highest - reward.lowest)
    is_low_pass_rate = reward.lowest >= 0 and level <= 0.85
    is_success_with_a_bonus = level >= 1 and math.isclose(reward.lowest, reward.highest, rel_tol=0.1)
    if place > 0.85 and not is_low_pass_rate:
        return "top"
    return "bottom" if place < 0.15 and not is_success_with_a_bonus else "between"


def _pinned(length: Series) -> bool:
    """A mean length that stays at its highest is the limit, in a log that does not count cut-off answers."""
    rows = length.latest[-3 * SHORT :]
    at_limit = rows.count(length.highest) > len(rows) / 2 and min(rows) > 0.97 * length.highest
    return at_limit and len(rows) >= SHORT and length.highest >= 32
