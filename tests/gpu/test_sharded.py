"""FSDP2 gathers and reduces on streams of its own, beside the manager's.

Two ranks talk over NCCL where there are two GPUs. Otherwise they share one, and talk over gloo.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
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


def assert_the_ranks_exchanged_gradients(history):
    """Each has its own batches, and so its own loss, but they clip by one norm."""
    both = [None, None]
    dist.all_gather_object(both, (history[0].item(), history[-1].item()))
    (first_loss, first_norm), (second_loss, second_norm) = both
    assert first_loss != second_loss and first_norm == second_norm


def assert_matches_plain_fsdp(managed_first, dtype, **loop):
    make_repeatable()
    device, mesh = torch.device("cuda", torch.cuda.current_device()), init_device_mesh("cuda", (2,))

    def shard(model):
        return sharded.shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))

    torch.manual_seed(1)
    expected = run(shard(sharded.Tied()), **loop)
    assert_the_ranks_exchanged_gradients(expected[0])
    torch.manual_seed(1)
    model = sharded.Tied()
    if managed_first:
        manager = torchspill.manage(model, BUDGET, device=device)
        shard(model)
    else:
        manager = torchspill.manage(shard(model), BUDGET)
    assert_same_bits(run(model, **loop), expected)
    assert_paged_within_budget(manager)
    assert not take_faults()


class TestTwoRanks(DistributedTest):
    def test_managed_and_then_sharded(self):
        assert_matches_plain_fsdp(True, None)

    def test_sharded_first_in_mixed_precision_with_accumulation(self):
        assert_matches_plain_fsdp(False, torch.bfloat16, backward_calls=2, sync=False)
