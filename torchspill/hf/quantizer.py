"""Quantizes a model's weights as they are read, so that the dense model is never stored."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchspill.nn.quantization import Skip, Task, plan, quantize_model, skipped_layers, warn_of_fallbacks
from torchspill.quant.packed import PackedTensor


class Quantizer:
    """The result is that of loading the model in ``dtype``, and then calling ``quantize_model``."""

    def __init__(
        self, model_class: Any, config: Any, format: str, skip: Skip, dtype: torch.dtype | None
    ) -> None:
        self._format = format
        self._skip = skip if skip is None or isinstance(skip, str) or callable(skip) else list(skip)
        self._dtype = dtype or config.dtype
        with torch.device("meta"):
            outline = model_class(copy.deepcopy(config))
        tasks = plan(outline, format, self._skip, None)
        warn_of_fallbacks(tasks, format)
        # transformers keeps these in float32, whatever the dtype. They are quantized once it has.
        exempt = [
            *(outline._keep_in_fp32_modules or ()),
            *(getattr(outline, "_keep_in_fp32_modules_strict", None) or ()),
        ]
        self._tasks: dict[str, tuple[Task, torch.Size]] = {}
        for task in tasks:
            for layer, module, attribute in task.holders if task.format is not None else ():
                name = f"{layer}.{attribute}"
                if not any(part in name for part in exempt):
                    short = name.removeprefix(f"{outline.base_model_prefix}.")
                    for key in (name, short, f"{outline.base_model_prefix}.{short}"):
                        self._tasks.setdefault(key, (task, getattr(module, attribute).shape))

    def as_read(self, name: str, weight: Tensor) -> tuple[str, Tensor]:
        task, shape = self._tasks.get(name, (None, None))
        if (
            task is None
            or isinstance(weight, PackedTensor)
            or weight.shape != shape
            or not weight.is_floating_point()
        ):
            return name, weight
        # Widening changes no value, so the copy is saved.
        narrows = isinstance(self._dtype, torch.dtype) and self._dtype.itemsize <= weight.dtype.itemsize
        return name, task.quantize(weight.to(self._dtype) if narrows else weight, name)

    def finish(self, model: nn.Module, missing: set[str]) -> None:
        """Quantizes what transformers has renamed or put together. A new head is left, to be trained."""
        weights = [each for each in model.parameters() if isinstance(each, PackedTensor)]
        if others := {each.format for each in weights} - {task.format for task, _ in self._tasks.values()}:
            warnings.warn(f"Weights that were {', '.join(sorted(others))} in the file stay so.", stacklevel=3)
        left = {key.rpartition(".")[0] for key in missing if key.endswith(".weight")}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # They have been given.
            left |= skipped_layers(dict(model.named_modules(remove_duplicate=False)), self._skip)
            quantize_model(model, self._format, lambda name, _: name in left)
