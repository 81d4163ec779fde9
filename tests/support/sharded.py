"""A model with uneven shards and tied weights, and ways to spread it over ranks."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from . import ordinary

WORDS, WIDTH = 101, 67


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 131), nn.Linear(131, WIDTH)
        self.gate = nn.Parameter(torch.ones(1, WIDTH))  # Only the first rank has any of it.

    def forward(self, hidden):
        return hidden + self.gate * self.down(F.dropout(F.gelu(self.up(self.norm(hidden))), 0.1))


class Tied(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.blocks(self.embedding(tokens))).float(), tokens.roll(1))


def shard(model, **options):
    for module in (*model.blocks, model):
        fully_shard(module, **options)
    return model


def whole(value):
    """Ordinary copies, with DTensors gathered."""
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return ordinary(value.full_tensor() if isinstance(value, DTensor) else value)
    return value


@contextlib.contextmanager
def _without_sync(model):
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync() if isinstance(model, DistributedDataParallel) else contextlib.nullcontext():
            yield


def train(model, optimizer, steps=3, backward_calls=1, sync=True, autocast=False, set_to_none=True):
    """The losses and the gradient norms. Batches come from the global generator."""
    history, device = [], next(model.parameters()).device
    for _ in range(steps):
        for call in range(backward_calls):
            with contextlib.nullcontext() if sync or call == backward_calls - 1 else _without_sync(model):
                with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                    loss = model(torch.randint(WORDS, (40,)).to(device))
                loss.backward()
            history.append(loss.detach())
        history.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    assert all(value.isfinite() for value in history)
    return history


def seed_by_rank():
    torch.manual_seed(100 + dist.get_rank())
