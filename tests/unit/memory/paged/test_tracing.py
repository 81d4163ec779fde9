"""Tracers, and ops that compile a function, see a paged tensor as they would an ordinary one."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torchspill

from support import assert_same_bits, evict_all, paged, python, result_of
from support.models import MLP
from support.training import assert_matches, train

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_reads_a_weight_as_it_is_now(compiled):
    attend = torch.compile(flex_attention, backend="aot_eager") if compiled else flex_attention

    def program(model):
        def score(value, batch, head, row, column):
            return value + model[0].weight[row, column]

        @torch.no_grad()
        def evaluate():
            outputs.append(attend(x, x, x, score))

        outputs, x = [], torch.randn(1, 2, 32, 16)
        return train(model, steps=2, after_step=evaluate), outputs

    assert_matches(MLP, program)


@pytest.mark.thorough
def test_a_block_mask_reads_a_weight():
    @torch.no_grad()
    def program(model):
        x, weight = model(torch.randn(1, 2, 96, 96)), model[2].weight.detach()
        mask = create_block_mask(lambda b, h, i, j: (weight[i, j] > 0) | (i == j), 1, 1, 96, 96, "cpu")
        return flex_attention(x, x, x, block_mask=mask)

    assert_matches(MLP, program)


def test_a_model_that_branches_with_cond_trains():
    class Branching(MLP):
        def forward(self, x):
            left, right = self[0].weight, self[2].weight
            x = torch.cond(x.sum() > 0, lambda x, w: x @ left @ w, lambda x, w: x @ w.T, (x, right))
            return super().forward(x)

    assert_matches(lambda: Branching(depth=3), lambda model: train(model, steps=2))


def test_a_branch_that_changes_a_weight_does_so_or_says_that_it_cannot(manager):
    weight = paged(manager, torch.zeros(2000))
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"sees only a copy|mutat"):
        torch.cond(torch.tensor(True), lambda: weight.add_(1).sum(), lambda: weight.sum())
    assert not weight.any()


@pytest.mark.thorough
def test_the_compiler_may_be_imported_after_the_manager_is_made():
    program = """
        import json, torchspill
        model = torch.nn.Linear(64, 64)
        manager, bias = torchspill.manage(model, "256KiB"), torch.tensor(model.weight.tolist())
        assert "torch._dynamo" not in sys.modules
        from torch.nn.attention.flex_attention import flex_attention
        x = torch.randn(1, 1, 8, 16)
        with torch.no_grad():
            pair = [flex_attention(x, x, x, lambda s, b, h, i, j: s + w[i, j]) for w in (model.weight, bias)]
        print(json.dumps(torch.equal(*pair)))
    """
    assert result_of(python(program))


def test_make_fx_records_the_same_graph_which_follows_the_weights():
    def program(model):
        def step(x):
            model(x).square().sum().backward()
            return [parameter.grad * 2 for parameter in model.parameters()]

        graph = make_fx(step)(torch.randn(32, 96))
        model.zero_grad()
        train(model, steps=1)
        return graph.code, graph(torch.randn(32, 96))

    assert_matches(MLP, program)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_takes_paged_inputs(mode, manager):
    def product(weight, x):
        return nn.functional.linear(x, weight * 2).prod()

    graph = make_fx(product, tracing_mode=mode)(paged(manager, torch.ones(40, 40)), torch.ones(40))
    weight, x = torch.randn(40, 40), torch.randn(40)
    assert_same_bits(graph(weight, x), product(weight, x))


def test_fake_tensor_mode_does_to_it_what_it_does_to_any_real_tensor(manager):
    tensors = [torch.ones(5000), paged(manager, torch.ones(5000))]
    evict_all(manager)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for tensor in tensors:
            assert (tensor.add_(1).copy_(torch.empty(5000)) + 1).shape == (5000,)
    assert_same_bits(*tensors)


def test_random_integers_like_a_weight_need_no_room_for_it():
    manager, results = torchspill.Manager("64KiB"), []
    for tensor in (torch.ones(50_000), paged(manager, torch.ones(50_000))):
        torch.manual_seed(0)
        results.append([torch.randint_like(tensor, 5), torch.randint_like(tensor, 2, 9, dtype=torch.int8)])
    assert_same_bits(*results)
