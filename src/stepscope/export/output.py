"""Puts an output in place whole or not at all."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from stepscope._errors import UsageError
from stepscope.export.receipts import note_written
from stepscope.export.replacing import Overwriting
from stepscope.runfolder.writing import PARTIAL_SUFFIX

_PARTIAL_PREFIX = ".stepscope-"

try:
    _gzip: Any = importlib.import_module("isal.igzip")
except ImportError:  # it has no wheels for this platform
    _gzip = importlib.import_module("gzip")


@contextlib.contextmanager
def new_file(out: Path, overwriting: Overwriting) -> Iterator[Path]:
    """Yield a path to write, which then becomes `out`. What is there is checked last, as writing may take minutes."""
    target = Path(os.path.realpath(out))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_in(target.parent)
    partial.touch(exist_ok=False)
    try:
        yield partial
        _flush(partial)
        note_written(partial)
        overwriting.check(out)
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(out: Path, find_earlier: Callable[[Path], list[Path]], overwriting: Overwriting) -> Iterator[Path]:
    """Yield a folder to fill. Its files then replace the earlier output's and their namesakes, all or none."""
    target = Path(os.path.realpath(out))
    existed = target.exists()
    if existed and not target.is_dir():
        raise UsageError(f"{out}: it is a file, and csv is written as a folder")
    partial = _partial_in(target if existed else target.parent)
    partial.mkdir(parents=True)
    try:
        yield partial
        files = list(partial.iterdir())
        for file in files:
            _flush(file)
            note_written(file)
        if not existed:
            partial.rename(target)
            return
        namesakes = filter(os.path.lexists, (target / file.name for file in files))
        earlier = sorted({*find_earlier(target), *namesakes})
        for path in earlier:
            overwriting.check(out / path.name)
        moves = [(path, partial / f"{path.name}.earlier") for path in earlier]
        _move_all(moves + [(file, target / file.name) for file in files])
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def open_stream(path: Path, compressed: bool) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        if compressed:
            with _gzip.GzipFile(filename="", mode="wb", fileobj=file, compresslevel=2, mtime=0) as packed:
                yield packed
        else:
            yield file


def remove_partial_files(folder: Path) -> None:
    """What `new_file` leaves if its process is killed."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{_PARTIAL_PREFIX}*{PARTIAL_SUFFIX}"):
            path.unlink()


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for old, new in moves:
            begun.append((old, new))
            old.rename(new)
    except BaseException:
        for old, new in reversed(begun):
            if not old.exists():
                new.rename(old)
        raise


def _partial_in(folder: Path) -> Path:
    return folder / f"{_PARTIAL_PREFIX}{os.urandom(6).hex()}{PARTIAL_SUFFIX}"


def _flush(path: Path) -> None:
    """A network file system may report a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
