"""Runs slow file work off the training thread, in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from stepscope.capture.faults import log
from stepscope.capture.threads import signal_mask


class Background:
    """Has a thread only while there is work. It is no daemon, so the work ends before exit, and a join returns."""

    def __init__(self) -> None:
        self._tasks: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()  # a signal handler may stop the profiler inside `submit`
        self._thread: threading.Thread | None = None

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._thread is not None:
                return
            thread = threading.Thread(target=self._drain, name="stepscope-save", daemon=False)
            try:
                with signal_mask():
                    thread.start()
            except RuntimeError:  # the interpreter is exiting, or out of threads
                self._drain()
            else:
                self._thread = thread

    @property
    def busy(self) -> bool:
        return self._thread is not None

    def wait(self, patience_s: float | None = None) -> None:
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():  # a task may stop the profiler
            thread.join(patience_s)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._thread = None
                    return
                task = self._tasks.popleft()
            try:
                task()
            except Exception as error:
                log.warning("stepscope could not write its files: %s. Training goes on.", error)
