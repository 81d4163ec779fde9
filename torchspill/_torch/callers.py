"""Who called. Some of torch's own code needs another answer from a wrapper than users do."""

import itertools
import sys
import traceback

import torch


def called_by_parameter_constructor() -> bool:
    """Of the calling function. ``Parameter(t)`` insists that ``t.detach()`` has the class of ``t``."""
    return sys._getframe(2).f_code is torch.nn.Parameter.__new__.__code__


def called_to_flatten_an_rnn() -> bool:
    """Of the calling function, through its decorators and a comprehension."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 8)
    return any(frame.f_code is torch.nn.RNNBase.flatten_parameters.__code__ for frame, _ in frames)


_GO_BETWEENS = (
    "torchspill.memory.",
    "torchspill._torch.",
    "torch._compile",
    "torch._dynamo.eval_frame",
    "torch._tensor",
    "torch.overrides",
)


def calling_module() -> str:
    """The name of the module whose code called a paged tensor's method."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((name for name in names if not name.startswith(_GO_BETWEENS)), "")


def called_by_fsdp() -> bool:
    """Of the function whose ``__torch_function__`` is calling."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = next((name for name in names if not name.startswith(("torchspill.", *_GO_BETWEENS))), "")
    return caller.startswith("torch.distributed.fsdp._fully_shard")
