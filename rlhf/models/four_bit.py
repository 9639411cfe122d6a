"""A frozen linear layer in 4 bits, on bitsandbytes' kernels.

bitsandbytes' own layer will not do. In eval mode, which is how every model trains here, it repacks its weight
on some processors into a form that has no backward pass. Its scales also lie outside its parameters, where
they would be neither shared between models nor told apart by a fingerprint.
"""

from typing import Any

import torch
from torch import Tensor, nn

LowRank = tuple[Tensor, Tensor]
"""Two factors, whose product is added to a weight."""


class FourBitLinear(nn.Linear):
    """`weight` and `scales` are of integer types, so that nothing that casts a model touches them."""

    def __init__(
        self, packed: Tensor, state: Any, bias: Any, is_conv1d: bool, earlier: LowRank | None = None
    ) -> None:
        """`state` is a QuantState. `earlier` is what a former run learned, which is finer than 4 bits."""
        from bitsandbytes import functional

        super().__init__(state.shape[1], state.shape[0], bias=False, device="meta")
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        self.weight = _frozen(packed.view(torch.uint8).view(-1, 1))
        self.scales = _frozen(scales.float().view(torch.int32).view(-1, 1))
        self.bias = bias
        self.up = _frozen(earlier[0]) if earlier else None
        self.down = _frozen(earlier[1]) if earlier else None
        self.is_conv1d = is_conv1d
        """The layer that it replaces has its weight as [inputs, outputs]."""
        self._format = {"shape": state.shape, "blocksize": state.blocksize, "quant_type": state.quant_type}

    def forward(self, input: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        bias = None if self.bias is None else self.bias.to(input.dtype)
        output = matmul_4bit(input, self.weight, self._state(input.dtype), bias=bias)
        if self.up is None or self.down is None:
            return output
        return output + input @ self.down.T.to(input.dtype) @ self.up.T.to(input.dtype)

    def low_rank(self, adapter: LowRank | None) -> LowRank | None:
        """All that is added to the weight in 4 bits, in fp32 on the host."""
        parts = [adapter] if adapter else []
        if self.up is not None and self.down is not None:
            parts.append((self.up.detach().float().cpu(), self.down.detach().float().cpu()))
        if not parts:
            return None
        return torch.cat([up for up, _ in parts], 1), torch.cat([down for _, down in parts])

    def dense(self, adapter: LowRank | None = None) -> Tensor:
        """The weight with which the layer that it replaces computes the same, in fp32 on the host."""
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(self.weight.detach(), self._state(torch.float32)).cpu()
        if factors := self.low_rank(adapter):
            weight.addmm_(*factors)
        return weight.T if self.is_conv1d else weight

    @property
    def dense_shape(self) -> tuple[int, int]:
        shape = self.out_features, self.in_features
        return shape[::-1] if self.is_conv1d else shape

    def _state(self, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales.view(torch.float32).flatten(), dtype=dtype, **self._format)


def four_bit_layers(model: nn.Module) -> dict[str, FourBitLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, FourBitLinear)}


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().cpu(), requires_grad=False)
