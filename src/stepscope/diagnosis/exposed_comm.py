"""Data moves between ranks, all of them are there for it, and nothing is computed meanwhile."""

from __future__ import annotations

from statistics import fmean, median

from stepscope.analysis.collectives import words
from stepscope.analysis.collectives.table import Row
from stepscope.analysis.job import Job
from stepscope.diagnosis import unseen_ranks
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Finding, Unavailable, Verdict
from stepscope.diagnosis.teams import caveats, compared_by_rank, step_words, whole_captures
from stepscope.trace.notices import sized

KIND = "exposed_comm"

_ON_DEVICE, _ON_CPU = (0.10, 1e6), (0.30, 10e6)
"""A share of the step, and nanoseconds."""
_SMALL_BYTES, _MANY_CALLS = 2**18, 16

_ADVICE = {
    "small": (
        "Each of these calls costs its latency, and little else. Put the tensors in one buffer and make one call; for "
        "gradients, DistributedDataParallel does so, and a larger bucket_cap_mb makes fewer calls."
    ),
    "buckets": (
        "Backward ends before its gradients are reduced. Halve the bytes with a bf16 or fp16 communication hook, use "
        "no_sync() on all but the last micro-batch, or give each rank a larger batch. If only the last bucket is "
        "exposed, lower bucket_cap_mb."
    ),
    "all_reduce": (
        "Nothing runs beside this reduction. Start it with async_op=True and wait only where its result is needed; "
        "for gradients, let DistributedDataParallel reduce them during backward. Keep tensor-parallel groups in a host."
    ),
    "sharded": (
        "The device stands still while shards move. Prefetch the next layer (FSDP's forward_prefetch "
        "and backward_prefetch), communicate in bf16, or shard within a host and replicate across hosts (HSDP)."
    ),
    "all_to_all": (
        "Start the exchange with async_op=True and compute something that does not need it, or cut it into chunks "
        "that overlap the computation. Send it in a narrower type, and keep its group within a host."
    ),
    "broadcast": (
        "If these are a model's buffers, give DistributedDataParallel broadcast_buffers=False. Otherwise broadcast "
        "less often, or with async_op=True."
    ),
    "other": "Start these calls early and without blocking (async_op=True, isend, irecv), and compute meanwhile.",
}


def has_collectives(job: Job) -> bool:
    return job.across is not None and (len(job.ranks) > 1 or (job.world_size or 0) > 1)


def diagnose(job: Job) -> Verdict:
    assert job.across is not None
    captures = whole_captures(job)
    if not (steps := compared_by_rank(job)):
        raise Unavailable("there is no complete step")

    # Hiding more than the least exposed rank shows would leave the others waiting for that one.
    exposed = min(median(int(own.transfer[at]) for own, at in each) for each in steps.values())
    sure = min(median(int(own.transfer[at] - own.unmatched[at]) for own, at in each) for each in steps.values())
    cells = [cell for each in steps.values() for cell in each]
    step = median(own.step_ns(at) for own, at in cells)
    on_device = any(own.calls.on_device for own in captures)
    share, least = _ON_DEVICE if on_device else _ON_CPU
    if exposed < max(share * step, least):
        return Verdict([], [])
    rows = [row for row in job.across.table if row.whole]
    whole = sum(row.held_ns for row in rows) / max(sum(row.held_ns for row in job.across.table), 1)
    count = min(map(len, steps.values()))
    if (cost := min(sure, whole * exposed)) < max(share * step, least):
        if exposed <= 1.25 * cost:
            return Verdict([], [])
        return unseen_ranks.diagnose(job, KIND, exposed, step, on_device=on_device, steps=count)

    kinds: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        kinds.setdefault((row.operation, row.phase), []).append(row)
    (operation, phase), worst = max(kinds.items(), key=lambda item: sum(row.held_ns for row in item[1]))
    recorded = fmean(sum(len(own.work) for own in captures if own.calls.rank == rank) for rank in list(steps)[:8])
    ranks = sorted({rank for row in worst for rank in row.ranks})
    calls = sum(row.calls for row in worst) / len(ranks) / recorded
    size = (
        None
        if any(not row.bytes for row in worst)
        else sum(row.bytes or 0 for row in worst) / sum(r.calls for r in worst)
    )
    pattern = _pattern(operation, phase, calls, size)
    one_host = len({own.calls.host for own in captures}) == 1
    if not on_device and one_host and (pattern == "buckets" or operation in words.PAIRWISE):
        return Verdict([], [])  # the ranks' own cores move the bytes, so there is nothing to hide it behind
    if pattern != "small":
        cost = min(cost, fmean(int(own.work[at]) for own, at in cells))

    heaviest = max(worst, key=lambda row: row.held_ns)
    evidence = (
        f"With all ranks present, transfers hold up each {step_words(job, step)} for {ms(min(sure, whole * exposed))}, "
        f"most of all {operation} in {phase}: {calls:,.3g} a step"
        f"{f', of {sized(round(size))} on average' if size else ''}."
    )
    if heaviest.bus_bandwidth and pattern != "small":
        evidence += f" The costliest reaches a bus bandwidth of {heaviest.bus_bandwidth:,.3g} GB/s."
    finding = Finding(
        kind=KIND,
        title="Communication is not hidden",
        ranks=ranks,
        phase=phase,
        where=f"{operation} in {phase}" + (f", group {heaviest.group}" if heaviest.group else ""),
        cost_ms=cost / 1e6,
        cost_share=cost / step,
        evidence=evidence + caveats(job, count),
        advice=_ADVICE[pattern],
    )
    return Verdict([finding], [])


def _pattern(operation: str, phase: str, calls: float, size: float | None) -> str:
    if calls >= _MANY_CALLS and size is not None and size < _SMALL_BYTES:
        return "small"
    if operation == "all_reduce" and phase == "backward":
        return "buckets"
    return (
        "sharded" if operation in ("all_gather", "reduce_scatter") else operation if operation in _ADVICE else "other"
    )
