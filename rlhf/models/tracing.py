"""Follows the memory of a training pass over fake tensors, which take none."""

import logging
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlhf.models.attention import PACKED
from rlhf.models.batch import Span, packed_batch, padded_batch
from rlhf.models.layers import recompute_layers
from rlhf.models.logits import BLOCK_ELEMENTS, CHUNK_ELEMENTS, rows_in
from rlhf.models.outline import Outline

CHUNK_COPIES = 4
"""In fp32, that a draw makes of a chunk of logits."""
_TRACED_LAYERS = 3
"""A first, a last, and one that stands for all between."""

logging.getLogger(fake_tensor.__name__).setLevel(logging.CRITICAL)  # it logs each error that it raises


@dataclass(frozen=True)
class Pass:
    rows: int
    length: int
    read: int
    """Positions of each row that get logits."""
    accumulates: bool
    """The gradients exist before it starts."""
    in_place: bool
    """Each weight's gradient is added where it lies, as on the CPU's fast path."""
    zero: bool
    """Weights are held in the compute type, with no autocast."""


@lru_cache(maxsize=16)
def trace(
    model: Outline, shape: Pass, dtype: torch.dtype, on_cpu: bool, fast_path: bool, recompute: bool
) -> float:
    """The most bytes, besides weights and gradients, in a forward and backward pass over fake tensors."""
    module = model.build(dtype if shape.zero or model.lora_rank else torch.float32, fast_path)
    layers = next((part for part in module.modules() if isinstance(part, nn.ModuleList)), nn.ModuleList())
    # A packed model's layers are all alike, and each takes a third of a second to trace.
    skipped = max(0, len(layers) - _TRACED_LAYERS) if model.packs(fast_path) else 0
    del layers[len(layers) - skipped :]
    if recompute:
        recompute_layers(module)
    autocast = dtype != torch.float32 and not shape.zero
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        trained = _fill_with_fakes(module, dtype if shape.zero else torch.float32)
        for weight in trained if shape.accumulates else ():
            weight.grad = torch.empty_like(weight)
        for layer in module.modules():
            if autocast and not on_cpu and isinstance(layer, nn.LayerNorm):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())  # as CUDA's autocast
        unseen = {size for w in trained if shape.in_place for size in (w.shape, w.shape[::-1])}
        try:
            with _Tally(module, unseen) as tally:
                if skipped:
                    _stand_in_for_layers(skipped, layers, tally, shape.accumulates)
                with torch.autocast("cpu", dtype if autocast else None, enabled=autocast):
                    hidden = _forward(module, shape)
                    head = module.get_output_embeddings() if model.has_logits else None
                    output, of_hidden = _read(head, hidden, on_cpu) if head else (hidden.sum(), None)
                del hidden
                output.backward(of_hidden)
        except RuntimeError:
            # Routing to experts cannot run on fake tensors. Such a model gets what dense layers tend to take.
            text = module.config.get_text_config()
            held = 2 if recompute else text.num_hidden_layers
            logits = min(shape.rows * shape.read * text.vocab_size, BLOCK_ELEMENTS[on_cpu]) * model.has_logits
            copies = 4 * CHUNK_COPIES * min(logits, CHUNK_ELEMENTS[on_cpu])
            return (
                shape.rows * shape.length * held * text.hidden_size * 40 + logits
            ) * dtype.itemsize + copies
    gradients = _trained_bytes(module) + (skipped and skipped * _trained_bytes(layers[-1]))
    return tally.peak - (0 if shape.accumulates else gradients)


def _stand_in_for_layers(count: int, layers: nn.ModuleList, tally: "_Tally", accumulates: bool) -> None:
    """Each holds what the middle one does, until the backward pass leaves its gradients in place of that."""
    _, middle, last = layers
    before: list[int] = []

    def hold(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        held = count * (tally.now - before[0])
        gradients = 0 if accumulates else count * _trained_bytes(middle)
        tally.add(held)
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: tally.add(gradients - held))

    middle.register_forward_pre_hook(lambda *_: before.append(tally.now))
    last.register_forward_pre_hook(hold)


def _trained_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)


def _fill_with_fakes(module: nn.Module, trained_dtype: torch.dtype) -> list[nn.Parameter]:
    """Autocast ignores the meta device. Returns the weights that are trained."""
    fakes = {
        weight: nn.Parameter(
            torch.empty(weight.shape, dtype=trained_dtype if weight.requires_grad else weight.dtype),
            weight.requires_grad,
        )
        for weight in module.parameters()
    }
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, fakes[weight])
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return [weight for weight in fakes.values() if weight.requires_grad]


def _forward(module: Any, shape: Pass) -> Tensor:
    cpu = torch.device("cpu")
    if module.config._attn_implementation == PACKED:  # its memory does not depend on where sequences end
        batch = packed_batch([Span([0] * shape.rows * shape.length, 0)], cpu)
    else:
        batch = padded_batch([Span([0] * shape.length, 0)] * shape.rows, cpu)
    return module.base_model(**batch.inputs).last_hidden_state.flatten(0, 1)[: shape.rows * shape.read]


def _read(head: Any, hidden: Tensor, on_cpu: bool) -> tuple[Tensor, Tensor]:
    """Takes the memory that `logits.Blocks` does, in fewer operations. Returns `hidden` and its gradient."""
    vocabulary = len(head.weight)
    size = rows_in(BLOCK_ELEMENTS, on_cpu, vocabulary)
    for block in hidden.detach().split(size)[:2]:  # the second finds the head's gradient in its way
        logits = head(block.requires_grad_())
        # A log-softmax and two gradients, of which one takes the logits' place if there is but one chunk.
        chunk = rows_in(CHUNK_ELEMENTS, on_cpu, vocabulary)
        torch.empty((3 * chunk if len(hidden) > chunk else 2 * len(hidden)) * vocabulary)
        logits.backward(logits.detach())
        del logits
    return hidden, torch.empty_like(hidden)


class _Tally(TorchDispatchMode):
    """Follows the bytes of every tensor that is made, until it is freed."""

    def __init__(self, module: nn.Module, unseen_shapes: set[Any]) -> None:
        super().__init__()
        held = [tensor for weight in module.parameters() for tensor in (weight, weight.grad)]
        self._bytes = {id(tensor.untyped_storage()): 0 for tensor in held if tensor is not None}
        self._unseen_shapes = unseen_shapes
        self.now = self.peak = 0

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in self._bytes:
                self._bytes[id(storage)] = 0 if tensor.shape in self._unseen_shapes else storage.nbytes()
                self.add(self._bytes[id(storage)])
                weakref.finalize(storage, self._free, id(storage))
        return result

    def _free(self, key: int) -> None:
        self.now -= self._bytes.pop(key)
