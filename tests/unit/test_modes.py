"""Autocast and inference mode, which change the ops that a paged tensor sees."""

import pytest
import torch
from torch import nn

import torchspill

from support import assert_same_bits, evict_all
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
