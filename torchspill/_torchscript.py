"""Makes TorchScript's savers raise for a tensor with no bytes of its own. They would read address zero."""

from torch import Tensor

from torchspill import _torch as private
from torchspill.errors import TorchspillError

_reasons: dict[type[Tensor], str] = {}


def refuse_to_save(cls: type[Tensor], reason: str) -> None:
    """``reason`` completes "it is", and gives the remedy."""
    is_first = not _reasons
    _reasons[cls] = reason
    if is_first:
        private.before_a_script_saves(_check)


def _check(name: str | None, tensor: Tensor) -> None:
    for cls, reason in _reasons.items():
        if isinstance(tensor, cls):
            what = "a constant of its graph" if name is None else repr(name)
            raise TorchspillError(f"TorchScript cannot save {what}, as it is {reason}")
