"""What only the stand-in can show: that each wait is needed, and that a step has no others."""

import pytest
import torch
from torch import cuda

import torchspill

import stand_in
from devices import DEVICE, THREE_TIERS, assert_matches, take_faults, train_on_several_streams
from support import assert_same_bits, evict_all, inside, paged, python, result_of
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


def download_into_memory_that_is_being_uploaded():
    manager = torchspill.Manager("128KiB", device=DEVICE)
    first = paged(manager, torch.ones(2048, device=DEVICE))
    evict_all(manager)
    second = paged(manager, torch.zeros(2048, device=DEVICE))
    inside.start_upload_and_leave_ram(manager, first)
    inside.start_download(manager, second)
    assert first.sum().item() == 2048


def run_workloads():
    download_into_memory_that_is_being_uploaded()
    use_a_tensor_while_it_is_being_downloaded()
    assert not take_faults()
    assert_matches(MLP, train_on_several_streams)
    assert_matches(MLP, train_on_several_streams, {"cuda": "192KiB", "cpu": "256KiB"}, placement="cpu")
    assert not take_faults()


def test_with_every_wait_the_workloads_pass():
    run_workloads()


@pytest.mark.parametrize("wait", inside.GPU_WAITS, ids="-".join)
def test_without_a_wait_they_fail(wait):
    left_out = []

    def is_that_wait():
        if found := inside.is_in_gpu_wait(wait):
            left_out.append(wait)
        return found

    with stand_in.leaving_out_waits(is_that_wait), pytest.raises(AssertionError):
        run_workloads()
    take_faults()
    assert left_out


@pytest.mark.parametrize("budget", [THREE_TIERS, "192KiB"])
def test_a_step_waits_for_no_device_and_makes_no_blocking_copy(budget):
    manager = torchspill.manage(model := MLP(), budget, device=DEVICE)
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(32, 96, device=DEVICE)
    with stand_in.counting() as calls:
        for _ in range(4):
            model(x).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    assert manager.stats().bytes_uploaded and calls.uploads and calls.downloads
    assert calls.device_synchronizes == calls.stream_synchronizes == calls.unregisters == 0
    assert calls.pageable_uploads == calls.pageable_downloads == 0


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
    with stand_in.counting() as calls:
        _, manager = assert_matches(MLP)
    stats, pinned = manager.stats(), stand_in.registered_bytes()
    assert 0 < calls.registers_bytes == stats.page_locked_bytes <= stats.budget_bytes["cpu"]
    manager.close(discard=True)
    assert pinned - stand_in.registered_bytes() >= stats.page_locked_bytes


def test_each_rank_takes_its_own_device():
    program = """
        import json, os, pytest, stand_in, torchspill
        stand_in.card.devices, os.environ["LOCAL_RANK"] = 4, "2"
        stand_in.compute_values()

        def chosen():
            torchspill.manage(model := torch.nn.Linear(64, 64), device="cuda")
            return model(torch.ones(64, device="cuda")).device.index, torch.cuda.current_device()

        by_rank = chosen()
        torch.cuda.set_device(3)  # The program's own choice.
        with pytest.raises(ValueError, match="the last one here is 3"):
            torchspill.Manager(device=4)
        print(json.dumps([by_rank, chosen()]))
    """
    assert result_of(python(program)) == [[2, 2], [3, 3]]


def test_a_cuda_graph_is_refused():
    torchspill.manage(model := MLP(), THREE_TIERS, device=DEVICE)
    values = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    x = torch.ones(2, 96, device=DEVICE)
    with stand_in.capturing(), pytest.raises(torchspill.TorchspillError, match="CUDA graph"):
        model(x)
    assert_same_bits({name: tensor.tolist() for name, tensor in model.state_dict().items()}, values)
