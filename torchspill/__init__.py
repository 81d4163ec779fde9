"""Train models that do not fit in memory: ``torchspill.manage(model, budget="1GiB")``."""

from torchspill._torch_version import blaming_a_newer_torch as _blaming_a_newer_torch

with _blaming_a_newer_torch():
    from torchspill import hf, memory, nn, ops, quant, testing
    from torchspill.accelerator import get_accelerator
    from torchspill.checkpoint import load_checkpoint, save_checkpoint
    from torchspill.errors import BudgetError, BuildError, FormatError, SpillError, TorchspillError
    from torchspill.memory import Manager, Stats, manage

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "BuildError",
    "FormatError",
    "Manager",
    "SpillError",
    "Stats",
    "TorchspillError",
    "get_accelerator",
    "hf",
    "load_checkpoint",
    "manage",
    "memory",
    "nn",
    "ops",
    "quant",
    "save_checkpoint",
    "testing",
]
