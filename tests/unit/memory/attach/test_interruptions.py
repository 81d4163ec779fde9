"""Our saved-tensor hooks give way to ``torch.func``, which refuses any."""

import pytest
import torch

from support.models import MLP
from support.training import assert_matches, train


def slope(x):
    return torch.func.grad(lambda x: x.sin().sum())(x)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit, ValueError])
def test_after_a_forward_pass_that_was_cut_short(interruption):
    def interrupt(*_):
        raise interruption

    def program(model):
        with model[4].register_forward_hook(interrupt), pytest.raises(interruption):
            model.loss()
        return slope(torch.randn(2000)), train(model), slope(torch.randn(2000))

    assert_matches(MLP, program)


def test_within_a_forward_pass_whose_later_activations_are_still_paged():
    class Sloped(MLP):
        def forward(self, x):
            return super().forward(slope(x))

    model, manager = assert_matches(Sloped)
    loss = model.loss()
    assert manager.stats().managed_bytes["activation"] >= 6 * 32 * 96 * 4 and loss.requires_grad
