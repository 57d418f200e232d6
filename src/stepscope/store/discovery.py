"""Finds the trace files behind the paths that the user gave."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stepscope._errors import InputError
from stepscope.readers import find_reader
from stepscope.readers.base import Reader
from stepscope.readers.flight_recorder import is_dump
from stepscope.readers.unknown import meant_as_trace, why_not_read
from stepscope.runfolder.attempts import Process, group_attempts, main_attempt
from stepscope.runfolder.manifest import (
    MANIFEST_NAME,
    SAVED,
    CaptureRecord,
    Manifest,
    other_form,
    read_manifest,
    stored_path,
)
from stepscope.runfolder.writing import NSYS_PREFIX, PARTIAL_SUFFIX, TENSORBOARD_FOLDER
from stepscope.trace.notices import Notice, counted

_READ_BACKENDS = ("torch", "ascend", "paddle", "nsight", "memory")


class _NoReader(InputError):
    pass


@dataclass(frozen=True)
class TraceFile:
    path: Path
    reader: Reader
    companions: tuple[Path, ...] = ()
    manifests: tuple[Manifest, ...] = ()
    shared: bool = False
    """A tool outside the job wrote it, so it may hold any of those processes, and others."""


@dataclass
class Found:
    files: list[TraceFile] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    """Those of the chosen attempts. Their folders hold what the monitor wrote."""
    notices: list[Notice] = field(default_factory=list)
    refused: dict[Path, Notice] = field(default_factory=dict)
    """The files behind those of the notices that say a trace could not be opened."""
    unread: list[Path] = field(default_factory=list)
    """Those, and all other files that could not be read."""
    dumps: list[Path] = field(default_factory=list)
    """Of torch's flight recorder. They hold no times, so they are no traces."""

    def add(self, path: Path, manifests: Sequence[Manifest] = (), *, shared: bool = False) -> None:
        try:
            reader = find_reader(path)
            if reader is None and is_dump(path):
                self.dumps.append(path)
                return
            if reader is None:
                raise _NoReader(f"{path}: {why_not_read(path)}")
            self.files.append(TraceFile(path, reader, tuple(reader.companions(path)), tuple(manifests), shared))
        except OSError as error:
            raise InputError(f"{error.filename or path}: {error.strerror}") from None

    def add_if_trace(self, path: Path, manifests: Sequence[Manifest] = (), *, shared: bool = False) -> None:
        try:
            self.add(path, manifests, shared=shared)
        except InputError as error:
            if not isinstance(error, _NoReader) or meant_as_trace(path):
                self.unreadable(str(error), path)
                self.refused[path] = self.notices[-1]

    def unreadable(self, message: str, *paths: Path) -> None:
        self.unread += paths
        self.notices.append(Notice("unreadable_file", message))


def discover(paths: Sequence[Path], attempt: int | None) -> Found:
    """A file that is named must be a trace. In a folder, other files are passed over."""
    found = Found()
    attempts: list[list[Process]] = []
    for path in paths:
        if os.path.isdir(path):
            first = len(found.files)
            for run_folder, processes in search(path, found).items():
                attempts = group_attempts(processes)
                take_attempt(run_folder, attempts, attempt, found)
            found.files[first:] = without_exports(found.files[first:])
        elif os.path.isfile(path):
            manifest = _manifest_beside(path)
            found.add(path, [manifest] if manifest else [])
        else:
            reason = "not a regular file or folder" if os.path.exists(path) else "no such file or folder"
            raise InputError(f"{path}: {reason}")
    if attempt is not None and not attempts:
        raise InputError(f"{paths[0]}: only a run folder has attempts to choose from")
    found.files = each_once(found.files)
    return found


def search(root: Path, found: Found) -> dict[Path, list[Process]]:
    """Add the loose traces under `root` to `found`, and return the processes of each run folder."""
    run_folders: dict[Path, list[Process]] = {}
    loose: list[Path] = []
    for folder, subfolders, files in _walk(root, found):
        # In a run folder, these hold second names, or are reached through the manifests.
        apart = [name for name in subfolders if name == TENSORBOARD_FOLDER or name.startswith(NSYS_PREFIX)]
        if apart and any(_manifest_beside(folder / name / MANIFEST_NAME) for name in subfolders):
            subfolders[:] = [name for name in subfolders if name not in apart]
        if folder / MANIFEST_NAME in files:
            try:
                manifest = read_manifest(folder / MANIFEST_NAME)
            except InputError as error:
                found.unreadable(str(error), folder / MANIFEST_NAME)
                subfolders.clear()
                continue  # its traces could be of any attempt
            if manifest is not None:
                subfolders.clear()
                run_folders.setdefault(folder.parent, []).append(Process(folder, manifest))
                continue
        loose += files
    # Files that the user named lie outside their process's folder, and still belong to one attempt.
    listed = {path for processes in run_folders.values() for process in processes for path in _files_of(process)}
    for path in loose:
        if listed.isdisjoint((path, *path.parents)):
            found.add_if_trace(path)
    return run_folders


def _files_of(process: Process) -> list[Path]:
    """In both forms, as one that is unzipped beside its archive is no other trace."""
    paths = [stored_path(process.folder, name) for record in process.manifest.captures for name in record.files]
    return paths + [Path(other_form(str(path))) for path in paths]


def take_attempt(path: Path, attempts: list[list[Process]], wanted: int | None, found: Found) -> None:
    number = main_attempt(attempts) if wanted is None else wanted
    if not 1 <= number <= len(attempts):
        raise InputError(f"{path}: there is no attempt {number}; it holds {counted(len(attempts), 'attempt')}")
    if wanted is None and len(attempts) > 1:
        message = (
            f"{path} holds {len(attempts)} attempts, and this is number {number}. Choose another with --attempt N."
        )
        found.notices.append(Notice("other_attempts", message))
    left_out: Counter[str] = Counter()
    under_nsys: dict[Path, list[Manifest]] = {}
    for process in attempts[number - 1]:
        found.manifests.append(process.manifest)
        found.processes.append(process)
        nsys_folder = process.manifest.options.get("nsys_folder")
        for record in process.manifest.captures:
            if record.backend == "nsight" and record.status in SAVED and isinstance(nsys_folder, str):
                under_nsys.setdefault(path / Path(nsys_folder).name, []).append(process.manifest)
            elif not _take_record(process, record, found) and record.status in SAVED and _has_files(record):
                left_out[record.backend] += 1
    for folder, manifests in under_nsys.items():
        for file in (file for _, _, files in _walk(folder, found) for file in files):
            found.add_if_trace(file, manifests, shared=True)
    for backend, count in left_out.items():
        captures = counted(count, "capture")
        message = f"stepscope does not analyse the {backend} backend's files ({captures})."
        if backend == "nsight":
            message = f"nsys keeps the files of {captures} itself; pass its report to stepscope."
        found.notices.append(Notice("not_analysed", message))


def find_attempts(run_folder: Path) -> list[list[Process]]:
    """The attempts in a run folder, oldest first, leaving out manifests that cannot be read."""
    manifests = ((path.parent, _manifest_beside(path)) for path in run_folder.glob(f"*/{MANIFEST_NAME}"))
    return group_attempts(Process(folder, manifest) for folder, manifest in manifests if manifest is not None)


def without_exports(files: list[TraceFile]) -> list[TraceFile]:
    """An export that lies beside other traces is most likely a copy of them."""
    return [file for file in files if not file.reader.reads_exports] or files


def each_once(files: list[TraceFile]) -> list[TraceFile]:
    """Leave out second names, and what is read with another file."""
    kept: dict[Path, TraceFile] = {}
    for file in files:
        kept.setdefault(file.path.resolve(), file)
    for path in list(kept):
        for companion in kept[path].companions if path in kept else ():
            if companion.resolve() != path:
                kept.pop(companion.resolve(), None)
    return list(kept.values())


def _has_files(record: CaptureRecord) -> bool:
    return bool(record.files) or record.backend == "nsight"


def _take_record(process: Process, record: CaptureRecord, found: Found) -> bool:
    """Return whether anything came of its files, be it only a notice."""
    before = len(found.files), len(found.notices)
    for path in (stored_path(process.folder, name) for name in record.files):
        if os.path.isdir(path):
            for file in (file for _, _, files in _walk(path, found) for file in files):
                found.add_if_trace(file, [process.manifest])
        elif record.backend in _READ_BACKENDS:
            try:
                found.add(path, [process.manifest])
            except InputError as error:
                found.unreadable(str(error), path)
        else:
            found.add_if_trace(path, [process.manifest])
    return (len(found.files), len(found.notices)) != before


def _walk(root: Path, found: Found) -> Iterator[tuple[Path, list[str], list[Path]]]:
    """Each folder once, with the subfolders still to be visited, and its finished regular files."""
    seen = set()
    walk = os.walk(root, onerror=lambda e: found.unreadable(f"{e.filename}: {e.strerror}"), followlinks=True)
    for folder_name, subfolders, names in walk:
        folder = Path(folder_name)
        if folder.resolve() in seen:
            subfolders.clear()
            continue
        seen.add(folder.resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = (folder / name for name in sorted(names) if not name.endswith(PARTIAL_SUFFIX))
        yield folder, subfolders, [path for path in paths if os.path.isfile(path)]


def _manifest_beside(path: Path) -> Manifest | None:
    """The manifest in the folder of `path`, if `path` is that manifest or one of its traces."""
    try:
        manifest = read_manifest(path.with_name(MANIFEST_NAME))
    except InputError:
        return None
    names = {name for capture in manifest.captures for name in capture.files} if manifest else set()
    return manifest if path.name in {*names, *map(other_form, names), MANIFEST_NAME} else None
