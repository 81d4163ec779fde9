"""The manager's own surface: resident, close, stats, lifetime and options."""

import copy
import ctypes
import gc
import os
import threading
import weakref

import psutil
import pytest
import torch
from torch import nn, optim

import torchspill
from torchspill import BudgetError, Manager, TorchspillError

from support import KIB, assert_same_bits, evict_all, inside, is_paged, paged, python, result_of
from support.models import MLP, MODELS
from support.training import assert_matches, train


def floats_at(address, count):
    return (ctypes.c_float * count).from_address(address)


def test_resident_gives_real_addresses_and_keeps_writes(manager):
    model = MLP(depth=12)
    weight, expected = model[0].weight, model[0].weight.detach().clone()
    manager.manage(model)
    with manager.resident(model[0], model[2].weight):
        address = weight.data_ptr()
        assert list(floats_at(address, 96)) == expected[0].tolist()
        view = weight.data[1]
        # What a C++ extension would see.
        assert torch._C.TensorBase.data_ptr(view) == address + 96 * 4 == view.data_ptr()
        model.loss()
        with manager.resident(weight):
            floats_at(address, 1)[0] = expected[0, 0] = 7
        assert weight.data_ptr() == address and manager.stats().pinned_bytes > 2 * weight.nbytes
    assert manager.stats().pinned_bytes == 0
    evict_all(manager)
    assert torch.equal(weight, expected) and torch.equal(view, expected[1])


def test_a_raw_pointer_outside_resident_is_a_named_error(manager):
    model = MLP()
    manager.manage(model)
    model.loss().backward()
    for tensor in (model[0].weight, model[0].weight.data, model[0].weight.grad):
        with pytest.raises(TorchspillError, match=r"'0\.weight'.*manager\.resident"):
            tensor.data_ptr()
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            torch._C.TensorBase.data_ptr(tensor)


def test_an_array_made_in_resident_stays_valid(manager):
    tensor = paged(manager, torch.zeros(3000))
    with manager.resident(tensor):
        array = tensor.numpy()
    evict_all(manager)
    array += 1
    with pytest.raises(TorchspillError, match="held in memory"):
        manager.close()
    del array
    evict_all(manager)
    assert manager.stats().pinned_bytes == 0 and tensor.sum() == 3000


def test_resident_respects_the_budget(manager):
    model = MLP(depth=12)
    manager.manage(model)
    with pytest.raises(BudgetError, match=r"resident\(\) needs") as caught, manager.resident(model):
        pass
    assert caught.value.least_budget == 12 * 40 * KIB and manager.stats().pinned_bytes == 0
    with pytest.raises(TorchspillError, match="another manager"), Manager("1MiB").resident(model):
        pass


@pytest.mark.parametrize("name", ["gpt2", "lstm"])
def test_close_gives_ordinary_tensors_back(name):
    histories = []
    for manage in (False, True):
        torch.manual_seed(1)
        model = MODELS[name]()
        manager = manage and torchspill.manage(model, budget="192KiB")
        optimizer, handles = optim.AdamW(model.parameters()), model.state_dict()
        history = train(model, [optimizer])
        loss = model.loss()
        loss.backward()
        if manage:
            manager.close()
            manager.close()
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        others = [*handles.values(), *(p.grad for p in model.parameters())]
        others += [value for state in optimizer.state.values() for value in state.values()]
        assert {type(tensor) for tensor in others} == {torch.Tensor}
        del loss
        histories.append([history, train(model, [optimizer]), handles])
    assert_same_bits(histories[1], histories[0])
    assert manager.stats().used_bytes == {"cpu": 0, "disk": 0} and manager.stats().bytes_read > 0
    with pytest.raises(TorchspillError, match="closed"):
        manager.manage(model)
    torchspill.manage(model, budget="192KiB")
    assert all(map(is_paged, model.parameters()))


def test_close_refuses_what_would_not_fit(manager, monkeypatch):
    model = MLP(depth=24)
    expected = copy.deepcopy(model.state_dict())
    manager.manage(model)
    inside.pretend_free_ram(monkeypatch, 100 * KIB)
    with pytest.raises(BudgetError, match="discard=True"):
        manager.close()
    assert all(map(is_paged, model.parameters()))
    assert_same_bits(dict(model.state_dict()), dict(expected))


def test_close_can_discard(manager):
    model = MLP(depth=24)
    manager.manage(model)
    manager.close(discard=True)
    assert manager.stats().used_bytes == {"cpu": 0, "disk": 0}
    assert "discarded" in repr(model[0].weight)
    for use in (model.loss, model[0].weight.tolist):
        with pytest.raises(TorchspillError, match="discard=True"):
            use()


def spill_files(folder):
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return [link for link in links if os.path.exists(link) and os.readlink(link).startswith(str(folder))]


def test_the_model_keeps_its_manager_alive_and_no_longer(tmp_path):
    before = set(threading.enumerate())
    model = MLP()
    manager = weakref.ref(torchspill.manage(model, budget="128KiB", spill_dir=tmp_path))
    train(model)
    gc.collect()
    workers = set(threading.enumerate()) - before
    assert manager() is not None and len(spill_files(tmp_path)) == 1 and workers
    del model
    gc.collect()
    for worker in workers:
        worker.join(10)
    gc.collect()  # A transfer that was still running kept its block, and so the file, from the last one.
    assert manager() is None and not spill_files(tmp_path) and not any(w.is_alive() for w in workers)


def test_close_frees_the_file_and_the_threads(tmp_path):
    before = set(threading.enumerate())
    model, manager = assert_matches(MLP, spill_dir=tmp_path)
    manager.close()
    assert not spill_files(tmp_path) and model.loss().isfinite()
    assert not [t for t in set(threading.enumerate()) - before if "windows" not in t.name]


def test_stats_and_report():
    model = MLP()
    manager = torchspill.manage(model, budget={"cpu": "128KiB", "disk": "1GB"})
    optimizer = optim.AdamW(model.parameters())
    train(model, [optimizer])
    model.loss().backward()
    stats, nbytes = manager.stats(), sum(p.nbytes for p in model.parameters())
    assert stats.budget_bytes == {"cpu": 128 * KIB, "disk": 10**9}
    assert [stats.managed_bytes[kind] / nbytes for kind in ("parameter", "gradient", "optimizer state")] == [
        1,
        1,
        2,
    ]
    assert stats.peak_bytes["disk"] > 2 * nbytes and stats.stall_seconds > 0
    assert stats.overhead_bytes == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert "of a 128 KiB budget" in manager.report() and "overhead" in manager.report()


def test_threads_share_a_managed_model():
    model, batches = MLP(depth=12), torch.randn(4, 32, 96)
    expected = [model(batch).detach() for batch in batches]
    torchspill.manage(model, budget="128KiB")
    outputs = {}

    def infer(index):
        outputs[index] = [model(batches[index]).detach() for _ in range(5)]

    workers = [threading.Thread(target=infer, args=(index,)) for index in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert_same_bits([outputs[index] for index in range(4)], [[output] * 5 for output in expected])


def test_an_op_on_the_tensors_of_two_managers(manager):
    a, b = torch.randn(2, 100_000)
    assert_same_bits(paged(manager, a) * paged(Manager("128KiB"), b), a * b)


def test_a_meta_model_is_paged_as_it_is_filled():
    def load(manager):
        torch.manual_seed(1)
        weights = MODELS["resnet"]().state_dict()
        with torch.device("meta"):
            model = MODELS["resnet"]()
        if manager:
            manager.manage(model)
        model.load_state_dict(weights, assign=True)
        return model, [train(model), model.state_dict()]

    model, results = load(Manager("192KiB"))
    assert_same_bits(results, load(None)[1])
    assert all(map(is_paged, model.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eviction": "lru"}, "eviction must be"),
        ({"update_on": "cuda"}, "update_on must be"),
        ({"placement": "gpu"}, "placement must be"),
        ({"placement": "cuda", "device": "cpu"}, "needs a GPU"),
        ({"device": "cuda:99"}, "GPU"),
        ({"device": "meta"}, 'computes on "cpu" or "cuda"'),
        ({"device": "abacus"}, "Cannot read device"),
        ({"spill_dir": 3}, "spill_dir must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(TorchspillError, match=message):
        Manager("1MiB", **options)


def test_what_cannot_be_managed(manager):
    model = MLP()
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        torchspill.manage(model.parameters())
    manager.manage(model).manage(model)
    with pytest.raises(TorchspillError, match="another manager"):
        torchspill.manage(model)
    with pytest.raises(TorchspillError, match="shared memory"):
        model.share_memory()
    with pytest.warns(UserWarning, match="cannot be paged"):
        manager.manage(MLP(depth=1).share_memory())


def test_importing_patches_nothing_and_closing_unhooks(tmp_path):
    program = """
        import json, os, sys, threading, torch
        from torch.nn.modules import module
        from torch.optim.optimizer import _foreach_supported_types
        def hooks():
            return sum(len(each) for name, each in vars(module).items() if name[:8] == "_global_" and each)
        def state():
            return hooks(), len(_foreach_supported_types), threading.active_count(), dict(os.environ)
        before = state()
        import torchspill
        untouched = state() == before and "transformers" not in sys.modules and not os.listdir(sys.argv[1])
        manager = torchspill.Manager("1MiB")
        hooked = hooks()
        manager.close()
        print(json.dumps([untouched, hooked > 0, hooks()]))
    """
    process = python(program, tmp_path, env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)})
    assert result_of(process) == [True, True, 0]
