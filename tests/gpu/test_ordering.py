"""What only the simulated device can show: that each wait is needed, and that a step has no others."""

import pytest
import torch

import torchspill
from torchspill import _gpu

from devices import DEVICE, THREE_TIERS, assert_matches, cuda, forget_faults, train_on_several_streams
from simulated import streams
from support import assert_same_bits, inside, paged
from support.models import MLP
from support.training import OPTIMIZERS, train


def use_a_tensor_while_it_is_being_downloaded():
    manager, other_stream = torchspill.Manager(device=DEVICE), cuda.Stream()
    tensor = paged(manager, torch.zeros(2048, device=DEVICE))

    def add_one_and(move):
        tensor.add_(1)
        other_stream.wait_stream(cuda.current_stream())
        move(manager, tensor)

    add_one_and(inside.start_download)
    add_one_and(inside.evict_from_gpu)
    assert tensor.tolist() == [2] * 2048
    add_one_and(inside.evict_from_gpu)
    with cuda.stream(other_stream):
        assert tensor.sum().item() == 3 * 2048


def run_workloads():
    use_a_tensor_while_it_is_being_downloaded()
    assert not streams.faults
    assert_matches(MLP, train_on_several_streams)
    assert_matches(MLP, train_on_several_streams, {"cuda": "192KiB", "cpu": "256KiB"}, placement="cpu")
    assert not streams.faults


def test_with_every_wait_the_workloads_pass():
    run_workloads()


@pytest.mark.parametrize("wait", inside.GPU_WAITS, ids="-".join)
def test_without_a_wait_they_fail(wait, monkeypatch):
    with monkeypatch.context() as patch:
        skipped = inside.skip_gpu_wait(patch, streams, wait)
        with pytest.raises(AssertionError):
            run_workloads()
    assert skipped
    forget_faults()


def test_copies_finish_late_and_freed_memory_is_nan():
    gpu, host = _gpu.Gpu(DEVICE), torch.zeros(1024)
    gpu.pin(host.data_ptr(), host.nbytes)
    values = torch.ones(1024, device=DEVICE)
    gpu.downloads.wait_stream(cuda.current_stream())
    done = gpu.download([_gpu.Copy(host.data_ptr(), values.data_ptr(), host.nbytes)])
    assert not done.query() and not host.any()
    del values
    done.synchronize()
    assert host.isnan().all() and streams.faults.pop() and not streams.faults
    gpu.unpin(host.data_ptr())


@pytest.mark.parametrize("budget", [THREE_TIERS, "192KiB"])
def test_a_step_waits_for_no_device_and_makes_no_blocking_copy(budget):
    manager = torchspill.manage(model := MLP(), budget, device=DEVICE)
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(32, 96, device=DEVICE)
    cuda.calls.clear()
    for _ in range(4):
        model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert manager.stats().bytes_uploaded and not cuda.calls


def test_uploads_and_disk_reads_start_before_they_are_needed(monkeypatch):
    manager = torchspill.manage(model := MLP(64, 40), {"cuda": "512KiB", "cpu": "512KiB"}, device=DEVICE)
    optimizers = OPTIMIZERS["adamw-fused"](model.parameters())
    inside.make_disk_instant(manager)  # So that what is counted does not depend on it.
    train(model, optimizers)
    seen = inside.watch_gpu_timing(monkeypatch, manager)
    before = manager.stats()
    train(model, optimizers, steps=2)
    after = manager.stats()
    assert sum(seen.late_uploads) < (after.bytes_uploaded - before.bytes_uploaded) / 10
    assert sum(seen.late_reads) < (after.bytes_read - before.bytes_read) / 10


def test_all_that_is_pinned_is_counted_and_given_back():
    before = dict(cuda.pinned)
    _, manager = assert_matches(MLP)
    stats = manager.stats()
    ours = sum(size for address, size in cuda.pinned.items() if address not in before)
    assert 0 < ours == stats.page_locked_bytes <= stats.budget_bytes["cpu"]
    manager.close(discard=True)
    assert cuda.pinned.keys() <= before.keys()


def test_each_rank_takes_its_own_device(monkeypatch):
    current = [0]
    monkeypatch.setattr(cuda, "device_count", lambda: 4)
    monkeypatch.setattr(cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(cuda, "set_device", current.append)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert _gpu.choose(None, "It").index == current[-1] == 2
    current.append(3)  # The program's own choice.
    assert _gpu.choose(None, "It").index == 3
    with pytest.raises(ValueError, match="the last one here is 3"):
        _gpu.choose(4, "It")


def test_a_cuda_graph_is_refused(monkeypatch):
    torchspill.manage(model := MLP(), THREE_TIERS, device=DEVICE)
    values = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    with monkeypatch.context() as patch, pytest.raises(torchspill.TorchspillError, match="CUDA graph"):
        patch.setattr(cuda, "is_capturing", True)
        model.loss()
    assert_same_bits({name: tensor.tolist() for name, tensor in model.state_dict().items()}, values)
