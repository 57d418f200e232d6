"""Decides whether an output may take the place of a file. Every command that writes to a given name asks here."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stepscope._errors import InputError, UsageError
from stepscope.export.receipts import is_unchanged_output
from stepscope.readers import find_reader
from stepscope.readers.flight_recorder import is_dump
from stepscope.runfolder.manifest import MANIFEST_NAME, read_manifest
from stepscope.store.dataset import Dataset


@dataclass(frozen=True)
class Overwriting:
    """What one command may replace: an empty file, an unchanged output, and with `force` all but what was recorded."""

    force: bool
    inputs: Dataset | None
    """None if they are not at hand. Any export that can be read is then taken for one."""

    def check(self, out: Path) -> None:
        """Raise UsageError unless a file may be written there."""
        if not out.exists():
            return
        if not out.is_file():
            kind = "a folder" if out.is_dir() else "not a regular file"
            raise UsageError(f"{out}: it is {kind}; name a file to write")
        if self.inputs and any(os.path.exists(path) and out.samefile(path) for path in _files_of(self.inputs)):
            raise UsageError(f"{out}: it is an input of this command; choose another name")
        if _is_recording(out.resolve(), exports_too=self.inputs is None):
            raise UsageError(f"{out}: it is a recording; choose another name, or remove it")
        if not (self.force or out.stat().st_size == 0 or is_unchanged_output(out)):
            raise UsageError(
                f"{out}: stepscope did not write it, or it has been changed since; "
                "choose another name, or replace it with --force (force=True in Python)"
            )


def _is_recording(path: Path, exports_too: bool) -> bool:
    """Other attempts, and second forms of a recording, are not among the inputs, and cannot be made again either."""
    with contextlib.suppress(InputError):
        if reader := find_reader(path):
            return exports_too or not reader.reads_exports
        if is_dump(path):
            return True
    for folder in path.parents:  # a process's folder also holds step logs, hang records and files that no reader takes
        with contextlib.suppress(InputError):
            if os.path.isfile(folder / MANIFEST_NAME) and read_manifest(folder / MANIFEST_NAME):
                return not is_unchanged_output(path)
    return False


def _files_of(dataset: Dataset) -> Iterator[Path]:
    for path in {capture.source for capture in dataset.captures}:
        yield path
        with contextlib.suppress(InputError, OSError):
            reader = find_reader(path)
            yield from reader.companions(path) if reader else ()
    yield from dataset.other_inputs
