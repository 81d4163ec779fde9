"""Checks what is about to be saved."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchspill.errors import OperandError, OperandTypeError


def check_saveable(tensors: Mapping[str, Tensor]) -> None:
    if not isinstance(tensors, Mapping):
        raise OperandTypeError(
            f"tensors must be a dict, such as a state_dict(), not {type(tensors).__name__}."
        )
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise OperandTypeError(
                f"Cannot save {name!r}: only tensors with str names, not {type(tensor).__name__}."
            )
        if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise OperandError(f"Cannot save {name!r}: it must be a dense tensor with values.")
