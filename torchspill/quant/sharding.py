"""Lets FSDP2 shard a packed tensor by its rows, and gather the packed bytes.

FSDP2 cuts a shard with ``chunk``, pads it with ``new_zeros``, keeps a flat ``view`` of it, and gives what it
gathers the whole's size with ``as_strided``. For anyone else these give floats, so they go by their caller.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.quant.origin import Origin


class Shardable:
    """A part of ``PackedTensor``."""

    def _outline(self: Any) -> Any:
        """On the meta device. Unlike ``to``, it reads nothing that is paged."""
        return self._map(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))

    def fsdp_pre_all_gather(self: Any, mesh: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The longer signature would be told the whole's size, but must then give as many bytes as values."""
        padded, rows = self, self._origin.shard_rows or len(self)
        if rows != len(self):
            padded = self._blank(rows)
            padded[: len(self)].copy_(self)
        parts = [
            part.movedim(dim, 0).contiguous()
            for part, dim in zip(padded.parts(), self._ROW_DIMS, strict=True)
        ]
        # On one rank FSDP2 copies only the first tensor, so the others are passed on as metadata.
        count = 1 if mesh.size() == 1 else len(parts)
        return parts[:count], parts[count:]

    def fsdp_post_all_gather(
        self: Any, gathered: Sequence[Tensor], others: list[Tensor], dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        parts = [part.movedim(0, dim) for part, dim in zip((*gathered, *others), self._ROW_DIMS, strict=True)]
        if out is None:
            whole = type(self)(*parts, *self._settings(), dtype)
            whole._origin = Origin(self._origin.layer)
            return whole, ()
        for index in range(len(gathered), len(parts)):  # The gathered ones are in its own memory.
            setattr(out, self._PARTS[index], parts[index])
        return None


def _stays_packed(tensor: Any, shard: Sequence[int]) -> bool:
    return (
        tensor.dim() > 1 and shard[0] % tensor._rows_in_a_byte == 0 and private.fsdp_can_gather_other_bytes()
    )


def _chunk(tensor: Any, chunks: int, dim: int = 0) -> Any:
    shard = [math.ceil(size / chunks) if index == dim else size for index, size in enumerate(tensor.shape)]
    if not _stays_packed(tensor, shard):
        warnings.warn(
            f"fully_shard is expanding a quantized weight. {tensor._origin.subject(tensor.format)} cannot be "
            f"kept as packed shards of shape {shard}. Shard it along its first dimension, in a GGML format, "
            "with a reshard_after_forward of True or False. Or pass it in ignored_params, to keep it whole.",
            stacklevel=1,
        )
    return NotImplemented


def _new_zeros(tensor: Any, shape: Sequence[int]) -> Any:
    if not _stays_packed(tensor, shape):
        return NotImplemented
    padded = tensor._blank(shape[0])
    padded._origin = replace(tensor._origin, shard_rows=shape[0])
    return padded


def _flat_view(tensor: Any, *_: Any) -> Any:
    """FSDP2 never reads it, as it gathers what ``fsdp_pre_all_gather`` gives."""
    return tensor._outline()


def _without_padding(tensor: Any, shape: Sequence[int], *_: Any, **__: Any) -> Any:
    return tensor[: shape[0]]


FSDP_CALLS: dict[Any, Callable[..., Any]] = {
    torch.chunk: _chunk,
    Tensor.new_zeros: _new_zeros,
    Tensor.view: _flat_view,
    torch.as_strided: _without_padding,
}
