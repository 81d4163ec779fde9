"""Small activations are paged together, and small transfers leave together."""

import os

import pytest
import torch
from torch import nn

import torchspill

from support import KIB, assert_same_bits, evict_all, inside
from support.training import assert_matches, train

DEPTH = 120


class Deep(nn.Module):
    """Saves activations of several small sizes and dtypes, as views too: over 2 MiB in all."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(40, 40) for _ in range(DEPTH))
        self.kept = []

    def forward(self, hidden):
        for index, layer in enumerate(self.layers):
            update = layer(hidden).tanh()
            if index % 10 == 0:
                self.kept.append(update.detach())
            odd = update.double()[1:, 1::2].sin().float().mean()
            hidden = hidden + (update.t().cos().t() * odd).relu()
        return hidden

    def loss(self):
        self.kept.clear()
        return self(torch.randn(33, 40)).square().mean()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("checksums", [False, True])
def test_training(checksums, monkeypatch):
    inside.poison_freed_ram(monkeypatch)
    assert_matches(Deep, lambda model: train(model, "adamw-fused", steps=2), "1MiB", checksums=checksums)


def test_a_write_through_an_alias_is_seen_as_in_plain_pytorch():
    def program(model):
        loss = model.loss()
        for activation in model.kept:
            activation.data.mul_(0.5)
        loss.backward(retain_graph=True)
        first = torch.autograd.grad(loss, model.layers[3].weight, create_graph=True)[0]
        first.square().sum().backward()
        return gradients(model)

    assert_matches(Deep, program, "1MiB")


@pytest.mark.parametrize("between", [evict_all, torchspill.Manager.close])
def test_a_graph_outlives(between):
    results = []
    for is_managed in (False, True):
        torch.manual_seed(0)
        model = Deep()
        manager = is_managed and torchspill.manage(model, "1MiB")
        x = torch.randn(33, 40, requires_grad=True)
        loss = model.requires_grad_(False)(x).sum()
        if manager:
            assert manager.stats().bytes_written > 1024 * KIB
            between(manager)
        results.append(torch.autograd.grad(loss, x))
    assert_same_bits(*results)


def test_they_are_counted_and_go_with_their_graph():
    model = Deep()
    manager = torchspill.manage(model, "1MiB")
    loss = model.loss()
    assert manager.stats().managed_bytes["activation"] >= DEPTH * 33 * 40 * 16
    del loss
    assert manager.stats().managed_bytes["activation"] == 0


def test_a_small_graph_that_is_kept_does_not_keep_its_bundle():
    class WithAMetric(Deep):
        def forward(self, hidden):
            self.metrics.append((self.probe * 3).sin().sum())
            return super().forward(hidden)

    model = WithAMetric()
    model.probe, model.metrics = torch.randn(1024, requires_grad=True), []
    manager = torchspill.manage(model, "1MiB")
    train(model, "sgd", steps=4)
    assert manager.stats().managed_bytes["activation"] <= 3 * 4 * KIB + 64 * KIB
    for metric in model.metrics:
        assert_same_bits(torch.autograd.grad(metric, model.probe)[0], (model.probe * 3).cos() * 3)


def test_a_bundle_is_a_few_compute_steps():
    model = Deep().requires_grad_(False)
    manager = torchspill.manage(model, "1MiB")
    model(torch.randn(33, 40, requires_grad=True)).sum().backward()
    before = manager.stats().compute_steps
    model(torch.randn(33, 40, requires_grad=True)).sum().backward()
    # Each layer has two products, and saves three activations, which alone would take three steps each.
    assert manager.stats().compute_steps - before < 5 * DEPTH


def test_neighbours_share_a_system_call_that_may_stop_anywhere(monkeypatch):
    together = inside.shorten_joined_transfers(monkeypatch, 3 * os.sysconf("SC_PAGE_SIZE"))
    assert_matches(Deep, lambda model: train(model, "sgd", steps=2), "1MiB")
    assert together["read"] and together["write"]
