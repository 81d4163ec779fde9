"""Writes a checkpoint's model as one safetensors file."""

import contextlib
from pathlib import Path

import torch
from torch import Tensor, nn

from torchspill._optional import require
from torchspill.checkpoint import trees
from torchspill.checkpoint.reading import Reader
from torchspill.errors import OperandError
from torchspill.memory import manage
from torchspill.quant import save_safetensors

_BUDGET = "64MiB"


def export_safetensors(folder: Path, output: Path, spill_dir: Path | None) -> list[str]:
    """Returns the names of the entries that are not dense tensors, which safetensors cannot hold."""
    require("safetensors", "torchspill export")
    with contextlib.ExitStack() as stack:
        reader = Reader(folder, stack)
        if any(
            output.resolve() == (folder / name).resolve() for name in (".metadata", *reader.manifest.files)
        ):
            raise OperandError(f"{output} is part of the checkpoint. Export to another file.")
        saved = reader.value(reader.manifest.state, "the list of its contents")["model"]
        # safetensors wants every tensor's address at once, and paged tensors have theirs on disk.
        seed = nn.ParameterList([torch.zeros(1)])
        manage(seed, _BUDGET, spill_dir=spill_dir)
        tensors: dict[str, Tensor] = {
            name: trees.with_tensors(skeleton, lambda key: reader.fill(key, reader.blank(key, seed[0])))
            for name, skeleton in saved.items()
            if trees.key_of(skeleton) is not None or trees.quantized_parts(skeleton) is not None
        }
        save_safetensors(output, tensors)
    return [name for name in saved if name not in tensors]
