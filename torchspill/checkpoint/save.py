"""``save_checkpoint``."""

import contextlib
import os
import secrets
import zlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill._progress import with_progress
from torchspill._ranks import own_rank
from torchspill._sizes import MIB
from torchspill.checkpoint import names, trees, writing
from torchspill.checkpoint.boxes import Box, held_parts, identity, placements_of
from torchspill.checkpoint.manifest import Blob, Manifest, RankEntry, StoredTensor
from torchspill.checkpoint.optimizers import Optimizers, flatten, listed
from torchspill.checkpoint.ranks import together
from torchspill.errors import OperandError, OperandTypeError
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.tensor import PagedTensor

_CHUNK_BYTES = 16 * MIB


class _Offer(NamedTuple):
    """What a rank could write."""

    save_id: str
    # Of the model's and the optimizer's tensors, which every rank must agree on.
    shapes: dict[str, tuple[torch.dtype, tuple[int, ...]]]
    boxes: set[tuple[str, Box]]


class _Written(NamedTuple):
    file: tuple[str, int]
    tensors: dict[str, StoredTensor]
    leaves: dict[str, Blob]
    paths: dict[str, trees.Path]
    entry: RankEntry


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, extra: Any = None
) -> None:
    """Saves to the folder ``path``, within the budget. An earlier checkpoint there stays until this is whole.

    In a process group, every rank must call it, with the same path.

    Args:
        path: A folder, made if need be.
        model: Managed or not, and sharded, wrapped or quantized or not.
        optimizer: An optimizer of the model's parameters, a wrapper of one, or a list of them.
        extra: Tensors, arrays, numbers and strings, in dicts, lists and tuples. Each rank's own is kept.
    """
    folder = Path(os.path.expanduser(path))
    with contextlib.ExitStack() as stack:
        save = _Save(folder, stack)
        offers = together(lambda: save.offer(model, optimizer, extra))
        _check_alike(offers)
        checksums = together(lambda: save.write(offers))
        written = together(lambda: save.finish(checksums[0]))
        together(lambda: save.commit(written))


class _Save:
    """One rank's part. Its stages each end when every rank's have."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._rank = own_rank()
        self._flat = trees.Flattened()
        self._tied: dict[Hashable, dict[Box, Blob]] = {}

    def offer(self, model: nn.Module, optimizer: Optimizers, extra: Any) -> _Offer:
        flat, model, optimizers = self._flat, names.unwrapped(model), listed(optimizer)
        state = {"model": flat.add({names.canonical(k): v for k, v in model.state_dict().items()}, "model")}
        if optimizers:
            state |= flatten(model, optimizers, flat)
        self._state = trees.checked_encoding(state, "the state")
        shapes = {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in flat.tensors.items()}
        if self._rank:
            flat.leaves.clear()
        place = ("extra_of_rank", str(self._rank)) if self._rank else ("extra",)
        self._extra = trees.checked_encoding(flat.add(extra, *place), "extra")
        for key, tensor in flat.tensors.items():
            if key not in shapes and private.is_distributed(tensor):
                raise OperandTypeError(
                    f"Cannot save {key!r}: extra cannot hold a DTensor. Use full_tensor()."
                )
        if not self._rank:
            with writing.explaining_failure(self._folder):
                self._stack.enter_context(writing.owning(self._folder))
        boxes = {(key, box) for key, tensor in flat.tensors.items() for box in held_parts(tensor)}
        return _Offer(secrets.token_hex(8), shapes, boxes)

    def write(self, offers: list[_Offer]) -> dict[str, dict[Box, int]]:
        """What several ranks hold is written by the first. Returns the checksums of what is not sharded."""
        taken = set().union(*(offer.boxes for offer in offers[: self._rank]))
        self._checksums = {}
        with writing.explaining_failure(self._folder):
            self._file = writing.DataFile(self._folder, offers[0].save_id, self._rank)
            self._stack.callback(self._file.close)
            self._tensors = {
                key: self._store(key, taken) for key in with_progress("saving", self._flat.tensors)
            }
        for key, tensor in self._flat.tensors.items():
            if key in offers[0].shapes and not private.is_distributed(tensor):
                whole = (chunk for part in held_parts(tensor).items() for chunk in _chunks(*part))
                own = {box: zlib.crc32(data) for box, data in whole} if self._rank else None
                self._checksums[key] = self._tensors[key].checksums() if own is None else own
        return {} if self._rank else self._checksums

    def finish(self, first_ranks_checksums: dict[str, dict[Box, int]]) -> _Written:
        """What is not sharded need not be a replica: each rank has its own BatchNorm statistics."""
        file = self._file
        with writing.explaining_failure(self._folder):
            differing = [
                key for key, sums in self._checksums.items() if sums != first_ranks_checksums.get(key)
            ]
            own = {key: self._store(key, set()) for key in differing}
            leaves = {key: file.append(data) for key, data in self._flat.leaves.items()}
            entry = RankEntry(file.append(self._state), file.append(self._extra), own)
            file.sync()
        return _Written((file.name, file.size), self._tensors, leaves, self._flat.paths, entry)

    def _store(self, key: str, taken: set[tuple[str, Box]]) -> StoredTensor:
        tensor = self._flat.tensors[key]
        stored = StoredTensor(tensor.dtype, tuple(tensor.shape), {}, placements_of(tensor))
        for held, part in held_parts(tensor).items():
            if (key, held) not in taken and (held.volume or not tensor.numel()):
                if (same := (identity(tensor), held)) not in self._tied:
                    self._tied[same] = {box: self._file.append(data) for box, data in _chunks(held, part)}
                stored.chunks.update(self._tied[same])
        return stored

    def commit(self, written: list[_Written]) -> None:
        if self._rank:
            return
        manifest = Manifest(dict(each.file for each in written), {}, [each.entry for each in written])
        leaves: dict[str, Blob] = {}
        paths: dict[str, trees.Path] = {}
        for each in written:
            leaves |= each.leaves
            paths |= each.paths
            for key, tensor in each.tensors.items():
                manifest.tensors.setdefault(key, tensor._replace(chunks={})).chunks.update(tensor.chunks)
        for key, tensor in manifest.tensors.items():
            if not tensor.is_whole():
                raise OperandError(
                    f"Cannot save {key!r}: the ranks' shards do not make up the whole of it. "
                    "Shard it by torch's Shard and Replicate placements."
                )
        with writing.explaining_failure(self._folder):
            writing.commit(self._folder, manifest, manifest.to_bytes(leaves, paths))


def _check_alike(offers: list[_Offer]) -> None:
    for rank, offer in enumerate(offers):
        if different := offer.shapes.items() ^ offers[0].shapes.items():
            raise OperandError(
                f"Cannot save: rank {rank} and rank 0 disagree about {min(key for key, _ in different)!r}. "
                "Every rank must have the same model and optimizer."
            )


def _chunks(held: Box, part: Tensor) -> Iterator[tuple[Box, memoryview]]:
    nbytes = _CHUNK_BYTES
    if isinstance(part, PagedTensor):  # Saving and loading each hold a few copies of one, outside the budget.
        nbytes = min(max(storage_of(part).pager.block_bytes, MIB), nbytes)
    for box in held.cut(nbytes // part.element_size()):
        yield box, trees.encode(_values_of(part[box.within(held)]))


def _values_of(piece: Tensor) -> Tensor:
    if isinstance(piece, PagedTensor) and piece.is_contiguous():
        piece = piece._ordinary_copy()  # It needs no room in the budget, so a full spill disk is no obstacle.
        if piece.is_cpu and not (piece.is_conj() or piece.is_neg()):
            return piece
    return torch.empty(piece.shape, dtype=piece.dtype, device=private.CPU).copy_(piece)
