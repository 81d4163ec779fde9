"""Finds a mixture's stacks of experts, and makes packed ones dense again for values that were saved so."""

import warnings
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from torchspill import _torch as private
from torchspill._ranks import rank_count
from torchspill.quant.packed import PackedTensor

_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# These sit beside the experts' matrices, and may have three dimensions too.
_NOT_MATRICES = ("bias", "scale", "norm", "router", "lora", "conv")


def is_a_stack(layer: str, module: nn.Module, attribute: str, tensor: Tensor) -> bool:
    """A matrix for each expert. It goes by names, as convolutions and tables have three dimensions too."""
    if not isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return False
    if tensor.dim() != 3 or min(tensor.shape[1:]) <= 1 or tensor.dtype.itemsize == 1:
        return False
    own_name = f"{layer.rpartition('.')[2]}.{attribute}".lower()
    if hasattr(module, "kernel_size") or any(word in own_name for word in _NOT_MATRICES):
        return False
    counts = (value for name, value in vars(module).items() if "expert" in name and type(value) is int)
    is_named = attribute in _PROJECTIONS or "expert" in f"{type(module).__name__.lower()}.{own_name}"
    return is_named or tensor.shape[0] in counts


def packed_stacks(model: nn.Module) -> list[tuple[PackedTensor, list[str]]]:
    """Each with every name that it is tied under."""
    stacks, names = {}, defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(parameter, PackedTensor) and parameter.dim() == 3:
            stacks[id(parameter)] = parameter
            names[id(parameter)].append(name)
    return [(stack, names[key]) for key, stack in stacks.items()]


def may_train_anew() -> bool:
    """DDP and FSDP2 would not reduce the gradient of a parameter that they have not seen."""
    return rank_count() == 1


def blank_like(stack: PackedTensor, requires_grad: bool) -> nn.Parameter:
    """Dense, and paged if the stack is."""
    return nn.Parameter(stack.qdata.new_empty(stack.shape, dtype=stack.dtype), requires_grad)


def assign(model: nn.Module, names: list[str], parameter: Any) -> None:
    for name in names:
        layer, _, attribute = name.rpartition(".")
        model.get_submodule(layer).register_parameter(attribute, parameter)


def warn_of_dense_stacks(names: list[str], note: str = "") -> None:
    warnings.warn(
        f"Experts that were saved unquantized are loaded so, and not rounded: {len(names)}, such as "
        f"{names[0]!r}.{note} To pack them, call quantize_model again. To keep them so, name them in skip=.",
        stacklevel=3,
    )


def keep_dense_stacks_on_load(model: nn.Module) -> None:
    """A quantized model's state dict has dense experts if they were skipped, or by an early release."""
    if packed_stacks(model) and _before_load not in private.load_state_dict_pre_hooks(model):
        model.register_load_state_dict_pre_hook(_before_load)


def _before_load(model: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    def is_dense_there(name: str, here: Tensor) -> bool:
        there = state_dict.get(prefix + name)
        return isinstance(there, Tensor) and not isinstance(there, PackedTensor) and there.shape == here.shape

    tensors = (*model.named_parameters(), *model.named_buffers())
    matrices = ((name, each) for name, each in tensors if isinstance(each, PackedTensor) and each.dim() == 2)
    has_packed = any(isinstance(each, PackedTensor) for each in state_dict.values())
    is_of_an_unquantized_model = not has_packed and any(is_dense_there(*each) for each in matrices)
    if is_of_an_unquantized_model or metadata.get("assign_to_params_buffers"):
        return
    expanded = []
    for stack, names in packed_stacks(model):
        if any(is_dense_there(name, stack) for name in names):
            assign(model, names, blank_like(stack, stack._origin.would_train and may_train_anew()))
            expanded.append(names[0])
    if expanded:
        note = " An earlier optimizer does not hold them." if may_train_anew() else " They stay frozen."
        warn_of_dense_stacks(expanded, note)
