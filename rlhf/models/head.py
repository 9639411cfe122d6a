"""Gets between a causal model's trunk and its output head, and finds what the model does after the head."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def instead_of_head(transformer: Any, inputs: dict[str, Any], work: Callable[[Tensor], Tensor]) -> Tensor:
    """What `work` makes of the hidden states that the head would get.

    It runs as the head's one forward pass. So ZeRO-3 gathers the head for it, once, and again for its
    backward pass, however many blocks each rank has.
    """
    head, results = transformer.get_output_embeddings(), []

    def take(head: nn.Linear, _: Any, result: Tensor) -> Tensor:
        results.append(result)
        return result.new_zeros(1, 0, head.out_features)  # the model goes on with no logits

    own = vars(head).get("forward")
    head.forward = work
    try:
        with head.register_forward_hook(take):
            transformer(**inputs)
    finally:
        del head.forward
        if own:
            head.forward = own
    return results.pop()


def after_head(transformer: Any, logits: Tensor) -> Tensor:
    """The model's own capping or scaling of [rows, vocabulary]: its forward pass, with no layer run."""
    head, shell = transformer.get_output_embeddings(), copy.copy(transformer)
    ids = logits.new_zeros(1, len(logits), dtype=torch.long)
    for name, layer in transformer.named_children():
        if layer is head:
            vars(shell)[name] = _Skipped(layer, logits[None].clone())  # some go on in place
        elif next(layer.parameters(), None) is not None:
            vars(shell)[name] = _Skipped(layer, _TrunkOutput(logits.new_zeros(1, len(logits), 1)))
    return type(transformer).forward(shell, input_ids=ids).logits.squeeze(0)


def changes_logits(transformer: Any) -> bool | None:
    """Whether `after_head` does anything. None if the head cannot be run apart from the model."""
    head = transformer.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None
    given = torch.linspace(-100, 100, head.out_features, device=head.weight.device).repeat(2, 1)
    try:
        with torch.enable_grad():
            found = after_head(transformer, given)
        # A gradient would come from a weight that is used after the head.
        return None if found.requires_grad or len(found) != len(given) else not found.equal(given)
    except Exception:  # a model's own code may want anything of the layers that were skipped
        return None


class _Skipped:
    """Has a layer's attributes, and gives a ready result."""

    def __init__(self, layer: nn.Module, result: Any) -> None:
        self._layer, self._result = layer, result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._result

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._layer, name)
        return _Skipped(found, self._result) if isinstance(found, nn.Module) else found


class _TrunkOutput:
    """Hidden states, and None for a cache or whatever else is asked for."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
