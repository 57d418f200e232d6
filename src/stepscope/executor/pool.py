"""A pool of local processes.

They are fresh interpreters that import stepscope alone. `multiprocessing` would either run the user's script again, or
fork a process in which torch and DuckDB have threads.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from stepscope.executor import worker
from stepscope.executor.base import ATTEMPTS, KILLED, Executor, Failure, InProcess, Item, Result, Task, raising
from stepscope.trace.sql import cores

_AHEAD = 16
"""Results for each worker that may wait for a slower, earlier one."""
_PROGRAM = "import gc, sys; gc.set_threshold(100_000); sys.path[:] = sys.argv[3:]; "
_PROGRAM += f"from {worker.__name__} import serve; serve(int(sys.argv[1]), sys.argv[2])"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class _Killed(Exception):
    pass


class _CannotStart(Exception):
    pass


@dataclass(frozen=True)
class Pool(Executor):
    size: int

    def results(self, task: Task[Item, Result], items: Sequence[Item]) -> Generator[Result | Failure]:
        size, done = min(self.size, len(items)), 0
        if size > 1 and sys.executable and not getattr(sys, "frozen", False):
            with contextlib.suppress(_CannotStart), contextlib.closing(_Workers(size)) as workers:
                for result in _in_order(workers, task.work, items):
                    yield result
                    done += 1
        yield from InProcess().results(task, items[done:])


def _in_order(workers: _Workers, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result | Failure]:
    def submit(item: Item) -> Future[bytes]:
        return workers.submit(pickle.dumps((work, item)))

    due: deque[Future[bytes]] = deque()
    for done, item in enumerate(items):
        due.extend(map(submit, items[done + len(due) : done + _AHEAD * workers.size]))
        future = due.popleft()
        for _ in range(ATTEMPTS - 1):
            if isinstance(future.exception(), _Killed):
                wait(due)
                workers.dismiss_idle()  # they hold memory, and may have been killed too
                future = submit(item)
        yield KILLED if isinstance(future.exception(), _Killed) else raising(pickle.loads(future.result()))


class _Workers:
    """A thread for each process, which starts it when there is work, and again after a death."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size, "stepscope-pool")
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lock, self._closed = threading.Lock(), False
        self._scratch = ""
        """For the workers' temporary files, which a killed one cannot remove."""
        with contextlib.suppress(OSError):
            self._scratch = tempfile.mkdtemp(prefix="stepscope-pool-")

    def submit(self, request: bytes) -> Future[bytes]:
        return self._threads.submit(self._ask, request)

    def dismiss_idle(self) -> None:
        """Only while no request is under way."""
        for thread in list(self._processes):
            self._drop(thread)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                _kill(process)
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            _reap(process)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _ask(self, request: bytes) -> bytes:
        process = self._processes.get(threading.get_ident()) or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            worker.send(process.stdin, request)
            if (reply := worker.receive(process.stdout)) is not None:
                return reply
        self._drop(threading.get_ident())
        raise _Killed

    def _start(self) -> subprocess.Popen[bytes]:
        paths = [path for path in sys.path if isinstance(path, str)]
        command = [sys.executable, "-c", _PROGRAM, str(max(1, cores() // self.size)), self._scratch, *paths]
        with self._lock:
            if self._closed:
                raise _CannotStart
            try:
                # In a session of its own it gets no Ctrl-C, and can be killed with all that it has started.
                process = self._processes[threading.get_ident()] = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | _ONE_THREAD,
                    start_new_session=True,
                )
            except OSError:
                raise _CannotStart from None
        assert process.stdout
        if worker.greets(process.stdout):
            return process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        killed = (process.returncode or 0) < 0
        self._drop(threading.get_ident())
        raise _Killed if killed else _CannotStart

    def _drop(self, thread: int) -> None:
        with self._lock:
            process = self._processes.pop(thread)
            _kill(process)
        _reap(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:  # until it is reaped, its id is no other process's
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def _reap(process: subprocess.Popen[bytes]) -> None:
    for pipe in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()
    process.wait()
