"""Watches for the job's own use of torch's profiler.

torch has one profiler session per process. A second one starts without an error, and the process
segfaults when the first one stops. torch offers no way to see a session that is warming up, so the
methods through which every session passes are wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from stepscope.capture.faults import optional
from stepscope.capture.wrapping import hide_frame

RIVAL = "the job is using one of torch's profilers itself, and torch allows one at a time"

listeners: list[Callable[[], bool | None]] = []
"""Called just before a session that is not ours takes torch's profiler. True: ours stays open on another thread."""

_NOT_THIS_THREADS = "Can't disable Kineto profiler"
"""How older versions of torch refuse a session while another thread has one. Newer ones end that one's trace."""

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()
_thread = threading.local()


def watch(torch: Any) -> None:
    """Begin watching. Later calls do nothing."""
    profilers = torch.autograd.profiler
    _watch(torch, profilers.profile, "_prepare_trace")
    # These fail to start while any other session is recording.
    legacy = getattr(getattr(torch.autograd, "profiler_legacy", None), "profile", None)
    for kind in (getattr(profilers, "emit_nvtx", None), getattr(profilers, "emit_itt", None), legacy):
        if kind is not None:
            _watch(torch, kind, "__enter__")


def _watch(torch: Any, kind: Any, opening: str) -> None:
    if getattr(kind, "_stepscope_watches", False):
        return
    begin, leave = getattr(kind, opening), kind.__exit__

    @functools.wraps(begin)
    def watched_begin(session: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(_thread, "ours", False) and getattr(session, "enabled", True):
            left_open = [listener() for listener in tuple(listeners)]
            with optional():
                stop_retired()
            _sessions.add(session)
            if any(left_open):
                try:
                    return begin(session, *args, **kwargs)
                except RuntimeError as error:
                    if _NOT_THIS_THREADS not in str(error):
                        raise
                _end_kineto_trace(torch)
        return begin(session, *args, **kwargs)

    @functools.wraps(leave)
    def watched_exit(session: Any, *args: Any, **kwargs: Any) -> Any:
        _sessions.discard(session)
        return leave(session, *args, **kwargs)

    hide_frame(watched_begin)
    hide_frame(watched_exit)
    setattr(kind, opening, watched_begin)
    kind.__exit__ = watched_exit
    kind._stepscope_watches = True


def _end_kineto_trace(torch: Any) -> None:
    """There is one for the process, and any session that stops ends it."""
    profilers = torch.autograd.profiler
    brief = profilers.profile(use_kineto=True)
    profilers._enable_profiler(brief.config(), brief.kineto_activities)
    profilers._disable_profiler()


@contextlib.contextmanager
def our_session() -> Iterator[None]:
    _thread.ours = True
    try:
        yield
    finally:
        _thread.ours = False


def retire(torch: Any, session: Any) -> None:
    """Give up a recording session that a rival on another thread has displaced.

    Stopping it while the rival runs would crash the rival. Until then it is only kept from growing.
    """
    torch.autograd._enable_record_function(False)
    _thread.retired = (torch, session)
    stop_retired()


def stop_retired() -> None:
    if getattr(_thread, "retired", None) is None or len(_sessions):
        return
    (torch, session), _thread.retired = _thread.retired, None
    with _lent_trace(torch):
        session.stop_trace()
    torch.autograd._enable_record_function(True)


@contextlib.contextmanager
def _lent_trace(torch: Any) -> Iterator[None]:
    """Keep a Kineto trace running, since a stop without one segfaults. Only a thread with no session can start it."""
    lender = torch.autograd.profiler.profile(use_kineto=True)
    results: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    returned = threading.Event()

    def lend() -> None:
        _thread.ours = True
        try:
            lender.__enter__()
            results.put(None)
            returned.wait()
            lender._prepare_trace()  # for an ordinary session a prepared trace is enough
            lender.__exit__(None, None, None)
            results.put(None)
        except Exception as error:
            results.put(error)

    # An executor would refuse work once the main thread has ended.
    other = threading.Thread(target=lend, daemon=True)
    try:
        other.start()
        if error := results.get():
            raise error
        yield
    finally:
        returned.set()
        if other.is_alive():
            other.join()
    if error := results.get():
        raise error


def rival_active(torch: Any) -> bool:
    """Whether some session is warming up or recording. Ask only while ours is not recording."""
    return bool(
        len(_sessions)
        or getattr(torch.autograd.profiler, "_is_profiler_enabled", False)
        or torch.autograd._profiler_enabled()
    )
