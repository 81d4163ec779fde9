"""Where a GGUF file keeps each of a transformers model's weights, for loading and for saving."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchspill.hf.gguf_architectures import Architecture

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Place:
    #: The file's tensors. Two share each matrix's rows, as the experts' gate and up projections do.
    names: tuple[str, ...]
    #: Of each of those tensors.
    shape: tuple[int, ...]
    #: The rows of a head, where the file interleaves its halves.
    head_rows: int | None = None
    #: What the file adds to each value.
    offset: int = 0


def places_of(
    model: Any, name: str, architecture: Architecture, stored: Container[str]
) -> dict[str, Place | None]:
    """For each of a model's parameters. None is for what GGUF has no name for, such as a classifier.

    ``name`` is the architecture's in GGUF, and ``stored`` has the names in the file.
    """
    import gguf

    config = model.config
    (key,) = (key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
    names = gguf.get_tensor_name_map(key, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": getattr(config, "num_key_value_heads", None)}
    body = {id(each) for each in model.base_model.parameters()}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."

    def place(parameter: str, weight: Tensor) -> Place | None:
        is_in_body = id(weight) in body and parameter.startswith(prefix)
        path, shape = f"model.{parameter.removeprefix(prefix)}" if is_in_body else parameter, weight.shape
        if not path.endswith((".weight", ".bias")):  # A stack of experts is not a layer of its own.
            path += ".weight"
        if path.endswith(".experts.gate_up_proj.weight"):
            halves = [names.get_name(path.replace("gate_up", half), [".weight"]) for half in ("gate", "up")]
            if None in halves:
                return None
            if (fused := halves[0].replace("gate", "gate_up")) in stored:
                return Place((fused,), tuple(shape))
            return Place(tuple(halves), (shape[0], shape[1] // 2, shape[2]))
        if path == "lm_head.weight":  # The map lacks it for architectures that are always tied.
            return Place((HEAD,), tuple(shape))
        found = names.get_name(path, (".weight", ".bias"))
        if found is None or not is_in_body:
            return None
        count = heads.get(found.split(".")[-2]) if architecture.interleaves_heads else None
        offset = int(architecture.adds_one_to_norms and found.endswith("norm.weight"))
        return Place((found,), tuple(shape), count and shape[0] // count, offset)

    return {each: place(each, weight) for each, weight in model.named_parameters(remove_duplicate=False)}


def name_of_expert(stack: str, index: int) -> str:
    """In the older layout, which has a tensor for each expert."""
    return stack.replace("_exps.", f".{index}.")


def with_halves_apart(rows: Tensor, head_rows: int) -> Tensor:
    """From the file's order to transformers'. Packed rows move whole, so they can be bytes."""
    return _transposed(rows, head_rows // 2, 2)


def with_halves_interleaved(rows: Tensor, head_rows: int) -> Tensor:
    return _transposed(rows, 2, head_rows // 2)


def _transposed(rows: Tensor, outer: int, inner: int) -> Tensor:
    heads = rows.view(len(rows) // (outer * inner), outer, inner, -1)
    return heads.transpose(1, 2).contiguous().view(rows.shape)
