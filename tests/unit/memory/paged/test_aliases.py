"""Things that hold a tensor's memory where torch's ops do not look."""

import io
import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import torchspill
from torchspill import TorchspillError

from support import assert_same_bits, evict_all, is_paged, paged
from support.models import MLP, Language
from support.training import assert_matches, train

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def test_a_storage_that_is_held_stays_an_alias(manager):
    tensor = paged(manager, torch.ones(5000))
    storage = tensor.untyped_storage()
    tensor.add_(1)
    alias = torch.empty(0).set_(storage)
    assert set(tensor.tolist()) == set(alias.tolist()) == {2}
    tensor.add_(10)
    del alias
    assert set(tensor.tolist()) == {12}
    storage.fill_(0)
    del storage
    assert set(tensor.add(1).tolist()) == {1} and is_paged(tensor)


def test_weights_are_paged_again_after_a_save(manager):
    model = MLP()
    manager.manage(model)
    torch.save(model.state_dict(), io.BytesIO())
    train(model, steps=1)
    assert all(map(is_paged, model.parameters()))


def test_memory_borrowed_from_an_array_gets_a_warning(manager):
    model = nn.ParameterList([torch.from_numpy(np.ones(5000, np.float32))])
    with pytest.warns(UserWarning, match="from_numpy"):
        manager.manage(model)
    assert is_paged(model[0])


@pytest.mark.filterwarnings("error")
def test_what_torch_loaded_gets_no_warning(manager, tmp_path):
    torch.save(torch.ones(5000), tmp_path / "weights")
    manager.manage(model := nn.ParameterList([torch.load(tmp_path / "weights", weights_only=True)]))
    assert is_paged(model[0]) and set(model[0].tolist()) == {1}


@pytest.mark.parametrize("shared", [False, True])
def test_a_mapped_file_is_paged_unless_it_should_see_the_writes(shared, manager, tmp_path):
    np.ones(5000, np.float32).tofile(path := str(tmp_path / "weights"))
    model = nn.ParameterList([torch.zeros(5000)])
    manager.manage(model)
    with warnings.catch_warnings(action="error"):
        model[0].data = torch.from_file(path, shared=shared, size=5000)
    evict_all(manager)
    model[0].data.add_(1)
    assert set(np.fromfile(path, np.float32)) == {1 + shared} and is_paged(model[0]) != shared


def test_a_batch_does_not_bring_its_data_set_along(manager):
    model, data = MLP(), np.ones((30_000, 96), np.float32)
    manager.manage(model)
    model(torch.from_numpy(data)[:2]).sum().backward()
    assert 0 < manager.stats().bytes_written < data.nbytes // 10


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_sees_an_array_from_resident(manager):
    tensor = paged(manager, torch.full((5000,), 3.0))
    with manager.resident(tensor):
        array = tensor.numpy()
    if not (child := os.fork()):
        os._exit(int(array[-1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_torchscript_is_refused_unharmed(manager):
    scripted, model, x = torch.jit.script(nn.Linear(96, 96)), MLP(), torch.randn(2, 96)
    expected = scripted(x)
    manager.manage(model)
    with pytest.raises(TorchspillError, match="TorchScript"):
        manager.manage(nn.Sequential(scripted))
    with pytest.raises(TorchspillError, match="TorchScript"):
        model.append(scripted)
    assert_same_bits(scripted(x), expected)


def test_an_earlier_trace_keeps_its_weights_and_cannot_train():
    model, x = nn.Linear(96, 96), torch.randn(2, 96)
    traced = torch.jit.trace(model, x)
    with torch.no_grad():
        expected = model(x)
    with pytest.warns(UserWarning, match="share memory"):
        torchspill.manage(model, "256KiB")
    assert_same_bits([traced(x), model(x)], [expected, expected])
    with pytest.raises(RuntimeError, match="a trace"):
        traced(x).sum().backward()


def test_parameters_that_view_one_flat_buffer():
    def program(model):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        flat = torch.empty(flat.shape).copy_(flat)
        nn.utils.vector_to_parameters(flat, model.parameters())
        history = train(model, after_step=lambda: flat.mul_(0.9))
        return history, flat

    assert_matches(MLP, program)


def test_ordinary_tensors_can_alias_paged_ones(manager):
    source = paged(manager, torch.zeros(5000))
    by_data, by_set = torch.ones(1), torch.ones(1)
    by_data.data = source
    by_set.set_(source)
    array, capsule = source.numpy(), torch.from_dlpack(source)
    evict_all(manager)
    source += 1
    array += 1
    for alias in (source, by_data, by_set, array, capsule):
        assert alias.tolist() == [2.0] * 5000
    assert manager.stats().shared_bytes == 20_000 and "not paged" in manager.report()
    del by_data, by_set, array, capsule, alias
    evict_all(manager)
    assert is_paged(source) and source.sum() == 10_000


def test_a_sparse_tensor_keeps_the_values_that_it_borrowed(manager):
    sparse = torch.sparse_coo_tensor(
        torch.arange(2000)[None], paged(manager, torch.ones(2000)), (2000,), check_invariants=False
    )
    evict_all(manager)
    assert sparse.to_dense().sum() == 2000
    del sparse
    assert manager.stats().pinned_bytes == 0


def test_ties_can_be_found_by_address():
    model = Language("gpt2")
    manager = torchspill.manage(model, budget="128KiB")
    tensors = model.state_dict()
    for address in (lambda t: t.untyped_storage().data_ptr(), lambda t: t.data_ptr()):
        addresses = {name: address(tensor) for name, tensor in tensors.items()}
        evict_all(manager)
        assert addresses["net.lm_head.weight"] == address(tensors["net.transformer.wte.weight"])
        assert len(set(addresses.values())) == len(tensors) - 1 and all(addresses.values())
