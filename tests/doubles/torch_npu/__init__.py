"""A double of torch_npu, for machines without an NPU. test_ascend_backend.py checks it against the real library."""

from types import SimpleNamespace

from allocator import Allocator

from torch_npu import profiler

__version__ = "double"

allocator = Allocator()
_C = SimpleNamespace(**allocator.natives("npu"))


class mstx:
    @staticmethod
    def range_start(message, stream=None, domain="default"):
        profiler.calls.append(f"range {message} in {domain}")
        return len(profiler.calls)

    @staticmethod
    def range_end(range_id, domain="default"):
        profiler.calls.append(f"end in {domain}")


class memory:
    _snapshot = allocator.snapshot

    @staticmethod
    def _record_memory_history(enabled="all", *args, **kwargs):
        memory._record_memory_history_impl(enabled, *args, **kwargs)

    @staticmethod
    def _record_memory_history_impl(enabled="all", context="all", stacks="all", max_entries=1 << 62, device=None):
        allocator.record_history(enabled, context, stacks, max_entries)


npu = SimpleNamespace(
    mstx=mstx,
    memory=memory,
    is_available=lambda: True,
    is_initialized=lambda: True,
    get_device_name=lambda: "Ascend910B",
    current_stream=lambda: None,
    synchronize=lambda: None,
)
