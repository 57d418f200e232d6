"""Links the tables that were admitted, and has them written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stepscope._errors import InputError
from stepscope.readers.base import SNAPSHOT, Header
from stepscope.store.parquet import NULL, OF_EVENT, name_modules, number_texts, table_path, write, write_by_sort
from stepscope.trace.beside import beside
from stepscope.trace.host import HostArrays
from stepscope.trace.intervals import Ints
from stepscope.trace.linking import Columns, DeviceArrays, link
from stepscope.trace.nesting import nesting_order
from stepscope.trace.schema import DEVICE_EVENTS, DEVICE_KINDS, HOST_EVENTS, HOST_KINDS, PHASES, TABLES, Table
from stepscope.trace.sql import Connection, fetch_ints, literals, quiet_cursor
from stepscope.trace.steps.finding import Clues
from stepscope.trace.steps.loop import Work

_OF_SORT = f"""list_position({literals(HOST_KINDS)}, kind) - 1 AS kind, hash(name) >> 1 AS name,
    hash(process, thread) AS thread,
    hash(process, thread, kind = 'python', kind = 'module', kind IN ('step', 'phase')) AS track,
    coalesce(step_label, -1) AS step_label, coalesce(list_position({literals(PHASES)}, role), 0) - 1 AS role,
    ends_with(name, '::AccumulateGrad') AS accumulates,
    ends_with(name, '): step') AND contains(name, 'profiler/profiler.py(') AS steps_profiler"""
_OF_WORK = f"hash(name) >> 1 AS name, list_position({literals(DEVICE_KINDS)}, kind) - 1 AS kind"


@contextlib.contextmanager
def storing(
    path: Path, connection: Connection, folder: Path, header: Header, step_range: str | None, *, by_sort: bool
) -> Iterator[None]:
    """The body may use the connection: it runs beside the linking.

    With `by_sort`, each event's `sort` is the id of one that stands for it. That spares work on its text.
    """
    host = _fetch(path, connection, HOST_EVENTS, ["sort" if by_sort else _OF_SORT])
    sorts, of_sorts = "read_host_events", None
    if by_sort:
        sorts = _make_sorts(connection, HOST_EVENTS)
        of_sorts = fetch_ints(connection, f"SELECT id, {_OF_SORT} FROM {sorts} ORDER BY id")
    marked = ((of_sorts or host)["kind"] == HOST_KINDS.index("step")).any() and not header.steps
    searched = header.format != SNAPSHOT and (step_range is not None or not marked)
    device = _fetch(path, connection, DEVICE_EVENTS, ["sort"] * by_sort + [_OF_WORK] * searched)
    clues = _clues(connection, sorts, device, header, step_range) if searched else None
    query = f"SELECT DISTINCT hash(name) >> 1, name FROM {sorts} WHERE kind = 'module' OR role = 'forward'"
    names = dict(connection.execute(query).fetchall())
    work = DeviceArrays(device["id"], device["duration_ns"], _or_minus_one(device["correlation_id"]))
    plain = [table for table in TABLES if table.read_columns == table.columns]
    events = len(host["id"])
    with beside(events, lambda: link(_host_arrays(host, of_sorts), work, names, clues)) as linked:
        yield
        for table in plain:
            write(connection, table, None, table_path(folder, table))
        own = (
            {HOST_EVENTS: (host, sorts), DEVICE_EVENTS: (device, _make_sorts(connection, DEVICE_EVENTS))}
            if by_sort
            else {}
        )
        for table, (rows, name) in own.items():
            number_texts(connection, table, name, len(rows["id"]))
        try:
            derived, modules = linked()
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    name_modules(connection, modules)

    def write_linked(writer: Connection, tables: list[Table]) -> None:
        for table in tables:
            if table in own:
                rows, sorts = own[table]
                write_by_sort(writer, table, sorts, rows | derived.pop(table.name), table_path(folder, table))
                rows.clear()
            else:
                write(writer, table, derived.pop(table.name), table_path(folder, table))

    # A reader may have left rows where only its own connection sees them. Writing by sort needs none of those.
    apart = [table for table in TABLES if by_sort and table not in (*plain, HOST_EVENTS)]
    with quiet_cursor(connection) as cursor, beside(events, lambda: write_linked(cursor, apart), cursor) as written:
        write_linked(connection, [table for table in TABLES if table not in (*plain, *apart)])
        written()


def _clues(connection: Connection, sorts: str, device: Columns, header: Header, pattern: str | None) -> Clues:
    """Takes the columns of `_OF_WORK` out of `device`."""
    start = device["start_ns"]
    work = Work(start, start + device["duration_ns"], device.pop("name"), device.pop("kind"))
    wanted = "true" if pattern is not None else "kind = 'mark' OR role = 'optimizer'"
    query = f"""SELECT hash(name) >> 1, name::VARCHAR FROM (
        SELECT DISTINCT name FROM {sorts} WHERE {wanted} UNION SELECT DISTINCT name FROM read_device_events)"""
    return Clues(work, dict(connection.execute(query).fetchall()), pattern, [] if pattern else header.steps)


def _fetch(path: Path, connection: Connection, table: Table, more: list[str]) -> Columns:
    own = (column for column in table.columns if column.name in OF_EVENT)
    columns = [f"coalesce({each.name}, {NULL}) AS {each.name}" if each.type == "BIGINT" else each.name for each in own]
    rows = fetch_ints(connection, f"SELECT {', '.join(columns + more)} FROM read_{table.name}")
    if len(ids := rows["id"]) and (ids.min() == NULL or not np.diff(np.sort(ids)).all()):
        raise InputError(f"{path}: its {table.name} do not each have an id of their own")
    return rows


def _make_sorts(connection: Connection, table: Table) -> str:
    connection.execute(f"CREATE OR REPLACE TABLE sorts_of_{table.name} AS FROM read_{table.name} WHERE id = sort")
    return f"sorts_of_{table.name}"


def _or_minus_one(values: Ints) -> Ints:
    return np.where(values == NULL, -1, values)


def _host_arrays(rows: dict[str, Any], sorts: dict[str, Any] | None) -> HostArrays:
    """Also puts `rows` in the order of the result, and leaves in it only the columns of each event."""
    if sorts is not None:
        place = np.searchsorted(sorts.pop("id"), rows["sort"])
    else:
        sorts = {name: rows.pop(name) for name in list(rows) if name not in OF_EVENT}
        place = np.arange(len(rows["id"]))
    for name in ("thread", "track"):
        values, sorts[name] = np.unique(sorts[name], return_inverse=True)
        sorts[name] = sorts[name].astype(np.int16 if len(values) < 2**15 else np.int64)
    for name, narrow in (("kind", np.int8), ("role", np.int8), ("accumulates", np.bool_), ("steps_profiler", np.bool_)):
        sorts[name] = sorts[name].astype(narrow)
    rows["finished"] = rows["finished"].astype(np.bool_)
    order = nesting_order(
        sorts["track"][place], rows["start_ns"], rows["duration_ns"], sorts["kind"][place], rows["id"]
    )
    for name in rows:
        rows[name] = rows[name][order]
    place = place[order]
    return HostArrays(
        id=rows["id"],
        start=rows["start_ns"],
        end=rows["start_ns"] + rows["duration_ns"],
        finished=rows["finished"],
        correlation=_or_minus_one(rows["correlation_id"]),
        sequence=_or_minus_one(rows["sequence_number"]),
        **{name: values[place] for name, values in sorts.items()},
    )
