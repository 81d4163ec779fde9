import copy
import io
import itertools

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchspill import TorchspillError
from torchspill.quant import QTensor, quantize
from torchspill.quant.formats import FORMATS
from torchspill.quant.scaled import quantize_scaled

from support import assert_same_bits
from support.blocks import random_blocks
from support.ggml import decoded
from support.kernels import FLOATS, LAYOUTS, assert_rounded


def test_products_and_gradients_agree_with_float64(path):
    variations = itertools.cycle(itertools.product(FLOATS, LAYOUTS, (True, False, True, True, False)))
    sizes = [
        *((rows, 67, 3) for rows in (1, 2, 3, 4, 7)),
        (1, 1, 1),
        (16, 26, 9),
        (37, 270, 10),
        (0, 3, 1),
        (2, 0, 1),
    ]
    for name, (rows, channels, blocks) in itertools.product(FORMATS, sizes):
        dtype, layout, with_bias = next(variations)
        tensor = random_blocks(name, channels, blocks)
        weight, packed = decoded(tensor).double(), QTensor(layout(tensor.qdata), name)
        x, grad = (torch.randn(rows, size).to(dtype) for size in weight.shape[::-1])
        bias, leaf = torch.randn(channels) * with_bias, layout(x).requires_grad_()
        out = functional.linear(leaf, packed, layout(bias) if with_bias else None)
        out.backward(layout(grad))
        assert_rounded(
            out, x.double() @ weight.t() + bias, dtype, x.double().abs() @ weight.abs().t() + bias.abs()
        )
        assert_rounded(leaf.grad, grad.double() @ weight, dtype, grad.double().abs() @ weight.abs())


@pytest.fixture(params=["q4_k", "q8_0", "int8", "int4"])
def packed(request):
    values = torch.randn(12, 256)
    return (
        quantize(values, request.param)
        if request.param[0] == "q"
        else quantize_scaled(values, request.param, 64, "")
    )


PRODUCTS = [
    lambda x, w, b: functional.linear(x, w, b),
    lambda x, w, b: functional.linear(input=x[0, 0], weight=w, bias=b),
    lambda x, w, b: x.transpose(0, 1) @ w.t() + b,
    lambda x, w, b: torch.addmm(b, x[0], w.T),
    lambda x, w, b: torch.mm(x[0], w.transpose(0, 1)) + b,
    lambda x, w, b: torch.matmul(x[..., :12] + b, w),
]


@pytest.mark.parametrize("product", PRODUCTS)
def test_products_keep_no_dense_weight_for_backward(packed, product):
    x, bias, saved = torch.randn(2, 3, 256, requires_grad=True), torch.randn(12, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        actual = product(x, packed, bias)
    assert not any(
        type(tensor) is torch.Tensor and tensor.is_floating_point() and tensor.numel() >= 12 * 256
        for tensor in saved
    )
    expected = product(x, packed.dequantize(), bias)
    results = [
        (out, torch.autograd.grad(out, (x, bias), expected.detach().sin())) for out in (actual, expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    with torch.inference_mode():
        torch.testing.assert_close(product(x.detach(), packed, bias.detach()), actual)


def test_embedding_matmul_t_and_autocast(packed):
    dense, x, indices = packed.dequantize(), torch.randn(5, 256), torch.tensor([[11, 0, 3], [3, 4, 7]])
    assert_same_bits(functional.embedding(indices, packed, padding_idx=0), dense[indices])
    assert_same_bits(functional.embedding(indices, packed.bfloat16()), dense[indices].bfloat16())
    assert_same_bits(packed.matmul_t(x), functional.linear(x, packed))
    torch.testing.assert_close(packed.matmul_t(x.double()), x.double() @ dense.double().t())
    with torch.autocast("cpu"):
        assert_same_bits(functional.linear(x, packed), packed.matmul_t(x.bfloat16()))
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([12]), packed)
    with pytest.raises(ValueError, match=r"\[..., 256\], not \[5, 255\]"):
        functional.linear(x[:, 1:], packed)


def test_other_ops_see_the_values(packed):
    dense = packed.dequantize()
    for read in (
        torch.sum,
        lambda t: t[:, 3],
        lambda t: t[2:9:3] * 1,
        lambda t: t[5] + 1,
        lambda t: t.reshape(-1),
        lambda t: torch.cat([t, t]),
        lambda t: t.t().contiguous(),
        lambda t: t.long(),
        lambda t: torch.zeros(12, 256).copy_(t),
        lambda t: torch.zeros(256, 12).copy_(t.t()),
    ):
        assert_same_bits(read(packed), read(dense))
    for rows in (slice(2, 8), slice(3, 8), slice(-4, None), slice(8, 2)):
        assert_same_bits(packed[rows] * 1, dense[rows])
    assert type(packed[2:8]) is type(packed)
    assert packed.tolist() == dense.tolist() and packed.format in repr(packed)


def test_it_is_frozen(packed):
    parameter = nn.Parameter(packed)
    with pytest.warns(UserWarning, match=r"stays frozen.*skip="):
        parameter.requires_grad = True
    assert isinstance(parameter, nn.Parameter) and not parameter.requires_grad
    changes = [lambda: packed.add_(1), lambda: packed.data.zero_(), lambda: packed.__setitem__((0, 3), 1.0)]
    changes += [lambda: setattr(packed, "data", torch.ones(12, 256)), lambda: torch.neg(packed, out=packed)]
    changes += [
        lambda: packed[3].zero_(),
        lambda: packed.chunk(2)[1].mul_(2),
        lambda: packed.view(-1)[5:].fill_(1),
    ]
    for change in changes:
        with pytest.raises(TorchspillError, match="cannot be changed in place"):
            change()
    for take_address in (Tensor.data_ptr, torch.from_dlpack, lambda tensor: tensor.apply_(abs)):
        with pytest.raises(TorchspillError, match="save_safetensors"):
            take_address(packed)
    assert nn.ParameterList([parameter]).share_memory()[0].is_shared() and packed.qdata.is_shared()
    view = packed[:, 3]
    assert view.tolist() == view.numpy().tolist() == copy.deepcopy(view).add_(0).tolist()


def test_copies_and_moves_stay_packed(packed):
    def reloaded(tensor):
        torch.save(tensor, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    for make in (copy.deepcopy, torch.clone, reloaded, lambda t: t.to("cpu", copy=True)):
        for tensor in (packed, packed.half().t()):
            made = make(tensor)
            assert (type(made), made.format, made.dtype, made.shape) == (
                type(tensor),
                tensor.format,
                tensor.dtype,
                tensor.shape,
            )
            assert_same_bits(made.parts(), tensor.parts())
            assert made.qdata.data_ptr() != tensor.qdata.data_ptr()
    assert all(isinstance(make(nn.Parameter(packed)), nn.Parameter) for make in (copy.deepcopy, reloaded))
    assert packed.to("meta").is_meta and all(part.is_meta for part in packed.to("meta").parts())


def test_copying_in_rounds_to_the_format(packed):
    values = torch.randn(12, 256)
    packed.detach().copy_(values)
    assert 0 < (packed - values).abs().max() < 0.4


def test_compiled_in_one_graph(packed):
    def layer(x, indices):
        return functional.linear(x + functional.embedding(indices, packed), packed).relu()

    torch.compiler.reset()
    x, indices = torch.randn(3, 256, requires_grad=True), torch.tensor([1, 5, 2])
    outputs = [run(x, indices) for run in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), x)) for out in outputs))


def test_opcheck():
    x, qdata = torch.randn(2, 3, 64, requires_grad=True), quantize(torch.randn(64, 64), "q5_1").qdata
    cases = [("ggml_dequantize", (qdata, "Q5_1", torch.float16))]
    cases += [
        ("ggml_matmul", (x, qdata, torch.randn(64, requires_grad=True), "Q5_1", way)) for way in (True, False)
    ]
    for name, arguments in cases:
        assert set(
            torch.library.opcheck(getattr(torch.ops.torchspill, name).default, arguments).values()
        ) == {"SUCCESS"}


def test_blocks_that_are_not_whole_are_refused():
    with pytest.raises(ValueError, match=r"18 bytes.*\[2, 17\]"):
        QTensor(torch.zeros(2, 17, dtype=torch.uint8), "Q4_0")
    with pytest.raises(TypeError, match="uint8"):
        QTensor(torch.zeros(2, 18), "Q4_0")
