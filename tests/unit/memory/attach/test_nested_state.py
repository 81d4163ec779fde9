"""Optimizer state is paged wherever the optimizer keeps it."""

import dataclasses
from collections import deque, namedtuple
from types import SimpleNamespace

import pytest
import torch

from support import is_paged
from support.models import MLP
from support.training import assert_matches, train

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Slotted:
    left: torch.Tensor
    right: torch.Tensor


def cyclic(left, right):
    nest = SimpleNamespace(sides=[left, right])
    nest.itself = nest
    return nest


# How to keep two tensors, and how to find them again.
NESTS = {
    "list": (lambda *sides: list(sides), list),
    "namedtuple": (Pair, list),
    "deque": (lambda *sides: deque(sides), list),
    "dict of lists": (lambda left, right: {"a": [[left]], 2: (right,)}, lambda n: [n["a"][0][0], n[2][0]]),
    "object": (cyclic, lambda nest: nest.sides),
    "slots": (Slotted, lambda nest: [nest.left, nest.right]),
}
TABLES = {
    "state": lambda optimizer, parameter: (optimizer.state[parameter], "sides"),
    "attribute": lambda optimizer, parameter: (optimizer.table, parameter),
    "group": lambda optimizer, parameter: (optimizer.param_groups[0], str(id(parameter))),
    "by name": lambda optimizer, parameter: (optimizer.state["all"], id(parameter)),
}


class Preconditioned(torch.optim.Optimizer):
    def __init__(self, parameters, nest, table):
        super().__init__(parameters, {})
        self.table, (self.keep, self.find), self.place = {}, NESTS[nest], TABLES[table]

    def sides(self, parameter):
        table, key = self.place(self, parameter)
        if key not in table:
            table[key] = self.keep(torch.eye(96), torch.eye(96))
        return self.find(table[key])

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            left, right = self.sides(parameter)
            left.lerp_(parameter.grad @ parameter.grad.T, 0.1)
            right.lerp_(parameter.grad.T @ parameter.grad, 0.1)
            parameter.sub_(left @ parameter.grad @ right)


@pytest.mark.parametrize(
    ("nest", "table"),
    [*((nest, "state") for nest in NESTS), *(("list", table) for table in list(TABLES)[1:])],
)
def test_it_is_paged_and_exact(nest, table):
    def program(model):
        weights = [layer.weight for layer in list(model)[::2]]
        model.optimizer = Preconditioned(weights, nest, table)
        return train(model, [model.optimizer]), [model.optimizer.sides(weight) for weight in weights]

    model, manager = assert_matches(lambda: MLP(depth=3), program, "256KiB")
    assert all(is_paged(side) for layer in list(model)[::2] for side in model.optimizer.sides(layer.weight))
    assert manager.stats().managed_bytes["optimizer state"] == 6 * 96 * 96 * 4
