"""Unlike models, each with about 10 ms of work in a step on one core."""

import torch
from torch import nn

CLASSES = 10


class Attention(nn.Module):
    """Written with bare operators, so that stack samples find the thread in the user's own lines."""

    def __init__(self, width):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, width, width) / width)
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        query, key, value = (self.norm(x) @ weight for weight in self.weights[:3])
        x = x + torch.softmax(query @ key.transpose(1, 2), -1).matmul(value) @ self.weights[3]
        return x + self.down(self.up(x).relu())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(100, 64), Attention(64), Attention(64), nn.Linear(64, CLASSES))

    def forward(self, tokens):
        return self.layers(tokens).mean(1)


class Recurrent(nn.Module):
    """A Python loop over tiny operators: much of a healthy step is the interpreter's."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(16, 32), nn.Linear(32, CLASSES)

    def forward(self, sequences):
        state = None
        for values in sequences.unbind(1):
            state = self.cell(values, state)
        return self.head(state)


def mlp():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.GELU(), nn.Linear(256, CLASSES))


def cnn():
    blocks = [(nn.Conv2d(wide, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()) for wide in (3, 16)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES))


MODELS = {
    "mlp": (mlp, lambda: torch.randn(256), 32, torch.optim.SGD),
    "cnn": (cnn, lambda: torch.randn(3, 32, 32), 16, torch.optim.SGD),
    "transformer": (Transformer, lambda: torch.randint(100, (48,)), 16, torch.optim.AdamW),
    "rnn": (Recurrent, lambda: torch.randn(32, 16), 16, torch.optim.Adam),
}
"""How to build each, a sample, the batch size, and the optimizer."""
