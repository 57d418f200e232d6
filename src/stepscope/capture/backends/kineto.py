"""Keeps what Kineto does as it first starts, and ever after, away from the job."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

from stepscope.capture.faults import optional
from stepscope.capture.threads import signal_mask


@contextlib.contextmanager
def starting_quietly() -> Iterator[None]:
    """Kineto reads its log level once, and starts threads that last as long as the process."""
    _see_to_children()
    ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        with signal_mask():
            yield
    finally:
        if ours:
            del os.environ["KINETO_LOG_LEVEL"]


@functools.cache
def _see_to_children() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_skip_inherited_destructors)


def _skip_inherited_destructors() -> None:
    """One of Kineto's would wait for ever for a thread that a forked child does not have.

    C runs its exit handlers last to first, after all of Python's. These two flush its streams and end the process.
    """
    with optional():
        import ctypes

        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
