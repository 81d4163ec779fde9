"""Reads a GGUF file's settings as llama.cpp does, and gives them as transformers' config takes them."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchspill.hf.gguf_architectures import REQUIRED, Architecture
from torchspill.hf.gguf_places import EMBEDDING, HEAD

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
    **dict.fromkeys(("expert_shared_count", "expert_shared_feed_forward_length"), 0),
    **dict.fromkeys(("expert_gating_func", "expert_weights_norm", "expert_weights_scale"), 1),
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
        name: str,
        architecture: Architecture,
        metadata: dict[str, Any],
        tensors: dict[str, Tensor],
        error: Callable[[str], Exception],
    ) -> None:
        self._architecture, self._error = architecture, error
        self._metadata, self._tensors = metadata, tensors
        self._prefix = prefix = f"{name}."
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
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        rotated, architecture = self._left.get("rope.dimension_count"), self._architecture
        config: dict[str, Any] = {
            "model_type": architecture.model_type,
            "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[architecture.model_type]],
            **architecture.constants,
        }
        for key, (name, default) in architecture.settings.items():
            config[name] = self._positive(key) if default is REQUIRED else self._optional(key, default)
        for key, name in (_REQUIRED_SETTINGS | _OTHER_SETTINGS).items():
            if key in self._left or key in _REQUIRED_SETTINGS:
                config[name] = self._positive(key)
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        head = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        if rotated not in (None, head):
            raise self._error("it rotates only part of each head, which these models cannot")
        if "attention.value_length" in self._left and self._positive("attention.value_length") != head:
            raise self._error("its keys and values differ in length, which these models' cannot")
        experts = config.get("num_local_experts") or config.get("num_experts", 0)
        if config.get("num_experts_per_tok", 0) > experts:
            raise self._error(f"it routes each token to more experts than the {experts} that it has")
        embedding = self._tensors.get(EMBEDDING)
        if embedding is None or embedding.dim() != 2 or config["num_hidden_layers"] > len(self._tensors):
            raise self._error("it lacks the embedding, or the layers that it counts")
        config |= {"vocab_size": len(embedding), "tie_word_embeddings": HEAD not in self._tensors}
        for key, name in _TOKENS.items():
            token = self._metadata.get(f"tokenizer.ggml.{key}")
            if isinstance(token, int) and 0 <= token < len(embedding):
                config[name] = int(token)
        ends = [self._metadata.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")]
        ends = [
            int(end)
            for end in dict.fromkeys(e for e in ends if isinstance(e, int) and 0 <= e < len(embedding))
        ]
        if len(ends) > 1:  # A chat model ends its turn with a token of its own.
            config["eos_token_id"] = ends
        if architecture.model_type != "qwen2" and "blk.0.attn_q.bias" in self._tensors:
            config["attention_bias"] = True
        if "blk.0.ffn_up.bias" in self._tensors:
            config["mlp_bias"] = True
        if architecture.depth_of_wide_queries is not None:
            is_wide = config["num_hidden_layers"] == architecture.depth_of_wide_queries
            wide = config["hidden_size"] // config["num_attention_heads"]
            config["query_pre_attn_scalar"] = wide if is_wide else head
        if architecture.window_period is not None:
            config["layer_types"] = self._layer_types(config, architecture.window_period)
        return config | self._rotary_settings(head, config.get("max_position_embeddings"))

    def _layer_types(self, config: dict[str, Any], period: int) -> list[str]:
        key, layers = "attention.sliding_window_pattern", config["num_hidden_layers"]
        if isinstance(self._left.get(key), list) and len(self._left[key]) == layers:
            slides = self._left.pop(key)
        else:
            period = self._optional(key, period)
            slides = [(layer + 1) % period for layer in range(layers)]
        if config["sliding_window"] is None:
            del config["sliding_window"]  # transformers makes the sliding mask even where no layer uses it.
            slides = [False] * layers
        return ["sliding_attention" if each else "full_attention" for each in slides]

    def _positive(self, key: str) -> Any:
        value = self._left.pop(key, None)
        is_count = key.endswith(("count", "count_kv", "length", "window", "pattern"))
        if not isinstance(value, int if is_count else int | float) or not 0 < value < 1 << 40:
            kind = "whole number" if is_count else "number"
            raise self._error(f"{self._prefix}{key} must be a positive {kind}, not {value!r}")
        return value + 0  # A plain int or float.

    def _optional(self, key: str, default: Any) -> Any:
        """Zero also means that it is not set."""
        if isinstance(value := self._left.get(key, 0), int | float) and value == 0:
            self._left.pop(key, None)
            return default
        return self._positive(key)

    def _rotary_settings(self, head: int, context: int | None) -> dict[str, Any]:
        base = self._optional("rope.freq_base", 10_000.0)
        magnitude = float(self._optional("rope.scaling.attn_factor", 1))
        rotary = self._rotary(head, context, magnitude)
        if self._architecture.window_base is None:
            if self._left.get("rope.freq_base_swa") == base:
                del self._left["rope.freq_base_swa"]
            return {"rope_theta": base} | ({"rope_parameters": rotary} if rotary else {})
        window_base = self._optional("rope.freq_base_swa", self._architecture.window_base)
        # The scaling has been taken, so these layers get only the magnitude.
        by_layer = {
            "full_attention": rotary | {"rope_theta": base},
            "sliding_attention": self._rotary(head, context, magnitude) | {"rope_theta": window_base},
        }
        return {"rope_parameters": {kind: {"rope_type": "default"} | each for kind, each in by_layer.items()}}

    def _rotary(self, head: int, context: int | None, magnitude: float) -> dict[str, Any]:
        kind = str(self._left.pop("rope.scaling.type", "linear"))
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise self._error(
                f"{self._prefix}rope.scaling.type is {kind!r}. Pass config= with the original model's name"
            )
        older = self._optional("rope.scale_linear", 1)
        factor = self._optional("rope.scaling.factor", 1 if "rope.scaling.factor" in self._left else older)
        factor = 1.0 if kind == "none" else float(factor)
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
