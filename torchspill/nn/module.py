"""A Module whose state dict may be quantized."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torchspill.quant.packed import PackedTensor

# What took the place of a tensor in a load, by the old one's id, for as long as something else holds that.
_replaced: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}


class Module(torch.nn.Module):
    """A ``torch.nn.Module`` where assigning a tensor registers a buffer.

    A quantized tensor that is assigned or loaded stays quantized if its name is in ``_quantizable_buffers``,
    and is dequantized elsewhere. That set may be given on the class or on the instance.
    """

    _quantizable_buffers: set[str] = frozenset()  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._quantizable_buffers = set(self._quantizable_buffers)
        # The parameters that became buffers when they were quantized, and whether they required grad.
        self._once_parameters: dict[str, bool] = {}
        super().__init__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            isinstance(value, PackedTensor)
            and name in self._quantizable_buffers
            and "_parameters" in vars(self)
        ):
            self._freeze(name)
            value = value.detach() if isinstance(value, Parameter) else value
        elif (
            isinstance(value, PackedTensor)
            and (old := vars(self).get("_parameters", {}).get(name)) is not None
        ):
            value = Parameter(value.dequantize(value.dtype), old.requires_grad)
        if isinstance(getattr(type(self), name, None), property) or not self._becomes_a_buffer(name, value):
            super().__setattr__(name, value)
        else:
            vars(self).pop(name, None)
            self.register_buffer(name, value, getattr(value, "persistent", True))

    def _freeze(self, name: str) -> None:
        """A quantized weight is always frozen."""
        if (parameter := self._parameters.pop(name, None)) is not None:
            self._once_parameters[name] = parameter.requires_grad

    def _becomes_a_buffer(self, name: str, value: Any) -> bool:
        """torch sees to the names that it already has."""
        registered = (vars(self).get(kind, ()) for kind in ("_parameters", "_buffers", "_modules"))
        return (
            isinstance(value, Tensor)
            and not isinstance(value, Parameter)
            and not any(name in each for each in registered)
        )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if isinstance(tensor, PackedTensor) and name not in self._quantizable_buffers:
            tensor = tensor.dequantize(tensor.dtype)
        super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if isinstance(param, PackedTensor) and name not in self._quantizable_buffers:
            param = Parameter(param.dequantize(param.dtype))
        super().register_parameter(name, param)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name, current in (*self._parameters.items(), *self._buffers.items()):
            loaded = state_dict.get(prefix + name)
            if current is None or name in self._non_persistent_buffers_set or not isinstance(loaded, Tensor):
                continue
            if loaded.shape != current.shape:
                continue  # torch reports it.
            if name not in self._quantizable_buffers:
                if isinstance(loaded, PackedTensor) and assign:
                    state_dict[prefix + name] = loaded.dequantize(loaded.dtype)
            elif _kind(loaded) != _kind(current):
                self._replace(name, current, loaded, assign)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _replace(self, name: str, current: Tensor, loaded: Tensor, assign: bool) -> None:
        """With a tensor of the loaded kind, which torch then fills. Tied layers get the same one."""
        held_elsewhere = _replaced.get(id(current))
        successor = None if held_elsewhere is None else held_elsewhere[1]
        if successor is None or _kind(successor) != _kind(loaded):
            successor = loaded.detach()
            if not assign:
                successor = successor.to(current.device, current.dtype, copy=True)
            if name in self._once_parameters and not isinstance(loaded, PackedTensor):
                successor = Parameter(successor, self._once_parameters[name])
            _replaced[id(current)] = (
                weakref.ref(current, functools.partial(_replaced.pop, id(current))),
                successor,
            )
        self._freeze(name)
        setattr(self, name, successor)


def _kind(tensor: Tensor) -> object:
    """Tensors of one kind copy into each other with no loss, which keeps ties."""
    return (tensor._settings(), tensor._transposed) if isinstance(tensor, PackedTensor) else None
