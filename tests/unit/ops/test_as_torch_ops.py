"""The ops among torch's other features, and among torchspill's."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import torchspill
from torchspill import ops

from support import assert_same_bits, evict_all, paged
from support.kernels import FLOATS, dense, packed, random_codes
from support.models import MLP
from support.training import assert_matches

INT4 = "weight_only_int4"


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.thorough
def test_opcheck(dtype):
    x, (codes, scales) = floats(70, 3, 2, dtype=dtype).permute(2, 1, 0).detach(), random_codes(6, 70, 4, 64)
    x.requires_grad_()
    cases = {
        "rms_norm": (x, floats(70), 1e-5),
        "rms_norm_fused": (x, floats(70, dtype=dtype), 1e-5),
        "rms_norm_backward": (x.detach(), x.detach(), torch.randn(70), 1e-5),
        "weight_quantize": (x[0, :2].detach().t(), INT4, 64, True),
        "weight_dequantize": (packed(codes), scales, INT4, dtype, 64),
        "weight_only_linear": (x, packed(codes), floats(6), scales, "int4", 64),
        "weight_only_input_gradient": (floats(2, 6, dtype=dtype), codes, scales, "int8", 64),
        "llm_int8_linear": (x, codes, floats(6), scales[0], 2.0),
        "apply_per_channel_scale": (x, floats(70)),
    }
    for name, arguments in cases.items():
        outcome = torch.library.opcheck(getattr(torch.ops.torchspill, name).default, arguments)
        assert set(outcome.values()) == {"SUCCESS"}


def every_op(x, weight, bias, gain):
    x = ops.apply_per_channel_scale(ops.rms_norm(x, gain), gain)
    codes, scales = ops.weight_quantize(weight, INT4, group_size=64, pack=True)
    out = ops.weight_only_linear(x, codes, bias, scales, "int4", group_size=64)
    int8, scale = ops.weight_quantize(weight, "llm.int8")
    restored = ops.weight_dequantize(codes, scales, INT4, group_size=64)
    return out, ops.llm_int8_linear(x, int8, bias, scale, 2.0), restored, ops.cast_to_byte_tensor(scales)


def with_gradients(outputs, inputs):
    return outputs, torch.autograd.grad(outputs[:2], inputs, [torch.ones_like(outputs[0])] * 2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(2)
def test_compiled_in_one_graph(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(every_op, fullgraph=True, dynamic=dynamic)
    for rows in (5, 20) if dynamic else (5,):
        x, weight, bias, gain = floats(rows, 100), torch.randn(100, 12), floats(12), floats(100)
        results = (
            with_gradients(run(x, weight, bias, gain), (x, bias, gain)) for run in (compiled, every_op)
        )
        torch.testing.assert_close(*results)


def test_paged_operands_give_the_same_bits(manager):
    values = torch.randn(40, 100), torch.randn(100, 200), torch.randn(200), torch.randn(100)

    def run(x, weight, bias, gain):
        inputs = [tensor.requires_grad_() for tensor in (x, bias, gain)]
        evict_all(manager)
        return with_gradients(every_op(x, weight, bias, gain), inputs)

    assert_same_bits(run(*(paged(manager, value) for value in values)), run(*values))
    assert manager.stats().bytes_read > 0 and manager.stats().pinned_bytes == 0


class Frozen(nn.Module):
    def __init__(self, width):
        super().__init__()
        codes, scales = ops.weight_quantize(torch.randn(width, width) / width**0.5)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def forward(self, x):
        return ops.weight_only_linear(x, self.codes, None, self.scales)


def test_paged_training_matches_and_never_rewrites_frozen_weights():
    def build():
        model = MLP(width=256, depth=0)
        return model.extend(layer for _ in range(6) for layer in (torchspill.nn.RMSNorm(256), Frozen(256)))

    model, manager = assert_matches(build)
    evict_all(manager)
    before = manager.stats()
    with torch.no_grad():
        model.loss()
    evict_all(manager)
    assert (
        manager.stats().bytes_read > before.bytes_read
        and manager.stats().bytes_written == before.bytes_written
    )


def differentiable_ops():
    """Each, beside a function with the same derivatives."""
    (codes, scales), gain = random_codes(6, 10, 8), torch.randn(10)
    weight = dense(codes, scales, -1).float()
    return [
        (lambda x: ops.rms_norm(x, gain), lambda x: nn.functional.rms_norm(x, (10,), gain, 1e-5)),
        (lambda x: ops.apply_per_channel_scale(x, gain), lambda x: x * gain),
        (lambda x: ops.weight_only_linear(x, codes, None, scales), lambda x: x @ weight.t()),
        (lambda x: ops.llm_int8_linear(x, codes, None, scales, 0.0), lambda x: x @ weight.t()),
    ]


def test_second_derivatives_forward_mode_and_transforms():
    x, tangent = floats(3, 10), torch.randn(3, 10)

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)
        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
        per_row = torch.func.vmap(torch.func.grad(lambda row: function(row).pow(2).sum()))(x)
        out = function(x)
        with forward_ad.dual_level():
            (dual,) = torch.autograd.grad(out, x, forward_ad.make_dual(out.detach(), out.detach().cos()))
            over_backward = forward_ad.unpack_dual(dual).tangent
        return torch.autograd.grad(first, x, tangent), forward, per_row, over_backward

    for ours, theirs in differentiable_ops():
        torch.testing.assert_close(derivatives(ours), derivatives(theirs), rtol=1e-4, atol=1e-4)


def test_an_exported_graph_never_drops_tangents():
    x = torch.randn(3, 64)
    with pytest.raises(torchspill.TorchspillError, match="no forward-mode derivative"):
        torch.func.jvp(torch.export.export(Frozen(64), (x,)).module(), (x,), (x,))


def test_results_may_be_changed_in_place(path):
    for function, _ in differentiable_ops():
        x = floats(2, 3, 10)
        assert_same_bits(
            *(torch.autograd.grad(relu(function(x)).sum(), x) for relu in (torch.relu_, torch.relu))
        )


def test_the_gradient_of_per_channel_scales():
    inputs = floats(2, 3, 10), floats(10)
    grads = (
        torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (ops.apply_per_channel_scale, torch.mul)
    )
    torch.testing.assert_close(*grads)


def test_autocast_and_default_devices_change_nothing(path):
    x = floats(3, 10)
    for function, _ in differentiable_ops():
        expected = function(x)
        with torch.autocast("cpu"), torch.device("meta"):
            actual = function(x)
        assert_same_bits(actual, expected)


def test_meta_tensors_give_shapes():
    with torch.device("meta"):
        outputs = every_op(torch.empty(5, 100), torch.empty(100, 12), torch.empty(12), torch.empty(100))
    assert [list(out.shape) for out in outputs] == [[5, 12], [5, 12], [100, 12], [96]]


def test_profilers_tracers_and_lazy_negation_see_the_ops():
    x, gain = torch.randn(3, 10), torch.randn(10)
    with torch.profiler.profile() as profile:
        expected = ops.rms_norm(x, gain)
    assert any(event.name.startswith("torchspill::rms_norm") for event in profile.events())
    assert "torchspill.rms_norm" in make_fx(lambda x: ops.rms_norm(x, gain))(x).code
    assert_same_bits(ops.rms_norm(torch.complex(x, -x).conj().imag, gain), expected)
