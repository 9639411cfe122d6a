"""Tells the C library when to keep the memory of freed CPU tensors, and when to give it back."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_IN_HEAP = 2**25  # the most that glibc allows
_KEPT_BYTES = 2**30


def keep_freed_memory() -> None:
    """glibc returns a pass's activations to the kernel, and the next pass faults each page in again.

    This holds for the whole process, so it gives way to a user's own settings.
    """
    tuned = any(name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"))
    if platform.libc_ver()[0] != "glibc" or tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    """Shards lie among the whole tensors that they replace, so glibc's heap cannot shrink by itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
