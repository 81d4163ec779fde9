"""Runs one program twice, plain and paged, and compares the bits."""

import torch
from torch import optim

import torchspill

from . import assert_paged_within_budget, assert_same_bits


def _muon(parameters):
    matrices = [p for p in parameters if p.dim() == 2]
    others = [p for p in parameters if p.dim() != 2]
    return [optim.Muon(matrices, lr=1e-2), *([optim.AdamW(others)] if others else [])]


OPTIMIZERS = {
    "adamw": lambda parameters: [optim.AdamW(parameters, lr=1e-2)],
    "adamw-foreach": lambda parameters: [optim.AdamW(parameters, lr=1e-2, foreach=True)],
    "adamw-fused": lambda parameters: [optim.AdamW(parameters, lr=1e-2, fused=True)],
    "sgd": lambda parameters: [optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)],
    "adafactor": lambda parameters: [optim.Adafactor(parameters)],
    "adafactor-foreach": lambda parameters: [optim.Adafactor(parameters, foreach=True)],
    "muon": _muon,
}


def train(model, optimizers="adamw", steps=3, backward_calls=1, autocast=False, after_step=None):
    """The losses and the gradient norms."""
    if isinstance(optimizers, str):
        optimizers = OPTIMIZERS[optimizers](list(model.parameters()))
    history = []
    for _ in range(steps):
        for _ in range(backward_calls):
            with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
                loss = model.loss() / backward_calls
            loss.backward()
            history.append(loss.detach())
        history.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if after_step:
            after_step()
    assert all(value.isfinite() for value in history)
    return history


def assert_matches(build, program=train, budget="192KiB", **options):
    """``program(model)`` gives the same results and weights, plain and paged. Returns model and manager."""
    torch.manual_seed(1)
    plain = build()
    expected = program(plain)
    torch.manual_seed(1)
    model = build()
    manager = torchspill.manage(model, budget=budget, **options)
    actual = program(model)
    assert_paged_within_budget(manager)
    assert_same_bits(actual, expected)
    assert_same_bits(model.state_dict(), plain.state_dict())
    return model, manager
