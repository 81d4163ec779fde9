"""Imports the packages that come with an extra."""

import importlib
from typing import Any

from torchspill.errors import TorchspillError

_EXTRAS = {
    "gguf": "quant",
    "safetensors": "quant",
    "transformers": "hf",
    "peft": "lora",
    "diffusers": "diffusers",
    "pytest": "dev",
}


def require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise TorchspillError(
            f"{purpose} needs the {package} package. Install it, or torchspill's `{_EXTRAS[package]}` extra."
        ) from error
