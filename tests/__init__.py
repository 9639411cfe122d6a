import os
import platform

# The demo's models are trained here, and training turns rounding into other weights. Tests that follow one
# run's course were settled on torch's AVX2 kernels, and take another with its AVX-512 ones.
if platform.machine() == "x86_64":
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
