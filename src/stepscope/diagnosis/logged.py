"""What the rules on the step log share."""

from __future__ import annotations

from collections.abc import Callable

from stepscope.analysis.hostcode.sorts import called_from, function_of, located
from stepscope.analysis.steplog.job import JobLog
from stepscope.analysis.steplog.stretch import Place, Stretch
from stepscope.trace.notices import counted


def describe(place: Place, stretch: Stretch | None = None) -> str:
    """With the `stretch` that it is from, its usual caller too."""
    name = place.name
    if name is None:
        return "outside your code"
    text = located(name.text, name.file, name.line) + ("" if name.call is None else f", in {name.call}")
    return called_from(text, stretch.places[place].caller if stretch else None)


def function_at(place: Place) -> object:
    return place.name and (function_of(place.name.text), place.name.file)


def functions(stretch: Stretch, counts: Callable[[Place], object]) -> list[tuple[Place, float, int]]:
    """Of the places that count, heaviest first: each function's heaviest line, and the time and samples of all."""
    found: dict[object, tuple[Place, float, int]] = {}
    for place, sampled in stretch.places.items():
        if place.name and counts(place):
            line, ns, hits = found.get(key := function_at(place), (place, 0.0, 0))
            found[key] = line, ns + sampled.ns, hits + sampled.hits
    return sorted(found.values(), key=lambda each: -each[1])


def too_short(log: JobLog, least: int) -> str:
    steps = counted(max(rank.calm_steps for rank in log.ranks), "undisturbed step")
    return f"the step log has only {steps} of the {least} needed"
