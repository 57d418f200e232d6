"""What a rank does between its collectives, kept so that a late rank can be compared with a peer."""

from __future__ import annotations

import re

import numpy as np

from stepscope.analysis.arrays import Arrays, DeviceEvents
from stepscope.analysis.collectives.figures import Site, Work
from stepscope.analysis.steps import Step
from stepscope.analysis.timeline import DeviceActivity, HostActivity
from stepscope.trace.frames import FRAME, is_plumbing
from stepscope.trace.intervals import Ints, Spans
from stepscope.trace.schema import PHASES
from stepscope.trace.sql import Connection

_LEAST_SHARE = 0.02
_MOST_SITES = 96

_SHAPES = """SELECT step_id, sum(hash(input_shapes) >> 34)::BIGINT FROM host_events
    WHERE role = 'backward' AND kind = 'operator' AND input_shapes IS NOT NULL GROUP BY 1"""

_SITES = """WITH own AS (
        SELECT phase, kind, name, module, sum(duration_ns) FILTER (call_id = id) AS host, sum(device_self_ns) AS device
        FROM host_events WHERE kind IN ('operator', 'mark', 'module', 'python', 'runtime') AND {steps} GROUP BY ALL
    ), sides AS (
        SELECT phase, kind, name, module, host AS ns FROM own
        UNION ALL SELECT phase, 'device', name, module, device FROM own
        WHERE NOT regexp_matches(name, '(?i)ccl|record_param_comms')
    )
    SELECT phase, kind, name, NULL AS module, sum(ns) AS ns FROM sides GROUP BY ALL HAVING sum(ns) >= {least}
    UNION ALL FROM sides WHERE kind IN ('operator', 'device') AND module != '' AND ns >= {least}
    ORDER BY ns DESC, name LIMIT 2000"""


def measure_work(
    connection: Connection,
    arrays: Arrays,
    host: HostActivity,
    device: DeviceActivity | None,
    steps: list[Step],
    held: Spans,
) -> Work:
    starts, ends = arrays.steps.start, arrays.steps.end
    numbers, complete = np.array([step.number for step in steps]), np.array([step.complete for step in steps])
    shapes, weights = _shapes(connection, arrays), _weights(arrays)
    chosen = f"step_id IN ({', '.join(map(str, arrays.steps.id[complete])) or 'NULL'})"
    free = Spans.of(starts, ends) - held
    phases = np.zeros((len(starts), len(PHASES)), np.int64)
    idle = free if device is None else free - device.compute
    for phase, spans in host.phases.items():
        phases[:, PHASES.index(phase)] = (spans & idle).within(starts, ends)
    compute = None
    if device is not None:
        compute = device.compute.within(starts, ends)
        phases += _by_launch(arrays.device, starts, ends, compute)
    least = int(_LEAST_SHARE * (ends - starts)[complete].sum()) + 1
    sites = _sites(connection, _SITES.format(steps=chosen, least=least), max(int(complete.sum()), 1))
    return Work(numbers, complete, starts, ends, phases, compute, shapes, weights, sites)


def _shapes(connection: Connection, arrays: Arrays) -> Ints:
    """For each step, a sum that changes with the shapes of its gradients."""
    backward = arrays.host.any(lambda sort: sort.role == "backward")
    sums = dict(connection.execute(_SHAPES).fetchall()) if backward else {}
    return np.array([sums.get(step, 0) for step in arrays.steps.id.tolist()], np.int64)


def _weights(arrays: Arrays) -> int:
    rows = arrays.host.rows(lambda sort: sort.kind == "operator" and sort.name == "torch::autograd::AccumulateGrad")
    counts = np.bincount(arrays.steps.at(arrays.host.start[rows]) + 1, minlength=len(arrays.steps.id) + 1)
    return int(np.median(counts[1:]))


def _by_launch(work: DeviceEvents, starts: Ints, ends: Ints, compute: Ints) -> Ints:
    """Shares each step's compute among the phases that launched it."""
    within = (work.start >= starts[0]) & (work.start < ends[-1])
    rows = np.flatnonzero(work.where(lambda sort: sort.kind in ("kernel", "memset")) & within)
    phase = work.values(lambda sort: PHASES.index(sort.phase or "other"), rows)
    cell = np.searchsorted(ends, work.start[rows], "right") * len(PHASES) + phase
    sums = np.bincount(cell, (work.end - work.start)[rows], len(starts) * len(PHASES)).reshape(-1, len(PHASES))
    return np.asarray(sums * (compute / np.maximum(sums.sum(1), 1))[:, None], np.int64)


def _sites(connection: Connection, query: str, steps: int) -> dict[Site, float]:
    sites = {}
    for phase, kind, name, module, ns in connection.execute(query).fetchall():
        if kind != "python" or ((frame := re.match(FRAME, name or "")) and not is_plumbing(frame[1])):
            sites[Site(phase or "other", kind, name or "", module)] = ns / steps
    return dict(list(sites.items())[:_MOST_SITES])
