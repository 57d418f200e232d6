"""What the terminal and the page both read off a Report."""

from __future__ import annotations

from collections.abc import Iterable

from stepscope.diagnosis.finding import Check
from stepscope.report.memory_view import worth_showing
from stepscope.report.report import Report, StepReport
from stepscope.report.steplog import ALL_DISTURBED, LoggedTime
from stepscope.trace.notices import numbered

_MOST_LOST = 0.25
"""Of a step that may pass for healthy."""
_LEAST_NAMED = 0.05


def on_devices(report: Report) -> str:
    """To follow the ranks. Empty if no device has a name."""
    devices = ", ".join(sorted({rank.device for rank in report.ranks if rank.device})[:3])
    return f" on {devices}" if devices else ""


def complete_steps(report: Report) -> str:
    return numbered("step", [step.step for rank in report.ranks for step in rank.steps if step.complete])


def remark(step: StepReport) -> str:
    """To follow a step's number."""
    return {"complete": "", "warm_up": " (warm-up)"}.get(step.state, " (incomplete)")


def unexplained_loss(report: Report) -> str | None:
    """For a report without findings, whose device spends much of the step on other things than computing."""
    parts = report.step_time.breakdown_ms if report.step_time else {}
    total = sum(parts.values())
    if "compute" not in parts or total - parts["compute"] <= _MOST_LOST * total:
        return None
    lost = {
        "seems idle": sum(ms for name, ms in parts.items() if name.startswith("idle")),
        "only communicates": parts.get("exposed_comm", 0),
        "only copies": parts.get("exposed_copy", 0),
    }
    shares = [f"{what} for {ms / total:.0%}" for what, ms in lost.items() if ms >= _LEAST_NAMED * total]
    return f"The device {' and '.join(shares)} of the step, and no cause was established"


def has_uneven_steps(report: Report) -> bool:
    return any(warning.kind == "uneven_steps" for warning in report.warnings)


def has_events(report: Report) -> bool:
    return bool(report.top_operators or report.top_kernels)


def most_ranks(report: Report) -> int:
    """Of the traces and the step log."""
    return max(len(report.ranks), len(report.step_log.ranks) if report.step_log else 0)


def unrecorded_time(report: Report) -> LoggedTime | None:
    """None unless the step log has steps that no recording disturbed."""
    log = report.step_log
    return None if log is None or ALL_DISTURBED in log.notes else log.step_time


def longest_pause_ms(report: Report) -> float | None:
    """The profiler's own."""
    return max((rank.profiler_time_ms for rank in report.ranks if rank.profiler_time_ms is not None), default=None)


def shown_checks(report: Report) -> list[Check]:
    return [check for check in report.checks if worth_showing(check, report)]


def subjects(checks: Iterable[Check]) -> dict[str | None, str]:
    """By why they could not be checked. Those that were are under None."""
    found: dict[str | None, list[str]] = {}
    for check in checks:
        found.setdefault(check.unavailable, []).append(check.subject)
    return {reason: ", ".join(names) for reason, names in found.items()}
