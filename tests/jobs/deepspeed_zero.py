"""Real DeepSpeed ZeRO of the stage given, on the CPU, with three groups of parameters and two micro-batches a step."""

import json
import sys

import deepspeed
import torch
import torch.distributed as dist

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile an all-reduce of its own
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model])
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)
for batch in torch.utils.data.DataLoader(torch.randn(40, 8)):
    loss = engine(batch).square().mean()
    engine.backward(loss)
    engine.step()
print(json.dumps({"steps": engine.global_steps, "loss": loss.item()}))
