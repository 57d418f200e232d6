"""Whose own work grew, and where.

In a synchronous job all ranks slow down alike. One of them does more, and the others wait for it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from stepscope.analysis.steplog.job import Contrast, JobLog
from stepscope.analysis.steplog.stretch import COLLECTIVE, Place, Sampled, follower

_MAY_WAIT = re.compile(
    rf"{COLLECTIVE.pattern}|backward|autograd|synchronize|torch\.futures|deepspeed|DataLoaderDispatcher"
)
_LOADS = re.compile(r"__getitems?__|collate|torch\.utils\.data|\b(PIL|cv2|pyarrow|datasets|h5py|tarfile|gzip|json)\.")
_LEAST_HITS = 4


@dataclass(frozen=True)
class Rise:
    """Where one rank's step grew. Times are for each step."""

    contrast: Contrast
    ns: float
    phase: str
    phase_ns: float
    place: Place | None
    """The line that gained most, in the function that did. None unless the samples are clear."""
    place_ns: float
    """That function's gain, with what samples miss of Python."""
    place_share: float
    """Its share of the step before."""

    @property
    def rank(self) -> int:
        return self.contrast.rank

    def gain(self, figure: str) -> float:
        before, after = (getattr(each, figure) for each in (self.contrast.before, self.contrast.after))
        return 0.0 if before is None or after is None else float(after - before)

    @property
    def call(self) -> str | None:
        return self.place.name.call if self.place and self.place.name else None

    @property
    def may_wait(self) -> bool:
        """Whether it grew in a call that is known to wait for other ranks."""
        return bool(_MAY_WAIT.search(self.call or "")) if self.place else self.phase == "backward"

    @property
    def is_own(self) -> bool:
        """Whether no other rank can have caused it. A wait for a device spins, so there CPU time proves nothing."""
        loads = self.contrast.on_cpu or (self.place is not None and surely_loads(self.place))
        data = self.phase_ns if self.phase == "data" and loads and not self.may_wait else 0
        cpu = self.gain("cpu_ns") if self.contrast.on_cpu and not COLLECTIVE.search(self.call or "") else 0
        return max(data, cpu, self.gain("gc_ns"), self.gain("compile_ns")) >= self.ns / 2

    @property
    def spot(self) -> tuple[str, str | None]:
        return self.phase, self.place.name.text if self.place and self.place.name else None


@dataclass(frozen=True)
class Blame:
    slowed: list[Rise]
    culprits: list[Rise]
    """The worst first. Empty if the logs cannot tell."""


def surely_loads(place: Place) -> bool:
    """Elsewhere in the data phase, a copy to the device may be waiting for all the work before it."""
    return place.name is not None and bool(_LOADS.search(f"{place.name.text} {place.name.call}"))


def assign(log: JobLog) -> Blame:
    assert log.turn is not None
    least = (log.turn.change.after_ns - log.turn.change.before_ns) / 2
    slowed = [_rise(each) for each in log.contrasts if each.after.median_ns - each.before.median_ns >= least]
    everyone = len(log.contrasts) >= max(log.world_size, len(log.ranks))
    culprits = _culprits(slowed, alone=len(slowed) < len(log.contrasts), everyone=everyone) if slowed else []
    if everyone and len(log.contrasts) == 1:
        culprits = slowed
    return Blame(slowed, sorted(culprits, key=lambda rise: -max(rise.place_ns, rise.phase_ns)))


def _culprits(slowed: list[Rise], *, alone: bool, everyone: bool) -> list[Rise]:
    """`alone` if other ranks kept their pace; `everyone` if all ranks' logs were compared."""
    if own := [rise for rise in slowed if rise.is_own]:
        # The same spot on other ranks is the same work, if the CPU time that it took there fell just short.
        spots = {rise.spot for rise in own if rise.place and not rise.may_wait and rise.contrast.on_cpu}
        return [rise for rise in slowed if rise.is_own or (rise.spot in spots and rise.gain("cpu_ns") > rise.ns / 4)]
    sampled = any(rise.place for rise in slowed)
    suspects = [rise for rise in slowed if not rise.may_wait and (rise.place or not sampled)]
    on_cpu = all(rise.contrast.on_cpu for rise in slowed)
    spots_seen = Counter(rise.spot for rise in suspects)
    if len(spots_seen) > 1:
        # A wait that no name gives away, such as for a value from the device, is where most ranks are.
        usual, count = spots_seen.most_common(1)[0]
        if 2 * count > len(slowed):
            suspects = [rise for rise in suspects if rise.spot != usual]
        elif on_cpu:
            suspects = [rise for rise in suspects if rise.call is None]
    if len({rise.spot for rise in suspects}) != 1:
        return []
    if alone and len(suspects) == len(slowed):
        return suspects
    if 2 * len(suspects) < len(slowed):
        # A rank that alone logs a value from the device waits there, while the others wait elsewhere.
        return suspects if on_cpu or suspects[0].phase != "other" else []
    # Without a device, a rank that is not waiting is working. But an unseen rank could be what all wait for.
    named = sampled or len(suspects) < len(slowed)
    return suspects if on_cpu and everyone and named else []


def _rise(contrast: Contrast) -> Rise:
    before, after = contrast.before, contrast.after
    ns = max(after.mean_ns - before.mean_ns, (after.median_ns - before.median_ns) / 2)
    phases = {phase: time - before.phases.get(phase, 0) for phase, time in after.phases.items()}
    phase = max(phases, key=phases.__getitem__)
    gains = _gains(contrast)
    possible = (_function(place) for place in after.places if _room(contrast, place.phase) >= ns / 3)
    worst = max(possible, key=gains.__getitem__, default=None)
    lines = {place: sampled for place, sampled in after.places.items() if _function(place) == worst}
    if not (worst and before.places) or gains[worst] < ns / 3 or sum(s.hits for s in lines.values()) < _LEAST_HITS:
        return Rise(contrast, ns, phase, phases[phase], None, 0, before.phases.get(phase, 0) / max(before.mean_ns, 1))
    line = max(lines, key=lambda place: lines[place].ns - before.places.get(place, Sampled(0, 0)).ns)
    earlier = sum(sampled.ns for place, sampled in before.places.items() if _function(place) == worst)
    phase = line.phase if phases.get(line.phase, 0) >= ns / 3 else phase
    return Rise(contrast, ns, phase, phases[phase], line, gains[worst], earlier / max(before.mean_ns, 1))


def _room(contrast: Contrast, phase: str) -> float:
    """By the clock, how much the phase grew, or all that was not timed. A few samples can show far more by chance."""
    before, after = contrast.before, contrast.after
    timed = (before.phases.keys() & after.phases.keys()) - {"other", *before.estimated, *after.estimated}
    gains = {each: after.phases[each] - before.phases[each] for each in timed}
    return gains.get(phase, after.mean_ns - before.mean_ns - sum(gains.values()))


def _function(place: Place) -> object:
    """A loop's own function holds both its work and its waits."""
    name = place.name
    return name and (place.phase, name.text, name.file, bool(_MAY_WAIT.search(name.call or "")))


def _by_function(times: Iterable[tuple[Place, float]]) -> dict[object, float]:
    totals: dict[object, float] = {}
    for place, ns in times:
        totals[_function(place)] = totals.get(_function(place), 0) + ns
    return totals


def _gains(contrast: Contrast) -> dict[object, float]:
    """By function. Samples miss as much of a run of Python after it has grown, so only a new one gains by that."""
    sides = contrast.before, contrast.after
    before, after = (_by_function((place, each.ns) for place, each in side.places.items()) for side in sides)
    missed_before, missed_after = (_by_function(side.missed().items()) for side in sides)
    gains = {key: after.get(key, 0) - before.get(key, 0) for key in after | before}
    running = contrast.after.missed()
    calls = {
        place: each.ns - contrast.before.places.get(place, Sampled(0, 0)).ns
        for place, each in contrast.after.places.items()
        if place not in running
    }
    for key, ns in missed_after.items():
        if after[key] >= 2 * before.get(key, 0) and (missed := ns - missed_before.get(key, 0)) > 0:
            gains[key] += missed
            if call := follower(missed, calls):
                gains[_function(call)] -= min(missed, calls.pop(call))
    return gains
