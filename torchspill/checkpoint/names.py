"""Names a model's state in a way that holds under any wrapper and any sharding."""

from torch import Tensor, nn

from torchspill.errors import OperandTypeError

# What torch.compile and activation checkpointing put in names.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise OperandTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    children = dict(model.named_children())
    return unwrapped(children["_orig_mod"]) if list(children) == ["_orig_mod"] else model


def canonical(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def parameters(model: nn.Module) -> dict[str, Tensor]:
    return {canonical(name): parameter for name, parameter in model.named_parameters()}
