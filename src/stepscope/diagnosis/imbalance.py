"""In each step some rank has more to do than the rest, and it is not always the same one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.collectives.lateness import Team
from stepscope.analysis.collectives.logged import Logs, shares_of_lateness
from stepscope.analysis.job import Job
from stepscope.analysis.steplog.log import Floats
from stepscope.diagnosis import straggler
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Claim, Finding, Verdict
from stepscope.diagnosis.logged_lateness import STAYS, stand_alone
from stepscope.diagnosis.teams import caveats, comparable, step_words, traced_steps
from stepscope.trace.notices import counted
from stepscope.trace.schema import PHASES

KIND = "imbalance"

_LEAST_SHARE, _LEAST_NS = 0.10, 2e6
_LEAST_SPREAD = 0.15
"""Of the mean CPU time. Ranks that share cores and caches differ by less."""
_MOST_DRIFT = 2.0
"""How much slower one core may be than another, by its clock or by a busy sibling thread."""
_DRIFT = (
    "Each turn lasts for several steps, as when cores change their speed, so that is no finding. Inputs of different "
    "sizes would look the same, unless the job records shapes or gives step() the number of tokens."
)

_CAUSES = {
    "shapes": (
        "batches of different sizes",
        "Give all ranks about as much work in each step: fill batches by token count, pack sequences, or deal "
        "samples of like length to all ranks at once (a length-grouped sampler).",
    ),
    "gc": (
        "garbage collection on different ranks",
        "Let all ranks collect in the same step: call gc.disable() after setup, and gc.collect() every few hundred "
        "steps. gc.freeze() after setup makes each collection shorter.",
    ),
    "data": (
        "batches that come late on different ranks",
        "Some batches take much longer to load. Raise the DataLoader's prefetch_factor and num_workers, so that the "
        "queue rides them out.",
    ),
    "compute": (
        "computation that varies between ranks",
        "Look for work that depends on the data, such as sequence lengths or the routing of experts, and even it out "
        "among the ranks in each step. Record with shapes to see whether the inputs differ.",
    ),
    "host": (
        "pauses on different ranks' hosts",
        "Look for garbage collection (run it on all ranks in the same step), logging, and other processes on the "
        "ranks' cores. Record with Python stacks to see the function.",
    ),
}


@dataclass(frozen=True)
class _Imbalance:
    ranks: list[int]
    cost: float
    step: float
    phase: str
    cause: str
    evidence: str
    drifts: bool = False
    """Nothing but its CPU time sets a rank apart, and that stays high or low for several steps."""
    beyond_mean: float = 0.0
    """The part of `cost` that lies beyond the ranks' mean wait for data, which is all that input_bound counts."""
    traced: bool = False


def diagnose(job: Job) -> Verdict:
    found, notes = [], []
    for team, logs in comparable(job):
        each = _judge(job, team, logs)
        if each is not None and each.cost >= max(_LEAST_SHARE * each.step, _LEAST_NS):
            if each.drifts:
                notes = [f"{each.evidence} {_DRIFT}"]
            else:
                found.append((team, logs, each))
    if not found:
        return Verdict([], notes)
    team, logs, worst = max(found, key=lambda each: each[-1].cost)
    where, advice = _CAUSES[worst.cause]
    finding = Finding(
        kind=KIND,
        title="Ranks take turns at being late",
        ranks=worst.ranks,
        phase=worst.phase,
        where=where,
        cost_ms=worst.cost / 1e6,
        cost_share=worst.cost / worst.step,
        evidence=worst.evidence + caveats(job, traced_steps(team) if worst.traced else None, logs),
        advice=advice,
    )
    cause = {"gc": "host/code/gc", "shapes": "device/compute/uneven"}.get(worst.cause, "")
    parts = {cause: worst.cost - worst.beyond_mean, "turns": worst.beyond_mean}
    return Verdict([finding], [], [[Claim(worst.ranks, None, part, ns / 1e6) for part, ns in parts.items()]])


def _judge(job: Job, team: Team | None, logs: Logs | None) -> _Imbalance | None:
    if logs is None or not logs.on_cpu or logs.series("cpu") is None:
        return _from_traces(job, team, logs)
    logged = _from_logs(job, team, logs)
    return logged if logged is None or logged.drifts or stand_alone(team, logs) else _from_traces(job, team, logs)


def _from_logs(job: Job, team: Team | None, logs: Logs) -> _Imbalance | None:
    """Without a device, the training thread's CPU time is its work, whatever else the machine runs."""
    cpu, data = logs.series("cpu"), logs.series("data")
    assert cpu is not None
    lead = _lead(cpu)
    found, _ = straggler.judge(job, team, logs)
    cost = float(lead.mean()) - (_standing(cpu) if found else 0)
    shares = shares_of_lateness(cpu)
    if shares.max() >= STAYS or cost < _LEAST_SPREAD * cpu.mean():
        return None
    if _explains(logs.series("gc"), cpu):
        cause = "gc"
    elif (team and team.shapes_differ) or _tokens_differ(logs):
        cause = "shapes"
    else:
        cause = "data" if _explains(data, cpu) else "compute"
    evidence = (
        f"The busiest rank of a step works for {ms(float(lead.mean()))} longer than the mean of the ranks, in a "
        f"{ms(logs.step_ns)} step (CPU time in the step log's {len(lead):,} steps). "
        f"{_turns(cpu, list(logs.logs))}{_inputs(team, logs)}"
    )
    phase = "data" if cause == "data" else _phase(team, cause) if team else "other" if cause == "gc" else "forward"
    drifts = cause == "compute" and _drifts(cpu, cost)
    beyond = min(float(_lead(data).mean()) - _standing(data), cost) if data is not None and cause == "data" else 0.0
    return _Imbalance(_often_late(shares, list(logs.logs)), cost, logs.step_ns, phase, cause, evidence, drifts, beyond)


def _explains(part: Floats | None, cpu: Floats) -> bool:
    return part is not None and bool(_lead(cpu - part).mean() < _lead(cpu).mean() / 2)


def _drifts(cpu: Floats, cost: float) -> bool:
    # Where steps are independent, their differences scatter by the root of two more than they do.
    sudden = _lead(np.diff(cpu) / np.sqrt(2)).mean()
    slight = cpu.max(0).sum() <= _MOST_DRIFT * cpu.min(0).sum()
    return bool(slight and sudden < min(cost / 2, _LEAST_SPREAD * cpu.mean()))


def _from_traces(job: Job, team: Team | None, logs: Logs | None) -> _Imbalance | None:
    if team is None or len(team.cells) < 2:
        return None
    alone = job.across is not None and job.across.one_role  # so every wait is for a peer
    # Ranks start their profilers at different moments, and the first step makes up for it.
    waits = np.minimum(team.group_wait.mean(0), np.inf if alone else _lead(team.work))
    waits[0] = min(waits[0], max(_lead(team.work)[0], waits[1:].mean()))
    found, _ = straggler.judge(job, team, logs)
    cost = min(float(waits.mean()), 1.5 * float(np.median(waits))) - (_standing(team.work) if found else 0)
    shares = shares_of_lateness(team.work)
    if not found and shares.max() >= STAYS and _standing(team.work) > cost / 2:
        return None
    if not team.on_device and not team.shapes_differ and cost < max(0.3 * team.step_ns, 20e6):
        return None
    computes = team.compute is None or _lead(team.compute).mean() >= _lead(team.work).mean() / 2
    gc = logs.series("gc") if logs else None
    cause = "host" if not computes else "shapes" if team.shapes_differ or _tokens_differ(logs) else "compute"
    if gc is not None and _lead(gc).mean() >= cost / 2:
        cause = "gc"
    elif cause != "shapes" and _phase(team, cause) == "data":
        cause = "data"
    evidence = (
        f"Ranks wait {ms(float(team.group_wait.mean()))} for one another in a {step_words(job, team.step_ns)} "
        f"over {counted(len(waits), 'traced step')}. {_turns(team.work, team.ranks)}{_inputs(team, logs)}"
    )
    ranks = _often_late(shares, team.ranks) if shares.max() < STAYS else team.ranks
    return _Imbalance(ranks, cost, team.step_ns, _phase(team, cause), cause, evidence, traced=True)


def _lead(efforts: Floats) -> Floats:
    """By step, what an even share would save."""
    return np.asarray(efforts.max(0) - efforts.mean(0), np.float64)


def _standing(efforts: Floats) -> float:
    """The part of the lead that one rank has in all steps."""
    return float(efforts.mean(1).max() - efforts.mean())


def _often_late(shares: Floats, ranks: list[int]) -> list[int]:
    return [rank for rank, share in zip(ranks, shares, strict=True) if share >= 0.1 / len(ranks)]


def _turns(efforts: Floats, ranks: list[int]) -> str:
    counts = np.bincount(efforts.argmax(0), minlength=len(ranks))
    if (counts > 0).sum() == 1:
        return "Which of them is last changes from one collective to the next."
    return (
        f"{int((counts > 0).sum()):,} ranks take turns at being the busiest; the most often, rank "
        f"{ranks[int(counts.argmax())]}, is so in {counts.max() / counts.sum():.0%} of the steps."
    )


def _tokens_differ(logs: Logs | None) -> bool:
    tokens = logs.series("tokens") if logs else None
    return tokens is not None and bool(_lead(tokens).mean() >= 0.05 * tokens.mean())


def _inputs(team: Team | None, logs: Logs | None) -> str:
    if logs and _tokens_differ(logs) and (tokens := logs.series("tokens")) is not None:
        return f" The fullest batch of a step has {_lead(tokens).mean() / tokens.mean():.0%} more tokens than the mean."
    return " The ranks' inputs differ in shape." if team and team.shapes_differ else ""


def _phase(team: Team, cause: str) -> str:
    """In which the busiest rank of a step gains most."""
    busiest = team.phases[team.work.argmax(0), np.arange(len(team.cells))]
    gains = (busiest - team.phases.mean(0)).mean(0)
    phase = PHASES[int(gains.argmax())]
    # Backward only repeats, at twice the cost, what forward was given.
    return "forward" if phase == "backward" and cause == "shapes" else phase
