"""Turns a Llama-family GGUF file into a transformers config and a state dict of packed weights."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill._progress import with_progress
from torchspill.errors import FormatError
from torchspill.hf.gguf_settings import ROTARY_TENSORS, Settings
from torchspill.hf.weights import WeightFiles
from torchspill.quant import QTensor, load_gguf
from torchspill.quant.blocks import are_finite
from torchspill.quant.formats import stored_format

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{which}": f"self_attn.{which}_proj" for which in "qkv"},
    **{f"attn_{which}_norm": f"self_attn.{which}_norm" for which in "qk"},
    **{f"ffn_{which}": f"mlp.{which}_proj" for which in ("gate", "up", "down")},
}


class GGUFModel:
    def __init__(self, path: Path, files: WeightFiles) -> None:
        self.path, self._file = path, files.open(path)
        self._tensors, self._metadata = load_gguf(path)
        self._architecture = str(self._metadata.get("general.architecture"))
        if self._architecture not in _CLASSES:
            raise self._error(
                f"its architecture is {self._architecture!r}, and only {', '.join(_CLASSES)} load as models. "
                "torchspill.quant.load_gguf gives its tensors"
            )
        if self._metadata.get("split.count", 1) > 1:
            raise self._error("it is one of several parts. Join them with llama-gguf-split --merge")
        self._names = {name: self._renamed(name) for name in self._tensors if name not in ROTARY_TENSORS}

    def _error(self, cause: str) -> FormatError:
        return FormatError(f"Cannot load {self.path} as a model: {cause}.")

    def _renamed(self, name: str) -> str:
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if match is None or match[2] not in (_LAYERS if match[1] is None else _BLOCK_LAYERS):
            raise self._error(f"the tensor {name!r} has no place in a dense {self._architecture} model")
        layer = (
            _LAYERS[match[2]] if match[1] is None else f"model.layers.{match[1]}.{_BLOCK_LAYERS[match[2]]}"
        )
        return f"{layer}.{match[3]}"

    def config_dict(self) -> dict[str, Any]:
        settings = Settings(self._architecture, self._metadata, self._tensors, self._error)
        config = settings.config_dict() | {"architectures": [_CLASSES[self._architecture]]}
        if ignored := settings.ignored():
            warnings.warn(
                f"{self.path} has settings that are not applied, and may change what the model computes: "
                f"{', '.join(ignored)}. Pass config= with the name of the original model.",
                stacklevel=5,
            )
        return config

    def read_weights(self, config: Any) -> dict[str, Tensor]:
        """Paged copies, under transformers' names."""
        weights = {}
        for name, renamed in with_progress("loading", self._names.items()):
            heads = None
            if self._architecture == "llama":
                by_layer = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
                heads = by_layer.get(name.split(".")[-2])
            weights[renamed] = self._read(name, heads)
        return weights

    def check_whole(self, missing: set[str], unexpected: set[str]) -> None:
        """transformers would fill a missing layer with random numbers, and drop an unexpected one."""
        if extra := sorted(set(unexpected) - {"lm_head.weight"}):  # Some classes have another head.
            raise self._error(f"the model that its settings describe has no place for {extra[0]!r}")
        if lacking := sorted(
            name for name in missing if re.match(r"(model\.)?(layers|norm|embed_tokens|lm_head)\.", name)
        ):
            raise self._error(f"it has nothing for {lacking[0]!r}. Convert the model again")

    def _read(self, name: str, heads: int | None) -> Tensor:
        tensor = self._tensors.pop(name)
        format = stored_format(tensor.ggml_dtype) if isinstance(tensor, QTensor) else None
        mapped, dtype = getattr(tensor, "qdata", tensor), tensor.dtype
        error = f"Cannot load {self.path} as a model: the tensor {name!r} has NaN or infinite weights. "

        def check(units: Tensor) -> None:
            if not (are_finite(units, format) if format else torch.isfinite(units.view(dtype)).all()):
                raise FormatError(f"{error}Convert the model again.")

        unit = format.nbytes if format else mapped.itemsize
        paged = self._file.tensor(mapped, self._names[name], (unit, check))
        if heads is not None:
            if not mapped.dim() or len(mapped) % (2 * heads):
                raise self._error(f"the tensor {name!r}, of shape {list(tensor.shape)}, is not {heads} heads")
            # llama.cpp interleaves the two halves of each head, which transformers keeps apart.
            halves = paged.view(heads, len(paged) // heads // 2, 2, -1).transpose(1, 2)
            paged = halves.contiguous().view(mapped.shape)
        if format is None:
            return paged
        packed = QTensor(paged, format.name)
        return packed if packed.dim() == 2 else packed.dequantize()
