"""FSDP2 gathers and reduces on streams of its own, beside the manager's.

Two ranks talk over NCCL where there are two GPUs. Otherwise they share one, and talk over gloo.
"""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import torchspill
from torchspill.testing import DistributedTest

from devices import make_repeatable, take_faults
from support import assert_paged_within_budget, assert_same_bits, sharded

BUDGET = {"cuda": "128KiB", "cpu": "64KiB"}


def run(model, **loop):
    sharded.seed_by_rank()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return sharded.train(model, optimizer, **loop), [p.to_local() for p in model.parameters()]


def shard(model, dtype=None):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    return sharded.shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))


def assert_the_ranks_exchange_values():
    """Sharded gradients are the mean of a whole model's, over both ranks' batches."""
    torch.manual_seed(1)
    whole, batches = sharded.Tied(depth=0), torch.randint(sharded.WORDS, (2, 40))  # It has no dropout.
    model = shard(copy.deepcopy(whole))
    (sum(map(whole, batches)) / 2).backward()
    model(batches[dist.get_rank()].cuda()).backward()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        rows = expected.grad.tensor_split([-(-len(expected) // 2)])[dist.get_rank()]
        torch.testing.assert_close(ours.grad.to_local().cpu(), rows, rtol=1e-3, atol=1e-4)


def assert_matches_plain_fsdp(managed_first, dtype, **loop):
    make_repeatable()
    torch.manual_seed(1)
    expected = run(shard(sharded.Tied(), dtype), **loop)
    torch.manual_seed(1)
    model = sharded.Tied()
    if managed_first:
        manager = torchspill.manage(model, BUDGET, device="cuda")
        shard(model, dtype)
    else:
        manager = torchspill.manage(shard(model, dtype), BUDGET)
    assert_same_bits(run(model, **loop), expected)
    assert_paged_within_budget(manager)
    assert not take_faults()


class TestTwoRanks(DistributedTest):
    def test_they_match_plain_fsdp(self):
        """In one test, as starting the ranks takes longer than any of these."""
        assert_the_ranks_exchange_values()
        assert_matches_plain_fsdp(managed_first=True, dtype=None)
        assert_matches_plain_fsdp(managed_first=False, dtype=torch.bfloat16, backward_calls=2, sync=False)
