"""Models written the way people write them, with no thought of being cut."""

import math
import random
import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """Reuses `pool`, calls functional relu, views by size, and has BatchNorm in every part."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.pool = nn.MaxPool2d(2)
        self.drop = nn.Dropout(dropout)
        self.fc1, self.norm, self.fc2 = nn.Linear(24, 12), nn.LayerNorm(12), nn.Linear(12, 5)
        self.p = dropout

    def forward(self, x):
        h = self.pool(self.drop(F.relu(self.bn1(self.conv1(x)))))
        h = self.pool(F.relu(self.bn2(self.conv2(h))))
        h = F.dropout(h.view(x.size(0), -1), self.p, self.training)
        return self.fc2(self.drop(self.norm(F.relu(self.fc1(h)))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.bn, self.relu = nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.conv2(self.relu(self.bn(self.conv1(x))))
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.fc = nn.Linear(4, 5)

    def forward(self, x):
        x = self.stem(x / 255).relu_()
        for block in self.blocks:
            x = block(x)
        return self.fc(x.mean((2, 3)))


class UNet(nn.Module):
    """Its skip connection is changed in place after it was taken, as in pix2pix."""

    def __init__(self):
        super().__init__()
        self.enter, self.act = nn.Conv2d(3, 4, 3, padding=1), nn.LeakyReLU(0.2, inplace=True)
        self.down, self.middle = nn.Conv2d(4, 4, 2, stride=2), nn.Conv2d(4, 4, 1)
        self.up, self.leave = nn.ConvTranspose2d(4, 4, 2, stride=2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skip = self.enter(x)
        h = self.up(self.middle(self.down(self.act(skip))))
        return self.leave(torch.cat([h, skip], dim=1))


class Denoiser(UNet):
    def forward(self, x):
        return x - super().forward(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(6, 18)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / math.sqrt(q.size(-1))
        return x + scores.masked_fill(~mask[:, None], -1e9).softmax(-1) @ v


@dataclass
class Output:
    logits: torch.Tensor
    extra: dict


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(11, 6), nn.Parameter(torch.randn(1, 20, 6))
        self.first, self.second = Attention(), Attention()
        self.lstm, self.out = nn.LSTM(6, 7, batch_first=True), nn.Linear(7, 5)

    def forward(self, tokens, mask=None):
        mask = tokens != 0 if mask is None else mask
        h = self.embed(tokens) + self.position[:, : tokens.shape[1]]
        h = self.second(self.first(h, mask), mask)
        start = torch.zeros(1, tokens.size(0), 7, dtype=h.dtype, device=tokens.device)
        steps, (last, _) = self.lstm(h, (start, start))
        return Output(self.out(last[0]), {"peak": steps.max(1).values})


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Reversal(nn.Module):
    def forward(self, x):
        return Reverse.apply(x)


class Moody(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x * 3


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Typed(nn.Module):
    def forward(self, x):
        return x.tanh() if isinstance(x, torch.Tensor) else x


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand(6, dtype=x.dtype)


class Lottery(nn.Module):
    def forward(self, x):
        return x * random.random()


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(6, 6)

    def forward(self, x):
        with torch.no_grad():
            extra = self.side(x)
        return x + extra


def around(layer):
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), layer, nn.Linear(6, 5))


class Unrolled(nn.Module):
    """Its Python code depends on shapes."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Linear(4, 6), nn.GRUCell(6, 6), nn.Linear(6, 5)

    def forward(self, x):
        steps = self.embed(x)
        h = x.new_zeros(len(x), 6)
        for t in range(x.size(1)):
            h = self.cell(steps[:, t], h)
        return self.out(h)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach())
        return x + self.seen[0]


class Binary(nn.Module):
    def forward(self, x):
        x = x * 1
        x.data = x.data.sign()
        return x


class DeviceBound(nn.Module):
    def forward(self, x):
        return x * 2 if x.device.type == "cpu" else x


class OwnDice(nn.Module):
    def __init__(self):
        super().__init__()
        self.dice = np.random.default_rng(0)

    def forward(self, x):
        return x * self.dice.uniform()


class Forgiving(nn.Module):
    def forward(self, x):
        try:
            return x / float(x.detach().max())
        except Exception:
            return x


class Probing(nn.Module):
    def forward(self, x):
        return x.logits if hasattr(x, "logits") else x


def weight_normed():
    with warnings.catch_warnings(action="ignore"):
        layer = nn.utils.weight_norm(nn.Linear(6, 6))
    layer.weight = layer.weight.detach()  # So that a test can deep-copy it.
    return layer


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 5)
        self.rest = lambda h: self.second(F.dropout(h, 0.5, self.training))

    def forward(self, x):
        return self.rest(self.first(x))


class Variational(nn.Module):
    """Leaves a loss term on itself, and has settings of several kinds."""

    def __init__(self):
        super().__init__()
        self.penalty, self.options = 0, {"gain": 1}
        self.register_buffer("prior", torch.zeros(12), persistent=False)

    def forward(self, x):
        self.penalty = x.square().mean()
        return x * self.options["gain"] + self.prior
