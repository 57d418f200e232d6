"""Says what an export leaves out, as warnings and as data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

from stepscope.export.options import Options
from stepscope.export.parts import Part
from stepscope.export.selection import open_selection
from stepscope.store.dataset import Dataset
from stepscope.trace.notices import Notice, counted, numbered
from stepscope.trace.sql import Connection, fetch_row

_PARTIAL = "partial_export"
_STEPS, _RANKS, _PYTHON = "This export holds only ", "This export leaves out ", "This export holds no Python frames"
"""Part of export format 1: by these openings, an export that is read again says what it left out."""


def job_notices(
    connection: Connection, dataset: Dataset, options: Options, chosen: Collection[int] | None, parts: list[Part]
) -> list[Notice]:
    """Those of the input, which may be an export itself, and those of this choice."""
    notices = list(dataset.notices)
    recorded = {capture.rank for capture in dataset.captures}
    unwanted = (
        set() if options.ranks is None else (recorded | {each.rank for each in dataset.manifests}) - options.ranks
    )
    if chosen is not None or (unwanted and _says(notices, _STEPS)):
        # What an earlier export said of its steps no longer holds.
        notices = [notice for notice in notices if not _says([notice], _STEPS) and notice.kind != "steps_added"]
        notices += _of_steps(connection, parts, chosen, options.python)
    if unwanted:
        notices.append(Notice(_PARTIAL, f"{_RANKS}{numbered('rank', list(unwanted))}, which the input held."))
    if lacking := recorded - unwanted - {part.capture.rank for part in parts}:
        message = f"{_RANKS}{numbered('rank', list(lacking))}, where no chosen step was recorded."
        notices.append(Notice("rank_without_steps", message))
    if not options.python and not _says(notices, _PYTHON):
        notices.append(Notice(_PARTIAL, f"{_PYTHON}, so phases and places in the code may be less exact."))
    return notices


def selection_document(parts: list[Part], notices: list[Notice]) -> dict[str, Any]:
    """Made from the warnings, since only they tell what an export that was the input had left out."""
    some_ranks = _says(notices, _RANKS) or any(notice.kind == "rank_without_steps" for notice in notices)
    return {
        "steps": sorted({step for part in parts for step in part.steps}) if _says(notices, _STEPS) else None,
        "ranks": sorted({part.capture.rank for part in parts}) if some_ranks else None,
        "python": not _says(notices, _PYTHON),
    }


def _says(notices: list[Notice], opening: str) -> bool:
    return any(notice.kind == _PARTIAL and notice.message.startswith(opening) for notice in notices)


def _of_steps(connection: Connection, parts: list[Part], chosen: Collection[int] | None, python: bool) -> list[Notice]:
    events, work_ns, cut = Counter[str](), Counter[str](), 0
    for part in parts:
        open_selection(connection, part.capture, part.stretch, python)
        for owner, count, duration_ns in connection.execute(
            """SELECT CASE WHEN kept.step_id IS NOT NULL THEN 'own' WHEN whole.step_id IS NOT NULL THEN 'other steps'
                ELSE 'no known step' END, count(*), sum(kept.duration_ns)
            FROM kept_device_events AS kept JOIN device_events AS whole USING (id) GROUP BY 1"""
        ).fetchall():
            events[owner] += count
            work_ns[owner] += duration_ns
        if part.stretch:
            cut += fetch_row(connection, "SELECT count(*) FILTER (cut) FROM host_ids")[0]

    steps = [step for part in parts for step in part.steps]
    message = f"{_STEPS}{numbered('step', steps)}."
    if shares := [
        f"{_ms(work_ns[owner])} ({counted(events[owner], 'event')}) is of {owner}"
        for owner in ("other steps", "no known step")
        if events[owner]
    ]:
        message += (
            f" Of its {_ms(work_ns.total())} of device work, {' and '.join(shares)}. "
            "That work ran meanwhile, and the device and kernel totals include it."
        )
    notices = [Notice(_PARTIAL, message)]
    if added := [step for step in steps if chosen is not None and step not in chosen]:
        message = (
            f"Also kept {numbered('step', added)}: the chosen steps on either side share work, "
            "and their figures would be wrong apart."
        )
        notices.append(Notice("steps_added", message))
    if cut:
        message = f"Cut {counted(cut, 'host range')} that reached across steps left out; each is marked unfinished."
        notices.append(Notice("ranges_cut", message))
    return notices


def _ms(ns: int) -> str:
    return f"{ns / 1e6:,.1f} ms" if ns >= 10**6 else f"{ns / 1e6:.3f} ms"
