"""Steps became slower than the job's own earlier ones, and stayed so."""

from __future__ import annotations

import re
from collections import Counter

from stepscope.analysis.job import Job
from stepscope.analysis.steplog.blame import Blame, Rise, assign
from stepscope.analysis.steplog.changes import LEAST_STEPS
from stepscope.analysis.steplog.job import JobLog
from stepscope.analysis.steplog.ranks import Turn
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Finding, Unavailable, Verdict
from stepscope.diagnosis.logged import describe, too_short
from stepscope.runfolder.stall_frames import routine
from stepscope.runfolder.stalls import Frame
from stepscope.trace.notices import counted, numbered

KIND = "slowdown"

_PATIENCE_NS = 30e9
"""For this long, a slowdown that points at nothing in particular may be a busy neighbour's doing."""

_MOST_PREFETCHED = 32
"""Batches. The less the workers fall behind in each step, the longer their lead lasts."""
_FROM_WORKERS = re.compile(r"dataloader\..*_get_data$")


def diagnose(job: Job) -> Verdict | None:
    log = job.log
    if log is None:
        return None
    if log.turn is None and max(rank.calm_steps for rank in log.ranks) < LEAST_STEPS:
        raise Unavailable(too_short(log, LEAST_STEPS))
    if log.turn is None or not (blame := assign(log)).slowed:
        noticed = max((rank.noticed for rank in log.ranks if rank.noticed is not None), default=None)
        note = f"The monitor saw slower steps from step {noticed}, but the log shows no clear and lasting slowdown."
        return Verdict([], [] if noticed is None else [note])
    turn, change = log.turn, log.turn.change
    times = f"{ms(change.after_ns)}, against {ms(change.before_ns)} before"
    span = f"Steps {turn.first_step}-{turn.last_step} took {times}"
    if amount := _more_work(blame.slowed):
        return Verdict([], [f"{span}, but the {amount} in each second kept up, so that is no slowdown."])
    if change.ended:
        return Verdict([], [f"{span}, and then the job recovered. {_who(blame, log)}"])
    if turn.steps * change.after_ns < _PATIENCE_NS and not (blame.culprits and _is_sharp(blame.culprits[0])):
        reason = "No one rank and function stand out, and it is too early to tell that from a busy machine."
        return Verdict([], [f"{span}. {reason}"])
    worst = blame.culprits[0] if blame.culprits else _most_usual(blame.slowed)
    spent = (turn.first_step - log.ranks[0].first_step) * (1 - change.before_ns / change.after_ns)
    if spent <= _MOST_PREFETCHED and _FROM_WORKERS.search(worst.call or ""):
        return Verdict([], [f"{span}, perhaps as the batches that the loader's workers had read ahead ran out."])
    name = worst.place.name if worst.place else None
    chore = name and routine([Frame(name.file or "", 0, name.text)])
    if worst.place and chore and not worst.contrast.after.phases.get("backward"):
        return Verdict([], [f"{span}, in {describe(worst.place)}. That looks like {chore}, and not a slowdown."])
    cost = change.after_ns - change.before_ns
    if log.world_size == 1 and worst.contrast.on_cpu and worst.phase not in worst.contrast.after.estimated:
        # The rest of the step may have become faster meanwhile, and would stay so after a fix.
        cost = max(cost, min(worst.phase_ns, worst.place_ns, change.after_ns))
    finding = Finding(
        kind=KIND,
        title=f"Steps are slower from {'step' if _is_exact(turn) else 'about step'} {turn.first_step}",
        ranks=sorted(rise.rank for rise in blame.culprits),
        phase=worst.phase,
        where=describe(worst.place, worst.contrast.after) if worst.place and blame.culprits else "not known",
        cost_ms=cost / 1e6,
        cost_share=cost / change.after_ns,
        evidence=f"{_onset(turn)}{span} (medians of the step log). {_who(blame, log)}",
        advice=_advice(blame, worst, log, turn),
        first_step=turn.first_step,
    )
    # What other rules find in earlier traces was there before.
    return Verdict([finding], [], None if is_traced(job, turn.first_step) else [[]])


def found(job: Job) -> Finding | None:
    try:
        verdict = diagnose(job)
    except Unavailable:
        return None
    return verdict.findings[0] if verdict and verdict.findings else None


def is_traced(job: Job, first_step: int) -> bool:
    return any(step.number >= first_step for figures in job.ranks for step in figures.complete_steps)


def _is_exact(turn: Turn) -> bool:
    return turn.within == 1 and not turn.change.gradual


def _onset(turn: Turn) -> str:
    if turn.change.gradual:
        return "The step grew by degrees, and the later figure is that of the last steps. "
    return "" if _is_exact(turn) else f"The start is known to within {counted(turn.within, 'step')}. "


def _more_work(slowed: list[Rise]) -> str | None:
    """As when the batch or the sequence is ramped up."""
    for amount in ("tokens", "samples"):
        pairs = [(getattr(r.contrast.before, amount), getattr(r.contrast.after, amount), r.contrast) for r in slowed]
        if all(before and after for before, after, _ in pairs):
            rates = [(before / max(c.before.mean_ns, 1), after / max(c.after.mean_ns, 1)) for before, after, c in pairs]
            return amount if sum(after for _, after in rates) >= 0.9 * sum(before for before, _ in rates) else None
    return None


def _is_sharp(rise: Rise) -> bool:
    """Whether it looks unlike a busy machine, which stretches all that computes by about as much."""
    before = rise.contrast.before
    share = (rise.place_ns if rise.place else rise.phase_ns) / rise.ns
    slept = before.cpu_ns is not None and before.cpu_ns < 0.3 * before.mean_ns
    doubled = rise.is_own and rise.ns >= before.mean_ns
    return doubled or (share >= 0.5 and (share >= rise.place_share + 0.3 or slept))


def _most_usual(rises: list[Rise]) -> Rise:
    spot = Counter(rise.spot for rise in rises).most_common(1)[0][0]
    return next(rise for rise in rises if rise.spot == spot)


def _who(blame: Blame, log: JobLog) -> str:
    if not blame.culprits:
        usual = _most_usual(blame.slowed)
        alike = [rise.rank for rise in blame.slowed if rise.spot == usual.spot]
        unseen = f" It may be one of the {log.missing_ranks:,} without a log." if log.missing_ranks else ""
        return (
            f"The log cannot tell which rank is the cause: on {numbered('rank', alike)}, {_growth(usual)}, "
            f"which may be a wait for another rank{'' if usual.contrast.on_cpu else ' or for the device'}.{unseen}"
        )
    worst = blame.culprits[0]
    text = f"On rank {worst.rank}, {_growth(worst)}."
    for figure, what in (("gc_ns", "garbage collection"), ("compile_ns", "compilation")):
        if worst.gain(figure) >= worst.ns / 4:
            text += f" Of that, {ms(worst.gain(figure))} is {what}."
    before, after = worst.contrast.before.marks, worst.contrast.after.marks
    # Of nested marks that all grew, the shortest is the closest.
    if marks := [mark for mark in after if after[mark] - before.get(mark, 0) >= worst.ns / 2 and mark != worst.phase]:
        mark = min(marks, key=after.__getitem__)
        text += f' The mark "{mark}" grew by {ms(after[mark] - before.get(mark, 0))}.'
    if others := [rise.rank for rise in blame.culprits[1:]]:
        text += f" The same goes for {numbered('rank', others)}."
    if waiting := sorted({rise.rank for rise in blame.slowed} - {rise.rank for rise in blame.culprits}):
        text += f" {numbered('Rank', waiting)} only wait{'s' if len(waiting) == 1 else ''} longer."
    return text


def _growth(rise: Rise) -> str:
    phase = "the time outside the phases" if rise.phase == "other" else f"the {rise.phase} phase"
    if rise.contrast.after.phases.keys() == {"other"}:
        phase = "the step"
    text = f"{phase} grew by {ms(rise.phase_ns)}"
    if rise.place is not None and rise.place.name is not None:
        text += f", and stack samples put about {rise.place_ns / 1e6:,.0f} ms more in {describe(rise.place)}"
    return text


def _advice(blame: Blame, worst: Rise, log: JobLog, turn: Turn) -> str:
    if not blame.culprits:
        text = "Compare the ranks' devices (clocks, temperature, errors) and links. The late rank waits least."
    elif worst.gain("gc_ns") >= worst.ns / 2:
        text = "Find what keeps adding Python objects, or call gc.freeze() after setup and collect at set steps."
    elif worst.gain("compile_ns") >= worst.ns / 2:
        text = "Run with TORCH_LOGS=recompiles to see which guard fails, and make that input static or dynamic."
    elif worst.phase == "data":
        text = "Look at what the loader reads from that step on: another shard, slower storage, or a lost worker."
    else:
        text = "Look at what changes there at that step: a branch, an input that grew, or the host's other load."
    captures = (record for rank in log.ranks for record in rank.process.manifest.captures)
    if slow := [step for record in captures if record.files for step in record.steps if step >= turn.first_step]:
        return f"{text} The traces of {numbered('step', slow)} show the slow job in detail."
    return f"{text} While the job runs, stepscope trigger records slow steps."
