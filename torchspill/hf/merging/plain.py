"""The model that plain transformers would build, and the merged weights that fill it."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.errors import OperandError, OperandTypeError
from torchspill.hf.merging.adapters import (
    check_mergeable,
    check_nothing_is_computed,
    is_wrapper,
    merged_weight,
)
from torchspill.hf.merging.weights import MergedWeight


class PlainModel:
    """``base`` is the transformers model inside, and ``outline`` its like on the meta device, unadapted.

    ``weights`` has one name for weights that are tied and still equal. ``untied`` has the others' names.
    """

    def __init__(self, model: nn.Module, transformers: Any) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        self.base: Any = next((m for m in modules if isinstance(m, transformers.PreTrainedModel)), None)
        if self.base is None:
            raise OperandTypeError(
                f"save_merged takes a transformers model, or PEFT's around one, not {type(model).__name__}."
            )
        if any(map(private.is_distributed, model.parameters())) or hasattr(self.base, "unshard"):
            raise OperandError(
                "Cannot merge a sharded model. Save a checkpoint, load it in one process, and merge there."
            )
        if getattr(self.base, "hf_quantizer", None) is not None:
            raise OperandError(
                "Cannot merge into a model that another library has quantized. Load the adapter on the "
                "unquantized model, and merge there."
            )
        check_mergeable(model)
        self.outline = outline_of(type(self.base), self.base.config)
        check_nothing_is_computed(self.base, self.outline)
        expected = self.outline.state_dict(keep_vars=True)
        self.weights = {name: self._weight(name, each) for name, each in expected.items()}
        self._check_nothing_is_left(model)
        self.untied = self._drop_ties(expected)
        for name in self.outline._keys_to_ignore_on_save or ():
            self.weights.pop(name, None)

    def _weight(self, name: str, expected: Tensor) -> MergedWeight:
        weight = merged_weight(self.base, name)
        if weight is None or weight.base.is_meta:
            raise self._mismatch(f"it has no values for {name!r}")
        if weight.shape != expected.shape:
            raise self._mismatch(f"{name!r} has the shape {list(weight.shape)}, not {list(expected.shape)}")
        return weight

    def _check_nothing_is_left(self, model: nn.Module) -> None:
        known = {id(weight.base) for weight in self.weights.values()}
        known |= {id(each) for layer in filter(is_wrapper, model.modules()) for each in layer.parameters()}
        if left := [name for name, each in model.named_parameters() if id(each) not in known]:
            raise self._mismatch(f"{left[0]!r} would be left out")

    def _mismatch(self, cause: str) -> OperandError:
        return OperandError(
            f"Cannot save a {type(self.base).__name__} that differs from the one its config describes: "
            f"{cause}. Correct the config, or use torchspill.save_checkpoint."
        )

    def _drop_ties(self, expected: dict[str, Tensor]) -> list[str]:
        """An adapter on one of two tied layers does not change the other."""
        groups, untied = defaultdict(list), []
        followers = getattr(self.outline, "all_tied_weights_keys", None) or ()
        for name in sorted(expected, key=lambda name: name in followers):
            groups[id(expected[name])].append(name)
        for first, *others in groups.values():
            if all(self.weights[name].has_the_values_of(self.weights[first]) for name in others):
                for name in others:
                    del self.weights[name]
            else:
                untied += others
        return untied


def outline_of(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_class(copy.deepcopy(config))
