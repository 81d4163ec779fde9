"""What was hooked to a parameter's gradient accumulator before ``manage`` or ``close`` goes on running."""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.distributed.optim import _apply_optimizer_in_backward

import torchspill

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.models import MLP
from support.training import assert_matches


def optimizer_in_backward(model, log):
    _apply_optimizer_in_backward(torch.optim.AdamW, model.parameters(), {"lr": 0.01})


def hooks_in_order(model, log):
    model.nodes = [p.expand_as(p).grad_fn.next_functions[0][0] for p in model.parameters()]
    for index, node in enumerate(model.nodes):
        node.register_prehook(lambda gradients: (gradients[0] * 2,))
        node.register_prehook(lambda gradients: log.append(gradients[0].sum()))
        node.register_hook(lambda _, gradients, index=index: log.append((index, gradients[0].sum())))


def through_the_nodes_variable(model, log):
    model.nodes = [get_gradient_edge(p).node for p in model.parameters()]
    for node in model.nodes:

        @torch.no_grad()
        def update(*_, node=node):
            node.variable.sub_(node.variable.grad)
            node.variable.grad = None

        node.register_hook(update)


def when_all_have_arrived(model, log):
    register_multi_grad_hook(
        list(model.parameters()), lambda gradients: log.append([g.sum() for g in gradients])
    )


def while_frozen(model, log):
    hooks_in_order(model, log)
    model.requires_grad_(False)


@pytest.mark.parametrize(
    "hook",
    [optimizer_in_backward, hooks_in_order, through_the_nodes_variable, when_all_have_arrived, while_frozen],
)
def test_hooks_run_as_in_plain_pytorch(hook):
    def run(is_managed):
        torch.manual_seed(0)
        model, log = MLP(), []
        hook(model, log)
        manager = torchspill.manage(model, "192KiB") if is_managed else None
        model.requires_grad_()
        for step in range(4):
            if manager and step == 2:
                assert all(map(is_paged, model.parameters()))
                assert_paged_within_budget(manager)
                manager.close()
            (loss := model.loss()).backward()
            log.append(loss.detach())
        return log, model.state_dict(), [p.grad for p in model.parameters()]

    assert_same_bits(run(True), run(False))


def test_the_old_node_still_takes_and_drops_hooks():
    model, calls = MLP(), []
    node = get_gradient_edge(model[0].weight).node
    node.metadata["owner"] = "me"
    early = node.register_hook(lambda *_: calls.append("early"))
    torchspill.manage(model, "192KiB")
    assert get_gradient_edge(model[0].weight).node.metadata["owner"] == "me"
    model.loss().backward()
    early.remove()
    node.register_hook(lambda *_: calls.append("late"))
    model.loss().backward()
    del node  # Its hooks go with it, as they do in plain PyTorch.
    model.loss().backward()
    assert calls == ["early", "late"]


def test_a_layer_that_joins_with_its_optimizer_hooked_is_paged():
    def program(model):
        late = torch.nn.Linear(96, 96)
        optimizer_in_backward(late, [])
        model.append(late)
        for _ in range(3):
            model.loss().backward()

    assert all(map(is_paged, assert_matches(MLP, program)[0].parameters()))
