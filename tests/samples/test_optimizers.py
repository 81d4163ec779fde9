"""Each of PyTorch's optimizers, with each of its sample options, gives plain PyTorch's bits."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.common_optimizers import (
    _get_optim_inputs_including_global_cliquey_kwargs as inputs_with_each_kernel,
)
from torch.testing._internal.common_optimizers import optim_db

from comparing import Paged
from support import THOROUGH, assert_paged_within_budget

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]


class Matrices(nn.Module):
    """The first is several blocks, so that its updates are sliced."""

    def __init__(self, dtype):
        super().__init__()
        self.all = nn.ParameterList(
            torch.randn(shape, dtype=dtype) for shape in [(67, 101), (31, 37), (2, 3)]
        )

    def forward(self):
        return sum(matrix.sin().abs().square().mean() for matrix in self.all)


def _program(info, options, dtype):
    def run(side):
        model = Matrices(dtype)
        side.manage(model)
        optimizer = info.optim_cls(model.parameters(), **copy.deepcopy(options))

        def closure():
            optimizer.zero_grad()
            (loss := model()).backward()
            for matrix in model.all if info.only_supports_sparse_grads else ():
                matrix.grad = matrix.grad.to_sparse()
            side.evict()
            return loss

        return (
            [optimizer.step(closure) for _ in range(3)],
            model.state_dict(),
            optimizer.state_dict()["state"],
        )

    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", optim_db, ids=lambda info: info.name)
def test_optimizer(info, judge):
    # L-BFGS needs two of its flat vectors whole.
    judge.sides = [Paged("512KiB" if info.step_requires_closure else "256KiB"), judge.sides[1]]
    for dtype in DTYPES if THOROUGH else DTYPES[:1]:
        samples = inputs_with_each_kernel("cpu", dtype, info, skip=("differentiable",))
        for sample in judge.some(samples, 4):
            judge.compare(f"{dtype}, {sample.kwargs}", _program(info, sample.kwargs, dtype))
    judge.conclude()
    assert_paged_within_budget(judge.sides[0].manager)
