"""Checkpoints and state dicts with packed experts, and from a release that left them dense."""

import copy
import json

import pytest
import torch

import torchspill
from torchspill import FormatError, load_checkpoint, save_checkpoint
from torchspill.nn import quantize_model
from torchspill.quant import QTensor, load_safetensors

from support import ROOT, assert_same_bits, is_paged
from support.mixtures import Routed

EARLIER, TOKENS = ROOT / "tests" / "stored" / "dense-experts-1", torch.arange(7)
LOSSES = json.loads((EARLIER / "next-losses.json").read_text())


def quantized(budget=None, **sizes):
    quantize_model(model := Routed(count=2, **sizes), "q4_0")
    if budget:
        torchspill.manage(model, budget)
    return model


def optimizer_of(model, only_trainable=True):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad or not only_trainable], lr=1)


@pytest.mark.filterwarnings("error")
def test_packed_stacks_read_back(tmp_path):
    save_checkpoint(tmp_path, source := quantized("64KiB"))
    load_checkpoint(tmp_path, model := quantized("64KiB"))
    assert_same_bits(model.experts.up_proj.qdata, source.experts.up_proj.qdata)
    assert_same_bits(model(TOKENS), source(TOKENS))


@pytest.mark.parametrize("budget", [None, "96KiB"])
def test_an_earlier_run_goes_on_training_its_dense_experts(budget):
    optimizer, losses = optimizer_of(model := quantized(budget)), []
    with pytest.warns(UserWarning, match="saved unquantized.*2, such as 'experts.up_proj'"):
        load_checkpoint(EARLIER / "checkpoint", model, optimizer)
    assert is_paged(model.experts.up_proj) == bool(budget) and isinstance(model.head.weight, QTensor)
    for _ in LOSSES:
        optimizer.zero_grad()
        (loss := model(TOKENS)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == pytest.approx(LOSSES, rel=1e-4)


@pytest.mark.filterwarnings("ignore:Experts that were saved")
def test_an_optimizer_of_every_parameter_gets_the_dense_ones_and_frozen_ones_stay_so(tmp_path):
    quantize_model(source := Routed(count=2), "q4_0", skip="experts")
    source.experts.down_proj.requires_grad_(False)
    save_checkpoint(tmp_path, source, optimizer_of(source, only_trainable=False))
    optimizer = optimizer_of(model := quantized(), only_trainable=False)
    model.experts.down_proj.requires_grad_(False)
    load_checkpoint(tmp_path, model, optimizer)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert [p.requires_grad for p in model.experts.parameters()] == [True, False]
    assert_same_bits(model.state_dict(), source.state_dict())


def test_a_checkpoint_that_is_refused_leaves_the_stacks_packed():
    optimizer = optimizer_of(model := quantized(rows=8))
    before = [*model.parameters(), *optimizer.param_groups[0]["params"]]
    with pytest.raises(FormatError, match="Nothing was changed"):
        load_checkpoint(EARLIER / "checkpoint", model, optimizer)
    assert list(map(id, [*model.parameters(), *optimizer.param_groups[0]["params"]])) == list(map(id, before))


@pytest.mark.parametrize("budget", [None, "96KiB"])
def test_an_earlier_file_is_not_rounded(budget):
    state, model = load_safetensors(EARLIER / "model.safetensors"), copy.deepcopy(quantized(budget))
    with pytest.warns(UserWarning, match="saved unquantized"):
        model.load_state_dict(state)
    assert_same_bits(model.experts.down_proj, state["experts.down_proj"])
    assert model(TOKENS).item() == pytest.approx(LOSSES[0], rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_an_unquantized_models_state_dict_is_quantized():
    (model := quantized()).load_state_dict((source := Routed(count=2)).state_dict())
    quantize_model(source, "q4_0")
    assert_same_bits(model.experts.up_proj.qdata, source.experts.up_proj.qdata)
