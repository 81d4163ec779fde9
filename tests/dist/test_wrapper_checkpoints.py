"""Checkpoints of optimizers' wrappers, on several ranks."""

import torch
import torch.distributed as dist

import torchspill
from torchspill import load_checkpoint, save_checkpoint
from torchspill.testing import DistributedTest

from support import assert_same_bits
from support.sharded import Tied, seed_by_rank, shard, train, whole
from support.wrappers import ByPosition, Lookahead

KINDS = (Lookahead, ByPosition)


def build(make, seed, spread=shard):
    torch.manual_seed(seed)
    model = Tied(depth=1)
    torchspill.manage(model, "160KiB")
    model = spread(model)
    return model, make(list(model.parameters()))


def slow_weights(model, optimizer):
    return whole({name: optimizer.slow(parameter) for name, parameter in model.named_parameters()})


class Ranks(DistributedTest):
    __test__ = False
    world_size = 2

    def test_resume(self, folder):
        for make in KINDS:
            path = folder / make.__name__
            runs = [build(make, seed) for seed in (0, 1)]
            seed_by_rank()
            train(*runs[0], steps=1)
            save_checkpoint(path, *runs[0], slow_weights(*runs[0]))
            load_checkpoint(path, *runs[1])
            results = []
            for model, optimizer in runs:
                torch.manual_seed(dist.get_rank())
                results.append([train(model, optimizer, steps=1), slow_weights(model, optimizer)])
            assert_same_bits(*results)


def test_two_ranks_resume_and_so_does_one(tmp_path):
    Ranks().test_resume(folder=tmp_path)
    for make in KINDS:
        model, optimizer = build(make, 2, spread=lambda model: model)
        expected = load_checkpoint(tmp_path / make.__name__, model, optimizer)
        assert_same_bits(slow_weights(model, optimizer), expected)
