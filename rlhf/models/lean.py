"""One token's pass through Llama's and OPT's layers, in half the operations that transformers takes.

On a CPU a small model's decoding is bound by Python. The layers' own products are called, adapters included.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from rlhf.models.kv_cache import KVCache

Step = Callable[[Tensor, Tensor, KVCache], Tensor]
"""From each row's token and position to its logits."""


def lean_step(model: Any) -> Step | None:
    """Only for fp32 on a CPU, and with no hooks to miss: ZeRO-3 gathers its weights in them."""
    step = _STEPS.get(model.config.model_type)
    plain = all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())
    hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    if step is None or not plain or hooked or torch.is_autocast_enabled("cpu"):
        return None
    return partial(step, model)


def _llama(model: Any, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
    trunk = model.model
    hidden = trunk.embed_tokens.forward(tokens)
    cos, sin = (part[:, None] for part in trunk.rotary_emb.forward(hidden, positions[:, None]))
    half = sin.shape[-1] // 2
    sin[..., :half].neg_()
    for index, layer in enumerate(trunk.layers):
        attention, mlp = layer.self_attn, layer.mlp
        query, key, value = _heads(attention, _normed(layer.input_layernorm, hidden))
        if hasattr(attention, "q_norm"):
            query, key = _normed(attention.q_norm, query), _normed(attention.k_norm, key)
        query, key = ((part * cos).addcmul_(part.roll(half, -1), sin) for part in (query, key))
        hidden += attention.o_proj.forward(cache.attend(index, query, key, value, None).flatten(1))
        normed = _normed(layer.post_attention_layernorm, hidden)
        gate = mlp.act_fn.forward(mlp.gate_proj.forward(normed))
        hidden += mlp.down_proj.forward(gate.mul_(mlp.up_proj.forward(normed)))
    return model.lm_head.forward(_normed(trunk.norm, hidden))


def _opt(model: Any, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
    trunk = model.model.decoder
    hidden = _through(trunk.project_in, trunk.embed_tokens.forward(tokens))
    hidden += trunk.embed_positions.forward(None, position_ids=positions)
    for index, layer in enumerate(trunk.layers):
        attention, norms = layer.self_attn, (layer.self_attn_layer_norm, layer.final_layer_norm)
        before, after = (norms, (None, None)) if layer.do_layer_norm_before else ((None, None), norms)
        attended = cache.attend(index, *_heads(attention, _through(before[0], hidden)), None)
        hidden = _through(after[0], hidden.add_(attention.out_proj.forward(attended.flatten(1))))
        inner = layer.activation_fn.forward(layer.fc1.forward(_through(before[1], hidden)))
        hidden = _through(after[1], hidden.add_(layer.fc2.forward(inner)))
    return model.lm_head.forward(_through(trunk.project_out, _through(trunk.final_layer_norm, hidden)))


def _heads(attention: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = len(hidden), -1, 1, attention.head_dim
    return (
        attention.q_proj.forward(hidden).view(shape),
        attention.k_proj.forward(hidden).view(shape),
        attention.v_proj.forward(hidden).view(shape),
    )


def _normed(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _through(layer: Any, hidden: Tensor) -> Tensor:
    return hidden if layer is None else layer.forward(hidden)


_STEPS = {"opt": _opt, **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama)}
