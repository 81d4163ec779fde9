"""Finds an optimizer's tensors, however it nests them."""

import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchspill._sizes import KIB

# What state may refer to, but is not state.
_FOREIGN = (nn.Module, Optimizer, type, types.ModuleType, types.FunctionType, types.MethodType)
_SCALARS = frozenset({bool, int, float, str, type(None)})

Path = tuple[Hashable, ...]


def state_tensors(
    optimizer: Optimizer, is_paged: Callable[[Tensor], bool]
) -> Iterator[tuple[Tensor, Path, Tensor]]:
    """Each, after the paged parameter that it is kept for and its path, which is the same in every step."""
    seen: set[int] = set()
    for parameter, path, value in _states(optimizer, is_paged):
        yield from ((parameter, *found) for found in tensors_within(path, value, seen))


def _states(optimizer: Optimizer, is_paged: Callable[[Tensor], bool]) -> Iterator[tuple[Tensor, Path, Any]]:
    """What is kept for a group, or for no parameter, goes by the first."""
    first = None
    for index, group in enumerate(optimizer.param_groups):
        if (leader := next(filter(is_paged, group["params"]), None)) is not None:
            first = leader if first is None else first
            yield from (
                (leader, (index, key), value)
                for key, value in group.items()
                if key != "params" and isinstance(value, Tensor | list | tuple | dict)
            )
    # Wrappers, such as Lookahead, keep tables of their own beside ``state``.
    tables = {name: value for name, value in vars(optimizer).items() if isinstance(value, Mapping)}
    for name, table in (tables | {"state": optimizer.state}).items():
        for key, value in list(table.items()):
            if isinstance(key, Tensor):
                if is_paged(key):
                    yield key, (name,), value
            elif name == "state" and first is not None:
                yield first, (name, key), value


def tensors_within(path: Path, root: Any, seen: set[int]) -> Iterator[tuple[Path, Tensor]]:
    pending = [(path, root)]
    while pending:
        path, value = pending.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, Tensor):
            pending += reversed([((*path, key), part) for key, part in _parts_of(value)])
        # Step counts are read on every update, and kernels want them as they are.
        elif (
            value.dim() > 0
            and value.is_leaf
            and not (isinstance(value, nn.Parameter) or _may_be_a_seed(value))
        ):
            yield path, value


def _may_be_a_seed(tensor: Tensor) -> bool:
    """A random generator reads its state by address."""
    return tensor.dtype is torch.uint8 and tensor.dim() == 1 and len(tensor) < 8 * KIB


def _parts_of(value: Any) -> Iterable[tuple[Hashable, Any]]:
    if isinstance(value, Mapping):
        return ((id(key) if isinstance(key, Tensor) else key, part) for key, part in value.items())
    if isinstance(value, list | tuple | deque | set):
        return enumerate(value)
    if isinstance(value, _FOREIGN):
        return ()
    slots = (
        name
        for cls in type(value).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(cls)
    )
    return (*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots))
