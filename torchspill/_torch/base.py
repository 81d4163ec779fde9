"""What the other files of this package share."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

C: Any = torch._C
Key = C.DispatchKey
CPU = torch.device("cpu")

Op: TypeAlias = torch._ops.OpOverload
Function = TypeVar("Function", bound=Callable[..., Any])


def bits_of(*keys: Any) -> int:
    return functools.reduce(operator.or_, map(C.DispatchKeySet, keys)).raw_repr()  # type: ignore[no-any-return]
