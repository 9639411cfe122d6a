"""A run's whole reward, without the run."""

from types import SimpleNamespace

from rlhf.config import with_overrides
from rlhf.data.prompt import Prompt
from rlhf.engine.ranks import Ranks
from rlhf.rewards.total import Reward


def reward_of(settings, step=1, ranks=None, note=print, **others):
    """Its groups hold four answers."""
    given = {"actor": {"model": "none"}, "data": {"path": "none"}, "algorithm": "grpo", "group": {"size": 4}}
    config = with_overrides(given | {"output_dir": "none", "reward": settings} | others)
    reward = Reward(config, SimpleNamespace(ranks=ranks or Ranks()), note)
    reward.seed(step)
    return reward


def batch_of(answers, **columns):
    prompts = [Prompt(f"Question {row // 4}", [row // 4], columns=columns) for row in range(len(answers))]
    return prompts, list(answers), [[1]] * len(answers)
