"""What a run's step consists of: operators, kernels, modules and functions. Times are for one step of one rank."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath

from stepscope.analysis.comparison.pace import some_of
from stepscope.analysis.job import Job
from stepscope.runfolder.steplog import Name
from stepscope.store.dataset import Dataset
from stepscope.trace.frames import FRAME, is_plumbing
from stepscope.trace.kernels import family_of
from stepscope.trace.sql import Connection, connect

_QUERY = """WITH host AS (FROM host_events WHERE {chosen}), device AS (FROM device_events WHERE {chosen})
    SELECT 'host_operator', name, count(*), sum(self_ns) FROM host WHERE kind IN ('operator', 'collective') GROUP BY 2
    UNION ALL SELECT 'device_operator', name, count(*), sum(device_self_ns) FROM host
        WHERE kind IN ('operator', 'collective') AND device_self_ns > 0 GROUP BY 2
    UNION ALL SELECT 'kernel', name, count(*), sum(duration_ns) FROM device GROUP BY 2
    UNION ALL SELECT 'launch', CASE WHEN launch_id IN (SELECT id FROM host_events WHERE contains(name, 'GraphLaunch'))
        THEN 'graph' ELSE 'direct' END, count(*), sum(duration_ns) FROM device GROUP BY 2
    UNION ALL SELECT 'host_module', module, count(*), sum(self_ns) FROM host
        WHERE module IS NOT NULL AND kind IN ('operator', 'runtime', 'module') GROUP BY 2
    UNION ALL SELECT 'device_module', module, count(*), sum(duration_ns) FROM device
        WHERE module IS NOT NULL AND kind != 'collective' GROUP BY 2
    UNION ALL SELECT 'function', name, count(*), sum(duration_ns) FROM host WHERE kind = 'python' GROUP BY 2
    UNION ALL SELECT 'inputs', name || input_shapes || coalesce(input_types, ''), count(*), sum(self_ns) FROM host
        WHERE kind = 'operator' AND input_shapes IS NOT NULL GROUP BY 2
    UNION ALL SELECT 'shapes', name || input_shapes, count(*), sum(self_ns + coalesce(device_self_ns, 0)) FROM host
        WHERE kind = 'operator' AND input_shapes IS NOT NULL GROUP BY 2"""
_FAMILIES = """SELECT work.name, work.kind, work.phase, caller.name, count(*), sum(work.duration_ns)
    FROM (FROM device_events WHERE {chosen}) AS work LEFT JOIN host_events AS caller ON caller.id = work.operator_id
    GROUP BY ALL"""
_COMPLETE = "step_id IN (SELECT id FROM steps WHERE state = 'complete' AND list_contains($numbers, step))"


@dataclass
class Table:
    ns: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Of what was sampled, all its samples."""

    def add(self, more: Table, share: float) -> None:
        for name, ns in more.ns.items():
            self.ns[name] += ns * share
            self.calls[name] += more.calls[name] * share


@dataclass
class Work:
    tables: defaultdict[str, Table] = field(default_factory=lambda: defaultdict(Table))
    lines: dict[str, str] = field(default_factory=dict)
    """Each function with a line of it. Tables leave the line out, since an edit moves it."""

    def add(self, more: Work, share: float) -> None:
        for name, table in more.tables.items():
            self.tables[name].add(table, share)
        self.lines |= more.lines


def measure_work(dataset: Dataset, job: Job) -> Work:
    work, ranks = Work(), some_of([figures for figures in job.ranks if figures.complete_steps])
    with connect() as connection:
        for figures in ranks:
            steps, own = [step.number for step in figures.complete_steps], Work()
            for capture in dataset.of_ranks([figures.rank]):
                capture.open(connection)
                _add_capture(connection, steps, own)
            work.add(own, 1 / len(steps) / len(ranks))
    _add_logs(job, work)
    return work


def _add_capture(connection: Connection, steps: list[int], work: Work) -> None:
    query = _QUERY.format(chosen=_COMPLETE)
    for table, name, calls, ns in connection.execute(query, {"numbers": steps}).fetchall():
        if table == "function":
            frame = re.match(FRAME, name)
            if frame is None or is_plumbing(frame[1]):
                continue
            name = _function(frame[3], frame[1])
            work.lines[name] = f"{frame[3]} ({frame[1]}:{frame[2]})"
        work.tables[table].ns[name] += float(ns or 0)
        work.tables[table].calls[name] += calls
    for *kernel, calls, ns in connection.execute(_FAMILIES.format(chosen=_COMPLETE), {"numbers": steps}).fetchall():
        family = family_of(*kernel)
        work.tables["family"].ns[family] += float(ns)
        work.tables["family"].calls[family] += calls


def _add_logs(job: Job, work: Work) -> None:
    ranks = job.log.ranks if job.log else []
    marks, sampled = work.tables["mark"], work.tables["sampled"]
    hits_at: Counter[Name] = Counter()
    for rank in ranks:
        for label, ns in rank.usual.marks.items():
            marks.ns[label] += ns / len(ranks)
        for place, seen in rank.usual.places.items():
            if place.name is not None and place.name.file is not None:
                name = _function(place.name.text, place.name.file)
                sampled.ns[name] += seen.ns / len(ranks)
                sampled.calls[name] += seen.hits
                hits_at[place.name] += seen.hits
    for at, _ in reversed(hits_at.most_common()):
        work.lines[_function(at.text, at.file or "")] = f"{at.text} ({at.file}:{at.line})"


def _function(function: str, file: str) -> str:
    """Two checkouts of one program differ in their folders."""
    return f"{function} ({PurePath(file).name})"
