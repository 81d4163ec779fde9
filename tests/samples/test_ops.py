"""PyTorch's samples of each op give plain PyTorch's bits on paged operands that are on the disk."""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from comparing import Plain, copies, dense_tensors, gradients
from support import THOROUGH

# The jiterator lists CPU dtypes, but runs only on CUDA.
OPS = [op for op in op_db if op.supported_dtypes("cpu") and not op.name.startswith("jiterator")]
# These have differed, each in only some of its samples. So more of those run.
DELICATE = {
    "chunk",
    "narrow",
    "diff",
    "matmul",
    "tensor_split",
    "prod",
    "cumprod",
    "masked_fill",
    "ormqr",
    "norm",
}
DELICATE |= {f"linalg.{name}" for name in ("cond", "eigvalsh", "matrix_rank", "svdvals")}


def _everything(operands):
    return dense_tensors(operands)


def _the_first(operands):
    return dense_tensors(operands)[:1]


def _all_but_the_first(operands):
    return dense_tensors(operands)[1:]


def _the_output(operands):
    return dense_tensors(operands[2]["out"])


def _program(function, operands, choose=_everything, context=contextlib.nullcontext, backward=False):
    def run(side):
        first, args, kwargs = mine = copies(operands, backward)
        side.take(choose(mine))
        with context():
            result = function(first, *args, **kwargs)
        side.evict()
        # Reading the operands back shows any write. Once for each kind of call is enough.
        written = mine if choose is _everything and not backward else ()
        return result, gradients(result, dense_tensors(mine)) if backward else (), written

    return run


def _with_out(op, operands):
    """``out`` starts as ones, so that an op that never fills it is seen."""
    try:
        result = _program(op.op, operands)(Plain())[0]
    except Exception:
        return None
    if not all(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
        return None
    out = tree_map_only(
        Tensor, torch.ones_like, result if isinstance(result, Tensor | list) else tuple(result)
    )
    return *operands[:2], operands[2] | {"out": out}


def cases(op, sample, differentiable):
    """Names, and programs."""
    operands = (sample.input, sample.args, sample.kwargs)
    parts = [_the_first, _all_but_the_first] if len(dense_tensors(operands)) > 1 else []
    yield "forward", _program(op.op, operands)
    yield "inference_mode", _program(op.op, operands, context=torch.inference_mode)
    for choose in parts:
        yield "partly paged", _program(op.op, operands, choose)
    if op.inplace_variant is not None and not sample.broadcasts_input:
        for choose in (_everything, *parts[1:]):
            yield "in place", _program(op.inplace_variant, operands, choose)
    if op.supports_out and (with_out := _with_out(op, operands)) is not None:
        for choose in (_everything, _the_first, _the_output):
            yield "out=", _program(op.op, with_out, choose)
    if differentiable:
        for choose in (_everything, *parts[1:]):
            yield "backward", _program(op.op, operands, choose, backward=True)


@contextlib.contextmanager
def _with_memory_initialised(is_needed):
    torch.use_deterministic_algorithms(is_needed)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_op(op, judge):
    dtypes = sorted(op.supported_dtypes("cpu"), key=lambda dtype: (dtype is not torch.float32, str(dtype)))
    other = dtypes[sum(op.full_name.encode()) % len(dtypes)]
    for dtype in dtypes if THOROUGH else dict.fromkeys([dtypes[0], other]):
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        torch.default_generator.manual_seed(0)
        samples = enumerate(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
        for index, sample in judge.some(samples, 64 if op.name in DELICATE and dtype is dtypes[0] else 1):
            # lstsq's default driver reads memory that it never set, so plain PyTorch does not repeat itself.
            with _with_memory_initialised(op.name == "linalg.lstsq"):
                for way, program in cases(op, sample, differentiable):
                    # To save time, only two dtypes also run with nothing evicted.
                    where, both_sides = f"{dtype}, sample {index}, {way}", dtype in (dtypes[0], other)
                    judge.compare(where, program, "empty" not in op.name, both_sides)
    judge.conclude()
