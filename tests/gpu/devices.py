"""The device that the tests run on: a GPU or, under the launcher, the stand-in."""

import contextlib
import gc
import os

import torch
from torch import cuda

import torchspill

from support import assert_paged_within_budget, assert_same_bits
from support.training import OPTIMIZERS, train

IS_STAND_IN = "STAND_IN_LIBRARY" in os.environ
if IS_STAND_IN:
    import stand_in

    stand_in.compute_values()
DEVICE = torch.device("cuda", 0)
THREE_TIERS = {"cuda": "192KiB", "cpu": "128KiB"}


def assert_matches(build, program=train, budget=THREE_TIERS, check=assert_paged_within_budget, **options):
    """``program(model)`` gives the same results and weights, plain and paged. Returns model and manager."""
    torch.manual_seed(1)
    plain = build().to(DEVICE)
    expected = program(plain)
    torch.manual_seed(1)
    model = build()
    manager = torchspill.manage(model, budget, device=DEVICE, **options)
    actual = program(model)
    check(manager)
    assert_same_bits(actual, expected)
    assert_same_bits(model.state_dict(), plain.state_dict())
    return model, manager


def make_repeatable(warn_only=False):
    """Otherwise plain PyTorch does not give the same bits twice."""
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.utils.deterministic.fill_uninitialized_memory = False


def take_faults():
    """Those that the stand-in has found since the last call."""
    gc.collect()
    cuda.synchronize()
    return stand_in.take_faults() if IS_STAND_IN else set()


def train_on_several_streams(model):
    optimizers, history, main = OPTIMIZERS["adamw-fused"](model.parameters()), [], cuda.current_stream()
    for stream in (main, main, cuda.Stream(), cuda.Stream()):
        stream.wait_stream(main)
        with cuda.stream(stream):
            history += [value.cpu() for value in train(model, optimizers, steps=1)]
        main.wait_stream(stream)
    return history, [parameter.tolist() for parameter in model.parameters()]


def _take_workspaces():
    """One for this thread, and one for autograd's."""
    square = torch.ones(8, 8, device=DEVICE, requires_grad=True)
    torch.addmm(square[0], square, square).sum().backward()


@contextlib.contextmanager
def room_for(nbytes):
    """Leaves the device only this much more memory."""
    gc.collect()
    # Each stream that earlier tests used has one, and margins go by all that the process has.
    torch._C._cuda_clearCublasWorkspaces()
    cuda.empty_cache()
    _take_workspaces()
    cuda.set_per_process_memory_fraction((cuda.memory_reserved() + nbytes) / cuda.mem_get_info()[1])
    try:
        yield
    finally:
        cuda.set_per_process_memory_fraction(1.0)
