"""One token's pass through Llama's, OPT's and GPT-2's layers, in half the operations that transformers takes.

On a CPU a small model's decoding is bound by Python and by reading the weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from rlhf.engine.cpu.linear import repacked
from rlhf.models.kv_cache import KVCache
from rlhf.models.lora import with_adapter

Step = Callable[[Tensor, Tensor, KVCache], Tensor]
"""From each row's token and position to its logits."""

_TOKENS_WORTH_REPACKING = {torch.float32: 96, torch.bfloat16: 12}


def lean_step(model: Any, new_tokens: int) -> Step | None:
    """For the present weights. Only on a CPU, and with no hooks to miss: ZeRO-3 gathers weights in them."""
    step = _STEPS.get(model.config.model_type)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    plain = all(weight.is_cpu and weight.dtype in (torch.float32, dtype) for weight in model.parameters())
    hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    if step is None or not plain or hooked or dtype not in _TOKENS_WORTH_REPACKING:
        return None
    return partial(step, model, _Through(dtype, repacks(dtype, new_tokens)))


def repacks(dtype: torch.dtype, new_tokens: int) -> bool:
    """Whether decoding holds a copy of the weights."""
    return new_tokens >= _TOKENS_WORTH_REPACKING.get(dtype, torch.inf)


class _Through:
    """Passes rows through a layer, or through none."""

    def __init__(self, dtype: torch.dtype, repack: bool) -> None:
        self._dtype, self._repack = dtype, repack
        self._passes: dict[Any, Callable[[Tensor], Tensor]] = {None: lambda rows: rows}

    def __call__(self, layer: Any, rows: Tensor) -> Tensor:
        if layer not in self._passes:
            self._passes[layer] = self._prepared(layer)
        return self._passes[layer](rows)

    def _prepared(self, layer: Any) -> Callable[[Tensor], Tensor]:
        if hasattr(layer, "lora_A"):
            return with_adapter(layer, self._prepared(layer.base_layer), self._dtype)
        return repacked(layer, self._dtype) if self._repack else layer.forward


def _llama(model: Any, through: _Through, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
    trunk = model.model
    hidden = trunk.embed_tokens.forward(tokens)
    cos, sin = (part[:, None] for part in trunk.rotary_emb.forward(hidden, positions[:, None]))
    half = sin.shape[-1] // 2
    sin[..., :half].neg_()
    for index, layer in enumerate(trunk.layers):
        attention, mlp = layer.self_attn, layer.mlp
        query, key, value = _heads(attention, through, _normed(layer.input_layernorm, hidden))
        if hasattr(attention, "q_norm"):
            query, key = _normed(attention.q_norm, query), _normed(attention.k_norm, key)
        query, key = ((part * cos).addcmul_(part.roll(half, -1), sin) for part in (query, key))
        hidden += through(attention.o_proj, cache.attend(index, query, key, value, None).flatten(1))
        normed = _normed(layer.post_attention_layernorm, hidden)
        gate = mlp.act_fn.forward(through(mlp.gate_proj, normed))
        hidden += through(mlp.down_proj, gate.mul_(through(mlp.up_proj, normed)))
    return through(model.lm_head, _normed(trunk.norm, hidden))


def _opt(model: Any, through: _Through, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
    trunk = model.model.decoder
    hidden = through(trunk.project_in, trunk.embed_tokens.forward(tokens))
    hidden = hidden + trunk.embed_positions.forward(None, position_ids=positions)
    for index, layer in enumerate(trunk.layers):
        attention, norms = layer.self_attn, (layer.self_attn_layer_norm, layer.final_layer_norm)
        before, after = (norms, (None, None)) if layer.do_layer_norm_before else ((None, None), norms)
        attended = cache.attend(index, *_heads(attention, through, through(before[0], hidden)), None)
        hidden = through(after[0], hidden.add_(through(attention.out_proj, attended.flatten(1))))
        inner = layer.activation_fn.forward(through(layer.fc1, through(before[1], hidden)))
        hidden = through(after[1], hidden.add_(through(layer.fc2, inner)))
    return through(model.lm_head, through(trunk.project_out, through(trunk.final_layer_norm, hidden)))


def _gpt2(model: Any, through: _Through, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
    trunk = model.transformer
    hidden = trunk.wte.forward(tokens) + trunk.wpe.forward(positions)
    for index, layer in enumerate(trunk.h):
        attention, mlp = layer.attn, layer.mlp
        joined = through(attention.c_attn, through(layer.ln_1, hidden))
        query, key, value = joined.view(len(hidden), 3, -1, 1, attention.head_dim).unbind(1)
        attended = cache.attend(index, query, key, value, attention.scaling)
        hidden += through(attention.c_proj, attended.flatten(1))
        hidden += through(mlp.c_proj, mlp.act.forward(through(mlp.c_fc, through(layer.ln_2, hidden))))
    return through(model.lm_head, through(trunk.ln_f, hidden))


def _heads(attention: Any, through: _Through, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = len(hidden), -1, 1, attention.head_dim
    return (
        through(attention.q_proj, hidden).view(shape),
        through(attention.k_proj, hidden).view(shape),
        through(attention.v_proj, hidden).view(shape),
    )


def _normed(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden.to(norm.weight.dtype), hidden.shape[-1:], norm.weight, norm.variance_epsilon)


_STEPS = {"opt": _opt, "gpt2": _gpt2, **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama)}
