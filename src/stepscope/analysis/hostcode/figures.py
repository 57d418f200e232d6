"""What is kept of one rank's host code. Times are for each step, unless they say otherwise."""

from __future__ import annotations

from dataclasses import dataclass, field

CODE, GC, COMPILE = "code", "gc", "compile"


@dataclass(frozen=True)
class Rhythm:
    """Something that comes in some steps only."""

    count: int
    each_ns: float
    period: float | None
    """Steps from one to the next. None if it came once, or has stopped."""
    at: dict[int, float]
    """The latest, by step."""
    since: int | None = None
    """If it has come in every step from some step on, that step."""

    @property
    def ns(self) -> float:
        return self.each_ns / self.period if self.period else 0.0


@dataclass(frozen=True)
class Pause:
    """From a trace: like stretches without an operator. With a device, only while that is idle."""

    cause: str
    phase: str
    ns: float
    where: str
    named: bool
    """`where` is a function, and not only the operators around it."""
    unbroken_ns: float
    """The usual length of one stretch."""
    steps: int
    """How many were traced."""
    rhythm: Rhythm | None = None
    """None if it is in every step."""
    inflated: bool = False
    """It holds so many recorded calls that recording lengthens it."""
    doing: str | None = None
    calls: int = 0
    """Of a loop over tiny operators, how many it calls. They count as Python."""
    backward_ns: float = 0.0
    """The part of such a loop's `ns` in which backward goes through its operators again."""
    operators: tuple[str, ...] = ()
    """Those that it calls in each turn."""
    calling: float = 1.0
    """The share of its `ns` that goes into calling them. The rest computes, and stays after a fix."""


@dataclass(frozen=True)
class Habit:
    """From a step log: one function's time, or that of the collector or the compiler."""

    cause: str
    phase: str
    ns: float
    where: str | None
    hits: int
    error_ns: float = 0.0
    """A standard error."""
    sure: bool = True
    """The samples rule out operators. If not, only a trace can."""
    rhythm: Rhythm | None = None
    doing: str | None = None
    """The library's or native function that most of it is in; for the compiler, the guard that fails."""
    is_placed: bool = True
    """False for collections that may be anywhere in the step. Their `where` is a guess, or holds only some."""
    step_ns: float | None = None
    """The mean step, if it is measured on other steps than the `Habits` that hold it."""


@dataclass(frozen=True)
class Habits:
    steps: int
    step_ns: float
    """The mean of all steps."""
    usual_ns: float
    """The mean of the undisturbed ones, which the report gives as the log's step."""
    samples: int
    phase_ns: dict[str, float]
    """The most that each phase can hold in a usual step."""
    data_ns: float | None
    found: list[Habit] = field(default_factory=list)
