"""What fine-tuning and a reward model's training share: rows to examples, and examples to a step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor

from rlhf.config import Config
from rlhf.config.data import DataConfig
from rlhf.core.errors import RewardError
from rlhf.core.estimate import Estimate
from rlhf.core.findings import Finding
from rlhf.core.stateful import Stateful
from rlhf.data.answers import ANSWERS
from rlhf.data.encoder import PromptEncoder
from rlhf.data.layouts import Request, is_blank
from rlhf.data.limits import MAX_CHARACTERS_A_TOKEN
from rlhf.data.order import index_at
from rlhf.data.prompt import Prompt, plain_text
from rlhf.data.prompts import load_prompts
from rlhf.data.rows import Notes
from rlhf.data.template import TemplateRefusal
from rlhf.data.tokenizing import tokenized
from rlhf.data.unread import Unread
from rlhf.engine.base import Engine
from rlhf.guards.history import StepNumbers
from rlhf.guards.limits import Verdict
from rlhf.judge.judge import Look
from rlhf.loop.task import Evaluation, Step, StepPlan
from rlhf.loop.updates import Updates
from rlhf.models.added_tokens import load_with_every_token, train_tokens, untrained_tokens
from rlhf.models.batch import Batch, Span, SpanModel, group
from rlhf.models.learners import learner_options, place_learner, require_trainable
from rlhf.models.loading import LoadOptions
from rlhf.rollout.content import Vocabulary
from rlhf.runs.export import export, store_actors_adapter

USUAL_TOKENS = 1024
ROWS = "the rows (data)"
_PROBED_ROWS = 16
_TOKENS_NAMED = 8
_RISE = 0.2
"""Nats by which the loss may lie above its start, beyond doubt, before the model counts as damaged."""


@dataclass(frozen=True)
class Example:
    """What one row gives a step. Its spans go through the model in one pass."""

    spans: list[Span]
    weight: int
    """What a step's loss is the mean over: this row's tokens to learn, or its one pair."""


Own = TypeVar("Own", bound=Example)


class SupervisedTask(ABC, Generic[Own]):
    """Reads the data when it is made, and the weights in `load`."""

    stage: ClassVar[Literal["sft", "reward"]]
    logged: ClassVar[tuple[str, ...]]
    """The first columns of `figures`, starting with the loss."""
    vocabulary: Vocabulary

    def __init__(self, config: Config, tokenizer: Any, engine: Engine, note: Callable[[str], None]) -> None:
        self.config, self.tokenizer, self.engine, self._note = config, tokenizer, engine, note
        ((self.name, self.settings),) = config.learners.items()
        self.unlearnable: dict[str, None] = {}
        """Why rows were left out that earlier releases trained on."""
        self.tokens_read, self.tokens_learned = set[int](), set[int]()
        """Of the rows that are admitted."""
        self.data = load_prompts(config.data, tokenizer, config.seed, self.stage, self._usable_rows)
        self.examples = len(self.data.train)
        self.evaluated = self.data.held_out or self.data.train[: max(_PROBED_ROWS, config.eval.answers)]
        self.states: dict[str, Stateful] = {}
        self.rewound: list[str] = []

    @abstractmethod
    def admits(self, row: Prompt, notes: Notes, place: str) -> bool:
        """Counts a row that is left out or cut."""

    def observe_answers(self, row: Prompt, unread: Unread) -> None:
        """Names what the row's answers hold that is not read. Here that is all but the last turn's text."""
        for side in row.columns[ANSWERS].sides:
            if not isinstance(side, str):
                unread.observe_answered([*row.conversation(), *side], row.options)
                unread.settle([key for key in side[-1] if key not in ("role", "content")], is_read=False)

    @abstractmethod
    def read_weights(self, options: LoadOptions) -> SpanModel: ...

    @abstractmethod
    def make_ready(self, module: Any) -> None:
        """To be trained, and sets `vocabulary`."""

    @abstractmethod
    def example(self, row: Prompt, chance: Random | None = None) -> Own:
        """`chance` is given in training, and not in a measurement."""

    @abstractmethod
    def figures(self, output: Tensor, examples: Sequence[Own]) -> Tensor:
        """[examples, figures], each summed over the example's weight."""

    @abstractmethod
    def evaluate(self, admission: Verdict | None = None) -> Evaluation: ...

    @abstractmethod
    def shown(self, row: Prompt) -> str:
        """What the model reads of a row."""

    def load(self) -> None:
        engine, settings = self.engine, self.settings
        require_trainable(self.config, self.name, str(settings.model))
        self._note(f"Loading {settings.model}")
        options = learner_options(self.config, engine, self.name)
        tokens = len(self.tokenizer)
        module = engine.ranks.together(lambda: load_with_every_token(self.read_weights, options, tokens))
        module.load_in_fp32 = lambda: load_with_every_token(self.read_weights, LoadOptions(), tokens)
        if added := len(module.new_tokens):
            self._note(f"Added {added} embedding{'s' * (added > 1)}, since the tokenizer has more tokens.")
        torch.manual_seed(self.config.seed)
        self.make_ready(module)
        if settings.lora_rank:
            self._train_tokens(module)
        self.learner = place_learner(module, self.config, engine, self.name, self._note)
        self.learners = {self.name: self.learner}
        self.origin = self.origin_of_settings() | {
            ROWS: self.data.fingerprint,
            f"the weights of {self.name}.model (as {module.fingerprint.dtype})": module.fingerprint.crc32,
        }

    def origin_of_settings(self) -> dict[str, Any]:
        keys = {"model", "ema", "text", "lora_rank", "lora_alpha", "lora_modules", "lora_experts", "quantize"}
        own = {f"{self.name}.{key}": value for key, value in self.settings.model_dump(include=keys).items()}
        own[f"{self.name}.lora_tokens"] = self._lora_tokens or []
        data = {"data.conventions": self.config.data.conventions}
        return {"task": self.stage, "seed": self.config.seed, **data, **own}

    def begin(self, stored: dict[str, Any] | None) -> list[Finding]:
        """A checkpoint is loaded only after this, so these are always the starting model's figures."""
        size, seed = self.examples, self.config.seed
        self._probed = [self.data.train[index_at(at, size, seed)] for at in range(min(size, _PROBED_ROWS))]
        self._starting_losses = self._probe()
        return []

    def reference_figures(self) -> dict[str, Any]:
        return {"loss": Estimate.of(self._starting_losses).mean}

    def step(self, plan: StepPlan) -> Step:
        learner, ranks = self.learner, self.engine.ranks
        examples = self.examples_at(plan.position)
        weight = sum(ranks.gather(sum(example.weight for example in examples)))
        sums = torch.zeros(len(self.logged), device=learner.device)
        for indices, batch in self.passes(examples):
            if not indices:
                learner.backward(learner(batch).float().sum() * 0)
                continue
            figures = self.figures(learner(batch), [examples[index] for index in indices]).sum(0) / weight
            learner.backward(figures[0])
            sums += figures.detach()[: len(sums)]
        means = dict(zip(self.logged, ranks.sum(sums).tolist(), strict=True))
        rate = plan.learning_rate_factor * self.settings.rate
        updates = Updates(self.learners, {self.name: rate}, self.engine.loss_scale)
        updates.apply({f"{self.name}_loss": means["loss"]})
        row = {"step": plan.step, **means, "grad_norm": updates.mean(f"{self.name}_grad_norm")}
        row |= {"learning_rate": rate, "applied": updates.count > 0}
        return Step(row, [], StepNumbers(row, fault=updates.fault, overflow=updates.overflow))

    def examples_at(self, position: int) -> list[Own]:
        """This rank's share of a step."""
        seed, places = self.config.seed, range(position, position + self.config.train.batch_size)
        return [
            self.example(self.data.train[index_at(place, self.examples, seed)], Random(f"{seed} {place}"))
            for place in self.engine.ranks.share(places)
        ]

    def passes(self, examples: Sequence[Own]) -> Iterator[tuple[list[int], Batch]]:
        """Each batch with the indices of its examples. Those are empty for a pass made only to keep step."""
        model, lengths = self.learner, [[len(span.tokens) for span in each.spans] for each in examples]
        costs = [sum(own) if model.module.packed else len(own) * max(own) for own in lengths]
        groups = group(costs, model.micro_batch_tokens, model.module.packed)
        for indices in groups + [[]] * (model.in_step(len(groups)) - len(groups)):
            spans = [span for index in indices for span in examples[index].spans]
            yield indices, model.module.batch(spans, model.device)

    def measure(self, rows: Sequence[Prompt]) -> Tensor:
        """[rows, 1 + figures], on every rank: each row's weight, then its figures."""
        examples, found = (
            [self.example(row) for row in self.engine.ranks.share(rows)],
            dict[int, list[float]](),
        )
        with self.learner.inference(many_passes=True):
            for indices, batch in self.passes(examples):
                output = self.learner(batch)
                if indices:
                    figures = self.figures(output, [examples[index] for index in indices])
                    found |= dict(zip(indices, figures.tolist(), strict=True))
        own = [[example.weight, *found[index]] for index, example in enumerate(examples)]
        return torch.tensor(self.engine.ranks.join(own), dtype=torch.float64)

    def verdict(self, step: int, look: Look = "probe") -> Verdict:
        """By rows that are trained on: their loss rises only through damage, and not by overfitting."""
        if name := self.learner.broken_weight():
            return Verdict.non_finite(step, f"weights in the {self.name}'s {name}")
        before, now = self._starting_losses, self._probe() if step else self._starting_losses
        pairs = [pair for pair in zip(before, now, strict=True) if math.isfinite(pair[0])]
        if not pairs or not all(math.isfinite(loss) for _, loss in pairs):
            return Verdict.non_finite(step, "loss on the training rows")
        rise = Estimate.of([loss - start for start, loss in pairs])
        if rise.mean - 2 * rise.error <= _RISE:
            return Verdict()
        seen = (
            f"The loss on training rows lies {rise.mean:.3g} above the starting model's, so training is "
            f"damaging it. The learning rate is probably too high: lower {self.name}.learning_rate."
        )
        found = [Finding("loss_spike", step, seen)]
        is_waived = "loss_spike" in self.config.guards.warn_only
        return Verdict(warnings=found) if is_waived else Verdict("damaged", found)

    def close(self) -> None:
        """It starts nothing."""

    def export(self, learner: str, folder: Path) -> None:
        if folder.name == "actor":
            store_actors_adapter(self.learner, self.vocabulary, folder.parent, self.engine.ranks)
        export(self.learner, self.vocabulary, folder, self.engine.ranks)

    @property
    def _lora_tokens(self) -> list[str] | None:
        return getattr(self.config, self.name).lora_tokens

    def _train_tokens(self, module: SpanModel) -> None:
        """Those that it finds go into the config, by which later commands rebuild this model."""
        if self._lora_tokens is None:
            read, learned = self.tokens_read, self.tokens_learned
            ids = self.engine.ranks.on_main(lambda: untrained_tokens(module, self.tokenizer, read, learned))
            # A model that has new tokens to learn may have to end after them.
            ids |= learned.intersection(self.vocabulary.end_ids) if ids else set()
            found = {"lora_tokens": self.tokenizer.convert_ids_to_tokens(sorted(ids))}
            self.settings = self.settings.model_copy(update=found)
            self.config = self.config.model_copy(update={self.name: self.settings})
        if tokens := self._lora_tokens:
            listed = ", ".join(map(repr, tokens[:_TOKENS_NAMED])) + ", and more" * (
                len(tokens) > _TOKENS_NAMED
            )
            self._note(f"LoRA also trains the embeddings of {listed} ({self.name}.lora_tokens).")
        train_tokens(module, self.tokenizer, tokens)

    def _probe(self) -> list[float]:
        measured = self.measure(self._probed)
        return (measured[:, 1] / measured[:, 0]).tolist()

    def _usable_rows(
        self,
        requests: Iterator[Request],
        encoder: PromptEncoder,
        config: DataConfig,
        notes: Notes,
        unread: Unread,
    ) -> Iterator[Prompt]:
        most = MAX_CHARACTERS_A_TOKEN * max(config.max_tokens or 0, USUAL_TOKENS)
        for request in requests:
            answers, place = request.columns[ANSWERS], request.place
            text = "".join(map(plain_text, (request.content, *answers.sides)))
            if len(text) > most:
                notes.count(f"Left out {{rows}} of over {most:,} characters, far past data.max_tokens", place)
                continue
            is_bare = is_blank(request.asked)
            unread.columns.update(dict.fromkeys(request.unused))
            prompts = (
                [Prompt("", [])] if is_bare else tokenized(iter([request]), encoder, config, notes, unread)
            )
            for row in (replace(prompt, columns={ANSWERS: answers}) for prompt in prompts):
                try:
                    text.encode()
                    if self.admits(row, notes, place):
                        self.observe_answers(row, unread)
                        yield row
                except TemplateRefusal as refusal:
                    notes.count(f"Left out {{rows}} whose answer the chat template refuses: {refusal}", place)
                except RewardError:
                    notes.count("Left out {rows} whose answer the chat template refuses", place)
                except UnicodeEncodeError:
                    notes.count("Left out {rows} holding half of a Unicode character", place)
