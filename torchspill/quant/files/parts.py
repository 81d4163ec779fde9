"""A quantized tensor as files store it: ordinary tensors, and a description that JSON can hold."""

from typing import Any

import torch
from torch import Tensor

from torchspill.quant.packed import PackedTensor
from torchspill.quant.qtensor import QTensor
from torchspill.quant.scaled import ScaledTensor

_CLASSES: dict[str, type[PackedTensor]] = {"QTensor": QTensor, "ScaledTensor": ScaledTensor}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: PackedTensor) -> dict[str, Any]:
    settings = dict(zip(tensor._SETTINGS, tensor._settings(), strict=True))
    kind = {"class": type(tensor).__name__, "dtype": dtype_name(tensor.dtype)}
    return kind | settings | {"transposed": tensor._transposed}


def part_names(name: str, description: dict[str, Any]) -> list[str]:
    """With a suffix, so that a reader that knows nothing of this cannot take the bytes for the weights."""
    return [f"{name}:{part}" for part in _CLASSES[description["class"]]._PARTS]


def named_parts(name: str, tensor: PackedTensor) -> dict[str, Tensor]:
    return dict(zip(part_names(name, describe(tensor)), tensor.parts(), strict=True))


def put_together(parts: list[Tensor], description: dict[str, Any]) -> PackedTensor:
    cls = _CLASSES[description["class"]]
    settings = [description[key] for key in cls._SETTINGS]
    return cls(*parts, *settings, vars(torch).get(description["dtype"]), description["transposed"])
