"""The one definition of the distribution over the next token, for sampling, actor and reference alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.config.schema import GenerationConfig
from rlhf.models.logits import CHUNK_ELEMENTS, rows_in
from rlhf.rollout.floor import BLOCKED, Floor

GREEDY = -1.0
_SURE = 1 - 1e-6


class Draw(NamedTuple):
    tokens: Tensor  # [answers]
    logprobs: Tensor
    entropy: Tensor
    """NaN where the logits were not finite."""
    end_probability: Tensor
    """Of ending here, had the floor not blocked it."""
    kept: Tensor | None  # [answers, vocabulary / 8]
    """The tokens that top-k and top-p left, as bits. Recomputing them later could flip a near tie."""


@dataclass(frozen=True)
class Distribution:
    settings: GenerationConfig
    floor: Floor

    @property
    def truncates(self) -> bool:
        return self.settings.top_k > 0 or self.settings.top_p < 1

    def draw(self, logits: Tensor, levels: Tensor, uniforms: Tensor) -> Draw:
        """Sample by inverse CDF, so that an answer depends on its own random numbers alone.

        A row whose number is `GREEDY` takes its likeliest token.
        """
        size = rows_in(CHUNK_ELEMENTS, logits.is_cpu, logits.shape[1])
        if len(logits) <= size:
            return self._draw(logits, levels, uniforms)
        draws = map(self._draw, logits.split(size), levels.split(size), uniforms.split(size))
        return Draw._make(
            None if parts[0] is None else torch.cat(parts) for parts in zip(*draws, strict=True)
        )

    def _draw(self, logits: Tensor, levels: Tensor, uniforms: Tensor) -> Draw:
        logits = self._tempered(logits)
        end_probability = torch.zeros_like(uniforms)
        if self.floor.binds(levels):
            end_probability = (logits.softmax(-1)[:, self.floor.ending_ids] * self.floor.ends[levels]).sum(-1)
            logits = logits + self.floor.bias.index_select(0, levels)
        tokens = likeliest = _argmax(logits)
        highest = logits.gather(1, likeliest)
        kept = self._truncation(logits)
        if kept is not None:
            logits = logits.masked_fill(~kept, BLOCKED)
        probabilities = logits.softmax(-1)
        logprobs = (logits - highest).add_(probabilities.amax(-1, keepdim=True).log())  # spares a second exp
        if self.settings.temperature > 0:
            cumulative, uniforms = probabilities.cumsum(-1), uniforms[:, None]
            tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
            tokens = tokens.clamp(max=logits.shape[1] - 1)
            # Rounding in the sum can land on a blocked token.
            tokens = torch.where((probabilities.gather(1, tokens) > 0) & (uniforms >= 0), tokens, likeliest)
        chosen = logprobs.gather(1, tokens)[:, 0]
        entropy = -logprobs.clamp_(min=BLOCKED).mul_(probabilities).sum(-1)
        return Draw(
            tokens=tokens[:, 0],
            logprobs=chosen,
            entropy=entropy,
            end_probability=end_probability,
            kept=None if kept is None else _pack_bits(kept),
        )

    def logprobs(self, logits: Tensor, levels: Tensor, kept: Tensor | None) -> Tensor:
        """[tokens, vocabulary], renormalised over what the sampler was allowed to choose."""
        logits = self._tempered(logits)
        if self.floor.binds(levels):
            logits = logits + self.floor.bias.index_select(0, levels)
        if kept is not None:
            logits = logits.masked_fill(~_unpack_bits(kept, logits.shape[1]), BLOCKED)
        return logits.log_softmax(-1)

    def end_logits(self, logits: Tensor, levels: Tensor) -> Tensor:
        """The log-odds of ending, with no floor, at positions whose level is above 0."""
        logits, floor = self._tempered(logits), self.floor
        ending = logits[:, floor.ending_ids].masked_fill(~floor.ends[levels], BLOCKED)
        blocks_only_ending = levels - 1 + levels % 2
        return ending.logsumexp(-1) - (logits + floor.bias.index_select(0, blocks_only_ending)).logsumexp(-1)

    def _tempered(self, logits: Tensor) -> Tensor:
        temperature = self.settings.temperature
        return logits.float() if temperature in (0, 1) else logits.float() / temperature

    def _truncation(self, logits: Tensor) -> Tensor | None:
        top_k, top_p = self.settings.top_k, self.settings.top_p
        if not self.truncates:
            return None
        best, order = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
        probabilities = best.softmax(-1)
        within = probabilities.cumsum(-1) - probabilities < (top_p if top_p < 1 else 2)
        return torch.zeros_like(logits, dtype=torch.bool).scatter(1, order, within)


def early_end(end_probabilities: Tensor) -> Tensor:
    """The chance of ending at any of these positions (the last dimension)."""
    return -torch.log1p(-end_probabilities.clamp(max=_SURE)).sum(-1).expm1()


def _argmax(logits: Tensor) -> Tensor:
    """[rows, 1]. On a CPU torch's is not vectorised, and takes over ten times as long as numpy's."""
    if logits.is_cpu:
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    return logits.argmax(-1, keepdim=True)


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def _pack_bits(mask: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(mask, (0, -mask.shape[1] % 8))
    return (padded.unflatten(1, (-1, 8)) * _bit_values(mask.device)).sum(-1, dtype=torch.uint8)


def _unpack_bits(bits: Tensor, width: int) -> Tensor:
    return (bits[..., None] & _bit_values(bits.device)).bool().flatten(1)[:, :width]
