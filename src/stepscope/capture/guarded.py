"""Decides who may change the machine's state, and when: among threads, signal handlers and the process's end."""

from __future__ import annotations

import abc
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from stepscope.capture import sigterm
from stepscope.capture.faults import is_the_jobs, log, optional
from stepscope.capture.output import Output
from stepscope.capture.recording import Recording

_TURN_PATIENCE_S = 0.5
_SIGTERM_PATIENCE_S = 10
"""How long the signal is held back for slow storage."""


class Guarded(abc.ABC):
    def __init__(self) -> None:
        self._running = False
        self._lock = threading.RLock()
        self._busy: int | None = None
        """The thread that is in a transition. A signal handler may have interrupted it."""
        self._stop_wanted: str | None = None
        self._held_back: list[Callable[[], None]] = []
        self._trapped = False
        self._quiet_until = 0
        """Before this step, a step needs no transition."""
        self._recording: Recording | None = None
        self._output: Output | None = None

    @abc.abstractmethod
    def _shut_down(self, patience_s: float | None = None) -> None: ...

    @abc.abstractmethod
    def _close_soon(self, reason: str | None) -> None: ...

    @contextlib.contextmanager
    def _transition(self) -> Iterator[None]:
        """Contain faults, and hold back what a signal handler asks for meanwhile."""
        self._busy, self._quiet_until = threading.get_ident(), 0
        try:
            yield
            if self._trapped:
                self._keep_trap()
        except Exception as error:
            if is_the_jobs(error):
                raise
            log.warning("stepscope stopped: %s: %s. Training goes on.", type(error).__name__, error)
            self._stop_wanted = "failed"
        finally:
            self._busy = None
            while self._held_back:
                self._held_back.pop(0)()
            if self._stop_wanted is not None and self._running:
                self._shut_down()

    def _keep_trap(self) -> None:
        self._trapped = self._recording is not None or (self._output is not None and self._output.saving)
        with optional():
            sigterm.set_trap(self._on_sigterm) if self._trapped else sigterm.clear_trap()

    def _on_sigterm(self, fatal: bool, proceed: Callable[[], None]) -> None:
        if self._busy == threading.get_ident():
            self._held_back.append(functools.partial(self._on_sigterm, fatal, proceed))
            return
        try:
            if fatal and self._running and self._lock.acquire(timeout=_TURN_PATIENCE_S):
                try:
                    if self._running and not self._on_wrong_thread():
                        self._stop_wanted = "interrupted"
                        self._shut_down(_SIGTERM_PATIENCE_S)
                        return
                finally:
                    self._lock.release()
            if self._recording is not None and self._recording.started:
                self._close_soon("the job received SIGTERM")
            if self._output is not None:
                self._output.wait(_SIGTERM_PATIENCE_S)
        finally:
            proceed()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        """Yield whether a window may be opened or closed from here. The lock's holder may be waiting for us."""
        locked = self._lock.acquire(timeout=_TURN_PATIENCE_S)
        try:
            free = locked and not self._busy and not self._on_wrong_thread()
            yield free and (not self._recording or self._recording.can_switch())
        finally:
            if locked:
                self._lock.release()

    def _on_wrong_thread(self) -> bool:
        recording = self._recording
        return recording is not None and threading.get_ident() != recording.thread
