"""A paged parameter is still the object that it was, of whatever kind."""

import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import torchspill

from support import is_paged
from support.models import MLP
from support.training import assert_matches, train


def test_identity_attributes_hooks_and_weak_references_are_kept():
    model, calls = MLP(), []
    weight = model[0].weight
    weight.tag, reference = "decay", weakref.ref(weight)
    early = weight.register_hook(lambda gradient: calls.append("earlier"))
    weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("accumulated"))
    manager = torchspill.manage(model, budget="128KiB")
    weight.register_hook(lambda gradient: calls.append("later"))
    model.loss().backward()
    assert calls == ["earlier", "later", "accumulated"]
    assert model[0].weight is weight is reference() and weight.tag == "decay" and is_paged(weight)
    early.remove()
    manager.close()
    model.loss().backward()
    assert calls[3:] == ["later", "accumulated"]


def test_a_parameter_subclass_keeps_its_methods():
    class Tagged(nn.Parameter):
        def tag(self):
            return "mine"

    model = nn.ParameterList([Tagged(torch.ones(2000))])
    manager = torchspill.manage(model, budget="128KiB")
    assert is_paged(model[0]) and isinstance(model[0], Tagged) and model[0].tag() == "mine"
    manager.close()
    assert type(model[0]) is Tagged


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated", "ignore:.*share memory with")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_reparametrizations(wrap):
    def build():
        model = MLP()
        wrap(model[2])
        return model

    model, _ = assert_matches(build)
    assert all(map(is_paged, model.parameters()))


def test_lazy_modules():
    def build():
        model = MLP()
        model[0] = nn.LazyLinear(96)
        return model

    model, _ = assert_matches(build)
    assert is_paged(model[0].weight)


def test_a_parameter_made_from_a_paged_one():
    def normalize(model):
        nn.utils.parametrizations.weight_norm(model[0])
        model[2].weight = nn.Parameter(model[2].weight)
        return train(model)

    model, _ = assert_matches(MLP, normalize)
    assert all(map(is_paged, model.parameters()))
    assert not any(isinstance(value, nn.Parameter) for value in model.state_dict().values())


def test_torch_chooses_the_same_foreach_path(manager):
    from torch.optim.optimizer import _foreach_supported_types
    from torch.utils._foreach_utils import _has_foreach_support

    model = MLP()
    manager.manage(model)
    model.loss().backward()
    weight = model[0].weight
    assert type(weight) in _foreach_supported_types
    assert _has_foreach_support([weight.grad], torch.device("cpu"))


@pytest.mark.parametrize("lead", [4, 8, 40])
@pytest.mark.filterwarnings("ignore:A tensor that borrows its memory")
def test_weights_that_are_not_aligned_stay_so(lead):
    def build():
        model = MLP(width=128)
        for layer in list(model)[::2]:
            storage = torch.UntypedStorage(lead + layer.weight.nbytes)[lead:]
            layer.weight.data = torch.empty(0).set_(storage).view(128, 128).copy_(layer.weight.data)
        return model

    def program(model):
        model.loss = partial(model.loss, rows=1)
        return train(model), pickle.loads(pickle.dumps(model[0].weight)), model[2].weight.tolist()

    model, manager = assert_matches(build, program)
    manager.close()
    assert model[0].weight.data_ptr() % 64 == lead
