"""Finds what PEFT's layers do to each weight. The measure is their forward pass, with the active adapters."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from torchspill.errors import TorchspillError
from torchspill.hf.merging.weights import MergedWeight, Update, on_cpu, read_rows, runs_of_rows

_METHODS = ("LORA", "TRAINABLE_TOKENS")


def _refusal(cause: str) -> TorchspillError:
    return TorchspillError(
        f"Cannot merge {cause}. Nothing was saved. Save the adapter with save_pretrained, and load it on top "
        "of the base model."
    )


def is_wrapper(module: nn.Module) -> bool:
    """Of a layer, by PEFT."""
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def check_mergeable(model: nn.Module) -> None:
    for module in model.modules():
        configs = getattr(module, "peft_config", None)
        for name, config in configs.items() if isinstance(configs, dict) else ():
            if config.peft_type not in _METHODS:
                raise _refusal(f"the adapter {name!r}: it is a {type(config).__name__}, and only LoRA merges")
    for name, layer in model.named_modules():
        if not is_wrapper(layer) or not hasattr(layer, "base_layer"):
            continue
        if not hasattr(layer, "token_indices") and not hasattr(layer, "token_adapter"):
            _check_lora(name, layer)
        if getattr(layer, "merged", False) and layer.disable_adapters:
            raise TorchspillError(f"The adapter of {name!r} is disabled, but merged. Unmerge it first.")


def _check_lora(name: str, layer: Any) -> None:
    from peft import tuners

    lora, base = tuners.lora, layer.get_base_layer()
    is_convolution = isinstance(base, nn.Conv1d | nn.Conv2d | nn.Conv3d) and base.groups == 1
    if not (type(layer) in (lora.Linear, lora.Embedding, lora.layer.ParamWrapper) or is_convolution):
        raise _refusal(f"{name!r}: it is PEFT's {type(layer).__name__}, around a {type(base).__name__}")
    adapters = _lora_adapters(layer)
    variants = {type(layer.lora_variant[each]).__name__ for each in adapters if each in layer.lora_variant}
    if unknown := variants - {"DoraLinearVariant", "DoraEmbeddingVariant"}:
        raise _refusal(f"{name!r}: it uses PEFT's {min(unknown)}")
    if adapters and getattr(base, "max_norm", None) is not None:
        raise _refusal(f"{name!r}: its max_norm would apply to the sum, and not to each part")
    if any(layer.lora_bias.get(each) for each in adapters):
        if getattr(base, "bias", None) is None:
            raise _refusal(f"{name!r}: its adapter has lora_bias, and the layer has no bias to take it")
        if variants:
            raise _refusal(f"{name!r}: one of its adapters has lora_bias, and another is DoRA")


def check_nothing_is_computed(model: nn.Module, outline: nn.Module) -> None:
    """A weight that the files do not hold, as under weight norm, has nowhere to take an update."""
    stored = outline.state_dict().keys()
    for layer, _ in outline.named_modules():
        name = f"{layer}.weight"
        if name not in stored and (weight := merged_weight(model, name)) is not None and weight.updates:
            raise _refusal(f"{layer!r}: its weight is computed from other tensors, as by weight norm")


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters or getattr(layer, "merged", False) else list(layer.active_adapters)


def _lora_adapters(layer: Any) -> list[str]:
    return [each for each in _active(layer) if each in layer.lora_A or each in layer.lora_embedding_A]


def merged_weight(model: nn.Module, name: str) -> MergedWeight | None:
    """``name`` is the one that the tensor has in the plain model."""
    *path, attribute = name.split(".")
    base, layers = _follow(model, path, tuned=True)
    tensor = getattr(base, attribute, None)
    if not isinstance(tensor, Tensor):
        return None
    original = getattr(_follow(model, path, tuned=False)[0], attribute, None)
    updates = tuple(update for layer in reversed(layers) for update in _updates(layer, attribute, tensor))
    is_comparable = isinstance(original, Tensor) and original.shape == tensor.shape
    return MergedWeight(tensor, original if is_comparable else tensor, updates)  # type: ignore[arg-type]


def _follow(module: Any, path: list[str], tuned: bool) -> tuple[Any, list[Any]]:
    """The plain module at the path, and the adapters' layers around it, from the outermost."""
    layers: list[Any] = []
    for part in path:
        module, layers = getattr(module, part, None), []
        while is_wrapper(module):
            if "token_adapter" in dict(module.named_children()):
                module = module.token_adapter
            elif "original_module" in dict(module.named_children()):
                active = [] if module.disable_adapters or not tuned else module.active_adapters
                has_copy = active and all(each in module.modules_to_save for each in active)
                module = module.modules_to_save[active[0]] if has_copy else module.original_module
            else:
                layers.append(module)
                module = module.base_layer
    return module, layers


def _updates(layer: Any, attribute: str, base: Tensor) -> list[Update]:
    if hasattr(layer, "token_indices"):
        active = [each for each in _active(layer) if each in layer.trainable_tokens_delta]
        return [_new_rows(layer, each) for each in active] if attribute == "weight" else []
    adapters = _lora_adapters(layer)
    if attribute == getattr(layer, "parameter_name", "weight"):
        updates = [_low_rank(layer, each, base.dim()) for each in adapters]
        return [
            _rescaled(update, layer, each, base) if each in layer.lora_variant else update
            for each, update in zip(adapters, updates, strict=True)
        ]
    return [_bias(layer, each) for each in adapters if attribute == "bias" and layer.lora_bias.get(each)]


def _low_rank(layer: Any, adapter: str, dimensions: int) -> Update:
    scaling = layer.scaling[adapter]
    if adapter in layer.lora_embedding_A:
        a, b, is_transposed = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter], True
    else:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        if a.dim() > 2:
            return _convolution(a, b, scaling)
        is_transposed = layer.fan_in_fan_out
    experts = getattr(layer, "num_experts", 1) if dimensions == 3 else 1
    if dimensions == 3:
        is_transposed = not getattr(layer, "_did_swap_in_out_features", False)

    def update(values: Tensor, index: int, rows: slice) -> Tensor:
        # An expert's part of A is a run of rows, and its part of B is every so many columns.
        rank = len(a) // experts
        left, right = b.detach()[:, index::experts], a.detach()[index * rank : (index + 1) * rank]
        if is_transposed:
            left, right = right.t(), left.t()
        return values + on_cpu(left[rows]).to(values.dtype) @ on_cpu(right).to(values.dtype) * scaling

    return update


def _convolution(a: Tensor, b: Tensor, scaling: float) -> Update:
    def update(values: Tensor, index: int, rows: slice) -> Tensor:
        if a.dim() == 3:  # Each output channel is a matrix.
            return values + torch.tensordot(on_cpu(b[index, :, 0]), on_cpu(a[:, rows]), 1) * scaling
        each = a[0].numel() // a.shape[-1]  # The rows of an output channel.
        first, stop = rows.start // each, (rows.stop - 1) // each + 1
        change = on_cpu(b[first:stop]).flatten(1) @ on_cpu(a).flatten(1)
        return values + change.view(-1, a.shape[-1])[rows.start - first * each :][: len(values)] * scaling

    return update


def _rescaled(low_rank: Update, layer: Any, adapter: str, base: Tensor) -> Update:
    """DoRA gives each output its own magnitude. The norm leaves out other adapters."""
    by_column = adapter in layer.lora_embedding_A or layer.fan_in_fan_out

    @functools.cache
    def factors() -> Tensor:
        pieces = (read_rows(base, rows, (low_rank,)).double() for rows in runs_of_rows(base.shape))
        squares = (piece.square().sum(0 if by_column else 1) for piece in pieces)
        total = functools.reduce(torch.add, squares) if by_column else torch.cat(list(squares))
        return on_cpu(layer.lora_magnitude_vector[adapter].weight) / total.sqrt()

    def update(values: Tensor, index: int, rows: slice) -> Tensor:
        return low_rank(values, index, rows) * (factors() if by_column else factors()[rows, None]).to(values)

    return update


def _bias(layer: Any, adapter: str) -> Update:
    bias, scaling = layer.lora_B[adapter].bias, layer.scaling[adapter]
    return lambda values, _, rows: values + on_cpu(bias[rows, None]) * scaling


def _new_rows(layer: Any, adapter: str) -> Update:
    def update(values: Tensor, _: int, rows: slice) -> Tensor:
        indices = torch.tensor(layer.token_indices[adapter], dtype=torch.long, device="cpu")
        chosen = (rows.start <= indices) & (indices < rows.stop)
        if not chosen.any():
            return values
        new = on_cpu(layer.trainable_tokens_delta[adapter])[chosen].to(values.dtype)
        return values.index_copy(0, indices[chosen] - rows.start, new)

    return update
