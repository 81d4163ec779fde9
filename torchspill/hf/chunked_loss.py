"""Keeps a Hugging Face model's own loss from holding the logits whole, by making them lazy."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchspill import _torch as private
from torchspill._imports import when_imported
from torchspill.errors import OptionError
from torchspill.nn.head import words_in_a_chunk
from torchspill.nn.lazy_logits import LazyLogits, Origin

Model = TypeVar("Model", bound=nn.Module)

_TRL_MODULE, _TRL_WORDS, _TRL_TOKENS = "trl.trainer.utils", "_CHUNKED_LOGPROB_CHUNK_SIZE", 4096
# In a call with labels, each product that has been put off.
_origins: ContextVar[list[Origin] | None] = ContextVar("origins", default=None)


def use_chunked_loss(model: Model) -> Model:
    """From now on the model's ``labels=`` loss never holds the logits whole. It returns the model.

    The loss equals the plain one to float rounding. ``.logits`` of such a call are computed as they are read.

    Args:
        model: A transformers model with a language modelling head, or a wrapper of one, such as PEFT's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"use_chunked_loss() takes a torch.nn.Module, not {type(model).__name__}.")
    inner = next((each for each in model.modules() if hasattr(type(each), "get_output_embeddings")), model)
    check_has_a_head(inner)
    _wrap_forward(inner, _forward_of_the_model)
    _narrow_the_tiles_of_trl()
    return model


def check_has_a_head(model: nn.Module) -> None:
    if not (
        hasattr(model, "get_output_embeddings")
        and _words_of(_head_of(model))
        and "labels" in _parameters_of(model)
    ):
        raise OptionError(
            f"The chunked loss needs a transformers model with a language modelling head and a labels= loss, "
            f"which {type(model).__name__} is not. Load it with AutoModelForCausalLM or the like, or call "
            "torchspill.nn.chunked_cross_entropy in your own loss."
        )


def _head_of(model: Any) -> nn.Module | None:
    return model.get_output_embeddings()  # type: ignore[no-any-return]


def _words_of(head: nn.Module | None) -> int:
    parts = () if head is None else head.modules()
    return max((part.out_features for part in parts if isinstance(part, nn.Linear)), default=0)


def _parameters_of(model: nn.Module) -> list[str]:
    return list(inspect.signature(type(model).forward).parameters)[1:]


def _wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """Not a hook, as PEFT calls ``forward`` itself. The Trainer reads its signature."""
    if around not in (wrapped := vars(module).get("_torchspill_wrapped_by", ())):
        vars(module)["_torchspill_wrapped_by"] = (*wrapped, around)
        forward = functools.partial(around, module, module.forward)
        forward.__signature__, forward.__name__ = inspect.signature(module.forward), "forward"  # type: ignore[attr-defined]
        module.forward = forward


def _forward_of_the_model(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (dict(zip(_parameters_of(model) if args else (), args, strict=False)) | kwargs).get("labels") is None:
        return forward(*args, **kwargs)
    if (head := _head_of(model)) is not None:  # PEFT or a resize may have replaced it.
        _wrap_forward(head, _forward_of_the_head)
    origins: list[Origin] = []
    token = _origins.set(origins)
    try:
        output = forward(*args, **kwargs)
    finally:
        _origins.reset(token)
    cause = next((f"gives them to {o.whole_for}" for o in origins if o.whole_for), None)
    if cause or not origins:
        warnings.warn(
            f"use_chunked_loss cannot keep {type(model).__name__} from holding its logits whole: it "
            f"{cause or 'does not compute them by a linear layer in its head'}. The loss is still right. To "
            "save the memory, call torchspill.nn.chunked_cross_entropy in a loss of your own.",
            stacklevel=2,
        )
    return output


@private.never_compiled
def _forward_of_the_head(head: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (origins := _origins.get()) is None:
        return forward(*args, **kwargs)
    with _PuttingOff(_words_of(head), origins):
        return forward(*args, **kwargs)


class _PuttingOff(TorchFunctionMode):
    """Makes each product that has a column for every word lazy."""

    def __init__(self, words: int, origins: list[Origin]) -> None:
        super().__init__()
        self._words, self._origins = words, origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and self._is_for_words(args[0], args[1]):
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            private.keep_gathered_after_forward(args[1])
            logits = LazyLogits.of(args[0], args[1], bias)
            self._origins += logits.origins
            return logits
        return func(*args, **kwargs or {})

    def _is_for_words(self, hidden: Tensor, weight: Tensor) -> bool:
        is_plain = not (isinstance(hidden, LazyLogits) or private.is_distributed(weight) or hidden.is_nested)
        return is_plain and weight.shape == (self._words, *hidden.shape[-1:])


@functools.cache
def _narrow_the_tiles_of_trl() -> None:
    """Its newer trainers pass the model's loss by, for a chunked one whose tiles take 512 MiB each."""

    def narrow() -> None:
        if hasattr(module := sys.modules[_TRL_MODULE], _TRL_WORDS):
            setattr(module, _TRL_WORDS, min(getattr(module, _TRL_WORDS), words_in_a_chunk(_TRL_TOKENS)))

    when_imported(_TRL_MODULE, narrow)
