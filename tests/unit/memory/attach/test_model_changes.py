"""A model's weights are rebound, cast, pruned, loaded or copied in the middle of a run."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

from support import is_paged
from support.models import MLP
from support.training import assert_matches, train


def between_steps(change):
    """A program that trains, applies ``change(model)`` and trains on."""

    def program(model):
        history = train(model, steps=1)
        with torch.no_grad():
            outcome = change(model)
        return history, train(model, steps=2), outcome

    return program


def rebind_data(model):
    model[0].weight.data = torch.randn(96, 96) / 10
    model[2].weight.data = model[2].weight.data * 0.5
    model[4].weight.data = model[6].weight.data


def rebind_by_set(model):
    model[0].weight.set_(torch.randn(96, 96) / 10)
    model[2].weight.set_(model[4].weight.clone())
    model[6].weight.set_(torch.randn(10_000).untyped_storage(), 16, (96, 96), (96, 1))


def transpose_in_place(model):
    model[0].weight.t_()
    model[2].bias.unsqueeze_(0).squeeze_(0)


def cast(model):
    model.to(torch.bfloat16).double()


def prune_in_place(model):
    for layer in list(model)[::2]:
        layer.weight[layer.weight.abs() < 0.03] = 0
        layer.weight.data[:, 3].zero_()


def prune_with_torch(model):
    prune.l1_unstructured(model[2], "weight", 0.5)
    prune.remove(model[2], "weight")


def load_weights(model):
    model.load_state_dict(MLP().state_dict())


def assign_weights(model):
    model.held_by_the_user = MLP().state_dict()
    model.load_state_dict(model.held_by_the_user, assign=True)


def add_adapter(model):
    model[0] = nn.Sequential(model[0], nn.Linear(96, 96))
    model[2].weight = nn.Parameter(torch.randn(96, 96) / 10)


def write_through_state_dict(model):
    for tensor in model.state_dict().values():
        tensor.mul_(0.9)


@pytest.mark.parametrize(
    "change",
    [
        *(rebind_data, rebind_by_set, transpose_in_place, cast, prune_in_place, prune_with_torch),
        *(load_weights, assign_weights, add_adapter, write_through_state_dict),
    ],
)
def test_changes_mid_run_hold_and_stay_paged(change):
    model, manager = assert_matches(MLP, between_steps(change), budget="256KiB")
    assert all(map(is_paged, model.parameters()))
    assert manager.stats().managed_bytes["parameter"] >= 5 * 96 * 96 * 4


def test_ema_copy():
    def program(model):
        ema = copy.deepcopy(model)
        averaged = optim.swa_utils.AveragedModel(
            model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9)
        )

        def update():
            averaged.update_parameters(model)
            for average, current in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
                average.lerp_(current, 0.1)

        return train(model, after_step=update), ema.state_dict(), averaged.state_dict(), train(ema)

    assert_matches(MLP, program)


def test_optimizer_state_is_paged_after_it_is_loaded():
    source = MLP()
    trained = optim.AdamW(source.parameters())
    train(source, [trained])

    def program(model):
        model.optimizer = optim.AdamW(model.parameters())
        checkpoint = copy.deepcopy(trained.state_dict())
        model.optimizer.load_state_dict(checkpoint)
        history = train(model, [model.optimizer])
        model.paged = [is_paged(state["exp_avg"]) for state in model.optimizer.state.values()]
        return history

    model, _ = assert_matches(MLP, program)
    assert len(model.paged) == 12 and all(model.paged)
