"""Makes a pretrained model's weight files the sources of paged tensors."""

import bisect
import json
import pickle
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor, UntypedStorage

from torchspill import _libc
from torchspill._progress import with_progress
from torchspill._sizes import KIB
from torchspill.errors import FormatError
from torchspill.memory.paged import rearranging
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.paged.tensor import PagedTensor, wrap
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.storage import ALIGNMENT, SMALLEST_PAGED_BYTES, empty_storage
from torchspill.memory.tiers.folder import file_system_of
from torchspill.memory.tiers.source_file import SourceFile
from torchspill.memory.tiers.sources import Checked, Converted, FileBytes, Source
from torchspill.quant import QTensor
from torchspill.quant.files.safetensors import METADATA_KEY, assemble, check_header
from torchspill.quant.formats import stored_format
from torchspill.quant.packed import PackedTensor

# The size of a unit, and what looks at some, as rows of bytes, when they are first read. It may raise.
Check: TypeAlias = tuple[int, Callable[[Tensor], None]]

_BYTES_CHECKED_AT_ONCE = 64 * KIB
# On these, a file that is open outlives its name, and every write to it shows in its times.
_KEEP_OPEN_FILES = frozenset(
    (
        "bcachefs",
        "btrfs",
        "erofs",
        "ext2",
        "ext3",
        "ext4",
        "f2fs",
        "overlay",
        "squashfs",
        "tmpfs",
        "xfs",
        "zfs",
    )
)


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
    _map(path)


class WeightFiles:
    """Those of one load. Tensors stay in their files, until ``finish`` copies the ones that may not."""

    def __init__(self, pager: Lender, in_place: bool | None) -> None:
        self._pager, self._in_place = pager, None if in_place is None else bool(in_place)
        self._to_copy: list[SourceFile] = []

    def open(self, path: Path, hazard: str | None = None) -> "WeightFile":
        """``hazard`` says why files of its kind cannot be counted on."""
        file, system = SourceFile(path), file_system_of(path)
        if system not in _KEEP_OPEN_FILES:
            hazard = f"on {system}, deleting or replacing it may lose them"
        elif not file.is_watched:
            hazard = "inotify has no room to watch it for writes"
        reason = None
        if self._in_place is None and hazard is not None:
            reason = f"{hazard}. If it will be left alone, pass in_place=True"
        elif self._in_place is False:
            reason = "in_place=False"
        if reason is not None:
            self._to_copy.append(file)
        self._pager.files[file.path] = reason
        return WeightFile(file, self._pager)

    def finish(self) -> None:
        with self._pager.exclusive():
            self._pager.copy_from(self._to_copy)


class WeightFile:
    def __init__(self, file: SourceFile, pager: Lender) -> None:
        self._file, self._pager = file, pager
        self._mappings: list[_libc.Mapping] = []

    def tensor(self, mapped: Tensor, name: str, check: Check | None = None) -> Tensor:
        """A paged tensor with the values of one that is mapped from the file, and has not been changed.

        It is aligned as that is, since plain transformers computes with the mapped one.
        """
        offset = self._offset_of(mapped) if mapped.is_contiguous() and mapped.nbytes else None
        layout = rearranging.contiguous(mapped.dtype, mapped.shape)
        if offset is None:
            return self.copy(mapped, name, check)
        source: Source = FileBytes(self._file, offset, mapped.nbytes)
        source = source if check is None else Checked(source, *check)
        if mapped.nbytes < SMALLEST_PAGED_BYTES:
            return layout.over(_beginning_of(source))
        if check is not None:
            _beginning_of(source)  # So that a file that is wrong throughout is refused at once.
        with self._pager.exclusive():
            self._pager.tidy()
            return wrap(*rearranging.create(self._pager, source, layout, name, alignment=1))

    def _offset_of(self, mapped: Tensor) -> int | None:
        """None if its reader has had to copy it, or the file has just been replaced."""
        address = mapped.data_ptr()
        for _ in range(2):
            index = bisect.bisect_right(self._mappings, address, key=lambda each: each.start) - 1
            if index >= 0 and address + mapped.nbytes <= (found := self._mappings[index]).stop:
                return found.offset + address - found.start
            self._mappings = [each for each in _libc.mappings() if each.inode == self._file.inode]
        return None

    def copy(self, values: Tensor, name: str, check: Check | None = None) -> Tensor:
        if check is not None and values.nbytes:
            check[1](values.reshape(-1).view(torch.uint8).view(-1, check[0]))
        if values.nbytes < SMALLEST_PAGED_BYTES or not values.is_contiguous():
            return values.clone()
        with self._pager.exclusive():
            lead = values.data_ptr() % ALIGNMENT
            blank = self._pager.create(values.nbytes, Label(Kind.TEMPORARY, name), lead)
        return wrap(blank, rearranging.contiguous(values.dtype, values.shape)).copy_(values)


def _beginning_of(source: Source) -> UntypedStorage:
    values = empty_storage(min(source.nbytes, _BYTES_CHECKED_AT_ONCE), source.phase(0))
    source.read(0, values.nbytes(), values.data_ptr())
    return values


def expanded(weight: PackedTensor, dtype: torch.dtype) -> Tensor:
    """Paged, if its blocks are. If those are still only in their file, they are decoded as they are read."""
    qdata = weight.qdata
    if isinstance(weight, QTensor) and isinstance(qdata, PagedTensor) and weight.is_contiguous():
        storage, format = storage_of(qdata), stored_format(weight.ggml_dtype)

        def decode(blocks: Tensor, target: Tensor) -> None:
            target.view(dtype).copy_(QTensor(blocks.clone(), format.name).dequantize(dtype))

        with storage.pager.exclusive():
            if rearranging.is_as_loaded(qdata) and (blocks := rearranging.source_of(qdata, qdata.dtype)):
                source = Converted(blocks, format.nbytes, format.block * dtype.itemsize, decode)
                layout = rearranging.contiguous(dtype, weight.shape)
                return wrap(*rearranging.create(storage.pager, source, layout, storage.label.name))
    return qdata.new_empty(weight.shape, dtype=dtype).copy_(weight)


def read_weights(path: Path, files: WeightFiles) -> dict[str, Tensor]:
    """A file's tensors, paged, in the file's dtypes."""
    is_a_pickle = path.suffix != ".safetensors"
    file = files.open(path, "torch.save would write over it" if is_a_pickle else None)
    mapped, quantized = _map(path)
    # torch.load has turned the bytes of a file from another kind of machine round, in its own pages.
    read = file.copy if is_a_pickle and _is_swapped(path) else file.tensor
    tensors = {
        name: tensor.clone() if isinstance(tensor, PackedTensor) else read(tensor, name)
        for name, tensor in with_progress("loading", mapped.items())
    }
    return tensors if quantized is None else assemble(path, tensors, quantized)


def _is_swapped(pickled: Path) -> bool:
    with zipfile.ZipFile(pickled) as archive:
        orders = [archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")]
    return any(order != sys.byteorder.encode() for order in orders)


def _map(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """Tensors that are not yet read, and the description of those that are the parts of quantized ones."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".safetensors":
            check_header(path)
            file = safe_open(path, framework="pt")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return tensors, (file.metadata() or {}).get(METADATA_KEY)
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise RuntimeError("it is not a state dict")
        return tensors, None
    except FormatError:
        raise
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise FormatError(
            f"Cannot read the weights in {path}: {error}. "
            "Download the model again, or save it again as safetensors."
        ) from error
