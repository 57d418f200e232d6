"""The job stands still, or did for a while."""

from __future__ import annotations

from stepscope.analysis.hangs.figures import Hang, Standing
from stepscope.analysis.hangs.waits import title
from stepscope.analysis.job import Job
from stepscope.diagnosis.finding import Finding, Verdict
from stepscope.trace.notices import counted, numbered

KIND, STALL = "hang", "stall"
KINDS = (KIND, STALL)

_MOST_NAMED = 3
_STATES = {
    "absent": "did not arrive",
    "holds_gil": "stood still with the GIL held",
    "device_stopped": "never saw the device finish {call}, which other members finished",
    "no_dump": "left no dump",
    "left_loop": "had left the loop, and stopped the profiler",
    "mismatched": "called {call}",
    "deadlocked": "waited in {call}",
    "stuck": "stood still",
}
_ADVICE = {
    "absent": "Find what that line waits for, or why these ranks take another path: a condition on the rank, or fewer "
    "batches. A longer timeout helps only if the line is slow and not stuck.",
    "holds_gil": "The call on that line, or one on another thread, runs native code that keeps the GIL. py-spy "
    "dump --native shows where it is.",
    "device_stopped": "Look for a CUDA error in the logs of these ranks, and for Xid errors in dmesg on their hosts.",
    "no_dump": "A rank leaves no dump if it died or was paused. Read the end of its log, and look "
    "for the out-of-memory killer in dmesg on its host.",
    "left_loop": "These ranks ran fewer steps than the rest: read their logs for an error. Without one, look for "
    "uneven numbers of batches (see DistributedDataParallel.join), or a stop that depends on the rank.",
    "mismatched": "All members of a group must make the same calls in the same order, with the same sizes. Look for a "
    "branch on the rank or on the data. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call.",
    "deadlocked": "These ranks wait for each other. Make their calls in the same order on all of them.",
    "stuck": "Find what that line waits for. The other threads' stacks are in the rank's folder, in hang-*.json.",
}
_NO_LINE = "Dumps hold only calls to torch.distributed. For the line that an absent rank is at, use stepscope run. "
_ALL_THERE = "Check the network and the devices of these ranks; NCCL_DEBUG=INFO logs the transport's errors."
_MORE_DUMPS = "Pass the dumps of all ranks together, to see which did not arrive."


def diagnose(job: Job) -> Verdict | None:
    if job.hangs is None:
        return None
    findings, notes = [], []
    stalls: dict[object, list[Hang]] = {}
    for hang in job.hangs:
        if hang.outcome == "hang":
            findings.append(_finding(hang, KIND, "The job hangs"))
        else:
            stalls.setdefault((hang.outcome, hang.routine, *hang.culprits, _where(hang)), []).append(hang)
    for alike in stalls.values():
        hang = max(alike, key=lambda hang: hang.lasted_s or 0)
        again = f" This is the longest of {counted(len(alike), 'such step')} on record." if len(alike) > 1 else ""
        if hang.routine is None:
            findings.append(_finding(hang, STALL, "The job stalled, and recovered", again))
        else:
            notes.append(
                f"{_length(hang)} It was in {hang.routine}, at {_where(hang)}, so it is not counted as a hang.{again}"
            )
    if not job.hangs and not job.processes:
        notes.append("These dumps show no rank that waits. That takes the dumps of all ranks, from one moment.")
    return Verdict(findings, notes)


def _finding(hang: Hang, kind: str, heading: str, more: str = "") -> Finding:
    culprits = [standing for standing in hang.standings if standing.ranks[0] in hang.culprits]
    sentences = [_length(hang), *map(_standing, culprits[:_MOST_NAMED]), *_waits(hang), hang.ending, *hang.caveats]
    advice = " ".join(dict.fromkeys(_ADVICE[standing.state] for standing in culprits))
    if any(standing.state == "absent" and standing.where is None for standing in culprits):
        advice = _NO_LINE + "Read the end of these ranks' logs."
    if not culprits:
        advice = _MORE_DUMPS if any(wait.unknown for wait in hang.waits) else _ALL_THERE
    return Finding(
        kind=kind,
        title=heading,
        ranks=hang.culprits or sorted({rank for wait in hang.waits[:1] for rank in wait.waiting}),
        phase=_phase(culprits),
        where=_where(hang),
        cost_ms=0.0,
        cost_share=0.0,
        evidence=" ".join(filter(None, sentences)) + more,
        advice=advice,
    )


def _where(hang: Hang) -> str:
    lines = (each.where for each in hang.standings if each.ranks[0] in hang.culprits or not hang.culprits)
    return next(filter(None, lines), None) or (title(hang.waits[0]) if hang.waits else "not recorded")


def _phase(culprits: list[Standing]) -> str:
    if culprits and culprits[0].phase:
        return culprits[0].phase
    stack = "\n".join(culprits[0].stack) + "\n" if culprits else ""
    signs = {"data": "/utils/data/", "backward": ": backward\n", "optimizer": "/optim/", "forward": ": forward\n"}
    return next((phase for phase, sign in signs.items() if sign in stack), "other")


def _length(hang: Hang) -> str:
    if hang.lasted_s is None:
        return ""
    step = "A step" if hang.step is None else f"Step {hang.step}"
    took = (
        f"took {hang.lasted_s:,.1f} s" if hang.outcome == "recovered" else f"was last seen after {hang.lasted_s:,.1f} s"
    )
    return f"{step} {took}" + ("." if hang.usual_s is None else f", against the usual {1000 * hang.usual_s:,.1f} ms.")


def _standing(standing: Standing) -> str:
    sentence = f"{numbered('Rank', standing.ranks)} {_STATES[standing.state].format(call=standing.call)}"
    if standing.where:
        sentence += f", at {standing.where}" + (f" ({standing.code})" if standing.code else "")
    return sentence + "."


def _waits(hang: Hang) -> list[str]:
    if not hang.waits:
        return []
    wait = hang.waits[0]
    if wait.mismatch:
        calls = "; ".join(f"{call} on {numbered('rank', ranks)}" for call, ranks in wait.mismatch.items())
        sentences = [f"Collective #{wait.number} of {wait.group} is not the same call on all members: {calls}."]
    else:
        lacking = sorted(wait.missing + (wait.unknown if hang.culprits else []))
        sentences = [
            f"{numbered('Rank', wait.waiting)} waited in {title(wait)}"
            + (f" for {numbered('rank', lacking)}" if lacking else "")
            + (f", called at {wait.where}." if wait.where else ".")
        ]
    if wait.ended:
        sentences.append("That call has ended, so it failed, unless the dumps were taken at different times.")
    elif not (wait.missing or wait.unknown or wait.mismatch or hang.culprits) and wait.group:
        sentences.append("All members seen had entered it.")
        if hang.lasted_s is None:
            sentences.append("Dumps of a job that is running well can look the same.")
    named = {*wait.waiting, *hang.culprits}
    others = [r for each in hang.standings if each.state == "waiting" for r in each.ranks if r not in named]
    return sentences + ([f"{numbered('Rank', others)} waited in other calls."] if others else [])
