"""What a run that gained nothing advises."""

import pytest

from rlhf.core.estimate import Estimate
from rlhf.loop.summary import describe_gain
from rlhf.loop.task import Evaluation


@pytest.mark.parametrize(
    ("row", "advice"),
    [({"kl": 0.05}, "a higher learning rate"), ({"kl": 3.3}, "a lower learning rate"), ({}, "More steps")],
    ids=["hardly moved", "wandered", "a supervised stage"],
)
def test_a_higher_rate_is_advised_only_to_a_policy_that_has_not_got_far(row, advice):
    evaluation = Evaluation({}, row, score=0.2, gain=Estimate(0.1, 0.3), statement="")
    said = describe_gain(evaluation, has_warned=lambda kind: False, lost_steps=False, habits=[])
    assert advice in said and said.count("learning rate") == 1


def test_undone_steps_are_put_beside_a_reward_that_prefers_junk():
    evaluation = Evaluation({}, {"kl": 0.0}, score=0.2, gain=Estimate(0.0), statement="")

    def said(*warned):
        return describe_gain(evaluation, warned.__contains__, lost_steps=True, habits=[])

    assert "pays more for junk" in said("reward_prefers_degenerate")
    assert "junk" not in said() and "undone" in said()
