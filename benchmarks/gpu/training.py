"""The transformer that the fixtures are recorded from."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Size(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    layers: int
    words: int


USUAL = {"cuda": Size(16, 1024, 2048, 16, 2, 8192), "cpu": Size(4, 16, 32, 2, 1, 64)}
"""About 12 TFLOP a step on a GPU, so that the device sets the pace."""
TINY = {"cuda": Size(4, 32, 128, 4, 6, 512), "cpu": USUAL["cpu"]}


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, size, recompute):
        super().__init__()
        self.recompute = recompute
        self.embed, self.head = nn.Embedding(size.words, size.width), nn.Linear(size.width, size.words, bias=False)
        self.layers = nn.ModuleList(Block(size.width, size.heads) for _ in range(size.layers))

    def forward(self, tokens, features=None):
        x = self.embed(tokens) if features is None else self.embed(tokens) + features
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        return self.head(x)


class Training:
    """A model, its optimizer, and one batch on the device."""

    def __init__(self, device, size=None, *, bf16=True, recompute=False, capturable=False):
        torch.manual_seed(0)
        self.device, self.size = device, size or USUAL[device]
        self.model = self.forward = Transformer(self.size, recompute).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True, capturable=capturable)
        self.tokens = torch.randint(self.size.words, (self.size.batch, self.size.length), device=device)
        self._autocast = {"dtype": torch.bfloat16, "enabled": bf16, "cache_enabled": not capturable}

    def step(self, tokens=None, features=None):
        tokens = self.tokens if tokens is None else tokens
        with torch.autocast(self.device, **self._autocast):
            loss = F.cross_entropy(self.forward(tokens, features).flatten(0, 1), tokens.flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def wait(self):
        getattr(torch, self.device).synchronize()
