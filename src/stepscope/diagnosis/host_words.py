"""The wording of findings on host code."""

from __future__ import annotations

import re

from stepscope.analysis.hostcode.figures import CODE, COMPILE, GC
from stepscope.diagnosis.cause import SURE_HITS, Cause
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.unlike_ranks import Rival
from stepscope.trace.notices import counted, numbered

_PLACES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "data": "while loading data",
    "other": "outside the phases",
}
_SAVING = re.compile(r"(?i)checkpoint|ckpt|save|serialization|safetensors")
_WAITING = re.compile(r"sleep|wait|acquire|select|recv|socket|ssl|subprocess|queue|fsync|http|requests|urllib")
_ADVICE = {
    "forward": "Replace loops there with operators on whole tensors, cache what is the same in each step, and move "
    "work on the inputs into the DataLoader's workers.",
    "backward": "Look for a gradient hook or a custom autograd Function. Use operators on whole tensors there, and run "
    "checks or statistics only in every Nth step.",
    "optimizer": "Replace loops over parameters with torch._foreach_ operators, and take bookkeeping out of step().",
    "other": "If this is logging, keep the values and write them every N steps, or from a background thread. If it "
    'loads or prepares the batch, move it into a DataLoader\'s workers, and put stepscope.mark("data") around it.',
}


def title(cause: Cause, late: list[int] | None) -> str:
    if cause.cause != CODE:
        return "Garbage collection stops the step" if cause.cause == GC else "torch.compile keeps compiling"
    if cause.calls and not late:
        return f"A Python loop calls tiny operators {_PLACES[cause.phase]}"
    if late:
        return f"{numbered('Rank', late)} hold{'s' if len(late) == 1 else ''} up the others with host code"
    return f"Host code holds up {'some steps' if cause.rhythm else 'the step'} {_PLACES[cause.phase]}"


def evidence(
    causes: list[Cause],
    ranks: list[int],
    lesser: dict[int, float],
    checked: int,
    cost_ns: float,
    rival: Rival | None,
    different: list[int],
) -> str:
    """`causes` are those of the worst rank, the largest first. `lesser` is what other ranks lose in the same way.

    `different` are those of `ranks` whose loss is in other code."""
    cause = causes[0]
    sentences = [_on(cause, checked > 1, _measure(cause)), *_sources(cause)]
    own_ns, named = sum(each.ns for each in causes), [each for each in causes[1:3] if each.ns >= cause.ns / 10]
    more = [f"{ms(each.ns)} in {each.where}" for each in named]
    if (rest := own_ns - cause.ns - sum(each.ns for each in named)) >= 0.05e6:
        more.append(f"{ms(rest)} in other places")
    if more:
        sentences.append(f"The cost includes {' and '.join(more)}.")
    if others := sorted(set(ranks) - {cause.rank, *different}):
        sentences.append(f"The same goes for {numbered('rank', others)}.")
    if different and [rival and rival.rank] != different:
        sentences.append(f"On {numbered('rank', different)}, the time goes to other code.")
    if lesser:
        sentences.append(f"Up to {ms(max(lesser.values()))} also goes that way on {numbered('rank', list(lesser))}.")
    if rival is not None:
        how = f"in {rival.where}" if rival.where else "waiting for data"
        text = f"Rank {rival.rank} loses {ms(rival.ns)} {how}"
        full = cost_ns >= 0.8 * own_ns
        sentences.append(
            f"{text}. If that is at the same time, the full saving takes a fix of both." if full else f"{text}."
        )
    elif len(ranks) + len(lesser) < checked:
        sentences.append("The other ranks do not, and wait.")
    if cost_ns > 1.2 * own_ns:
        sentences.append("The ranks pause in different steps, and all wait each time, so the pauses add up.")
    elif cost_ns < 0.8 * own_ns and len(ranks) < checked:
        sentences.append("A fix returns less, since other ranks would then set the pace.")
    return " ".join(sentences)


def note(cause: Cause, *, several: bool) -> str:
    if cause.doubt in ("unsampled", "off_core"):
        either = (
            "Another thread or process may have had the core, or it is" if cause.doubt == "off_core" else "It may be"
        )
        return (
            f"{_on(cause, several, f'no operator ran for {ms(cause.ns)} of each traced step')} ({cause.where}), but "
            f"too few stack samples show your code there. {either} Python in runs too short to sample. More steps "
            "give more samples to tell by."
        )
    if cause.doubt == "hidden":
        ending = "The device's work may hide that, which a trace would show."
    elif cause.rhythm and cause.rhythm.count > 1 and not cause.rhythm.period:
        ending = "That has stopped, and is left out."
    elif cause.rhythm is None:
        ending = "One traced step cannot tell whether that recurs; record more steps."
    else:
        ending = "That is too seldom to tell a cost for each step; record more steps."
    return f"{_on(cause, several, _measure(cause))[:-1]} ({cause.where}). {ending}"


def advice(cause: Cause, *, alone: bool) -> str:
    if cause.cause == COMPILE:
        text = (
            "Pass a number that changes as a tensor, mark a dimension that changes with torch._dynamo.mark_dynamic or "
            "pad it to a few sizes, and keep other state that changes out of the compiled function."
        )
        return text + ("" if cause.doing else " TORCH_LOGS=recompiles shows which guard fails.")
    if cause.cause == GC:
        if cause.doing:
            return "Remove this gc.collect(), or call it far less often. gc.freeze() after setup makes each one short."
        return (
            "Call gc.freeze() after setup, and make fewer Python objects in each step: arrays in place of lists "
            "and dictionaries. Or call gc.disable(), and gc.collect() every few hundred steps on all ranks at once."
        )
    if cause.rhythm and cause.rhythm.since is not None:
        text = "Find what changes at that step: a branch on the step's number, another shard, or an input that grew."
    elif cause.rhythm and _SAVING.search(f"{cause.where} {cause.doing}"):
        text = "Save less often, or write a copy in the background, as torch.distributed.checkpoint.async_save does."
    elif cause.rhythm:
        text = "Do this less often, or on a background thread or in another process."
    elif cause.calls:
        text = (
            "Replace the loop with operators on whole tensors: stack or pad the inputs, or use torch.vmap. If each "
            "turn needs the one before, use a fused layer such as nn.LSTM, or torch.compile the body."
        )
    elif cause.doing == "item":
        text = "This reads a tensor an element at a time. Use an operator on the whole tensor, or tolist() once."
    elif _WAITING.search(cause.doing or ""):
        text = "This line waits. Remove the wait, or leave what it waits for to a background thread."
    else:
        text = _ADVICE[cause.phase]
    if not (cause.habit or (cause.pause and cause.pause.named)):
        text += " For the function, record with stepscope run, or with_stack=True."
    return ("Look for a branch on the rank there, or for a slower disk or host. " if alone else "") + text


def _on(cause: Cause, several: bool, text: str) -> str:
    return f"On rank {cause.rank}, {text}" if several else text[0].upper() + text[1:]


def _measure(cause: Cause) -> str:
    rhythm, step = cause.rhythm, f"{ms(cause.step_ns)} step"
    what = {CODE: "Python code or a wait", GC: "the garbage collector", COMPILE: "compiling again"}[cause.cause]
    if cause.cause == COMPILE and cause.habit is None:
        what = "compiling"
    if rhythm is None:
        what = "calling tiny operators" if cause.calls else what
        step += " in the step log" * cause.logged
        idle = ", while the device sat idle" if cause.on_device and cause.pause else ""
        return f"{what} took {ms(cause.ns - cause.beside_ns)} of each {step}{idle}."
    if rhythm.period is None or rhythm.count < 2:
        span = (
            f"step {min(rhythm.at)}" if rhythm.count < 2 else f"each of {rhythm.count:,} steps up to {max(rhythm.at)}"
        )
        return f"{what} took {ms(rhythm.each_ns)} in {span}."
    every = f"every {rhythm.period:,.3g} steps" if rhythm.period >= 1.05 else "in each step"
    seen = f"{counted(rhythm.count, 'time')}, the last in step {max(rhythm.at)}"
    return f"{what} took {ms(rhythm.each_ns)} {every} ({seen})."


def _sources(cause: Cause) -> list[str]:
    habit, pause, sentences = cause.habit, cause.pause, []
    if cause.cause == COMPILE:
        sentences += [f"The guard that fails is: {cause.doing}."] if cause.doing else []
        if cause.rhythm and not cause.rhythm.period:
            sentences.append(
                "That has stopped, and the cost is its mean over the run. At torch's limit on recompiles, the "
                "function runs uncompiled from then on."
            )
        return sentences
    if pause is not None and pause.calls:
        sentences.append(f"A traced step has {pause.calls:,} such calls, mostly {pause.doing}.")
        if pause.backward_ns >= pause.ns / 20:
            sentences.append(f"Of the cost, {pause.backward_ns / pause.ns:.0%} is backward going through them again.")
        if pause.calling < 0.9:
            sentences.append(f"The cost leaves out the {1 - pause.calling:.0%} of the loop in which they compute.")
        if not cause.logged:
            sentences.append("Recording lengthens such calls, often twofold or more, so a fix returns less.")
        elif habit is None:
            sentences.append("The cost is its share of a traced step, which recording raises. A fix may return less.")
    elif pause is not None and cause.cause == CODE:
        what = "the thread only read single elements" if pause.doing == "item" else "no operator ran"
        sentences.append(f"In {counted(pause.steps, 'traced step')}, {what} for {ms(pause.ns)} a step there.")
        if pause.inflated and habit is None:
            sentences.append("Recording so many calls lengthens that, so a fix may return less.")
    if cause.part < 1:
        sentences.append("Several functions share that. Their parts, by stack samples, are less sure than the sum.")
    elif habit is not None and habit.cause == CODE:
        sentences.append(f"The function is from {'only a few ' * (habit.hits < SURE_HITS)}stack samples.")
    if cause.doing and cause.doing != "item" and not cause.calls:
        sentences.append(f"Most of it is in {cause.doing.removeprefix('builtins').removeprefix('.')}.")
    if cause.beside_ns >= cause.ns / 10:
        sentences.append(f"The cost includes {ms(cause.beside_ns)} a step in which that function makes the objects.")
    if cause.rhythm and cause.logged and not cause.doubt:
        sentences.append(f"With that, the log's mean step is {ms(cause.step_ns)}.")
    if cause.on_device and cause.rhythm and habit is not None:
        sentences.append("The cost leaves out a step's time in each, which work queued on the device may hide.")
    return sentences
