"""Holds the report of each run against what was planted."""

import json
from dataclasses import dataclass

import stepscope

from .cases import FAULTS, SETTLED

TOLERANCE = 0.2


@dataclass(frozen=True)
class Score:
    top: object
    """The first finding, or None."""
    right: bool
    """In kind, ranks and phase."""
    named: bool | None
    """None where no function is at fault."""
    real_ms: float | None
    """What removing the fault returned. None for a fault that costs no time in each step."""
    inside_ms: float | None
    """The fault's own time in the faulty run. None also if it is not on the loop's thread, or is no code."""
    extra: list[str]
    false_alarms: list[str]
    """In the twin."""

    @property
    def error(self):
        return _error(self.top.cost_ms if self.top else 0, self.real_ms)

    @property
    def inside_error(self):
        return _error(self.top.cost_ms if self.top else 0, self.inside_ms)

    @property
    def noise(self):
        """The error that a perfect stopwatch would have."""
        return self.inside_ms and _error(self.inside_ms, self.real_ms)


def _error(ms, truth):
    return None if truth is None else ms / truth - 1


def _close(error):
    return None if error is None else abs(error) <= TOLERANCE


def judge(case, folder):
    fault = FAULTS[case.fault]
    found, in_twin = (stepscope.load(folder / each.name / "run").report().findings for each in (case, case.twin))
    top = found[0] if found else None
    right = top is not None and (top.kind, tuple(top.ranks)) == (case.kind, case.ranks)
    timed = fault.kind not in ("hang", "memory_leak")
    return Score(
        top=top,
        right=right and fault.phase in (None, top.phase),
        named=fault.function and top is not None and fault.function in top.where,
        real_ms=real_saving_ms(case, folder) if timed else None,
        inside_ms=(_step_ms(case, folder, "in_fault") or None) if timed else None,
        extra=[finding.kind for finding in found[1:]],
        false_alarms=[finding.kind for finding in in_twin],
    )


def real_saving_ms(case, folder):
    return _step_ms(case, folder) - _step_ms(case.twin, folder)


def _step_ms(case, folder, clock="ends"):
    """By the job's own clock, over whole periods of the fault."""
    ends = json.loads((folder / case.name / f"{clock}.json").read_text())[max(SETTLED, case.onset) - 1 :]
    return 1e3 * (ends[-1] - ends[0]) / (len(ends) - 1)


def line(case, score):
    top = score.top
    said = f"{top.kind} {top.ranks} {top.phase}, {top.where}" if top else "no finding"
    saving = "" if score.real_ms is None else f"{score.real_ms:5.1f} ms {score.error:+5.0%}"
    inside = "" if score.inside_ms is None else f"{score.inside_ms:5.1f} ms {score.inside_error:+5.0%}"
    checks = {"WRONG": score.right, "UNNAMED": score.named, "OFF": _close(score.error)}
    faults = [word for word, passed in checks.items() if passed is False]
    faults += [f"ALSO {kind}" for kind in score.extra] + [f"TWIN {kind}" for kind in score.false_alarms]
    about = f"{case.name:19} {case.model:11} {case.driver:5} {case.means:9}"
    return f"{about} {saving:14} {inside:14} {' '.join([*faults, said])}"


def totals(scores):
    """Each figure's words, how many passed, of how many, and the share that must.

    The real saving is the difference of two short runs, which the machine alone can move by more than the tolerance."""
    figures = (
        ("right kind, ranks and phase", [score.right for score in scores], 0.95),
        ("right function", [score.named for score in scores], 1),
        (f"saving within {TOLERANCE:.0%}", [_close(score.error) for score in scores], 0),
        ("the same of a stopwatch in the fault", [_close(score.noise) for score in scores], 0),
        (f"cost within {TOLERANCE:.0%} of that stopwatch", [_close(score.inside_error) for score in scores], 0.9),
        ("no second finding", [not score.extra for score in scores], 0.95),
        ("healthy twins without a finding", [not score.false_alarms for score in scores], 1),
    )
    return [(words, each.count(True), len(each) - each.count(None), least) for words, each, least in figures]
