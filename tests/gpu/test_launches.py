"""Paged training launches plain training's kernels.

Kernels come in the same order and on the same grids, and cuBLAS is given the same shapes, strides and
alignments. Only these may differ:

- A list op (``_foreach_*``, a fused optimizer) is cut into tensors or slices, and may run later. It has the
  same kernels, to the template argument, in any number and on any grid.
- An elementwise op may be cut into slices, and may run later. It has the same kernels, and each further
  launch adds at most one block.
- There may be more fills: of blocks that were never written, and of each piece's scratch or trial operands.
"""

import re
from collections import defaultdict

import pytest
import torch

import torchspill

import stand_in
from devices import DEVICE, THREE_TIERS
from support.models import MODELS
from support.training import OPTIMIZERS, train

KINDS = {
    "list": "multi_tensor_apply_kernel|lpnorm_cleanup",
    "fill": "FillFunctor",
    "elementwise": "elementwise_kernel",
}


def launches_of_two_steps(model, optimizer, autocast):
    """By kind. The first step makes the optimizer's state, and the second follows a schedule."""
    optimizers, by_kind = OPTIMIZERS[optimizer](list(model.parameters())), defaultdict(list)
    torch.manual_seed(2)
    with stand_in.listing_launches() as launches:
        train(model, optimizers, steps=2, autocast=autocast)
        for parameter in model.parameters():  # It runs the update that was put off.
            parameter.tolist()
    for launch in launches:
        kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, launch.name))
        by_kind[next(kinds, "exact")].append(launch)
    return by_kind


def grids_by_name(launches):
    grids = defaultdict(list)
    for launch in launches:
        grids[launch.name].append(launch.sizes[0])
    return grids


@pytest.mark.parametrize(
    ("name", "optimizer", "autocast", "budget"),
    [
        ("llama", "adamw-fused", True, THREE_TIERS),
        ("encoder", "adamw", False, "192KiB"),
        ("resnet", "sgd", False, "192KiB"),
        ("gpt2", "adamw-foreach", True, "auto"),
    ],
    ids=["llama", "encoder", "resnet", "gpt2"],
)
def test_paged_training_launches_plain_trainings_kernels(name, optimizer, autocast, budget):
    plain = launches_of_two_steps(MODELS[name]().to(DEVICE), optimizer, autocast)
    manager = torchspill.manage(model := MODELS[name](), budget, device=DEVICE)
    paged = launches_of_two_steps(model, optimizer, autocast)
    assert bool(manager.stats().bytes_downloaded) == (budget != "auto")

    assert any(launch.alignments for launch in plain["exact"]) and paged["exact"] == plain["exact"]
    assert grids_by_name(paged["list"]).keys() == grids_by_name(plain["list"]).keys() != set()
    assert grids_by_name(paged["fill"]).keys() >= grids_by_name(plain["fill"]).keys()
    pieces, wholes = grids_by_name(paged["elementwise"]), grids_by_name(plain["elementwise"])
    assert pieces.keys() == wholes.keys()
    for kernel, grids in wholes.items():
        assert 0 <= sum(pieces[kernel]) - sum(grids) <= len(pieces[kernel]) - len(grids), kernel
