"""Runs an op whose operands do not fit the budget together, and cannot be cut.

torch's own kernel goes through their windows, which map the spill file, so the bits are plain's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.errors import BudgetError
from torchspill.memory.paged import kernels
from torchspill.memory.paged.kernels import Operand, Paged
from torchspill.memory.paged.op_facts import Call, Route, facts_of, out_variant
from torchspill.memory.pager.leases import operands_do_not_fit
from torchspill.memory.pager.pager import LEAST_BUDGET_FOR_A_PRODUCT
from torchspill.memory.stateful.blocks import Mode
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage, temporary_of

_PRODUCTS = ("mm", "mv", "convolution", "convolution_backward")
_LAID_OUT_UNLIKE_META = ("_fft_r2c", "nonzero_static")
_aten = torch.ops.aten
# What torch itself does to an empty tensor, for each of these.
_FILLS: dict[str, Callable[..., Tensor]] = {
    "ones": lambda blank: blank.fill_(1),
    "full": lambda blank, value: blank.fill_(value),
    "rand": lambda blank, **generator: blank.uniform_(**generator),
    "randn": lambda blank, **generator: blank.normal_(**generator),
    "randint": lambda blank, *bounds, **generator: blank.random_(*(0, *bounds)[-2:], **generator),
}


def check_can_run(call: Call, operands: Sequence[Operand], error: BudgetError) -> None:
    """Raises ``error``, which its lease met, unless windows are the cure."""
    pager, needed = operands[0].storage.pager, error.least_budget or 0
    is_on_the_host = not any(operand.storage.on_gpu for operand in operands)
    if error._for_operands is None or not is_on_the_host or call.facts.route is Route.COLLECTIVE:
        raise error
    if needed - pager.ram.pinned_bytes <= pager.ram.limit:  # What is in the way is the user's to let go.
        raise error
    if _is_a_product(call) and pager.ram.limit < LEAST_BUDGET_FOR_A_PRODUCT:
        raise operands_do_not_fit(error._for_operands, min(needed, LEAST_BUDGET_FOR_A_PRODUCT)) from None
    if needed > pager.largest_op[1]:
        largest = max(operands, key=_bytes_of).storage
        pager.largest_op = (f"{call.facts.name} on the {largest.label}", needed)


def _is_a_product(call: Call) -> bool:
    return call.facts.name.endswith(_PRODUCTS) or not call.facts.built_in


def _bytes_of(operand: Operand) -> int:
    start, stop = operand.layout.byte_range()
    return stop - start


def run(call: Call, operands: Sequence[Operand]) -> Any:
    """Like ``run_whole``. A result that is as large is paged from the start."""
    if (result := _blank_result(call, operands)) is None:
        return _run_in_windows(call, operands)
    out = result.storage.shell(result.layout)
    if call.facts.rearranges and isinstance(call.args[0], Tensor):
        into = Call(facts_of(_aten.copy_.default), (out, call.args[0]), {})
    else:
        into = Call(facts_of(out_variant(call.facts.op)), call.args, {**call.kwargs, "out": out})
    _run_in_windows(into, [*operands, Operand(out, *result, Mode.OVERWRITE)])
    return result


def _run_in_windows(call: Call, operands: Sequence[Operand]) -> Any:
    pager = operands[0].storage.pager
    # The others, with the blocks that they straddle, take under half of the budget.
    small = pager.ram.limit // (2 * len(operands)) - 2 * pager.block_bytes
    spans = [
        (each.storage, *each.layout.byte_range(), each.mode)
        for each in operands
        if each.storage.pager is pager and each.storage.is_out_of_reach() and _bytes_of(each) > small
    ]
    with pager.in_windows(spans):
        return kernels.run_whole(call, operands)


def _blank_result(call: Call, operands: Sequence[Operand]) -> Paged | None:
    """None if the op is to allocate its results itself."""
    facts, source = call.facts, operands[0].storage
    is_a_copy = facts.rearranges and isinstance(call.args[0], Tensor)
    if not facts.makes_results or _is_a_product(call) or not (is_a_copy or out_variant(facts.op)):
        return None
    if call.kwargs.get("device") not in (None, private.CPU) or call.kwargs.get("pin_memory"):
        return None
    if not (is_a_copy or _has_a_known_layout(call)):
        return None
    outline = call.with_tensors(
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
    )
    try:
        like = facts.kernel(*outline.args, **{k: v for k, v in outline.kwargs.items() if k != "device"})
    except Exception:  # Its shape depends on values, or the kernel itself is to refuse its arguments.
        return None
    if not isinstance(like, Tensor) or 2 * like.nbytes <= source.pager.ram.limit:
        return None
    storage = source.pager.create(like.untyped_storage().nbytes(), temporary_of(source))
    return Paged(storage, Layout.of(like))


def _has_a_known_layout(call: Call) -> bool:
    """Of permuted operands, a meta kernel may lay the result out unlike the real one, which changes bits."""
    tensors = [tensor for _, tensor in call.tensors() if tensor.dim()]
    if torch.Tag.pointwise in call.facts.op.tags and len(tensors) == 1 and tensors[0] is call.args[0]:
        return True
    steps = (
        [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1 and step] for t in tensors
    )
    return call.facts.name not in _LAID_OUT_UNLIKE_META and all(s == sorted(s, reverse=True) for s in steps)


def filled(call: Call, source: PagedStorage) -> Tensor | None:
    """A factory such as ``randn_like``, as a blank paged tensor that is then filled. None if it is small."""
    name, options = call.facts.name, dict(call.kwargs)
    is_new, kind = name.startswith("new_"), name.removeprefix("new_").removesuffix("_like")
    nbytes = math.prod(call.args[1] if is_new else call.args[0].shape) * call.args[0].itemsize
    if source.pager.closed or source.pager.has_room_for(nbytes, source.device):
        return None
    if source.on_gpu and kind.startswith("rand"):  # It cannot be cut, and a GPU has no windows.
        return None
    generator = {"generator": options.pop("generator")} if "generator" in options else {}
    blank = (_aten.new_empty if is_new else _aten.empty_like).default(*call.args[: 1 + is_new], **options)
    return _FILLS[kind](blank, *call.args[1 + is_new :], **generator)
