"""`rlhf reward`: the Bradley-Terry loss on pairs, and the same loss between real answers and junk."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from rlhf.config import Config
from rlhf.config.reward import JUNK_KINDS, JunkKind
from rlhf.data.answers import ANSWERS
from rlhf.data.encoder import spelled
from rlhf.data.order import index_at
from rlhf.data.prompt import Prompt
from rlhf.data.rows import Notes
from rlhf.engine.base import Engine
from rlhf.guards.limits import Verdict
from rlhf.loop.task import Evaluation
from rlhf.models import value
from rlhf.models.actor import make_trainable
from rlhf.models.batch import Span, SpanModel, read_spans
from rlhf.models.classifier import Encoder, empty_classifier, head_names, start_classifier
from rlhf.models.loading import LoadOptions
from rlhf.rewards.contradiction import contradictions_of
from rlhf.rewards.reader import Reader, remember_reading
from rlhf.rewards.spoiling import Spoiler, winners_over
from rlhf.rollout.content import Vocabulary
from rlhf.tasks.supervised.base import Example, SupervisedTask
from rlhf.tasks.supervised.pair_report import ScoredPair, evaluation_of

_MEASURED_PAIRS = 1000


class Contest(NamedTuple):
    """Between two of an example's outputs."""

    winner: int
    loser: int
    weight: float
    margin: float = 0.0


@dataclass(frozen=True)
class Contests(Example):
    contests: list[Contest]
    """The pair's own comes first."""


class Preferences(SupervisedTask[Contests]):
    stage = "reward"
    logged = ("loss", "pair_loss", "accuracy")

    def __init__(self, config: Config, tokenizer: Any, engine: Engine, note: Callable[[str], None]) -> None:
        reward = config.reward
        self._is_causal = value.is_causal(empty_classifier(str(reward.model)))
        if tokenizer.pad_token is None:  # without one, transformers scores no batch
            tokenizer.pad_token = tokenizer.eos_token
        usual = "chat" if tokenizer.chat_template and config.data.chat_template else "bare"
        reading = {
            "text": usual if reward.text == "auto" else reward.text,
            "append_eos": bool(reward.append_eos),
            "max_tokens": reward.max_tokens or config.data.max_tokens,
        }
        unread = tokenizer.pad_token_id if self._is_causal else None
        self.reader = Reader(reward.model_copy(update=reading), tokenizer, unread)
        super().__init__(config, tokenizer, engine, note)
        may_yield = reward.junk and reward.junk_weight and reward.junk_yields
        places = range(min(self.examples, _MEASURED_PAIRS) if may_yield else 0)
        pairs = [_sides(self.data.train[index_at(at, self.examples, config.seed)]) for at in places]
        self.contradictions = contradictions_of(pairs, reward.junk)
        if self.contradictions.weights:
            self.data.notes.append(self.contradictions.statement)

    def origin_of_settings(self) -> dict[str, Any]:
        return super().origin_of_settings() | {"reward.junk_yields": self.config.reward.junk_yields}

    def admits(self, row: Prompt, notes: Notes, place: str) -> bool:
        sides, limit = _sides(row), f"{self.reader.limit} tokens (data.max_tokens)"
        if any(not isinstance(side, str) and "tool_calls" in side[-1] for side in row.columns[ANSWERS].sides):
            # Only an answer's text is read, so a preferred call would teach that the empty answer wins.
            notes.count("Left out {rows} with a tool call for an answer", place)
            return False
        chosen, rejected = self._real(row)
        self.tokens_read.update(chosen, rejected)
        is_cut = max(len(chosen), len(rejected)) >= self.reader.limit
        if chosen == rejected and is_cut and sides[0] != sides[1]:
            notes.count(f"Left out {{rows}} whose two answers become identical when cut to {limit}", place)
        elif chosen == rejected:
            notes.count("Left out {rows} whose two answers are identical", place)
        elif is_cut:
            notes.count(f"Cut {{rows}} to their last {limit}", place)
        return chosen != rejected

    def read_weights(self, options: LoadOptions) -> SpanModel:
        return start_classifier(str(self.config.reward.model), options, self.config.seed)

    def make_ready(self, module: Any) -> None:
        reward, tokenizer, classifier = self.config.reward, self.tokenizer, module.transformer
        if isinstance(module, Encoder):
            module.separator = self.reader.separator
        remember_reading(self.reader.source, classifier.config)
        classifier.config.rlhf_junk = reward.junk
        classifier.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        self.vocabulary = Vocabulary(
            tokenizer, len(tokenizer), {tokenizer.pad_token_id}, [], self.engine.device
        )
        head = [classifier.get_parameter(name) for name in head_names(classifier)]
        make_trainable(module, reward)
        for weight in head:  # LoRA has frozen them
            weight.requires_grad_(True)

    def example(self, row: Prompt, chance: Random | None = None) -> Contests:
        reward, sides, margin = self.config.reward, _sides(row), row.columns[ANSWERS].margin
        texts = self._real(row)
        contests = [Contest(0, 1, 1.0, reward.margin if margin is None else margin)]
        if chance and reward.junk and reward.junk_weight:
            source = chance.randrange(2)
            other = self.data.train[chance.randrange(self.examples)]
            junk = self._junk(row, source, other, reward.junk, chance)
            # A causal model scores the start of a text on its way, for free. Of the others, one is drawn.
            free = [kind for kind in junk if self._is_start(junk[kind], texts[source])]
            paid = [kind for kind in junk if kind not in free]
            shares = {kind: 1 / len(free) for kind in free} | ({chance.choice(paid): 1.0} if paid else {})
            for kind, share in shares.items():
                winners = winners_over(kind, source, [answer for _, answer in sides])
                weight = reward.junk_weight * self.contradictions.weight(kind) * share / len(winners)
                contests += [Contest(winner, len(texts), weight) for winner in winners]
                texts.append(junk[kind])
        spans, outputs = self._laid_out(texts)
        return Contests(
            spans, 1, [c._replace(winner=outputs[c.winner], loser=outputs[c.loser]) for c in contests]
        )

    def figures(self, output: Tensor, examples: Sequence[Contests]) -> Tensor:
        sizes = [sum(len(span.tokens) - span.first for span in example.spans) for example in examples]
        figures = []
        for scores, example in zip(output[:, 0].float().split(sizes), examples, strict=True):
            winners, losers, weights, margins = map(list, zip(*example.contests, strict=True))
            leads = scores[winners] - scores[losers]
            losses = softplus(scores.new_tensor(margins) - leads)
            loss = (losses * scores.new_tensor(weights)).sum()
            figures.append(torch.stack([loss, losses[0], (leads[0].sign() + 1) / 2]))
        return torch.stack(figures)

    def evaluate(self, admission: Verdict | None = None) -> Evaluation:
        rows, ranks, texts = self.evaluated, self.engine.ranks, []
        for index in ranks.share(range(len(rows))):
            row, chance = rows[index], Random(f"{self.config.seed} held out {index}")
            kinds = JUNK_KINDS if index < self.config.eval.answers else ()
            chosen, rejected = self._real(row)
            junk = self._junk(row, 0, rows[index - 1], kinds, chance)
            texts.append(dict([("chosen", chosen), ("rejected", rejected), *junk.items()]))
        spans = [Span.last(tokens) for own in texts for tokens in own.values()]
        outputs = iter(read_spans(self.learner, spans))
        scores = ranks.join([{name: float(next(outputs)) for name in own} for own in texts])
        pairs = [
            ScoredPair(own.pop("chosen"), own.pop("rejected"), [len(text) for _, text in _sides(row)], own)
            for own, row in zip(scores, rows, strict=True)
        ]
        return evaluation_of(pairs, bool(self.data.held_out), self.contradictions)

    def shown(self, row: Prompt) -> str:
        chosen, rejected = (spelled(self.tokenizer, tokens) for tokens in self._real(row))
        return f"{chosen} ⟦beats⟧ {rejected}"

    def _real(self, row: Prompt) -> list[list[int]]:
        return [self.reader.tokens(*side) for side in _sides(row)]

    def _junk(
        self, row: Prompt, side: int, other: Prompt, kinds: Sequence[JunkKind], chance: Random
    ) -> dict[JunkKind, list[int]]:
        """The tokens of each kind that this side of the pair allows, and that is neither of its answers."""
        (prompt, answer), real = _sides(row)[side], self._real(row)
        spoiler = Spoiler(prompt, answer, _sides(other)[side][1] if other.text != row.text else "", chance)
        made = {
            kind: self.reader.tokens(prompt, text)
            for kind in kinds
            if (text := spoiler.junk(kind)) is not None
        }
        return {kind: tokens for kind, tokens in made.items() if tokens not in real}

    def _is_start(self, tokens: list[int], whole: list[int]) -> bool:
        return self._is_causal and whole[: len(tokens)] == tokens

    def _laid_out(self, texts: list[list[int]]) -> tuple[list[Span], list[int]]:
        """The spans that score these texts, and where among their outputs each text's score is."""
        if not self._is_causal:
            return [Span.last(text) for text in texts], list(range(len(texts)))
        first = max(0, len(os.path.commonprefix(texts)) - 1)  # noqa: RUF071 (what they share is computed once)
        spans, outputs = list[Span](), []
        for text in texts:
            host = next(
                (at for at, span in enumerate(spans) if self._is_start(text, span.tokens)), len(spans)
            )
            spans += [Span(text, first)] * (host == len(spans))
            outputs.append(sum(len(span.tokens) - first for span in spans[:host]) + len(text) - 1 - first)
        return spans, outputs


def _sides(row: Prompt) -> list[tuple[Prompt, str]]:
    """The chosen and the rejected answer, each after all the turns that lead to it."""
    sides = []
    for side in row.columns[ANSWERS].sides:
        *earlier, last = [{"content": side}] if isinstance(side, str) else side
        sides.append(
            (replace(row, messages=row.conversation() + earlier) if earlier else row, last["content"])
        )
    return sides
