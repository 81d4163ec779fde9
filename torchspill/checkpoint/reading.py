"""Reads a checkpoint's folder, a chunk at a time, and checks all that it reads."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.checkpoint import trees
from torchspill.checkpoint.boxes import Box, held_parts
from torchspill.checkpoint.manifest import Blob, Manifest, damaged


class Reader:
    """The files stay open, so a save that replaces them meanwhile does no harm."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack, rank: int, rank_count: int) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        # On other ranks than saved it, rank 0's copies stand for all, and these keys are in doubt.
        ranks = self.manifest.ranks
        self._entry = ranks[rank] if rank_count == len(ranks) else ranks[0]
        self.in_doubt = set() if rank_count == len(ranks) else {key for each in ranks for key in each.tensors}
        self.tensors = self.manifest.tensors | self._entry.tensors
        self._extra = ranks[rank if rank < len(ranks) else 0].extra
        self._descriptors: dict[str, int] = {}
        for name, size in self.manifest.files.items():
            try:
                descriptor = self._descriptors[name] = os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK)
            except OSError as error:
                raise damaged(folder, f"{name} cannot be opened ({error.strerror})") from error
            stack.callback(os.close, descriptor)
            if (found := os.fstat(descriptor).st_size) != size:
                raise damaged(folder, f"{name} has {found:,} bytes, and should have {size:,}")

    def state(self) -> Any:
        return self._value(self._entry.state, "the list of its contents")

    def extra(self) -> Any:
        return self._value(self._extra, "extra")

    def _value(self, blob: Blob, what: str) -> Any:
        try:
            with open(self._descriptors[blob.file], "rb", closefd=False) as file:
                file.seek(blob.offset)
                data = file.read(blob.length)
        except OSError as error:
            raise damaged(self.folder, f"{blob.file} cannot be read ({error.strerror})") from error
        if zlib.crc32(data) != blob.crc32:
            raise damaged(self.folder, f"{what}, in {blob.file}, does not match its checksum")
        try:
            return trees.decode(data)
        except MemoryError:
            raise
        except Exception as error:
            raise damaged(self.folder, f"{what}, in {blob.file}, is not plain data") from error

    def blank(self, key: str, beside: Tensor | None = None, device: torch.device | None = None) -> Tensor:
        """A whole tensor to fill. It is paged if ``beside`` is, and by default on its device."""
        dtype, shape, *_ = self.tensors[key]
        if beside is None or not shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return private.local_part(beside).new_empty(shape, dtype=dtype, device=device)

    def check(self, key: str, target: Tensor) -> None:
        """Reads all that ``fill`` would."""
        for _ in self._copies(key, target):
            pass

    def fill(self, key: str, target: Tensor) -> Tensor:
        for part, values in self._copies(key, target):
            part.copy_(values)
        return target

    def _copies(self, key: str, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        stored = self.tensors[key]
        for held, part in held_parts(target).items():
            for box, blob in stored.chunks.items():
                if (common := box.overlap(held)).volume:
                    yield part[common.within(held)], self._chunk(key, box, blob)[common.within(box)]

    def _chunk(self, key: str, box: Box, blob: Blob) -> Tensor:
        chunk = self._value(blob, f"the tensor {key!r}")
        expected = (self.tensors[key].dtype, box.sizes, torch.strided, False)
        if type(chunk) is not Tensor or (chunk.dtype, chunk.shape, chunk.layout, chunk.is_meta) != expected:
            raise damaged(self.folder, f"a chunk of {key!r}, in {blob.file}, is not what it should be")
        return chunk.detach()
