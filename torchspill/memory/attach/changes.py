"""Tells cheaply whether a model or an optimizer has changed since it was last walked.

Hooks miss what is written straight into a module's tables, so the tables themselves are compared, in C loops.
Nothing here keeps a module or a tensor alive. An id may be used again, but then hardly by a paged tensor.
"""

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchspill import _torch as private
from torchspill.memory.paged.tensor import PagedTensor


def _fingerprint(values: Iterable[Any]) -> tuple[list[int], list[type]]:
    values = list(values)
    return list(map(id, values)), list(map(type, values))


def _values_of(tables: Iterable[dict[Any, Any]]) -> Iterable[Any]:
    return itertools.chain.from_iterable(map(dict.values, tables))


class ModelAsWalked:
    def __init__(self, model: nn.Module) -> None:
        modules = dict(model.named_modules())
        self._modules = [weakref.ref(module) for module in modules.values()]
        self._fingerprint = self._take_fingerprint()
        # What is not a paged tensor may hold some, or become fit for paging, with no change to a table.
        self._others = [
            (weakref.ref(module), index, key, f"{prefix}.{key}".lstrip("."))
            for prefix, module in modules.items()
            for index, holder in enumerate(private.tensor_holders(module))
            for key, tensor in holder.items()
            if not isinstance(tensor, PagedTensor | None)
        ]

    def is_current(self) -> bool:
        return self._fingerprint is not None and self._take_fingerprint() == self._fingerprint

    def other_tensors(self) -> Iterable[tuple[str, Tensor, bool]]:
        """Those that are not paged themselves, with their names, and whether each is a parameter."""
        for module, index, key, name in self._others:
            tensor = private.tensor_holders(module())[index].get(key)  # type: ignore[arg-type]
            if tensor is not None:
                yield name, tensor, index == 0

    def _take_fingerprint(self) -> Any:
        modules = list(map(operator.call, self._modules))
        try:
            tables = itertools.chain.from_iterable(map(private.tables_of, modules))
            return _fingerprint(itertools.chain(_values_of(tables), map(private.compiled_in_place, modules)))
        except (AttributeError, TypeError):  # A module has died, or keeps its tensors in some other way.
            return None


def fingerprint_of_state(optimizer: Optimizer) -> Any:
    """None unless all of its tensors are directly in the dicts of ``state``, where they can be compared."""
    tables = [value for name, value in vars(optimizer).items() if isinstance(value, dict) and name != "state"]
    if any(isinstance(key, Tensor) for table in tables for key in itertools.islice(table, 1)):
        return None
    try:
        groups = [
            value for group in optimizer.param_groups for key, value in group.items() if key != "params"
        ]
        nested = itertools.chain.from_iterable(value for value in groups if type(value) in (list, tuple))
        flat = [value for value in (*groups, *nested) if type(value) not in (list, tuple)]
        ids, types = _fingerprint(_values_of(optimizer.state.values()))
    except TypeError:
        return None
    is_flat = all(issubclass(cls, Tensor | int | float | str | None) for cls in {*types, *map(type, flat)})
    tensors = [id(value) for value in flat if isinstance(value, Tensor) and value.dim()]
    parameters = _fingerprint(itertools.chain.from_iterable(g["params"] for g in optimizer.param_groups))
    is_tensor = [issubclass(cls, Tensor) for cls in types]
    return (list(itertools.compress(ids, is_tensor)), types, tensors, parameters) if is_flat else None
