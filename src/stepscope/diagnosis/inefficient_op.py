"""Matrix work that leaves the device's matrix units unused: plain fp32, or badly aligned shapes."""

from __future__ import annotations

from statistics import fmean

from stepscope.analysis.flops.calls import json_list
from stepscope.analysis.flops.headroom import Headroom
from stepscope.analysis.flops.rank import MatrixWork
from stepscope.analysis.job import Job
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Finding, Unavailable, Verdict
from stepscope.trace.notices import numbered

KIND = "inefficient_op"

_LEAST_SHARE = 0.05
_LEAST_NS = 500_000
_MOST_IDLE = 0.25
"""A device that is idler may be waiting for the host, and would then only wait longer."""

_TITLES = {"fp32": "Matrix work runs in plain fp32", "unaligned": "Matrix shapes are badly aligned"}
_ADVICE = {
    "tf32": (
        'Allow TF32 with torch.set_float32_matmul_precision("high") and torch.backends.cudnn.allow_tf32 = True, or '
        "go further with torch.autocast in bfloat16. Either rounds the inputs, so check the loss."
    ),
    "bf16": "Use torch.autocast in bfloat16. That rounds the inputs, so check the loss.",
    "fp16": "Use torch.autocast in float16, with a GradScaler. That rounds the inputs, so check the loss.",
    None: (
        "Use torch.autocast in bfloat16, or on Volta and Turing in float16 with a GradScaler. That rounds the inputs, "
        "so check the loss."
    ),
}


def diagnose(job: Job) -> Verdict | None:
    seen = {figures.rank: figures.matrix_work for figures in job.ranks if figures.matrix_work}
    ranks = {rank: work for rank, work in seen.items() if work.unavailable is None}
    if not seen:
        return None
    if not ranks:
        raise Unavailable(next(iter(seen.values())).unavailable)
    findings, notes = [], []
    if unchecked := sorted(seen.keys() - ranks.keys()):
        notes.append(
            f"Matrix work was not checked on {numbered('rank', unchecked)}, as {seen[unchecked[0]].unavailable}."
        )
    step_ns = fmean(work.step_ns for work in ranks.values())
    for cause, title in _TITLES.items():
        rooms = {rank: work.headroom[cause] for rank, work in ranks.items() if cause in work.headroom}
        rooms = {rank: room for rank, room in rooms.items() if _matters(room.saving_ns, step_ns)}
        if not rooms:
            continue
        worst = max(rooms, key=lambda rank: rooms[rank].saving_ns)
        room, cost_ns = rooms[worst], _cost_ns(ranks, cause)
        if not _matters(cost_ns, step_ns):
            notes.append(
                f"{title}, which costs the device about {ms(room.saving_ns)} a step. A fix would return "
                "little while the step waits for the host or for other ranks."
            )
            continue
        _, name, shapes, length = room.worst
        findings.append(
            Finding(
                kind=KIND,
                title=title,
                ranks=sorted(rooms),
                phase=room.ns_by_phase.most_common(1)[0][0],
                where=f"{name} {[shape for shape in json_list(shapes) if shape]}"
                if shapes
                else name.split("(")[0] or name,
                cost_ms=cost_ns / 1e6,
                cost_share=cost_ns / step_ns,
                evidence=_evidence(cause, room, ranks[worst].device),
                advice=_ADVICE[room.better_dtype] if cause == "fp32" else _padding(name, shapes, length or 0),
            )
        )
    return Verdict(findings, notes)


def _matters(ns: float, step_ns: float) -> bool:
    return ns >= max(_LEAST_NS, _LEAST_SHARE * step_ns)


def _cost_ns(ranks: dict[int, MatrixWork], cause: str) -> float:
    """How much sooner the busiest rank would finish."""
    before, after = [], []
    for work in ranks.values():
        saving_ns = work.headroom[cause].saving_ns if cause in work.headroom else 0
        if work.idle_ns > _MOST_IDLE * work.step_ns:
            saving_ns = min(saving_ns, work.host_waits_ns)
        before.append(work.step_ns - work.exposed_comm_ns)
        after.append(before[-1] - saving_ns)
    return max(before) - max(after)


def _evidence(cause: str, room: Headroom, device: str | None) -> str:
    if room.named_ns:
        families = " and ".join(f"{family} ({ms(ns)})" for family, ns in room.named_ns.most_common())
        basis = f"in {room.better_dtype} on the {device or 'device'}" if room.better_dtype else "on any matrix units"
        return (
            f"Kernels in full fp32 take {ms(room.time_ns)} a step. By their names, those include {families}. Published "
            f"speed-ups would bring that to about {ms(room.time_ns - room.saving_ns)} {basis}."
        )
    what = "fp32 operators whose kernels show no sign of TF32"
    if cause == "unaligned":
        what = f"Products whose rows are no multiple of 16 bytes long (such as {room.worst[3]:,} elements)"
    return (
        f"{what} take {ms(room.time_ns)} a step, at {room.flops / room.time_ns / 1e3:,.1f} TFLOP/s. The "
        f"{room.better_dtype} peak of the {device or 'device'} is {room.better_tflops or 0:,.0f} TFLOP/s, and good "
        f"kernels would take about {ms(room.time_ns - room.saving_ns)}."
    )


def _padding(name: str, shapes: str | None, length: int) -> str:
    inputs = [shape for shape in json_list(shapes) if isinstance(shape, list) and len(shape) == 3]
    # Batched products with one odd length in both factors are the scores of attention, or their use.
    if "bmm" in name and sum(length in shape[1:] for shape in inputs) > 1:
        return (
            f"This looks like attention over {length:,} tokens, written out. Use "
            "torch.nn.functional.scaled_dot_product_attention, whose fused kernels take any length, or else pad the "
            f"tokens to {-(-length // 8) * 8:,} and mask them."
        )
    return (
        f"Pad the dimension of {length:,} (often a vocabulary, a hidden size or a length) to a multiple of 8, or "
        f"better of 64: {-(-length // 64) * 64:,}."
    )
