"""Of all the states that a run has passed through, the best that the judge admits on held-out prompts."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from rlhf.guards.verdict import Verdict
from rlhf.loop.keeper import Kept
from rlhf.loop.supervisor import Supervisor

_PARTS_OF_THE_WAY_BACK = 8


@dataclass(frozen=True)
class Admitted:
    state: Kept
    verdict: Verdict


def is_admitted(supervisor: Supervisor, verdict: Verdict) -> bool:
    """After trouble, a state that is merely short of a limit is not trusted."""
    troubled = supervisor.monitor.policy.ever_tightened
    return verdict.verified or not (verdict.refusals(guarded=True) or troubled)


def choose_export(supervisor: Supervisor, last: Kept, verdict: Verdict) -> Admitted | None:
    """`verdict` is on the `last` weights. The chosen ones are left in the actor."""
    keeper = supervisor.keeper
    chosen = _retreat(supervisor, [last, keeper.latest or keeper.start, keeper.start], verdict)
    peak = keeper.peak
    may_have_fallen = supervisor.monitor.policy.ever_tightened or supervisor.monitor.has_warned(
        "reward_overoptimized", "reward_collapse"
    )
    if chosen and (may_have_fallen or chosen.state is not last) and peak and peak.step != chosen.state.step:
        other = _retreat(supervisor, [peak, keeper.start])
        if other and _merit(supervisor, other) > _merit(supervisor, chosen):
            chosen = other
    if chosen:
        supervisor.place(chosen.state)
    return chosen


def _retreat(supervisor: Supervisor, path: list[Kept], verdict: Verdict | None = None) -> Admitted | None:
    """The first admitted point on the way back through these states."""
    states = [next(same) for _, same in groupby(path, lambda state: state.step)]
    judge = partial(supervisor.admission, hasty=True)
    for far, near in zip(states, [*states[1:], None], strict=True):
        if verdict is None:
            supervisor.place(far)
            verdict = supervisor.admission()
        if is_admitted(supervisor, verdict):
            return Admitted(far, verdict)
        if near and (found := supervisor.keeper.furthest(near, far, judge, _PARTS_OF_THE_WAY_BACK)):
            return Admitted(*found)
        verdict = None
    return None


def _merit(supervisor: Supervisor, admitted: Admitted) -> float:
    supervisor.place(admitted.state)
    merit = supervisor.merit(admitted.verdict)
    return merit.mean if merit else -math.inf
