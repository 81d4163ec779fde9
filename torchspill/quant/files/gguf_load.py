"""Reads a GGUF file, lazily."""

import itertools
import math
import mmap
import os
import struct
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill import _libc
from torchspill import _torch as private
from torchspill._optional import require
from torchspill.errors import FormatError
from torchspill.quant.files.gguf_limits import OverLimitError, check_header
from torchspill.quant.formats import PLAIN_TYPES, stored_format
from torchspill.quant.qtensor import QTensor


def load_gguf(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata. Quantized tensors are QTensors, and the others ordinary ones.

    They are mapped from the file, and read when they are used. Changing one does not change the file.
    """
    require("gguf", "load_gguf")
    from torchspill.quant.files.gguf_package import Reader

    path = os.path.expanduser(path)
    with open(path, "rb") as file:
        try:
            check_header(file)
            reader, tensors = Reader(Path(path)), {}
            for name, *entry in reader.entries:
                try:
                    tensors[name] = _map_tensor(file.fileno(), *entry)  # type: ignore[arg-type]
                except (ValueError, RuntimeError) as error:
                    raise ValueError(f"the tensor {name!r}: {error}".rstrip(".")) from error
            _check_apart(tensors, {name: start for name, _, _, start in reader.entries})
        except OverLimitError as error:
            raise FormatError(
                f"Cannot read {path}: {error}, which is far beyond any real model. If it is damaged, "
                "download or convert it again. If not, write it with less in its header, by the gguf package."
            ) from error
        except (ValueError, KeyError, struct.error) as error:
            raise FormatError(
                f"Cannot read {path}: {error}. It is truncated, damaged or of a newer kind: "
                "download or convert it again."
            ) from error
    return tensors, reader.metadata


def _check_apart(tensors: dict[str, Tensor], starts: dict[str, int]) -> None:
    """A damaged type or shape often shows only so."""
    sizes = {name: getattr(tensor, "qdata", tensor).nbytes for name, tensor in tensors.items()}
    extents = sorted((starts[name], starts[name] + size, name) for name, size in sizes.items() if size)
    for (start, stop, name), (next_start, next_stop, next_name) in itertools.pairwise(extents):
        if next_start < stop and (start, stop) != (next_start, next_stop):
            raise ValueError(f"the tensor {name!r} runs into {next_name!r}")


def _map_tensor(descriptor: int, shape: tuple[int, ...], type_id: int, start: int) -> Tensor:
    format = None if type_id in PLAIN_TYPES else stored_format(type_id)
    dtype = PLAIN_TYPES.get(type_id, torch.uint8)
    if format is not None:
        if not shape or shape[-1] % format.block:
            raise ValueError(f"the shape {list(shape)} is not whole blocks of {format.name}")
        shape = (*shape[:-1], format.bytes_of(shape[-1]))
    nbytes, file_bytes = math.prod(shape) * dtype.itemsize, os.fstat(descriptor).st_size
    if max(shape, default=0) >= 1 << 62 or (nbytes and start + nbytes > file_bytes):
        raise ValueError(f"it needs {nbytes:,} bytes at {start:,}, but the file has only {file_bytes:,}")
    if nbytes and start % dtype.itemsize:
        raise ValueError(f"it starts at {start:,}, which is not aligned")
    storage = _Mapping(descriptor, start, nbytes).storage() if nbytes else torch.UntypedStorage(0)
    data = torch.empty(0, dtype=dtype, device=private.CPU).set_(storage, 0, shape)  # type: ignore[call-overload]
    return data if format is None else QTensor(data, format.name)


class _Mapping:
    """One for each tensor, so that its pages leave RSS when it goes."""

    def __init__(self, descriptor: int, start: int, nbytes: int) -> None:
        self._lead, self._nbytes = start % _libc.PAGE, nbytes
        self._length = self._lead + nbytes
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _libc.MAP_NORESERVE
        self._address = _libc.map_memory(self._length, protection, flags, 0, descriptor, start - self._lead)
        weakref.finalize(self, _libc.library().munmap, self._address, self._length).atexit = False

    def storage(self) -> torch.UntypedStorage:
        return private.storage_at(self._address + self._lead, self._nbytes, self)

    def drop_pages(self) -> None:
        _libc.advise(self._address, self._length, mmap.MADV_DONTNEED)


def drop_pages(mapped: Tensor) -> None:
    """Takes what has been read of a loaded tensor out of RSS. It must not have been changed."""
    if mapped.nbytes:
        mapped.untyped_storage().owner.drop_pages()  # type: ignore[attr-defined]
