"""A device's time and memory, read without waking it or waiting for it."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from stepscope.capture.backends.torch_state import runtime_in_use
from stepscope.capture.faults import log, pass_on_the_jobs
from stepscope.runfolder.steplog import UNKNOWN

NO_MEMORY = (UNKNOWN, UNKNOWN)

_EAGER_LOOKS = 20
_LOOK_EVERY_NS = 10**9
_MEMORY_EVERY_NS = 10**8
"""torch builds dozens of dictionaries for each reading."""

_MOST_PENDING = 256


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
            if began is not None and len(self._pending) < _MOST_PENDING:
                self._pending.append((serial, time_ns, began, self._edge))
            self._poll()
            if now < self._next_memory:
                return NO_MEMORY
            self._next_memory = now + _MEMORY_EVERY_NS
            return _memory(self._runtime, self._index)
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
        if runtime is None or getattr(runtime, "is_current_stream_capturing", bool)():
            return False
        if runtime.__name__ == "torch.cuda":  # the others' events wait for the device or its queue when they are read
            self._edge = runtime.Event(enable_timing=True)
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
        """A device that holds tensors. An event on any other would make a context there, of hundreds of MB."""
        self._looks += 1
        self.idle_until = now + (_LOOK_EVERY_NS if self._looks > _EAGER_LOOKS else 0)
        try:
            runtime = runtime_in_use()
        except AttributeError:  # torch is still being imported
            return None
        for index in (runtime.current_device(), *range(runtime.device_count())) if runtime is not None else ():
            if _memory(runtime, index)[1] > 0:
                self._runtime, self._index, self.idle_until = runtime, index, 0
                break
        return self._runtime

    def _give_up(self, error: Exception) -> None:
        pass_on_the_jobs(error)
        self._runtime, self._edge, self.idle_until = None, None, math.inf
        self.awaited = math.inf
        self._pending.clear()
        log.warning("stepscope leaves the device out of its step log: %r. Training goes on.", error)


def _memory(runtime: Any, index: int) -> tuple[int, int]:
    stats = runtime.memory_stats_as_nested_dict(index)
    if "reserved_bytes" not in stats:
        return NO_MEMORY
    return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]
