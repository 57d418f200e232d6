"""Tunes the allocator of a process that is stepscope's own, which a program that calls `load` is not."""

from __future__ import annotations

import contextlib
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
"""glibc's numbers for its options."""
_LARGEST_REUSED = 16 << 20
_MOST_KEPT = 128 << 20


def reuse_freed_memory() -> None:
    """glibc hands most arrays back to the system as they are freed. Faulting them in again is a tenth of a report."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        set_option = ctypes.CDLL(None).mallopt
        set_option(_MMAP_THRESHOLD, _LARGEST_REUSED)
        set_option(_TRIM_THRESHOLD, _MOST_KEPT)
        set_option(_ARENA_MAX, max(len(os.sched_getaffinity(0)) // 2, 1))
