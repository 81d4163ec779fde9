"""LoRA on weights that other libraries have quantized."""

import contextlib

import peft
import pytest
import torch
import transformers
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import torchspill

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.models import Language
from support.training import train


def by_bitsandbytes(folder, **options):
    config = transformers.BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **options)
    net = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    return net, net.model.layers[0].mlp.up_proj.weight


def saved_by_bitsandbytes(folder):
    if not (saved := folder / "nf4").exists():
        by_bitsandbytes(folder, load_in_4bit=True)[0].save_pretrained(saved)
    net = transformers.AutoModelForCausalLM.from_pretrained(saved, device_map="cpu")
    return net, net.model.layers[0].mlp.up_proj.weight


def by_torchao(folder):
    quantize_(net := transformers.AutoModelForCausalLM.from_pretrained(folder), Int8WeightOnlyConfig())
    return net, net.model.layers[0].mlp.up_proj.weight.qdata


def by_quanto(folder):
    config = transformers.QuantoConfig(weights="int8")
    net = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    return net, net.model.layers[0].mlp.up_proj.weight._data


LOADERS = {
    "nf4": lambda folder: by_bitsandbytes(folder, load_in_4bit=True),
    "nested": lambda folder: by_bitsandbytes(folder, load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "saved": saved_by_bitsandbytes,
    "int8": lambda folder: by_bitsandbytes(folder, load_in_8bit=True),
    "torchao": by_torchao,
    "quanto": by_quanto,
}


@pytest.mark.parametrize("name", LOADERS)
def test_they_are_paged_and_give_their_plain_bits(name, tmp_path):
    (model := Language("llama", hidden_size=256, intermediate_size=512)).net.save_pretrained(tmp_path)
    results, written = [], []
    for manager in (None, torchspill.Manager("1MiB")):
        with manager.init() if manager else contextlib.nullcontext():
            net, packed = LOADERS[name](tmp_path)
        torch.manual_seed(1)
        model.net = peft.get_peft_model(net, peft.LoraConfig(r=1, target_modules=["q_proj"])).train()
        model.loss = lambda: model(torch.randint(3, 90, (1, 2)))
        note = manager and (lambda manager=manager: written.append(manager.stats().bytes_written))
        results.append([train(model, after_step=note), peft.get_peft_model_state_dict(model.net)])
    assert_same_bits(*results)
    assert_paged_within_budget(manager)
    assert is_paged(packed) and "not paged" not in manager.report().partition("disk")[2]
    if name != "torchao":  # It saves each weight's float copy for the backward pass, and those spill.
        assert written[-1] - written[-2] < manager.stats().managed_bytes["parameter"] / 4
