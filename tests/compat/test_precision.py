import subprocess
import sys

import pytest
import torch

from rlhf.compat.precision import precision_findings
from rlhf.engine.device import Device, describe_device

V100 = Device("cuda", "Tesla V100", (7, 0))
T4 = Device("cuda", "Tesla T4", (7, 5))
A100 = Device("cuda", "A100", (8, 0))
CPU = Device("cpu")
SAFE = {"compute": "fp32", "trainable": {"fp32"}, "master_copy": False, "int8": False}


@pytest.mark.parametrize(
    ("device", "settings", "expected"),
    [
        (A100, {"trainable": {"fp32", "fp16"}}, "no fp32 master copy"),
        (V100, {"compute": "bf16"}, "Tesla V100 (compute capability 7.0)"),
        (T4, {"trainable": {"bf16"}}, "bf16 needs"),
        (V100, {"int8": True}, "int8 weights need"),
    ],
)
def test_each_trap_is_found(device, settings, expected):
    (finding,) = precision_findings(device, **SAFE | settings)
    assert (finding.kind, finding.step) == ("precision", 0)
    assert expected in finding.message


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        (V100, {"compute": "fp16"}),
        (V100, {"compute": "fp16", "trainable": {"fp16"}, "master_copy": True}),
        (T4, {"int8": True}),
        (A100, {"compute": "bf16", "trainable": {"bf16"}, "int8": True}),
        (CPU, {"compute": "bf16"}),
    ],
)
def test_safe_settings_pass(device, settings):
    assert precision_findings(device, **SAFE | settings) == []


def test_all_traps_are_reported_together():
    assert (
        len(precision_findings(V100, compute="bf16", trainable={"fp16"}, master_copy=False, int8=True)) == 3
    )


def test_a_cpu_is_described():
    assert describe_device(torch.device("cpu")) in (CPU, Device("cpu", bf16_instructions=True))


def test_importing_the_plain_guards_loads_no_torch():
    code = "import sys, rlhf.compat.precision, rlhf.guards.loss_watch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
