"""The schedule is learnt, and drives prefetch, write-back and eviction."""

import threading

import pytest
import torch

import torchspill
from torchspill.memory import HeapSTContainer, QueueSTContainer

from support import inside
from support.models import MLP, MODELS
from support.training import OPTIMIZERS, train


def warmed_up(model, optimizer="adamw", backward_calls=1, **options):
    """A manager, and a function that runs one more step and gives the growth of a statistic."""
    manager = torchspill.manage(model, **{"budget": "1MiB", **options})
    optimizers = OPTIMIZERS[optimizer](list(model.parameters()))
    train(model, optimizers, steps=3, backward_calls=backward_calls)

    def step(*names):
        before = manager.stats()
        train(model, optimizers, steps=1, backward_calls=backward_calls)
        return [getattr(manager.stats(), name) - getattr(before, name) for name in names]

    return manager, step


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-foreach", "adamw-fused", "adafactor"])
@pytest.mark.parametrize("backward_calls", [1, 3])
@pytest.mark.sampled(2)
def test_a_steady_step_is_foreseen(optimizer, backward_calls):
    _, step = warmed_up(MODELS["llama"](), optimizer, backward_calls)
    steps, foreseen = step("compute_steps", "compute_steps_foreseen")
    assert foreseen == steps > 0


def test_evaluation_does_not_replace_the_training_schedule():
    model = MLP(depth=12)
    _, step = warmed_up(model)
    with torch.no_grad():
        for _ in range(3):
            model.loss()
    steps, foreseen = step("compute_steps", "compute_steps_foreseen")
    assert foreseen == steps


def test_reads_are_prefetched_and_writes_start_early(monkeypatch):
    _, step = warmed_up(MLP(depth=24))
    seen, threads = inside.watch_disk_timing(monkeypatch), set()
    for verb in ("read", "write"):
        inside.before_disk(monkeypatch, verb, lambda: threads.add(threading.current_thread().name))
    read, written = step("bytes_read", "bytes_written")
    assert sum(seen.late_reads) < 0.25 * read
    assert sum(seen.early_writes) > 0.8 * written
    assert {name.split("_")[0] for name in threads} >= {"torchspill-read", "torchspill-write"}


def test_the_heap_reads_less_than_the_queue():
    traffic = {}
    for eviction, container in (("heap", HeapSTContainer), ("queue", QueueSTContainer)):
        manager, step = warmed_up(MLP(depth=24), eviction=eviction, budget="3MiB")
        (traffic[eviction],) = step("bytes_read")
        assert inside.eviction_container_class(manager) is container
    assert 0 < traffic["heap"] < 0.8 * traffic["queue"]


def test_clean_blocks_are_not_rewritten():
    model = MLP(depth=12)
    manager = torchspill.manage(model, budget="128KiB")
    with torch.no_grad():
        model.loss()
        before = manager.stats()
        model.loss()
    assert manager.stats().bytes_read > before.bytes_read
    assert manager.stats().bytes_written == before.bytes_written


@pytest.mark.parametrize("budget", ["auto", "16MiB"])
def test_no_traffic_when_everything_fits(budget):
    manager, _ = warmed_up(MODELS["llama"](), budget=budget)
    stats = manager.stats()
    assert stats.bytes_read == stats.bytes_written == stats.peak_bytes["disk"] == 0


def test_the_spill_file_stops_growing():
    manager, step = warmed_up(MLP(depth=24))
    before = manager.stats().peak_bytes["disk"]
    for _ in range(8):
        step()
    assert manager.stats().peak_bytes["disk"] <= 1.1 * before
