"""torch's own Python functions for memory history, over a double of the native allocator."""

import importlib
import sys

import pytest
import torch

from stepscope.capture.backends import memory
from support import DOUBLES


@pytest.fixture(params=["cuda", "npu"])
def device(request, monkeypatch):
    """The allocator, with the job's switch for its history as `switch`."""
    monkeypatch.syspath_prepend(DOUBLES)
    monkeypatch.setattr(memory, "_observed", set())
    if request.param == "npu":
        torch_npu = importlib.import_module("torch_npu")
        allocator, runtime = torch_npu.allocator, torch_npu.npu
        monkeypatch.setattr(torch, "npu", runtime, raising=False)
        monkeypatch.setattr(torch.cuda, "is_initialized", bool)
    else:
        allocator, runtime = importlib.import_module("allocator").Allocator(), torch.cuda
        for name, function in allocator.natives("cuda").items():
            monkeypatch.setattr(torch._C, name, function, raising=False)
        for name, value in (("is_available", True), ("get_device_name", "GPU"), ("is_current_stream_capturing", False)):
            monkeypatch.setattr(runtime, name, lambda value=value: value)
    monkeypatch.setattr(runtime, "is_initialized", lambda: allocator.initialised)
    allocator.switch = runtime.memory._record_memory_history
    yield allocator
    for name in [name for name in sys.modules if name.startswith("torch_npu")]:
        del sys.modules[name]
