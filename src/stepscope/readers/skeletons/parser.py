"""Reads pieces by their skeletons, into the same rows and sorts as DuckDB's parse gives."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from stepscope.readers.chrome_sql import LATEST_US, SCRATCH, Dialect
from stepscope.readers.skeletons.catalogue import NULL, TIMES, Catalogue, Irregular, Layouts
from stepscope.readers.skeletons.compiled import compiled_scanner
from stepscope.readers.skeletons.portable import portable_scanner
from stepscope.readers.skeletons.scan import MOST_DIGITS, Scan
from stepscope.trace.intervals import Ints
from stepscope.trace.sql import Connection, literal, source

Rows = dict[str, Ints]
"""By column. One in which all values are NULL is left out."""

_MOST_HELD_ROWS = 1_200_000
"""A file with more goes to disk, in batches."""
_BATCH_ROWS = 200_000
_MOST_PASSED_OVER = 16
_MOST_TIME_DIGITS = {"time_ns": 16, "duration_ns": 12}
_NS_OF_DECIMALS = np.array([0, 100, 10, 1])


class SkeletonParser:
    """Any thread may `attempt` a piece. One thread then passes those that count to `keep`, in their order."""

    def __init__(self, dialect: Dialect, connection: Connection, scratch: Path) -> None:
        self._types = dict.fromkeys(TIMES, "BIGINT") | {name: type for name, (_, type) in dialect.varying.items()}
        self._connection = connection
        self._scratch = scratch
        self._catalogue = Catalogue(dialect)
        self._scan = compiled_scanner(self._catalogue.kept) or portable_scanner(self._catalogue.kept)
        self._failures = self._resume_at = 0
        self._held: list[Rows] = []
        self._parts: list[Path] = []
        self._counts = self._first_ids = np.zeros(0, np.int64)

    def attempt(self, number: int, text: bytes, end: int) -> Rows | None:
        """Read `text[:end]`: events separated by commas. A file that keeps failing is tried ever more seldom."""
        if number < self._resume_at:
            return None
        try:
            rows = self._read(text, end)
        except Irregular:
            self._resume_at = number + min(2**self._failures, _MOST_PASSED_OVER)
            self._failures += 1
            return None
        self._failures = 0
        rows["id"] = np.arange(len(rows["sort"])) + (number << 32 | 1)
        return rows

    def _read(self, text: bytes, end: int) -> Rows:
        if (scan := self._scan(text, end)) is None:
            raise Irregular
        layouts = self._catalogue.find(scan.skeletons, len(scan.skeleton_of))
        events = np.flatnonzero((layouts.sort >= 0).take(scan.skeleton_of))
        layout = scan.skeleton_of.take(events)
        rows = {"sort": layouts.sort.take(layout)}
        for index, column in enumerate(self._catalogue.columns):
            if (layouts.constant[index] != NULL).any():
                rows[column] = _read_column(scan, events, layout, layouts, index, column)
        return rows

    def keep(self, rows: Rows) -> None:
        sorts = rows["sort"]
        counts = np.bincount(sorts, minlength=len(self._counts))
        more = np.zeros(len(counts) - len(self._counts), np.int64)
        self._counts, self._first_ids = np.append(self._counts, more), np.append(self._first_ids, more)
        unseen = np.flatnonzero(self._counts[sorts] == 0)
        new, first = np.unique(sorts[unseen], return_index=True)
        self._first_ids[new] = rows["id"][unseen[first]]
        self._counts += counts
        self._held.append(rows | {"sort": self._first_ids[sorts]})
        if sum(len(each["id"]) for each in self._held) >= (_BATCH_ROWS if self._parts else _MOST_HELD_ROWS):
            self._write()

    def finish(self) -> tuple[list[str], list[bytes], Rows]:
        """Return queries for the rows, an event of each sort, and for each of those its `id` and `count`.

        Only this connection can run the queries, and none of its cursors.
        """
        if self._held and self._parts:
            self._write()
        queries = [self._register()] if self._held else []
        queries += [f"FROM read_parquet({source(self._parts)})"] if self._parts else []
        used = np.flatnonzero(self._counts)
        used = used[np.argsort(self._first_ids[used])]
        samples = [self._catalogue.samples[sort] for sort in used.tolist()]
        return queries, samples, {"id": self._first_ids[used], "count": self._counts[used]}

    def discard(self) -> None:
        """Let go of the rows that `finish` has offered."""
        self._connection.unregister("held_rows")

    def _write(self) -> None:
        self._parts.append(self._scratch / f"rows{len(self._parts)}.parquet")
        self._connection.execute(f"COPY ({self._register()}) TO {literal(self._parts[-1])} ({SCRATCH})")
        self.discard()

    def _register(self) -> str:
        held, self._held = self._held, []
        sized = [(each, len(each["id"])) for each in held]
        rows = {
            name: np.concatenate([each.pop(name) if name in each else np.full(size, NULL) for each, size in sized])
            for name in set().union(*held)
        }
        columns = ", ".join(
            f"{f'nullif({name}, {NULL})' if name in rows else 'NULL'}::{type} AS {name}"
            for name, type in self._types.items()
        )
        self._connection.register("held_rows", rows)
        return f"SELECT sort, id, {columns} FROM held_rows"


def _read_column(scan: Scan, events: Ints, layout: Ints, layouts: Layouts, index: int, column: str) -> Ints:
    values: Ints = layouts.constant[index].take(layout)
    rows = np.flatnonzero((layouts.blank[index] >= 0).take(layout))
    events, layout = events.take(rows), layout.take(rows)
    blanks = layouts.blank[index].take(layout)
    read, digits = scan.read(events, blanks)
    if digits.max(initial=0) > _MOST_TIME_DIGITS.get(column, MOST_DIGITS):
        raise Irregular
    if column in TIMES:
        if read.max(initial=0) >= LATEST_US - 1:  # as a double, the last fraction rounds up
            raise Irregular
        read *= 1000
    if layouts.fraction[index].any():
        finer = np.flatnonzero(layouts.fraction[index].take(layout))
        decimals, digits = scan.read(events.take(finer), blanks.take(finer) + 1)
        if column not in TIMES or digits.max(initial=0) >= len(_NS_OF_DECIMALS):
            raise Irregular
        read[finer] += decimals * _NS_OF_DECIMALS.take(digits)
    values[rows] = read
    return values
