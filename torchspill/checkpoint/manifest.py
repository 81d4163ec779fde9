"""The ``.metadata`` file: torch's pickle, for torch, and after it the manifest, which is all that we read."""

import hashlib
import json
import math
import os
import pickle
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from torchspill import _torch as private
from torchspill._sizes import MIB, format_size
from torchspill.checkpoint.boxes import Box, Placements
from torchspill.errors import FormatError, MissingCheckpointError, SaveError
from torchspill.quant.files.parts import dtype_name

VERSION = 1
FILE_NAME = ".metadata"
DATA_FILE = re.compile(r"torchspill-[0-9a-f]{16}-[0-9]+\.distcp")
_MAGIC = b"torchspill"
# The manifest's length, the SHA-256 of all that comes before that, and the magic.
_TRAILER = struct.Struct(f"<Q32s{len(_MAGIC)}s")
# Over a million chunks. Parsing takes many times the memory of the text.
_MOST_BYTES = 128 * MIB


class Blob(NamedTuple):
    """The output of one ``torch.save``."""

    file: str
    offset: int
    length: int
    crc32: int


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: dict[Box, Blob]
    placements: Placements

    def checksums(self) -> dict[Box, int]:
        return {box: blob.crc32 for box, blob in self.chunks.items()}

    def is_whole(self) -> bool:
        whole = Box((0,) * len(self.shape), self.shape)
        inside = all(box.overlap(whole) == box for box in self.chunks if box.volume)
        return inside and sum(box.volume for box in self.chunks) == math.prod(self.shape)


class RankEntry(NamedTuple):
    state: Blob
    extra: Blob
    # Its copies of tensors that are not sharded, where they differ from rank 0's.
    tensors: dict[str, StoredTensor]


@dataclass
class Manifest:
    files: dict[str, int]
    tensors: dict[str, StoredTensor]
    ranks: list[RankEntry]

    def to_bytes(self, leaves: dict[str, Blob], paths: dict[str, Any]) -> bytes:
        """``leaves`` and ``paths`` are for torch's reader."""
        ranks = [rank._asdict() | {"tensors": _described(rank.tensors)} for rank in self.ranks]
        fields = {
            "version": VERSION,
            "files": self.files,
            "tensors": _described(self.tensors),
            "ranks": ranks,
        }
        text = json.dumps(fields).encode()
        if len(text) > _MOST_BYTES:
            raise SaveError(
                f"Cannot save: the checkpoint's manifest would be {format_size(len(text))}, and the limit is "
                f"{format_size(_MOST_BYTES)}. An earlier checkpoint there is unchanged. Join small tensors, "
                "or save parts of the model to separate folders."
            )
        body = pickle.dumps(self._for_torch(leaves, paths)) + text
        return body + _TRAILER.pack(len(text), hashlib.sha256(body).digest(), _MAGIC)

    def _for_torch(self, leaves: dict[str, Blob], paths: dict[str, Any]) -> object:
        from torch.distributed.checkpoint import metadata as dcp

        entries: dict[str, Any] = {key: dcp.BytesStorageMetadata() for key in leaves}
        blobs = {dcp.MetadataIndex(key): blob for key, blob in leaves.items()}
        for key, (dtype, shape, chunks, _) in self.tensors.items():
            boxes = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box in chunks]
            entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), boxes)
            blobs |= {dcp.MetadataIndex(key, box.offsets): blob for box, blob in chunks.items()}
        locations = {index: private.checkpoint_location(*blob[:3]) for index, blob in blobs.items()}
        return dcp.Metadata(entries, paths, locations, dcp.StorageMeta(), version="1.0.0")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            with open(folder / FILE_NAME, "rb") as file:
                text = _checked_text(folder, file)
        except (FileNotFoundError, NotADirectoryError):
            raise MissingCheckpointError(
                f"There is no checkpoint at {folder}: it must be a folder with a {FILE_NAME} file. Check the "
                "path, and that hidden files were copied."
            ) from None
        except OSError as error:
            raise damaged(folder, f"{FILE_NAME} cannot be read ({error.strerror})") from error
        try:
            fields = json.loads(text)
            if fields["version"] != VERSION:
                raise FormatError(
                    f"Cannot load {folder}: its format is version {fields['version']!r}, and this torchspill "
                    f"reads up to {VERSION}. Upgrade torchspill."
                )
            return cls._parse(fields)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(folder, f"{FILE_NAME} makes no sense ({error!r})") from error

    @classmethod
    def _parse(cls, fields: dict[str, Any]) -> "Manifest":
        files = dict(zip(fields["files"], _counts(fields["files"].values()), strict=True))
        if not all(map(DATA_FILE.fullmatch, files)):
            raise ValueError("it names a file that is not one of a checkpoint's")

        def blob(file: str, *numbers: int) -> Blob:
            found = Blob(file, *_counts(numbers))
            if found.offset + found.length > files[file]:
                raise ValueError(f"it points past the end of {file}")
            return found

        def tensor(key: str, entry: dict[str, Any]) -> StoredTensor:
            chunks = {Box(_counts(at), _counts(sizes)): blob(*place) for at, sizes, place in entry["chunks"]}
            found = StoredTensor(
                vars(torch)[entry["dtype"]], _counts(entry["shape"]), chunks, entry["placements"]
            )
            if not isinstance(found.dtype, torch.dtype) or not found.is_whole():
                raise ValueError(f"the tensor {key!r} is incomplete")
            return found

        def tensors(owner: dict[str, Any]) -> dict[str, StoredTensor]:
            return {key: tensor(key, entry) for key, entry in owner["tensors"].items()}

        ranks = [
            RankEntry(blob(*rank["state"]), blob(*rank["extra"]), tensors(rank)) for rank in fields["ranks"]
        ]
        if not ranks:
            raise ValueError("it has no ranks")
        return cls(files, tensors(fields), ranks)


def _checked_text(folder: Path, file: BinaryIO) -> bytes:
    """The manifest. The pickle before it is only hashed, a piece at a time."""
    body_bytes = file.seek(max(os.fstat(file.fileno()).st_size - _TRAILER.size, 0))
    trailer = file.read(_TRAILER.size)
    if len(trailer) < _TRAILER.size or not trailer.endswith(_MAGIC):
        raise FormatError(
            f"Cannot load {folder}: {FILE_NAME} is truncated, or was not written by save_checkpoint. "
            "Use an earlier checkpoint or, for another program's, torch.distributed.checkpoint.load."
        )
    length, digest, _ = _TRAILER.unpack(trailer)
    if body_bytes >= length > _MOST_BYTES:
        raise FormatError(
            f"Cannot load {folder}: the manifest in {FILE_NAME} is {format_size(length)}, and the limit is "
            f"{format_size(_MOST_BYTES)}. Use an earlier checkpoint or, if you trust this one, "
            "torch.distributed.checkpoint.load."
        )
    file.seek(0)
    found = hashlib.sha256()
    for start in range(0, body_bytes, MIB):
        found.update(file.read(min(MIB, body_bytes - start)))
    if found.digest() != digest or length > body_bytes:
        raise damaged(folder, f"{FILE_NAME} does not match its checksum")
    file.seek(body_bytes - length)
    return file.read(length)


def _described(tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    return {
        key: tensor._asdict()
        | {"dtype": dtype_name(tensor.dtype), "chunks": [[*box, blob] for box, blob in tensor.chunks.items()]}
        for key, tensor in tensors.items()
    }


def _counts(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a size is not a whole number")
    return tuple(values)


def damaged(folder: Path, cause: str) -> FormatError:
    return FormatError(f"The checkpoint {folder} is damaged: {cause}. Use an earlier one, or copy it again.")
