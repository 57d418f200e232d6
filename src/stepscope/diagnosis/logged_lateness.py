"""What the step logs say about a rank that seems late: by how much, whether it always is, and whether it still is."""

from __future__ import annotations

import math

import numpy as np

from stepscope.analysis.collectives.lateness import Team
from stepscope.analysis.collectives.logged import Logs, most_logs_of, shares_of_lateness
from stepscope.analysis.job import Job
from stepscope.diagnosis import slowdown
from stepscope.diagnosis.logged_steps import since_judged

STAYS = 0.85
"""The share of all lateness that the same ranks must hold."""
CONFIRMED = 0.4
"""The share of the traced lateness that the step log must show."""
_ENOUGH_TO_REFUTE = 20
"""Steps of the log."""


def stand_alone(team: Team | None, logs: Logs) -> bool:
    """Whether a finding may rest on them. Logs that lack some of the traced ranks only confirm or refute."""
    return logs.on_cpu and (logs.whole or team is None)


def own_times(logs: Logs) -> list[dict[int, float]]:
    timed = {rank: sum(logs.timed_ns(rank).values()) for rank in logs.logs}
    cpu = logs.series("cpu")
    return [timed] if cpu is None else [timed, dict(zip(logs.logs, map(float, cpu.mean(1)), strict=True))]


def logged_excess(logs: Logs, ranks: list[int], peer: int) -> tuple[float, float]:
    """Over the busiest other rank, by clocks; and over the peer, by stack samples, which also see a sleep."""
    exact = 0.0
    for own in own_times(logs):
        exact = max(exact, max(own[rank] for rank in ranks) - max(ns for rank, ns in own.items() if rank not in ranks))
    spot = logs.spot(ranks[0], peer)
    return exact, spot.ns if spot else 0.0


def moves(logs: Logs, ranks: list[int]) -> bool:
    """Whether other ranks are as late in other steps."""
    cpu = logs.series("cpu")
    if cpu is None or (cpu.max(0) - cpu.mean(0)).mean() < 0.1 * logs.step_ns:
        return False
    return bool(shares_of_lateness(cpu)[np.isin(list(logs.logs), ranks)].sum() < STAYS)


def would_count(logs: Logs) -> bool:
    """Slower operators would show in the log's CPU time. A sleep would not, and the rule on host code finds that."""
    return logs.series("cpu") is not None and len(logs.steps) >= _ENOUGH_TO_REFUTE


def are_spared(logs: Logs, ranks: list[int], cost: float) -> bool:
    """Whether the other ranks' logged steps are too short to hold that wait beside their own work."""
    work = max((ns for own in own_times(logs) for rank, ns in own.items() if rank not in ranks), default=0.0)
    return logs.step_ns - work < CONFIRMED * cost


def has_ended(job: Job, logs: Logs | None, ranks: list[int], cost: float) -> bool:
    """Whether the logs show this lateness before a slowdown, and not since."""
    if logs is None or not logs.on_cpu or ranks[0] not in logs.logs:
        return False
    later = most_logs_of(since_judged(job), list(logs.logs))
    if later is None or ranks[0] not in later.logs:
        return False
    if (slowed := slowdown.found(job)) and later.logs.keys() <= {*ranks, *slowed.ranks}:
        return False  # no peer is left as it was
    return _usual_lead(later, ranks) < CONFIRMED * cost <= _usual_lead(logs, ranks)


def _usual_lead(logs: Logs, ranks: list[int]) -> float:
    """Over the least busy of the others, as any of them may have become slower."""
    if not (others := logs.logs.keys() - set(ranks)):
        return math.inf
    spot = logs.spot(ranks[0], logs.usual_peer(ranks))
    leads = [own[ranks[0]] - min(own[rank] for rank in others) for own in own_times(logs)]
    return max(*leads, spot.ns if spot else 0.0)
