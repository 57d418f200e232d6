"""Knows which CUDA graphs are being captured, on any stream and any thread."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from stepscope.capture.wrapping import After, Wrapper, is_watched

in_capture: weakref.WeakSet[Any] = weakref.WeakSet()

listeners: list[Callable[[Any], None]] = []
"""Given each graph as its capture begins."""


def graph_classes(torch: Any) -> list[Any]:
    kinds = (("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("npu", "NPUGraph"))
    return [found for runtime, name in kinds if (found := getattr(getattr(torch, runtime, None), name, None))]


def watch(torch: Any) -> None:
    """The device only tells whether the caller's own stream is capturing. Later calls do nothing."""
    wrap = Wrapper(torch, "following graph captures").wrap
    for kind in graph_classes(torch):
        if not is_watched(kind.capture_begin):
            kind.capture_begin, kind.capture_end = wrap(kind.capture_begin, _begin), wrap(kind.capture_end, _end)


def _begin(graph: Any) -> After:
    for listener in listeners:
        listener(graph)
    in_capture.add(graph)
    return lambda began: None if began else in_capture.discard(graph)


def _end(graph: Any) -> After:
    return lambda _: in_capture.discard(graph)
