"""One rule per file: figures in, findings out."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stepscope.analysis.job import Job
from stepscope.diagnosis import (
    exposed_comm,
    fragmentation,
    hang,
    host_code,
    host_sync,
    imbalance,
    inefficient_op,
    input_bound,
    launch_bound,
    logged_input,
    logged_leak,
    memory_leak,
    out_of_memory,
    slow_copy,
    slowdown,
    stages,
    straggler,
)
from stepscope.diagnosis.claims import settle
from stepscope.diagnosis.device_costs import uses_device
from stepscope.diagnosis.finding import Check, Finding, Unavailable, Verdict
from stepscope.diagnosis.teams import has_several_ranks
from stepscope.diagnosis.traced_cause import with_traced_cause
from stepscope.trace.notices import MIXTURES


def _has_steps(job: Job) -> bool:
    """Dumps of the flight recorder have none."""
    return bool(job.ranks or job.processes)


class Rule(NamedTuple):
    kind: str
    subject: str
    diagnose: Callable[[Job], Verdict | None]
    """Returns None for a job that it does not apply to."""
    has_input: Callable[[Job], bool] = _has_steps


RULES = (
    Rule(hang.KIND, "hangs", hang.diagnose, lambda job: job.hangs is not None),
    Rule(input_bound.KIND, "waiting for data", logged_input.diagnose),
    Rule("slow_host_code", "slow host code", host_code.slow_host_code),
    Rule("gc_pause", "garbage collection", host_code.gc_pause),
    Rule("recompile", "recompiles", host_code.recompile),
    Rule(straggler.KIND, "late ranks", straggler.diagnose, has_several_ranks),
    Rule(imbalance.KIND, "uneven work", imbalance.diagnose, has_several_ranks),
    Rule(imbalance.KIND, "uneven stages", stages.diagnose, stages.is_pipeline),
    Rule(exposed_comm.KIND, "exposed communication", exposed_comm.diagnose, exposed_comm.has_collectives),
    Rule(launch_bound.KIND, "slow launching", launch_bound.diagnose, uses_device),
    Rule(host_sync.KIND, "synchronisations", host_sync.diagnose, uses_device),
    Rule(slow_copy.KIND, "slow copies", slow_copy.diagnose, uses_device),
    Rule(inefficient_op.KIND, "inefficient matrix work", inefficient_op.diagnose),
    Rule(memory_leak.KIND, "memory leaks", logged_leak.diagnose),
    Rule(out_of_memory.KIND, "refused allocations", out_of_memory.diagnose),
    Rule(fragmentation.KIND, "fragmentation", fragmentation.diagnose),
    Rule(slowdown.KIND, "slowdowns", slowdown.diagnose),
)


def diagnose(job: Job) -> tuple[list[Finding], list[Check]]:
    """Return the findings, what stopped the job first and then the costliest, and what was looked for."""
    verdicts: list[Verdict] = []
    checks = []
    for rule in RULES:
        try:
            if rule.has_input(job) and (verdict := _apply(rule, job)) is not None:
                verdicts.append(verdict)
                checks.append(Check(rule.kind, rule.subject, notes=verdict.notes))
        except Unavailable as reason:
            checks.append(Check(rule.kind, rule.subject, str(reason)))
    return sorted(settle(with_traced_cause(job, verdicts)), key=_urgency), checks


def _apply(rule: Rule, job: Job) -> Verdict | None:
    if any(notice.kind in MIXTURES for notice in job.notices):
        raise Unavailable("the traces are not those of one run (see the warnings)")
    return rule.diagnose(job)


def _urgency(finding: Finding) -> tuple[bool, float, int]:
    return finding.kind not in (hang.KIND, out_of_memory.KIND), -finding.cost_ms, -(finding.cost_bytes or 0)
