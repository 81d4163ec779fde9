"""An optimizer's state as a tree that loads in another process.

Beyond what trees.py takes apart, it may refer to parameters, hold one tensor twice, and have other
containers. Each of those gets a stand-in.
"""

import collections
import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.checkpoint import trees
from torchspill.checkpoint.boxes import identity
from torchspill.errors import OperandError, OperandTypeError

_PARAMETER, _CONTAINER = "torchspill.parameter", "torchspill.container"
# The ways to refer to a parameter.
_REFERENCES: dict[str, Callable[[Tensor], Any]] = {
    "object": lambda parameter: parameter,
    "id": id,
    "id as text": lambda parameter: str(id(parameter)),
}
_TYPES: dict[str, Any] = {
    each.__name__: each
    for each in (
        *(dict, collections.OrderedDict, collections.defaultdict, collections.Counter),
        *(list, tuple, set, collections.deque, int, float),
    )
}
_SEQUENCES = (list, tuple, set, collections.deque)


def leaves(value: Any) -> Iterator[Any]:
    """Keys too."""
    if isinstance(value, dict) or type(value) in _SEQUENCES:
        for item in value.items() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def is_plain_data(value: Any) -> bool:
    plain = int | float | complex | str | torch.dtype | torch.Size | None
    return all(isinstance(leaf, plain) or trees.is_streamed(leaf) for leaf in leaves(value))


class Packer:
    """``states`` are the optimizers' own, by parameter. They tell whose each tensor is."""

    def __init__(
        self, flat: trees.Flattened, parameters: dict[str, Tensor], states: list[dict[Any, Any]]
    ) -> None:
        self._flat = flat
        self._parameters = {name: p for name, p in parameters.items() if trees.is_streamed(p)}
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._ids = {
            _REFERENCES[form](parameter): {_PARAMETER: name, "as": form}
            for name, parameter in parameters.items()
            for form in ("id", "id as text")
        }
        self._owners = {
            _identity(leaf): name
            for state in states
            for name, parameter in self._parameters.items()
            for leaf in leaves(state.get(parameter))
            if trees.is_streamed(leaf)
        }
        self._packed: dict[Hashable, dict[str, Any]] = {}

    def pack(self, value: Any, *path: str | int) -> Any:
        if (reference := self._reference(value)) is not None:
            return reference
        if trees.is_streamed(value):
            return self._pack_tensor(value, path)
        if isinstance(value, dict):
            return self._pack_dict(value, path)
        if type(value) in _SEQUENCES and self._has_branches(value):
            items = [self.pack(item, *path, index) for index, item in enumerate(value)]
            return items if type(value) is list else _container(value, items)
        try:
            return self._flat.add(value, *path)
        except OperandTypeError as error:
            if error.__cause__ is None:  # It is not for want of code.
                raise
            raise _needs_code(type(value), path) from error

    def _reference(self, value: Any) -> dict[str, str] | None:
        if id(value) in self._names:
            return {_PARAMETER: self._names[id(value)], "as": "object"}
        return self._ids.get(value) if type(value) in (int, str) else None

    def _has_branches(self, value: Any) -> bool:
        """Whether it is, or holds, something that cannot be stored as it is."""
        if type(value) in (list, tuple, set):
            return any(map(self._has_branches, value))
        return isinstance(value, Tensor | dict | collections.deque) or self._reference(value) is not None

    def _pack_dict(self, value: dict[Any, Any], path: trees.Path) -> Any:
        if type(value) is not collections.defaultdict and not any(map(self._has_branches, value)):
            skeleton = copy.copy(value)
            for key, item in value.items():
                skeleton[key] = self.pack(item, *path, str(key))
            return skeleton
        factory = getattr(value, "default_factory", None)
        for code in (type(value), factory or dict):
            if code not in _TYPES.values():
                raise _needs_code(code, path)
        pairs = []
        for key, item in value.items():
            packed, label = self._pack_key(key, path)
            pairs.append([packed, self.pack(item, *path, label)])
        return _container(value, pairs)

    def _pack_key(self, key: Any, path: trees.Path) -> tuple[Any, str]:
        """The second result names it, alike on every rank."""
        if (reference := self._reference(key)) is not None:
            return reference, f"{reference[_PARAMETER]} ({reference['as']})"
        if type(key) is tuple:
            parts = [self._pack_key(part, path) for part in key]
            return _container(key, [part for part, _ in parts]), str([label for _, label in parts])
        if isinstance(key, Tensor):
            raise OperandError(
                f"Cannot save {'.'.join(map(str, path))!r}: one of its keys is a tensor of shape "
                f"{list(key.shape)} that is not a parameter of the model, so a new process could not find "
                "it. Pass a model that holds it, or have state_dict() use a name or a number."
            )
        return key, str(key)

    def _pack_tensor(self, tensor: Tensor, path: trees.Path) -> dict[str, Any]:
        first = self._packed.get(_identity(tensor))
        if first is None:
            first = self._flat.add(tensor, *path) | self._whereabouts(tensor, path)
            self._packed[_identity(tensor)] = first
        elif path[0] == "optimizer":  # torch's reader looks for it under each of its names.
            self._flat.add(tensor, *path)
        return first

    def _whereabouts(self, tensor: Tensor, path: trees.Path) -> dict[str, Any]:
        """The parameter that it is state ``of``, or else one to put it ``beside``, and its own strides."""
        owner = str(path[2]) if path[:2] == ("optimizer", "state") else self._owners.get(_identity(tensor))
        found: dict[str, Any] = {"of": owner}
        if owner is None:
            near = [
                name for name, p in self._parameters.items() if _place(p, tensor) == _place(tensor, tensor)
            ]
            if not near and private.is_distributed(tensor):
                raise OperandError(
                    f"Cannot save {'.'.join(map(str, path))!r}: it is a DTensor on a mesh that no parameter "
                    "is on. Have state_dict() give its full_tensor()."
                )
            owner = next(
                (n for n in near if tensor.dim() and self._parameters[n].shape == tensor.shape), None
            )
            found = {"of": owner} if owner is not None else {"beside": next(iter(near), None)}
        # A matrix product can round differently with other strides, and eigenvectors come transposed.
        like = self._parameters.get(owner or "")
        follows = like is not None and like.shape == tensor.shape
        usual = like.stride() == tensor.stride() if like is not None and follows else tensor.is_contiguous()
        if not usual and all(tensor.stride()) and tensor.numel():
            found["strides"] = list(tensor.stride())
        return found


def _needs_code(code: object, path: trees.Path) -> OperandTypeError:
    return OperandTypeError(
        f"Cannot save {'.'.join(map(str, path))!r}, a {getattr(code, '__name__', code)}: a checkpoint holds "
        "only what loads without running code. Have the optimizer's state_dict() give tensors, numbers and "
        "strings, in dicts and lists. Or leave the optimizer out, and torch.save its state_dict()."
    )


def _identity(tensor: Tensor) -> Hashable:
    return identity(tensor), tensor.dtype, private.is_distributed(tensor)


def _place(tensor: Any, like: Tensor) -> Any:
    """Its mesh or its device, whichever ``like`` needs."""
    return getattr(tensor, "device_mesh", None) if private.is_distributed(like) else tensor.device


def _container(value: Any, items: list[Any]) -> dict[str, Any]:
    stand_in: dict[str, Any] = {_CONTAINER: type(value).__name__, "items": items}
    if isinstance(value, collections.defaultdict):
        stand_in["default"] = getattr(value.default_factory, "__name__", None)
    if isinstance(value, collections.deque):
        stand_in["maxlen"] = value.maxlen
    return stand_in


def unpack(skeleton: Any, parameters: dict[str, Tensor], make: Callable[[dict[str, Any]], Tensor]) -> Any:
    """``make`` is given each tensor's stand-in."""

    def walk(node: Any) -> Any:
        if trees.key_of(node) is not None:
            return make(node)
        if trees.quantized_parts(node) is not None:
            return trees.with_tensors(node, lambda key: make(trees.stand_in(key)))
        if type(node) is list:
            return list(map(walk, node))
        if not isinstance(node, dict):
            return node
        if _PARAMETER in node:
            return _REFERENCES[node["as"]](parameters[node[_PARAMETER]])
        if _CONTAINER in node:
            cls, items = _TYPES[node[_CONTAINER]], walk(node["items"])
            if cls is collections.defaultdict:
                return cls(node["default"] and _TYPES[node["default"]], items)
            if cls is collections.deque:
                return cls(items, node["maxlen"])
            return cls(dict(items) if issubclass(cls, dict) else items)
        tree = copy.copy(node)
        for key, item in node.items():
            tree[key] = walk(item)
        return tree

    return walk(skeleton)
