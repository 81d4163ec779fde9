"""Works out what a Hugging Face model's training step takes, by running it on tensors with no values."""

import contextlib
import copy
import os
import re
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill._optional import require
from torchspill._sizes import ceil_div, round_up
from torchspill.errors import FormatError, OptionError
from torchspill.memory.paged.op_facts import tensors_in
from torchspill.memory.stateful.layout import Layout

_MOST_SECONDS_OF_A_TRACE = 60


@dataclass(frozen=True)
class Step:
    """One step of AdamW on every weight. Sizes are in bytes."""

    description: str
    weights: int
    activations: int
    #: The most that is alive at once, and neither paged nor saved.
    running_layer: int
    least_budget: int
    flops: int
    #: Why the model could not be run, if the figures come from its sizes alone.
    rough_because: str | None = None

    @property
    def state(self) -> int:
        """An update waits for the next forward pass, where gradients go as activations come."""
        return 3 * self.weights + max(self.weights, self.activations)

    def traffic(self, budget: int) -> tuple[int, int]:
        """What is read and what is written. Weights are read twice, and all else is read and written once."""
        share = max(1 - budget / self.state, 0)
        written = 4 * self.weights + self.activations
        return int(share * (written + self.weights)), int(share * written)


def estimate_step(name: str, tokens: int, dtype: torch.dtype | None, checkpointing: bool) -> Step:
    config = _read_config(name)
    dtype = dtype or config.dtype or torch.float32
    model = _build(config, dtype, checkpointing)
    count, weights = sum(p.numel() for p in model.parameters()), sum(p.nbytes for p in model.parameters())
    description = (
        f"{type(model).__name__}, {count / 1e6:,.1f}M parameters in {str(dtype).removeprefix('torch.')}"
    )
    if getattr(config, "quantization_config", None):
        description += " (as if it were not quantized)"
    least, text = _least_budget(model), config.get_text_config()
    rows = ceil_div(tokens, max(getattr(text, "max_position_embeddings", None) or tokens, 1))
    row = tokens * model.get_input_embeddings().embedding_dim * dtype.itemsize
    # Without values, torch multiplies a mixture's experts only in bfloat16.
    for traced in dict.fromkeys((dtype, torch.bfloat16)):
        try:
            model = model if traced is dtype else _build(config, traced, checkpointing)
            with private.fake_tensor_mode():
                saved, running_layer, flops = _trace(model, (rows, ceil_div(tokens, rows)))
        except Exception as error:  # Its control flow depends on values, or it takes more than tokens.
            failure = _first_line(error)
            if isinstance(error, TimeoutError):
                break
        else:
            scale = dtype.itemsize // traced.itemsize
            return Step(description, weights, saved * scale, running_layer * scale, least, flops)
    logits, layers = 4 * tokens * text.vocab_size, getattr(text, "num_hidden_layers", 1)
    saved, flops = (
        logits + layers * row * (1 if checkpointing else 24),
        (8 if checkpointing else 6) * count * tokens,
    )
    return Step(description, weights, saved, 3 * logits + 2 * least, least, flops, failure)


def _read_config(name: str) -> Any:
    transformers = require("transformers", "torchspill plan")
    try:
        if name.startswith(("/", ".", "~")) and not os.path.exists(name := os.path.expanduser(name)):
            raise FileNotFoundError("there is no such file or folder")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # A config may hold anything, and transformers raises many kinds.
        raise FormatError(
            f"Cannot read the config of {name!r}: {_first_line(error)} Give a name on the hub, a folder "
            "with a config.json, or that file."
        ) from error


def _build(config: Any, dtype: torch.dtype, checkpointing: bool) -> Any:
    transformers = require("transformers", "torchspill plan")
    kinds = ["Seq2SeqLM"] * getattr(config, "is_encoder_decoder", False) + [
        "CausalLM",
        "ImageTextToText",
        "MaskedLM",
    ]
    failures = []
    for kind in kinds:
        try:
            with torch.device("meta"):
                auto = getattr(transformers, f"AutoModelFor{kind}")
                model = auto.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False).train()
            break
        except Exception as error:
            failures.append(_first_line(error))
    else:
        raise FormatError(
            f"Cannot build a language model of type {config.model_type!r}: {failures[0]} For another kind of "
            "model, allow 4 times its weights on disk, and see manager.report()."
        )
    if checkpointing:
        if not model.supports_gradient_checkpointing:
            raise OptionError(f"{type(model).__name__} has no gradient checkpointing. Leave the option out.")
        model.gradient_checkpointing_enable()
    return model


def _first_line(error: Exception) -> str:
    """With the next, if it leads into that."""
    text = re.sub(r":\n\s*", ": ", str(error).strip()) or type(error).__name__
    return text.splitlines()[0].rstrip(".") + "."


def _least_budget(model: nn.Module) -> int:
    """A product needs a matrix and its bias whole. Weights that are mapped from a file may start mid-page."""

    def needed(module: nn.Module) -> int:
        sizes = [(p.dim() > 1, round_up(p.nbytes, PAGE) + PAGE) for p in module.parameters(recurse=False)]
        largest = max((size for is_matrix, size in sizes if is_matrix), default=0)
        return largest + sum(size for is_matrix, size in sizes if not is_matrix)

    return max(map(needed, model.modules()))


def _trace(model: Any, shape: tuple[int, int]) -> tuple[int, int, int]:
    """The bytes that are saved, the peak of those that are not, and the floating-point operations."""
    from torch.utils.flop_counter import FlopCounterMode

    ties = {
        id(p): nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad) for p in model.parameters()
    }
    for module in model.modules():
        for holder in private.tensor_holders(module):
            for name, old in holder.items():
                if old is not None:
                    holder[name] = (
                        ties[id(old)] if id(old) in ties else torch.empty(old.shape, dtype=old.dtype)
                    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    memory, tokens = _Memory(model), torch.zeros(shape, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter, memory.watching():
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    return memory.saved, memory.peak, counter.get_total_flops()


class _Memory:
    """Counts as a manager would hold: a saved tensor goes at once, and comes back as a copy."""

    def __init__(self, model: nn.Module) -> None:
        self.saved = self.peak = self._alive = 0
        self._deadline = time.monotonic() + _MOST_SECONDS_OF_A_TRACE
        self._weights = {parameter.untyped_storage() for parameter in model.parameters()}
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet(self._weights)
        self._saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            private.after_each_op(self._count),
            torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack),
        ):
            yield

    def _count(self, result: Any) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError("It has too many ops")
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if storage not in self._counted:
                self._counted.add(storage)
                self._alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._alive)

    def _free(self, nbytes: int) -> None:
        self._alive -= nbytes

    def _pack(self, tensor: Tensor) -> Tensor | Layout:
        storage = tensor.untyped_storage()
        if storage in self._weights:
            return tensor.detach()
        if storage not in self._saved:
            self._saved.add(storage)
            self.saved += storage.nbytes()
        return Layout.of(tensor)


def _unpack(saved: Tensor | Layout) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return torch.empty_strided(saved.shape, saved.stride, dtype=saved.dtype)
