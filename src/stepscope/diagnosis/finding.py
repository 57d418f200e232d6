"""What a rule returns."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

NO_MEMORY = "no memory was recorded; use stepscope run --memory, or profile_memory=True with torch.profiler"


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    ranks: list[int]
    phase: str
    where: str
    cost_ms: float
    """What a fix would return to the job, per step."""
    cost_share: float
    """That, over the mean of the steps that it was measured on."""
    evidence: str
    advice: str
    cost_bytes: int | None = None
    """The memory that a fix would return; of a leak, for each step. Such a fix returns no time, so `cost_ms` is 0."""
    first_step: int | None = None
    """Of a slowdown, the first slow step."""


@dataclass(frozen=True)
class Check:
    """Whether a rule could run, so that "no finding" is never mistaken for "looked and found none"."""

    kind: str
    subject: str
    unavailable: str | None = None
    """Why it could not."""
    notes: list[str] = field(default_factory=list)
    """What it left out, or saw but could not put a cost on."""


@dataclass(frozen=True)
class Claim:
    """Time that a finding's cost comes from. `claims.settle` gives each such time to one finding."""

    ranks: Collection[int] | None
    """Whose time it is: not those who wait for them. None is all."""
    phase: str | None
    """None is any."""
    cause: str
    """A path such as ``host/code/gc``. It includes those that it begins, and "" includes all. Others are apart."""
    cost_ms: float
    """This part of the finding's cost."""
    apart_from: Collection[str] = ()
    """Kinds whose time it is known not to be, though the rest may overlap."""
    in_operators: bool = False
    """Of a rank's lateness: it is not in code that holds up the others' hosts as well."""


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    notes: list[str]
    claims: list[list[Claim]] | None = None
    """For each finding. Without them, each claims its cost on its ranks, in its phase, by its kind's cause."""


class Unavailable(Exception):
    """The data cannot support this rule. The message says why, and how to get data that can."""
