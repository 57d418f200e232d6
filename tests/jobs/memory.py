"""Trains one small model in many ways, each into its own run folder, and prints the tensors' real sizes."""

import collections
import gc
import json
import queue
import sys
import threading
from pathlib import Path

import torch

import stepscope

LEAK_BYTES = 300_000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build():
    layers = collections.OrderedDict(
        first=torch.nn.Linear(256, 512), norm=torch.nn.BatchNorm1d(512), act=torch.nn.GELU()
    )
    layers |= {"tied": torch.nn.Linear(512, 512), "again": torch.nn.Linear(512, 512), "head": torch.nn.Linear(512, 8)}
    model = torch.nn.Sequential(layers).to(DEVICE)
    model.again.weight = model.tied.weight
    model.first.bias.requires_grad_(False)
    return model


def hoard(kept):
    kept.append(torch.ones(LEAK_BYTES // 4, device=DEVICE))


def drain(waiting):
    while waiting.get() is not None:
        waiting.task_done()


def train(case, folder):
    gc.collect()  # an earlier case's tensors would be counted
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    kept = collections.deque(maxlen=8 if case == "bounded" else None)
    history, waiting = torch.ones(1, device=DEVICE), queue.Queue()
    threading.Thread(target=drain, args=[waiting], daemon=True).start()
    schedule = {"first_steps": "0:4", "short": "10:12", "accumulation": "8:11", "rare_leak": "10:22"}.get(case, "10:13")
    backend = stepscope.TorchBackend(memory=True, stacks=case == "leak_with_stacks")
    with stepscope.Profiler(folder, schedule, backend="memory" if "snapshot" in case else backend) as profiler:
        for step in range(23 if case == "rare_leak" else 14):
            if case == "zero_first":
                model.zero_grad()
            batch = torch.ones(16 * step + 8 if case == "growing_batches" else 64, 256, device=DEVICE)
            output = model(batch)
            output.square().mean().backward()
            if case == "accumulation":
                kept.append(output.detach().repeat(1, 100))
            if case != "accumulation" or step % 4 == 3:
                optimizer.step()
                gradients = sum(each.grad.nbytes for each in model.parameters() if each.grad is not None)
                if case != "zero_first":
                    optimizer.zero_grad(set_to_none=case != "zeroed_in_place")
                if case == "accumulation":
                    kept.clear()
            if case.startswith("leak") or case in ("bounded", "short") or (case == "rare_leak" and step % 2):
                hoard(kept)
            elif case == "concatenated":
                history = torch.cat([history, torch.ones(LEAK_BYTES // 4, device=DEVICE)])
            elif case == "kept_graph":
                kept.append(model(batch).mean())
            elif case == "other_thread":
                waiting.put(torch.ones(LEAK_BYTES, device=DEVICE))
                waiting.join()
            profiler.step()
    waiting.put(None)
    return {
        "parameters": sum(each.nbytes for each in model.parameters()),
        "buffers": sum(each.nbytes for each in model.buffers()),
        "gradients": gradients,
        "optimizer": sum(each.nbytes for state in optimizer.state.values() for each in state.values()),
    }


if __name__ == "__main__":
    print(json.dumps({case: train(case, Path(sys.argv[1], case)) for case in sys.argv[2:]}))
