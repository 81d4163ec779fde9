import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchspill.ops import llm_int8_linear, weight_only_linear

from support import MIB, assert_same_bits, python, result_of
from support.kernels import FLOATS, LAYOUTS, assert_rounded, dense, llm_int8_input, packed, random_codes

# Leading dimensions, K and N: each number of rows that has its own kernel, and each kind of remainder.
SIZES = [
    *(((rows,), 197, 70) for rows in range(1, 10)),
    *[
        ((), 1, 2),
        ((2, 8), 256, 24),
        ((17,), 515, 202),
        ((3, 11), 64, 270),
        ((530,), 70, 30),
        ((1,), 1100, 300),
    ],
    *[((0,), 5, 4), ((2,), 0, 4), ((20,), 0, 4), ((2,), 5, 0), ((20,), 5, 0)],
]
KINDS = [("int8", False), ("int4", False), ("int4", True)]


def check_weight_only(size, dtype, kind, group_size, layout, with_bias):
    (leading, columns, channels), (name, pack) = size, kind
    codes, scales = random_codes(channels, columns, int(name[3:]), group_size)
    x = layout(torch.randn(*leading, columns).to(dtype)).requires_grad_()
    bias = layout(torch.randn(channels).to(dtype)).requires_grad_() if with_bias else None
    stored = layout(packed(codes) if pack else codes)
    out = weight_only_linear(x, stored, bias, layout(scales), name, group_size=group_size)
    weight, exact_bias = dense(codes, scales, group_size), bias.double() if with_bias else torch.zeros(())
    size = x.double().abs() @ weight.abs().t() + exact_bias.abs()
    assert_rounded(out, x.double() @ weight.t() + exact_bias, dtype, size)
    check_gradients(out, x, bias, weight, layout)


def check_gradients(out, x, bias, weight, layout):
    grad = torch.randn(out.shape).to(out.dtype)
    out.backward(layout(grad))
    assert_rounded(x.grad, grad.double() @ weight, x.dtype, grad.double().abs() @ weight.abs())
    if bias is not None:
        sums = (each.double().sum_to_size(bias.shape) for each in (grad, grad.abs()))
        assert_rounded(bias.grad, next(sums), bias.dtype, next(sums))


@pytest.mark.parametrize("dtype", FLOATS)
def test_weight_only(path, dtype):
    variations = itertools.cycle([*itertools.product(LAYOUTS, (False, True)), (LAYOUTS[0], True)])
    for size, kind, group_size in itertools.product(SIZES, KINDS, (-1, 64, 128)):
        check_weight_only(size, dtype, kind, group_size, *next(variations))


@given(
    st.tuples(st.tuples(st.integers(1, 150)), st.integers(1, 700), st.integers(1, 300).map(lambda n: 2 * n)),
    st.sampled_from(KINDS),
    st.sampled_from([-1, 64, 128]),
)
def test_weight_only_of_any_size(size, kind, group_size):
    check_weight_only(size, torch.float32, kind, group_size, LAYOUTS[0], True)


def test_an_odd_number_of_channels(path):
    for rows, channels, group_size in itertools.product((1, 3, 20), (1, 67), (-1, 64)):
        check_weight_only(((rows,), 131, channels), torch.float32, KINDS[0], group_size, LAYOUTS[0], True)
        check_llm_int8(((rows,), 131, channels), torch.float32, 2.0, LAYOUTS[0], True)


def check_llm_int8(size, dtype, threshold, layout, with_bias):
    leading, columns, channels = size
    codes, scales = random_codes(channels, columns, 8)
    x = layout(torch.randn(*leading, columns).to(dtype)).requires_grad_()
    bias = layout(torch.randn(channels)).requires_grad_() if with_bias else None
    out = llm_int8_linear(x, layout(codes), bias, layout(scales), threshold)
    weight, exact_bias = dense(codes, scales, -1), bias.double() if with_bias else torch.zeros(())
    rounded = llm_int8_input(x, threshold)
    assert_rounded(
        out, rounded @ weight.t() + exact_bias, dtype, rounded.abs() @ weight.abs().t() + exact_bias.abs()
    )
    check_gradients(out, x, bias, weight, layout)


@pytest.mark.parametrize("dtype", FLOATS)
def test_llm_int8(path, dtype):
    variations = itertools.cycle([*itertools.product(LAYOUTS, (False, True)), (LAYOUTS[0], True)])
    # No outliers, a few, most columns, and all.
    for size, threshold in itertools.product(SIZES, (6.0, 3.0, 1.0, 0.0)):
        check_llm_int8(size, dtype, threshold, *next(variations))


def test_llm_int8_by_hand(path):
    # 6 is no outlier. The 3 in the outlier column still sets its row's range.
    x = torch.tensor([[6.0, 1.0, 100.0], [1.0, 0.0, 3.0], [0.0, 0.0, 0.0]])
    out = llm_int8_linear(x, torch.eye(3, dtype=torch.int8), None, torch.ones(3))
    expected = [[6, 21 * 6 / 127, 100], [42 * 3 / 127, 0, 3], [0, 0, 0]]
    torch.testing.assert_close(out, torch.tensor(expected))


def test_llm_int8_sums_that_would_overflow_int32():
    codes = torch.full((2, 140_000), -128, dtype=torch.int8)
    assert llm_int8_linear(torch.ones(140_000), codes, None, torch.ones(2)).tolist() == pytest.approx(
        [-128 * 140_000] * 2
    )


@pytest.mark.parametrize("linear", [weight_only_linear, llm_int8_linear])
@pytest.mark.parametrize("rows", [3, 20])
def test_values_that_are_not_finite_reach_their_rows_only(path, linear, rows):
    x, (codes, scales) = torch.randn(rows, 37), random_codes(10, 37, 8)
    x[0, 36], x[1, 0] = torch.nan, torch.inf
    out = linear(x, codes, None, scales)
    assert not out[:2].isfinite().any() and out[2:].isfinite().all()


@pytest.mark.parametrize("linear", [weight_only_linear, llm_int8_linear])
def test_the_bits_do_not_depend_on_the_threads(linear, threads):
    x, (codes, scales), results = torch.randn(300, 600, requires_grad=True), random_codes(500, 600, 8), []
    for count in (1, 2, 7):
        threads(count)
        results.append([out := linear(x, codes, None, scales), torch.autograd.grad(out, x, out)])
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize("kernels", ["", "reference"])
def test_no_dense_weight_is_ever_held(kernels, monkeypatch):
    monkeypatch.setenv("TORCHSPILL_KERNELS", kernels)
    program = """
        import resource, torch
        from torchspill.ops import llm_int8_linear, weight_only_linear
        def run(codes):
            x = (4 * torch.randn(20, 8192)).requires_grad_()
            for linear in (weight_only_linear, llm_int8_linear):
                linear(x, codes, None, torch.ones(len(codes))).sum().backward()
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        codes = torch.ones(8192, 8192, dtype=torch.int8)
        before = run(codes[:512])
        print(run(codes) - before)
    """
    assert result_of(python(program)) < 64 * MIB  # The dense weight is 256 MiB.
