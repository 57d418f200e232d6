"""Gives a traced loop of tiny operators its time and its function, from the step log."""

from __future__ import annotations

import re
from dataclasses import replace

from stepscope.analysis.collectives.logged import may_wait
from stepscope.analysis.hostcode.figures import CODE, Habit, Pause
from stepscope.analysis.hostcode.sorts import located, same_function
from stepscope.analysis.steplog.stretch import Place, Stretch
from stepscope.diagnosis.cause import FAR_MORE, SURE_HITS, Cause
from stepscope.diagnosis.logged import functions

_INTERRUPTED = 1.3
"""A trace loses the parts of a loop in which another process had the core, and samples do not."""
_LAYER = re.compile(
    r"torch\.nn\.(?:functional|modules(?:\.\w+)?)\.(linear|conv|lstm|gru|layer_?norm|group_?norm)", re.IGNORECASE
)
"""The layers whose operators begin with their name."""


def measure_loop(cause: Cause, pause: Pause, usual: Stretch | None, habits: list[Habit], traced_ns: float) -> Cause:
    """Recording lengthens tiny operators most, so their share of the traced step is only a bound."""
    if usual is None or not cause.logged:
        return replace(cause, ns=pause.calling * pause.ns)
    most, called = pause.ns / traced_ns * cause.step_ns, 1 - pause.backward_ns / pause.ns
    line, ns, hits = _loops_function(pause, usual, habits, called * most)
    if line is None or line.name is None:
        return replace(cause, ns=pause.calling * most)
    where = located(line.name.text, line.name.file, line.name.line, usual.places[line].caller)
    longer = _INTERRUPTED * most  # beside the rest of the step, which stays
    whole = min(ns / called, longer / (longer + cause.step_ns - most) * cause.step_ns, 0.98 * cause.step_ns)
    return replace(cause, ns=pause.calling * whole, habit=Habit(CODE, pause.phase, ns / called, where, hits))


def _loops_function(
    pause: Pause, usual: Stretch, habits: list[Habit], expected: float
) -> tuple[Place | None, float, int]:
    """Of the functions that take long enough to hold the loop, the only one, or the only one that takes no longer."""
    # Without marks, samples and traces may put the edges of forward in different places.
    phases = (pause.phase, *["forward", "other"] * (pause.phase != "backward" and bool(usual.estimated)))

    def counts(place: Place) -> bool:
        elsewhere = usual.places[place].collects or may_wait(place) or _in_other_layer(place, pause.operators)
        return place.phase in phases and not elsewhere

    enough = [each for each in functions(usual, counts) if each[1] >= expected / 2]
    fitting = [each for each in enough if each[1] <= FAR_MORE * expected] or enough
    if len(fitting) > 1:  # samples meet a loop in its operators, so a function that they meet elsewhere holds none
        plain = [habit for habit in habits if habit.cause == CODE and habit.sure]
        fitting = [each for each in fitting if not any(_is_most_of(habit, *each[:2]) for habit in plain)]
    return fitting[0] if len(fitting) == 1 and fitting[0][2] >= SURE_HITS else (None, 0.0, 0)


def _is_most_of(habit: Habit, line: Place, ns: float) -> bool:
    return line.name is not None and same_function(habit.where, line.name.text) and 2 * habit.ns > ns


def _in_other_layer(place: Place, operators: tuple[str, ...]) -> bool:
    """Whether the sample is in a layer of torch's that is none of these operators."""
    layer = _LAYER.match(place.name.call or "") if place.name else None
    names = (name.rpartition(":")[2].replace("_", "") for name in operators)
    return layer is not None and not any(name.startswith(layer[1].replace("_", "").lower()) for name in names)
