"""Number formats that kill a run, and can be seen before its first step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlhf.guards.findings import Finding

if TYPE_CHECKING:
    import torch

BF16_CAPABILITY = (8, 0)
INT8_CAPABILITY = (7, 5)


@dataclass(frozen=True)
class Device:
    kind: str
    """As in `torch.device.type`."""
    name: str = ""
    capability: tuple[int, int] | None = None
    """NVIDIA's compute capability; None on other hardware."""

    @property
    def supports_bf16(self) -> bool:
        return self.capability is None or self.capability >= BF16_CAPABILITY

    @property
    def supports_int8(self) -> bool:
        return self.capability is None or self.capability >= INT8_CAPABILITY

    def __str__(self) -> str:
        label = self.name or f"this {self.kind} device"
        if self.capability is None:
            return label
        return f"{label} (compute capability {self.capability[0]}.{self.capability[1]})"


def describe_device(torch_device: "torch.device | str") -> Device:
    import torch

    device = torch.device(torch_device)
    if device.type != "cuda":
        return Device(device.type)
    # ROCm also calls itself cuda, but numbers its cards another way.
    capability = None if torch.version.hip else torch.cuda.get_device_capability(device)
    return Device("cuda", torch.cuda.get_device_name(device), capability)


def precision_findings(
    device: Device, *, compute: str, trainable: set[str], master_copy: bool, int8: bool
) -> list[Finding]:
    """`compute` and `trainable` name types as "fp32", "bf16" or "fp16"."""
    messages = []
    if "fp16" in trainable and not master_copy:
        messages.append(
            "Trainable weights are fp16 with no fp32 master copy. Small updates vanish and Adam's state "
            "underflows, so the loss turns NaN or shows as 0.0. Load the model in fp32, or cast the "
            "trainable weights to fp32, and leave fp16 to mixed precision."
        )
    if "bf16" in {compute, *trainable} and not device.supports_bf16:
        messages.append(
            f"bf16 needs compute capability 8.0, which {device} lacks, so it fails or is slowly emulated. "
            "Compute in fp16 with fp32 trainable weights, or in fp32."
        )
    if int8 and not device.supports_int8:
        messages.append(
            f"int8 weights need the tensor cores of compute capability 7.5, which {device} lacks: the loss "
            "shows as 0.0 in training and NaN in evaluation. Load the frozen weights in fp16 or 4 bits, or "
            "use a newer card."
        )
    return [Finding("precision", 0, message) for message in messages]
