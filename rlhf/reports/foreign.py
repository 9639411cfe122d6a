"""From the records that another trainer logged, in its own names, to a diagnosis."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rlhf.guards.loss_trends import SUPERVISED
from rlhf.guards.loss_watch import TRAINING_SPIKE_FACTOR, LossWatch
from rlhf.guards.series import SHORT
from rlhf.guards.trends import PART
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.dialects import Dialect
from rlhf.reports.episodes import Episode
from rlhf.reports.log import Log, Row, Rows, numbers
from rlhf.reports.loss_findings import loss_episodes, some_of
from rlhf.reports.trend_findings import trend_episodes

SCALER_BACK_OFF = 20
"""A loss scaler can overflow on about this many steps in a row while it finds its scale."""
OVERFLOWS_AT_END = 3
FILTER_ADVICE = (
    " transformers.Trainer hides NaN by default: set logging_nan_inf_filter=False, or add "
    "rlhf.GuardCallback()."
)
MEASURES = frozenset({"loss", "eval_loss", "actor_loss", "reward", "answer_tokens"})
"""A record with none of these is not a step."""
WATCHED = {"entropy": "entropy", "answer_tokens": "answer lengths"}
POLICY_LOSS = 0.2
_OF_PAIRS = re.compile("chosen|reject")

# Printed dictionaries are neither JSON nor Python: nan is bare, and values may be quoted or wrapped.
_FIELD = re.compile(r"""['"]([^'"{}]{1,200})['"]:\s*(?:[\w.]+\()?['"]?([-+\w.]+)""")


@dataclass
class Entry:
    values: dict[str, float]
    steps: list[float | None]
    """What its step may be, the likeliest first. All entries of a log list the same clues."""


def printed_figures(text: str) -> dict[str, float]:
    return numbers(dict(_FIELD.findall(text)))


def diagnose_entries(
    path: Path, source: str, dialect: Dialect, entries: Iterable[Entry], notes: Sequence[str] = ()
) -> Diagnosis | None:
    """`source` may hold `{}`, for the library that a log in transformers.Trainer's form came from."""
    logged: set[str] = set()
    rows, numbered = _rows(entries, dialect, logged)
    if not rows:
        return None
    is_rl = not rows.names.isdisjoint({"reward", "actor_loss", "answer_tokens"})
    lacking = [label for name, label in WATCHED.items() if is_rl and name not in rows.names]
    blind = [f"The log holds no {' or '.join(lacking)}, so a collapse could go unseen."] if lacking else []
    unknown = dialect.unknown(logged)
    log = Log(
        path,
        source.format("TRL" if is_rl else "transformers.Trainer"),
        rows,
        step_name="step" if numbered else "log entry",
        notes=[*notes, *blind],
        unjudged=_unjudged(rows, unknown, is_rl),
    )
    if "critic_loss" in rows.names:
        column, watch = "critic_loss", LossWatch("critic's loss")
    else:
        column = "loss" if "loss" in rows.names else "actor_loss"
        watch = LossWatch(spike_factor=TRAINING_SPIKE_FACTOR)
    # A policy's loss is 0.0 whenever its rewards are equal, and often rounds to that otherwise.
    is_policy = is_rl or _may_be_policy(rows, unknown)
    episodes = loss_episodes(log, column, watch, _telling_grad_norms(rows, is_policy), is_policy)
    episodes = [_with_advice(episode) for episode in episodes]
    if is_rl:
        parts = sorted(name for name in rows.names if name.startswith(PART))
        episodes += trend_episodes(rows, dialect.settings, parts=parts)
    elif not is_policy:
        episodes += _news(trend_episodes(rows, dialect.settings, SUPERVISED), episodes)
    if not (episodes or is_policy) and len(rows) >= 2 * SHORT and set(_losses(rows)) == {0}:
        log = replace(log, unjudged="The loss is always 0.0, as a policy's can be, but no reward is logged.")
    return Diagnosis.of(log, episodes)


def _may_be_policy(rows: Rows, unknown: list[str]) -> bool:
    """Training on pairs logs rewards too, and a policy's loss does not begin well above 0."""
    if not unknown or any(map(_OF_PAIRS.search, unknown)):
        return False
    opening = _losses(rows)[:2]
    return not len(opening) or bool(opening.min() < POLICY_LOSS)


def _losses(rows: Rows) -> np.ndarray:
    return rows.series("loss")[:, 1]


def _news(episodes: list[Episode], known: list[Episode]) -> list[Episode]:
    """Those that say more than a known one of their kind."""
    return [
        each
        for each in episodes
        if not any(old.finding.kind == each.finding.kind and old.fatal >= each.fatal for old in known)
    ]


def _rows(entries: Iterable[Entry], dialect: Dialect, logged: set[str]) -> tuple[Rows, bool]:
    """Numbered by the first clue that rises all through the log, if one does. Fills `logged` with names."""
    rows = Rows()
    clues: dict[int, array[int]] = {}
    for entry in entries:
        values = dialect.translate(entry.values)
        if MEASURES.isdisjoint(values):
            continue
        logged.update(entry.values)
        if not rows:
            clues = {place: array("q") for place in range(len(entry.steps))}
        rows.append(Row(len(rows) + 1, values))
        for place, steps in list(clues.items()):
            step = entry.steps[place]
            if step is not None and 0 <= step < 2**53 and (not steps or steps[-1] < int(step)):
                steps.append(int(step))
            else:
                del clues[place]
    if clues:
        rows.steps = clues[min(clues)]
    return rows, bool(clues)


def _unjudged(rows: Rows, unknown: list[str], is_rl: bool) -> str:
    if unknown:
        return f"The log has figures that rlhf cannot judge: {some_of(unknown)}."
    if is_rl and "reward" not in rows.names:
        return "The log is of an RL run, but holds no reward to judge it by."
    if is_rl and len(rows) < 2 * SHORT:
        return f"It takes {2 * SHORT} log entries to judge where an RL run is heading, and there are fewer."
    return ""


def _with_advice(episode: Episode) -> Episode:
    advice = FILTER_ADVICE if episode.finding.kind == "zero_loss" else ""
    return replace(episode, finding=replace(episode.finding, message=episode.finding.message + advice))


def _telling_grad_norms(rows: Rows, may_be_zero: bool) -> Iterator[float | None]:
    """The logged norms, less a scaler's ordinary overflows and the stale norms that DeepSpeed repeats."""
    ordinary = _ordinary_overflows(rows, may_be_zero)
    norms = rows.series("grad_norm")[:, 1]
    is_repeat = np.append(False, (norms[1:] == norms[:-1]) & np.isfinite(norms[1:]))[: len(norms)]
    is_stale = is_repeat | np.roll(is_repeat, -1)
    telling = (None if stale else float(norm) for norm, stale in zip(norms, is_stale, strict=True))
    for row in rows:
        norm = next(telling) if "grad_norm" in row.values else None
        yield None if row.step in ordinary else norm


def _ordinary_overflows(rows: Rows, may_be_zero: bool) -> set[int]:
    """The steps of short streaks of non-finite norms under a plausible loss."""
    ordinary: set[int] = set()
    streak: list[int] = []
    plausible = True
    for row in rows:
        if "grad_norm" not in row.values:
            continue
        if math.isfinite(row.values["grad_norm"]):
            ordinary.update(streak if plausible else ())
            streak, plausible = [], True
        elif plausible:
            streak.append(row.step)
            loss = abs(row.values.get("loss", 1.0))
            plausible = (may_be_zero or loss > 0) and loss < 1e4 and len(streak) < SCALER_BACK_OFF
    ordinary.update(streak if plausible and len(streak) < OVERFLOWS_AT_END else ())
    # A scaler that has found its scale seldom overflows.
    return ordinary if len(ordinary) <= SCALER_BACK_OFF + len(rows) / 4 else set()
