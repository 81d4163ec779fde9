"""Quantizes the weights of any model, in place."""

import fnmatch
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchspill import _torch as private
from torchspill._progress import with_progress
from torchspill._sizes import format_size
from torchspill.errors import OperandTypeError, OptionError
from torchspill.nn.module import Module
from torchspill.nn.stacks import is_a_stack, keep_dense_stacks_on_load
from torchspill.ops.quantized.codes import check_group_size
from torchspill.quant.formats import FORMATS, format_named
from torchspill.quant.packed import PackedTensor
from torchspill.quant.qtensor import quantize_named
from torchspill.quant.scaled import ALGORITHMS, quantize_scaled

Skip: TypeAlias = str | Iterable[str] | Callable[[str, nn.Module], bool] | None

# The integer formats have no kernel for a stack of experts.
_FOR_STACKS = {"int8": "Q8_0", "llm.int8": "Q8_0", "int4": "Q4_0"}
# A tensor is large with this many values, or with the lesser number if it is a hundredth of the model.
_LARGE, _LARGE_IN_A_SMALL_MODEL = 1 << 22, 1 << 16


@dataclass(frozen=True, kw_only=True)
class QuantizationReport:
    """What ``quantize_model`` did, by the layers' names. A stack of experts goes by its parameter's."""

    #: The format of each layer that it quantized.
    formats: dict[str, str]
    #: The layers whose width does not fit the format, and what they got instead: a format, or "unquantized".
    fallbacks: dict[str, str]
    #: Of all the model's parameters and buffers.
    bytes_before: int
    bytes_after: int

    def __str__(self) -> str:
        sizes = f"{format_size(self.bytes_before)} became {format_size(self.bytes_after)}"
        lines = (f"  {name}: {used}, as its width does not fit" for name, used in self.fallbacks.items())
        return "\n".join([f"Quantized {len(self.formats)} layers: {sizes}.", *lines])


@dataclass
class Task:
    """One weight, with every place that holds it. ``format`` is None where nothing fits."""

    format: str | None
    wanted: str
    group_size: int
    stored_transposed: bool
    is_stack: bool
    holders: list[tuple[str, nn.Module, str]] = field(default_factory=list)

    def names(self) -> list[str]:
        """Those of the layers that it is the weight of, or its own if it is a stack."""
        return [
            _full_name(layer, attribute) if self.is_stack else layer for layer, _, attribute in self.holders
        ]

    def quantize(self, weight: Tensor, name: str) -> PackedTensor:
        assert self.format is not None
        if self.format not in ALGORITHMS:
            return quantize_named(weight, FORMATS[self.format], repr(name))
        if not self.stored_transposed:
            return quantize_scaled(weight, self.format, self.group_size, repr(name))
        stored = quantize_scaled(weight.t(), self.format, self.group_size, repr(name))
        return stored._map(lambda part: part, transpose=True)


def quantize_model(
    model: nn.Module, format: str, skip: Skip = None, *, group_size: int | None = None
) -> QuantizationReport:
    """Makes the weights of linear and embedding layers, and stacks of experts, frozen and quantized.

    Ties are kept. If a weight cannot be quantized, the model is left as it was.

    Args:
        format: A GGML format such as "q4_0" or "q4_k", or "int8", "int4" or "llm.int8".
        skip: Layers or stacks to leave, with what is inside or tied to them. Names or their last parts, with
            ``*`` for anything; or a function of the name and the module.
        group_size: For "int8" and "int4": 64, 128, or -1 for a scale a channel. By default -1 and 64.
    """
    tasks, before = plan(model, format, skip, group_size), _bytes_of(model)
    done = []
    for task in with_progress("quantizing", tasks):
        layer, module, attribute = task.holders[0]
        if task.format is not None:
            done.append((task, task.quantize(getattr(module, attribute), _full_name(layer, attribute))))
    for task, packed in done:
        packed._origin.layer, module, attribute = task.holders[0]
        packed._origin.would_train = getattr(module, attribute).requires_grad
        parameter = nn.Parameter(packed, requires_grad=False)
        for _, module, attribute in task.holders:
            if isinstance(module, Module):
                module._quantizable_buffers = {*module._quantizable_buffers, attribute}
            if attribute in private.tensor_holders(module)[0]:
                module.register_parameter(attribute, parameter)
            else:
                module.register_buffer(attribute, packed, private.is_persistent(module, attribute))
    keep_dense_stacks_on_load(model)
    formats = {name: task.format for task in tasks for name in task.names() if task.format is not None}
    fallbacks = warn_of_fallbacks(tasks, format)
    return QuantizationReport(
        formats=formats, fallbacks=fallbacks, bytes_before=before, bytes_after=_bytes_of(model)
    )


def warn_of_fallbacks(tasks: list[Task], format: str) -> dict[str, str]:
    """Returns them, by layer."""
    asked = canonical_format(format)
    others = [task for task in tasks if task.format != task.wanted]
    fallbacks = {name: task.format or "unquantized" for task in others for name in task.names()}
    if fallbacks:
        counts, examples = (
            Counter(fallbacks.values()),
            {used: layer for layer, used in reversed(fallbacks.items())},
        )
        instead = "; ".join(
            f"{used} for {count}, such as {examples[used]!r}" for used, count in counts.items()
        )
        warnings.warn(
            f"Some layers have a width that does not fit {asked}. Used instead: {instead}.", stacklevel=3
        )
    return fallbacks


def plan(model: nn.Module, format: str, skip: Skip, group_size: int | None) -> list[Task]:
    """Needs only shapes."""
    if not isinstance(model, nn.Module):
        raise OperandTypeError(f"quantize_model takes a torch.nn.Module, not {type(model).__name__}.")
    format = canonical_format(format)
    if group_size is not None and format not in ("int8", "int4"):
        raise OptionError(f"{format} takes no group_size. Leave it out.")
    group_size = (64 if format == "int4" else -1) if group_size is None else group_size
    check_group_size("quantize_model", group_size)
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = skipped_layers(modules, skip)

    tasks: dict[int, Task] = {}
    for name, module in modules.items():
        for attribute, tensor in _own_tensors(module).items():
            if not _is_dense(tensor) or id(tensor) in tasks:
                continue
            is_stack, transposed = is_a_stack(name, module, attribute, tensor), _is_conv1d(module)
            is_weight = attribute == "weight" and _is_a_layer(module) and not _computes_its_weight(module)
            if is_stack or (is_weight and tensor.dim() == 2):
                wanted = _FOR_STACKS.get(format, format) if is_stack else format
                fitting = _fitting(wanted, tensor.shape, transposed)
                tasks[id(tensor)] = Task(fitting, wanted, group_size, transposed, is_stack)
    asked_for = set()
    for name, module in modules.items():
        for attribute, tensor in _own_tensors(module).items():
            if name in skipped or _full_name(name, attribute) in skipped:
                asked_for.add(id(tensor))
            # max_norm rewrites the weight as it is used.
            if id(tensor) in asked_for or getattr(module, "max_norm", None) is not None:
                tasks.pop(id(tensor), None)
            elif id(tensor) in tasks:
                tasks[id(tensor)].holders.append((name, module, attribute))
    computing = [name for name, each in modules.items() if name not in skipped and _computes_its_weight(each)]
    _warn_of_computed_weights(computing, tasks.values())
    _warn_of_large_tensors(modules, asked_for | {key for key, task in tasks.items() if task.format})
    return list(tasks.values())


def _warn_of_large_tensors(modules: dict[str, nn.Module], expected: set[int]) -> None:
    """Of those that stay dense, but for the ``expected`` ids. Twins in the other blocks are only counted."""
    named = {
        id(tensor): (_full_name(layer, attribute), tensor)
        for layer, module in reversed(modules.items())
        for attribute, tensor in _own_tensors(module).items()
        if private.is_persistent(module, attribute) and not nn.parameter.is_lazy(tensor)
    }
    total = sum(tensor.numel() for _, tensor in named.values())
    least = min(_LARGE, max(_LARGE_IN_A_SMALL_MODEL, total // 100))
    twins, nbytes = defaultdict(list), 0
    for key, (name, tensor) in reversed(named.items()):
        if key not in expected and _is_dense(tensor) and tensor.numel() >= least:
            twins[re.sub(r"\.\d+\.", ".", name)].append(name)
            nbytes += tensor.nbytes
    if twins:
        listed = (
            f"{first!r}{f' and {len(rest)} like it' if rest else ''}" for first, *rest in twins.values()
        )
        warnings.warn(
            f"{format_size(nbytes)} of large tensors stay dense: {', '.join(listed)}. Only the weights of "
            "linear and embedding layers, and stacks of experts, are quantized, where their width fits. To "
            "accept this, name them in skip=.",
            stacklevel=4,
        )


def _warn_of_computed_weights(layers: list[str], tasks: Iterable[Task]) -> None:
    """What a layer computes its weight from is quantized only if it is tied to another's weight."""
    tied = {
        holder.removesuffix(".parametrizations.weight") for task in tasks for holder, _, _ in task.holders
    }
    if left := [name for name in layers if name not in tied]:
        warnings.warn(
            f"Layers that compute their weight stay unquantized: {len(left)}, such as {left[0]!r}. Remove "
            "their pruning or parametrization first, or name them in skip=.",
            stacklevel=4,
        )


def canonical_format(format: str) -> str:
    spelling = (
        format.lower().removeprefix("weight_only_").replace("llm_", "llm.") if isinstance(format, str) else ""
    )
    return spelling if spelling in ALGORITHMS else format_named(format, *ALGORITHMS).name


def _fitting(format: str, shape: torch.Size, transposed: bool) -> str | None:
    if format in ALGORITHMS:
        return "int8" if format == "int4" and shape[transposed] % 2 else format
    choices = (format, FORMATS[format].narrower)
    return next((name for name in choices if name and shape[-1] % FORMATS[name].block == 0), None)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters, buffers = private.tensor_holders(module)
    return {name: each for name, each in (parameters | buffers).items() if each is not None}


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer for GPT-2, whose weight is [in, out]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _is_a_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module)


def _computes_its_weight(module: nn.Module) -> bool:
    """Pruning, and the older weight and spectral norms, keep the source under another name."""
    is_hooked = not _own_tensors(module).keys().isdisjoint(("weight_orig", "weight_v"))
    return _is_a_layer(module) and (is_hooked or parametrize.is_parametrized(module, "weight"))


def _is_dense(tensor: Tensor) -> bool:
    if isinstance(private.local_part(tensor), PackedTensor) or nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_floating_point() and tensor.layout is torch.strided


def _full_name(layer: str, attribute: str) -> str:
    return f"{layer}.{attribute}".lstrip(".")


def skipped_layers(modules: dict[str, nn.Module], skip: Skip) -> set[str]:
    """With the tensors that are skipped by their own names, and have some other than "weight" or "bias"."""
    tensors = {
        _full_name(layer, attribute): (layer, module, attribute, tensor)
        for layer, module in modules.items()
        for attribute, tensor in _own_tensors(module).items()
        if attribute not in ("weight", "bias")
    }
    names = [*modules, *tensors]
    if callable(skip):
        stacks = {name: held[1] for name, held in tensors.items() if is_a_stack(*held)}
        chosen = {name for name, module in (modules | stacks).items() if skip(name, module)}
    else:
        chosen = set()
        for pattern in [skip] if isinstance(skip, str) else skip or ():
            if not isinstance(pattern, str):
                raise OperandTypeError(f"skip takes the names of layers, not {type(pattern).__name__}.")
            stem = pattern.removesuffix(".weight")
            matches = {
                name for name in names if any(fnmatch.fnmatchcase(name, p) for p in (stem, f"*.{stem}"))
            }
            if not matches:
                warnings.warn(f"skip has {pattern!r}, which names no layer of the model.", stacklevel=4)
            chosen |= matches
    inside = tuple(f"{name}." if name else "" for name in chosen)
    return {name for name in names if f"{name}.".startswith(inside)}


def _bytes_of(model: nn.Module) -> int:
    tensors = [each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each)]
    parts = [
        part for each in tensors for part in (each.parts() if isinstance(each, PackedTensor) else [each])
    ]
    return sum(part.numel() * part.element_size() for part in parts)
