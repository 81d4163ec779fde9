"""Where a packed weight came from, and where the values that are copied into it may have.

``copy_`` both loads a weight, which may round, and merges an adapter into one, where rounding would lose the
tuning. The values cannot tell them apart. PEFT's merges are known by their caller, and are refused. Any other
merge has just read the weight, but so has much harmless code, which must not be refused.
"""

import inspect
import traceback
from dataclasses import dataclass

from torchspill.errors import TorchspillError


def called_by(package: str, function: str) -> bool:
    """Whether one of the package's functions is running, whose name contains ``function``."""
    return any(
        function in frame.f_code.co_name and frame.f_globals.get("__name__", "").startswith(f"{package}.")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


@dataclass
class Origin:
    """A weight shares it with its aliases and copies."""

    layer: str = ""
    #: Whether its values were taken since it was last written, or used by its layer.
    was_read: bool = False
    #: How often it has been written. Its version would miss a write to an alias's bytes.
    writes: int = 0
    #: Whether it would require a gradient, had it not been packed.
    would_train: bool = True
    #: In one of FSDP2's shards, the rows that each rank sends.
    shard_rows: int = 0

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
            f"{self.skipping()}. To merge an adapter, call torchspill.hf.save_merged, or load the state dict "
            "into an unquantized model with the same adapter, and merge there."
        )
