"""Reads that are not ops, and writes that are undeclared, fail, or change a size."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import torchspill

from support import assert_same_bits, evict_all, is_paged, paged


def test_reading_values_without_an_op(manager):
    tensor = torch.randn(300, 300)
    wrapper = paged(manager, tensor)
    for view in (lambda t: t, lambda t: t[5:, 7].view(-1), lambda t: t[2, 3]):
        evict_all(manager)
        assert view(wrapper).tolist() == view(tensor).tolist()
        assert repr(view(wrapper)) == repr(view(tensor))
        assert np.array_equal(np.asarray(view(wrapper)), view(tensor).numpy())
        assert_same_bits(copy.deepcopy(view(wrapper)), view(tensor))
        restored = pickle.loads(pickle.dumps(view(wrapper)))
        assert type(restored) is torch.Tensor and torch.equal(restored, view(tensor))
    assert f"{wrapper[2, 3]:.3f}" == f"{tensor[2, 3]:.3f}"


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, lambda n: nn.InstanceNorm1d(n, track_running_stats=True)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_running_statistics_survive_eviction(norm, mode):
    plain, model = norm(20_000), norm(20_000)
    manager = torchspill.manage(model, budget="512KiB")
    assert is_paged(model.running_mean)
    for _ in range(2):
        evict_all(manager)
        batch = torch.randn(2, 20_000, 2)
        with mode():
            assert_same_bits(model(batch), plain(batch))
    evict_all(manager)
    assert_same_bits(model.state_dict(), plain.state_dict())


@torch.library.custom_op("tests::undeclared_write", mutates_args=())
def undeclared_write(tensor: torch.Tensor) -> torch.Tensor:
    tensor.numpy()[:] = 5
    return torch.zeros(1)


def test_another_librarys_undeclared_write_survives_eviction(manager):
    tensor = paged(manager, torch.zeros(2000))
    evict_all(manager)
    undeclared_write(tensor)
    evict_all(manager)
    assert tensor.tolist() == [5] * 2000


def test_resizing(manager):
    wrapper = paged(manager, torch.arange(2000.0))
    alias = wrapper[:10]
    wrapper.resize_(3000)[2000:] = -1
    wrapper[0] = 9
    evict_all(manager)
    assert wrapper.tolist() == [9, *range(1, 2000), *[-1] * 1000] and alias[0] == 9


def test_a_failed_overwrite_loses_nothing(manager):
    wrapper = paged(manager, torch.arange(2000, dtype=torch.int16))
    evict_all(manager)
    with pytest.raises(RuntimeError, match="overflow"):
        wrapper.fill_(1e9)
    assert wrapper.tolist() == list(range(2000))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_argument_that_grows(manager):
    def program(tensor):
        torch.add(tensor[-6000:], 1, out=tensor[:0])
        grown = torch.mul(tensor, 2, out=torch.zeros_like(tensor[:2000]))
        evict_all(manager)
        return tensor, grown, torch.mul(tensor, 3, out=tensor[:10].new_zeros(10)[:0])

    values = torch.randn(16384)
    assert_same_bits(results := program(paged(manager, values)), program(values))
    assert is_paged(results[1])
