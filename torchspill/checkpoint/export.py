"""Writes a checkpoint's model as one safetensors file."""

import contextlib
from pathlib import Path

import torch
from torch import Tensor, nn

from torchspill._optional import require
from torchspill._progress import with_progress
from torchspill.checkpoint import trees
from torchspill.checkpoint.reading import Reader
from torchspill.errors import OperandError
from torchspill.memory import manage
from torchspill.quant import save_safetensors

_BUDGET = "64MiB"


def export_safetensors(folder: Path, output: Path, spill_dir: Path | None) -> list[str]:
    """Returns notes on what the file could not hold."""
    require("safetensors", "torchspill export")
    with contextlib.ExitStack() as stack:
        reader = Reader(folder, stack, rank=0, rank_count=1)
        if any(
            output.resolve() == (folder / name).resolve() for name in (".metadata", *reader.manifest.files)
        ):
            raise OperandError(f"{output} is part of the checkpoint. Export to another file.")
        saved = reader.state()["model"]
        # safetensors wants every tensor's address at once, and paged tensors have theirs on disk.
        seed = nn.ParameterList([torch.zeros(1)])
        manage(seed, _BUDGET, spill_dir=spill_dir)
        tensors: dict[str, Tensor] = {
            name: trees.with_tensors(skeleton, lambda key: reader.fill(key, reader.blank(key, seed[0])))
            for name, skeleton in with_progress("exporting", saved.items())
            if trees.key_of(skeleton) is not None or trees.quantized_parts(skeleton) is not None
        }
        save_safetensors(output, tensors)
    notes = [f"{name!r} is not a dense tensor, so it is left out." for name in saved if name not in tensors]
    if own := sorted(key.removeprefix("model.") for key in reader.in_doubt if key.startswith("model.")):
        notes.append(f"{len(own)} tensors, such as {own[0]!r}, differ between ranks. Rank 0's are exported.")
    return notes
