"""What draws the tokens of answers: our own decoder, or a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rlhf.config import Config
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.engine.ranks import Ranks
from rlhf.models.room import answers_at_once
from rlhf.rollout.answer import Answer
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor
from rlhf.rollout.generate import generate
from rlhf.rollout.tape import Seed

WhenSampled = Callable[[Sequence[Prompt], list[str], list[list[int]]], None]
"""Takes the prompts, texts and tokens of a whole batch."""


@dataclass(frozen=True)
class Order:
    """The answers that are wanted, of all ranks."""

    prompts: Sequence[Prompt]
    seeds: Sequence[Seed]
    distribution: Distribution
    run_on: int = 0
    """How many tokens a greedy answer may go past the length limit."""
    is_for_training: bool = False


class Backend(Protocol):
    def floor(self, tokens: int, spelled_markers: Sequence[str]) -> Floor:
        """The nearest to this minimum length that it can sample under."""
        ...

    def answers(self, model: Placed, order: Order) -> list[Answer]:
        """This rank's share. Collective."""
        ...

    def begin(self, order: Order, then: WhenSampled) -> None:
        """The actor will be asked for these, which its present weights may sample meanwhile. Collective.

        If they do, `then` is called on the main rank, in another thread, before `answers` can return them.
        """
        ...


class Decoding:
    """Each rank decodes its share with the model that it holds."""

    def __init__(self, config: Config, ranks: Ranks, vocabulary: Vocabulary) -> None:
        self._config, self._ranks, self._vocabulary = config, ranks, vocabulary

    def floor(self, tokens: int, spelled_markers: Sequence[str]) -> Floor:
        return Floor(self._vocabulary, tokens, spelled_markers)

    def answers(self, model: Placed, order: Order) -> list[Answer]:
        """Equal prompts share a batch, and so do those of like length."""
        module, longest = model.module, max(len(prompt.tokens) for prompt in order.prompts)
        shape, on_cpu = module.transformer.config, model.device.type == "cpu"
        at_once = answers_at_once(self._config, shape, on_cpu, self._ranks.size, longest, module.packed)
        prompts, seeds = self._ranks.share(order.prompts), self._ranks.share(order.seeds)
        rows = sorted(range(len(prompts)), key=lambda row: (len(prompts[row].tokens), prompts[row].tokens))
        by_length = [prompts[row] for row in rows], [seeds[row] for row in rows]
        with model.inference(many_passes=True):
            drawn = generate(model, *by_length, order.distribution, self._vocabulary, at_once, order.run_on)
        answers = dict(zip(rows, drawn, strict=True))
        return [answers[row] for row in range(len(prompts))]

    def begin(self, order: Order, then: WhenSampled) -> None:
        """It needs the actor itself, which is about to be trained."""
