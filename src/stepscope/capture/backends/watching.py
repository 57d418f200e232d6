"""Lets a backend hear that the job is about to call a function of its framework."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stepscope.capture.faults import optional
from stepscope.capture.wrapping import hide_frame, never_compile, uncompiled


def watch_calls(owner: Any, name: str, before: Callable[..., object]) -> Callable[[], None]:
    """Call `before` with the arguments of each call of `owner.name`. Return what undoes this."""
    original, listeners = getattr(owner, name), [before]

    def tell(*args: Any, **kwargs: Any) -> None:
        for listener in tuple(listeners):
            with optional():
                listener(*args, **kwargs)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        uncompiled(tell, *args, **kwargs)
        return original(*args, **kwargs)

    def undo() -> None:
        listeners.clear()  # the job may have kept or wrapped `watched`
        if getattr(owner, name) is watched:
            setattr(owner, name, original)

    hide_frame(watched)
    never_compile(watched, uncompiled)
    setattr(owner, name, watched)
    return undo
