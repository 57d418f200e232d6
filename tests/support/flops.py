"""Models whose FLOPs can be worked out by hand, and builders of traces with shapes."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support import kernel, launch, op, step, write

BF16 = "c10::BFloat16"
H100 = "NVIDIA H100 80GB HBM3"
BATCH, LENGTH, WIDTH, HEADS, KV_HEADS, LAYERS, VOCABULARY = 2, 32, 64, 4, 2, 2, 96


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).view(BATCH, LENGTH, 2 * HEADS, -1).transpose(1, 2)
        query, key, value = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(x)))


class Stack(nn.Module):
    """`reentrant` is None for no checkpointing."""

    def __init__(self, first, blocks, last, reentrant):
        super().__init__()
        self.first, self.blocks, self.last, self.reentrant = first, nn.ModuleList(blocks), last, reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.last(x)


def transformer(reentrant):
    """The model, its input, its FLOPs in a step, and those that checkpointing adds."""
    blocks = [Block() for _ in range(LAYERS)]
    model = Stack(nn.Embedding(VOCABULARY, WIDTH), blocks, nn.Linear(WIDTH, VOCABULARY), reentrant)
    linears, down = (2 * BATCH * LENGTH * n * WIDTH**2 for n in (11, 4))
    attention = 2 * BATCH * LENGTH**2 * WIDTH
    total = LAYERS * (3 * linears + attention * 7 // 2) + 3 * 2 * BATCH * LENGTH * WIDTH * VOCABULARY
    # Without reentry, the replay ends once the inputs of the last product are there.
    again = {None: 0, True: linears + attention, False: linears + attention - down}[reentrant]
    return model, torch.randint(VOCABULARY, (BATCH, LENGTH)), total, LAYERS * again


def convolutional(reentrant):
    block = nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=2, dilation=2, groups=4),
        nn.BatchNorm2d(32),
        nn.Conv2d(32, 32, 3, stride=2, padding=1, groups=32),
        nn.ConvTranspose2d(32, 8, 4, stride=2, padding=1, groups=2),
        nn.ReLU(),
    )
    model = Stack(nn.Conv2d(3, 16, 5, stride=2, padding=2), [block], nn.Conv2d(8, 4, 1), reentrant)
    first, last = 2 * BATCH * 16 * 8 * 8 * 3 * 25, 2 * BATCH * 4 * 8 * 8 * 8
    inner = 2 * BATCH * (32 * 8 * 8 * 4 * 9 + 32 * 4 * 4 * 9 + 32 * 4 * 4 * 4 * 16)
    # The images need no gradient.
    return model, torch.randn(BATCH, 3, 16, 16), 2 * first + 3 * (inner + last), 0 if reentrant is None else inner


def call(name, ts, dur, shapes, dtype="float", values=None, **args):
    """A shape of None is a scalar or an absent tensor."""
    types = [dtype if shape else "" for shape in shapes] if isinstance(dtype, str) else dtype
    args |= {"Input Dims": [shape or [] for shape in shapes], "Input type": types}
    if values:
        args["Concrete Inputs"] = [""] * (len(shapes) - len(values)) + [str(value) for value in values]
    return op(name, ts, dur, args=args)


def mm(ts, m, k, n, dtype=BF16, dur=4, **args):
    return call("aten::mm", ts, dur, [[m, k], [k, n]], dtype, **args)


def launched(operator, name, ts, dur, **more):
    """An operator with the launch of its kernel."""
    correlation = int(operator["ts"]) + 1
    return [operator, launch(correlation, operator["ts"] + 1), kernel(name, ts, dur, correlation, **more)]


def gpu_trace(path, events, device=H100, steps=((1, 0, 10_000),), **more):
    devices = [{"id": index, "name": device} for index in range(2)]
    return write(path, [*(step(*each) for each in steps), *events], deviceProperties=devices, **more)
