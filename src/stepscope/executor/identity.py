"""Tells versions of the code apart, so that neither a cache nor a worker serves another version's result."""

from __future__ import annotations

import functools
import hashlib
import os

from stepscope._version import __version__

TABLE_MAKERS = ("readers", "runfolder", "store", "trace")
_ALL_WORK = (*TABLE_MAKERS, "analysis", "executor")


@functools.cache
def code_identity(packages: tuple[str, ...] = _ALL_WORK) -> str:
    return hashlib.sha256(" ".join([__version__, *map(_digest, packages)]).encode()).hexdigest()


@functools.cache
def _digest(package: str) -> str:
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(os.path.join(os.path.dirname(os.path.dirname(__file__)), package))):
        for name in sorted(name for name in names if name.endswith((".py", ".c", ".csv")) and not name.startswith(".")):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()
