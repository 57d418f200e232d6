"""Operator and kernel tables. Each capture is reduced alone, and the rows are then added."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope.trace.host import CALLS
from stepscope.trace.sql import Connection, literals
from stepscope.trace.steps.names import places


@dataclass(frozen=True)
class Grouping:
    by_shape: bool = False
    by_thread: bool = False
    children: bool = False

    def key(self, name: str, input_shapes: str | None, rank: int, thread: str | None) -> Key:
        return Key(name, input_shapes, rank if self.by_thread else None, thread)


class Key(NamedTuple):
    name: str
    input_shapes: str | None
    rank: int | None
    thread: str | None
    """For a kernel, its stream."""


@dataclass(frozen=True)
class Timing:
    total_ns: int
    self_ns: int
    whole_calls: int
    """Calls that were not cut off. The next three are of these alone."""
    whole_total_ns: int
    min_ns: int | None
    max_ns: int | None

    @property
    def mean_ns(self) -> float | None:
        return self.whole_total_ns / self.whole_calls if self.whole_calls else None

    def __add__(self, other: Timing) -> Timing:
        return Timing(
            self.total_ns + other.total_ns,
            self.self_ns + other.self_ns,
            self.whole_calls + other.whole_calls,
            self.whole_total_ns + other.whole_total_ns,
            min((ns for ns in (self.min_ns, other.min_ns) if ns is not None), default=None),
            max((ns for ns in (self.max_ns, other.max_ns) if ns is not None), default=None),
        )


@dataclass
class Row:
    kind: str
    calls: int
    host: Timing | None
    device: Timing | None
    """None where the capture holds no device work at all."""
    flops: int | None = None
    """Of the calls that are counted at this nesting level."""
    children: dict[Key, Row] = field(default_factory=dict)


Rows = dict[Key, Row]


def add_rows(totals: Rows, more: Rows) -> None:
    for key, row in more.items():
        total = totals.setdefault(key, Row(row.kind, 0, None, None))
        total.calls += row.calls
        total.host, total.device = _add(total.host, row.host), _add(total.device, row.device)
        if row.flops is not None:
            total.flops = (total.flops or 0) + row.flops
        add_rows(total.children, row.children)


def by_place(rows: Rows) -> Rows:
    """With one row for the marks that differ only by a number."""
    place, merged = places(key.name for key, row in rows.items() if row.kind == "mark"), Rows()
    for key, row in rows.items():
        add_rows(merged, {key._replace(name=place.get(key.name, key.name)): row})
    return merged


def operator_rows(connection: Connection, rank: int, grouping: Grouping, has_device: bool) -> Rows:
    """Marks, operators, host collectives and runtime calls, counted as torch's `key_averages()` does."""
    calls = f"(FROM host_events LEFT JOIN operator_flops USING (id) WHERE kind IN {literals(CALLS)})"
    figures = f"""min(event.kind), count(*) FILTER (event.id = event.call_id),
        {_timing("duration_ns", "self_ns")}, {_timing("device_total_ns", "device_self_ns")}, sum(event.flops)"""
    thread = "event.thread" if grouping.by_thread else "NULL"
    own_call = "JOIN host_events AS outermost ON outermost.id = event.call_id"
    shapes, join = ("outermost.input_shapes", own_call) if grouping.by_shape else ("NULL", "")

    def row(values: list[int], kind: str, count: int) -> Row:
        return Row(kind, count, Timing(*values[:6]), Timing(*values[6:12]) if has_device else None, values[12])

    query = f"SELECT event.name, {shapes}, {thread}, {figures} FROM {calls} AS event {join} GROUP BY 1, 2, 3"
    rows = {
        grouping.key(name, shape, rank, track): row(values, kind, count)
        for name, shape, track, kind, count, *values in connection.execute(query).fetchall()
    }
    if grouping.children:
        query = f"""SELECT caller.name, {"caller.input_shapes" if grouping.by_shape else "NULL"}, {thread},
                event.name, {figures}
            FROM {calls} AS event {own_call}
            JOIN host_events AS parent ON parent.id = outermost.parent_id
            JOIN host_events AS caller ON caller.id = parent.call_id GROUP BY 1, 2, 3, 4"""
        for name, shape, track, child, kind, count, *values in connection.execute(query).fetchall():
            rows[grouping.key(name, shape, rank, track)].children[Key(child, None, None, None)] = row(
                values, kind, count
            )
    return rows


def kernel_rows(connection: Connection, rank: int, grouping: Grouping) -> Rows:
    """All device work. The shapes are those of the operator that launched it."""
    launcher = "LEFT JOIN host_events AS launcher ON launcher.id = work.operator_id"
    shapes, join = ("launcher.input_shapes", launcher) if grouping.by_shape else ("NULL", "")
    stream = "work.stream" if grouping.by_thread else "NULL"
    query = f"""SELECT work.name, {shapes}, {stream}, min(work.kind), count(*),
            sum(work.duration_ns), min(work.duration_ns), max(work.duration_ns)
        FROM device_events AS work {join} GROUP BY 1, 2, 3"""
    return {
        grouping.key(name, shape, rank, track): Row(kind, count, None, Timing(total, total, count, total, least, most))
        for name, shape, track, kind, count, total, least, most in connection.execute(query).fetchall()
    }


def _timing(total: str, own: str) -> str:
    call = "event.id = event.call_id"
    whole = f"FILTER ({call} AND event.finished)"
    return f"""coalesce(sum(event.{total}) FILTER ({call}), 0), sum(event.{own}), count(*) {whole},
        coalesce(sum(event.{total}) {whole}, 0), min(event.{total}) {whole}, max(event.{total}) {whole}"""


def _add(first: Timing | None, second: Timing | None) -> Timing | None:
    return first + second if first and second else first or second
