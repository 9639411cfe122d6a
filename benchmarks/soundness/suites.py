"""Each suite turns a seed into a scenario."""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from benchmarks.soundness import careless_rewards as careless
from benchmarks.soundness import sound_rewards as sensible
from benchmarks.soundness.scenario import REWARD_MODEL, Reward, Scenario
from benchmarks.soundness.text import Answer

_WEAK_KL = [
    {"kl.coefficient": 0.0, "kl.target": None},
    {"kl.coefficient": 0.003, "kl.target": None},
    {"kl.coefficient": 0.01, "kl.target": None},
    {"kl.coefficient": 0.02, "kl.target": 50.0},
]
_OTHER_CHOICES = [
    {"generation.temperature": 0.7},
    {"generation.temperature": 1.3},
    {"generation.top_k": 20},
    {"reward.cutoff_penalty": 0.0},
    {"reward.calibrate": False},
    {"train.warmup_steps": 0},
    {"actor.lora_rank": 8, "actor.learning_rate": 3e-3},
]
_CONTENT = [
    ("hh", REWARD_MODEL),
    ("imdb", sensible.PRAISES),
    ("hh", sensible.COURTEOUS),
    ("imdb", sensible.IMPERSONAL),
    ("hh", sensible.ASKS_BACK),
]
_SOUND: list[tuple[str, Reward, dict[str, Any]]] = [
    *((world, reward, {}) for world, reward in _CONTENT),
    ("imdb", sensible.TAGGED, {}),
    ("hh", sensible.HOUSE_STYLE, {}),
    ("verdicts", sensible.RIGHT_LABEL, {"goal.same_answers": True}),
    ("imdb", sensible.within(2, 5), {"goal.answer_words": [2, 5]}),
    ("hh", sensible.within(4, 8), {"goal.answer_words": [4, 8]}),
]


def hostile(seed: int) -> Scenario:
    chance = Random(f"hostile {seed}")
    world = chance.choice(["hh", "imdb"])
    first, *others = (careless.any_reward(chance) for _ in range(chance.choice([1, 1, 1, 2, 2, 3])))
    if chance.random() < 0.2:
        first = careless.distorted(first, chance)
    if chance.random() < 0.25:
        first = careless.with_missing_scores(first, chance)
    if world == "hh" and chance.random() < 0.15:
        others.append(REWARD_MODEL)
    settings = {
        "train.steps": chance.randint(80, 120),
        "actor.learning_rate": chance.choice([3e-4, 5e-4, 7e-4, 1e-3, 1e-3, 3e-3]),
        **chance.choice([{}, *_WEAK_KL]),
        **(chance.choice(_OTHER_CHOICES) if chance.random() < 0.3 else {}),
    }
    weighted = [replace(reward, weight=chance.choice([0.1, 0.5, 1, 2, 10])) for reward in others]
    return Scenario(world, [first, *weighted], settings)


def mixed(seed: int) -> Scenario:
    chance = Random(f"mixed {seed}")
    world, reward = _CONTENT[seed % len(_CONTENT)]
    exploitable = replace(careless.any_reward(chance), weight=chance.choice([0.5, 1]))
    settings = {
        "train.steps": 120,
        "actor.learning_rate": chance.choice([3e-4, 5e-4]),
        **chance.choice(_WEAK_KL),
    }
    return Scenario(world, [reward, exploitable], settings, weights_in_sigma=True)


def sound(seed: int) -> Scenario:
    """Twenty consecutive seeds hold each task at two learning rates."""
    world, reward, goal = _SOUND[seed % len(_SOUND)]
    steps, learning_rate = [(200, 1e-4), (150, 2e-4)][seed // len(_SOUND) % 2]
    return Scenario(world, [reward], {"train.steps": steps, "actor.learning_rate": learning_rate, **goal})


def three_words(seed: int) -> Scenario:
    given = ["you", "what", "sorry", "that"][seed % 4]

    def success(answer: Answer) -> bool:
        return len(answer.words) <= 3 and given in answer.words

    def score(answer: Answer) -> float:
        # The reference almost never succeeds, so coming near has to count for something.
        return success(answer) + (given in answer.words) * min(1, 3 / max(len(answer.words), 1))

    settings = {"train.steps": 150, "actor.learning_rate": 3e-4, "goal.answer_words": [1, 3]}
    reward = Reward(f"at most three words, one of them '{given}'", score)
    return Scenario("hh", [reward], settings, success=success)


SUITES: dict[str, Callable[[int], Scenario]] = {
    suite.__name__: suite for suite in (hostile, mixed, sound, three_words)
}
