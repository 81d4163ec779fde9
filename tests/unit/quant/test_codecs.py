import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from torchspill.quant import QTensor, quantize
from torchspill.quant.formats import FORMATS

from support import assert_same_bits
from support.blocks import BLOCKS, K_QUANTS, SIMPLE, random_blocks
from support.ggml import LAYOUTS, decoded
from support.kernels import FLOATS, at_a_cliff, strided


def test_the_table_agrees_with_gguf():
    for name, format in FORMATS.items():
        kind = gguf.GGMLQuantizationType[name]
        sizes = (32, 36) if name == "Q8_1" else gguf.GGML_QUANT_SIZES[kind]
        assert (format.ggml_id, format.block, format.nbytes) == (kind.value, *sizes)


def assert_encodes_as_gguf(values, name):
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name])
    assert quantize(torch.tensor(values), name).qdata.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", [*SIMPLE, "MXFP4", "F32", "F16", "BF16"])
def test_simple_encoders_give_ggufs_bytes(name):
    values = torch.randn(3, 700, 160) * torch.logspace(-9, 3, 700)[:, None]
    values[0, :50], values[0, 50:99], values[1, :200] = 0, 1, torch.randint(-8, 9, (200, 160))
    assert_encodes_as_gguf(values.numpy(), name)


MAGNITUDES = st.floats(2**-100, 2**14, width=32)
VALUES = st.one_of(st.just(0.0), MAGNITUDES, MAGNITUDES.map(lambda value: -value))


@given(arrays(np.float32, 64, elements=VALUES), st.sampled_from([*SIMPLE, "MXFP4"]))
def test_any_block_gives_ggufs_bytes(values, name):
    assert_encodes_as_gguf(values, name)


def test_decoders_give_ggufs_values(path):
    for name in FORMATS:
        for rows, blocks, layout in (
            (1, 1, at_a_cliff),
            (37, 9, at_a_cliff),
            (3, 2, strided),
            (0, 2, strided),
        ):
            tensor = random_blocks(name, rows, blocks)
            for dtype in FLOATS:
                actual = QTensor(layout(tensor.qdata), name).dequantize(dtype)
                assert actual.dtype == dtype and torch.equal(actual, decoded(tensor).to(dtype)), name


def test_every_exponent_of_mxfp4(path):
    qdata = torch.cat([torch.arange(253)[:, None], torch.randint(256, (253, 16))], dim=1).byte()
    assert torch.equal((tensor := QTensor(qdata, "MXFP4")).dequantize(), decoded(tensor))


def test_the_sums_of_q8_1_and_q8_k():
    values = torch.randn(4, 512)
    small, large = (quantize(values, name).qdata.numpy().view(LAYOUTS[name]) for name in LAYOUTS)
    q8_0 = gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.Q8_0).reshape(4, -1, 34)
    assert np.array_equal(small["codes"], q8_0[..., 2:].view(np.int8))
    np.testing.assert_allclose(small["s"], small["d"].astype(float) * small["codes"].sum(-1), rtol=2e-3)
    assert np.array_equal(large["sums"], large["codes"].reshape(4, 2, 16, 16).sum(-1))


# The RMS error of ggml's own encoders (ggml_quantize_chunk) on standard normal values.
GGMLS_ERRORS = {"Q2_K": 0.29775, "Q3_K": 0.15097, "Q4_K": 0.07159, "Q5_K": 0.03614, "Q6_K": 0.01775}


@pytest.mark.parametrize("name", K_QUANTS)
def test_k_quants_are_as_accurate_as_ggmls(name):
    values = torch.randn(256, 1024)
    assert (decoded(quantize(values, name)) - values).square().mean().sqrt() <= 1.01 * GGMLS_ERRORS[name]


@given(arrays(np.float32, 256, elements=VALUES), st.sampled_from(BLOCKS))
def test_any_block_comes_back_within_a_step(values, name):
    values = torch.tensor(values)
    step = 2 * values.abs().max() / ((1 << FORMATS[name].bits) - 2)
    if name == "MXFP4":  # Its top level may be three quarters of the largest value.
        step = values.abs().max() / 4
    assert (decoded(quantize(values, name)) - values).abs().max() <= 1.2 * step + 2e-5


def test_names_shapes_and_dtypes():
    assert {quantize(torch.ones(256), name).ggml_dtype for name in ("q4k", "q4_k", "Q4_K", "Q4K")} == {"Q4_K"}
    values = torch.randn(64, 2, 3).bfloat16().permute(2, 1, 0).requires_grad_()
    tensor = quantize(values, "q4_0")
    assert (tensor.shape, tensor.dtype, tensor.qdata.shape) == ((3, 2, 64), torch.bfloat16, (3, 2, 36))
    assert_same_bits(tensor.qdata, quantize(values.float().contiguous(), "q4_0").qdata)
    assert quantize(torch.ones(0, 32), "q8_0").dequantize().shape == (0, 32)
    assert_same_bits(quantize(tensor, "q8_0").qdata, quantize(tensor.dequantize(), "q8_0").qdata)


@pytest.mark.parametrize(
    ("values", "name", "message"),
    [
        (torch.tensor(1.0), "q4_0", "scalar"),
        (torch.ones(2, 288), "q4_k", r"\[2, 288\].*multiple of the block size, 256"),
        (torch.ones(32), "q3_0", "'q3_0'.*Q4_0"),
        (torch.ones(32), "iq2_xs", "The formats are"),
        (torch.ones(32, dtype=torch.int32), "q4_0", "floats.*int32"),
        ([1.0] * 32, "q4_0", "not list"),
        *(
            (torch.ones(256).index_fill(0, torch.tensor(9), bad), "q6_k", "NaN or infinite")
            for bad in (torch.nan, -torch.inf)
        ),
        *((torch.full((256,), 1e30), name, "too large") for name in ("f16", "q4_0", "q5_1", "q2_k", "q6_k")),
    ],
)
def test_what_cannot_be_quantized(values, name, message):
    with pytest.raises(ValueError, match=message):
        quantize(values, name)
