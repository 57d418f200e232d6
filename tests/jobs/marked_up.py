"""A job with a slow loader. Its arguments are a name for a module and a mark, and perhaps an exit status."""

import sys
import time

import torch
from torch import nn

import stepscope


class Samples:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(64, 256)


torch.set_num_threads(1)
model = nn.Sequential()
model.add_module(sys.argv[1], nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)))
model.add_module("head", nn.Linear(256, 256))
optimizer = torch.optim.Adam(model.parameters())
for batch in torch.utils.data.DataLoader(Samples(), batch_size=4):
    with stepscope.mark(sys.argv[1]):
        loss = model(batch).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
sys.exit(int(sys.argv[2]) if sys.argv[2:] else 0)
