"""``torchspill export``."""

import sys
from pathlib import Path

from torchspill._sizes import format_size
from torchspill.checkpoint.export import export_safetensors


def export(checkpoint: Path, output: Path, spill_dir: Path | None) -> bool:
    if output.is_dir():
        output /= "model.safetensors"
    for note in export_safetensors(checkpoint, output, spill_dir):
        print(f"torchspill: {note}", file=sys.stderr)
    print(f"Wrote {output} ({format_size(output.stat().st_size)}).")
    return True
