"""Ops on tensors that are larger than the budget."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchspill
from torchspill.memory.paged.slicing import fused_slices, slices

from support import assert_paged_within_budget, assert_same_bits, is_paged, paged


def scalar_elements(start, stop, threads, vector):
    """Those that ATen's loop leaves to scalar code."""
    threads = min(threads, -(-(stop - start) // 32768))
    run = -(-(stop - start) // threads)
    runs = [(first, min(first + run, stop)) for first in range(start, stop, run)]
    return [index for first, last in runs for index in range(last - (last - first) % vector, last)]


@given(
    st.integers(1, 3_000_000), st.integers(1000, 500_000), st.integers(1, 12), st.sampled_from([8, 32, 128])
)
def test_slices_cover_and_keep_the_scalar_elements(numel, longest, threads, vector):
    for ranges in (list(fused_slices(numel, longest)), cut := list(slices(numel, longest, threads))):
        assert [start for start, _ in ranges] + [numel] == [0] + [stop for _, stop in ranges]
        assert all(0 < stop - start <= longest for start, stop in ranges)
    sliced = [index for start, stop in cut for index in scalar_elements(start, stop, threads, vector)]
    assert sliced == scalar_elements(0, numel, threads, vector)


def elementwise_ops(a, b):
    """Every op that is sliced."""
    mask, other_mask, positive = a > b, a <= 0, a.abs()
    return [
        *(mask, a.add(b, alpha=0.3), a.sub(b, alpha=0.7), 1 - a, a * b, a / b, a.lerp(b, 0.1), a.lerp(b, b)),
        *(a.addcmul(b, a, value=0.3), a.addcdiv(a, b, value=0.3), a.div(b, rounding_mode="floor")),
        *(positive.sqrt(), positive.rsqrt(), positive.log(), positive.pow(0.3), positive.pow(b), a.pow(3)),
        *(a.exp(), a.reciprocal(), a.clamp(-0.5, 0.5), a.clamp_min(0), a.clamp_max(b), a.maximum(b)),
        *(a.minimum(b), a.sign(), a.sgn(), a.round(), a.ceil(), a.floor(), a.trunc(), -a, a.nan_to_num()),
        *(a.half(), a * b.double(), a == b, a != b, a >= b, a < b, a.isnan(), ~mask, mask & other_mask),
        *(
            mask | other_mask,
            mask.logical_and(a),
            mask.logical_or(a),
            a.logical_not(),
            torch.where(mask, a, b),
        ),
        *(a.clone().mul_(torch.tensor(0.3)).add_(b, alpha=3), a.clone().zero_(), a.clone().fill_(2)),
        *(torch.mul(a, b, out=a.clone()), a.clone().copy_(b), *torch._foreach_addcdiv([a], [a], [b], 0.1)),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "budget"), [(1, "512KiB"), (3, "512KiB"), (3, "8MiB"), (7, "4MiB")])
@pytest.mark.sampled(2)
def test_any_thread_count_gives_plain_bits(threads, count, budget, dtype):
    threads(count)
    manager = torchspill.Manager(budget)
    a, b = (torch.randn(1009, 331).to(dtype).t() for _ in range(2))
    actual, expected = elementwise_ops(paged(manager, a), paged(manager, b)), elementwise_ops(a, b)
    assert_same_bits(actual, expected)
    assert [tensor.stride() for tensor in actual] == [tensor.stride() for tensor in expected]
    assert all(map(is_paged, actual))
    assert_paged_within_budget(manager)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_optimizer_updates_a_tensor_larger_than_the_budget(threads, options):
    threads(3)
    values, results = torch.randn(1001, 301), []
    for manage in (False, True):
        model = nn.ParameterList([nn.Parameter(values.clone())])
        manager = manage and torchspill.manage(model, budget="256KiB")
        optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True, **options)
        for _ in range(2):
            (model[0] * values).sum().backward()
            optimizer.step()
        results.append(model.state_dict())
    assert_same_bits(results[1], results[0])
    assert_paged_within_budget(manager)


def test_joins_and_compares_more_than_the_budget(manager):
    tensors = [torch.randn(30_000) for _ in range(6)]
    joined = nn.utils.parameters_to_vector([paged(manager, tensor) for tensor in tensors])
    assert is_paged(joined) and torch.equal(joined, torch.cat(tensors))
    joined[-1] += 1
    assert not torch.equal(joined, torch.cat(tensors))
    assert_paged_within_budget(manager)


def test_overlapping_operands_are_still_refused(manager):
    tensor = paged(manager, torch.randn(20_000))
    with pytest.raises(RuntimeError, match="single memory location"):
        tensor[1:].add_(tensor[:-1])


@pytest.mark.parametrize("numel", [8193, 32769])
def test_no_slice_is_taken_for_a_scalar(numel, manager):
    for _ in range(10):
        a, b = torch.randn(numel).mul(100).bfloat16(), torch.randint(257, 5000, (numel,), dtype=torch.int32)
        assert_same_bits(paged(manager, a) * paged(manager, b), a * b)
    assert all(stop - start > 1 for start, stop in slices(numel, 256, 2))
