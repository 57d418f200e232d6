"""The job ran out of memory, and nothing shows that it would have fitted in an unfragmented pool."""

from __future__ import annotations

import re

from stepscope.analysis.job import Job
from stepscope.analysis.memory.figures import Memory, OutOfMemory, place_of
from stepscope.diagnosis.finding import Finding, Verdict
from stepscope.trace.notices import sized

KIND = "out_of_memory"

_HOLDERS = {"optimizer": "optimizer state", "other": "other tensors", "unknown": "older than the recording"}
_OF_THE_LOSS = re.compile(r"log_softmax|cross_entropy|nll_loss")
_SHARD = "Shard the parameters, gradients and optimizer state over more devices (FSDP, ZeRO), or offload them."
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def diagnose(job: Job) -> Verdict | None:
    refusals = [
        (figures.rank, memory, refusal)
        for figures in job.ranks
        for memory in figures.memory
        if (refusal := memory.out_of_memory) and (refusal.survived or refusal.cause != "fragmentation")
    ]
    if not refusals:
        return None
    fatal = [each for each in refusals if not each[2].survived]
    rank, memory, refusal = max(fatal or refusals, key=lambda each: _short(each[2]) or 0)
    place = place_of(memory, rank if len(job.ranks) > 1 else None)
    if not fatal:
        note = f"On {place}, a request for {sized(refusal.requested_bytes)} was refused, and the job went on."
        return Verdict([], [note])
    short = _short(refusal)
    finding = Finding(
        kind=KIND,
        title="Out of memory" + (f": {sized(short)} short" if short else ""),
        ranks=sorted({rank for rank, _, _ in fatal}),
        phase=refusal.phase,
        where=", in ".join(filter(None, (refusal.operator, refusal.source))) or place,
        cost_ms=0.0,
        cost_share=0.0,
        evidence=" ".join(filter(None, (f"On {place}, {refused(refusal)}", _held(memory, refusal), _budget(refusal)))),
        advice=_advice(refusal, short),
        cost_bytes=short or refusal.requested_bytes,
    )
    return Verdict([finding], [])


def refused(refusal: OutOfMemory) -> str:
    text = (
        f"a request for {sized(refusal.requested_bytes)} failed with {sized(refusal.allocated_bytes)} in use and "
        f"{sized(refusal.free_bytes)} free in the allocator"
    )
    if refusal.largest_free_block_bytes:
        text += f", whose largest free block was {sized(refusal.largest_free_block_bytes)}"
    if refusal.device_free_bytes is not None:
        text += f". The device had {sized(refusal.device_free_bytes)} free"
    return text + (", which a limit on the process kept from it." if refusal.capped else ".")


def _short(refusal: OutOfMemory) -> int | None:
    if refusal.needed_bytes is None or refusal.usable_bytes is None or refusal.needed_bytes <= refusal.usable_bytes:
        return None
    return refusal.needed_bytes - refusal.usable_bytes


def _held(memory: Memory, refusal: OutOfMemory) -> str | None:
    largest = sorted((each for each in refusal.categories if each.bytes), key=lambda each: -each.bytes)[:4]
    if not largest or memory.basis == "recording":
        return None
    return f"In use: {', '.join(f'{sized(each.bytes)} {_HOLDERS.get(each.name, each.name)}' for each in largest)}."


def _budget(refusal: OutOfMemory) -> str:
    least, most = refusal.state_to_come_bytes
    sentences = []
    if most:
        listed = any(each.name == "parameters" for each in refusal.categories)
        trained = "all the parameters train" if listed else "what is older than the recording is parameters that train"
        sentences.append(
            f"This is the first step, so the optimizer has yet to add {'' if least == most else 'up to '}{sized(most)} "
            f"of state, if {trained}."
        )
    if _short(refusal):
        sentences.append(
            f"At this point a step needs {sized(refusal.needed_bytes)}, and {sized(refusal.usable_bytes)} is usable."
        )
    elif refusal.cause:
        sentences.append("Too little is free for less fragmentation to help.")
    elif refusal.usable_bytes is None:
        sentences.append("Only a snapshot (--backend memory) can tell whether fragmentation is the cause.")
    else:
        sentences.append("Without that state, the job would have fitted but for fragmentation.")
    return " ".join(sentences)


def _advice(refusal: OutOfMemory, short: int | None) -> str:
    sizes = {each.name: each.bytes for each in refusal.categories}
    in_model = refusal.phase != "optimizer"
    of_batch = sizes.get("activations", 0) + refusal.requested_bytes * in_model
    of_state = refusal.state_to_come_bytes[0] + sum(
        sizes.get(name, 0) for name in ("parameters", "gradients", "optimizer")
    )
    share = f", at most {1 - short / of_batch:.0%} of this one," if short and short < of_batch else ""
    smaller = f"Use a smaller micro-batch{share} and accumulate gradients, or checkpoint more of the activations."
    if not in_model or (short and short >= of_batch + sizes.get("other", 0) + sizes.get("unknown", 0)):
        fixes = ["No smaller batch would be enough.", _SHARD]
    else:
        fixes = [smaller, _SHARD] if of_batch >= of_state else [_SHARD, smaller]
    if _OF_THE_LOSS.search(f"{refusal.operator} {refusal.source}"):
        fixes.append("A chunked or fused cross-entropy makes no such copy of the logits.")
    if refusal.capped:
        fixes.insert(0, "Raise the limit of torch.cuda.set_per_process_memory_fraction, if the device is yours alone.")
    if refusal.cause is None:
        fixes.insert(0, f"Try {_EXPANDABLE} first.")
    return " ".join(fixes)
