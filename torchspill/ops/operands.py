"""An op's arguments, and their checks. Each error gives what was expected and what came."""

import math
import numbers

import torch
from torch import Tensor

from torchspill.errors import OperandError, OperandTypeError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_NUMBERS = (float, numbers.Real, torch.SymFloat, torch.SymInt)


def check_tensors(op: str, **operands: object) -> None:
    """For the public functions: torch would answer in the words of its schemas and dispatch keys."""
    first = None
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            raise OperandTypeError(f"{op}: {name} must be a tensor, not {type(operand).__name__}.")
        if operand.layout is not torch.strided or operand.is_nested:
            kind = "nested" if operand.is_nested else operand.layout
            raise OperandTypeError(f"{op}: {name} must be a dense tensor, not {kind}.")
        first = operand if first is None else first
        check_device(op, name, operand, first)


def check_device(op: str, name: str, operand: Tensor, first: Tensor) -> None:
    if not (operand.is_cpu and first.is_cpu) and operand.device != first.device:
        raise OperandError(
            f"{op}: {name} must be on {first.device}, like the first argument, not on {operand.device}."
        )


def check_dtype(op: str, name: str, dtype: object, allowed: tuple[torch.dtype, ...] = FLOATS) -> None:
    if dtype not in allowed:
        raise OperandTypeError(f"{op}: {name} must be {' or '.join(map(str, allowed))}, not {dtype}.")


def check_rows(op: str, name: str, operand: Tensor) -> None:
    """Floats of shape [..., width]."""
    check_dtype(op, name, operand.dtype)
    if operand.dim() == 0:
        raise OperandError(f"{op}: {name} must have at least one dimension, not shape [].")


def as_rows(operand: Tensor) -> Tensor:
    """From [..., width] to a matrix, even where there are no elements."""
    return operand.reshape(math.prod(operand.shape[:-1]), operand.shape[-1])


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return as_rows(grad).sum(0, dtype=torch.float32).to(dtype)


def check_vector(op: str, name: str, operand: Tensor, size: int, first: Tensor) -> None:
    check_dtype(op, name, operand.dtype)
    check_device(op, name, operand, first)
    if operand.shape != (size,):
        raise OperandError(f"{op}: {name} must have shape [{size}], not {list(operand.shape)}.")


def as_non_negative(op: str, name: str, value: object) -> float:
    if not isinstance(value, _NUMBERS):
        raise OperandTypeError(f"{op}: {name} must be a number, not {type(value).__name__}.")
    number = value if isinstance(value, float) else torch.sym_float(value)
    if not number >= 0:
        raise OperandError(f"{op}: {name} must be zero or more, not {value}.")
    return number  # type: ignore[no-any-return]
