"""Jobs on gloo with one planted fault: `ranks.py FOLDER WORLD_SIZE CASE...` records each case in FOLDER/CASE."""

import gc
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import stepscope

STEPS = int(os.environ.get("STEPS", "40"))
FAULT_SECONDS = 0.04


def dawdle():
    time.sleep(FAULT_SECONDS)


def count_slowly(*_):
    until = time.thread_time() + FAULT_SECONDS
    while time.thread_time() < until:
        pass


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(FAULT_SECONDS)
        return gradient


class Gate(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, value):
        if self.fault == "forward":
            time.sleep(FAULT_SECONDS)
        if self.fault == "hook":
            value.register_hook(count_slowly)
        return SlowGradient.apply(value) if self.fault == "function" else value


class Samples(torch.utils.data.Dataset):
    def __init__(self, slow):
        self.slow = slow

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if self.slow:
            time.sleep(FAULT_SECONDS)
        return torch.randn(64, 256)


def data_parallel(case, rank, size, profiler):
    fault = case if rank == size - 1 else None
    group = None
    if case == "subgroups":
        group = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)][rank % 2]
        fault = "forward" if rank == size - 1 else None
    layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), Gate(fault), nn.Linear(512, 512), nn.Linear(512, 1))
    model = nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    if fault == "optimizer":
        optimizer.register_step_post_hook(count_slowly)
    turns = random.Random(0)
    litter = [[] for _ in range(300_000 if case == "gc" else 0)]
    with profiler(model):
        for batch in torch.utils.data.DataLoader(Samples(fault == "data"), batch_size=None):
            has_turn = turns.randrange(size) == rank
            if case == "uneven" and has_turn:
                batch = batch.repeat(24, 1)
            if case == "gc" and has_turn:
                gc.collect()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            if fault == "logging":
                dawdle()
            stepscope.step()
    del litter


def pipeline(case, rank, size, profiler):
    """Two stages, of which the second has more to do. With four ranks, each stage has two replicas."""
    stage, other = rank % 2, rank ^ 1
    replicas = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)][stage]
    gate = Gate("forward" if case == "slow_stage_replica" and rank == size - 1 else None)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(1 + 5 * stage)), gate)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    with profiler(model):
        for _ in range(STEPS):
            optimizer.zero_grad()
            passed = torch.empty(256, 256)
            if stage == 0:
                output = model(torch.randn(256, 256))
                dist.send(output.detach(), other)
                dist.recv(passed, other)
                output.backward(passed)
            else:
                dist.recv(passed, other)
                model(passed.requires_grad_()).square().mean().backward()
                dist.send(passed.grad, other)
            if size > 2:
                dist.all_reduce(torch.cat([each.grad.flatten() for each in model.parameters()]), group=replicas)
            optimizer.step()
            stepscope.step()


def main(rank, folder, size, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=size, init_method=f"file://{folder}/rendezvous")
    for case in cases:

        def profiler(model, case=case):
            return stepscope.Profiler(folder / case, schedule="4:8", model=model)

        (pipeline if case in ("pipeline", "slow_stage_replica") else data_parallel)(case, rank, size, profiler)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, size = Path(sys.argv[1]).absolute(), int(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    torch.multiprocessing.spawn(main, args=(folder, size, sys.argv[3:]), nprocs=size)
