"""Reads a GGUF file's settings as llama.cpp does, and gives them as transformers' config takes them."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

_REQUIRED_SETTINGS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_OTHER_SETTINGS = {
    "context_length": "max_position_embeddings",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "head_dim",
    "attention.key_length": "head_dim",
}
_TOKENS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "padding_token_id": "pad_token_id"}
# These change nothing at the value given.
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type", "attention.sliding_window"), 0),
    **dict.fromkeys(("attention.clamp_kqv", "attention.max_alibi_bias", "attention.scale"), 0),
}
_INFORMATIVE = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout")
_DIVISORS, _SHORT, _LONG = ROTARY_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)


class Settings:
    """Each is taken as it is applied, so that what is left, known or not, can be named."""

    def __init__(
        self,
        architecture: str,
        metadata: dict[str, Any],
        tensors: dict[str, Tensor],
        error: Callable[[str], Exception],
    ) -> None:
        self._architecture, self._metadata, self._tensors, self._error = (
            architecture,
            metadata,
            tensors,
            error,
        )
        self._prefix = prefix = f"{architecture}."
        self._left = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
        self._left_tensors = {name: tensors[name] for name in ROTARY_TENSORS if name in tensors}

    def ignored(self) -> list[str]:
        """After ``config_dict``."""
        keys = [
            self._prefix + key
            for key, value in self._left.items()
            if key not in _INFORMATIVE and not (isinstance(value, int | float) and _NEUTRAL.get(key) == value)
        ]
        return [*keys, *self._left_tensors]

    def config_dict(self) -> dict[str, Any]:
        rotated = self._left.get("rope.dimension_count")
        config: dict[str, Any] = {"model_type": self._architecture}
        for key, name in (_REQUIRED_SETTINGS | _OTHER_SETTINGS).items():
            if key in self._left or key in _REQUIRED_SETTINGS:
                config[name] = self._positive(key)
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        head = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        if rotated not in (None, head):
            raise self._error("it rotates only part of each head, which these models cannot")
        if "attention.value_length" in self._left and self._positive("attention.value_length") != head:
            raise self._error("its keys and values differ in length, which these models' cannot")
        embedding = self._tensors.get("token_embd.weight")
        if embedding is None or embedding.dim() != 2 or config["num_hidden_layers"] > len(self._tensors):
            raise self._error("it lacks the embedding, or the layers that it counts")
        config |= {"vocab_size": len(embedding), "tie_word_embeddings": "output.weight" not in self._tensors}
        for key, name in _TOKENS.items():
            if isinstance(token := self._metadata.get(f"tokenizer.ggml.{key}"), int):
                config[name] = int(token)
        if self._architecture != "qwen2" and "blk.0.attn_q.bias" in self._tensors:
            config["attention_bias"] = True
        if "blk.0.ffn_up.bias" in self._tensors:
            config["mlp_bias"] = True
        if rotary := self._rotary(head, config.get("max_position_embeddings")):
            config["rope_parameters"] = rotary
        return config

    def _positive(self, key: str) -> Any:
        value = self._left.pop(key, None)
        if not isinstance(value, int | float) or not 0 < value < 1 << 40:
            raise self._error(f"{self._prefix}{key} must be a positive number, not {value!r}")
        return value + 0  # A plain int or float.

    def _optional(self, key: str, default: Any) -> Any:
        """Zero also means that it is not set."""
        if isinstance(value := self._left.get(key, 0), int | float) and value == 0:
            self._left.pop(key, None)
            return default
        return self._positive(key)

    def _rotary(self, head: int, context: int | None) -> dict[str, Any]:
        kind = str(self._left.pop("rope.scaling.type", "linear"))
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise self._error(
                f"{self._prefix}rope.scaling.type is {kind!r}. Pass config= with the original model's name"
            )
        older = self._optional("rope.scale_linear", 1)
        factor = self._optional("rope.scaling.factor", 1 if "rope.scaling.factor" in self._left else older)
        factor = 1.0 if kind == "none" else float(factor)
        magnitude = float(self._optional("rope.scaling.attn_factor", 1))
        original = self._optional("rope.scaling.original_context_length", context)

        if kind == "yarn" and factor != 1:
            rotary = {"rope_type": "yarn", "factor": factor}
            magnitude *= 1 + 0.1 * math.log(max(factor, 1))
        else:
            names = (_SHORT, _LONG) if kind == "longrope" else (_DIVISORS, _DIVISORS)
            if magnitude == 1 and self._left_tensors.keys().isdisjoint(names):
                return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
            # Of transformers' kinds, only this one takes a divisor for each frequency.
            divisors = {name: self._divisors(name, head // 2) for name in set(names)}
            short, long = ([factor * each for each in divisors[name]] for name in names)
            rotary = {"rope_type": "longrope", "factor": 1.0, "short_factor": short, "long_factor": long}
        if original is None:
            raise self._error(f"it scales its rotary embedding, but has no {self._prefix}context_length")
        return rotary | {"attention_factor": magnitude, "original_max_position_embeddings": original}

    def _divisors(self, name: str, count: int) -> list[float]:
        tensor = self._left_tensors.pop(name, None)
        if tensor is None:
            return [1.0] * count
        if tensor.shape != (count,) or not (tensor > 0).all():
            raise self._error(f"the tensor {name!r} must hold {count} positive numbers")
        return tensor.tolist()
