"""The step waits for its batch."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import fmean

from stepscope.analysis.job import Job
from stepscope.analysis.loading import UNMARKED
from stepscope.analysis.pairing import JobStep, job_step_ns, pair_steps
from stepscope.analysis.ranks import RankFigures
from stepscope.analysis.steps import Step, runs_ahead
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Finding, Unavailable, Verdict
from stepscope.diagnosis.savings import reaches, returned
from stepscope.trace.notices import counted, numbered

KIND = "input_bound"

_THRESHOLDS = ((0.10, 2e6), (0.05, 10e6))
"""Recording itself adds about a millisecond to a small batch."""
HAND_OVER_NS = 4e6
"""Taking a batch from a worker can cost this much though it was ready."""

ADVICE = {
    "inline": (
        "Batches are loaded in the training process. Give the DataLoader num_workers (and "
        "persistent_workers=True), so that loading overlaps the step, or make each sample cheaper to read."
    ),
    "workers": (
        "The DataLoader's workers cannot keep up. Raise num_workers if cores are free; otherwise make each "
        "sample cheaper: decode and tokenise ahead of time, or read from faster storage."
    ),
    "restart": (
        "Most of the wait is at the start of each pass over the data. Give the DataLoader "
        "persistent_workers=True, or make the passes longer."
    ),
    None: "Load the next batch in the background while this one trains, or make it cheaper to produce.",
}


def diagnose(job: Job) -> Verdict:
    steps = _usable_steps(job)
    notes = []
    if unseen := [figures.rank for figures in job.ranks if not any(figures.rank in step for step in steps)]:
        notes.append(f"Not checked on {numbered('rank', unseen)}, for want of a whole step in common.")

    own_stalls = {rank: _stalls(steps, rank) for rank in {rank for step in steps for rank in step}}
    worst = max((f for f in job.ranks if f.rank in own_stalls), key=lambda figures: fmean(own_stalls[figures.rank]))
    mode = worst.loading.mode if worst.loading else None
    if (one_off := _one_off(steps, mode)) is not None:
        steps = [step for step in steps if step is not one_off]
        if _matters(_saving(one_off), [one_off]) and not _matters(fmean(map(_saving, steps)), steps):
            notes.append(
                f"Step {next(iter(one_off.values())).number} waited {ms(_saving(one_off))} for data"
                f"{' as a pass over the data began' if _restarts(one_off) else ''}. That is left out as a one-off; "
                "record more steps to see how often it comes."
            )

    cost, step_ns = fmean(map(_saving, steps)), job_step_ns(steps)
    stalls = {rank: fmean(own) for rank in sorted(own_stalls) if (own := _stalls(steps, rank))}
    worst = max(job.ranks, key=lambda figures: stalls.get(figures.rank, 0))
    if worst.loading is None or not is_worth_reporting(cost, step_ns):
        if is_worth_reporting(stalls.get(worst.rank, 0), step_ns):
            notes.append(
                f"Rank {worst.rank} waits {ms(stalls[worst.rank])} a step for data, but other ranks seem "
                "to be busy for as long, so a fix there alone may return little."
            )
        return Verdict([], notes)

    if worst.loading.mode == "workers" and cost < HAND_OVER_NS:
        return Verdict([], notes)

    steady = [step for step in steps if not _restarts(step)]
    from_restarts = bool(steady) and fmean(map(_saving, steady)) < cost / 2 and worst.loading.mode == "workers"
    own_steps = [step[worst.rank] for step in steps if worst.rank in step]
    finding = Finding(
        kind=KIND,
        title="The step waits for data",
        ranks=waiting_ranks(stalls, step_ns),
        phase="data",
        where=worst.loading.where,
        cost_ms=cost / 1e6,
        cost_share=cost / step_ns,
        evidence=_evidence(worst, own_steps, cost, several_ranks=len(job.ranks) > 1),
        advice=ADVICE["restart" if from_restarts else worst.loading.mode],
    )
    return Verdict([finding], notes)


def _usable_steps(job: Job) -> list[JobStep]:
    if not any(figures.complete_steps for figures in job.ranks):
        raise Unavailable("there is no complete step")
    steps = pair_steps(job.ranks)
    if not steps:
        raise Unavailable("the trace is not whole (see the warnings)")
    if not any("data" in own.breakdown.phases for step in steps for own in step.values()):
        raise Unavailable('no DataLoader call is in the trace; put stepscope.mark("data") around your own loading')
    return steps


def _one_off(steps: list[JobStep], mode: str | None) -> JobStep | None:
    """The step, if any, whose wait is no cost of every step."""
    if len(steps) < 2:
        return None
    restarts = [step for step in steps if _restarts(step)]
    if len(restarts) == 1:
        return restarts[0]
    # N workers that are too slow stall every Nth step, so with workers one long wait is to be expected.
    longest = max(steps, key=_saving)
    alone = len(steps) >= 3 and mode != "workers" and _saving(longest) > 0.8 * sum(map(_saving, steps))
    return longest if alone else None


def _restarts(step: JobStep) -> bool:
    return any(own.restarts_loader for own in step.values())


def _stalls(steps: list[JobStep], rank: int) -> list[int]:
    return [step[rank].breakdown.input_stall_ns for step in steps if rank in step]


def _saving(step: JobStep) -> int:
    return returned((own.busy_ns, own.breakdown.input_stall_ns) for own in step.values())


def is_worth_reporting(ns: float, step_ns: float) -> bool:
    return reaches(ns, step_ns, _THRESHOLDS)


def waiting_ranks(stalls: Mapping[int, float], step_ns: float) -> list[int]:
    """The cost counts on a fix on all ranks, so it names each one that could keep back a fifth of that."""
    most = max(stalls.values())
    return [
        rank for rank, ns in stalls.items() if 2 * ns >= most or (5 * ns >= most and is_worth_reporting(ns, step_ns))
    ]


def _matters(ns: float, steps: list[JobStep]) -> bool:
    return is_worth_reporting(ns, job_step_ns(steps))


def _evidence(figures: RankFigures, steps: list[Step], cost: float, *, several_ranks: bool) -> str:
    stalls = [step.breakdown.input_stall_ns / 1e6 for step in steps]
    step_ms = fmean(step.duration_ns for step in steps) / 1e6
    on_device = any(step.breakdown.on_device for step in steps)
    subject = "the device sat idle waiting for a batch" if on_device else "the loop waited for a batch"
    text = (
        f"{f'On rank {figures.rank}, {subject}' if several_ranks else subject.capitalize()} for "
        f"{fmean(stalls):,.1f} ms of {'its own' if several_ranks else 'each'} {step_ms:,.1f} ms step "
        f"{'on the device ' if runs_ahead(steps) else ''}"
        f"({min(stalls):,.1f} to {max(stalls):,.1f} ms over {counted(len(steps), 'step')})."
    )
    if cost / 1e6 < 0.9 * fmean(stalls):
        text += " A fix returns less, since other ranks would then set the pace."
    if min(stalls) < max(stalls) / 4:
        text += " The wait is uneven, so record more steps for a firmer figure."
    if left_out := sorted({step.number for step in figures.complete_steps} - {step.number for step in steps}):
        text += f" This leaves out {numbered('step', left_out)}, as a one-off or not shared by all ranks."
    elif len(steps) == 1 and steps[0].restarts_loader:
        text += " This step begins a pass over the data, which may happen only once an epoch."
    if figures.loading and figures.loading.where == UNMARKED:
        text += (
            " No loader is in the trace, so this includes any logging or saving between those ranges; a range named "
            '"data" around the fetch tells them apart.'
        )
    if not on_device and figures.device != "cpu":
        text += " The trace has no device activity; if the job uses a device, its work may hide some of this."
    return text
