import math

import pytest
import torch

import torchspill
from torchspill.ops import native, rms_norm

from support import assert_same_bits, python, result_of
from support.kernels import FLOATS, LAYOUTS, assert_rounded

SHAPES = [(1,), (3, 7), (2, 5, 33), (37, 130), (2100, 31), (2, 70_001), (0, 8), (4, 0)]


def formula(x, weight, eps=1e-5):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@pytest.mark.parametrize("dtype", FLOATS)
def test_values_and_gradients(path, dtype):
    for index, shape in enumerate(SHAPES):
        for layout in LAYOUTS:
            values = torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(FLOATS[index % 3])
            x, weight = (layout(value).requires_grad_() for value in values)
            exact_x, exact_weight = (value.double().requires_grad_() for value in values)
            grad = layout(torch.randn(shape).to(dtype))
            (out := rms_norm(x, weight, 1e-3)).backward(grad)
            (exact := formula(exact_x, exact_weight, 1e-3)).backward(grad.double())
            assert_rounded(out, exact, dtype)
            scale = torch.rsqrt(exact_x.pow(2).mean(-1, keepdim=True) + 1e-3)
            weighted, normalized = (grad * exact_weight).abs(), (exact_x * scale).abs()
            size = (weighted + normalized * (weighted * normalized).mean(-1, keepdim=True)) * scale
            assert_rounded(x.grad, exact_x.grad, dtype, size)
            size = (grad.abs() * normalized).sum_to_size(weight.shape)
            assert_rounded(weight.grad, exact_weight.grad, weight.dtype, size)


def test_it_agrees_with_the_float32_formula(path):
    x, weight = torch.randn(1, 300, 4096), torch.randn(4096)
    torch.testing.assert_close(rms_norm(x, weight), formula(x, weight), rtol=1e-6, atol=0)


def test_special_values_stay_in_their_rows(path):
    x = torch.ones(4, 19)
    x[0], x[1, 18], x[2, 3] = 0, torch.nan, torch.inf
    torch.testing.assert_close(rms_norm(x, torch.ones(19)), formula(x, torch.ones(19)), equal_nan=True)


def test_the_bits_do_not_depend_on_the_threads(threads):
    inputs = torch.randn(333, 1000, requires_grad=True), torch.randn(1000, requires_grad=True)
    results = []
    for count in (1, 3):
        threads(count)
        results.append([out := rms_norm(*inputs), torch.autograd.grad(out, inputs, out)])
    assert_same_bits(*results)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(rms_norm, fullgraph=True, dynamic=dynamic)
    for rows in (300, 7):
        inputs = torch.randn(1, rows, 4096, requires_grad=True), torch.randn(4096, requires_grad=True)
        out = compiled(*inputs, 1e-6)
        torch.testing.assert_close(out, formula(*inputs, 1e-6), rtol=1e-6, atol=0)
        grad = torch.randn_like(out)
        eager = rms_norm(*inputs, 1e-6)
        assert_same_bits(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(eager, inputs, grad))


def test_an_exported_graph_decomposes_and_runs_without_torchspill(tmp_path):
    layer, x = torchspill.nn.RMSNorm(4096), torch.randn(1, 300, 4096)
    torch.nn.init.normal_(layer.weight)
    exported = torch.export.export(layer, (x,), dynamic_shapes=({1: torch.export.Dim("rows")},))
    assert "torchspill.rms_norm.default" in str(exported.graph)
    assert_same_bits(exported.module()(x), layer(x))
    decomposed = exported.run_decompositions()
    targets = " ".join(str(node.target) for node in decomposed.graph.nodes if node.op == "call_function")
    assert "sum" in targets and "mean" not in targets and "torchspill" not in targets
    torch.export.save(decomposed, tmp_path / "norm.pt2")
    torch.save((x, formula(x, layer.weight.detach())), tmp_path / "case.pt")
    program = """
        import json, torch
        x, expected = torch.load(sys.argv[1] + "/case.pt", weights_only=True)
        out = torch.export.load(sys.argv[1] + "/norm.pt2").module()(x)
        print(json.dumps([torch.allclose(out, expected, rtol=1e-6, atol=0), "torchspill" in sys.modules]))
    """
    assert result_of(python(program, tmp_path)) == [True, False]


@pytest.mark.parametrize(
    "options",
    [(16, 1e-5), ((3, 16), 1e-2), (16, None), (16, 1e-5, False), (16, 1e-5, True, "cpu", torch.bfloat16)],
)
def test_the_layer_stands_in_for_torchs(options):
    theirs, ours = torch.nn.RMSNorm(*options), torchspill.nn.RMSNorm(*options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 16, dtype=options[4] if len(options) > 4 else None) / 1000
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match=r"16\], not \[2, 3, 8\]"):
        ours(x[..., :8])


def test_the_bits_do_not_depend_on_where_the_output_lies(path, monkeypatch):
    """Large outputs are streamed, and some addresses are written backwards."""
    inputs = torch.randn(1500, 1072, requires_grad=True), torch.randn(1072, requires_grad=True)

    def run():
        return [out := rms_norm(*inputs), torch.autograd.grad(out, inputs, out)]

    def placed(shape, dtype, device="cpu"):
        spare = torch.full((math.prod(shape) + 1024,), torch.nan, dtype=dtype)
        return (
            spare[(inputs[0].data_ptr() + distance - spare.data_ptr()) % 4096 // 4 :][: math.prod(shape)]
            .view(shape)
            .detach()
        )

    expected = run()
    assert_rounded(expected[0], formula(*(each.double() for each in inputs)), torch.float32)
    monkeypatch.setattr(native, "new_output", placed)
    for distance in (4, 64, 4032):  # noqa: B007
        assert_same_bits(run(), expected)
