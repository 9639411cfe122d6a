"""Each algorithm by name, built from the config, the engine and the actor."""

from collections.abc import Callable

from rlhf.algorithms.base import Algorithm
from rlhf.algorithms.grpo import GRPO
from rlhf.algorithms.ppo import PPO
from rlhf.algorithms.rloo import RLOO
from rlhf.config import Config
from rlhf.engine.base import Engine, Learner

ALGORITHMS: dict[str, Callable[[Config, Engine, Learner], Algorithm]] = {
    "ppo": PPO,
    "grpo": GRPO,
    "rloo": RLOO,
}
