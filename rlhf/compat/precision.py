"""Number formats that kill a run, and can be seen before its first step."""

from typing import TYPE_CHECKING

from rlhf.core.findings import Finding

if TYPE_CHECKING:
    from rlhf.engine.device import Device


def precision_findings(
    device: "Device", *, compute: str, trainable: set[str], master_copy: bool, int8: bool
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
