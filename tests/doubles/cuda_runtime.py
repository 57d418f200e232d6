"""torch.cuda with two devices, and the rules of the real one that a profiler can break.

Nothing may wait for the device while a graph is captured, a forked child may free no event, and any call on a device
makes a context there.
"""

import contextlib
import os
import time
import types

import torch


def install(put=setattr, *, used=0):
    """Returns what has happened. `put` sets each attribute, and may be monkeypatch's."""
    state = types.SimpleNamespace(current=0, contexts={used}, capturing=False, spoiled=False, synchronized=[], events=0)
    parent = os.getpid()

    class Event:
        def __init__(self, enable_timing):
            state.events += 1

        def record(self, stream):
            self.time = time.perf_counter()
            state.contexts.add(stream)
            state.spoiled |= state.capturing

        def query(self):
            state.spoiled |= state.capturing
            return True

        def elapsed_time(self, later):
            return (later.time - self.time) * 1e3

        def __del__(self, getpid=os.getpid, abort=os.abort):
            if getpid() != parent:
                abort()

    def synchronize(index=None):
        state.synchronized.append(state.current if index is None else index)
        state.contexts.add(state.synchronized[-1])
        state.spoiled |= state.capturing

    @contextlib.contextmanager
    def device(index):
        earlier, state.current = state.current, index
        yield
        state.current = earlier

    def figures(index):
        return {f"{name}_bytes": {"all": {"current": 512 * (index == used)}} for name in ("allocated", "reserved")}

    for name, value in {
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: state.capturing,
        "current_device": lambda: state.current,
        "device_count": lambda: 2,
        "current_stream": lambda index: index,
        "get_device_name": lambda index=None: f"Device {state.current if index is None else index}",
        "memory_stats_as_nested_dict": figures,
        "Event": Event,
        "synchronize": synchronize,
        "device": device,
    }.items():
        put(torch.cuda, name, value)
    return state


def install_graphs(state):
    """Gives torch's own CUDAGraph, whose base is a placeholder in a CPU build, a base that works."""
    base = torch.cuda.CUDAGraph.__mro__[1]
    base.__new__ = lambda kind, *_: object.__new__(kind)
    base.__init__ = base.replay = lambda *_: None
    base.capture_begin = lambda *_, **__: setattr(state, "capturing", True)
    base.capture_end = lambda _: setattr(state, "capturing", False)
