"""safetensors files that keep quantized tensors. docs/quantization.md gives the format."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchspill._atomic import replacing
from torchspill._optional import require
from torchspill._sizes import MIB
from torchspill.errors import FormatError, OperandError, OperandTypeError, TorchspillError
from torchspill.quant.files.parts import describe, dtype_name, named_parts, part_names, put_together
from torchspill.quant.files.saveable import check_saveable
from torchspill.quant.packed import PackedTensor

METADATA_KEY = "torchspill.quantized"
_VERSION = 1
# The package's own limit. Within it a header can list tensors that take gigabytes, so its values count too.
_MOST_HEADER_BYTES = 100_000_000
_MOST_HEADER_VALUES = 1 << 21
# JSON takes up to 30 times its size to parse. A tensor's description needs far less, beside its name.
_MOST_BYTES_A_DESCRIPTION = 1024


def save_safetensors(path: str | os.PathLike[str], tensors: Mapping[str, Tensor]) -> None:
    """Saves ordinary, paged and quantized tensors. A failure leaves an earlier file as it was."""
    safetensors = require("safetensors", "save_safetensors")
    path = os.path.expanduser(path)
    check_saveable(tensors)
    stored: dict[str, Tensor] = {}
    described = {}
    for name, tensor in tensors.items():
        parts = {name: tensor}
        if isinstance(tensor, PackedTensor):
            parts, described[name] = named_parts(name, tensor), describe(tensor)
        if clashes := (stored.keys() & parts.keys()) | ({"__metadata__"} & parts.keys()):
            raise OperandError(
                f"Cannot save {clashes.pop()!r}: the name is reserved, or a quantized tensor has it."
            )
        stored |= {
            key: part.detach().cpu().resolve_conj().resolve_neg().contiguous() for key, part in parts.items()
        }
    metadata = {"format": "pt"}
    if described:
        metadata[METADATA_KEY] = json.dumps({"version": _VERSION, "tensors": described})

    # The package reads each tensor from its address. A paged tensor's is good until the next op on it.
    specs = {}
    for name, data in stored.items():
        address, dtype = data.detach().data_ptr(), dtype_name(data.dtype)
        try:
            specs[name] = safetensors.TensorSpec(
                dtype=dtype, shape=data.shape, data_ptr=address, data_len=data.nbytes
            )
        except safetensors.SafetensorError as error:
            raise OperandTypeError(f"Cannot save {name!r}: {error}") from error
    with replacing(path) as partial:
        try:
            safetensors.serialize_file(specs, partial, metadata=metadata)
        except safetensors.SafetensorError as error:
            if "too large" in str(error) and "os error" not in str(error):
                raise _unloadable(
                    path, f"its header is over the limit of {_MOST_HEADER_BYTES:,} bytes"
                ) from error
            code = re.search(r"os error (\d+)", str(error))
            raise OSError(code and int(code[1]), str(error)) from error
        if excess := _excess_in_header(partial):
            raise _unloadable(path, excess)


def _unloadable(path: str, cause: str) -> OperandError:
    return OperandError(
        f"Cannot save {path}: {cause}, so it could not be loaded. Nothing was saved. "
        "Split the tensors among several files."
    )


def _excess_in_header(path: str | os.PathLike[str]) -> str | None:
    """Counts commas, since parsing is what would take the memory. Other faults are the package's to find."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(_MOST_HEADER_BYTES, os.fstat(file.fileno()).st_size):
            return None
        count = sum(file.read(min(MIB, length - start)).count(b",") for start in range(0, length, MIB))
    if count > _MOST_HEADER_VALUES:
        return f"its header has {count:,} values, over the limit of {_MOST_HEADER_VALUES:,}"
    return None


def check_header(path: str | os.PathLike[str]) -> None:
    if excess := _excess_in_header(path):
        raise FormatError(
            f"Cannot read {path}: {excess}, which is far beyond any real model. If it is damaged, download "
            "it again. If not, split it into several files, by the safetensors package."
        )


def load_safetensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Any safetensors file. Its tensors are mapped, and read when they are used."""
    safetensors = require("safetensors", "load_safetensors")
    path = os.path.expanduser(path)
    check_header(path)
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            description = (file.metadata() or {}).get(METADATA_KEY)
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise _unreadable(path, error) from error
    return tensors if description is None else assemble(path, tensors, description)


def assemble(path: str | os.PathLike[str], tensors: dict[str, Tensor], description: str) -> dict[str, Tensor]:
    """A file's tensors, with the parts of the quantized ones put together."""
    # An escaped character takes up to 12.
    if len(description) > MIB + sum(_MOST_BYTES_A_DESCRIPTION + 12 * len(name) for name in tensors):
        raise _unreadable(path, f"its {METADATA_KEY} is too long to describe its {len(tensors):,} tensors")
    try:
        return _assemble(tensors, json.loads(description))
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise _unreadable(path, error if isinstance(error, TorchspillError) else repr(error)) from error


def _unreadable(path: str | os.PathLike[str], cause: object) -> FormatError:
    return FormatError(f"Cannot read {os.fspath(path)}: {cause}. Download or save it again.")


def _assemble(tensors: dict[str, Tensor], description: Any) -> dict[str, Tensor]:
    """Takes the parts out of ``tensors``."""
    assembled = {}
    if description["version"] != _VERSION:
        raise FormatError(
            f"its quantized tensors have version {description['version']!r}, from a newer torchspill"
        )
    for name, entry in description["tensors"].items():
        parts = [tensors.pop(part) for part in part_names(name, entry)]
        try:
            assembled[name] = put_together(parts, entry)
        except TorchspillError as error:
            raise FormatError(f"the tensor {name!r}: {error}".rstrip(".")) from error
    return tensors | assembled
