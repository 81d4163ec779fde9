"""Stands for a view of a quantized tensor that cannot stay packed. It is a copy, so a write would be lost."""

from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.quant.origin import Origin


class ReadOnly(Tensor):
    __torch_function__ = private.no_torch_function
    _origin = Origin()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run_on_stand_ins(func, args, kwargs or {}, cls, cls._ordinary)

    def _ordinary(self) -> Tensor:
        with private.without_dispatch():
            return private.as_class(Tensor, self)  # type: ignore[no-any-return]

    def tolist(self) -> Any:
        return self._ordinary().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._ordinary().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        return self.clone()


def run_on_stand_ins(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], cls: type[Tensor], values_of: Any
) -> Any:
    """Runs the op on ``values_of`` each operand of class ``cls``, which it may not change."""
    if private.is_composite(op):  # Only under inference mode.
        return private.run_composite(op, args, kwargs)
    arguments = private.schema(op).arguments
    written = private.declared_writes(op)

    def ordinary(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [ordinary(name, item) for item in value]
        if isinstance(value, cls) and name in written:
            raise value._origin.frozen_error(getattr(value, "format", "quantized"))  # type: ignore[attr-defined]
        return values_of(value) if isinstance(value, cls) else value

    def run() -> Any:
        positional = [ordinary(each.name, value) for each, value in zip(arguments, args, strict=False)]
        return op(*positional, **{name: ordinary(name, value) for name, value in kwargs.items()})

    def protected(view: Any) -> Any:
        if isinstance(view, list | tuple):
            return [protected(each) for each in view]
        if type(view) is Tensor:
            view = private.as_class(ReadOnly, view)
            view._origin = args[0]._origin
        return view

    if not (op.is_view and isinstance(args[0], cls)):
        return run()
    # A view of an ordinary tensor is an ordinary tensor, also under inference mode.
    with torch.inference_mode(args[0].is_inference()), torch.no_grad():
        return protected(run())
