"""Records one sample trace or snapshot: `python -m benchmarks.gpu.samples NAME cpu|cuda FOLDER`."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepscope
from stepscope import MemoryBackend, Profiler, TorchBackend

from .training import Training

MIB = 1 << 20
DEVICE = sys.argv[2]
SHRUNK = 1 if DEVICE == "cuda" else 16
"""A rehearsal divides the large dimensions by this."""


def train(folder, *, steps="4:6", backend=None, recompute=False, mode=None, leak=0):
    job, kept = Training(DEVICE, recompute=recompute), []
    if mode:
        job.forward = torch.compile(job.model, **({"mode": mode} if DEVICE == "cuda" else {"backend": "aot_eager"}))
    with Profiler(folder, steps, backend=backend or TorchBackend(), model=job.model) as profiler:
        for _ in range(int(steps.split(":")[1])):
            job.step().item()
            if leak:
                kept.append(torch.empty(leak, dtype=torch.uint8, device=DEVICE))
            profiler.step()


def tensor(*shape, dtype=torch.bfloat16, grad=False):
    shape = [length // SHRUNK if length > 256 else length for length in shape]
    return torch.randn(*shape, device=DEVICE).to(dtype).requires_grad_(grad)


def both_ways(function, *inputs, **options):
    return lambda: function(*inputs, **options).sum().backward()


@contextlib.contextmanager
def tf32(allowed):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    yield


def operator_cases():
    """Each is (label, context, call)."""
    plain, f32, f8 = contextlib.nullcontext, torch.float32, torch.float8_e4m3fn

    def product(m, k, n, dtype):
        a, b = tensor(m, k, dtype=dtype), tensor(k, n, dtype=dtype)
        return lambda: a @ b

    def convolution(function, shape, weight, dtype=torch.bfloat16, **options):
        return both_ways(function, *(tensor(*each, dtype=dtype, grad=True) for each in (shape, weight)), **options)

    yield "mm fp32", lambda: tf32(False), product(4096, 4096, 4096, f32)
    yield "mm tf32", lambda: tf32(True), product(4096, 4096, 4096, f32)
    yield "mm fp64", plain, product(4096, 4096, 4096, torch.float64)
    yield "mm bf16", plain, product(4096, 4096, 4096, torch.bfloat16)
    yield "mm bf16 misaligned", plain, product(4096, 4096, 4095, torch.bfloat16)
    yield "mm bf16 odd rows", plain, product(4095, 4096, 4096, torch.bfloat16)
    yield "mm fp16", plain, product(4096, 4096, 4096, torch.float16)
    a, b = tensor(8, 512, 256), tensor(8, 256, 1024)
    yield "bmm", plain, lambda: a @ b
    small = tensor(4096, 4096, dtype=torch.int8)
    yield "int8", plain, lambda: torch._int_mm(small, small.t())
    eight, one = tensor(4096, 4096, dtype=f8), torch.ones((), device=DEVICE)
    yield "fp8", plain, lambda: torch._scaled_mm(eight, eight.t(), one, one, out_dtype=torch.bfloat16)
    rows, experts = tensor(2048, 512), tensor(4, 1024, 512).transpose(1, 2)
    ends = torch.tensor([512, 1024, 1536, 2048], dtype=torch.int32, device=DEVICE) // SHRUNK
    yield "grouped", plain, lambda: torch._grouped_mm(rows, experts, ends)
    for label, allowed in (("fp32", False), ("tf32", True)):
        call = convolution(F.conv2d, (32 // SHRUNK, 128, 56, 56), (128, 128, 3, 3), f32, padding=1)
        yield f"conv2d {label}", lambda allowed=allowed: tf32(allowed), call
    yield "conv1d", plain, convolution(F.conv1d, (8, 64, 512), (128, 64, 5), stride=2)
    yield "conv2d grouped", plain, convolution(F.conv2d, (8, 64, 32, 32), (128, 16, 3, 3), groups=4, padding=1)
    yield "conv2d depthwise", plain, convolution(F.conv2d, (8, 64, 32, 32), (64, 1, 3, 3), f32, groups=64)
    yield "conv2d transposed", plain, convolution(F.conv_transpose2d, (8, 64, 16, 16), (64, 32, 4, 4), stride=2)
    yield "conv3d", plain, convolution(F.conv3d, (2, 16, 8, 16, 16), (32, 16, 3, 3, 3))
    for kind in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):
        for label, heads, causal in (("full", 16, False), ("causal", 16, True), ("grouped", 4, True)):
            if (kind, label) != ("EFFICIENT_ATTENTION", "grouped"):
                inputs = [tensor(4, count, 1024, 64, grad=True) for count in (16, heads, heads)]
                call = both_ways(F.scaled_dot_product_attention, *inputs, is_causal=causal, enable_gqa=heads != 16)
                yield f"{kind.lower()} {label}", lambda kind=kind: sdpa_kernel(getattr(SDPBackend, kind)), call
    wide, lstm, series = tensor(16384, 4096, grad=True), nn.LSTM(256, 256).to(DEVICE), tensor(4, 32, 256, dtype=f32)
    yield "layer norm", plain, both_ways(F.layer_norm, wide, wide.shape[1:])
    yield "add", plain, lambda: wide.detach() + wide.detach()
    yield "lstm", plain, both_ways(lambda: lstm(series)[0])


def is_supported(label, context, call):
    try:
        with context():
            call()
    except RuntimeError as error:
        print(f"left out {label}: {str(error).splitlines()[0]}")
        return False
    return True


def operators(folder):
    cases = [case for case in operator_cases() if is_supported(*case)]
    with Profiler(folder, "2:3") as profiler:
        for _ in range(3):
            for label, context, call in cases:
                with context(), stepscope.mark(label):
                    call()
            getattr(torch, DEVICE).synchronize()
            profiler.step()


def templates(folder):
    from torch.nn.attention.flex_attention import flex_attention

    inputs = [tensor(2, 8, 1024, 64, grad=True) for _ in range(3)]
    a, b = tensor(2048, 1024), tensor(1024, 512)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    flex, product = torch.compile(flex_attention), torch.compile(lambda: (a @ b).relu(), options=options)
    with Profiler(folder, "2:3") as profiler:
        for _ in range(3):
            flex(*inputs).sum().backward()
            product()
            torch.cuda.synchronize()
            profiler.step()


def out_of_memory(folder, *, fragmented):
    """The allocator may hold 1 GiB. With `fragmented`, half of that is free, in holes of 32 MiB."""
    torch.cuda.set_per_process_memory_fraction(1040 * MIB / torch.cuda.mem_get_info()[1])

    def allocate(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

    with contextlib.suppress(torch.OutOfMemoryError), Profiler(folder, None, backend=MemoryBackend(keep_history=True)):
        allocate(1024)
        held = [allocate(32) for _ in range(32)]
        if fragmented:
            del held[::2]
        allocate(256)


CASES = {
    "operators": operators,
    "templates": templates,
    "compiled": lambda folder: train(folder, mode="default"),
    "compiled-recompute": lambda folder: train(folder, mode="default", recompute=True),
    "graphs": lambda folder: train(folder, mode="reduce-overhead"),
    "memory-events": lambda folder: train(folder, steps="3:7", backend=TorchBackend(memory=True), leak=8 * MIB),
    "snapshot": lambda folder: train(folder, steps="0:3", backend=MemoryBackend()),
    "snapshot-leak": lambda folder: train(folder, steps="3:7", backend=MemoryBackend(), leak=8 * MIB),
    "oom-size": lambda folder: out_of_memory(folder, fragmented=False),
    "oom-fragmented": lambda folder: out_of_memory(folder, fragmented=True),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    CASES[sys.argv[1]](Path(sys.argv[3]))
