"""Lets transformers' own ``from_pretrained`` choose a model's files, and reads them in its stead.

It has no public hook between the two, so a few of its functions are wrapped for the length of a load.
"""

import contextlib
import json
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchspill.errors import FormatError, TorchspillError
from torchspill.hf.quantizer import Quantizer
from torchspill.hf.weights import check_readable, read_weights, shard_names
from torchspill.memory.attach.weight_files import WeightFiles
from torchspill.quant import load_safetensors

_one_at_a_time = threading.RLock()


class _NoWeightsError(FormatError, OSError):
    """After an OSError, transformers tries an adapter's other file name."""


@contextlib.contextmanager
def streaming(files: WeightFiles, quantizer: Quantizer) -> Iterator[None]:
    from transformers import PreTrainedModel, core_model_loading, modeling_utils

    has_loaded = False

    def load(
        original: Any,
        model: nn.Module,
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """transformers does the renaming, casting and merging, on tensors that are already paged."""
        nonlocal has_loaded
        has_loaded = True
        if state_dict is None:
            state_dict = {}
            for path in checkpoint_files or ():
                state_dict |= read_weights(Path(path), files)
        result = original(model, state_dict, checkpoint_files, *args, **kwargs)
        state_dict.clear()
        quantizer.note_unloaded(model)
        return result

    def load_adapter(original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        quantizer.finish(model)
        return original(model, *args, **kwargs)

    with (
        _one_at_a_time,
        _wrapped(modeling_utils, "_get_resolved_checkpoint_files", _find_files),
        _wrapped(modeling_utils, "get_checkpoint_shard_files", _find_shards),
        _wrapped(modeling_utils, "load_state_dict", _look_at_dtypes),
        _wrapped(core_model_loading, "log_conversion_errors", _let_our_errors_out),
        _wrapped(PreTrainedModel, "_load_pretrained_model", load),
        _wrapped(PreTrainedModel, "load_adapter", load_adapter),
        _wrapped(modeling_utils, "get_distributed_checkpoint_dir", _pass_over_ranks_files)
        if hasattr(modeling_utils, "get_distributed_checkpoint_dir")
        else contextlib.nullcontext(),
    ):
        yield
    if not has_loaded:
        raise _unsupported("read this model's weights by a way of its own")


def _unsupported(cause: str) -> TorchspillError:
    from transformers import __version__

    return TorchspillError(
        f"transformers {__version__} {cause}, so the model cannot be loaded within the budget. Install "
        "transformers 5.27, or load it with transformers' from_pretrained and call torchspill.manage."
    )


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """``wrapper`` gets the original function first. Other threads' calls go straight to that."""
    if not hasattr(owner, name):
        raise _unsupported(f"has no {name}")
    own, original = vars(owner).get(name), getattr(owner, name)
    thread: int | None = threading.get_ident()

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    is_unbound = isinstance(own, staticmethod | classmethod)
    setattr(owner, name, staticmethod(replacement) if is_unbound else replacement)
    try:
        yield
    finally:
        thread = None  # A module that was imported meanwhile may have kept the replacement.
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextlib.contextmanager
def _let_our_errors_out(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    """transformers would log them, go on, and in the end blame the checkpoint."""
    ours = None
    with original(*args, **kwargs):
        try:
            yield
        except TorchspillError as error:
            ours = error
    if ours is not None:
        raise ours


def _find_files(original: Any, pretrained_model_name_or_path: str | None, *args: Any, **kwargs: Any) -> Any:
    try:
        files, metadata = original(pretrained_model_name_or_path, *args, **kwargs)
        for path in files or ():
            check_readable(Path(path))
    except OSError as error:
        raise _NoWeightsError(
            f"{pretrained_model_name_or_path!r} has no weights, or not all of them: "
            f"{str(error).rstrip('.')}. Check the name, or download the model again."
        ) from error
    return files, metadata


def _pass_over_ranks_files(original: Any, *args: Any, **kwargs: Any) -> None:
    """transformers would read a distributed checkpoint into a whole model in RAM."""
    folder = original(*args, **kwargs)
    if folder is not None and not any(any(Path(folder).glob(each)) for each in ("model*", "pytorch_model*")):
        raise FormatError(
            f"{folder} is a distributed checkpoint, which cannot be loaded within the budget. Load it with "
            "transformers' from_pretrained, and save it again with save_pretrained."
        )


def _look_at_dtypes(original: Any, file: str, *args: Any, **kwargs: Any) -> Any:
    """Where the config has no dtype. That of a packed weight is not that of its scales."""
    tensors = original(file, *args, **kwargs)
    return load_safetensors(file) if any(name.endswith(":qdata") for name in tensors) else tensors


def _find_shards(original: Any, name: str, index: str, **kwargs: Any) -> Any:
    shard_names(Path(index))  # transformers' errors for a damaged index do not name it.
    contents = json.loads(Path(index).read_bytes())
    if isinstance(contents.get("metadata"), dict):
        return original(name, index, **kwargs)
    with tempfile.NamedTemporaryFile("w") as whole:  # transformers insists on this entry, even if empty.
        json.dump(contents | {"metadata": {}}, whole)
        whole.flush()
        return original(name, whole.name, **kwargs)
