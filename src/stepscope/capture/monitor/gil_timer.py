"""Has faulthandler write the stacks when the GIL is stuck, and so no Python thread can.

faulthandler reads frames without the GIL, which is safe only while they stand still. So its timer is put back for as
long as the watchdog can run, and `gil_gate` guards its output. Cancelling a timer that has run out waits, with the GIL
held, until the gate has opened and the stacks are through.
"""

from __future__ import annotations

import contextlib
import faulthandler
import io
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

from stepscope.runfolder.stalls import TIMER_NAME, Stall

_FUNCTION = "dump_traceback_later"
_lock = threading.RLock()
_holder: GilTimer | None = None


class GilTimer:
    """Made and stopped on the training thread. The rest is for the watchdog's."""

    def __init__(self) -> None:
        can_start_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
        self.usable = sys.platform == "linux" and can_start_python and not _pytest_has_it() and not _reaps_children()
        self._callers: set[str] | None = {
            frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())
        }
        self._file: io.FileIO | None = None
        self._pipe: io.FileIO | None = None
        self._deadlines: socket.socket | None = None
        self._thread_id = self._start = self._references = 0
        self._was_stuck = False
        self.seconds, self._due = 0.0, math.inf

    @property
    def left_s(self) -> float:
        return self._due - time.monotonic()

    def is_open(self, thread_id: int) -> bool:
        return self._file is not None and self._thread_id == thread_id

    def open(self, folder: Path, thread_id: int, seconds: float) -> None:
        """A gate serves once."""
        self.close()
        callers, self._callers = self._callers, None
        if callers is not None and _the_job_has_it(callers - {__file__}):
            self.usable = False
            return
        self._file, self._thread_id = io.FileIO(folder / TIMER_NAME, "a+"), thread_id
        self._start = self._file.write(Stall(thread_id).to_json())
        # A worker forked meanwhile would inherit the pipes, and Popen would wait for it to exit.
        with _lock:
            starter = self._start_gate(self._file)
        self.put_back(seconds)
        starter.wait()

    def _start_gate(self, file: io.FileIO) -> subprocess.Popen[bytes]:
        self._deadlines, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._deadlines.setblocking(False)
        reading, writing = os.pipe()
        self._pipe = io.FileIO(writing, "w")
        with theirs, io.FileIO(reading):
            os.set_blocking(writing, False)
            while self._pipe.write(bytes(1 << 16)):
                pass
            os.set_blocking(writing, True)
            given = (theirs.fileno(), reading, file.fileno())
            if min(given) < 3:
                raise OSError("the job has closed a standard stream")
            script = Path(__file__).with_name("gil_gate.py")
            command = [sys.executable, "-I", "-S", str(script), *map(str, (os.getpid(), *given))]
            nothing = subprocess.DEVNULL
            # In a session of its own, it is spared the signals that pause or end the job's group.
            return subprocess.Popen(
                command, stdin=nothing, stdout=nothing, stderr=nothing, pass_fds=given, start_new_session=True
            )

    def put_back(self, seconds: float) -> None:
        """Let it run out after `seconds`, or a fifth more. Setting it starts a thread, so that is seldom done."""
        global _holder
        with _lock:
            if _holder is self and 1.1 * seconds < self.left_s <= 1.2 * seconds:
                return
            due = time.monotonic() + 1.2 * seconds
            # Telling the gate lets go of the GIL, which may stick just then. So a timer with time left runs on.
            if not self.usable or self.left_s <= seconds:
                self.cancel()
            if not (self.usable and self._pipe and self._deadlines and _holder in (None, self) and self.left_s > 0):
                return
            if not self._tell_gate(due):  # without the gate, the timer is not safe
                self.stop()
                self._due = math.inf
                return
            if _holder is self and (self.left_s <= 0 or self._was_replaced()):
                self._tell_gate(self._due)  # or cancelling would wait for the new deadline
                self.cancel()
                return
            self.seconds, self._due = seconds, due
            faulthandler.dump_traceback_later(1.2 * seconds, file=self._pipe)
            self._references, _holder = sys.getrefcount(self._pipe), self

    def _tell_gate(self, due: float) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._deadlines and self._deadlines.send(repr(due).encode(), socket.MSG_NOSIGNAL))
        return False

    def cancel(self) -> None:
        global _holder
        with _lock:
            if _holder is not self:
                return
            _holder = None
            # After a pause the gate is still shut, and what follows the cancelling is of no use.
            with contextlib.suppress(OSError):
                self._was_stuck = self.left_s <= 0 and self._written() > 0
            if self._was_replaced():
                self.usable = False
            else:
                faulthandler.cancel_dump_traceback_later()

    def take_stacks(self) -> bytes:
        """What was written, if the timer ran out for a stuck GIL."""
        if self._file is None or self.left_s > 0:
            return b""
        self.cancel()
        stacks = b""
        with contextlib.suppress(OSError):
            stacks = os.pread(self._file.fileno(), self._written(), self._start) if self._was_stuck else b""
        self.close()
        return stacks

    def stop(self) -> None:
        self.usable = False
        self.cancel()

    def close(self) -> None:
        self.cancel()
        file = self._file
        self.let_go()
        if file is not None:
            with contextlib.suppress(OSError):
                os.unlink(file.name)

    def let_go(self) -> None:
        held, self._file, self._pipe, self._deadlines = (self._deadlines, self._pipe, self._file), None, None, None
        self._due, self._was_stuck = math.inf, False
        for each in held:
            with contextlib.suppress(OSError):
                if each is not None:
                    each.close()

    def _was_replaced(self) -> bool:
        """faulthandler lets go of our pipe when someone else sets or cancels the timer."""
        return sys.getrefcount(self._pipe) < self._references

    def _written(self) -> int:
        return 0 if self._file is None else max(os.fstat(self._file.fileno()).st_size - self._start, 0)


def _reaps_children() -> bool:
    """Such a job would meet the gate's starter. A DataLoader's handler looks only at its own workers."""
    handler = signal.getsignal(signal.SIGCHLD)
    return callable(handler) and not getattr(handler, "__module__", "").startswith("torch.")


def _pytest_has_it() -> bool:
    if "_pytest.faulthandler" not in sys.modules:
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "pytest_runtest_protocol":
            return float(frame.f_locals["item"].config.getini("faulthandler_timeout") or 0) > 0
    return False


def _the_job_has_it(callers: set[str]) -> bool:
    """Python cannot be asked whether the timer is set, so look for code that would set it."""
    files = set(callers)
    for name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is type(sys) else {}
        file = str(names.get("__file__") or "")
        # The job's own code may import it inside a function.
        own = name.partition(".")[0] not in sys.stdlib_module_names and "-packages" not in file
        if (own or "faulthandler" in names or _FUNCTION in names) and not name.startswith(("stepscope", "_pytest")):
            files.add(file)
    if any(_FUNCTION in word for word in getattr(sys, "orig_argv", ())):
        return True
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            if file.endswith(".py") and f"{_FUNCTION}(".encode() in Path(file).read_bytes():
                return True
    return False


class _AroundFork:
    """A child would inherit the timer without its thread, and wait for that for ever as it exits."""

    timer: GilTimer | None = None

    def before(self) -> None:
        _lock.acquire()
        self.timer = _holder
        if self.timer is not None:
            self.timer.cancel()

    def in_parent(self) -> None:
        timer, self.timer = self.timer, None
        try:
            if timer is not None:
                with contextlib.suppress(RuntimeError, OSError):  # out of threads
                    timer.put_back(timer.seconds)
        finally:
            _lock.release()

    def in_child(self) -> None:
        global _lock
        _lock, timer, self.timer = threading.RLock(), self.timer, None
        if timer is not None:
            timer.let_go()


if hasattr(os, "register_at_fork"):
    _fork = _AroundFork()
    os.register_at_fork(before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child)
