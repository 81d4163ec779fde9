"""Builds the model that a run would train, with no values, and says how each of its weights is stored."""

import copy
import inspect
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchspill._optional import require
from torchspill.errors import FormatError, OptionError
from torchspill.hf.chunked_loss import check_has_a_head
from torchspill.hf.load import from_pretrained
from torchspill.memory import Manager
from torchspill.nn import quantization
from torchspill.quant.formats import FORMATS
from torchspill.quant.packed import PackedTensor

_BY_HAND = "Allow 4 times its weights on disk, and see manager.report() after a step."


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """``lora`` is a rank. Without one, every weight is trained."""

    model: str
    tokens: int
    batch: int | None = None
    dtype: torch.dtype | None = None
    checkpointing: bool = False
    chunked_loss: bool = False
    lora: int | None = None
    lora_targets: tuple[str, ...] = ()
    quantize: str | None = None

    @property
    def is_gguf(self) -> bool:
        return self.model.lower().endswith(".gguf")


class Stored(NamedTuple):
    """A weight's bytes in memory and in the user's file, where 0 means that it is not read from there."""

    nbytes: int
    in_file: int
    format: str | None = None


class Outline(NamedTuple):
    """``base`` is ``model`` without PEFT's wrapper. ``stored`` goes by the parameters' ids."""

    model: Any
    base: Any
    dtype: torch.dtype
    stored: dict[int, Stored]


def outline_of(recipe: Recipe) -> Outline:
    if not recipe.lora and (recipe.quantize or recipe.is_gguf or recipe.lora_targets):
        raise OptionError("Quantized weights are frozen, and targets are an adapter's. Add --lora RANK.")
    config, in_gguf = _read_gguf(recipe) if recipe.is_gguf else (_read_config(recipe.model), {})
    dtype = recipe.dtype or config.dtype or torch.float32
    base = _build(config, dtype)
    if recipe.checkpointing:
        if not base.supports_gradient_checkpointing:
            raise OptionError(f"{type(base).__name__} has no gradient checkpointing. Leave the option out.")
        with warnings.catch_warnings(action="ignore"):
            base.gradient_checkpointing_enable()
    if recipe.chunked_loss:
        check_has_a_head(base)
    in_file = (config.dtype or dtype).itemsize
    stored = {
        id(weight): in_gguf.get(name) or Stored(weight.nbytes, weight.numel() * in_file)
        for name, weight in base.named_parameters()
    }
    for task in quantization.plan(base, recipe.quantize, None, None) if recipe.quantize else ():
        weight = getattr(*task.holders[0][1:])
        if task.format is not None and stored[id(weight)].format is None:
            stored[id(weight)] = Stored(_packed_bytes(weight, task.format, task.group_size), 0, task.format)
    model = _with_lora(base, recipe) if recipe.lora else base
    stored |= {id(each): Stored(each.nbytes, 0) for each in model.parameters() if each.requires_grad}
    return Outline(model.train(), base, dtype, stored)


def first_line(error: Exception) -> str:
    """With the next, if it leads into that."""
    text = re.sub(r":\n\s*", ": ", str(error).strip()) or type(error).__name__
    return text.splitlines()[0].rstrip(".") + "."


def _read_config(name: str) -> Any:
    transformers = require("transformers", "torchspill plan")
    try:
        if name.startswith(("/", ".", "~")) and not os.path.exists(name := os.path.expanduser(name)):
            raise FileNotFoundError("there is no such file or folder")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # A config may hold anything, and transformers raises many kinds.
        raise FormatError(
            f"Cannot read the config of {name!r}: {first_line(error)} Give a name on the hub, a folder "
            "with a config.json, that file, or a .gguf file."
        ) from error


def _read_gguf(recipe: Recipe) -> tuple[Any, dict[str, Stored]]:
    """By loading it in place, which reads only headers."""
    if not (path := Path(os.path.expanduser(recipe.model))).is_file():
        raise FormatError(
            f"There is no file {path}. For one that is not yet downloaded, give the original model's name, "
            "and the file's format as --quantize."
        )
    manager = Manager("1GiB", tune_allocator=False)
    model = from_pretrained(
        path.parent, manager, gguf_file=path.absolute(), in_place=True, dtype=recipe.dtype
    )
    stored = {}
    for name, weight in model.named_parameters():
        is_packed = isinstance(weight, PackedTensor)
        nbytes = sum(part.nbytes for part in weight.parts()) if is_packed else weight.nbytes
        stored[name] = Stored(nbytes, nbytes, weight.format if is_packed else None)
    manager.close(discard=True)
    return model.config, stored


def _build(config: Any, dtype: torch.dtype) -> Any:
    transformers = require("transformers", "torchspill plan")
    if config.architectures:
        named = getattr(transformers, str(config.architectures[0]), None)
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            raise FormatError(
                f"transformers has no {config.architectures[0]!r}, which the config names. {_BY_HAND}"
            )
        builders = [named._from_config]  # type: ignore[attr-defined]
    else:  # One half of an encoder and a decoder is not the model.
        kinds = ["Seq2SeqLM"] if config.is_encoder_decoder else ["ImageTextToText", "CausalLM", "MaskedLM"]
        builders = [getattr(transformers, f"AutoModelFor{kind}").from_config for kind in kinds]
    failure = ""
    for build in builders:
        try:
            with torch.device("meta"):
                model = build(copy.deepcopy(config), dtype=dtype)
            break
        except Exception as error:
            if not failure or failure.startswith("Unrecognized configuration class"):
                failure = first_line(error)
    else:
        raise FormatError(
            f"Cannot build a language model of type {config.model_type!r}: {failure} {_BY_HAND}"
        )
    if model.main_input_name != "input_ids" or "labels" not in inspect.signature(model.forward).parameters:
        raise FormatError(
            f"Cannot plan for a {type(model).__name__}: it must take tokens and labels. {_BY_HAND}"
        )
    return model


def _packed_bytes(weight: Tensor, format: str, group_size: int) -> int:
    if format in FORMATS:
        return FORMATS[format].bytes_of(weight.numel())
    scales = len(weight) if group_size == -1 else weight.numel() // group_size
    return weight.numel() // (2 if format == "int4" else 1) + 4 * scales


def _with_lora(base: Any, recipe: Recipe) -> Any:
    peft = require("peft", "--lora")
    targets = "all-linear" if recipe.lora_targets in ((), ("all-linear",)) else list(recipe.lora_targets)
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(base, peft.LoraConfig(r=recipe.lora, target_modules=targets))
    except ValueError as error:
        # PEFT prints the whole of a module that it cannot adapt.
        cause = first_line(ValueError(re.sub(r"\(\n.*?\n\)", "", str(error), flags=re.DOTALL)))
        raise OptionError(f"Cannot add LoRA: {cause} Check --lora-targets.") from error
