"""Remembers what stepscope wrote, so that a later command can tell its own unchanged output from any other file.

CSV and JSON have no room for a checksum, and a file beside the output would turn up in the user's scripts. So the
digest of the content is kept in two other places, of which either is proof. A list in the cache folder holds on every
file system, and for copies. The microseconds of the file's modification time hold on other machines, and in a container
whose cache goes with it, but not where times are whole seconds, as on Lustre.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from stepscope.store.cache import cache_folder

_LIST = "outputs.sha256"
_BLOCK = 1 << 20


def note_written(path: Path) -> None:
    """Record the content that `path` now has as stepscope's own."""
    digest = _digest(path)
    with contextlib.suppress(OSError):
        status = path.stat()
        earlier_us = (status.st_mtime_ns // 1000 - _microseconds(digest)) % 10**6
        os.utime(path, ns=(status.st_atime_ns, (status.st_mtime_ns // 1000 - earlier_us) * 1000))
    with contextlib.suppress(OSError), (cache_folder() / _LIST).open("ab") as file:
        file.write(digest + b"\n")


def is_unchanged_output(path: Path) -> bool:
    """Whether stepscope wrote exactly what `path` holds."""
    digest = _digest(path)
    if path.stat().st_mtime_ns % 10**9 == _microseconds(digest) * 1000:
        return True
    with contextlib.suppress(OSError):
        return digest in (cache_folder() / _LIST).read_bytes()
    return False


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest().encode()


def _microseconds(digest: bytes) -> int:
    """Never 0, which every file has where times are whole seconds."""
    return 1 + int(digest, 16) % (10**6 - 1)
