"""Makes the user's weight files the sources of paged tensors."""

import bisect
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor, UntypedStorage

from torchspill import _libc
from torchspill._sizes import KIB
from torchspill.errors import OptionError
from torchspill.memory.paged import rearranging
from torchspill.memory.paged.lender import Lender
from torchspill.memory.paged.tensor import wrap
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.storage import ALIGNMENT, SMALLEST_PAGED_BYTES, empty_storage
from torchspill.memory.tiers.folder import file_system_of
from torchspill.memory.tiers.source_file import SourceFile
from torchspill.memory.tiers.sources import Checked, FileBytes, Source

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


def check_in_place(in_place: object) -> None:
    if in_place not in (None, True, False):
        raise OptionError(f"in_place must be None, True or False, not {in_place!r}.")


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
            reason = f"{hazard}. If it will be left alone, pass in_place=True, or --in-place"
        elif self._in_place is False:
            reason = "in_place=False"
        if reason is not None:
            self._to_copy.append(file)
        self._pager.files[file.path] = reason
        return WeightFile(file, self._pager)

    def finish(self) -> None:
        if self._to_copy:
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
