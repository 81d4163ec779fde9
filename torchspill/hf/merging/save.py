"""``save_merged``."""

import os
import warnings
from pathlib import Path

import torch
from torch import nn

from torchspill._optional import require
from torchspill._sizes import parse_size
from torchspill.errors import OptionError
from torchspill.hf.merging.folder import save_folder
from torchspill.hf.merging.gguf import save_file, weight_format
from torchspill.hf.merging.plain import PlainModel
from torchspill.hf.merging.rounding import MergeReport, Rounding

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Less of the tuning than this gets a warning.
_LEAST_KEPT = 0.9


def save_merged(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "5GB",
) -> MergeReport:
    """Saves a transformers model with its active LoRA adapters merged in. The model does not change.

    It works a few rows at a time. A failure leaves what was at ``path`` as it was.

    Args:
        model: A transformers model, or PEFT's around one. Its weights may be paged, and quantized.
        path: A folder, for plain transformers. Or, if the model came from a GGUF file, a ``.gguf`` file.
        format: For a ``.gguf`` file, that of the tensors that changed. By default F16, or their own floats.
        dtype: For a folder. By default the model's.
        max_shard_size: For a folder, in bytes or as a size such as "2GB".

    Returns:
        A report, which prints how much of the tuning the rounding kept.
    """
    transformers = require("transformers", "torchspill.hf")
    target, rounding = Path(os.path.expanduser(path)), Rounding()
    is_gguf = target.suffix.lower() == ".gguf"
    if is_gguf and dtype is not None:
        raise OptionError('dtype= is for a folder. For a .gguf file, pass format=, such as "f16".')
    if not is_gguf and format is not None:
        raise OptionError("format= is for a path that ends in .gguf. For a folder, pass dtype=.")
    if target.exists() and target.is_dir() == is_gguf:
        found, wanted = ("folder", "file") if is_gguf else ("file", "folder")
        raise OptionError(f"{target} is a {found}, where a {wanted} would be saved. Choose another path.")
    blocks = None if format is None else weight_format(format)
    floats, shard_bytes = _dtype(dtype), _size(max_shard_size)

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        plain = PlainModel(model, transformers)
        if is_gguf:
            save_file(plain, target, blocks, rounding)
        else:
            save_folder(plain, target, floats, shard_bytes, rounding)
    report = rounding.report(target)
    if report.kept < _LEAST_KEPT:
        remedy = 'a finer format=, up to "f32"' if is_gguf else "dtype=torch.float32"
        warnings.warn(f"{report} To keep more, pass {remedy}.", stacklevel=2)
    return report


def _dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = vars(torch).get(dtype, dtype) if isinstance(dtype, str) else dtype
    if found is not None and found not in _DTYPES:
        raise OptionError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}.")
    return found


def _size(size: int | str) -> int:
    nbytes = parse_size(size) if isinstance(size, str) else size
    if not isinstance(nbytes, int) or nbytes <= 0:
        raise OptionError(f'max_shard_size must be a number of bytes, or a size such as "2GB", not {size!r}.')
    return nbytes
