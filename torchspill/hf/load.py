"""Loads a Hugging Face model into a manager, within the budget."""

import contextlib
import copy
import os
from typing import Any

import torch

from torchspill.errors import FormatError, OptionError, TorchspillError
from torchspill.hf.weights import find_weight_files, read_weights
from torchspill.memory import Manager

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_PLACES_WEIGHTS = ("device_map", "gguf_file", "quantization_config", "state_dict", "tp_plan")


def from_pretrained(
    name: str | os.PathLike[str],
    manager: Manager,
    quantize: str | None = None,
    *,
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """Like transformers' ``from_pretrained``, but the weights go straight into ``manager``.

    Args:
        name: A name on the hub, or a folder.
        manager: The model is managed by it.
        quantize: Only None is supported.
        model_class: A model class or an Auto class. By default, the architecture that the config names.
        **kwargs: For transformers: ``dtype``, ``revision``, ``attn_implementation``, config overrides.
    """
    if not isinstance(manager, Manager):
        raise TypeError(f"manager must be a torchspill.Manager, not {type(manager).__name__}.")
    for option, value in {
        "quantize": quantize,
        **{key: kwargs.pop(key, None) for key in _PLACES_WEIGHTS},
    }.items():
        if value is not None:
            raise OptionError(f"torchspill.hf.from_pretrained does not support {option}=. Leave it out.")
    transformers = _import_transformers()
    name = os.fspath(name)
    hub = {option: kwargs.pop(option) for option in _HUB_OPTIONS if option in kwargs}
    remote_code = {"trust_remote_code": kwargs.pop("trust_remote_code", None)}
    variant, use_safetensors = kwargs.pop("variant", None), kwargs.pop("use_safetensors", None)
    config, kwargs = _load_config(transformers, name, kwargs, {**hub, **remote_code})
    model_class = _resolve_class(transformers, config, model_class, remote_code)

    # transformers does the renaming, casting, merging and tying, on tensors that are already paged.
    with manager.init():
        weights = {}
        for path in find_weight_files(name, variant, use_safetensors, **hub):
            weights.update(read_weights(path, manager._pager))
        loaded = model_class.from_pretrained(None, config=config, state_dict=weights, **kwargs)
    weights.clear()

    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and kwargs.get("generation_config") is None:
        with contextlib.suppress(OSError):  # Many models have no such file, and use their config's settings.
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    manager.manage(model)
    return loaded


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise TorchspillError(
            "torchspill.hf needs transformers and safetensors. Install them, or torchspill's `hf` extra."
        ) from error
    return transformers


def _load_config(
    transformers: Any, name: str, kwargs: dict[str, Any], source: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config with the overrides in ``kwargs``, and the rest of them."""
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        # These say how to load. Taken as overrides, they would hide the checkpoint's own dtype.
        dtypes = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **source, **kwargs
        )
        kwargs = {
            key: value for key, value in kwargs.items() if key not in (*source, "name_or_path")
        } | dtypes
    if getattr(config, "quantization_config", None) is not None:
        raise FormatError(f"{name!r} is quantized, which is not supported. Load the unquantized model.")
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
