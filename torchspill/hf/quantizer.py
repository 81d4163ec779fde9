"""Quantizes a model whose dense weights are still only in their files, so that they are never stored."""

import warnings
from collections import defaultdict

from torch import Tensor, nn

from torchspill.errors import OptionError
from torchspill.hf.weights import expanded
from torchspill.nn.quantization import Skip, canonical_format, quantize_model, skipped_layers
from torchspill.nn.stacks import keep_dense_stacks_on_load
from torchspill.quant.packed import PackedTensor


class Quantizer:
    """The result is that of loading the model, and then calling ``quantize_model`` if there is a ``format``.

    ``skip`` also expands weights that are packed in the file. What is loaded after ``finish``, such as an
    adapter, is left as it is.
    """

    def __init__(self, format: str | None, skip: Skip, *, from_gguf: bool) -> None:
        self._format, self._from_gguf = format, from_gguf
        self._skip = skip if skip is None or isinstance(skip, str) or callable(skip) else list(skip)
        self._unloaded: set[str] = set()
        self._is_finished = False

    def note_unloaded(self, model: nn.Module) -> None:
        """Before transformers ties or initialises them. Its own list of missing keys leaves some out."""
        self._unloaded = {
            name for name, each in model.named_parameters(remove_duplicate=False) if each.is_meta
        }

    def finish(self, model: nn.Module) -> None:
        """New weights are left, to be trained."""
        if self._is_finished:
            return
        self._is_finished = True
        left = skipped_layers(dict(model.named_modules(remove_duplicate=False)), self._skip)
        formats = set()
        for weight, names in _with_names(model):
            layers = [name.rpartition(".")[0] for name in names]
            if not isinstance(weight, PackedTensor):
                if self._unloaded.issuperset(names):
                    left.update(name.removesuffix(".weight") for name in names)
                continue
            formats.add(weight.format)
            weight._origin.layer = layers[0]
            if not left.isdisjoint([*layers, *names]):
                _expand(model, weight, names)
        keep_dense_stacks_on_load(model)
        if self._format is None:
            if self._skip is not None and not formats and not self._from_gguf:
                raise OptionError("skip= names the layers that quantize= leaves. Pass both, or neither.")
            return
        formats = {each.format for each in model.parameters() if isinstance(each, PackedTensor)}
        if others := formats - {canonical_format(self._format)}:
            warnings.warn(f"Weights that were {', '.join(sorted(others))} in the file stay so.", stacklevel=3)
        quantize_model(model, self._format, lambda name, _: name in left)


def _with_names(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each parameter, with every name that it is tied under."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [(parameter, names[id(parameter)]) for parameter in model.parameters()]


def _expand(model: nn.Module, weight: PackedTensor, names: list[str]) -> None:
    dense = nn.Parameter(expanded(weight, weight.dtype))
    for name in names:
        layer, _, attribute = name.rpartition(".")
        model.get_submodule(layer).register_parameter(attribute, dense)
