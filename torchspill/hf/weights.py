"""Streams a pretrained model's weight files into a manager."""

import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from torchspill._progress import with_progress
from torchspill._sizes import MIB
from torchspill.errors import FormatError
from torchspill.memory.paged.lender import Lender
from torchspill.memory.paged.tensor import wrap
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.layout import Layout, contiguous_strides
from torchspill.memory.stateful.storage import ALIGNMENT, SMALLEST_PAGED_BYTES, empty_storage
from torchspill.quant.files.safetensors import METADATA_KEY, assemble, check_header
from torchspill.quant.packed import PackedTensor

# Mapped pages count in RSS, so a file is mapped anew after this much of it has been read.
_BYTES_FOR_EACH_MAPPING = 32 * MIB


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it must list files inside the model's folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(
            f"{index} is not an index of shards ({error!r}). Download the model again."
        ) from error
    return names


def check_readable(path: Path) -> None:
    path.stat()  # An OSError if it is missing, and a FormatError if it is damaged.
    _Reader(path)


class WeightFiles:
    def __init__(self, pager: Lender, in_place: bool | None) -> None:
        self.pager = pager

    def open(self, path: Path) -> "WeightFile":
        return WeightFile(self.pager)

    def finish(self) -> None:
        pass


class WeightFile:
    def __init__(self, pager: Lender) -> None:
        self._pager = pager

    def tensor(self, mapped: Tensor, name: str, check: "Check | None" = None) -> Tensor:
        if check is not None:
            check[1](mapped.reshape(-1).view(torch.uint8).view(-1, check[0]))
        return blank_tensor(mapped, name, self._pager).copy_(mapped)


Check = tuple[int, Callable[[Tensor], None]]


def expanded(weight: PackedTensor, dtype: torch.dtype) -> Tensor:
    return weight.qdata.new_empty(weight.shape, dtype=dtype).copy_(weight)


def read_weights(path: Path, files: WeightFiles) -> Iterator[tuple[str, Tensor]]:
    """Paged copies of a file's tensors, in the file's dtypes."""
    reader, pager = _Reader(path), files.pager
    paged = ((name, _page(name, reader, pager)) for name in with_progress("loading", reader.names))
    return paged if reader.quantized is None else iter(assemble(path, dict(paged), reader.quantized).items())


def blank_tensor(like: Tensor, name: str, pager: Lender) -> Tensor:
    """Contiguous, and paged unless it is tiny."""
    # Aligned as in the file, like the mapped weights that transformers computes with.
    lead = like.data_ptr() % ALIGNMENT
    layout = Layout(like.dtype, like.shape, contiguous_strides(like.shape), 0)
    if like.nbytes < SMALLEST_PAGED_BYTES:
        return layout.over(empty_storage(like.nbytes, lead))
    with pager.exclusive():
        return wrap(pager.create(like.nbytes, Label(Kind.TEMPORARY, name), lead), layout)


def _page(name: str, reader: "_Reader", pager: Lender) -> Tensor:
    source = reader.tensor(name)
    if isinstance(source, PackedTensor) or not source.is_contiguous() or not source.nbytes:
        reader.count(source.nbytes)
        return source.clone()
    paged = blank_tensor(source, name, pager)
    length = _BYTES_FOR_EACH_MAPPING // source.element_size()
    del source
    for index, target in enumerate(paged.view(-1).split(length)):
        target.copy_(reader.tensor(name).view(-1)[index * length : (index + 1) * length])
        reader.count(target.nbytes)
    return paged


class _Reader:
    """Gives tensors that are mapped from the file, and not yet read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.quantized: str | None = None
        if path.suffix == ".safetensors":
            check_header(path)
        self._open()

    def tensor(self, name: str) -> Tensor:
        with self._naming_the_file():
            return self._get(name)

    def count(self, nbytes: int) -> None:
        self._bytes_read += nbytes
        if self._bytes_read >= _BYTES_FOR_EACH_MAPPING:
            self._open()

    def _open(self) -> None:
        from safetensors import safe_open

        self._bytes_read = 0
        self._get: Callable[[str], Tensor]
        with self._naming_the_file():
            if self._path.suffix == ".safetensors":
                file = safe_open(self._path, framework="pt")
                self.names, self._get = list(file.keys()), file.get_tensor
                self.quantized = (file.metadata() or {}).get(METADATA_KEY)
            else:
                tensors = torch.load(self._path, map_location="cpu", mmap=True, weights_only=True)
                if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
                    raise RuntimeError("it is not a state dict")
                self.names, self._get = list(tensors), tensors.__getitem__

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError) as error:
            raise FormatError(
                f"Cannot read the weights in {self._path}: {error}. "
                "Download the model again, or save it again as safetensors."
            ) from error
