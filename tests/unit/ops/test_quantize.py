import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchspill.ops import apply_per_channel_scale, weight_dequantize, weight_quantize

from support import assert_same_bits
from support.kernels import FLOATS, LAYOUTS, at_a_cliff, dense, packed, quantized_by_numpy, random_codes

INT8, INT4 = "weight_only_int8", "weight_only_int4"
KINDS = [(INT8, 127, False), ("llm.int8", 127, False), (INT4, 7, False), (INT4, 7, True)]


def check_round_trip(weight, algo, limit, pack, group_size):
    expected, scales = quantized_by_numpy(weight, limit, group_size)
    actual = weight_quantize(weight, algo, group_size=group_size, pack=pack)
    assert_same_bits(
        actual, [packed(expected) if pack else expected, scales[0] if group_size == -1 else scales]
    )
    restored = weight_dequantize(*map(at_a_cliff, actual), algo, weight.dtype, group_size)
    assert_same_bits(restored, dense(expected, scales, group_size).t().float().to(weight.dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_codes_and_scales_are_numpys(path, dtype):
    shapes = [(1, 2), (64, 32), (129, 7), (300, 134), (0, 4), (5, 0)]
    layouts = [*LAYOUTS, lambda weight: at_a_cliff(weight.t().contiguous()).t()]
    for shape, kind, group_size, layout in itertools.product(shapes, KINDS, (-1, 64, 128), layouts):
        if not (kind[2] and shape[1] % 2):
            check_round_trip(layout(torch.randn(shape).to(dtype)), *kind, group_size)


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=2, max_size=300),
    st.sampled_from(KINDS),
    st.sampled_from([-1, 64]),
)
def test_any_finite_weight(values, kind, group_size):
    check_round_trip(torch.tensor(values[: len(values) // 2 * 2]).view(-1, 2), *kind, group_size)


def test_halves_round_away_from_zero_and_zeros_stay(path):
    weight = torch.tensor([[7, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997], [0] * 7]).t()
    codes, scales = weight_quantize(weight, INT4)
    assert codes.tolist() == [[7, 1, -1, 2, 3, -3, 0], [0] * 7] and scales.tolist() == [1, 0]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_comes_back_as_nan(path, value):
    weight = torch.ones(40, 2)
    weight[37, 0] = value
    restored = weight_dequantize(*weight_quantize(weight))
    assert restored[:, 0].isnan().all() and torch.allclose(restored[:, 1], torch.ones(40))


def test_shapes_and_spellings():
    weight = torch.nn.Parameter(torch.randn(64, 32))
    assert weight_quantize(weight, INT4, 80)[0].shape == (32, 64)
    codes, scales = weight_quantize(weight, INT4, pack=True)
    assert (codes.shape, scales.shape, scales.requires_grad) == ((16, 64), (32,), False)
    assert weight_dequantize(codes, scales.half(), INT4).dtype == torch.float32
    assert weight_dequantize(codes, scales, INT4, "float16").dtype == torch.float16
    codes, scales = random_codes(6, 128, 4)
    assert_same_bits(
        weight_dequantize(packed(codes), scales, INT4, None, 128), dense(codes, scales, -1).t().float()
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_per_channel_scale(path, dtype):
    for shape, layout, scale_dtype in itertools.product(
        [(5,), (2, 3, 67), (900, 129), (0, 3)], LAYOUTS, FLOATS
    ):
        x, scales = torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(scale_dtype)
        expected = (x.double() * scales.double()).float().to(dtype)
        assert_same_bits(apply_per_channel_scale(layout(x), layout(scales)), expected)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_16_bit_value_converts_as_in_torch(path, dtype):
    x = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    # Products that are exact, that tie, that overflow, and that fall among the subnormals.
    for scale in (1.0, 1.5, 1 + 2**-11, 1 + 2**-8, 0.001):
        actual, expected = (
            apply_per_channel_scale(x, torch.full(x.shape, scale)),
            (x.float() * scale).to(dtype),
        )
        assert torch.equal(actual.isnan(), expected.isnan())
        assert_same_bits(actual[~x.isnan()], expected[~x.isnan()])
