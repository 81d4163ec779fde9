"""What a step holds and moves."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from torchspill._libc import PAGE
from torchspill._sizes import ceil_div, round_up
from torchspill.errors import OptionError
from torchspill.hf.estimate.outline import Outline, Recipe, first_line, outline_of
from torchspill.hf.estimate.trace import MANY_ROWS, Trace, trace
from torchspill.memory.pager.pager import LEAST_BUDGET_FOR_A_PRODUCT


class Traffic(NamedTuple):
    """Towards compute, and away from it."""

    read: int
    written: int


@dataclass(frozen=True)
class Step:
    """One step of AdamW. Sizes are in bytes."""

    description: str
    dtype: torch.dtype
    trained: int
    frozen: int
    #: Of the frozen weights: what a pass uses, what that takes to read, and what is in no file of the user's.
    frozen_used: int
    frozen_read: int
    frozen_made: int
    #: The most that one product needs in memory.
    largest_product: int
    trace: Trace
    #: Why the model could not be run, if the figures come from its sizes alone.
    rough_because: str | None = None

    @property
    def changing(self) -> int:
        """An update waits for the next forward pass, where gradients go as activations come."""
        return 3 * self.trained + max(self.trained, self.trace.saved)

    @property
    def state(self) -> int:
        return self.frozen_used + self.changing

    def least_budget(self, *, on_gpu: bool) -> int:
        return self.largest_product if on_gpu else min(self.largest_product, LEAST_BUDGET_FOR_A_PRODUCT)

    def traffic(self, budget: int, *, from_files: bool = True) -> tuple[Traffic, Traffic]:
        """In the forward pass, with the last update, and in the backward pass."""
        share, trained, saved = max(1 - budget / self.state, 0), self.trained, self.trace.saved
        frozen = self.frozen_read if from_files else self.frozen_used
        passes = (frozen + 4 * trained, 3 * trained + saved), (frozen + trained + saved, trained)
        forward, backward = (Traffic(int(share * read), int(share * written)) for read, written in passes)
        return forward, backward


def estimate_step(recipe: Recipe, budget: int) -> Step:
    outline = outline_of(recipe)
    weights, text = list(outline.model.parameters()), outline.base.config.get_text_config()
    batch = recipe.batch or ceil_div(
        recipe.tokens, max(getattr(text, "max_position_embeddings", 0) or recipe.tokens, 1)
    )
    if batch > recipe.tokens:
        raise OptionError("--tokens counts the whole batch, so it cannot be less than --batch.")
    description, largest, failure = _describe(outline, recipe), _largest_product(outline), None
    try:
        traced = trace(outline, recipe, (batch, ceil_div(recipe.tokens, batch)), budget // 4)
    except Exception as error:  # Its control flow depends on values, or it takes more than tokens.
        traced, failure = _by_sizes(outline, recipe, weights), first_line(error)
    frozen = [
        (outline.stored[id(w)], traced.share_read.get(id(w), 1)) for w in weights if not w.requires_grad
    ]
    return Step(
        description,
        outline.dtype,
        trained=sum(weight.nbytes for weight in weights if weight.requires_grad),
        frozen=sum(stored.nbytes for stored, _ in frozen),
        frozen_used=int(sum(stored.nbytes * share for stored, share in frozen)),
        frozen_read=int(sum((stored.in_file or stored.nbytes) * share for stored, share in frozen)),
        frozen_made=sum(stored.nbytes for stored, _ in frozen if not stored.in_file),
        largest_product=largest,
        trace=traced,
        rough_because=failure,
    )


def _describe(outline: Outline, recipe: Recipe) -> str:
    weights, config = list(outline.model.parameters()), outline.base.config
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    count = sum(weight.numel() for weight in weights) - (trained if recipe.lora else 0)
    formats = sorted({stored.format for stored in outline.stored.values() if stored.format})
    kinds = " and ".join([*formats, str(outline.dtype).removeprefix("torch.")])
    text = f"{type(outline.base).__name__}, {count / 1e6:,.1f}M parameters in {kinds}"
    text += " (as if it were not quantized)" if getattr(config, "quantization_config", None) else ""
    text += (
        ", on text alone" if config.get_text_config() is not config and not config.is_encoder_decoder else ""
    )
    return text + (f", with {trained / 1e6:,.1f}M of LoRA" if recipe.lora else "")


def _largest_product(outline: Outline) -> int:
    """It needs a matrix and its bias whole. Weights that are mapped from a file may start mid-page."""

    def needed(module: nn.Module) -> int:
        own = [
            (p.dim(), outline.stored[id(p)].nbytes // (len(p) if p.dim() == 3 else 1))
            for p in module.parameters(False)
        ]
        sizes = [(dim > 1, round_up(nbytes, PAGE) + PAGE) for dim, nbytes in own]
        largest = max((size for is_matrix, size in sizes if is_matrix), default=0)
        return largest + sum(size for is_matrix, size in sizes if not is_matrix)

    return max(needed(module) for module in outline.model.modules() if not isinstance(module, nn.Embedding))


def _by_sizes(outline: Outline, recipe: Recipe, weights: list[nn.Parameter]) -> Trace:
    text, tokens = outline.base.config.get_text_config(), recipe.tokens
    row = tokens * outline.base.get_input_embeddings().embedding_dim * outline.dtype.itemsize
    logits = 0 if recipe.chunked_loss else 4 * tokens * text.vocab_size
    saved = logits + getattr(text, "num_hidden_layers", 1) * row * (1 if recipe.checkpointing else 24)
    gradient = max(weight.nbytes for weight in weights if weight.requires_grad)
    rough = Trace(saved=saved, running_layer=3 * logits + 2 * gradient + 24 * row)
    for weight in weights:
        key, flops = (outline.stored[id(weight)].format, min(tokens, MANY_ROWS)), 2 * weight.numel() * tokens
        rough.forward.flops[key] += flops
        rough.backward.flops[key] += flops * (1 + weight.requires_grad + recipe.checkpointing)
    return rough
