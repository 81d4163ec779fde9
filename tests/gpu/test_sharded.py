"""FSDP2 gathers and reduces on streams of its own, beside the manager's."""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import torchspill

from devices import DEVICE, forget_faults, process_group
from support import assert_paged_within_budget, assert_same_bits, sharded

BUDGET = {"cuda": "128KiB", "cpu": "64KiB"}


@pytest.fixture(scope="module")
def mesh():
    with process_group() as mesh:
        yield mesh


@pytest.mark.parametrize(
    ("managed_first", "dtype", "loop"),
    [(True, None, {}), (False, torch.bfloat16, {"backward_calls": 2, "sync": False})],
)
def test_it_matches_plain_fsdp(mesh, managed_first, dtype, loop):
    def run(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return sharded.train(model, optimizer, **loop), [p.to_local() for p in model.parameters()]

    def shard(model):
        return sharded.shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))

    torch.manual_seed(1)
    expected = run(shard(sharded.Tied()))
    forget_faults()  # Plain FSDP2 frees gradients early, as it knows when their stream will next allocate.
    torch.manual_seed(1)
    model = sharded.Tied()
    if managed_first:
        manager = torchspill.manage(model, BUDGET, device=DEVICE)
        shard(model)
    else:
        manager = torchspill.manage(shard(model), BUDGET)
    assert_same_bits(run(model), expected)
    assert_paged_within_budget(manager)
