"""Copies between host and device hold the step up."""

from __future__ import annotations

from collections import Counter

from stepscope.analysis.gaps.figures import Site, StepGaps
from stepscope.analysis.job import Job
from stepscope.diagnosis.device_costs import Loss, how_to_find, measure, ms, place
from stepscope.diagnosis.finding import Verdict
from stepscope.trace.calls import copy_direction
from stepscope.trace.notices import sized

KIND = "slow_copy"

_OVERLAP = "on a second stream, one step ahead, so that computation hides it"
_ADVICE = {
    ("to the device", False): (
        "Copy from pinned memory (pin_memory=True on the DataLoader, or Tensor.pin_memory()) with "
        f".to(device, non_blocking=True), {_OVERLAP}. Keep on the device whatever does not change."
    ),
    ("to the device", True): (
        f"The memory is pinned already. Copy with non_blocking=True {_OVERLAP}, or send less: narrow types such as "
        "uint8, converted on the device."
    ),
    ("to the host", False): (
        "Reduce on the device and fetch only the result, or fetch less often. Otherwise copy into a pinned buffer "
        "with non_blocking=True on a second stream, and read it a step later."
    ),
    ("to the host", True): (
        "The memory is pinned already. Copy with non_blocking=True on a second stream and read it a step later, "
        "or fetch less, or less often."
    ),
}


def diagnose(job: Job) -> Verdict:
    alone = _copies(job)
    if alone is None:
        return Verdict([], [])
    share = _sync_share(alone)

    def with_syncs(gaps: StepGaps) -> Counter[str]:
        return Counter(gaps.copies) + Counter({p: int(share * ns) for p, ns in gaps.idle.get("after_sync", {}).items()})

    loss, site = measure(job, with_syncs) or alone, alone.gaps.copies[0]
    direction = copy_direction(site.name) or "to the device"
    evidence = (
        f"copies between host and device held the step up for {loss.in_words()}. Most is {site.name}: "
        f"{alone.calls(site)}, {_volume(site, alone.gaps.steps)}."
    )
    if loss.own > 1.05 * alone.own:
        evidence += f" The copy also synchronises, and {ms(loss.own - alone.own)} of this is the idle time after it."
    advice = _ADVICE[direction, "pinned" in site.name.lower()] + how_to_find(alone.gaps)
    finding = loss.finding(KIND, f"Copies {direction} hold the step up", place(site), evidence, advice)
    return Verdict([finding], [], [loss.claims("device/copy")])


def claimed_syncs(job: Job) -> tuple[float, list[Site]]:
    """The share of the idle time after synchronisations that this rule claims, and the copies that cause it."""
    loss = _copies(job)
    return (_sync_share(loss), loss.gaps.copies[:1]) if loss else (0, [])


def _copies(job: Job) -> Loss | None:
    loss = measure(job, lambda gaps: gaps.copies)
    return loss if loss and loss.matters and loss.gaps.copies else None


def _sync_share(loss: Loss) -> float:
    """A blocking copy is also a synchronisation, and one fix ends both."""
    own = sum(site.cost_ns for site in loss.gaps.syncs if place(site) == place(loss.gaps.copies[0]))
    return own / sum(site.cost_ns for site in loss.gaps.syncs) if own else 0


def _volume(site: Site, steps: int) -> str:
    if not site.bytes or not site.time_ns:
        return f"taking {ms(site.time_ns / steps)}"
    return f"moving {sized(site.bytes // steps)} at {site.bytes / site.time_ns:,.1f} GB/s"
