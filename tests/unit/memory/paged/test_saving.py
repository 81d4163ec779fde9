"""What stock savers write from a managed model."""

import copy

import pytest
import safetensors.torch
import torch

import torchspill

from support import assert_same_bits, is_paged, python, result_of
from support.models import MLP, MODELS
from support.training import assert_matches, train

LOAD_WITHOUT_TORCHSPILL = """
    import json, safetensors.torch, torch, transformers
    sys.modules["torchspill"] = None
    folder = sys.argv[1]
    expected = torch.load(f"{folder}/expected.pt")
    by_torch = torch.load(f"{folder}/state.pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/pretrained")
    loaded = [by_torch, model.state_dict(), safetensors.torch.load_file(f"{folder}/clones.safetensors")]
    loaded.append(torch.load(f"{folder}/whole.pt", weights_only=False).state_dict())
    head, embedding = "lm_head.weight", "transformer.wte.weight"
    print(json.dumps({
        "equal": [all(torch.equal(each[name], value) for name, value in expected.items()) for each in loaded],
        "tied": [each[head].data_ptr() == each[embedding].data_ptr() for each in loaded],
    }))
"""


def test_saved_files_load_without_torchspill(tmp_path):
    def program(model):
        history = train(model)
        if not is_paged(model.net.lm_head.weight):
            torch.save(model.net.state_dict(), tmp_path / "expected.pt")
        return history

    model = assert_matches(MODELS["gpt2"], program)[0].net
    torch.save(model.state_dict(), tmp_path / "state.pt")
    torch.save(model, tmp_path / "whole.pt")
    model.save_pretrained(tmp_path / "pretrained")
    clones = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(clones, tmp_path / "clones.safetensors")
    assert result_of(python(LOAD_WITHOUT_TORCHSPILL, tmp_path)) == {
        "equal": [True] * 4,
        "tied": [True, True, False, True],
    }
    assert all(map(is_paged, model.parameters()))


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_each_save_has_the_values_of_its_moment(name, tmp_path):
    def program(model):
        def save():
            safetensors.torch.save_model(model, tmp_path / "model.safetensors")
            saved.append(copy.deepcopy(safetensors.torch.load_file(tmp_path / "model.safetensors")))

        saved, model.held = [], model.state_dict()
        return train(model, after_step=save), saved

    assert_matches(MODELS[name], program)


def test_optimizer_state_saves_and_resumes(tmp_path):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        history = train(model, [optimizer])
        torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
        resumed = torch.optim.AdamW(model.parameters())
        resumed.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
        return history + train(model, [resumed])

    assert_matches(MLP, program)


def test_a_storage_that_a_saver_holds_stays_an_alias():
    model = MLP()
    torchspill.manage(model, budget="128KiB")
    weight = model[0].weight.detach()
    alias = torch.empty(0).set_(weight.untyped_storage()).view(96, 96)
    weight.fill_(1)
    alias.add_(1)
    del alias
    assert is_paged(weight)
    assert_same_bits(weight, torch.full((96, 96), 2.0))
