"""Graphs, saved activations, and derivatives other than the usual one."""

import pytest
import torch
from torch import nn, optim

import torchspill

from support import assert_same_bits, evict_all
from support.models import MLP
from support.training import assert_matches


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
def test_second_derivatives():
    def program(model):
        model.loss().backward(create_graph=True)
        penalty = sum(parameter.grad.square().sum() for parameter in model.parameters())
        return torch.autograd.grad(penalty, list(model.parameters()))

    assert_matches(MLP, program)


def test_a_retained_graph_runs_twice():
    def program(model):
        loss = model.loss()
        loss.backward(retain_graph=True)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_matches(MLP, program)


class KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gradient):
        ctx.save_for_backward(gradient)
        return (x * gradient).sum()

    @staticmethod
    def backward(ctx, _):
        return ctx.saved_tensors[0], None


@pytest.mark.parametrize("budget", ["1GiB", "1MiB"])
@pytest.mark.parametrize("saved", ["weight", "frozen", "constant", "result", "result that is held"])
@pytest.mark.parametrize("size", [8, 2048, 20_000])
def test_a_saved_tensor_that_is_returned_as_a_gradient_is_not_written_to(size, saved, budget):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(size), requires_grad=saved != "frozen")
            self.ballast = nn.Parameter(torch.ones(1 << 19))
            self.held = []

        def forward(self, x):
            gradient = self.weight
            if saved not in ("weight", "frozen"):
                gradient = torch.randn(size, requires_grad=saved != "constant") * 2
            self.held += [gradient] * ("held" in saved)
            return KnownGradient.apply(x, gradient)

    results = []
    for is_managed in (False, True):
        torch.manual_seed(0)
        model, x, y = Model(), torch.ones(size, requires_grad=True), torch.ones(size, requires_grad=True)
        manager = is_managed and torchspill.manage(model, budget)
        loss = model(x)
        for _ in range(3):
            loss.backward(retain_graph=True)
        model(y).backward()
        results.append([x.grad, y.grad.mul_(10), model.weight, model.held])
    assert_same_bits(results[1], results[0])
    assert bool(manager.stats().bytes_written) == (budget == "1MiB")


class BoxedKnownGradient(KnownGradient):
    """As torch.compile's are. torch 2.11 ignores this."""

    boxed_grads_call = True


def test_a_boxed_backward_that_returns_a_weight():
    model, x = nn.Linear(64, 64), torch.ones(64, requires_grad=True)
    expected = model.bias.detach().clone()
    model.forward = lambda x: BoxedKnownGradient.apply(x, model.bias)
    torchspill.manage(model, "1GiB")
    model(x).backward()
    assert_same_bits([x.grad.mul_(10), model.bias], [expected * 10, expected])


@pytest.mark.parametrize("budget", ["1GiB", "1MiB"])
@pytest.mark.parametrize("layers_after", [0, 80])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_custom_backward_that_writes_to_what_another_op_saved(budget, layers_after, mode):
    """Plain PyTorch raises. A write to a copy harms nothing, so the right gradient will do too."""

    class Scribble(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].mul_(3)
            return gradient

    def forward(x, middle=Scribble.apply):
        x = middle(x.tanh())
        for _ in range(layers_after):
            x = x.sin()
        return x.sum()

    model, x = nn.Linear(1024, 512), torch.randn(2048, requires_grad=True)
    model.forward = forward
    torchspill.manage(model, budget)
    loss, expected = model(x), torch.autograd.grad(forward(x, torch.clone), x)
    try:
        with mode():
            actual = torch.autograd.grad(loss, x)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_same_bits(actual, expected)


def test_function_transforms():
    def program(model):
        def loss(weights, row):
            return torch.func.functional_call(model, weights, (row,)).sum()

        weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, torch.randn(3, 96))

    assert_matches(MLP, program)


def test_sparse_gradients():
    def program(model):
        optimizer = optim.SparseAdam(model.parameters())
        for _ in range(3):
            sum(table(torch.randint(200, (30,))).square().sum() for table in model).backward()
            assert model[0].weight.grad.is_sparse
            optimizer.step()
            optimizer.zero_grad()

    assert_matches(lambda: nn.ModuleList(nn.Embedding(200, 64, sparse=True) for _ in range(4)), program)


def test_a_graph_from_before_manage_is_refused():
    model = MLP()
    loss = model.loss()
    with pytest.warns(UserWarning, match="stay outside the budget"):
        torchspill.manage(model, budget="128KiB")
    with pytest.raises(torchspill.TorchspillError, match="made before"):
        loss.backward()


@pytest.mark.parametrize(
    "modify",
    [
        lambda model, output: output.add_(1),
        lambda model, output: model[2].weight.add_(1),
        lambda model, output: model.state_dict()["2.weight"].add_(1),
        lambda model, output: torch._foreach_add_([model[2].weight], 1),
    ],
)
def test_in_place_modification_is_still_an_error(modify):
    model = MLP()
    torchspill.manage(model, budget="128KiB")
    output = model(torch.randn(32, 96))
    loss = output.sum()
    with torch.no_grad():
        modify(model, output)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_saved_views_of_any_layout_are_paged():
    class Strided(MLP):
        def forward(self, hidden):
            for layer in list(self)[::2]:
                hidden = layer(hidden).tanh()
                hidden = (
                    hidden.t().sin().t()
                    + hidden[:, 1::2].cos().repeat(1, 2)
                    + hidden[:1].expand(32, 96).tan()
                )
            return hidden

    model, manager = assert_matches(Strided)
    loss = model.loss()
    evict_all(manager)
    assert manager.stats().managed_bytes["activation"] >= 12 * 32 * 96 * 4
    assert manager.stats().shared_bytes == 0 and loss.requires_grad


def test_a_learnt_query_is_an_activation_and_need_not_fit():
    class Queries(MLP):
        def forward(self, x):
            query = self[0].bias
            return super().forward(query.repeat(1024, 1) + query.new_ones(1024, 96)) + x.sum()

    assert_matches(Queries)


def test_an_input_that_is_rebound_before_backward():
    def program(model):
        x = torch.randn(32, 96)
        loss = model(x).sum()
        x.data = torch.randn(32, 96)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_matches(MLP, program)
