"""Keeping the process no larger than what it holds."""

import ctypes
import sys


def release_memory() -> None:
    """glibc keeps freed feature maps for reuse, gigabytes of them, beside the large matrices that it maps apart."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
