"""What crosses the link, what is pinned for it, and how often the host asks CUDA for anything."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import torchspill

import stand_in
from devices import DEVICE, THREE_TIERS, assert_matches
from support import KIB, MIB, assert_same_bits, evict_all, inside, paged, python, result_of
from support.models import MLP, Language
from support.training import OPTIMIZERS, train

SMALL_RAM = {"cuda": "512KiB", "cpu": "512KiB"}


def by_manage(build):
    return (model := build()), torchspill.manage(model, SMALL_RAM, device=DEVICE)


def by_to(build):
    manager = torchspill.manage(model := build(), SMALL_RAM)
    return model.to(DEVICE, non_blocking=True), manager


@pytest.mark.parametrize("arrive", [by_manage, by_to])
@pytest.mark.parametrize(("count", "rows"), [(48, 32), (2, 768)], ids=["many", "larger than RAM"])
def test_moving_to_the_gpu_writes_each_byte_at_most_once_and_reads_none(arrive, count, rows):
    values = [torch.randn(rows, 256) for _ in range(count)]
    with stand_in.counting() as calls:
        model, manager = arrive(lambda: nn.ParameterList(copy.deepcopy(values)))
    stats = manager.stats()
    assert 0 < stats.bytes_written <= 1536 * KIB and stats.bytes_read == 0
    assert calls.stream_synchronizes == calls.uploads == calls.downloads == 0
    assert all(parameter.is_cuda for parameter in model)
    assert_same_bits([parameter + 0 for parameter in model], values)


def test_a_model_that_the_gpu_has_room_for_gets_there_without_the_disk():
    manager = torchspill.manage(model := MLP(96, 40), {"cpu": "256KiB"}, device=DEVICE)
    assert manager.stats().bytes_written == 0 and all(map(inside.is_in_place, model.parameters()))


def test_weights_that_lie_unaligned_in_their_file_arrive_aligned_and_unread(tmp_path):
    Language("llama").net.save_pretrained(tmp_path)
    manager = torchspill.Manager({"cuda": "192KiB", "cpu": "128KiB"}, device=DEVICE)
    net = torchspill.hf.from_pretrained(tmp_path, manager=manager)
    assert manager.stats().bytes_read == 0 and not inside.is_in_place(net.lm_head.weight)
    with manager.resident(net.lm_head.weight):
        assert net.lm_head.weight.data_ptr() % 512 == 0


def test_two_tensors_that_share_their_bytes_on_disk_stay_apart():
    manager, values = torchspill.Manager(THREE_TIERS, device=DEVICE), torch.randn(8, 1024)
    on_host = paged(manager, values)
    evict_all(manager)
    on_gpu = on_host.to(DEVICE)
    back = on_gpu.cpu()
    assert manager.stats().bytes_read == 0
    for amount, tensor in enumerate((on_host, on_gpu, back), 1):
        tensor.add_(amount)
        evict_all(manager)
    assert_same_bits([on_host, on_gpu, back], [values + 1, values + 2, values + 3])


@pytest.mark.parametrize("budget", [THREE_TIERS, "auto"])
def test_a_copy_to_or_from_pinned_memory_need_not_block(budget):
    manager, values = torchspill.Manager(budget, device=DEVICE), torch.randn(8, 1024).pin_memory()
    tensor, back = paged(manager, torch.zeros(8, 1024, device=DEVICE)), torch.empty_like(values).pin_memory()
    with stand_in.counting() as calls:
        back.copy_(tensor.copy_(values, non_blocking=True), non_blocking=True)
    assert calls.stream_synchronizes == 0
    torch.cuda.synchronize()
    assert_same_bits(back, values)


def test_pinned_memory_is_sized_by_what_it_holds():
    manager = torchspill.manage(model := MLP(1100, 3), "auto", device=DEVICE, placement="cpu")
    stats = manager.stats()
    assert 0 <= stats.page_locked_bytes - sum(p.nbytes for p in model.parameters()) < 2.1 * MIB
    assert stats.used_bytes["cpu"] >= stats.page_locked_bytes
    assert "pinned RAM" in manager.report()


def test_slabs_share_their_mappings():
    def count_mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    manager = torchspill.Manager({"cuda": "32MiB"}, device=DEVICE, placement="cpu")
    tensors, before = [paged(manager, torch.ones(MIB // 2, device=DEVICE))], count_mappings()
    with stand_in.counting() as calls:
        tensors += [tensors[0].clone() for _ in range(60)]
    assert calls.registers == 60 and count_mappings() - before < 15


@pytest.mark.parametrize("most", [0, 64 * KIB])
def test_memory_that_cannot_be_pinned_is_used_as_it_is(most):
    most_in_all = stand_in.registered_bytes() + most
    with stand_in.changed_card(most_registered_bytes=most_in_all), pytest.warns(match="ulimit -l") as caught:
        _, manager = assert_matches(MLP)
    assert len(caught) == 1 and manager.stats().page_locked_bytes <= most < manager.stats().peak_bytes["cpu"]


def test_once_it_is_warm_a_step_makes_no_event_and_the_host_waits_for_none(monkeypatch):
    manager = torchspill.manage(model := MLP(), "192KiB", device=DEVICE)
    optimizers, statistics = OPTIMIZERS["adamw-fused"](model.parameters()), []
    with stand_in.counting() as first:
        for _ in range(4):
            train(model, optimizers, steps=1)
            torch.cuda.synchronize()
    measure, before = torch.cuda.memory_stats_as_nested_dict, manager.stats().compute_steps
    monkeypatch.setattr("time.monotonic", float)  # Memory is measured by the clock.
    monkeypatch.setattr(
        torch.cuda, "memory_stats_as_nested_dict", lambda *a: statistics.append(1) or measure(*a)
    )
    with stand_in.counting() as calls:
        train(model, optimizers, steps=1)
    assert first.blocking_events_created >= first.events_created - first.timing_events_created - 1
    assert calls.blocking_events_created <= 2 < calls.uploads and calls.event_synchronizes == 0
    assert len(statistics) <= 1 and manager.stats().compute_steps - before > 50


def test_the_report_suggests_updating_on_the_cpu_when_the_link_is_busy():
    """The stand-in's events have times only when it computes no values."""
    program = """
        import json, stand_in, torchspill
        from support.models import MLP
        stand_in.keep_time()

        def is_advised(gb_per_s, **options):
            stand_in.card.link_gb_per_s = gb_per_s
            manager = torchspill.manage(model := MLP(), "192KiB", device="cuda", **options)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(5):
                model.loss().backward()
                optimizer.step()
                torch.cuda.synchronize()
            return 'update_on="cpu"' in manager.report()

        print(json.dumps([is_advised(1e-6), is_advised(1e3), is_advised(1e-6, update_on="cpu")]))
    """
    assert result_of(python(program)) == [True, False, False]


def test_a_model_that_leaves_the_gpu_leaves_its_graph_the_weights():
    def program(model):
        x = torch.ones(4, 96, device=DEVICE, requires_grad=True)
        loss = model.requires_grad_(False)(x).sum()
        ballast = [model[0].weight.clone() for _ in range(12)]  # The budget is passed.
        weights = [parameter.tolist() for parameter in model.cpu().parameters()]
        loss.backward()
        return x.grad, weights, len(ballast)

    def check(manager):
        assert manager.stats().bytes_downloaded

    assert_matches(MLP, program, "512KiB", check)


def test_a_copy_from_memory_that_came_from_the_gpu_is_over_before_that_is_written():
    manager = torchspill.manage(model := MLP(), "128KiB", device=DEVICE)
    train(model, "sgd", steps=2)
    weights = [layer.weight.detach() for layer in [*model.cpu()][::2]]
    expected, copies = [torch.tensor(weight.tolist()) for weight in weights], []
    for weight in weights:
        copies.append(torch.empty(weight.shape, device=DEVICE).copy_(weight, non_blocking=True))
        weight.add_(1).tolist()
    assert_same_bits(copies, expected)
    assert manager.stats().bytes_downloaded
