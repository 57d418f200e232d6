"""A training script that knows nothing of stepscope. Its samples are slow to read, unless it is given --cached."""

import sys
import time

import torch


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, index):
        if "--cached" not in sys.argv:
            time.sleep(0.005)  # stands for a slow disk
        return torch.randn(32, 256)


model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for batch in torch.utils.data.DataLoader(Samples(), batch_size=8):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
