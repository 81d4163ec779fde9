"""A GPU that runs short of memory. torch takes it 20 MiB at a time, so the model here is a larger one."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchspill

from devices import DEVICE, room_for
from support import MIB, assert_same_bits, inside, paged, python, result_of
from support.models import MLP
from support.training import OPTIMIZERS, train


def large():
    return MLP(1024, 12)


def take(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=DEVICE)


def on_the_gpu(manager):
    return manager.stats().used_bytes["cuda"] // MIB


def test_running_out_of_memory_evicts_and_retries():
    def program(model):
        return train(model, "adamw-fused", steps=2)

    torch.manual_seed(1)
    expected = program(large().to(DEVICE))
    torch.manual_seed(1)
    with room_for(100 * MIB):
        manager = torchspill.manage(model := large(), device=DEVICE, placement="cuda")
        ballast = take(30)
        with torch.no_grad():  # Its result does not fit beside the weights.
            assert model[0].weight.repeat(7, 1).shape == (7 * 1024, 1024)
        assert manager.stats().bytes_downloaded
        del ballast
    assert_same_bits(program(model), expected)


class Spike(nn.Module):
    """It draws random numbers, in ops that have no paged operand."""

    mib = 0

    def forward(self, x):
        return x + torch.rand(max(self.mib * MIB // 4, 1), device=DEVICE)[0]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_an_op_with_no_paged_operand_gets_room(direction):
    def program(model):
        optimizers = OPTIMIZERS["sgd"](model.parameters())
        history = train(model, optimizers, steps=2)
        if direction == "forward":
            model[12].mib = 90
        else:
            model[0].bias.register_hook(lambda gradient: gradient + take(90)[:1].zero_())
        return history + train(model, optimizers, steps=2)

    torch.manual_seed(1)
    expected = program(large().insert(12, Spike()).to(DEVICE))
    torch.manual_seed(1)
    with room_for(200 * MIB):
        manager = torchspill.manage(model := large().insert(12, Spike()), device=DEVICE)
        assert_same_bits(program(model), expected)
    assert manager.stats().peak_bytes["cuda"] > 110 * MIB


def test_auto_backs_off_by_what_was_needed_and_recovers():
    with room_for(240 * MIB):
        manager = torchspill.manage(model := large(), device=DEVICE)
        train(model, optimizers := OPTIMIZERS["adamw-fused"](model.parameters()), steps=3)
        before = on_the_gpu(manager)
        take(240 - before + 20)
        assert 0 < on_the_gpu(manager) < before
        train(model, optimizers, steps=5)
        assert on_the_gpu(manager) >= before - 8


def test_a_request_that_nothing_could_serve_evicts_nothing():
    with room_for(240 * MIB):
        manager = torchspill.manage(model := large(), device=DEVICE)
        train(model, "sgd", steps=2)
        before = manager.stats()
        with pytest.raises(torch.OutOfMemoryError):
            take(1000)
        assert manager.stats().used_bytes["cuda"] == before.used_bytes["cuda"] > 40 * MIB


def test_a_batch_size_finder_leaves_no_trace():
    class Greedy(Spike):
        def forward(self, x):
            return x + sum(part[0].zero_() for part in [take(20) for _ in range(self.mib // 20)])

    with room_for(240 * MIB):
        manager = torchspill.manage(model := large().insert(12, Greedy()), device=DEVICE)
        train(model, optimizers := OPTIMIZERS["adamw-fused"](model.parameters()), steps=3)
        before, model[12].mib = on_the_gpu(manager), 400
        with pytest.raises(torch.OutOfMemoryError):
            model.loss()
        assert on_the_gpu(manager) == 0
        model[12].mib = 0
        train(model, optimizers, steps=5)
        assert on_the_gpu(manager) >= before - 8


def test_auto_leaves_room_for_what_is_not_managed():
    model = large().insert(12, Spike())
    model[12].mib = 40
    with room_for(140 * MIB):
        manager = torchspill.manage(model, device=DEVICE)
        train(model, optimizers := OPTIMIZERS["adamw-fused"](model.parameters()), steps=5)
        failures = torch.cuda.memory_stats()["num_ooms"]
        train(model, optimizers, steps=2)
    stats = manager.stats()
    assert stats.gpu_overhead_bytes >= 40 * MIB and stats.bytes_downloaded
    assert stats.peak_bytes["cuda"] > 50 * MIB and torch.cuda.memory_stats()["num_ooms"] == failures


def test_what_a_model_took_before_it_was_managed_is_not_held_against_it():
    with room_for(200 * MIB):
        before = torch.cuda.memory_reserved()
        manager = torchspill.manage(MLP(2048, 8).to(DEVICE), "32MiB")
    assert inside.room_left_for_unmanaged(manager) - before < 32 * MIB


def test_two_managers_on_two_threads_may_both_run_short():
    def run(tensor):
        for _ in range(3):
            with pytest.raises(torch.OutOfMemoryError):
                tensor.repeat(1 << 16)

    managers = [torchspill.Manager("1MiB", device=DEVICE) for _ in range(2)]
    tensors = [paged(manager, torch.ones(1 << 14, device=DEVICE)) for manager in managers]
    with room_for(100 * MIB), ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(run, tensors, timeout=60))) == 2


def test_ctrl_c_while_room_is_being_made_is_not_lost(monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with room_for(200 * MIB):
        manager = torchspill.manage(model := large(), device=DEVICE)
        train(model, optimizers := OPTIMIZERS["sgd"](model.parameters()), steps=2)
        capacity, signals = torch.cuda.mem_get_info, [signal.SIGINT]

        def interrupted(device):
            if signals:
                signal.raise_signal(signals.pop())
            return capacity(device)

        monkeypatch.setattr(torch.cuda, "mem_get_info", interrupted)
        with pytest.raises(KeyboardInterrupt):
            take(150)
            train(model, optimizers, steps=1)
    assert manager.stats().bytes_downloaded


SHORTAGE = """
    import json, sys, torchspill
    from test_room import *

    def program(model):
        optimizers = OPTIMIZERS["adamw-fused"](model.parameters())
        history, errors = train(model, optimizers, steps=2), 0
        for _ in range(4):
            try:
                take(120)
                break
            except torch.OutOfMemoryError:
                errors += 1
        return history + train(model, optimizers, steps=2), errors

    torch.manual_seed(1)
    expected, _ = program(large().to(DEVICE))
    torch.manual_seed(1)
    with room_for(200 * MIB):
        manager = torchspill.manage(model := large(), device=DEVICE, tune_allocator=sys.argv[1] == "True")
        history, errors = program(model)
    assert_same_bits(history, expected)
    print(json.dumps([errors, manager.stats().bytes_downloaded]))
"""


@pytest.mark.parametrize(
    ("settings", "tune_allocator"),
    [("expandable_segments:True", True), ("backend:cudaMallocAsync", True), ("backend:native", False)],
)
def test_a_shortage_under_each_allocator(settings, tune_allocator):
    """Where the allocator is left alone, the op fails, and there is room when the program tries again."""
    path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings, "PYTHONPATH": path}
    errors, downloaded = result_of(python(SHORTAGE, tune_allocator, env=environment))
    assert downloaded and errors in ([0] if tune_allocator else [1, 2, 3])


@pytest.mark.parametrize("budget", ["32MiB", "1GiB"])
def test_the_reported_peak_is_the_allocators(budget):
    model = large().insert(12, Spike())
    model[12].mib = 80
    torch.cuda.reset_peak_memory_stats()
    manager = torchspill.manage(model, budget, device=DEVICE)
    train(model, "adamw-fused", steps=2)
    stats = manager.stats()
    assert stats.peak_bytes["cuda"] + stats.gpu_overhead_bytes == torch.cuda.max_memory_allocated()
    assert "the running layer" in manager.report().partition("link")[0]
