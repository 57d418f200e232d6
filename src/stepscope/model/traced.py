"""Makes a ledger of one capture."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.arrays import Arrays, read_arrays
from stepscope.analysis.collectives.figures import Calls
from stepscope.analysis.gaps.causes import RECORDING_NS
from stepscope.analysis.gaps.events import read_events
from stepscope.analysis.steps import with_device_edges, without_hand_overs
from stepscope.model.device_lane import DeviceLane, device_lane
from stepscope.model.ledger import CATEGORIES, DEVICE, GUESSED, HOST, ORDER, SYNC, Entries, Ledger, Links
from stepscope.model.sites import HostTree, grow_tree
from stepscope.store.dataset import Capture
from stepscope.trace.intervals import Flags, Ints, Spans, locate
from stepscope.trace.nesting import pick
from stepscope.trace.schema import PHASES
from stepscope.trace.sql import connect

_NONE = np.zeros(0, np.int64)
_LEAST_WAIT_NS = 100_000


@dataclass(frozen=True)
class Order:
    capture: Capture
    calls: Calls | None
    steps: range
    """Rows of the capture's steps."""
    counted: Flags


@dataclass(frozen=True)
class _Lane:
    times: Ints
    """Of its moments."""
    first: int

    def at(self, times: Ints) -> Ints:
        return np.asarray(self.first + self.times.searchsorted(times).clip(max=len(self.times) - 1), np.int64)

    def holds(self, times: Ints) -> Flags:
        return np.asarray((times > self.times[0]) & (times <= self.times[-1]), np.bool_)


def ledger_of(order: Order) -> Ledger:
    with connect() as connection:
        order.capture.open(connection)
        arrays = read_arrays(connection)
        arrays = with_device_edges(without_hand_overs(arrays) if order.capture.manifest else arrays)
        calls, work = read_events(arrays)
        tree = grow_tree(connection, arrays, calls.drives)
    steps, chosen, collectives = arrays.steps, np.array(order.steps), order.calls
    start, end = (collectives.start, collectives.end) if collectives else (_NONE, _NONE)
    held = _up_to_an_end(collectives.held, end) if collectives else Spans.of()
    device = device_lane(arrays, calls, work, held) if len(work.id) else None

    edges = [np.r_[steps.host_start[chosen[0]], steps.host_end[chosen]]]
    cuts = [np.r_[start, end]]
    if device is not None:
        edges.append(np.r_[steps.start[chosen[0]], steps.end[chosen]])
        cuts = [np.r_[device.launches[0], device.syncs], np.r_[cuts[0], device.launches[1], device.syncs]]
    lanes: list[_Lane] = []
    for own, times in zip(edges, cuts, strict=True):
        times = np.unique(np.r_[own, times.clip(own[0], own[-1])])
        lanes.append(_Lane(times, sum(len(lane.times) for lane in lanes)))

    waits = held if device is None else device.host_waits
    pieces = [_host_pieces(arrays, tree, lanes[HOST], waits, device)]
    links = []
    if device is not None:
        pieces.append(_device_pieces(arrays, tree, lanes[DEVICE], device))
        links += [
            _between(lanes[HOST], lanes[DEVICE], *device.launches, ORDER),
            _between(lanes[DEVICE], lanes[HOST], device.syncs, device.syncs, 0, SYNC),
        ]
    arrivals, around = _collectives(lanes[-1], start, end, held, edges[-1])
    phases = np.bincount(arrays.phases.at(waits.starts), waits.ends - waits.starts, len(PHASES))
    return Ledger(
        rank=order.capture.rank,
        lanes=[range(lane.first, lane.first + len(lane.times)) for lane in lanes],
        step_ends=np.stack([lane.at(own[1:]) for lane, own in zip(lanes, edges, strict=True)]),
        counted=order.counted,
        measured_ns=(steps.end - steps.start)[chosen],
        sites=tree.sites,
        entries=_summed(Entries(*map(np.concatenate, zip(*pieces, strict=True))), len(tree.sites)),
        links=Links(*map(np.concatenate, zip(*links, *around, strict=True))),
        arrivals=arrivals,
        collective_ns=end - start,
        waits_in=phases > _LEAST_WAIT_NS * len(steps.id),
    )


def _up_to_an_end(held: Spans, ends: Ints) -> Spans:
    """Time without work under a collective that goes on afterwards was no wait for it."""
    ends = np.sort(ends)
    return Spans.of(held.starts, pick(ends, ends.searchsorted(held.ends, "right") - 1))


def _host_pieces(arrays: Arrays, tree: HostTree, lane: _Lane, waits: Spans, device: DeviceLane | None) -> Entries:
    host, rows = arrays.host, np.concatenate([_NONE, *tree.threads])
    unseen = Spans.of() if device is None else device.unseen_waits
    edges = (host.start[rows], host.end[rows], arrays.phases.start, arrays.phases.end, waits.starts, waits.ends)
    in_steps = Spans.of(arrays.steps.host_start, arrays.steps.host_end)
    times = np.concatenate((*edges, unseen.starts, unseen.ends, in_steps.starts, lane.times))
    times = np.unique(times.clip(lane.times[0], lane.times[-1]))
    own = in_steps.holds(times[:-1]) & ~waits.holds(times[:-1])
    start, end = times[:-1][own], times[1:][own]
    row = tree.innermost(start)
    site = tree.site[row]
    category = tree.category[site]
    is_unseen = unseen.holds(start) | (not len(rows))  # a trace of the device alone says nothing of its host
    category[is_unseen & (category == CATEGORIES.index("python"))] = CATEGORIES.index("unseen_wait")
    # Each range has two edges, and recording it costs a little at both.
    cost = np.append(host.values(lambda sort: RECORDING_NS.get(sort.kind, 0)), 0)[row] / 2
    return Entries(lane.at(end), arrays.phases.at(start), category, site, (end - start).astype(float), cost)


def _device_pieces(arrays: Arrays, tree: HostTree, lane: _Lane, device: DeviceLane) -> Entries:
    times = np.unique(np.r_[device.start, device.end, lane.times].clip(lane.times[0], lane.times[-1]))
    piece = locate(device.start, device.end, times[:-1])
    own = (piece >= 0) & Spans.of(arrays.steps.start, arrays.steps.end).holds(times[:-1])
    row, ns = device.row[piece[own]], np.diff(times)[own].astype(float)
    phase = arrays.device.values(lambda sort: PHASES.index(sort.phase or "other"), row)
    site = tree.site[arrays.device.launch[row]]
    return Entries(lane.at(times[1:][own]), phase, device.category[piece[own]], site, ns, np.zeros(len(ns)))


def _summed(pieces: Entries, sites: int) -> Entries:
    keys = ((pieces.moment * len(PHASES) + pieces.phase) * len(CATEGORIES) + pieces.category) * sites + pieces.site
    _, firsts, entry = np.unique(keys, return_index=True, return_inverse=True)
    ns, recording_ns = (np.bincount(entry, column).astype(float) for column in pieces[4:])
    return Entries._make([*(column[firsts].astype(np.int32) for column in pieces[:4]), ns, recording_ns])


def _links(earlier: Ints, later: Ints, ns: Ints | int = 0, kind: int = ORDER) -> Links:
    return Links(earlier, later, np.broadcast_to(ns, len(later)), np.full(len(later), kind))


def _between(source: _Lane, target: _Lane, earlier: Ints, later: Ints, ns: Ints | int, kind: int) -> Links:
    kept = target.holds(later) & (earlier <= source.times[-1])
    return _links(source.at(earlier[kept]), target.at(later[kept]), np.broadcast_to(ns, len(kept))[kept], kind)


def _collectives(lane: _Lane, start: Ints, end: Ints, held: Spans, step_edges: Ints) -> tuple[Ints, list[Links]]:
    """Each one's arrival, and all its links but those to other ranks and to its own end."""
    rows = np.flatnonzero((start >= lane.times[0]) & (start < lane.times[-1]) & (end > start))
    start, end, arrivals = start[rows], end[rows], np.full(len(start), -1)
    arrivals[rows] = arrival = lane.first + len(lane.times) + 2 * np.arange(len(rows))
    by_end = np.argsort(end, kind="stable")
    before = pick(by_end, end[by_end].searchsorted(start, "right") - 1)
    awaited = held.holds(end - 1) & lane.holds(end)
    # One that nothing waited for is needed by the end of its step, and perhaps as soon as it was done.
    hidden = ~awaited & lane.holds(end)
    due = step_edges[step_edges.searchsorted(end[hidden])]
    return arrivals, [
        _links(lane.at(start), arrival),
        _links(arrival[before[before >= 0]] + 1, arrival[before >= 0]),
        _links(arrival[awaited] + 1, lane.at(end[awaited])),
        _links(arrival[hidden] + 1, lane.at(due)),
        _links(arrival[hidden] + 1, lane.at(end[hidden]), kind=GUESSED),
    ]
