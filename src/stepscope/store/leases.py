"""How processes that share a cache tell each other what they are using.

A lease is a list of names beside a lock that its process holds. The system frees the lock when the process
ends, however it ends, so a lease cannot go stale.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

_FOLDER = "leases"
_PATIENCE_S = 10
_NO_LOCK = (OSError, NotImplementedError)  # which takes in a timeout


class Lease:
    def __init__(self, cache: Path) -> None:
        self._cache, self._pid = cache, os.getpid()
        self._names = cache / _FOLDER / f"{os.urandom(8).hex()}.names"
        self._lock = _lock(self._names.with_suffix(".lock"))
        with turn(cache), contextlib.suppress(*_NO_LOCK):
            self._lock.acquire(timeout=0)
            self._names.touch()

    def add(self, names: Iterable[str]) -> None:
        with turn(self._cache), contextlib.suppress(OSError), self._names.open("a") as file:
            file.writelines(name + "\n" for name in names)

    def release(self) -> bool:
        """Return False in a forked child, where the lease is still its parent's."""
        if os.getpid() != self._pid:
            return False
        with contextlib.suppress(*_NO_LOCK):
            self._names.unlink(missing_ok=True)
            self._lock.release()
            self._names.with_suffix(".lock").unlink(missing_ok=True)
        return True


@contextlib.contextmanager
def turn(cache: Path) -> Iterator[bool]:
    """Keep other processes from taking or reading leases. Yield False if that cannot be done."""
    lock = _lock(cache / _FOLDER / "turn")
    with contextlib.suppress(*_NO_LOCK):
        (cache / _FOLDER).mkdir(exist_ok=True)
        lock.acquire(timeout=_PATIENCE_S)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def leased_names(cache: Path) -> set[str]:
    """What live processes are using. Call it during a turn."""
    names: set[str] = set()
    for path in (cache / _FOLDER).glob("*.names"):
        lock = _lock(path.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except _NO_LOCK:
            with contextlib.suppress(FileNotFoundError):
                names.update(path.read_text().split())
        else:
            lock.release()
            for left in (path, path.with_suffix(".lock")):
                left.unlink(missing_ok=True)
    return names


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path, thread_local=False)
