"""Finds and checks the parts of a split GGUF file. The first has the metadata, and each has some tensors."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from torchspill.errors import FormatError
from torchspill.quant.files.gguf_load import load_gguf

_NUMBER, _COUNT, _TENSORS = _KEYS = ("split.no", "split.count", "split.tensors.count")


def part_names(name: str) -> list[str]:
    """Of all the parts, from the name or path of any. Empty if it is not named as a part."""
    match = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", name, re.DOTALL | re.IGNORECASE)
    if match is None:
        return []
    return [f"{match[1]}-{number + 1:05}-of-{match[2]}{match[3]}" for number in range(int(match[2]))]


def load_parts(path: Path) -> tuple[dict[Path, dict[str, Tensor]], dict[str, Any]]:
    """Each part's tensors, and the metadata as a whole file would have it. A whole file is its only part."""
    opened = _, metadata = load_gguf(path)
    loaded = {path: opened}
    if metadata.get(_COUNT, 0) not in (0, 1):  # Merging leaves a count of 0.
        path = path if part_names(path.name) else path.resolve()
        loaded = {each: opened if each == path else _load(each, path) for each in _paths(path, metadata)}
        _check_together(path, loaded)
    first = next(iter(loaded.values()))[1]
    parts = {each: tensors for each, (tensors, _) in loaded.items()}
    return parts, {key: value for key, value in first.items() if key not in _KEYS}


def _paths(path: Path, metadata: dict[str, Any]) -> list[Path]:
    names = part_names(path.name)
    if len(names) != metadata[_COUNT] or path.name not in names:
        raise FormatError(
            f"{path} is one of {metadata[_COUNT]} parts, and its name does not lead to the others. Give them "
            "the names that they were made with, such as model-00001-of-00003.gguf."
        )
    return [path.with_name(name) for name in names]


def _load(part: Path, opened: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not part.is_file():
        raise FormatError(
            f"{opened} is one of several parts, and {part.name} is not beside it. Download every part into "
            "one folder."
        )
    return load_gguf(part)


def _check_together(path: Path, loaded: dict[Path, tuple[dict[str, Tensor], dict[str, Any]]]) -> None:
    def error(cause: str) -> FormatError:
        return FormatError(f"The parts of {path} do not belong together: {cause}. Download them all again.")

    total = loaded[path][1].get(_TENSORS)
    holders: dict[str, Path] = {}
    for number, (part, (tensors, metadata)) in enumerate(loaded.items()):
        for key, expected in zip(_KEYS, (number, len(loaded), total), strict=True):
            if metadata.get(key) != expected:
                raise error(f"{key} is {metadata.get(key)!r} in {part.name}, and should be {expected!r}")
        for name in tensors:
            if holders.setdefault(name, part) != part:
                raise error(f"{holders[name].name} and {part.name} both have the tensor {name!r}")
    if total not in (None, len(holders)):
        raise error(f"they have {len(holders)} tensors, and should have {total!r}")
