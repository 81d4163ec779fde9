"""Lays weights out as transformers saves them, such as with a tensor for each expert, without holding them.

transformers converts a whole state dict at once. So it is given meta tensors, and nearly all that it gives
back are views of them, which say where to find the values.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchspill.errors import OperandError
from torchspill.hf.merging.weights import VALUES_AT_ONCE, MergedWeight, as_matrix, read_rows
from torchspill.quant.pieces import pieces


@dataclass(frozen=True)
class SavedTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: In order, each piece's values from before the tuning (None if it had none), and after.
    pieces: Callable[[], Iterator[tuple[Tensor | None, Tensor]]]


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        return (Tensor.reshape if func is Tensor.view else func)(*args, **kwargs or {})


def saved_tensors(
    outline: Any, weights: dict[str, MergedWeight], dtypes: dict[str, torch.dtype]
) -> dict[str, SavedTensor]:
    from transformers.core_model_loading import revert_weight_conversion

    blanks = {name: torch.empty(w.shape, dtype=dtypes[name], device="meta") for name, w in weights.items()}
    names = {blank.untyped_storage(): name for name, blank in blanks.items()}
    with _WithoutCopies():
        converted = revert_weight_conversion(outline, dict(blanks))
    sources = {name: names.get(each.untyped_storage()) for name, each in converted.items()}
    read: dict[str, Any] = {
        name: functools.partial(_pieces_of_view, weights[source], converted[name])
        for name, source in sources.items()
        if source is not None
    }
    # The rest are joined or shuffled. transformers does that itself, on as few weights as will do.
    viewed = set(sources.values())
    for layer in _layers(weights) if None in viewed else ():
        for group in ([name for name in layer if name not in viewed], layer):
            for name, each in revert_weight_conversion(outline, {n: blanks[n] for n in group}).items():
                if name in converted and each.shape == converted[name].shape:
                    needed = {source: weights[source] for source in group}
                    read.setdefault(name, functools.partial(_converted_whole, outline, needed, name))
    if lacking := converted.keys() - read.keys():
        raise OperandError(
            f"Cannot save {min(lacking)!r} a piece at a time, as transformers makes it from several layers. "
            "Use PEFT's merge_and_unload, and save_pretrained."
        )
    return {name: SavedTensor(tuple(each.shape), each.dtype, read[name]) for name, each in converted.items()}


def _layers(names: Iterable[str]) -> list[list[str]]:
    """By the first index in each name."""
    layers: dict[str, list[str]] = {}
    for name in names:
        match = re.match(r".*?\.\d+\.", name)
        layers.setdefault(match[0] if match else "", []).append(name)
    return list(layers.values())


def _converted_whole(
    outline: Any, weights: dict[str, MergedWeight], name: str
) -> Iterator[tuple[Tensor | None, Tensor]]:
    from transformers.core_model_loading import revert_weight_conversion

    def convert(tuned: bool) -> Any:
        return revert_weight_conversion(outline, {n: _whole(w, tuned) for n, w in weights.items()})[name]

    yield convert(False) if any(each.is_tuned for each in weights.values()) else None, convert(True)


def _whole(weight: MergedWeight, tuned: bool) -> Tensor:
    rows = slice(0, as_matrix(weight.shape)[0])
    return (weight.rows(rows) if tuned else read_rows(weight.original, rows)).view(weight.shape)


def _pieces_of_view(weight: MergedWeight, view: Tensor) -> Iterator[tuple[Tensor | None, Tensor]]:
    width, most = as_matrix(weight.shape)[1], VALUES_AT_ONCE
    if view.dim() > 1 and view.stride(-1) > view.stride(
        -2
    ):  # Each row of a transpose needs the whole matrix.
        most = max(most, view.shape[-2] * view.shape[-1])
    for index in pieces(view.shape, most):
        piece = view[index]
        first = int(piece.storage_offset())
        last = first + sum((size - 1) * step for size, step in zip(piece.shape, piece.stride(), strict=True))
        rows, where = slice(first // width, last // width + 1), (piece.shape, piece.stride())
        original = read_rows(weight.original, rows) if weight.is_tuned else None
        before, after = (
            None if each is None else each.reshape(-1)[first % width :].as_strided(*where)
            for each in (original, weight.rows(rows))
        )
        yield before, after  # type: ignore[misc]
