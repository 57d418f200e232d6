"""Loops as the big frameworks and CUDA graphs run them. Arguments: the folder for the results, and the device.

On a CPU, graphs and events are a double's, and backward is given a thread of its own, as it has on a device.
"""

import functools
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._dynamo
from forking import run_each
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parents[1] / "doubles"))
import cuda_runtime

FOLDER, DEVICE = sys.argv[1:]
STEPS = 24


def parts(layers=2, **options):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).to(DEVICE)
    return model, torch.optim.SGD([{"params": layer.parameters()} for layer in model], lr=0.01, **options)


def zero(groups):
    model, optimizer = parts(groups)
    every = optimizer.param_groups
    for batch in DataLoader(torch.ones(STEPS, 8)):
        model(batch.to(DEVICE)).sum().backward()
        for group in every:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = every


def direct_engine():
    model, optimizer = parts()
    batches = iter(DataLoader(torch.ones(16 * STEPS, 8)))
    for _ in range(STEPS):
        for _ in range(16):
            loss = model(next(batches).to(DEVICE)).sum()
            torch.autograd.Variable._execution_engine.run_backward(
                tensors=(loss,),
                grad_tensors=(torch.ones_like(loss),),
                keep_graph=False,
                create_graph=False,
                inputs=(),
                allow_unreachable=True,
                accumulate_grad=True,
            )
        optimizer.step()


class SlowData(list):
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(8)


def backward_thread():
    if DEVICE == "cpu":
        engine, pool = torch.autograd.Variable._execution_engine, ThreadPoolExecutor(1)

        class Elsewhere:
            def __getattr__(self, name):
                return getattr(engine, name)

            def run_backward(self, *args, **kwargs):
                call = functools.partial(engine.run_backward, *args, **kwargs)
                return pool.submit(call).result() if threading.current_thread() is threading.main_thread() else call()

        torch.autograd.Variable._execution_engine = Elsewhere()
    model, optimizer = parts()
    for number, batch in enumerate(DataLoader(SlowData(range(4 * STEPS)))):
        checkpoint(model[1], model[0](batch.to(DEVICE)), use_reentrant=True).sum().backward()
        if number % 4 == 3:
            optimizer.step()


def graphed(eager, *, holds_optimizer=True, seen=True):
    """Where replays are not seen, as when native code makes them, the job goes on for longer than a hang takes."""
    state = None
    if DEVICE == "cpu":
        cuda_runtime.install_graphs(state := cuda_runtime.install())
        stop = torch.autograd.profiler.profile.__exit__
        torch.autograd.profiler.profile.__exit__ = lambda *args: (torch.cuda.synchronize(), stop(*args))[1]
    else:
        torch.cuda.set_stream(torch.cuda.Stream())
    (model, optimizer), batch, graph = parts(), torch.ones(8, device=DEVICE), torch.cuda.CUDAGraph()

    def step(update):
        optimizer.zero_grad(set_to_none=False)
        model(batch).sum().backward()
        update()

    for _ in range(eager):
        step(optimizer.step)
    torch.cuda.synchronize()
    graph.capture_begin()
    step(optimizer.step if holds_optimizer else bool)
    time.sleep(0.1)
    graph.capture_end()
    for _ in range(STEPS - eager if seen else 300):
        graph.replay() if seen else torch.cuda.CUDAGraph.__mro__[1].replay(graph)
        time.sleep(0.01)
        if not holds_optimizer:
            optimizer.step()
    print("spoiled" if state and state.spoiled else "whole", torch.autograd._profiler_enabled())


class Collecting(list):
    def __getitem__(self, index):
        gc.collect()
        return torch.ones(8)


def worker_after_a_monitor():
    """Validation comes first, so a first monitor is given up, and its events are garbage."""
    if DEVICE == "cpu":
        cuda_runtime.install()
    model, optimizer = parts()
    with torch.no_grad():
        for batch in DataLoader(torch.ones(3, 8)):
            model(batch.to(DEVICE))
    gc.disable()
    for loader in (DataLoader(torch.ones(STEPS - 2, 8)), DataLoader(Collecting(range(2)), num_workers=1)):
        for batch in loader:
            model(batch.to(DEVICE)).sum().backward()
            optimizer.step()


run_each(
    {
        **{f"zero_{groups}": functools.partial(zero, groups) for groups in (2, 8)},
        "direct_engine": direct_engine,
        "backward_thread": backward_thread,
        **{f"graph_{eager}": functools.partial(graphed, eager) for eager in (3, 9, 10, 12)},
        "graph_without_optimizer": functools.partial(graphed, 3, holds_optimizer=False),
        **{f"unseen_{eager}": functools.partial(graphed, eager, seen=False) for eager in (3, 11)},
        "worker_after_a_monitor": worker_after_a_monitor,
    },
    FOLDER,
)
