"""A merge into a quantized weight keeps the tuning, or is refused. Loading still quantizes."""

import copy

import peft
import pytest
import torch
from torch import nn

import torchspill
from torchspill import TorchspillError
from torchspill.nn import quantize_model
from torchspill.quant import quantize

from support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*rounding")
TOKENS = torch.arange(12).view(2, 6)
LINEAR = {"target_modules": ["up", "down"]}
TUNERS = {
    "dora": lambda: peft.LoraConfig(use_dora=True, **LINEAR),
    "dora-embedding": lambda: peft.LoraConfig(use_dora=True, target_modules=["embed"]),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["down"], **LINEAR),
    "hira": lambda: peft.HiraConfig(**LINEAR),
    "lora": lambda: peft.LoraConfig(**LINEAR),
    "oft": lambda: peft.OFTConfig(**LINEAR),
    "lokr": lambda: peft.LoKrConfig(**LINEAR),
}


def network():
    layers = {"embed": nn.Embedding(16, 256), "up": nn.Linear(256, 256), "down": nn.Linear(256, 8)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def tuned(model, tuner):
    model = peft.get_peft_model(model, TUNERS[tuner]())
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape) / 100)
    return model


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(
    ("format", "managed"), [("q4_0", False), ("int4", True), ("q6_k", True), ("int8", False)]
)
@pytest.mark.parametrize("tuner", TUNERS)
@pytest.mark.sampled(3)
def test_a_merge_is_refused_and_its_advice_keeps_the_tuning(tuner, format, managed, safe):
    quantize_model(model := network(), format)
    if managed:
        torchspill.manage(model, budget="2MiB")
    model = tuned(model, tuner)
    before = model(TOKENS)
    with pytest.raises(
        TorchspillError, match=r"weight of '(up|embed)'.*state dict into an unquantized model"
    ):
        model.merge_and_unload(safe_merge=safe)
    assert_same_bits(model(TOKENS), before)

    dense = peft.get_peft_model(network(), TUNERS[tuner]())
    dense.load_state_dict(model.state_dict())
    torch.testing.assert_close(dense.merge_and_unload()(TOKENS), before, rtol=0, atol=1e-4)


def test_a_format_that_does_not_round_merges_and_unmerges():
    quantize_model(model := network(), "f32")
    model = tuned(model, "dora")
    before, weight = model(TOKENS), model.up.weight.dequantize()
    model.merge_adapter()
    torch.testing.assert_close(model(TOKENS), before, rtol=0, atol=1e-4)
    model.unmerge_adapter()
    torch.testing.assert_close(model.up.weight.dequantize(), weight)


@pytest.mark.parametrize("size", [1e-4, 1e-8])
@pytest.mark.parametrize(
    "merge",
    [
        lambda weight, delta: weight.data.copy_(weight + delta),
        lambda weight, delta: weight.copy_(weight.dequantize() + delta),
        lambda weight, delta: weight.data.copy_((torch.eye(256) + delta) @ weight.data),
    ],
)
def test_a_merge_by_hand_is_not_silent(merge, size):
    quantize_model(model := network(), "q4_0")
    with pytest.warns(UserWarning, match=r"'up'.*loses much of the change.*skip="), torch.no_grad():
        merge(model.up.weight, torch.randn(256, 256) * size)


@pytest.mark.parametrize(
    "surgery",
    [
        torch.randn_like,
        lambda weight: weight * (torch.rand(256, 256) < 0.5),
        lambda weight: (weight + torch.randn(256, 256)) / 2,
        lambda weight: weight.flip(1).roll(1, 1),
        lambda weight: torch.randn(256, 256) * weight.abs().max(),
    ],
)
def test_values_computed_from_a_weight_are_quantized_into_it(surgery):
    quantize_model(model := network(), "q4_0")
    model.up.weight.data.copy_(values := surgery(model.up.weight.data))
    assert_same_bits(model.up.weight.qdata, quantize(values, "q4_0").qdata)


def test_loading_dense_values_still_quantizes():
    original = network()
    quantize_model(model := copy.deepcopy(original), "q4_0")
    weight = model.up.weight

    values = torch.randn(256, 256)
    weight.data.abs().max()
    model(TOKENS)
    weight.data.norm()
    weight.data.copy_(values)
    assert_same_bits(weight.qdata, quantize(values, "q4_0").qdata)

    model = tuned(model, "dora")
    for values in (original.up.weight.detach(), original.up.weight.detach(), torch.randn(256, 256)):
        model(TOKENS)  # DoRA computes with the whole weight.
        model.load_state_dict(model.state_dict() | {"base_model.model.up.base_layer.weight": values})
        assert_same_bits(weight.qdata, quantize(values, "q4_0").qdata)
    model(TOKENS)
    weight.data.copy_(values := torch.randn(256, 256))
    assert_same_bits(weight.qdata, quantize(values, "q4_0").qdata)
