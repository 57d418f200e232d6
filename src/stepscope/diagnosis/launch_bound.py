"""The host cannot launch work as fast as the device does it."""

from __future__ import annotations

import re
from statistics import fmean

from stepscope.analysis.gaps.places import UNTRACED
from stepscope.analysis.job import Job
from stepscope.diagnosis.device_costs import Loss, measure, ms, phase_words
from stepscope.diagnosis.finding import Verdict

KIND = "launch_bound"

_LEAST_SHARE = 0.2
"""Higher than for other kinds, since recording slows this very code, by an amount that is only estimated."""
_LEAST_NAMED = 0.1
_PREFIX = re.compile(r"^(autograd::engine::evaluate_function: |Dequeue@)")
_WRAPPER = re.compile(
    r"(DataParallel|FSDP|Pipeline\w*)(\.|::)|Compiled|Dynamo|^(Optimizer\.|ProfilerStep|record_param_comms|##)"
    r"|AccumulateGrad|^(forward|backward|optimizer)$"
)
"""Ranges that only hold other code."""


def diagnose(job: Job) -> Verdict:
    # On ranks that wait for a slower one, the same launching follows a synchronisation, and would seem to set the pace.
    loss = measure(job, lambda gaps: gaps.idle.get("launching", {}), also_ends="after_sync")
    if loss is None or loss.cost < _LEAST_SHARE * loss.step:
        return Verdict([], _unexplained(job))
    count, launches = fmean(step.launches for step in loss.steps), loss.gaps.launches
    if launches is None:
        return Verdict([], [])
    evidence = (
        f"the device sat idle between small kernels for {loss.in_words()}. A step has {count:,.0f} launches, whose "
        f"median work takes {launches.median_work_ns / 1e3:,.1f} us."
    )
    if not loss.gaps.relay_bound:
        evidence += f" {launches.onto_idle / launches.count:.0%} of them found the device with nothing to do."
    if recording := fmean(step.idle_ns("profiler") for step in loss.steps):
        evidence += f" Another {ms(recording)} is put down to the profiler"
        evidence += "; record without Python stacks for a firmer figure." if loss.gaps.has_stacks else "."
    finding = loss.finding(KIND, "The host launches too slowly", _where(loss), evidence, _advice(loss))
    return Verdict([finding], [], [loss.claims("host/launch")])


def _where(loss: Loss) -> str:
    """The phases, which are what one compiles or captures, and the operators or functions that stand out in them."""
    shares = sorted(loss.phases.items(), key=lambda pair: -pair[1])
    text = ", ".join(f"{phase_words(phase)} ({share:.0%})" for phase, share in shares if share >= _LEAST_NAMED)
    names = [
        _PREFIX.sub("", name)
        for name in loss.gaps.places["launching"]
        if name != UNTRACED and not _WRAPPER.search(name)
    ]
    return f"{text}; longest in {', '.join(list(dict.fromkeys(names))[:3])}" if names else text


def _unexplained(job: Job) -> list[str]:
    """So that "no finding" is not taken for a busy device."""
    steps = [step for figures in job.ranks for step in figures.complete_steps if step.gaps]
    unknown = fmean(step.gaps.idle_ns("unknown") for step in steps if step.gaps)
    if unknown < _LEAST_SHARE * fmean(step.duration_ns for step in steps):
        return []
    return [f"The device seems idle for {ms(unknown)} a step that the trace does not explain, and no rule judged that."]


def _advice(loss: Loss) -> str:
    if loss.gaps.relay_bound:
        return (
            "torch_npu's task queue is behind. Call torch.npu.set_compile_mode(jit_compile=False), so that operators "
            "run ready-built kernels, and launch less: use a fused optimizer and a larger batch."
        )
    advice = (
        'Launch less: torch.compile fuses small kernels, and with mode="reduce-overhead" replays them as a graph. '
        "A larger batch gives the device more work for each launch."
    )
    if loss.gaps.launches and loss.gaps.launches.graphs:
        advice = (
            "Part of the step runs as a graph already. Bring the rest into it (TORCH_LOGS=graph_breaks,perf_hints "
            "says what keeps it out), or use a larger batch."
        )
    elif any("Compiled" in name for name in loss.gaps.places["launching"]):
        advice = (
            'The model is compiled, but its kernels are launched one by one. Use mode="reduce-overhead", which replays '
            "them as a graph, and remove graph breaks (TORCH_LOGS=graph_breaks); or use a larger batch."
        )
    if (share := loss.phases.get("optimizer", 0)) >= 0.25:
        advice = (
            f"The optimizer has {share:.0%} of it: give it fused=True (or foreach=True), and use "
            f"zero_grad(set_to_none=True). {advice}"
        )
    return advice
