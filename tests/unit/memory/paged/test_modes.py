"""Autocast and inference mode, which change the ops that a paged tensor sees."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import BaseTorchDispatchMode

import torchspill

from support import assert_same_bits, evict_all, paged
from support.models import MODELS


def test_autocasts_cached_casts_are_paged():
    model = MODELS["llama"]()
    manager = torchspill.manage(model, budget="128KiB")
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        model.loss()
        assert manager.stats().managed_bytes["temporary"] > 200_000
    assert manager.stats().managed_bytes["temporary"] == 0


@pytest.mark.parametrize("autocast", [False, True])
def test_composite_ops_under_inference_mode(autocast, manager):
    layer, x = nn.Linear(96, 96), torch.randn(3, 5, 96).transpose(0, 1)

    def run():
        with torch.inference_mode(), torch.autocast("cpu", enabled=autocast):
            return layer(x), torch.einsum("abk,nk->abn", x, layer.weight), torch.inner(x, layer.weight)

    expected = run()
    manager.manage(layer)
    evict_all(manager)
    assert_same_bits(run(), expected)


def test_smoothed_cross_entropy_with_paged_class_weights(manager):
    weights = torch.rand(20_000)
    wrapper = paged(manager, weights)
    for _ in range(20):
        logits, targets = torch.randn(40, 20_000), torch.randint(20_000, (40,))
        targets[::3] = -100
        losses = (
            nn.functional.cross_entropy(logits, targets, w, label_smoothing=0.1) for w in (wrapper, weights)
        )
        assert_same_bits(*losses)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_manager_leaves_other_products_alone(manager):
    x, weight, mask = torch.randn(3, 4, 5), torch.randn(1, 5, 2), torch.tensor([True, False, True])
    compiled = torch.compile(lambda: x[mask] @ weight, fullgraph=True, backend="eager")
    assert_same_bits(compiled(), x[mask] @ weight)
    nested = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 3)])
    with BaseTorchDispatchMode():
        assert [part.sum() for part in (nested @ nested).unbind()] == [8, 27]
