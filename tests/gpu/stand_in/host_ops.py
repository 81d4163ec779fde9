"""In a timing run, models the CPU's large ops, so that state that is larger than RAM is never touched.

Such an op holds the host's clock while its bytes pass through memory, on whichever thread it is called.
"""

import torch

from . import library
from .values import Original, flat, op_named, replace

_LEAST_BYTES = 4 << 10


def _nbytes(values):
    return sum(value.nbytes for value in flat(values) if isinstance(value, torch.Tensor))


def _updates(args, kwargs):
    return _nbytes(args) + _nbytes(args[0]), args[0]


def _overwrites(args, kwargs):
    return _nbytes(args), args[0]


def _adam(args, kwargs):
    weights, _, averages, squares, *_ = args
    return _nbytes(args) + _nbytes([weights, averages, squares]), None


def _norm(args, kwargs):
    return _nbytes(args), torch.zeros((), dtype=kwargs.get("dtype") or args[0].dtype)


# Each gives the bytes that its op reads and writes, and the op's result.
_MODELS = {
    **dict.fromkeys(["_fused_adam_", "_fused_adamw_", "_fused_adamw_.tensor_lr"], _adam),
    **dict.fromkeys(["add_.Tensor", "mul_.Tensor", "div_.Tensor"], _updates),
    **dict.fromkeys(["copy_", "zero_", "fill_.Scalar"], _overwrites),
    "linalg_vector_norm": _norm,
}


def _modelled(name, gb_per_s):
    original, model = Original(op_named(name), "CPU"), _MODELS[name]

    def kernel(keys, *args, **kwargs):
        is_partial_norm = model is _norm and len(args) > 2 and args[2] is not None
        if is_partial_norm or _nbytes(args[0]) < _LEAST_BYTES:
            return original(keys, args, kwargs)
        nbytes, result = model(args, kwargs)
        library.hold_host(nbytes / (gb_per_s * 1e9))
        return result

    return kernel


def install(gb_per_s):
    for name in _MODELS:
        replace(name, "CPU", _modelled(name, gb_per_s))
