"""With ``checksums=True``, no route gives out bytes that came back from the spill file changed."""

import io
import os

import pytest
import safetensors.torch
import torch

import torchspill
from torchspill import SpillError

from support import assert_same_bits, evict_all, paged
from support.inside import spill_fd
from support.models import MLP
from support.training import assert_matches, train

PAGE = 4096


def damage(manager, offset, change):
    with open(f"/proc/self/fd/{spill_fd(manager)}", "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), change(os.pread(file.fileno(), PAGE, offset)), offset)
        os.fsync(file.fileno())


def flip_a_bit(page):
    return page[:9] + bytes([page[9] ^ 1]) + page[10:]


def zero(page):
    return bytes(len(page))


def resident(tensor, manager):
    with manager.resident(tensor):
        pass


READERS = {
    "op": lambda tensor, manager: tensor.sum(),
    "in place": lambda tensor, manager: tensor.add_(1),
    "tolist": lambda tensor, manager: tensor.tolist(),
    "part": lambda tensor, manager: tensor[1024:1030].tolist(),
    "numpy": lambda tensor, manager: tensor.numpy(),
    "torch.save": lambda tensor, manager: torch.save(tensor, io.BytesIO()),
    "safetensors": lambda tensor, manager: safetensors.torch.save({"tensor": tensor.detach()}),
    "resident": resident,
    "close": lambda tensor, manager: manager.close(),
}


@pytest.mark.parametrize("change", [flip_a_bit, zero])
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_raises_until_the_values_are_replaced(reader, change):
    manager, values = torchspill.Manager("256KiB", checksums=True), torch.randn(10_000)
    tensor = paged(manager, values)
    evict_all(manager)
    damage(manager, PAGE, change)
    for _ in range(2):
        with pytest.raises(SpillError, match=r"parameter '0' came back changed .* last checkpoint"):
            READERS[reader](tensor, manager)
    tensor.copy_(values)
    evict_all(manager)
    assert_same_bits(tensor, values)


@pytest.mark.filterwarnings("ignore:.*budget")
def test_what_went_straight_to_the_disk_is_checked():
    manager, values = torchspill.Manager(100, checksums=True), torch.randn(10_000)
    tensor = paged(manager, values)
    assert tensor.tolist() == values.tolist()
    damage(manager, 2 * PAGE, flip_a_bit)
    with pytest.raises(SpillError, match="changed"):
        tensor.tolist()


def test_training_stops_before_it_uses_a_changed_weight():
    model = MLP().requires_grad_(False)
    model[-2].requires_grad_()
    manager = torchspill.manage(model, "128KiB", checksums=True)
    torch.save(model.state_dict(), io.BytesIO())
    train(model)
    evict_all(manager)
    damage(manager, 0, flip_a_bit)
    with pytest.raises(SpillError, match=r"'0\.weight' came back changed"):
        train(model)


def test_writes_through_an_address_are_no_fault():
    def program(model):
        def halve():
            torch.empty(0).set_(model[0].weight.untyped_storage()).mul_(0.5)

        return train(model, after_step=halve)

    assert_matches(MLP, program, checksums=True)


def test_the_option_is_a_switch():
    with pytest.raises(ValueError, match="checksums must be True or False"):
        torchspill.Manager(checksums="yes")
