"""Checkpoints of wrappers, and of optimizers with state of their own making."""

import collections

import pytest
import torch
from torch import optim
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import torchspill
from torchspill import FormatError, TorchspillError, load_checkpoint, save_checkpoint

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.models import MLP
from support.training import train
from support.wrappers import ById, ByPosition, Forgetful, Lookahead, Nested, Pair


def build(make, budget=None, seed=0):
    torch.manual_seed(seed)
    model = MLP(depth=2)
    manager = budget and torchspill.manage(model, budget)
    return model, make(list(model.parameters())), manager


@pytest.mark.parametrize("budget", [None, "256KiB"])
@pytest.mark.parametrize("make", [Lookahead, Forgetful, ById, ByPosition, Pair, Nested])
def test_a_resumed_run_has_the_same_bits(make, budget, tmp_path):
    plain, optimizer, _ = build(make)
    expected = train(plain, [optimizer], 6)
    first, optimizer, _ = build(make, budget)
    history = train(first, [optimizer], 3)
    save_checkpoint(tmp_path, first, optimizer, torch.get_rng_state())
    model, optimizer, manager = build(make, budget, seed=1)
    torch.set_rng_state(load_checkpoint(tmp_path, model, optimizer))
    if budget and isinstance(optimizer, Lookahead):
        assert is_paged(optimizer.slow(model[0].weight))
    history += train(model, [optimizer], 3)
    assert_same_bits((history, model.state_dict()), (expected, plain.state_dict()))
    if budget:
        assert_paged_within_budget(manager)


def test_references_aliases_and_strides_come_back(tmp_path):
    model, optimizer, _ = build(optim.SGD)
    weight, basis, generator = model[0].weight, torch.randn(40, 50).t(), torch.get_rng_state()
    optimizer.state[weight] = {"bases": [basis], "again": basis}
    optimizer.state["shared"] = {(weight, 1): [weight], str(id(weight)): {id(weight)}, "rng": generator}
    optimizer.state["counts"] = collections.defaultdict(int, {weight: 3})
    save_checkpoint(tmp_path, model, optimizer)
    other, optimizer, _ = build(optim.SGD, "256KiB")
    load_checkpoint(tmp_path, other, optimizer)
    weight, shared = other[0].weight, optimizer.state["shared"]
    (loaded,) = optimizer.state[weight]["bases"]
    assert loaded is optimizer.state[weight]["again"] and is_paged(loaded) and loaded.stride() == (1, 50)
    assert shared[weight, 1][0] is weight and shared[str(id(weight))] == {id(weight)}
    assert (optimizer.state["counts"][weight], optimizer.state["counts"]["new"]) == (3, 0)
    assert type(shared["rng"]) is torch.Tensor
    assert_same_bits([loaded, shared["rng"]], [basis, generator])


def test_a_shared_count_does_not_make_the_order_matter(tmp_path):
    model, optimizer, _ = build(optim.AdamW)
    train(model, [optimizer], 1)
    optimizer.state["count"] = 3
    save_checkpoint(tmp_path, model, optimizer)
    other, reordered, _ = build(lambda parameters: optim.AdamW(parameters[::-1]))
    load_checkpoint(tmp_path, other, reordered)
    assert reordered.state["count"] == 3
    assert_same_bits(reordered.state[other[0].weight], optimizer.state[model[0].weight])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_torch_reads_a_wrappers_checkpoint(tmp_path):
    model, optimizer, _ = build(Lookahead)
    train(model, [optimizer], 1)
    save_checkpoint(tmp_path, model, optimizer)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    (described,) = torch.load(tmp_path / "whole.pt", weights_only=True)["optimizers"]
    assert_same_bits(described["whole"]["slow"]["0.weight (object)"]["slow"], optimizer.slow(model[0].weight))


@pytest.mark.parametrize(
    ("saved", "loaded", "match"),
    [
        (Lookahead, optim.AdamW, "Lookahead around AdamW there, and AdamW here"),
        (optim.AdamW, Lookahead, "torch's layout there, and a layout of its own here"),
        (ByPosition, optim.AdamW, "a layout of its own there, and torch's layout here"),
        (ByPosition, lambda parameters: ByPosition(parameters[::-1]), "order matters"),
    ],
)
def test_another_optimizers_is_refused(saved, loaded, match, tmp_path):
    save_checkpoint(tmp_path, *build(saved)[:2])
    model, optimizer, _ = build(loaded, seed=1)
    with pytest.raises(FormatError, match=match):
        load_checkpoint(tmp_path, model, optimizer)
    assert_same_bits(model.state_dict(), build(loaded, seed=1)[0].state_dict())


@pytest.mark.parametrize(
    ("entry", "match"),
    [
        ({torch.ones(3): 1}, r"shape \[3\] that is not a parameter"),
        (collections.defaultdict(lambda: 1), "<lambda>.*torch.save its state_dict"),
        (object(), "a object.*torch.save its state_dict"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(entry, match, tmp_path):
    model, optimizer, _ = build(Lookahead)
    optimizer.state["odd"] = entry
    with pytest.raises(TorchspillError, match=rf"slow\.odd'.*{match}"):
        save_checkpoint(tmp_path, model, optimizer)


def test_a_scheduler_or_a_model_is_no_optimizer(tmp_path):
    model, optimizer, _ = build(optim.SGD)
    for wrong in (optim.lr_scheduler.StepLR(optimizer, 1), model):
        with pytest.raises(TypeError, match=f"not {type(wrong).__name__}"):
            save_checkpoint(tmp_path, model, wrong)
