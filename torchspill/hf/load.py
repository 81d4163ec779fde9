"""Loads a Hugging Face model into a manager, within the budget."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchspill._optional import require
from torchspill._progress import is_on_a_terminal
from torchspill.errors import FormatError, OptionError
from torchspill.hf import diffusion
from torchspill.hf.gguf import GGUFModel
from torchspill.hf.quantizer import Quantizer
from torchspill.hf.streaming import streaming
from torchspill.memory import Manager
from torchspill.memory.attach.readers import reading_into
from torchspill.memory.attach.weight_files import WeightFiles, check_in_place
from torchspill.nn.quantization import Skip, canonical_format
from torchspill.quant.files.gguf_split import part_names

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_PLACES_WEIGHTS = ("device_map", "state_dict", "tp_plan")


def from_pretrained(
    name: str | os.PathLike[str],
    manager: Manager,
    quantize: str | None = None,
    *,
    skip: Skip = None,
    gguf_file: str | os.PathLike[str] | None = None,
    model_class: Any = None,
    in_place: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Like transformers' ``from_pretrained``, but the weights go straight into ``manager``.

    Args:
        name: A name on the hub, or a folder: of a model, a PEFT adapter, or both; or of a diffusers model or
            pipeline.
        manager: The model is managed by it.
        quantize: A format of ``nn.quantize_model``. Each weight is quantized as it is read.
        skip: The layers to leave dense, as for ``nn.quantize_model``, even if the file has them packed.
        gguf_file: A GGUF file, or any part of a split one, in ``name`` or anywhere. Its weights stay packed.
        model_class: A model class or an Auto class. By default, the architecture that the config names.
        in_place: Whether weights that have not changed are read from their own files, and not copied. By
            default, wherever the files could be deleted or saved over with no harm.
        **kwargs: For transformers: ``dtype``, ``revision``, ``attn_implementation``, config overrides.
    """
    if not isinstance(manager, Manager):
        raise TypeError(f"manager must be a torchspill.Manager, not {type(manager).__name__}.")
    if kwargs.pop("quantization_config", None) is not None:
        raise OptionError(
            'torchspill.hf.from_pretrained takes no quantization_config=. Pass quantize="q4_k" or the '
            "like, or call the library's own from_pretrained inside `with manager.init():`."
        )
    for option in _PLACES_WEIGHTS:
        if kwargs.pop(option, None) is not None:
            raise OptionError(f"torchspill.hf.from_pretrained does not support {option}=. Leave it out.")
    check_in_place(in_place)
    if quantize is not None:
        canonical_format(quantize)
    transformers = require("transformers", "torchspill.hf")
    name = os.path.expanduser(name)
    if gguf_file is None and (cls := diffusion.diffusers_class(name, model_class, _hub_options(kwargs))):
        return diffusion.load(cls, name, manager, quantize, skip, in_place, kwargs)
    if model_class is not None and not (
        isinstance(model_class, type)
        and (issubclass(model_class, transformers.PreTrainedModel) or hasattr(model_class, "from_config"))
    ):
        raise OptionError(f"model_class must be a transformers model or Auto class, not {model_class!r}.")
    for option in ("config", "cache_dir"):
        if isinstance(kwargs.get(option), str | os.PathLike):
            kwargs[option] = os.path.expanduser(kwargs[option])
    wants_info = kwargs.pop("output_loading_info", False)
    quantizer = Quantizer(quantize, skip, from_gguf=gguf_file is not None)
    files = WeightFiles(manager._pager, in_place)

    with manager._building(), reading_into(None), _quiet_in_a_log(transformers), streaming(files, quantizer):
        if gguf_file is None:
            model, info = _load(transformers, name, model_class, kwargs)
        else:
            path = os.path.expanduser(gguf_file)
            model, info = _load_gguf(transformers, name, path, model_class, files, kwargs)
    quantizer.finish(model)
    files.finish()
    if getattr(model, "peft_config", None) and info["unexpected_keys"]:
        warnings.warn(
            f"transformers found no place in a {type(model).__name__} for some of the adapter's weights, "
            f"such as {min(info['unexpected_keys'])!r}. Pass the model_class= that it was trained with. If "
            "this is that class, call peft.set_peft_model_state_dict(model, peft.load_peft_weights(name)).",
            stacklevel=2,
        )
    manager.manage(model)
    return (model, info) if wants_info else model


def _load(transformers: Any, name: str, model_class: Any, kwargs: dict[str, Any]) -> Any:
    """The config is read here only for the class, and to refuse another library's quantization."""
    config, hub = kwargs.get("config"), _hub_options(kwargs)
    if isinstance(config, transformers.PreTrainedConfig):
        settings = vars(config)
    else:
        source = config or _find_adapter(name, hub, kwargs.get("adapter_kwargs"))[1]
        if not source:
            raise FormatError(
                f"The adapter in {name!r} does not name its base model. Set base_model_name_or_path in its "
                "adapter_config.json."
            )
        settings = transformers.PreTrainedConfig.get_config_dict(source, **hub)[0] | kwargs
    _check_unquantized(name, settings)
    model_class = model_class or _class_named(transformers, settings.get("architectures"))
    return model_class.from_pretrained(name, output_loading_info=True, **kwargs)


def _load_gguf(
    transformers: Any, name: str, path: str, model_class: Any, files: WeightFiles, kwargs: dict[str, Any]
) -> Any:
    """transformers would expand the file's weights, so it gets them as a state dict."""
    hub, remote_code = _hub_options(kwargs), {"trust_remote_code": kwargs.pop("trust_remote_code", None)}
    adapter_name, adapter_kwargs = kwargs.pop("adapter_name", "default"), kwargs.pop("adapter_kwargs", None)
    kwargs = {key: value for key, value in kwargs.items() if key not in (*hub, "variant")}
    adapter, base = None, name
    if os.path.isdir(name) or not os.path.isfile(path):  # Otherwise the name is only a label.
        adapter, base, adapter_kwargs = _find_adapter(name, hub, adapter_kwargs)
    if not os.path.isfile(path):
        is_beside = os.path.isfile(os.path.join(name, hub.get("subfolder", ""), path))
        source = name if is_beside else base
        for part in () if os.path.isdir(source) else part_names(path):
            transformers.utils.cached_file(source, part, **hub)
        path = transformers.utils.cached_file(source, path, **hub)

    gguf = GGUFModel(Path(path), files)
    dtype = kwargs.pop("dtype", None) or kwargs.get("torch_dtype")
    kwargs.pop("torch_dtype", None)
    config, kwargs = _gguf_config(transformers, gguf, kwargs, hub | remote_code)
    _check_unquantized(name, vars(config))
    model_class = model_class or _class_named(transformers, config.architectures)
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            model_class = type(model_class.from_config(copy.deepcopy(config), **remote_code))
    model, info = gguf.load(model_class, config, torch.float32 if dtype in (None, "auto") else dtype, kwargs)
    model.name_or_path = model.config.name_or_path = name
    if adapter is not None:
        options = hub | (adapter_kwargs or {})
        loaded = model.load_adapter(adapter, adapter_name=adapter_name, adapter_kwargs=options)
        info = {key: getattr(loaded, key) for key in info}
    return model, info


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


def _hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}


def _find_adapter(name: str, hub: dict[str, Any], adapter_kwargs: dict[str, Any] | None) -> Any:
    """Where the adapter is, if there is one; where its base model is; and the options for loading it."""
    from transformers.integrations.peft import maybe_load_adapters
    from transformers.utils import find_adapter_config_file, is_peft_available

    if not is_peft_available() and find_adapter_config_file(name, **hub):
        warnings.warn(f"{name!r} has an adapter, which is left out. Install peft to load it.", stacklevel=4)
    return maybe_load_adapters(name, dict(hub), **adapter_kwargs or {})


def _gguf_config(
    transformers: Any, gguf: GGUFModel, kwargs: dict[str, Any], source: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config with the overrides in ``kwargs``, and the rest of them."""
    config = kwargs.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        return config, kwargs
    if config is None:
        settings = gguf.config_dict()
        config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
        return config_class.from_dict(settings, return_unused_kwargs=True, **kwargs)  # type: ignore[no-any-return]
    config, kwargs = transformers.AutoConfig.from_pretrained(
        config, return_unused_kwargs=True, **source, **kwargs
    )
    if (text := config.get_text_config()) is not config:  # The file has only the language model.
        _check_unquantized(config.name_or_path, vars(config))
        config, kwargs = type(text).from_dict(text.to_dict(), return_unused_kwargs=True, **kwargs)
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config, {key: value for key, value in kwargs.items() if key not in (*source, "name_or_path")}


def _check_unquantized(name: str, settings: dict[str, Any]) -> None:
    text = settings.get("text_config") or {}
    parts = (settings, text if isinstance(text, dict) else vars(text))
    if any(each.get("quantization_config") is not None for each in parts):
        raise FormatError(
            f"{name!r} is quantized by another library. Load the unquantized model with quantize=, or this "
            "one by transformers' own from_pretrained, inside `with manager.init():`."
        )


def _class_named(transformers: Any, architectures: list[str] | None) -> Any:
    architecture = next(iter(architectures or ()), "AutoModel")
    model_class = getattr(transformers, architecture, None)
    if not isinstance(model_class, type):
        raise FormatError(
            f"transformers has no class {architecture!r}, which the model's config names. "
            "Pass model_class=, such as transformers.AutoModelForCausalLM."
        )
    return model_class
