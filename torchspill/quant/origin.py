"""What a packed weight shares with its aliases and copies: its layer's name, and how it was last read.

``copy_`` both loads a weight, which may round, and merges an adapter into one, where rounding would lose the
tuning. What tells them apart is that a merge has just read the weight.
"""

import enum
from dataclasses import dataclass

from torchspill.errors import TorchspillError


class Read(enum.IntEnum):
    """Since the weight was last written, or used by its layer."""

    NOT = 0
    EXPANDED = 1
    #: An op made a whole matrix of floats from it.
    COMPUTED_WITH = 2


@dataclass
class Origin:
    layer: str = ""
    read: Read = Read.NOT

    def subject(self, format: str) -> str:
        return f"The {format} weight of {self.layer!r}" if self.layer else f"A {format} tensor"

    def skipping(self) -> str:
        """The last part of the name also covers the layer's twins in the other blocks."""
        if not self.layer:
            return "leave its layer unquantized with skip="
        last = self.layer.removesuffix(".base_layer").rpartition(".")[2]
        return (
            f"add {self.layer if last.isdigit() else last!r} to skip= where the model is loaded or quantized"
        )

    def frozen_error(self, format: str, cause: str = "") -> TorchspillError:
        return TorchspillError(
            f"{self.subject(format)} cannot be changed in place{cause}. Change what dequantize() gives, or "
            f"{self.skipping()}. To merge an adapter, load the state dict into an unquantized model with the "
            "same adapter, and merge there."
        )
