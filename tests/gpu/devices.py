"""The device that the tests run on. TORCHSPILL_SIMULATE=1 picks the simulated one even beside a GPU."""

import contextlib
import gc
import importlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import torchspill

from support import assert_paged_within_budget, assert_same_bits
from support.training import OPTIMIZERS, train

IS_SIMULATED = bool(os.environ.get("TORCHSPILL_SIMULATE")) or not torch.cuda.is_available()
if IS_SIMULATED:
    import simulated

    simulated.install()
DEVICE = torch.device("sim" if IS_SIMULATED else "cuda", 0)
cuda = torch.get_device_module(DEVICE)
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


def forget_faults():
    """Returns those that the simulated device has found since the last call."""
    if not IS_SIMULATED:
        return set()
    gc.collect()
    simulated.streams.synchronize()
    faults, simulated.streams.faults[:] = set(simulated.streams.faults), []
    return faults


def _filling_reduce_scatter():
    """What FSDP2 calls in torch 2.11, whose fake group would leave the output unwritten."""

    def copy(output, input, **_):
        output.copy_(input[: len(output)])

    return mock.patch.object(dist, "reduce_scatter_tensor", copy)


@contextlib.contextmanager
def process_group():
    """One rank on NCCL. On the simulated device, the first of two, whose collectives only copy."""
    if IS_SIMULATED:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
    backend, ranks = ("cpu:fake,sim:fake", 2) if IS_SIMULATED else ("cpu:gloo,cuda:nccl", 1)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        with _filling_reduce_scatter() if IS_SIMULATED else contextlib.nullcontext():
            yield init_device_mesh(DEVICE.type, (ranks,))
    finally:
        dist.destroy_process_group()


def train_on_several_streams(model):
    optimizers, history, main = OPTIMIZERS["adamw-fused"](model.parameters()), [], cuda.current_stream()
    for stream in (main, main, cuda.Stream(), cuda.Stream()):
        stream.wait_stream(main)
        with cuda.stream(stream):
            history += [value.cpu() for value in train(model, optimizers, steps=1)]
        main.wait_stream(stream)
    return history, [parameter.tolist() for parameter in model.parameters()]


@contextlib.contextmanager
def room_for(nbytes):
    """Leaves the device only this much more memory."""
    gc.collect()
    if IS_SIMULATED:
        state = simulated.memory.state
        before, state.capacity = state.capacity, state.used + nbytes
    else:
        cuda.empty_cache()
        cuda.set_per_process_memory_fraction((cuda.memory_reserved() + nbytes) / cuda.mem_get_info()[1])
    try:
        yield
    finally:
        if IS_SIMULATED:
            state.capacity = before
        else:
            cuda.set_per_process_memory_fraction(1.0)
