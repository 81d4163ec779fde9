"""Writes a GGUF file, a piece of a tensor at a time."""

import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchspill._atomic import replacing
from torchspill._optional import require
from torchspill._progress import with_progress
from torchspill.errors import OperandError, OperandTypeError
from torchspill.quant.files.gguf_limits import OverLimitError, check_header, check_length
from torchspill.quant.files.gguf_values import kind_of
from torchspill.quant.files.saveable import check_saveable
from torchspill.quant.formats import PLAIN_TYPES, stored_format
from torchspill.quant.packed import PackedTensor
from torchspill.quant.pieces import ordinary_copy, pieces
from torchspill.quant.qtensor import QTensor

_TYPE_IDS = {dtype: type_id for type_id, dtype in PLAIN_TYPES.items()}
_ELEMENTS_AT_ONCE = 1 << 20


class Entry(NamedTuple):
    """A tensor to write. ``pieces`` gives its bytes in order, as ordinary, contiguous tensors on the CPU."""

    shape: tuple[int, ...]
    type_id: int
    nbytes: int
    pieces: Iterable[Tensor]


def save_gguf(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], metadata: Mapping[str, Any] | None = None
) -> None:
    """Saves ordinary, paged and GGML-quantized tensors. A failure leaves an earlier file as it was.

    In ``metadata``, an int is saved as uint32 if it fits (int32 in a list), and a float as float32. Values
    from ``load_gguf``, and NumPy's, keep their types.
    """
    check_saveable(tensors)
    write_gguf(path, {name: entry_of(name, tensor) for name, tensor in tensors.items()}, metadata or {})


def entry_of(name: str, tensor: Tensor) -> Entry:
    data, type_id = _as_stored(name, tensor)
    column = data[:, None] if data.dim() == 1 else data
    copies = (ordinary_copy(column[index]).cpu() for index in pieces(column.shape, _ELEMENTS_AT_ONCE))
    return Entry(tuple(tensor.shape), type_id, data.nbytes, copies)


def write_gguf(path: str | os.PathLike[str], entries: dict[str, Entry], metadata: Mapping[str, Any]) -> None:
    gguf = require("gguf", "save_gguf")
    from torchspill.quant.files.gguf_package import Writer

    path = os.path.expanduser(path)
    writer = Writer()
    for key, value in metadata.items():
        try:
            if not isinstance(key, str):
                raise TypeError("its key must be a str")
            kind = gguf.GGUFValueType(kind_of(value))
            check_length(value)
            writer._pack_val(value, kind, add_vtype=False)  # So that an error names its key.
        except OverLimitError as error:
            raise _unloadable(path, error) from error
        except (TypeError, ValueError, OverflowError, RecursionError, struct.error) as error:
            raise OperandTypeError(f"Cannot save the metadata {key!r}: {error}.") from error
        if key == "general.alignment":
            if kind != gguf.GGUFValueType.UINT32 or value < 8 or value & (value - 1):
                raise OperandError(f"{key} must be a uint32 power of two, 8 or more, not {value!r}.")
            writer.data_alignment = int(value)
        writer.add_key_value(key, value, kind)
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType(entry.type_id)
        writer.add_tensor_info(name, entry.shape, np.dtype(np.void), entry.nbytes, kind)

    with replacing(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            _check_written_header(path, partial)
            (file,) = writer.fout
            for entry in with_progress("saving", entries.values()):
                writer.write_padding(file, file.tell())
                for piece in entry.pieces:
                    file.write(piece.view(-1).view(torch.uint8).numpy())
            writer.write_padding(file, file.tell())
        finally:
            writer.close()


def _check_written_header(path: str, partial: Path) -> None:
    """By the check that loading makes, and before the weights are written."""
    with partial.open("rb") as file:
        try:
            check_header(file)
        except ValueError as error:
            raise _unloadable(path, error) from error


def _unloadable(path: str, cause: ValueError) -> OperandError:
    remedy = "Store large arrays as tensors, or split it into several files."
    return OperandError(
        f"Cannot save {path}: {cause}, so load_gguf would refuse it. Nothing was saved. "
        + (remedy if isinstance(cause, OverLimitError) else "Choose another name.")
    )


def _as_stored(name: str, tensor: Tensor) -> tuple[Tensor, int]:
    if isinstance(tensor, QTensor) and not tensor._transposed:
        return tensor.qdata, stored_format(tensor.ggml_dtype).ggml_id
    if isinstance(tensor, PackedTensor) or tensor.dtype not in _TYPE_IDS:
        kind = tensor.dtype
        if isinstance(tensor, PackedTensor):
            kind = f"{'transposed ' * tensor._transposed}{tensor.format}"  # type: ignore[assignment]
        raise OperandTypeError(f"Cannot save {name!r}: GGUF has no type for {kind}. Use save_safetensors.")
    return tensor.detach(), _TYPE_IDS[tensor.dtype]
