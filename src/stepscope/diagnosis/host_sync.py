"""The host waits for the device, which then waits for the host."""

from __future__ import annotations

import re

from stepscope.analysis.gaps.figures import Site
from stepscope.analysis.gaps.places import UNTRACED
from stepscope.analysis.job import Job
from stepscope.diagnosis import slow_copy
from stepscope.diagnosis.device_costs import how_to_find, measure, ms, place
from stepscope.diagnosis.finding import Claim, Finding, Verdict

KIND = "host_sync"

_ALLOCATOR = (
    "Call torch.cuda.empty_cache() in no step, and leave PYTORCH_NO_CUDA_MEMORY_CACHING unset. If memory is nearly "
    "full, the allocator frees its cache by itself: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use less."
)
_ADVICE = (
    (r"Free", _ALLOCATOR),
    (
        r"aten::(item|_local_scalar_dense|is_nonzero|equal|allclose)\b",
        "Keep the value on the device: add up detached tensors and call .item() once in many steps, and replace "
        "`if tensor:` by torch.where.",
    ),
    (
        r"aten::(nonzero|index|masked_select|_?unique|repeat_interleave|bincount|where|argwhere)",
        "The result's size depends on the data, so the host must wait to learn it. Keep shapes fixed: use torch.where "
        "or multiply by the mask in place of indexing with it, and give repeat_interleave its output_size.",
    ),
    (
        r"aten::(to|_to_copy|copy_)\b|Memcpy",
        "A blocking copy waits for all earlier work. Make small tensors on the device (device=...) or once ahead, "
        "upload from pinned memory with non_blocking=True, and put off .cpu(), .tolist() and .numpy().",
    ),
    (
        r"^\S*Synchronize",
        "Remove the explicit synchronize(). Time with torch.cuda.Event, and order streams with wait_stream().",
    ),
)
_OTHERWISE = "Move this call out of the step, or make it less often."
_FIND_ALL = ' torch.cuda.set_sync_debug_mode("warn") shows each line that synchronises.'


def diagnose(job: Job) -> Verdict:
    found = [each for each in (_waits(job), _allocator(job)) if each]
    return Verdict([finding for finding, _ in found], [], [claims for _, claims in found])


def _waits(job: Job) -> tuple[Finding, list[Claim]] | None:
    taken, copies = slow_copy.claimed_syncs(job)
    loss = measure(job, lambda gaps: {p: int((1 - taken) * ns) for p, ns in gaps.idle.get("after_sync", {}).items()})
    if loss is None or not loss.matters:
        return None
    sites = [site for site in loss.gaps.syncs if place(site) not in map(place, copies)]
    if not sites:
        return None
    site, others = sites[0], [place(other) for other in sites[1:3] if other.cost_ns >= sites[0].cost_ns / 5]
    evidence = (
        f"the device ran dry after synchronisations for {loss.in_words()}. The host waited "
        f"{ms(site.time_ns / loss.gaps.steps)} a step in {site.name} ({loss.calls(site)}), and so could not launch "
        "ahead. Only the idle time that follows is counted."
    )
    if others:
        evidence += f" It also waits in {' and '.join(others)}, and the cost is that of all."
    finding = loss.finding(KIND, "The host waits for the device", place(site), evidence, _advice(site) + _FIND_ALL)
    return finding, loss.claims("host/sync")


def _allocator(job: Job) -> tuple[Finding, list[Claim]] | None:
    loss = measure(job, lambda gaps: gaps.idle.get("allocator", {}))
    # A cache that is still filling looks the same, for a step or two.
    if loss is None or not loss.matters or len(loss.steps) < 2 or not all(s.idle_ns("allocator") for s in loss.steps):
        return None
    where = next((name for name in loss.gaps.places["allocator"] if name != UNTRACED), "the allocator")
    evidence = (
        f"the device sat idle for {loss.in_words()} while the host took memory from the driver or gave it back. "
        "A warm caching allocator does neither."
    )
    advice = _ALLOCATOR + how_to_find(loss.gaps)
    finding = loss.finding(KIND, "The allocator stops the device", where, evidence, advice)
    return finding, loss.claims("host/allocator")


def _advice(site: Site) -> str:
    text = f"{site.operator} {site.name}" if site.operator else site.name
    return next((advice for pattern, advice in _ADVICE if re.search(pattern, text)), _OTHERWISE)
