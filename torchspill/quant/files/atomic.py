"""Replaces a file only when its successor is whole."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from torchspill.errors import OperandError, OperandTypeError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to write. Tensors that are mapped from the old file keep their values."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private.
        with suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        sync(partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(
            error.errno, f"{error.strerror or error}. Nothing was saved", os.fspath(path)
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # Some file systems cannot sync a folder.
        sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_saveable(tensors: Mapping[str, Tensor]) -> None:
    if not isinstance(tensors, Mapping):
        raise OperandTypeError(
            f"tensors must be a dict, such as a state_dict(), not {type(tensors).__name__}."
        )
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise OperandTypeError(
                f"Cannot save {name!r}: only tensors with str names, not {type(tensor).__name__}."
            )
        if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise OperandError(f"Cannot save {name!r}: it must be a dense tensor with values.")
