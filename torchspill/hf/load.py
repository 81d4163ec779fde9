"""Loads a Hugging Face model into a manager, within the budget."""

import contextlib
import copy
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torchspill._optional import require
from torchspill._progress import is_on_a_terminal
from torchspill.errors import FormatError, OptionError
from torchspill.hf.gguf import GGUFModel
from torchspill.hf.quantizer import Quantizer
from torchspill.hf.weights import find_file, find_weight_files, read_weights
from torchspill.memory import Manager
from torchspill.nn.quantization import Skip, canonical_format

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_DTYPE_OPTIONS = ("dtype", "torch_dtype")
_PLACES_WEIGHTS = ("device_map", "quantization_config", "state_dict", "tp_plan")


def from_pretrained(
    name: str | os.PathLike[str],
    manager: Manager,
    quantize: str | None = None,
    *,
    skip: Skip = None,
    gguf_file: str | os.PathLike[str] | None = None,
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """Like transformers' ``from_pretrained``, but the weights go straight into ``manager``.

    Args:
        name: A name on the hub, or a folder.
        manager: The model is managed by it.
        quantize: A format of ``nn.quantize_model``. Each weight is quantized as it is read.
        skip: The layers that ``quantize`` leaves, as for ``nn.quantize_model``.
        gguf_file: A Llama-family GGUF file, in ``name`` or anywhere. Its weights stay packed.
        model_class: A model class or an Auto class. By default, the architecture that the config names.
        **kwargs: For transformers: ``dtype``, ``revision``, ``attn_implementation``, config overrides.
    """
    if not isinstance(manager, Manager):
        raise TypeError(f"manager must be a torchspill.Manager, not {type(manager).__name__}.")
    for option in _PLACES_WEIGHTS:
        if kwargs.pop(option, None) is not None:
            raise OptionError(f"torchspill.hf.from_pretrained does not support {option}=. Leave it out.")
    if quantize is not None:
        canonical_format(quantize)
    elif skip is not None:
        raise OptionError("skip= names the layers that quantize= leaves. Pass both, or neither.")
    transformers = require("transformers", "torchspill.hf")
    name = os.fspath(name)
    hub = {option: kwargs.pop(option) for option in _HUB_OPTIONS if option in kwargs}
    remote_code = {"trust_remote_code": kwargs.pop("trust_remote_code", None)}
    variant, use_safetensors = kwargs.pop("variant", None), kwargs.pop("use_safetensors", None)
    gguf = None if gguf_file is None else GGUFModel(find_file(name, os.fspath(gguf_file), **hub))
    if gguf is not None:
        kwargs = _with_gguf_config(transformers, gguf, kwargs)
    config, kwargs = _load_config(transformers, name, kwargs, {**hub, **remote_code})
    model_class = _resolve_class(transformers, config, model_class, remote_code)
    quantizer = (
        None if quantize is None else Quantizer(model_class, config, quantize, skip, _dtype_asked(kwargs))
    )
    wants_info = kwargs.pop("output_loading_info", False)

    # transformers does the renaming, casting, merging and tying, on tensors that are already paged.
    with manager._building(), _quiet_in_a_log(transformers):
        if gguf is None:
            paths = find_weight_files(name, variant, use_safetensors, **hub)
            read = (entry for path in paths for entry in read_weights(path, manager._pager))
            weights = dict(read if quantizer is None else itertools.starmap(quantizer.as_read, read))
        else:
            weights = gguf.read_weights(manager._pager, config)
        model, info = model_class.from_pretrained(
            None, config=config, state_dict=weights, output_loading_info=True, **kwargs
        )
    weights.clear()
    if gguf is not None:
        gguf.check_whole(info["missing_keys"], info["unexpected_keys"])
    if quantizer is not None:
        quantizer.finish(model, info["missing_keys"])

    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and kwargs.get("generation_config") is None and gguf is None:
        with contextlib.suppress(OSError):  # Many models have no such file, and use their config's settings.
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    manager.manage(model)
    return (model, info) if wants_info else model


@contextlib.contextmanager
def _quiet_in_a_log(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    if is_on_a_terminal() or not logging.is_progress_bar_enabled():
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # The hub warns if the environment overrules it.
        logging.disable_progress_bar()
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            logging.enable_progress_bar()


def _with_gguf_config(transformers: Any, gguf: GGUFModel, kwargs: dict[str, Any]) -> dict[str, Any]:
    if _dtype_asked(kwargs) is None:
        kwargs = {key: value for key, value in kwargs.items() if key != "torch_dtype"} | {
            "dtype": torch.float32
        }
    if kwargs.get("config") is not None:
        return kwargs
    settings, dtypes = gguf.config_dict(), {key: kwargs.pop(key) for key in _DTYPE_OPTIONS if key in kwargs}
    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    config, kwargs = config_class.from_dict(settings, return_unused_kwargs=True, **kwargs)
    return kwargs | dtypes | {"config": config}


def _dtype_asked(kwargs: dict[str, Any]) -> torch.dtype | None:
    asked = kwargs.get("dtype") or kwargs.get("torch_dtype")
    asked = vars(torch).get(asked) if isinstance(asked, str) else asked
    return asked if isinstance(asked, torch.dtype) else None


def _load_config(
    transformers: Any, name: str, kwargs: dict[str, Any], source: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config with the overrides in ``kwargs``, and the rest of them."""
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        # These say how to load. Taken as overrides, they would hide the checkpoint's own dtype.
        dtypes = {key: kwargs.pop(key) for key in _DTYPE_OPTIONS if key in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **source, **kwargs
        )
        kwargs = {
            key: value for key, value in kwargs.items() if key not in (*source, "name_or_path")
        } | dtypes
    if getattr(config, "quantization_config", None) is not None:
        raise FormatError(
            f"{name!r} is quantized by another library. Load the unquantized model, with quantize=."
        )
    return config, kwargs


def _resolve_class(transformers: Any, config: Any, model_class: Any, remote_code: dict[str, Any]) -> Any:
    if model_class is None:
        architecture = next(iter(config.architectures or ()), "AutoModel")
        model_class = getattr(transformers, architecture, None)
        if not isinstance(model_class, type):
            raise FormatError(
                f"transformers has no class {architecture!r}, which the model's config names. "
                "Pass model_class=, such as transformers.AutoModelForCausalLM."
            )
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    if not hasattr(model_class, "from_config"):
        raise OptionError(f"model_class must be a transformers model or Auto class, not {model_class!r}.")
    with torch.device("meta"):
        return type(model_class.from_config(copy.deepcopy(config), **remote_code))
