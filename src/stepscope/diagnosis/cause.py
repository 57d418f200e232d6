"""One thing that holds up one rank's host."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import median_low

from stepscope.analysis.hostcode.figures import CODE, Habit, Pause, Rhythm

SURE_HITS = 6
ALIKE = 2 / 3
"""Of one rank's loss, what another must have to count as doing the same."""
FAR_MORE = 1.6
"""Two measures of one cause seldom differ by this factor."""


@dataclass(frozen=True)
class Cause:
    rank: int
    cause: str
    phase: str
    ns: float
    """For each step, as far as it holds up this rank."""
    step_ns: float
    on_device: bool
    habit: Habit | None = None
    pause: Pause | None = None
    beside_ns: float = 0.0
    """Of garbage collection: the part of `ns` that goes into making the objects."""
    doubt: str | None = None
    """Why it is no finding, whatever its size: once, hidden, brief (short stretches without a name), unsampled, or
    off_core (unsampled, on a thread that is off its core for long enough)."""
    logged: bool = False
    """`step_ns` is the step log's."""
    part: float = 1.0
    """Of `pause`, if other functions share it."""
    older: bool = False
    """It is measured after a slowdown, but was there before."""
    hidden_ns: float = 0.0
    """Of what some ranks run on top: how much longer the others take over the code of all."""

    @property
    def where(self) -> str:
        return (self.habit and self.habit.where) or (self.pause.where if self.pause else "no one function")

    @property
    def has_name(self) -> bool:
        """From samples that are of no operator or of a traced loop, or without a log, from frames."""
        if self.habit is not None:
            return self.habit.sure and self.habit.is_placed and self.habit.where is not None
        return not self.logged and self.pause is not None and self.pause.named

    @property
    def rhythm(self) -> Rhythm | None:
        return self.habit.rhythm if self.habit else self.pause.rhythm if self.pause else None

    @property
    def calls(self) -> int:
        return self.pause.calls if self.pause else 0

    @property
    def doing(self) -> str | None:
        return next((each.doing for each in (self.habit, self.pause) if each and each.doing), None)


Group = dict[int, list[Cause]]
"""By rank."""


def is_well_sampled(causes: list[Cause]) -> bool:
    """Whether a rank that shows none of one function can be taken not to run it. `causes` are its on other ranks."""
    hits = [each.habit.hits for each in causes if each.habit and each.cause == CODE]
    return not hits or median_low(hits) >= 2 * SURE_HITS
