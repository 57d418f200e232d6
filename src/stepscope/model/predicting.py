"""The step after some edits, with a range that holds what the recording leaves open."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepscope._errors import UsageError
from stepscope.model.building import Model
from stepscope.model.edits import SYNCS, TRANSFERS, Scale, check_known, even_out, shares
from stepscope.model.job import Variant, Window
from stepscope.model.ledger import CATEGORIES, HOST, Ledger
from stepscope.model.logged import without_recording
from stepscope.model.replay import Floats
from stepscope.trace.notices import numbered
from stepscope.trace.schema import PHASES

_LEAST_DOUBT = 0.08
"""Of a saving. Parts of a step share caches, clocks and cores, so none changes quite alone."""
_STARVED = 0.05
"""A loop that waits for its loader's workers for this share of the step goes at their pace."""


@dataclass(frozen=True)
class Edits:
    scales: Sequence[Scale] = ()
    balance: bool = False
    like_peers: Sequence[int] = ()


@dataclass(frozen=True)
class Prediction:
    step_ns: float
    predicted_ns: float
    range_ns: tuple[float, float]
    model_error: float | None
    """None without a trace: a log replays as it is."""
    is_logged: bool
    notes: list[str]


class _Reading(NamedTuple):
    """One way to settle what a recording leaves open."""

    recording: float
    """Where no log says so, recording cost this many times its estimate."""
    host_waits: bool | None
    """Whether a host that is silent beside a busy device waits for it. None: only if it shows no operators."""
    guesses: bool
    loaders: tuple[str | None, ...]
    """The ways of loading that are taken to run beside the loop, at a pace of their own."""
    just_keep_up: bool = False
    """Workers that keep up with the loop could go no faster."""
    callees: bool = False
    """A function calls all that its samples do not rule out."""


_READINGS = (
    _Reading(0, None, False, ("workers",)),
    _Reading(2, True, False, (), callees=True),
    _Reading(0, False, True, ("workers", None), just_keep_up=True),
)
"""The likeliest, and the two that are most and least in favour of a saving."""


def predict(model: Model, edits: Edits) -> Prediction:
    ledgers = [ledger for window in model.windows for ledger in window.ledgers]
    for scale in edits.scales:
        check_known(scale, ledgers)
    _check_peers(model, edits, {ledger.rank for ledger in ledgers})
    times: dict[int, list[Floats]] = {}
    for window in model.windows:
        for ledger, own in zip(window.ledgers, _step_times(model, window, edits), strict=True):
            times.setdefault(ledger.rank, []).append(own)
    steps = {rank: np.concatenate(own) for rank, own in times.items()}
    # Ranks that meet have one pace, and differ only in where their steps' edges fall.
    overall = np.mean if model.job.across else np.max
    before, after = overall([own.mean(0) for own in steps.values()], axis=0).reshape(2, -1)
    step_ns = float(overall([_measured_ns(model, rank, ledgers) for rank in steps]))
    error = abs(before[0] - step_ns) / step_ns

    # A replay that misses the step is stretched to fit it.
    savings = step_ns * (1 - after / np.maximum(before, 1))
    sampling = max(
        (shares(each, each.entries.ns, scale.what)[1] for each in ledgers for scale in edits.scales), default=0
    )
    slowest = max(steps.values(), key=lambda own: own[:, 0].mean())
    # Where a fix takes out most of the step, what is left is known better than what goes.
    edited = slowest[:, len(_READINGS)]
    spread = min(edited.std(ddof=1), (slowest[:, 0] - edited).std(ddof=1)) if len(edited) > 1 else 0
    at_stake = min(abs(savings[0]), 2 * (step_ns - savings[0]))
    # One rare long step more or less moves the log's mean by this.
    rare = max(
        ((log.usual.longest_ns - log.usual.median_ns) / log.usual.steps for log in model.logs.values()), default=0
    )
    doubt = math.hypot(
        2 * sampling, rare, 2 * spread / math.sqrt(len(edited)), _LEAST_DOUBT * at_stake, error * step_ns
    )
    low, high = step_ns - savings.max() - doubt, step_ns - savings.min() + doubt
    if all(scale.factor <= 1 for scale in edits.scales) and not edits.balance and not edits.like_peers:
        high = min(high, step_ns)
    notes = []
    if error * step_ns > max(abs(savings[0]), _LEAST_DOUBT * step_ns):
        notes.append(f"The replay misses the measured step by {error:.0%}, which is more than this edit changes.")
    unseen = (model.job.world_size or 0) - len(steps)
    if unseen > 0 and any(len(ledger.arrivals) for ledger in ledgers):
        high = max(high, step_ns)
        notes.append(f"{unseen:,} of {model.job.world_size:,} ranks have no trace, and one of them may set the pace.")
    if "workers" in _loaders(model).values() and abs(savings.min()) < abs(savings[0]) / 2:
        notes.append(
            "The loader's workers may be unable to feed a faster step. The recording does not show their pace."
        )
    if max(len(own) for own in steps.values()) == 1 and not model.logs:
        notes.append("This rests on a single step.")
    if not model.logs:
        notes.append("These steps were profiled, which slows the host. A run with a step log gives unprofiled times.")
    return Prediction(
        step_ns, step_ns - savings[0], (max(low, 0), high), error if model.job.ranks else None, bool(model.logs), notes
    )


def _measured_ns(model: Model, rank: int, ledgers: list[Ledger]) -> float:
    if rank in model.logs:
        return model.logs[rank].usual.mean_ns
    return float(np.concatenate([each.measured_ns[each.counted] for each in ledgers if each.rank == rank]).mean())


def _peers(model: Model) -> list[list[int]]:
    across = model.job.across
    return across.peers if across and not across.one_role else [[each.rank for each in model.job.ranks]]


def _check_peers(model: Model, edits: Edits, ranks: set[int]) -> None:
    with_peers = {rank for peers in _peers(model) if len(ranks.intersection(peers)) > 1 for rank in peers} & ranks
    if lone := sorted(set(edits.like_peers) - with_peers):
        raise UsageError(f"{numbered('rank', lone)} must have a trace, and so must a rank that does the same work")
    if edits.balance and not with_peers:
        raise UsageError("to balance ranks, at least two that do the same work must have a trace")


def _loaders(model: Model) -> dict[int, str | None]:
    """How each rank that loads batches does so. Without a trace, samples show the wait for workers."""
    found: dict[int, str | None] = {}
    for rank, log in model.logs.items():
        calls = [place.name.call or "" for place in log.usual.places if place.phase == "data" and place.name]
        found[rank] = "workers" if any(call.endswith("_get_data") for call in calls) else None
    return found | {each.rank: each.loading.mode for each in model.job.ranks if each.loading}


def _step_times(model: Model, window: Window, edits: Edits) -> list[Floats]:
    """For each rank, its steps by each reading without the edits, and then with them."""
    loaders = _loaders(model)
    variants, floors = [], []
    for applied in (Edits(), edits):
        for reading in _READINGS:
            unedited = [_read(ledger, reading) for ledger in window.ledgers]
            own = [_edited(*pair, applied.scales, reading) for pair in zip(window.ledgers, unedited, strict=True)]
            for peers in _peers(model) if applied.balance or applied.like_peers else ():
                among = [
                    (each, it.entries_ns) for each, it in zip(window.ledgers, own, strict=True) if each.rank in peers
                ]
                ranks = [each.rank for each, _ in among]
                for only in [*(rank for rank in applied.like_peers if rank in ranks), *[None] * applied.balance]:
                    if len(among) > 1:
                        even_out([each for each, _ in among], [ns for _, ns in among], only)
            floors.append(
                max(
                    _loaders_pace(
                        model,
                        ledger,
                        ns,
                        variant.entries_ns,
                        reading.just_keep_up and loaders[ledger.rank] == "workers",
                    )
                    if ledger.rank in loaders and loaders[ledger.rank] in reading.loaders
                    else 0
                    for ledger, ns, variant in zip(window.ledgers, unedited, own, strict=True)
                )
            )
            variants.append(own)
    return [own + np.maximum(np.array(floors) - own.mean(0), 0) for own in window.step_times(variants)]


def _read(ledger: Ledger, reading: _Reading) -> Floats:
    ns = without_recording(ledger.entries, reading.recording)
    waits = reading.host_waits
    if waits is None:
        waits = all(site.kind != "operator" for site in ledger.sites)
    return np.where((ledger.entries.category == CATEGORIES.index("unseen_wait")) & waits, 0, ns)


def _edited(ledger: Ledger, ns: Floats, scales: Sequence[Scale], reading: _Reading) -> Variant:
    own = [scale for scale in scales if scale.applies_to(ledger)]
    edited = ns.copy()
    for scale in own:
        edited *= 1 - shares(ledger, ns, scale.what, at_most=reading.callees)[0] * (1 - scale.factor)
    transfer = math.prod(scale.factor for scale in own if scale.what == TRANSFERS)
    return Variant(edited, transfer, all(scale.what != SYNCS or scale.factor for scale in own), reading.guesses)


def _loaders_pace(model: Model, ledger: Ledger, unedited: Floats, edited: Floats, always: bool) -> float:
    """Workers that starve the loop take a whole step over a step's batches, however fast the rest becomes.

    That time is returned, shortened as the edits shorten the wait. The wait itself is taken out of `edited`.
    """
    lane, step = ledger.steps_of_entries()
    waits = (lane == HOST) & (ledger.entries.phase == PHASES.index("data"))
    before, after = (ns[waits & ledger.counted[step]].sum() / ledger.counted.sum() for ns in (unedited, edited))
    step_ns = _measured_ns(model, ledger.rank, [ledger])
    if not before or (before < _STARVED * step_ns and not always):
        return 0
    edited[waits] = 0
    return float(step_ns * after / before)
