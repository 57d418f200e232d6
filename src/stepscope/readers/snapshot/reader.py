"""The pickle of `torch.cuda.memory._dump_snapshot`, and of stepscope's memory backend."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepscope._errors import InputError
from stepscope.readers import labels
from stepscope.readers.base import SNAPSHOT, Advance, Header, ReadCapture, Reader
from stepscope.readers.pickles import load_plain, start_of_pickle
from stepscope.readers.snapshot.allocator import BLOCK_COLUMNS, EVENT_COLUMNS, Allocator, Row, TooManyRows, whole
from stepscope.readers.staging import stage
from stepscope.readers.tensors import notes_in, read_tensors, rows_in, unlisted_notices
from stepscope.runfolder import notes
from stepscope.runfolder.labels import STEP_PREFIX
from stepscope.trace.notices import Notice, counted
from stepscope.trace.sql import Connection

_KEY = re.compile(rb"[\x00\x08]segments|[\x00\x0d]device_traces|[\x00\x0a]total_size")
_MOST_DEVICES = 1024
_LEAST_ROWS = 100_000
_LATEST_US = 4 * 10**15
_RANGE_COLUMNS = {"id": "BIGINT", "name": "VARCHAR", "thread": "VARCHAR", "start_ns": "BIGINT", "end_ns": "BIGINT"}


class SnapshotReader(Reader):
    format = SNAPSHOT

    def recognises(self, path: Path) -> bool:
        return _KEY.search(start_of_pickle(path)) is not None

    def read(self, path: Path, connection: Connection, scratch: Path, advance: Advance) -> Iterator[ReadCapture]:
        snapshot = load_plain(path, advance)
        if type(snapshot) is list:  # from torch.cuda.memory_snapshot()
            snapshot = {"segments": snapshot}
        if type(snapshot) is not dict or not any(type(snapshot.get(k)) is list for k in ("segments", "device_traces")):
            raise InputError(f"{path}: it is a pickle, but no memory snapshot")
        allocator = Allocator(most_rows=_LEAST_ROWS + path.stat().st_size)
        try:
            blocks = allocator.blocks(snapshot.get("segments"))
            stage(connection, scratch, "blocks", dict.fromkeys(BLOCK_COLUMNS, "VARCHAR"), blocks)
            events = _events(snapshot, allocator)
            ranges, overflowed = ([], False) if allocator.untimed else _ranges(snapshot, allocator, events)
        except TooManyRows:
            raise InputError(f"{path}: it repeats its entries far more often than any snapshot does") from None
        stage(connection, scratch, "history", dict.fromkeys(EVENT_COLUMNS, "VARCHAR"), events)
        stage(connection, scratch, "ranges", _RANGE_COLUMNS, ([number, *row] for number, row in enumerate(ranges)))
        queries = {
            "memory_blocks": "FROM blocks",
            "memory_events": "FROM history",
            "host_events": labels.interpret(
                "SELECT id, 'mark' AS kind, name, thread, start_ns, end_ns - start_ns AS duration_ns FROM ranges"
            ),
        }
        header = Header(notices=_notices(allocator, overflowed) + unlisted_notices(snapshot))
        yield ReadCapture(header, queries | read_tensors(snapshot, connection, scratch))


def _events(snapshot: dict[Any, Any], allocator: Allocator) -> list[Row]:
    traces = snapshot.get("device_traces")
    histories = enumerate(traces[:_MOST_DEVICES] if type(traces) is list else ())
    events = {str(device): allocator.events(str(device), history) for device, history in histories}
    noted = notes_in(snapshot)
    for device, size, device_free in rows_in([noted.get(notes.REFUSAL)], 3):
        own = events.setdefault(str(device), [])
        if not any(row[EVENT_COLUMNS.index("refused_bytes")] for row in own[-1:]) and whole(size) is not None:
            time_ns = max([whole(noted.get(notes.TAKEN), 1000 * _LATEST_US) or 0, *(row[2] for row in own[-1:])])
            own.append(allocator.refusal(str(device), time_ns, size, whole(device_free)))
    return list(itertools.chain(*events.values()))


def _ranges(snapshot: dict[Any, Any], allocator: Allocator, events: list[Row]) -> tuple[list[Row], bool]:
    """Also whether the history, which is a ring, has lost the start of the window. No step from before is whole."""
    ranges = rows_in(notes_in(snapshot).get(notes.RANGES), 4)
    ranges = [row for row in ranges if type(row[0]) is str and all(whole(ns, 1000 * _LATEST_US) for ns in row[2:])]
    own = {row[0] for row in ranges}
    thread = ranges[-1][1] if ranges else None
    begun: dict[str, list[int]] = {}
    for note in allocator.entries(snapshot.get("external_annotations")):
        name, time_us = note.get("name"), whole(note.get("time_us"), _LATEST_US)
        if type(name) is not str or time_us is None or name in own:
            continue
        if note.get("stage") == "START":
            begun.setdefault(name, []).append(1000 * time_us)
        elif begun.get(name):
            ranges.append([name[:1000], thread, begun[name].pop(), 1000 * time_us])
    first_ns = min((row[2] for row in events), default=None)
    if first_ns is None:
        return [], False
    early = [row for row in ranges if row[0].startswith(STEP_PREFIX) and row[2] < first_ns]
    most, traces = whole(notes_in(snapshot).get(notes.MOST_ENTRIES)), snapshot.get("device_traces")
    full = most and type(traces) is list and any(type(each) is list and len(each) >= most for each in traces)
    lost = early if full else []
    # A loop that fails in its first pass names its optimizer only in a zero_grad that came before any allocation.
    kept = [row for row in ranges if row[3] >= first_ns or row[0].startswith("Optimizer.zero_grad#")]
    return [row for row in kept if row[3] >= row[2] and row not in lost], bool(lost)


def _notices(allocator: Allocator, overflowed: bool) -> list[Notice]:
    notices = []
    if overflowed:
        message = (
            "The allocator's history is full and has lost the start of the window, so steps are missing and the "
            "peak may be too low. Record with a larger -O max_entries=N."
        )
        notices.append(Notice("history_overflowed", message))
    if allocator.left_out:
        entries = counted(allocator.left_out, "entry", "entries")
        notices.append(Notice("damaged_snapshot", f"Left out {entries} of the snapshot, so its totals may be wrong."))
    if allocator.untimed:
        message = "The snapshot's history has no times, so its timeline counts entries. Newer torch records them."
        notices.append(Notice("untimed_history", message))
    return notices
