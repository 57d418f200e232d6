"""Where the time of each step went."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from stepscope.analysis.arrays import Arrays
from stepscope.analysis.gaps.figures import StepGaps
from stepscope.analysis.timeline import DeviceActivity, HostActivity
from stepscope.trace.intervals import Ints, Spans
from stepscope.trace.sql import Connection, fetch_row

_NO_WORK = -(2**63)
_AHEAD = 1.1
"""A host runs ahead if its device takes this many times as long over the same steps."""


@dataclass(frozen=True)
class Span:
    ns: int
    busy_ns: int
    """Without the time in which only a collective was running."""


@dataclass(frozen=True)
class Breakdown:
    """Two partitions of one stretch of time; the parts of each add up to it exactly."""

    phases: dict[str, int]
    """By what the training thread was doing."""
    parts: dict[str, int]
    """By what held the job up: the device's work, and its idle time by phase; or, on a CPU, the phases
    and the wait for collectives."""
    on_device: bool
    input_stall_ns: int
    """Data phase that no device work hides."""
    waiting_ns: int
    """Time in which only a collective was running."""

    @property
    def total_ns(self) -> int:
        return sum(self.phases.values())


@dataclass(frozen=True)
class Step:
    number: int
    window: int
    """Which of the rank's captures it is from, in order of time."""
    state: str
    """As in the steps table, or irregular."""
    breakdown: Breakdown
    device_work_ns: int | None
    """The summed durations of the device work that it launched, whenever that ran."""
    restarts_loader: bool
    trusted: bool
    """Its capture is whole enough for a verdict."""
    gaps: StepGaps | None = None
    """None without a device, or if the capture is not whole."""
    device_span: Span | None = None
    """The step as the device went through it, if the host ran ahead."""

    @property
    def duration_ns(self) -> int:
        return self.breakdown.total_ns

    @property
    def span(self) -> Span:
        """What to compare with the same step on other ranks."""
        return self.device_span or Span(self.duration_ns, self.duration_ns - self.breakdown.waiting_ns)

    @property
    def complete(self) -> bool:
        return self.state == "complete"


def measure_steps(
    arrays: Arrays,
    host: HostActivity,
    device: DeviceActivity | None,
    *,
    window: int,
    irregular: list[int],
    trusted: bool,
) -> list[Step]:
    """Pass no `device` unless its timeline can be trusted."""
    marked, work, events = arrays.steps, arrays.device, arrays.host
    launched = np.zeros(len(marked.id) + 1, np.int64)
    np.add.at(launched, work.step, work.end - work.start)
    launches_known = device is not None and (work.step >= 0).any()
    signs = events.rows(lambda sort: sort.loader == "restart")
    parents = events.parent[signs]
    in_operator = (parents >= 0) & events.values(lambda sort: sort.kind == "operator", parents, np.bool_)
    restarting = set(marked.at(events.start[signs[~in_operator]]).tolist())
    breakdowns = _break_down(host, device, marked.start, marked.end)
    spans = _device_spans(arrays, device) if device is not None and launches_known else None
    return [
        Step(
            number=number,
            window=window,
            state="irregular" if number in irregular else state,
            breakdown=breakdown,
            device_work_ns=int(launched[index]) if launches_known else None,
            restarts_loader=index in restarting or number == 0,
            trusted=trusted,
            device_span=spans[index] if spans else None,
        )
        for index, (number, state, breakdown) in enumerate(zip(marked.numbers, marked.states, breakdowns, strict=True))
    ]


def _work_ends(arrays: Arrays) -> Ints:
    """When the device work of each step ended, or _NO_WORK."""
    ends = np.full(len(arrays.steps.id) + 1, _NO_WORK)
    np.maximum.at(ends, arrays.device.step, arrays.device.end)
    return ends[:-1]


def device_edges(arrays: Arrays, device: DeviceActivity | None) -> tuple[Ints, Ints]:
    """Where each step starts and ends, on the host or the device, whichever is later. There must be a step."""
    ends = np.maximum.accumulate(np.maximum(arrays.steps.end, _work_ends(arrays)))
    first = arrays.steps.start[0]
    if device is not None:  # it may still be at work on what came before the first step
        begun = arrays.device.start[arrays.device.step == 0]
        earlier = device.busy & Spans.of([first], [begun[0] if len(begun) else first])
        first = earlier.ends[-1] if len(earlier) else first
    return np.minimum(np.maximum(arrays.steps.start, np.r_[first, ends[:-1]]), ends), ends


def _device_spans(arrays: Arrays, device: DeviceActivity) -> list[Span] | None:
    """None if the host keeps pace over the whole capture, as single steps differ either way."""
    marked = arrays.steps
    complete = np.array([state == "complete" for state in marked.states], np.bool_)
    if not complete.any():
        return None
    starts, ends = device_edges(arrays, device)
    # The first also holds the lag of a device that only ends each step later. Alone, it is judged by the device's
    # work, unless its end is needed to compare ranks.
    later = (ends - starts)[1:][complete[1:]]
    first = ends - starts if len(device.comm) else device.busy.within(starts, ends)
    if (later if len(later) else first[complete]).mean() <= _AHEAD * (marked.end - marked.start)[complete].mean():
        return None
    waits = device.exposed_comm.within(starts, ends).tolist()
    return [Span(ns, ns - waited) for ns, waited in zip((ends - starts).tolist(), waits, strict=True)]


def device_pace(arrays: Arrays) -> int | None:
    """The device's time for each step, if that is over a tenth more than the host's.

    A host that never synchronises fills the launch queue at its own speed, so a few steps of it can
    look much shorter than steps are in the long run.
    """
    marked = arrays.steps
    columns = (marked.end.tolist(), (marked.end - marked.start).tolist(), _work_ends(arrays).tolist())
    ends = sorted(row for *row, state in zip(*columns, marked.states, strict=True) if state == "complete")
    if len(ends) < 2 or _NO_WORK in (ends[0][2], ends[-1][2]):
        return None
    # From end to end, since a lag that stays the same costs nothing.
    on_host, on_device = (ends[-1][column] - ends[0][column] for column in (0, 2))
    pace = int(on_device) // (len(ends) - 1)
    return pace if on_device > on_host and pace > _AHEAD * fmean(duration for _, duration, _ in ends) else None


def extent(connection: Connection) -> tuple[int, int] | None:
    """The first start and the last end of any event."""
    first, last = fetch_row(
        connection,
        """SELECT min(start_ns), max(start_ns + duration_ns) FROM (
            SELECT start_ns, duration_ns FROM host_events
            UNION ALL SELECT start_ns, duration_ns FROM device_events)""",
    )
    return None if first is None else (first, last)


def measure_stretch(host: HostActivity, device: DeviceActivity | None, first: int, last: int) -> Breakdown:
    return _break_down(host, device, np.array([first], np.int64), np.array([last], np.int64))[0]


def mean_parts(breakdowns: list[Breakdown]) -> dict[str, float]:
    """The mean of `parts`; of `phases`, if some are by device and some are not."""
    if len({breakdown.on_device for breakdown in breakdowns}) > 1:
        return mean_of(breakdown.phases for breakdown in breakdowns)
    return mean_of(breakdown.parts for breakdown in breakdowns)


def mean_of(partitions: Iterable[Mapping[str, int]]) -> dict[str, float]:
    listed = list(partitions)
    names = dict.fromkeys(name for each in sorted(listed, key=len, reverse=True) for name in each)
    return {name: sum(each.get(name, 0) for each in listed) / len(listed) for name in names}


def _break_down(host: HostActivity, device: DeviceActivity | None, starts: Ints, ends: Ints) -> list[Breakdown]:
    host_waiting = host.waiting or Spans.of()
    if device is None:
        parts = {phase: spans - host_waiting for phase, spans in host.phases.items()}
        if host.waiting is not None:
            parts["exposed_comm"] = host.waiting
        stall, waiting = parts.get("data", Spans.of()), host_waiting
    else:
        busy = device.busy
        parts = {"compute": device.compute, "exposed_comm": device.exposed_comm, "exposed_copy": device.exposed_copy}
        parts |= {f"idle_{phase}": spans - busy for phase, spans in host.phases.items()}
        stall, waiting = parts.get("idle_data", Spans.of()), parts["exposed_comm"] | (host_waiting - busy)

    # The complement of a set runs to the ends of time, and its length would overflow.
    bounds = Spans.of(starts, ends)

    def measured(spans: Spans) -> list[int]:
        return list((spans & bounds).within(starts, ends).tolist())

    by_phase = {name: measured(spans) for name, spans in host.phases.items()}
    by_part = {name: measured(spans) for name, spans in parts.items()}
    return [
        Breakdown(
            phases={name: lengths[index] for name, lengths in by_phase.items()},
            parts={name: lengths[index] for name, lengths in by_part.items()},
            on_device=device is not None,
            input_stall_ns=stalled,
            waiting_ns=waited,
        )
        for index, (stalled, waited) in enumerate(zip(measured(stall), measured(waiting), strict=True))
    ]
