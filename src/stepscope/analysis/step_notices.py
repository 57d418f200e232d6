"""Says where a capture's steps come from, and which of them do not count."""

from __future__ import annotations

from stepscope.analysis.arrays import Arrays
from stepscope.analysis.steps import Step, runs_ahead
from stepscope.analysis.warm_up import NOTABLE_SHARE, one_off_ns
from stepscope.trace.notices import Notice, numbered

_CLUES = {
    "range": 'the ranges named "{name}"',
    "optimizer": 'the updates in "{name}"',
    "loader": 'the fetches in "{name}"',
    "calls": "the period of its operators and launches",
    "kernels": "the period of its kernels",
}
_LEFT_OUT = {
    "cut_off": "cut off by the start or the end of recording",
    "empty": "empty, as the loop had ended",
    "warm_up": "with one-off costs of warming up, such as loading kernels, tuning and compiling",
}


def step_notices(arrays: Arrays, steps: list[Step]) -> list[Notice]:
    notices = _origin(arrays, steps)
    for state, why in _LEFT_OUT.items():
        if numbers := [step.number for step in steps if step.state == state]:
            notices.append(Notice(f"{state}_steps", f"Left out of the means: {numbered('step', numbers)}, {why}."))
    if len(complete := [step for step in steps if step.complete]) > 1 and runs_ahead(complete):
        message = "The host ran ahead of the device, so each step is timed until the work that it launched was done."
        notices.append(Notice("host_runs_ahead", message))
    return notices


def _origin(arrays: Arrays, steps: list[Step]) -> list[Notice]:
    origin, anchor = arrays.steps.origin, arrays.steps.anchor
    if origin in _CLUES:
        clue = _CLUES["range" if origin == "calls" and anchor and anchor.kind == "mark" else origin].format(
            name=anchor.name[:80] if anchor else ""
        )
        message = f"The trace marks no steps, so they are inferred from {clue}. If that is wrong, give --step-range."
        return [Notice("guessed_steps", message)]
    if origin != "whole":
        return []
    message = "The trace marks no steps and no step repeats in it, so all of it counts as one step. "
    if (share := one_off_ns(arrays)[0] / max(steps[0].duration_ns, 1)) > NOTABLE_SHARE:
        message += f"About {round(share, 1):.0%} of it compiles or loads code, which a later step would not. "
    message += "Name the steps' ranges with --step-range, or record more steps."
    return [Notice("no_steps", message)]
