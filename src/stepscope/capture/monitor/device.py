"""A device's time and memory, read without waking it or waiting for it."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from stepscope.capture.backends.torch_graphs import in_capture
from stepscope.capture.backends.torch_state import devices_in_use, memory_bytes, runtime_in_use
from stepscope.capture.faults import log, pass_on_the_jobs
from stepscope.runfolder.steplog import UNKNOWN

NO_MEMORY = (UNKNOWN, UNKNOWN)

_EAGER_LOOKS = 20
_LOOK_EVERY_NS = 10**9
_MEMORY_EVERY_NS = 10**8
"""torch builds dozens of dictionaries for each reading."""

_MOST_PENDING = 256


class _Events:
    """One device's events, used in turn and never freed. Freeing one aborts a forked child, such as a worker."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._events: deque[Any] = deque()

    def take(self) -> Any:
        """One that no pending step still needs: each has two."""
        if len(self._events) < 2 * _MOST_PENDING + 2:
            import ctypes

            self._events.append(self._runtime.Event(enable_timing=True))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._events[-1]))  # or the child's exit would free it
        else:
            self._events.rotate(-1)
        return self._events[-1]


_events: dict[tuple[int, int], _Events] = {}


class Device:
    """Only the training thread calls this. From any other, a query could spoil a graph that is being captured."""

    def __init__(self) -> None:
        self.awaited: float = math.inf
        """The serial of the first step that the device may not have finished."""
        self.idle_until: float = 0
        """While no device is in use, when to look for one again."""
        self._pending: deque[tuple[int, list[int], Any, Any]] = deque()
        self._runtime: Any = None
        self._index = self._looks = 0
        self._edge: Any = None
        self._next_memory = 0

    def end_step(self, serial: int, now: int, time_ns: list[int]) -> tuple[int, int]:
        """Return the bytes allocated and reserved. The step's time is put into `time_ns` later."""
        try:
            began = self._edge
            if not self._set_edge(now):
                return NO_MEMORY
            if began is not None and self._edge is not None:
                self._pending.append((serial, time_ns, began, self._edge))
            self._poll()
            if now < self._next_memory:
                return NO_MEMORY
            self._next_memory = now + _MEMORY_EVERY_NS
            return memory_bytes(self._runtime, self._index) or NO_MEMORY
        except Exception as error:
            self._give_up(error)
            return NO_MEMORY

    def restart(self, now: int) -> None:
        """Leave out what has happened since the last step ended."""
        if now >= self.idle_until:
            try:
                if self._set_edge(now):
                    self._poll()
            except Exception as error:
                self._give_up(error)

    def _set_edge(self, now: int) -> bool:
        self._edge = None
        runtime = self._runtime or self._find(now)
        if runtime is None or in_capture or getattr(runtime, "is_current_stream_capturing", bool)():
            return False
        # The others' events wait for the device or its queue when they are read.
        if runtime.__name__ == "torch.cuda" and len(self._pending) < _MOST_PENDING:
            self._edge = _events[id(runtime), self._index].take()
            self._edge.record(runtime.current_stream(self._index))
        return True

    def _poll(self) -> None:
        pending = self._pending
        while pending and pending[0][3].query() and pending[0][2].query():
            _, time_ns, began, ended = pending.popleft()
            if (milliseconds := began.elapsed_time(ended)) >= 0:  # the job may have changed streams
                time_ns[0] = round(milliseconds * 1e6)
        self.awaited = pending[0][0] if pending else math.inf

    def _find(self, now: int) -> Any:
        self._looks += 1
        self.idle_until = now + (_LOOK_EVERY_NS if self._looks > _EAGER_LOOKS else 0)
        try:
            runtime = runtime_in_use()
        except AttributeError:  # torch is still being imported
            return None
        if runtime is not None and (used := devices_in_use(runtime)):
            self._runtime, self._index, self.idle_until = runtime, used[0], 0
            _events.setdefault((id(runtime), used[0]), _Events(runtime))
        return self._runtime

    def _give_up(self, error: Exception) -> None:
        pass_on_the_jobs(error)
        self._runtime, self._edge, self.idle_until = None, None, math.inf
        self.awaited = math.inf
        self._pending.clear()
        log.warning("stepscope leaves the device out of its step log: %r. Training goes on.", error)
