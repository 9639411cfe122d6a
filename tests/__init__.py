import os
import platform

# The demo's models are trained here, and training turns rounding into other weights. Tests that follow one
# run's course need the same models on every machine, so torch must not pick its AVX-512 kernels.
if platform.machine() == "x86_64":
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
