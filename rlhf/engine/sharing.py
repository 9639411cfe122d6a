"""Holds one copy of frozen weights that several models have loaded."""

from weakref import WeakValueDictionary

from torch import Tensor, nn


class FrozenWeights:
    """Found by value, so it does not matter under which name or class a trunk was loaded."""

    def __init__(self) -> None:
        self._held = WeakValueDictionary[tuple[object, ...], Tensor]()

    def share(self, module: nn.Module) -> None:
        """Not for a model that is sharded, or moves between devices."""
        for weight in module.parameters():
            if weight.requires_grad or weight.ndim < 2:
                continue
            start = weight.flatten()[:64].tolist()
            twin = self._held.setdefault((weight.shape, weight.dtype, *start), weight)
            if twin is not weight and twin.equal(weight.to(twin.device)):
                weight.data = twin.data
