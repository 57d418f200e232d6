"""Decides whether an export may take the place of a file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from stepscope._errors import InputError, UsageError
from stepscope.export.csv_folder import is_exported_table
from stepscope.export.perfetto import SIGNATURE
from stepscope.readers import find_reader
from stepscope.readers.stream import TextStream
from stepscope.runfolder.manifest import MANIFEST_NAME, read_manifest
from stepscope.store.dataset import Dataset

_FORCE = "or replace it with --force (force=True in Python)"


def check_file(out: Path, dataset: Dataset, force: bool) -> None:
    """Raise UsageError unless a file may be written there."""
    if _holds_data(out, dataset) and not force and not _is_export(out):
        raise UsageError(f"{out}: it exists, and is no export of stepscope's; choose another name, {_FORCE}")


def check_in_folder(path: Path, dataset: Dataset, force: bool) -> None:
    """The same for a file of a CSV folder that is not one of the earlier export's, though it may be a copy."""
    if _holds_data(path, dataset) and not force:
        raise UsageError(f"{path}: it is in the way, and is of no earlier export; move it, {_FORCE}")


def _holds_data(out: Path, dataset: Dataset) -> bool:
    """Raise UsageError for what not even force may replace."""
    if not out.exists():
        return False
    if not out.is_file():
        raise UsageError(f"{out}: it is {'a folder' if out.is_dir() else 'not a regular file'}; name a file to write")
    if any(os.path.exists(path) and out.samefile(path) for path in _inputs(dataset)):
        raise UsageError(f"{out}: it is an input of this export; choose another name")
    if _is_recording(out.resolve()):
        raise UsageError(f"{out}: it is a recording, and no earlier export; choose another name, or remove it")
    return out.stat().st_size > 0


def _is_recording(path: Path) -> bool:
    """Other attempts, and second forms of a recording, are not among the inputs, and cannot be made again either."""
    if _is_export(path):
        return False
    with contextlib.suppress(InputError):
        if find_reader(path):
            return True
    for entry in (path, *path.parents[:-1]):  # a manifest lists files that no reader takes, and whole folders
        with contextlib.suppress(InputError):
            beside = entry.with_name(MANIFEST_NAME)
            manifest = read_manifest(beside) if os.path.isfile(beside) else None
            if manifest and (entry == beside or any(entry.name in record.files for record in manifest.captures)):
                return True
    return False


def _is_export(path: Path) -> bool:
    with contextlib.suppress(InputError):
        if next(TextStream(path).blocks()).startswith(SIGNATURE) or is_exported_table(path):
            return True
        reader = find_reader(path)
        return reader is not None and reader.reads_exports
    return False


def _inputs(dataset: Dataset) -> Iterator[Path]:
    for path in {capture.source for capture in dataset.captures}:
        yield path
        with contextlib.suppress(InputError, OSError):
            reader = find_reader(path)
            yield from reader.companions(path) if reader else ()
    yield from dataset.other_inputs
