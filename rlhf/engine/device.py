"""What a device can do, and whether the installed torch can use it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass

import torch

from rlhf.core.errors import InputError

BF16_CAPABILITY = (8, 0)
INT8_CAPABILITY = (7, 5)


@dataclass(frozen=True)
class Device:
    kind: str
    """As in `torch.device.type`."""
    name: str = ""
    capability: tuple[int, int] | None = None
    """NVIDIA's compute capability; None on other hardware."""
    bf16_instructions: bool = False
    """Of a CPU. One without them emulates bf16, which is several times slower than fp32."""

    @property
    def supports_bf16(self) -> bool:
        return self.capability is None or self.capability >= BF16_CAPABILITY

    @property
    def supports_int8(self) -> bool:
        return self.capability is None or self.capability >= INT8_CAPABILITY

    def runs(self, architectures: list[str]) -> bool:
        """Whether a build for these, named as by `torch.cuda.get_arch_list`, has kernels for this device."""
        if self.capability is None or not architectures:
            return True
        for kind, major, minor, exact in re.findall(r"(sm|compute)_(\d+)(\d)(a?)", " ".join(architectures)):
            built = (int(major), int(minor))
            # A binary also runs on later cards of its major version, and PTX on all later ones.
            carries_over = not exact and (kind == "compute" or built[0] == self.capability[0])
            if built == self.capability or (built < self.capability and carries_over):
                return True
        return False

    def __str__(self) -> str:
        label = self.name or f"this {self.kind} device"
        if self.capability is None:
            return label
        return f"{label} (compute capability {self.capability[0]}.{self.capability[1]})"


def describe_device(torch_device: torch.device | str) -> Device:
    device = torch.device(torch_device)
    if device.type != "cuda":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
        return Device(device.type, bf16_instructions=native and torch.backends.mkldnn.is_available())
    # ROCm also calls itself cuda, but numbers its cards another way.
    capability = None if torch.version.hip else torch.cuda.get_device_capability(device)
    return Device("cuda", torch.cuda.get_device_name(device), capability)


def require_kernels(device: Device, architectures: list[str]) -> None:
    if not device.runs(architectures):
        raise InputError(
            f"torch {torch.__version__} has no kernels for {device}, only for {', '.join(architectures)}. "
            f"Install a build that has: {_install_command(device)}"
        )


def unused_gpu_warning() -> str | None:
    """For a run on the CPU: whether the driver lists a card that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    said = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    if card := re.match(r"(.+), (\d+)\.(\d), (.+)", said):
        device = Device("cuda", card[1], (int(card[2]), int(card[3])))
        cause = (
            f"torch {torch.__version__} cannot use {device} with driver {card[4]}. "
            f"Update the driver, or install another build: {_install_command(device)}"
        )
    elif "version mismatch" in said:
        cause = "NVIDIA's driver and its libraries differ in version. After an update, restart the machine."
    else:
        return None
    return f"WARNING: THE GPU IS NOT USED, and this runs on the CPU. {cause}"


def _install_command(device: Device) -> str:
    """The CUDA 12.6 build has kernels for 5.0 to 9.0. Both run on drivers too old for CUDA 13."""
    build = "cu129" if device.capability and device.capability >= (10, 0) else "cu126"
    return (
        f"pip install uv && uv pip install --python {shlex.quote(sys.executable)} --torch-backend {build} "
        f"--reinstall-package torch torch=={torch.__version__.partition('+')[0]}"
    )
