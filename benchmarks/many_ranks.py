"""Writes the traces of a data-parallel GPU job of any size, in Kineto's layout, with one rank whose host is slow.

A real trace cannot be made to wait for a rank that it never had, so these are drawn up from a model of the job.
"""

import gzip
import json
import random

DELAY_US = 30_000
_STEPS, _LAYERS, _LAYERS_IN_A_BUCKET = 4, 160, 16
_STEP_US = 231_000
_BODIES = 8
"""Ranks share this many sets of events, each with its own noise."""
_MAIN, _AUTOGRAD, _COMPUTE, _COMM = 100, 101, 7, 20
_LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
_GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn"
_POINTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}Functor<c10::BFloat16>>(int)"
_KERNEL_ARGS = {"queued": 0, "device": 0, "context": 1, "registers per thread": 96, "shared memory": 49152}
_KERNEL_ARGS |= {"blocks per SM": 2.37, "warps per SM": 9.48, "grid": [256, 1, 1], "block": [128, 1, 1]}


class _Rank:
    def __init__(self, seed, world_size, ends=None):
        """`ends` are those of the late rank's collectives. Without them, this is that rank."""
        self.events, self.noise, self.world_size = [], random.Random(seed), world_size
        self.late, self.ends = ends is None, ends or []
        self.host = self.device = self.comm = 0.0
        self.ids = self.collectives = 0
        for number in range(_STEPS):
            self.step(number, 1_000_000 + number * _STEP_US)

    def step(self, number, start):
        self.range("user_annotation", f"ProfilerStep#{number}", start, _STEP_US, _MAIN)
        self.range("user_annotation", _LOADER, start + 5, 500, _MAIN)
        self.range("cpu_op", "aten::index", start + 510, 490 + DELAY_US * self.late, _MAIN)
        self.host = start + 1010 + DELAY_US * self.late
        for layer in range(_LAYERS):
            for name in ("aten::mm", "aten::add", "aten::gelu", "aten::mul"):
                self.operator(name, layer, _MAIN)
        for layer in reversed(range(_LAYERS)):
            began = self.host
            self.host += 1
            for name in ("aten::mm", "aten::mm", "aten::gelu_backward", "aten::mul", "aten::add_"):
                self.operator(name, layer, _AUTOGRAD)
            if layer % _LAYERS_IN_A_BUCKET == 0:
                self.all_reduce()
            name, args = "autograd::engine::evaluate_function: MmBackward0", {"Sequence number": layer}
            self.range("cpu_op", name, began, self.host - began, _AUTOGRAD, args | {"Fwd thread id": 1})
        self.device = self.comm
        began = self.host
        for layer in range(_LAYERS // 3):
            self.operator("aten::_foreach_add_", layer, _MAIN)
        self.range("user_annotation", "Optimizer.step#SGD.step", began - 1, self.host - began + 1, _MAIN)
        self.range("cuda_runtime", "cudaDeviceSynchronize", self.host + 1, self.device - self.host + 5, _MAIN)

    def operator(self, name, layer, thread):
        width, product = 2048 + 256 * (layer % 4), name == "aten::mm"
        shapes = [[4096, width], [width, width] if product else [4096, width]]
        args = {"Input Dims": shapes, "Input type": ["c10::BFloat16"] * 2, "Concrete Inputs": ["", ""]}
        self.range("cpu_op", name, self.host, 28, thread, args | {"Input Strides": [[width, 1]] * 2})
        length = (width * width / 25_000 if product else 80) * self.noise.uniform(0.99, 1.01)
        self.device = max(self.device + 1, self.host + 20)
        self.launch(_GEMM if product else _POINTWISE.format(name[6:]), thread, _COMPUTE, self.device, length, {})
        self.device += length

    def all_reduce(self):
        start = max(self.device, self.comm) + 1
        self.ends += [start + 1500] * self.late
        self.comm = self.ends[self.collectives]
        self.collectives += 1
        ranks = f"[0, 1, 2, ..., {self.world_size - 1}]" if self.world_size > 30 else str([*range(self.world_size)])
        args = {"Collective name": "allreduce", "In msg nelems": 6553600, "Out msg nelems": 6553600}
        args |= {"dtype": "BFloat16", "Group size": self.world_size, "Process Group Name": "0"}
        args |= {"Process Group Description": "default_pg", "Process Group Ranks": ranks, "Seq": self.collectives}
        self.range("cpu_op", "record_param_comms", self.host, 28, _AUTOGRAD, args)
        self.range("user_annotation", "nccl:all_reduce", self.host + 1, 25, _AUTOGRAD)
        self.launch("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", _AUTOGRAD, _COMM, start, self.comm - start, args)

    def launch(self, name, thread, stream, start, length, args):
        ids = {"correlation": self.ids}
        self.range("cuda_runtime", "cudaLaunchKernel", self.host + 8, 9, thread, ids | {"cbid": 211})
        self.range("kernel", name, start, length, stream, _KERNEL_ARGS | ids | {"stream": stream} | args, 0)
        for kind, process, track, at in (("s", _MAIN, thread, self.host + 8), ("f", 0, stream, start)):
            flow = {"ph": kind, "id": ids["correlation"], "pid": process, "tid": track, "ts": round(at, 3)}
            self.events.append(flow | {"cat": "ac2g", "name": "ac2g"})
        self.host += 30

    def range(self, category, name, start, length, thread, args=None, process=_MAIN):
        self.ids += 1
        event = {"ph": "X", "cat": category, "name": name, "pid": process, "tid": thread, "ts": round(start, 3)}
        self.events.append(event | {"dur": round(length, 3), "args": {"External id": self.ids} | (args or {})})


def write_ranks(folder, world_size, late):
    """Return how many events a rank has. Each host of eight ranks has its own clock."""
    folder.mkdir(parents=True)
    slow = _Rank(_BODIES, world_size)
    ranks = [*(_Rank(seed, world_size, slow.ends) for seed in range(_BODIES)), slow]
    texts = (",\n".join(f"  {{\n    {json.dumps(event)[1:-1]}\n  }}" for event in each.events) for each in ranks)
    bodies = [gzip.compress(f"{text}\n  ]\n}}".encode(), 1) for text in texts]
    group = {"pg_name": "0", "pg_desc": "default_pg", "pg_size": world_size, "ranks": [*range(world_size)]}
    for rank in range(world_size):
        header = {
            "schemaVersion": 1,
            "deviceProperties": [{"id": 0, "name": "NVIDIA A100-SXM4-80GB", "numSms": 108}],
            "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world_size, "pg_config": [group]},
            "host_name": f"node{rank // 8}",
            "baseTimeNanoseconds": 1_750_000_000 * 10**9 + random.Random(rank // 8).randrange(50_000_000),
        }
        head = gzip.compress(f'{json.dumps(header)[:-1]},\n  "traceEvents": [\n'.encode())
        (folder / f"rank{rank}.json.gz").write_bytes(head + bodies[_BODIES if rank == late else rank % _BODIES])
    return len(ranks[0].events)
