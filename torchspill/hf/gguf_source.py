"""What a model remembers of its GGUF file, so that it can be saved as one even after the file has gone."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from torchspill.errors import FormatError
from torchspill.hf.gguf_architectures import Architecture
from torchspill.quant import load_gguf

_ATTRIBUTE = "_torchspill_gguf_source"
# These do not change what the weights compute, or follow from the tensors.
_INCIDENTAL = ("architectures", "max_position_embeddings", "tie_word_embeddings", "vocab_size")


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    #: The architecture's, in GGUF.
    name: str
    architecture: Architecture
    metadata: dict[str, Any]
    #: The dtype of each tensor, or None if it was quantized.
    floats: dict[str, torch.dtype | None]
    #: The tensors that became settings.
    rotary: dict[str, Tensor]
    vocabulary: int
    #: For transformers' config. Empty if the file's settings could not be read, and config= stood in.
    settings: dict[str, Any]
    #: Each part, and its ``stamp``.
    parts: dict[Path, tuple[int, ...]]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def attach_to(self, model: Any) -> None:
        setattr(model, _ATTRIBUTE, self)

    def tensors_if_unchanged(self) -> dict[str, Tensor]:
        """Mapped from the parts that are still as they were loaded."""
        found: dict[str, Tensor] = {}
        for path, expected in self.parts.items():
            with suppress(OSError, FormatError):
                tensors, _ = load_gguf(path)
                found |= tensors if stamp(path) == expected else {}
        return found

    def _config(self) -> Any:
        from transformers import CONFIG_MAPPING

        return CONFIG_MAPPING[self.settings["model_type"]].from_dict(copy.deepcopy(self.settings))

    def shapes_changed_in(self, model: Any) -> list[str]:
        """The weights that the file's settings would give another shape, or that only one of the two has."""
        from transformers import AutoModelForCausalLM

        if not self.settings:
            return []
        with torch.device("meta"):
            own = AutoModelForCausalLM.from_config(self._config())
        ours, theirs = ({(n, t.shape) for n, t in each.state_dict().items()} for each in (own, model))
        return sorted(name for name, _ in ours ^ theirs)

    def settings_changed_in(self, config: Any) -> list[str]:
        if not self.settings:
            return []
        own = self._config()
        names = {"rope_parameters" if name == "rope_theta" else name for name in self.settings}
        names -= {*_INCIDENTAL, *(name for name in names if name.endswith("_token_id"))}
        return sorted(name for name in names if not _agree(getattr(own, name), getattr(config, name, None)))


def _agree(first: Any, second: Any) -> bool:
    """A file has float32."""
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) <= 1e-6 * abs(first)
    return bool(first == second)


def stamp(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def source_of(model: Any) -> Source | None:
    return getattr(model, _ATTRIBUTE, None)
