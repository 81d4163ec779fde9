"""Writes a folder that plain transformers loads."""

import copy
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchspill._atomic import sync
from torchspill._progress import with_progress
from torchspill.errors import OperandError, OperandTypeError
from torchspill.hf.merging.layout import SavedTensor, saved_tensors
from torchspill.hf.merging.plain import PlainModel, outline_of
from torchspill.hf.merging.rounding import Rounding
from torchspill.quant.files.parts import dtype_name

_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_TYPE_NAMES = {torch.bfloat16: "BF16", torch.bool: "BOOL", torch.uint8: "U8"}
_TYPE_NAMES |= {each: f"F{8 * each.itemsize}" for each in (torch.float16, torch.float32, torch.float64)}
_TYPE_NAMES |= {each: f"I{8 * each.itemsize}" for each in (torch.int8, torch.int16, torch.int32, torch.int64)}


def save_folder(
    model: PlainModel, path: Path, dtype: torch.dtype | None, shard_bytes: int, rounding: Rounding
) -> None:
    if (path / "adapter_config.json").exists():
        raise OperandError(
            f"{path} holds an adapter, which transformers would apply on top of the merged weights. "
            "Save to another folder."
        )
    own = next(w.original.dtype for w in model.weights.values() if w.original.is_floating_point())
    tensors = saved_tensors(model.outline, model.weights, _dtypes(model, own, dtype))
    shards = _shards(tensors, shard_bytes)
    with _replacing_files(path) as partial:
        _save_configs(model, dtype or own, partial)
        steps = with_progress("merging", tensors)
        for file_name, names in shards.items():
            with (partial / file_name).open("wb") as file:
                _write_header(file, {name: tensors[name] for name in names})
                for name, _ in zip(names, steps, strict=False):
                    _write_values(file, name, tensors[name], rounding)
        steps.close()  # type: ignore[attr-defined]
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(map(_bytes_of, tensors.values()))},
                "weight_map": {name: file_name for file_name, names in shards.items() for name in names},
            }
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _dtypes(model: PlainModel, own: torch.dtype, asked: torch.dtype | None) -> dict[str, torch.dtype]:
    """What the model keeps in another dtype than the rest, or would, is never narrowed."""
    wanted = asked or own
    lists = (getattr(model.outline, f"_keep_in_fp32_modules{kind}", None) or () for kind in ("", "_strict"))
    exempt = [part for each in lists for part in each] if wanted.itemsize < own.itemsize else []
    dtypes = {name: weight.original.dtype for name, weight in model.weights.items()}
    for name, dtype in dtypes.items():
        fits = asked is not None and dtype.is_floating_point and dtype.itemsize <= asked.itemsize
        if fits or (dtype == own and not any(part in name for part in exempt)):
            dtypes[name] = wanted
        elif dtype not in _TYPE_NAMES:
            raise OperandTypeError(f"Cannot save {name!r}, which is {dtype}. Cast it first.")
    return dtypes


def _save_configs(model: PlainModel, dtype: torch.dtype, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    base, config = model.base, copy.deepcopy(model.base.config)
    if model.untied and (untied := _untied(model)) is not None:
        config = untied
    for each in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        each.dtype = dtype
    config.architectures = [type(base).__name__]
    if getattr(base, "_auto_class", None) is not None:
        custom_object_save(base, folder, config=config)
    config.save_pretrained(folder)
    if base.can_generate():
        base.generation_config.save_pretrained(folder)


def _untied(model: PlainModel) -> Any:
    """None where the setting does more or less than untie, as in T5. What differs then loads untied."""
    config = copy.deepcopy(model.base.config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    ties = outline_of(type(model.base), type(config).from_dict(config.to_dict())).all_tied_weights_keys
    return config if set(model.outline.all_tied_weights_keys) - set(ties) == set(model.untied) else None


def _bytes_of(tensor: SavedTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _shards(tensors: dict[str, SavedTensor], most: int) -> dict[str, list[str]]:
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        tensors, get_storage_size=_bytes_of, filename_pattern="model{suffix}.safetensors", max_shard_size=most
    )
    # The widest first, so that each is aligned.
    return {
        file: sorted(names, key=lambda name: -tensors[name].dtype.itemsize)
        for file, names in split.filename_to_tensors.items()
    }


def _write_header(file: BinaryIO, tensors: dict[str, SavedTensor]) -> None:
    """The safetensors package cannot write a tensor that is not whole in memory."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        extent = [start, start := start + _bytes_of(tensor)]
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": extent}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)


def _write_values(file: BinaryIO, name: str, tensor: SavedTensor, rounding: Rounding) -> None:
    for original, exact in tensor.pieces():
        saved = exact.to(tensor.dtype)
        if exact.is_floating_point():
            back = saved.to(exact.dtype)
            if original is not None or not back.sum().isfinite():
                rounding.add(
                    name, dtype_name(tensor.dtype), exact if original is None else original, exact, back
                )
        file.write(saved.contiguous().view(-1).view(torch.uint8).numpy().data)


@contextmanager
def _replacing_files(path: Path) -> Iterator[Path]:
    """Gives a folder to fill. Its files replace their namesakes and any earlier weights, or none does."""
    is_new, work = not path.exists(), None
    try:
        path.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=".merging-", suffix=".partial", dir=path))
        (new := work / "new").mkdir()
        yield new
        _exchange(path, new, work / "old")
    except OSError as error:
        raise OSError(
            error.errno, f"{error.strerror or error}. Nothing was saved", os.fspath(path)
        ) from error
    finally:
        if work is not None:
            shutil.rmtree(work / "new", ignore_errors=True)
            with suppress(OSError):
                work.rmdir()  # Not if it still has the earlier files.
        if is_new:
            with suppress(OSError):
                path.rmdir()


def _exchange(path: Path, new: Path, old: Path) -> None:
    """All the earlier files leave before a new one comes, so that no reader finds a mix of the two."""
    names = sorted(os.listdir(new))
    for name in names:
        sync(new / name)
    earlier = [name for name in os.listdir(path) if name in names or _WEIGHT_FILES.fullmatch(name)]
    moves = [(path / name, old / name) for name in earlier] + [(new / name, path / name) for name in names]
    old.mkdir()
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                target.rename(source)
        old.rmdir()
        raise
    with suppress(OSError):  # Some file systems cannot sync a folder.
        sync(path)
    shutil.rmtree(old, ignore_errors=True)
