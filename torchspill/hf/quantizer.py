"""Quantizes a model's weights as they are read, so that the dense model is never stored."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchspill.errors import OptionError
from torchspill.nn.quantization import Skip, Task, plan, quantize_model, skipped_layers, warn_of_fallbacks
from torchspill.quant.packed import PackedTensor


class Quantizer:
    """The result is that of loading the model, and then calling ``quantize_model`` if there is a ``format``.

    ``skip`` also expands weights that are packed in the file. What is loaded after ``finish``, such as an
    adapter, is left as it is.
    """

    def __init__(self, format: str | None, skip: Skip, *, from_gguf: bool) -> None:
        self._format, self._from_gguf = format, from_gguf
        self._skip = skip if skip is None or isinstance(skip, str) or callable(skip) else list(skip)
        self._tasks: dict[str, tuple[Task, torch.Size]] = {}
        self._dtype: torch.dtype | None = None
        self._unloaded: set[str] = set()
        self._is_planned = self._is_finished = False

    def start(self, model: Any) -> Callable[[str, Tensor], Tensor]:
        """Gives what to apply to each of the file's tensors, with its name."""
        if self._is_finished or self._format is None:
            return lambda _, weight: weight
        self._plan(model, self._format)
        return self._as_read

    def _plan(self, model: Any, format: str) -> None:
        self._is_planned, self._dtype = True, model.config.dtype
        with torch.device("meta"):  # The model that is loading has no ties yet.
            outline = type(model)(copy.deepcopy(model.config))
        tasks = plan(outline, format, self._skip, None)
        warn_of_fallbacks(tasks, format)
        # transformers keeps these in float32, whatever the dtype. They are quantized once it has.
        exempt = [
            *(outline._keep_in_fp32_modules or ()),
            *(getattr(outline, "_keep_in_fp32_modules_strict", None) or ()),
        ]
        for task in tasks:
            for layer, module, attribute in task.holders if task.format is not None else ():
                name = f"{layer}.{attribute}"
                if not any(part in name for part in exempt):
                    short = name.removeprefix(f"{outline.base_model_prefix}.")
                    for key in (name, short, f"{outline.base_model_prefix}.{short}"):
                        self._tasks.setdefault(key, (task, getattr(module, attribute).shape))

    def _as_read(self, name: str, weight: Tensor) -> Tensor:
        task, shape = self._tasks.get(name, (None, None))
        if (
            task is None
            or isinstance(weight, PackedTensor)
            or weight.shape != shape
            or not weight.is_floating_point()
        ):
            return weight
        # Widening changes no value, so the copy is saved.
        narrows = isinstance(self._dtype, torch.dtype) and self._dtype.itemsize <= weight.dtype.itemsize
        return task.quantize(weight.to(self._dtype) if narrows else weight, name)

    def note_unloaded(self, model: nn.Module) -> None:
        """Before transformers ties or initialises them. Its own list of missing keys leaves some out."""
        self._unloaded = {
            name for name, each in model.named_parameters(remove_duplicate=False) if each.is_meta
        }

    def finish(self, model: nn.Module) -> None:
        """Quantizes what transformers has renamed or put together. New weights are left, to be trained."""
        if self._is_finished:
            return
        self._is_finished = True
        with warnings.catch_warnings(action="ignore" if self._is_planned else None, category=UserWarning):
            left = skipped_layers(dict(model.named_modules(remove_duplicate=False)), self._skip)
        formats = set()
        for weight, names in _with_names(model):
            layers = [name.rpartition(".")[0] for name in names]
            if not isinstance(weight, PackedTensor):
                if self._unloaded.issuperset(names) and any(name.endswith(".weight") for name in names):
                    left.update(layers)
                continue
            formats.add(weight.format)
            weight._origin.layer = layers[0]
            if not left.isdisjoint(layers):
                _expand(model, weight, names)
        if self._format is None:
            if self._skip is not None and not formats and not self._from_gguf:
                raise OptionError("skip= names the layers that quantize= leaves. Pass both, or neither.")
            return
        formats = {each.format for each in model.parameters() if isinstance(each, PackedTensor)}
        if others := formats - {task.format for task, _ in self._tasks.values()}:
            warnings.warn(f"Weights that were {', '.join(sorted(others))} in the file stay so.", stacklevel=3)
        with warnings.catch_warnings(action="ignore" if self._is_planned else None, category=UserWarning):
            quantize_model(model, self._format, lambda name, _: name in left)


def _with_names(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each parameter, with every name that it is tied under."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [(parameter, names[id(parameter)]) for parameter in model.parameters()]


def _expand(model: nn.Module, weight: PackedTensor, names: list[str]) -> None:
    # Paged blocks give a paged tensor, which is filled a piece at a time.
    dense = nn.Parameter(weight.qdata.new_empty(weight.shape, dtype=weight.dtype).copy_(weight))
    for name in names:
        layer, _, attribute = name.rpartition(".")
        model.get_submodule(layer).register_parameter(attribute, dense)
