"""The one check that every reader's tables pass before they are stored."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from stepscope._errors import InputError
from stepscope.readers.base import Header, ReadCapture
from stepscope.trace.notices import Notice, bad_durations, counted
from stepscope.trace.schema import DEVICE_EVENTS, DEVICE_KINDS, HOST_EVENTS, HOST_KINDS, PHASES, READ_TABLES, Column
from stepscope.trace.sql import Connection, fetch_row, literals

_RANGE = "start_ns BETWEEN -8e18 AND 8.1e18 AND duration_ns BETWEEN 0 AND 1e18"
_TIMED = {
    "host_events": _RANGE,
    "device_events": _RANGE,
    "memory_events": "time_ns IS NOT NULL",
    "counters": "time_ns IS NOT NULL",
    "memory_blocks": "true",
}
_KNOWN = {
    "host_events": f"kind IN {literals(HOST_KINDS)} AND (kind != 'step' OR step_label >= 0)",
    "device_events": f"kind IN {literals(DEVICE_KINDS)}",
}
_CONTENT = {"memory_events": "time_ns, bytes", "counters": "time_ns", "memory_blocks": "address, bytes, state"}
"""What tells a copy of a table that holds no ranges."""
_DEFAULTS = {"name": "''", "finished": "true", "launches": "false"}


def admit(connection: Connection, capture: ReadCapture) -> dict[str, str]:
    """Make a view `read_<table>` of each table, with the declared columns and only the rows that can be right.

    Return a query for all rows of each table that the reader gave.
    """
    offered: dict[str, str] = {}
    for table in READ_TABLES:
        query = capture.queries.get(table.name, "SELECT 0 AS nothing WHERE false")
        given = connection.sql(query).columns if table.name in capture.queries else []
        columns = ", ".join(f'{_value(column, given)} AS "{column.name}"' for column in table.read_columns)
        columns += ", sort" if capture.by_sort and table in (HOST_EVENTS, DEVICE_EVENTS) else ""
        typed = f"(SELECT {columns} FROM ({query}))"
        timed, known = _TIMED.get(table.name, "true"), _KNOWN.get(table.name, "true")
        connection.execute(f"CREATE OR REPLACE VIEW read_{table.name} AS FROM {typed} WHERE {timed} AND {known}")
        offered |= {table.name: typed} if table.name in capture.queries else {}
    return offered


def account(path: Path, connection: Connection, header: Header, offered: dict[str, str]) -> Header:
    """Return the header with its fingerprint, and with what `admit` left out."""
    untimed = unknown = 0
    digests = []
    for table, typed in offered.items():
        if timed := _TIMED.get(table):
            known, content = _KNOWN.get(table, "true"), _CONTENT.get(table, "name, start_ns, duration_ns")
            distinct = "count(*)" if table in _KNOWN else "count(DISTINCT id)"  # storing checks the large ones
            rows, ids, with_time, good, digest = fetch_row(
                connection,
                f"""SELECT count(*), {distinct}, count(*) FILTER ({timed}),
                    count(*) FILTER ({timed} AND {known}), sum(hash({content}) >> 1) FROM {typed}""",
            )
            if ids != rows:
                raise InputError(f"{path}: its {table} do not each have an id of their own")
            untimed, unknown = untimed + rows - with_time, unknown + with_time - good
            digests += [f"{digest:x}"] if rows else []
    notices = [bad_durations(untimed)] if untimed else []
    if unknown:
        message = f"Left out {counted(unknown, 'event')} of a kind that this stepscope does not know."
        notices.append(Notice("unread_events", message))
    return replace(header, notices=header.notices + notices, fingerprint="-".join(digests) or None)


def _value(column: Column, given: list[str]) -> str:
    name = f'"{column.name}"' if column.name in given else "NULL"
    value = f"try_cast({name} AS {column.type})"
    if column.name == "role":
        return f"CASE WHEN {value} IN {literals(PHASES[:-1])} THEN {value} END"
    return f"coalesce({value}, {_DEFAULTS[column.name]})" if column.name in _DEFAULTS else value
