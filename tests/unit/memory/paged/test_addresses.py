"""Code that holds an address, or a storage object, finds it as true as in plain PyTorch."""

import contextlib
import ctypes
import gc
import io
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import to_dlpack

import torchspill

from support import (
    assert_paged_within_budget,
    assert_same_bits,
    evict_all,
    is_paged,
    paged,
    python,
    result_of,
)
from support.models import MLP
from support.training import assert_matches, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*TypedStorage")


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def with_its_base(tensor):
    array = tensor.numpy()
    return array, [array.base]


# What to hold, and how to reach the values through it.
HOLDERS = {
    "array": (lambda t: t.numpy(), lambda held: held),
    "asarray": (np.asarray, lambda held: held),
    "array and its base": (with_its_base, lambda held: held[0]),
    "array's slice": (lambda t: t.numpy()[:], lambda held: held),
    "memoryview": (lambda t: memoryview(t.numpy()), np.asarray),
    "tensor of an array": (lambda t: torch.from_numpy(t.numpy()), lambda held: held.numpy()),
    "dlpack": (np.from_dlpack, lambda held: floats_at(held.ctypes.data, held.size)),
    "capsule": (lambda t: torch.from_dlpack(to_dlpack(t)), lambda held: held.numpy()),
    "storage": (lambda t: t.untyped_storage(), lambda held: floats_at(held.data_ptr(), len(held) // 4)),
    "typed storage": (lambda t: t.storage(), lambda held: floats_at(held.data_ptr(), len(held))),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_was_taken_before_manage_stays_an_alias(holder):
    take, reach = HOLDERS[holder]
    plain, model = MLP(), MLP()
    model.load_state_dict(plain.state_dict())
    held = [take(each[0].weight.detach()) for each in (plain, model)]
    with pytest.warns(UserWarning, match="0.weight.*share memory"):
        manager = torchspill.manage(model, "192KiB")
    for each, alias in zip((plain, model), held, strict=True):
        torch.manual_seed(0)
        train(each, steps=1)
        reach(alias)[...] *= 0.5
        train(each, steps=1)
    assert reach(held[0]).tolist() == reach(held[1]).tolist()
    assert_same_bits(model.state_dict(), plain.state_dict())
    del held, alias
    model.loss()
    assert is_paged(model[0].weight)
    assert_paged_within_budget(manager)


@pytest.mark.filterwarnings("ignore:.*share memory")
def test_arrays_of_what_is_adopted_later_stay_aliases():
    def program(model):
        late = nn.Linear(96, 96)
        late.register_buffer("table", torch.ones(20_000))
        late.weight.grad = torch.ones(96, 96)
        optimizer = torch.optim.SGD([*model.parameters(), *late.parameters()], momentum=0.9)
        optimizer.state[late.weight]["momentum_buffer"] = torch.ones(96, 96)
        tensors = (late.weight, late.weight.grad, late.table, optimizer.state[late.weight]["momentum_buffer"])
        arrays = [tensor.detach().numpy() for tensor in tensors]
        model.append(late)
        train(model, [optimizer])
        for array in arrays:
            array += 1
        return [tensor.tolist() for tensor in tensors], [array.tolist() for array in arrays]

    assert_matches(MLP, program)


@pytest.mark.filterwarnings("error")
def test_a_loaded_state_dict_that_is_still_held_is_paged_too(tmp_path):
    torch.save(MLP().state_dict(), tmp_path / "weights")
    loaded, model = torch.load(tmp_path / "weights", weights_only=True), MLP()
    model.load_state_dict(loaded, assign=True)
    torchspill.manage(model, "192KiB")
    assert all(map(is_paged, [*model.parameters(), *loaded.values()]))


@pytest.mark.parametrize("budget", ["256KiB", "64MiB"])
@pytest.mark.parametrize("on_a_thread", [False, True])
def test_async_save_writes_each_tensors_values_of_that_moment(budget, on_a_thread, tmp_path):
    def program(model):
        stager, saved = DefaultStager(StagingOptions(False, False, on_a_thread, False)), []
        for step in range(2):
            folder = tmp_path / f"{is_paged(model[0].weight)}-{step}"
            options = {"async_stager": stager} if step else {}
            saving = dcp.async_save(model.state_dict(), checkpoint_id=folder, **options)
            if step and on_a_thread:
                saving.staging_completion.result()
            train(model, "sgd", steps=1)
            getattr(saving, "upload_completion", saving).result()
            saved.append({name: torch.empty(t.shape) for name, t in model.state_dict().items()})
            dcp.load(saved[-1], checkpoint_id=folder)
        stager.close()
        return saved

    results = []
    for is_managed in (False, True):
        torch.manual_seed(0)
        model = MLP(128, 24)
        manager = torchspill.manage(model, budget) if is_managed else None
        results.append(program(model))
    assert_same_bits(*results)
    assert (manager.stats().bytes_written > 0) == (budget == "256KiB")


@pytest.mark.parametrize("budget", ["192KiB", "300KiB", "64MiB"])
def test_a_storage_keeps_its_identity_for_as_long_as_its_tensor(budget):
    model = MLP()
    manager = torchspill.manage(model, budget)

    def identities(model):
        return [
            (id(p.untyped_storage()), StorageWeakRef(p.data.untyped_storage()).cdata)
            for p in model.parameters()
        ]

    before, reference = identities(model), weakref.ref(model[0].weight.untyped_storage())
    assert len({first for first, _ in before}) == len({second for _, second in before}) == 12
    train(model)
    with manager.resident(model[0]):
        pass
    model[2].weight.detach().numpy()
    evict_all(manager)
    gc.collect()
    assert identities(model) == before and reference() is model[0].weight.untyped_storage()
    assert all(map(is_paged, model.parameters()))
    del model
    assert reference() is None


def test_saving_a_model_that_fits_moves_nothing(tmp_path):
    import safetensors.torch

    plain, model = MLP(), MLP()
    model.load_state_dict(plain.state_dict())
    manager = torchspill.manage(model, {"cpu": "64MiB", "disk": 0})
    for _ in range(2):
        for each in (plain, model):
            torch.manual_seed(0)
            train(each, steps=1)
        torch.save(model.state_dict(), tmp_path / "torch")
        safetensors.torch.save_file(model.state_dict(), tmp_path / "safe")
        assert_same_bits(torch.load(tmp_path / "torch", weights_only=True), plain.state_dict())
        assert_same_bits(
            safetensors.torch.load_file(tmp_path / "safe"), dict(sorted(plain.state_dict().items()))
        )
    stats = manager.stats()
    assert stats.bytes_written == stats.bytes_read == stats.shared_bytes == 0


@pytest.mark.parametrize("numel", [1000, 30_000])
def test_an_address_that_was_given_while_all_fitted_outlives_eviction(numel, manager):
    tensor = paged(manager, torch.arange(numel).float()).detach()
    for round in range(3):
        raw = floats_at(tensor.data_ptr(), numel)
        raw += 1
        others = [paged(manager, torch.ones(20_000)) for _ in range(4)]
        assert all(other.sum() == 20_000 for other in others)
        assert raw.tolist() == list(range(3 * round + 1, numel + 3 * round + 1))
        raw += 1
        tensor.add_(1)
        evict_all(manager) if round else None
    assert tensor.tolist() == list(range(9, numel + 9))
    assert_paged_within_budget(manager)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize("discard", [False, True])
def test_a_storage_that_is_held_is_seen_by_forks_and_outlives_close(spills, discard, manager):
    tensor = paged(manager, torch.full((2000,), 3.0))
    evict_all(manager) if spills else None
    alias = torch.empty(0).set_(tensor.untyped_storage())
    if not (child := os.fork()):
        os._exit(int(alias[-1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    manager.close(discard=discard)
    if not discard:
        tensor.add_(1)
    assert set(alias.tolist()) == {3 if discard else 4}


def test_a_tensor_that_was_sent_to_another_process_goes_on_changing(manager):
    tensor = paged(manager, torch.ones(2000))
    storage = tensor.untyped_storage()
    ForkingPickler.dumps(tensor)
    tensor.add_(1)
    del storage
    gc.collect()
    assert set(tensor.tolist()) == {2} and is_paged(tensor)


def test_an_address_keeps_a_weight_unpaged_only_until_it_is_next_used(manager):
    model = MLP()
    manager.manage(model)
    detached = model[0].weight.detach()
    array = detached.numpy()
    address, expected = detached.data_ptr(), array.copy()
    del array
    evict_all(manager)
    assert np.array_equal(floats_at(address, 96 * 96), expected.ravel())
    train(model, steps=1)
    assert is_paged(detached) and manager.stats().shared_bytes == 0


@pytest.mark.parametrize("first_leaves_first", [False, True])
def test_overlapping_residents_each_keep_their_address(first_leaves_first, manager):
    shared, own = (paged(manager, torch.full((5000,), value)) for value in (1.0, 2.0))
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(first.enter_context, manager.resident(shared, own)).result()
        second.enter_context(manager.resident(shared))
        address = shared.data_ptr()
        other_thread.submit(first.close).result() if first_leaves_first else second.close()
        evict_all(manager)
        assert manager.stats().pinned_bytes == (20_480 if first_leaves_first else 40_960)
        assert shared.data_ptr() == address and set(floats_at(address, 5000)) == {1}
        floats_at(address, 5000)[:] = 7
        second.close() if first_leaves_first else other_thread.submit(first.close).result()
    evict_all(manager)
    assert set(shared.tolist()) == {7} and manager.stats().pinned_bytes == 0


def test_to_dlpack_gives_a_true_alias(manager):
    tensor = paged(manager, torch.zeros(2000))
    aliases = [torch.from_dlpack(export(tensor)) for export in (to_dlpack, torch.utils.dlpack.to_dlpack)]
    evict_all(manager)
    for each in (tensor, *aliases):
        each += 1
    assert all(set(each.tolist()) == {3} for each in (tensor, *aliases))


def test_closing_after_the_collector_was_frozen():
    program = """
        import gc, json, torchspill
        model = torch.nn.Linear(96, 96)
        manager, expected = torchspill.manage(model, "256KiB"), model.weight.tolist()
        model(torch.ones(96)).sum().backward()
        tensors = [model.weight, model.weight.grad, model.state_dict()["bias"]]
        gc.freeze()
        manager.close()
        names = [type(tensor).__name__ for tensor in tensors]
        print(json.dumps([names, model.weight.tolist() == expected, gc.get_freeze_count() > 0]))
    """
    assert result_of(python(program)) == [["Parameter", "Tensor", "Tensor"], True, True]


def test_views_are_saved_as_views_from_memory_and_from_disk(manager):
    tensor, files = paged(manager, torch.randn(5000)), [io.BytesIO(), io.BytesIO()]
    for file in files:
        torch.save([tensor, tensor[5:]], file)
        file.seek(0)
        whole, part = torch.load(file, weights_only=True)
        assert whole.tolist() == tensor.tolist() and part.untyped_storage() is whole.untyped_storage()
        evict_all(manager)
