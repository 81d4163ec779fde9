"""Loads a diffusers model or pipeline into a manager, by diffusers' own loaders."""

from typing import Any

from torch import nn

from torchspill._optional import require
from torchspill.errors import FormatError, OptionError
from torchspill.memory import Manager
from torchspill.memory.attach.readers import reading_into
from torchspill.nn.quantization import Skip, quantize_model


def diffusers_class(name: str, model_class: Any, hub: dict[str, Any]) -> Any:
    """None if it is not for diffusers to load."""
    if model_class is not None:
        bases = getattr(model_class, "__mro__", ())
        return model_class if any(base.__module__.startswith("diffusers.") for base in bases) else None
    from transformers import PreTrainedConfig

    for file in ("config.json", "model_index.json"):
        try:
            settings = PreTrainedConfig.get_config_dict(name, _configuration_file=file, **hub)[0]
        except (OSError, ValueError):  # transformers' own loader will say what is wrong.
            return None
        if "_class_name" in settings and "model_type" not in settings:
            diffusers = require("diffusers", repr(name))
            named = "DiffusionPipeline" if file == "model_index.json" else str(settings["_class_name"])
            if not hasattr(getattr(diffusers, named, None), "from_pretrained"):
                raise FormatError(
                    f"diffusers has no class {named!r}, which the config names. Pass model_class=."
                )
            return getattr(diffusers, named)
        if settings:
            return None
    return None


def load(
    cls: Any,
    name: str,
    manager: Manager,
    quantize: str | None,
    skip: Skip,
    in_place: bool | None,
    options: dict[str, Any],
) -> Any:
    """A pipeline's models are quantized as one, so ``skip`` may name a whole one, such as "vae"."""
    if skip is not None and quantize is None:
        raise OptionError("skip= names the layers that quantize= leaves. Pass both, or neither.")
    if "dtype" in options:  # Older releases know it only by its other name, and ignore this one.
        options["torch_dtype"] = options.pop("dtype")
    with manager._building(), reading_into(manager._pager, in_place):
        loaded = cls.from_pretrained(name, **options)
    result = loaded[0] if isinstance(loaded, tuple) else loaded
    parts = {"": result} if isinstance(result, nn.Module) else result.components
    models = {key: part for key, part in parts.items() if isinstance(part, nn.Module)}
    if quantize is not None:
        quantize_model(models[""] if "" in models else nn.ModuleDict(models), quantize, skip)
    for model in models.values():
        manager.manage(model)
    return loaded
