"""Wraps a function of torch so that it can be watched without the job noticing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stepscope.capture.faults import is_the_jobs, log

After = Callable[[bool], None]
"""Called when the wrapped call is over, with whether it returned."""

Before = Callable[[Any], After | None]
"""Called with the wrapped call's first argument."""


class _Watch:
    """All that a wrapped function holds of ours."""

    def __init__(self, wrapper: Wrapper, before: Before, bypass: Callable[[], bool]) -> None:
        self.contain, self.set_eval_frame = wrapper.contain, wrapper.frames.set_eval_frame
        self.before, self.bypass = before, bypass

    def __reduce__(self) -> tuple[type[bool], tuple[()]]:
        # cloudpickle copies a script's own optimizer class, methods and all. The copy is not watched.
        return bool, ()


def is_watched(function: Any) -> bool:
    return bool(getattr(function, "_stepscope_watch", False))


class Wrapper:
    def __init__(self, torch: Any, purpose: str) -> None:
        self._purpose = purpose
        self._is_compiling = torch.compiler.is_compiling
        self.frames = torch._C._dynamo.eval_frame
        self._broken = False

    def wrap(self, original: Callable[..., Any], before: Before, bypass: Callable[[], bool] = bool) -> Any:
        """Return `original` with `before` run around it, except while `bypass()` is true.

        torch.compile traces straight through the result, which adds no graph break and no guard on
        our state. A fault in `before` ends all watching, and never reaches the job.
        """
        is_compiling, watch = self._is_compiling, _Watch(self, before, bypass)

        def watched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(self, *args, **kwargs)
            after, returned = None, False
            try:
                if watch and not watch.bypass():
                    # Between the graphs of compiled code, dynamo would try to compile our functions.
                    compiler = watch.set_eval_frame(None)
                    try:
                        after = watch.contain(watch.before, self)
                    finally:
                        watch.set_eval_frame(compiler)
                result = original(self, *args, **kwargs)
                returned = True
                return result
            except BaseException as error:
                # Leave this frame out of the job's traceback.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                if after is not None:
                    compiler = watch.set_eval_frame(None)
                    try:
                        watch.contain(after, returned)
                    finally:
                        watch.set_eval_frame(compiler)

        # torch's Python tracer takes each frame of `Module.__call__`'s code for a module, and segfaults unless
        # it has a `self`. So the first argument has that name, and no two wrappers share their code.
        watched.__code__ = watched.__code__.replace()
        functools.update_wrapper(watched, original)
        watched.__dict__["_stepscope_watch"] = watch
        self.never_compile(watched)
        if hasattr(bypass, "__code__"):
            self.never_compile(bypass)
        return watched

    def never_compile(self, function: Any) -> None:
        """Run this frame as it is when it is entered; what it calls is still compiled."""
        frames = self.frames
        if hasattr(frames, "set_code_exec_strategy"):
            action = frames._FrameAction
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
        else:
            frames.skip_code(function.__code__)

    def contain(self, function: Callable[[Any], Any], argument: Any) -> Any:
        if self._broken:
            return None
        try:
            return function(argument)
        except Exception as error:
            if is_the_jobs(error):
                raise
            self._broken = True
            log.warning("stepscope stopped %s: %r. Training goes on.", self._purpose, error)
            return None
