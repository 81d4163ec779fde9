"""Each error gives what was expected and what came."""

import pytest
import torch

from torchspill import TorchspillError, ops

X, VECTOR, SCALE, CODES = (
    torch.ones(2, 130),
    torch.ones(130),
    torch.ones(6),
    torch.ones(6, 130, dtype=torch.int8),
)
INT4 = "weight_only_int4"


def linear(**changes):
    return ops.weight_only_linear(**{"x": X, "weight": CODES, "weight_scale": SCALE} | changes)


CASES = [
    (lambda: ops.rms_norm(X, SCALE), ValueError, r"\[130\], not \[6\]"),
    (lambda: ops.rms_norm(X, X), ValueError, r"\[130\], not \[2, 130\]"),
    (lambda: ops.rms_norm(X[0, 0], VECTOR), ValueError, "at least one dimension"),
    (lambda: ops.rms_norm(X.double(), VECTOR), TypeError, "bfloat16, not torch.float64"),
    (lambda: ops.rms_norm(X, VECTOR.long()), TypeError, "not torch.int64"),
    (lambda: ops.rms_norm(X, VECTOR.to("meta")), ValueError, "on cpu.*not on meta"),
    (lambda: ops.rms_norm(X.to_sparse(), VECTOR), TypeError, "dense tensor, not torch.sparse_coo"),
    (lambda: ops.rms_norm(X, None), TypeError, "tensor, not NoneType"),
    (lambda: ops.rms_norm(X, VECTOR, -1), ValueError, "zero or more, not -1"),
    (lambda: ops.rms_norm(X, VECTOR, "small"), TypeError, "number, not str"),
    (lambda: torch.ops.torchspill.rms_norm(X, SCALE), ValueError, r"\[130\], not \[6\]"),
    (
        lambda: torch.ops.torchspill.rms_norm_backward(X[:1], X, VECTOR, 0.0),
        ValueError,
        r"\[2, 130\].*\[1, 130\]",
    ),
    (lambda: ops.apply_per_channel_scale(X, SCALE), ValueError, r"\[130\], not \[6\]"),
    (lambda: ops.weight_quantize(VECTOR), ValueError, r"\[K, N\], not \[130\]"),
    (lambda: ops.weight_quantize(CODES), TypeError, "not torch.int8"),
    (lambda: ops.weight_quantize(X, "int3"), ValueError, "weight_only_int8.*not 'int3'"),
    (lambda: ops.weight_quantize(X, group_size=32), AssertionError, "-1, 64 or 128, not 32"),
    (lambda: ops.weight_quantize(X, pack=True), ValueError, "needs algo='weight_only_int4'"),
    (lambda: ops.weight_quantize(X[:, :5], INT4, pack=True), ValueError, r"even N.*\[2, 5\]"),
    (lambda: ops.weight_dequantize(CODES[:3], SCALE), ValueError, r"\[6, K\], not \[3, 130\]"),
    (lambda: ops.weight_dequantize(CODES, SCALE, out_dtype="int8"), TypeError, "not torch.int8"),
    (lambda: ops.weight_dequantize(CODES, SCALE, group_size=0), ValueError, "not 0"),
    (lambda: linear(x=X[:, :129]), ValueError, r"\[..., 130\], not \[2, 129\]"),
    (lambda: linear(weight=CODES.float()), TypeError, "torch.int8, not torch.float32"),
    (lambda: linear(weight=CODES[0]), ValueError, r"\[N, K\], not \[130\]"),
    (lambda: linear(weight=CODES[:2], weight_dtype="int4"), ValueError, r"if packed, not \[2, 130\]"),
    (lambda: linear(weight_scale=None), TypeError, "weight_scale must be a tensor"),
    (lambda: linear(group_size=64), ValueError, r"\[3, N\], not \[6\]"),
    (lambda: linear(weight_scale=torch.ones(2, 6)), ValueError, r"\[N\], not \[2, 6\]"),
    (lambda: linear(group_size=256), AssertionError, "not 256"),
    (lambda: linear(group_size=256), ValueError, "not 256"),
    (lambda: linear(group_size=torch.tensor(64)), ValueError, r"not tensor\(64\)"),
    (lambda: linear(bias=VECTOR), ValueError, r"\[6\], not \[130\]"),
    (lambda: linear(bias=SCALE.to("meta")), ValueError, "not on meta"),
    (lambda: linear(weight_dtype="fp8"), ValueError, "not 'fp8'"),
    (lambda: linear(weight_scale=SCALE.clone().requires_grad_()).sum().backward(), ValueError, "detach"),
    (lambda: ops.llm_int8_linear(X, CODES[:3], None, SCALE), ValueError, r"\[6, K\], not \[3, 130\]"),
    (lambda: ops.llm_int8_linear(X, CODES, None, SCALE, torch.nan), ValueError, "not nan"),
    (
        lambda: torch.ops.torchspill.weight_only_input_gradient(X, CODES, SCALE, "int8", -1),
        ValueError,
        r"6\], not",
    ),
]


@pytest.mark.parametrize("kernels", ["", "reference"])
@pytest.mark.parametrize(("call", "kind", "message"), CASES)
def test_the_error(call, kind, message, kernels, monkeypatch):
    monkeypatch.setenv("TORCHSPILL_KERNELS", kernels)
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, TorchspillError)


def test_a_freed_storage_is_not_read():
    weight = torch.ones(1000)[-130:]
    weight.untyped_storage().resize_(1000)
    with pytest.raises(TorchspillError, match="storage freed"):
        ops.rms_norm(X, weight)
