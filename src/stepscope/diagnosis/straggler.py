"""One rank has more to do than its peers, step after step, and they wait for it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.collectives.lateness import Team
from stepscope.analysis.collectives.logged import Logs
from stepscope.analysis.job import Job
from stepscope.diagnosis import late_place, slowdown
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Claim, Finding, Verdict
from stepscope.diagnosis.late_place import Difference
from stepscope.diagnosis.logged_lateness import (
    CONFIRMED,
    are_spared,
    has_ended,
    logged_excess,
    moves,
    own_times,
    stand_alone,
    would_count,
)
from stepscope.diagnosis.teams import caveats, comparable, matters, step_words, traced_steps
from stepscope.trace.notices import counted, numbered

KIND = "straggler"

_ADVICE = {
    "code": (
        "Only {ranks} spends this time, and every rank pays for it. Make that code cheaper, share it among the ranks, "
        "or move it out of the step: to a background thread, or to every Nth step."
    ),
    "shared": (
        "Rank {peer} runs that code too, in less time. See whether it has more to do on {ranks}, such as larger "
        "inputs. If not, check the host of {ranks}: other processes on its cores, its CPU and NUMA binding, its disk."
    ),
    "operator": (
        "Compare that operator's inputs on {ranks} and on rank {peer}. If they are alike, swap the two ranks' devices "
        "or cores: a fault that stays behind is the hardware's."
    ),
    "shapes": (
        "Give {ranks} as much data as the others: shuffle before sharding, and fill batches by token count or "
        "deal samples of like length to all ranks."
    ),
    "device": (
        "The same kernels take longer on {ranks}. Check that device for throttling (temperature, power limit, clocks), "
        "memory errors and other processes, and replace it if it stays slow."
    ),
    "host": (
        "Check the host of {ranks} for other processes on its cores, its CPU and NUMA binding, and work that only it "
        "does. Record with Python stacks to see the function."
    ),
}


@dataclass(frozen=True)
class Straggler:
    ranks: list[int]
    """The worst first."""
    peer: int
    cost: float
    step: float
    evidence: str
    difference: Difference
    traced: bool = True


def diagnose(job: Job) -> Verdict:
    judged = [(team, logs, *judge(job, team, logs)) for team, logs in comparable(job)]
    notes = [note + caveats(job, 0) for *_, note in judged if note][:3]
    slowed = slowdown.found(job)
    # The log alone cannot tell a rank's older lateness from the beginnings of its slowdown.
    dated = set(slowed.ranks) if slowed else set()
    found = [
        (team, logs, each)
        for team, logs, each, _ in judged
        if each and (each.traced or dated.isdisjoint(each.ranks)) and not has_ended(job, logs, each.ranks, each.cost)
    ]
    if not found:
        return Verdict([], notes)
    # Sets of peers run side by side, so their costs do not add up.
    team, logs, worst = max(found, key=lambda each: each[-1].cost)
    others = [rank for *_, each in found if each is not worst for rank in each.ranks]
    if others:
        notes.append(f"Late too, among other peers: {numbered('rank', others)}.")
    ranks, difference = numbered("rank", worst.ranks), worst.difference
    doubts = caveats(job, traced_steps(team) if worst.traced else None, logs)
    finding = Finding(
        kind=KIND,
        title=f"The other ranks wait for {ranks}",
        ranks=sorted(worst.ranks),
        phase=difference.phase,
        where=difference.where,
        cost_ms=worst.cost / 1e6,
        cost_share=min(worst.cost / worst.step, 1),
        evidence=f"{worst.evidence} {difference.evidence}{doubts}",
        advice=_ADVICE[difference.cause].format(ranks=ranks, peer=worst.peer),
    )
    total = sum(difference.phases.values())
    claims = [
        Claim(finding.ranks, phase, "", finding.cost_ms * share / total, in_operators=difference.in_operators)
        for phase, share in difference.phases.items()
    ]
    return Verdict([finding], notes, [claims])


def judge(job: Job, team: Team | None, logs: Logs | None) -> tuple[Straggler | None, str | None]:
    """The straggler among some peers, or else what is worth a note."""
    found, note = _from_traces(job, team, logs) if team else (None, None)
    if found is not None or logs is None or not logs.on_cpu or (logged := _from_logs(logs)) is None:
        return found, note
    seen = team and logged.ranks == team.late.ranks and np.median(team.late.saving) >= CONFIRMED * logged.cost
    if seen or stand_alone(team, logs):
        return logged, None
    return None, (
        f"{logged.evidence} The place is {logged.difference.where}. The traced steps do not show it, and a rank with "
        "a short or missing log may be as late, so that is no finding."
    )


def _from_traces(job: Job, team: Team, logs: Logs | None) -> tuple[Straggler | None, str | None]:
    late, steps = team.late, len(team.cells)
    rank, excess = late.ranks[0], float(np.median(late.excess))
    cost = min(float(np.median(late.saving)), 1.1 * float(late.saving.mean()))
    # Being last nearly every time is proof enough of a smaller cost.
    always = team.on_device and team.share_last(late.ranks) >= 0.9 and cost >= 0.05 * team.step_ns
    if not (always or matters(cost, team.step_ns)):
        return None, _single_step(team)
    if team.on_device and not any(each.device_time and each.device_time.compute_ns for each in job.ranks):
        return (
            None,
            f"Rank {rank} keeps the others waiting for {ms(cost)}, but the trace lacks the work that may hide it.",
        )
    late_in = int((late.excess >= excess / 3).sum())
    if late_in < (0.6 if always else 0.75) * steps:
        return None, None
    waited = float(np.median(np.delete(team.wait, [team.ranks.index(each) for each in late.ranks], 0)))
    evidence = (
        f"In {late_in} of {counted(steps, 'traced step')}, rank {rank} works for {ms(excess)} longer than "
        f"{'any of its peers' if len(late.ranks) == 1 else 'any peer that is not late too'} in a "
        f"{step_words(job, team.step_ns)}, and they wait {ms(waited)} in collectives."
    )
    if always:
        who = "It is" if len(late.ranks) == 1 else f"One of {numbered('rank', late.ranks)} is"
        evidence += f" {who} the last to arrive in {team.share_last(late.ranks):.0%} of them."
    evidence += _between_launches(job, team, waited)
    evidence += _slower_too(late.runner_up, _runner_ups_lead(team, logs), team.step_ns)
    step, logged = team.step_ns, None
    if logs is not None and logs.on_cpu and not set(late.ranks) < logs.logs.keys():
        if are_spared(logs, late.ranks, cost):
            return None, None
    elif logs is not None and logs.on_cpu:
        exact, sampled = logged_excess(logs, late.ranks, logs.usual_peer(late.ranks, late.peer))
        if moves(logs, late.ranks):
            return None, None
        if max(exact, sampled) >= CONFIRMED * excess:
            # Clocks that fall well short, and no samples, leave nothing: the stricter rule for logs alone decides.
            logged = (
                exact if exact >= 0.7 * max(sampled, min(excess, sampled or excess)) else min(excess, 1.5 * sampled)
            )
        elif logs.would_show(rank, excess) or excess > logs.step_ns or would_count(logs):
            return None, None
    if logged is not None and logs is not None:
        cost, step = min(cost * logged / excess, 0.98 * logs.step_ns), logs.step_ns
        evidence += f" The step log agrees, and the cost goes by its {logs.mean_of:,} steps of {ms(step)}."
    elif not _steady(team, cost):
        return None, None
    if not (always or matters(cost, step)):
        return None, None
    return Straggler(
        late.ranks, late.peer, cost, step, evidence, late_place.in_traces(team, logs, rank, late.peer)
    ), None


def _single_step(team: Team) -> str | None:
    waits = team.wait.sum(1)
    if len(team.cells) > 1 or not matters(float(waits.mean()), team.step_ns):
        return None
    rank = team.latest_first[0]
    return (
        f"Rank {rank} is the latest of {len(team.ranks):,} ranks: it arrives last in {team.fullest(rank).last:,} of "
        f"{counted(team.fullest(rank).matched, 'collective')} and waits {ms(waits.min())}, against a mean of "
        f"{ms(waits.mean())}. One step cannot tell whether it is slow or only began recording later, so that is no "
        "finding; record three or more."
    )


def _between_launches(job: Job, team: Team, waited: float) -> str:
    """A collective's kernel also fills the gaps between a peer's own launches, and those stay after a fix."""
    peer = next(figures for figures in job.ranks if figures.rank == team.late.peer)
    exposed = float(np.mean([step.breakdown.parts.get("exposed_comm", 0) for step in peer.complete_steps]))
    held = team.step_ns - float(team.work[team.ranks.index(peer.rank)].mean())
    if not team.on_device or exposed - held < waited / 2:
        return ""
    return (
        f" Rank {peer.rank} shows {ms(exposed)} of exposed communication, but {ms(exposed - held)} of that only fills "
        "gaps between its own launches, and would turn into idle time."
    )


def _runner_ups_lead(team: Team, logs: Logs | None) -> float:
    """0 unless it holds in each step, and on a CPU in the step log too."""
    late = team.late
    leads, lead = late.runner_up_excess, float(np.median(late.runner_up_excess))
    if (
        logs is not None
        and logs.on_cpu
        and late.runner_up != late.peer
        and {late.runner_up, late.peer} <= logs.logs.keys()
    ):
        spot = logs.spot(late.runner_up, late.peer)
        logged = [own[late.runner_up] - own[late.peer] for own in own_times(logs)]
        if max(*logged, spot.ns if spot else 0.0) < CONFIRMED * lead:
            return 0.0
    return lead if len(leads) > 1 and leads.min() >= lead / 2 else 0.0


def _runner_up(times: dict[int, float], late: int) -> tuple[float, int]:
    """The busiest of the other ranks: its lead over a usual one, and its number."""
    rest = sorted(times.keys() - {late}, key=times.__getitem__)
    return times[rest[-1]] - times[rest[(len(rest) - 1) // 2]], rest[-1]


def _slower_too(rank: int, ns: float, step_ns: float) -> str:
    if not matters(ns, step_ns):
        return ""
    return f" Rank {rank} is slow too, by {ms(ns)} over a usual peer; it would set the pace next, so that is left out."


def _steady(team: Team, cost: float) -> bool:
    """Whether a few steps can be believed alone. Ranks that share cores take turns by chance."""
    excess = team.late.excess
    if team.on_device:
        return len(excess) > 1 or cost >= 0.25 * team.step_ns
    even = len(excess) > 2 and excess.min() >= 0.8 * np.median(excess)
    return bool(even or (excess.min() >= np.median(excess) / 2 and cost >= max(0.25 * team.step_ns, 10e6)))


def _from_logs(logs: Logs) -> Straggler | None:
    """For what the traced steps missed, or a run without them."""
    candidates = []
    for own in (*own_times(logs), {rank: logs.sampled_ns(rank) for rank in logs.logs}):
        order = sorted(own, key=own.__getitem__)
        rank, peer = order[-1], order[(len(order) - 1) // 2]
        exact, sampled = logged_excess(logs, [rank], peer)
        rival = logs.spot(rank, order[-2])
        # A busy machine slows a rank all over, and for a while. It takes one function, or much time, to blame it.
        named = rival is not None and rival.ns >= exact / 2 and rival.hits >= 12
        # Another rank may be as busy in another function.
        lead = logs.sampled_ns(rank) - max(logs.sampled_ns(each) for each in order[:-1])
        excess = exact if exact >= 0.6 * sampled else min(sampled, rival.ns if rival else 0, lead)
        if (named or exact >= 0.3 * logs.step_ns) and matters(excess, logs.step_ns) and not moves(logs, [rank]):
            candidates.append((excess, rank, peer))
    if not candidates:
        return None
    excess, rank, peer = max(candidates)
    evidence = (
        f"Rank {rank} works for {ms(excess)} longer than any of its peers in a {ms(logs.step_ns)} step "
        f"(the mean of the step log's {logs.mean_of:,} steps)."
    )
    lead, second = max(_runner_up(own, rank) for own in own_times(logs))
    evidence += _slower_too(second, lead, logs.step_ns)
    return Straggler([rank], peer, excess, logs.step_ns, evidence, late_place.in_logs(logs, rank, peer, excess), False)
