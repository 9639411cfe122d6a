"""`rlhf sft`: the loss of predicting each answer and its end token."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from rlhf.config import Config
from rlhf.core.errors import InputError
from rlhf.core.estimate import Estimate
from rlhf.core.findings import Finding
from rlhf.data.answers import ANSWERS
from rlhf.data.demonstrations import IGNORED, Demonstration, Demonstrator
from rlhf.data.encoder import PromptEncoder, spelled
from rlhf.data.prompt import Message, Prompt
from rlhf.data.rows import Notes
from rlhf.data.targets import Unlearnable
from rlhf.data.turns import REASONING_FIELDS, WEIGHT_NAMES, is_answer, says_something, weight_of
from rlhf.data.unread import Unread
from rlhf.engine.base import Engine
from rlhf.guards.limits import Verdict
from rlhf.judge.judge import Look
from rlhf.loop.task import Evaluation
from rlhf.models import files
from rlhf.models.actor import end_token_ids, load_language_model, make_trainable, pin_long_rope
from rlhf.models.batch import Batch, Span, SpanModel
from rlhf.models.loading import LoadOptions
from rlhf.models.logits import cross_entropy
from rlhf.rollout.content import Vocabulary
from rlhf.tasks.supervised.answer_check import TaughtAnswer, poor_answers
from rlhf.tasks.supervised.base import Example, SupervisedTask

_EMPTY = "with an empty answer, which would teach saying nothing"


@dataclass(frozen=True)
class Predictions(Example):
    targets: list[int]
    """One for each position that is read."""


class FineTuning(SupervisedTask[Predictions]):
    stage = "sft"
    logged = ("loss",)

    def __init__(self, config: Config, tokenizer: Any, engine: Engine, note: Callable[[str], None]) -> None:
        shape = files.read_config(config.actor.model)
        if type(shape) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(shape, "is_decoder", False):
            raise InputError(
                f"'{config.actor.model}' is an encoder, which sees the tokens that it is to predict. "
                "Set actor.model to a causal language model."
            )
        self._limit = config.data.max_tokens or 0
        self._demonstrator = Demonstrator(PromptEncoder(tokenizer, config.data.chat_template), self._limit)
        if not self._demonstrator.end_ids:
            raise InputError(
                f"The tokenizer of '{config.actor.model}' has no end token. Give it an eos_token."
            )
        super().__init__(config, tokenizer, engine, note)

    def admits(self, row: Prompt, notes: Notes, place: str) -> bool:
        side = row.columns[ANSWERS].sides[0]
        if not (says_something(side) if isinstance(side, str) else is_answer(side[-1])):
            notes.count(f"Left out {{rows}} {_EMPTY}", place)
            if not isinstance(side, str) and len(side[-1]) > 2:
                self.unlearnable[_EMPTY] = None
            return False
        try:
            found, is_cut = self._demonstrator.of(row, row.columns[ANSWERS])
        except Unlearnable as cause:
            notes.count(f"Left out {{rows}} {cause}", place)
            self.unlearnable[str(cause)] = None
            return False
        for each in found:
            self.tokens_read.update(each.tokens)
            self.tokens_learned.update(each.targets)
        weights = {weight_of(turn) for turn in _turns(row) if turn["role"] == "assistant"}
        if 0 in weights:
            notes.count("Read and did not learn the marked turns of {rows}", place)
        if weights - {0, 1}:
            notes.count("Gave the weight 1 to turns of {rows} that have another above 0", place)
        if is_cut or not found:
            event = "Cut {rows} to" if found else "Left out {rows} with no room for the answer in"
            notes.count(f"{event} data.max_tokens, {self._limit}", place)
        return bool(found)

    def observe_answers(self, row: Prompt, unread: Unread) -> None:
        unread.settle((*REASONING_FIELDS, *WEIGHT_NAMES), is_read=True)
        unread.observe_answered(_turns(row), row.options)

    def read_weights(self, options: LoadOptions) -> SpanModel:
        return load_language_model(self.config.actor.model, options)

    def make_ready(self, module: Any) -> None:
        ends = end_token_ids(module, self.tokenizer, sorted(self._demonstrator.end_ids))
        self.vocabulary = Vocabulary(self.tokenizer, module.vocabulary_size, ends, [], self.engine.device)
        make_trainable(module, self.settings)
        pin_long_rope(module, self._limit - 1)

    def example(self, row: Prompt, chance: Random | None = None) -> Predictions:
        found, _ = self._demonstrator.of(row, row.columns[ANSWERS])
        targets = [target for each in found for target in each.targets]
        spans = [Span(each.tokens, len(each.tokens) - len(each.targets)) for each in found]
        return Predictions(spans, len(targets) - targets.count(IGNORED), targets)

    def passes(self, examples: Sequence[Predictions]) -> Iterator[tuple[list[int], Batch]]:
        """The output of each is the loss of every token."""
        for indices, batch in super().passes(examples):
            targets = [target for index in indices for target in examples[index].targets]
            yield indices, replace(batch, read=cross_entropy(targets, self.engine.device))

    def figures(self, output: Tensor, examples: Sequence[Predictions]) -> Tensor:
        """The loss; the probability of the end tokens; and their number."""
        targets = torch.tensor([target for each in examples for target in each.targets], device=output.device)
        losses = output[:, 0]
        is_end = torch.isin(targets, targets.new_tensor(list(self._demonstrator.end_ids))).float()
        by_token = torch.stack([losses, (-losses.detach()).exp() * is_end, is_end], dim=1)
        return torch.stack([own.sum(0) for own in by_token.split([len(each.targets) for each in examples])])

    def begin(self, stored: dict[str, Any] | None) -> list[Finding]:
        self._note("Measuring the starting model's perplexity")
        self._before = self.measure(self.evaluated)
        return super().begin(stored)

    def verdict(self, step: int, look: Look = "admit") -> Verdict:
        """Poor answers are a warning. Earlier weights have learned less of the rows, and so are no remedy."""
        verdict = super().verdict(step, look)
        if look != "admit" or verdict.findings or "poor_answers" in self.config.guards.warn_only:
            return verdict
        count = self.config.guards.probe_answers // 2
        rows = [*self.data.held_out[:count], *self._probed][:count]
        self._note(f"Reading the model's answers to {len(rows)} prompts")
        taught = [self._taught(row) for row in rows]
        found = poor_answers(self.config, self.learner, self.vocabulary, self.engine.ranks, taught, step)
        return replace(verdict, warnings=verdict.warnings + found)

    def _taught(self, row: Prompt) -> TaughtAnswer:
        """The row's first answer."""
        tokens, targets = self._demonstrator.of(row, row.columns[ANSWERS])[0][0]
        given = len(tokens) + 1 - len(targets)
        answer = list(takewhile(lambda target: target != IGNORED, targets))
        half = 0 if row.tokens else len(answer) // 2
        asked = tokens[: given + half]
        prompt = Prompt(spelled(self.tokenizer, asked), asked)
        return TaughtAnswer(prompt, answer[half:], is_plain_text=not row.tokens)

    def evaluate(self, admission: Verdict | None = None) -> Evaluation:
        measured = self.measure(self.evaluated)
        before, after = _summary(self._before), _summary(measured)
        tokens, falls = measured[:, 0], self._before[:, 1] - measured[:, 1]
        fall = before["loss"] - after["loss"]
        # Rows are the independent draws, each with as much say as it has tokens.
        gain = Estimate(fall, Estimate.of(((falls - fall * tokens) / tokens.mean()).tolist()).error)
        rows = f"{len(measured):,} {'held-out' if self.data.held_out else 'training'} rows"
        lines = [
            [label, format(before[key], style), format(after[key], style)]
            for label, key, style in (
                ("Perplexity", "perplexity", ",.2f"),
                ("Loss, nats a token", "loss", ".3f"),
                ("Chance of ending where an answer ends", "end_probability", ".0%"),
            )
        ]
        statement = f"Perplexity on {rows}: {lines[0][1]} before, {lines[0][2]} after."
        if gain.interval[1] < 0:
            statement += " It rose, which is overfitting: take fewer steps, or more rows."
        report = {"task": self.stage, "held_out": bool(self.data.held_out), "rows": len(measured)}
        report |= {"before": before, "after": after, "learned": gain.is_positive}
        report |= {"table": {"columns": [f"On {rows}", "Before", "After"], "rows": lines}}
        return Evaluation(report, after, -after["loss"], gain, statement)

    def shown(self, row: Prompt) -> str:
        """What is learned stands in ⟦ ⟧. A row is several texts if the template rewrites earlier turns."""
        return "\n\n".join(map(self._shown, self._demonstrator.of(row, row.columns[ANSWERS])[0]))

    def _shown(self, demonstration: Demonstration) -> str:
        tokens, targets = demonstration
        targets = [IGNORED] * (len(tokens) + 1 - len(targets)) + targets
        parts = []
        for is_given, pairs in groupby(
            zip([*tokens, tokens[-1]], targets, strict=True), lambda p: p[1] == IGNORED
        ):
            text = spelled(self.tokenizer, [token if is_given else target for token, target in pairs])
            parts.append(text if is_given else f"⟦{text}⟧")
        return "".join(parts)


def _turns(row: Prompt) -> list[Message]:
    side = row.columns[ANSWERS].sides[0]
    return [] if isinstance(side, str) else [*row.conversation(), *side]


def _summary(measured: Tensor) -> dict[str, float]:
    tokens, loss, end_probability, ends = measured.sum(0).tolist()
    loss /= tokens
    perplexity = math.exp(min(loss, 700))
    return {"loss": loss, "perplexity": perplexity, "end_probability": end_probability / max(ends, 1)}
