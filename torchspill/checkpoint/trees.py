"""Nested state, taken apart as torch.distributed.checkpoint would, and put together again."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.checkpoint.boxes import stored_parts
from torchspill.errors import OperandError, OperandTypeError
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.quant.files.parts import describe, part_names, put_together
from torchspill.quant.packed import PackedTensor

Path = tuple[str | int, ...]
_TENSOR, _QUANTIZED = "torchspill.tensor", "torchspill.quantized"


def is_streamed(value: object) -> bool:
    """Whether it is stored in chunks. Anything else is pickled whole."""
    local = private.local_part(value) if isinstance(value, Tensor) else None
    return (
        (isinstance(local, PagedTensor | nn.Parameter) or type(local) is Tensor)
        and not isinstance(local, PackedTensor)
        and local.layout is torch.strided
        and not (local.is_nested or local.is_quantized)
    )


class Flattened:
    """The tensors and the other leaves of some trees, by key."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.leaves: dict[str, bytes] = {}
        self.paths: dict[str, Path] = {}

    def add(self, value: Any, *path: str | int) -> Any:
        """Returns the tree with a stand-in for each tensor."""
        if isinstance(value, dict):
            skeleton = copy.copy(value)
            for key, item in value.items():
                skeleton[key] = self.add(item, *path, str(key))
            return skeleton
        if type(value) is list and _has_branches(value):
            return [self.add(item, *path, index) for index, item in enumerate(value)]
        if isinstance(packed := private.local_part(value), PackedTensor):
            parts = zip(part_names(str(path[-1]), describe(packed)), stored_parts(value), strict=True)
            return {
                _QUANTIZED: describe(packed),
                "parts": [self.add(p, *path[:-1], name) for name, p in parts],
            }
        key = ".".join(map(str, path))
        if self.paths.setdefault(key, path) is not path:
            raise OperandError(f"Cannot save: two entries would both be named {key!r}. Rename one.")
        if isinstance(value, Tensor) and (value.is_meta or nn.parameter.is_lazy(value)):
            raise OperandError(f"Cannot save {key!r}: it has no values yet. Initialize or load it first.")
        if is_streamed(value):
            self.tensors[key] = value
            return stand_in(key)
        self.leaves[key] = checked_encoding(value, key)
        return value


def _has_branches(items: list[Any]) -> bool:
    return any(isinstance(i, Tensor | dict) or (type(i) is list and _has_branches(i)) for i in items)


def stand_in(key: str) -> dict[str, Any]:
    return {_TENSOR: key}


def key_of(skeleton: Any) -> str | None:
    """If it stands in for a tensor."""
    return skeleton.get(_TENSOR) if type(skeleton) is dict else None


def quantized_parts(skeleton: Any) -> tuple[dict[str, Any], list[str]] | None:
    """The description and the parts' keys, if it stands in for a quantized tensor."""
    if type(skeleton) is dict and _QUANTIZED in skeleton:
        return skeleton[_QUANTIZED], [part[_TENSOR] for part in skeleton["parts"]]
    return None


def with_tensors(skeleton: Any, make: Callable[[str], Tensor]) -> Any:
    if (key := key_of(skeleton)) is not None:
        return make(key)
    if (quantized := quantized_parts(skeleton)) is not None:
        return put_together([make(key) for key in quantized[1]], quantized[0])
    if isinstance(skeleton, dict):
        tree = copy.copy(skeleton)
        for name, item in skeleton.items():
            tree[name] = with_tensors(item, make)
        return tree
    return [with_tensors(item, make) for item in skeleton] if type(skeleton) is list else skeleton


def encode(value: Any) -> memoryview:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getbuffer()


def decode(data: bytes) -> Any:
    """Runs no code from the data. numpy's arrays are allowed, for its generators' states."""
    arrays: list[Any] = [
        numpy.ndarray,
        numpy.dtype,
        numpy.empty(0).__reduce__()[0],
        numpy.float64(0).__reduce__()[0],
    ]
    dtypes = {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    # Leaving the context would take away those that the program has allowed itself.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in (*arrays, *dtypes) if each not in allowed]):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def checked_encoding(value: Any, key: str) -> bytes:
    """What could not be loaded is refused now, while the program can still do something about it."""
    _refuse_shards(value, key)
    try:
        data = bytes(encode(value))
        decode(data)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise OperandTypeError(
            f"Cannot save {key!r}, a {type(value).__name__}: a checkpoint holds only what loads without "
            "running code. Use tensors, arrays, numbers, strings, lists, tuples and dicts, such as a "
            "scheduler's state_dict()."
        ) from error
    return data


def _refuse_shards(value: Any, key: str) -> None:
    if private.is_distributed(value):
        raise OperandTypeError(
            f"Cannot save {key!r}: a DTensor is saved only as a dense tensor of the model or of the "
            "optimizer, outside any tuple. Save its full_tensor()."
        )
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    ):
        _refuse_shards(item, key)
