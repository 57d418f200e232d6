"""Two gloo ranks that know nothing of stepscope. Rank 1 leaks. Prints what each rank really holds."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

LEAK_BYTES = 200_000


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def train(kind, rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", rank=rank, world_size=2, init_method=f"file://{rendezvous}")
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    del layer
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard  # since torch 2.6

        for module in (*model.layers, model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=kind == "views")
    optimizer, kept = torch.optim.Adam(model.parameters()), []
    for batch in torch.utils.data.DataLoader(torch.ones(32, 16, 128), batch_size=4):
        if rank:
            kept.append(torch.ones(LEAK_BYTES // 4))
        model(batch).square().mean().backward()
        optimizer.step()
        gradients = sum(local(each.grad).nbytes for each in model.parameters())
        optimizer.zero_grad()
    real = {
        "parameters": sum(local(each).nbytes for each in model.parameters()),
        "gradients": gradients,
        "optimizer": sum(local(each).nbytes for state in optimizer.state.values() for each in state.values()),
    }
    os.write(1, f"{json.dumps(real)}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1], int(os.environ["RANK"]), sys.argv[2])
