"""The table of the GGUF architectures that load as models.

A row says only what sets an architecture apart from Llama. Its tensors' names come from the gguf package, and
its class and layers from transformers.
"""

from dataclasses import dataclass, field
from typing import Any

#: In place of a default, for a setting that a file must have.
REQUIRED = object()


@dataclass(frozen=True)
class Architecture:
    model_type: str
    #: By GGUF's key: the config's name for a setting, and llama.cpp's default.
    settings: dict[str, tuple[str, Any]] = field(default_factory=dict)
    #: What llama.cpp builds in, and a file therefore does not say.
    constants: dict[str, Any] = field(default_factory=dict)
    #: The row for a file that counts experts, where that is another model to transformers.
    mixture: "Architecture | None" = None
    #: Whether the file interleaves the two halves of each query and key head.
    interleaves_heads: bool = False
    #: Whether the file's norms are one more than transformers'.
    adds_one_to_norms: bool = False
    #: Whether llama.cpp takes the head from the embedding, and refuses a file that has its own.
    is_always_tied: bool = False
    #: One layer in this many attends to everything, and the others to a sliding window.
    window_period: int | None = None
    #: The rotary base of the sliding layers, where they have their own. They are then not scaled.
    window_base: float | None = None
    #: At this depth, llama.cpp scales queries by the model's width over its heads, not by a head's length.
    depth_of_wide_queries: int | None = None


_EXPERTS = {
    "expert_count": ("num_local_experts", REQUIRED),
    "expert_used_count": ("num_experts_per_tok", REQUIRED),
}

ARCHITECTURES = {
    "llama": Architecture(
        "llama", interleaves_heads=True, mixture=Architecture("mixtral", _EXPERTS, interleaves_heads=True)
    ),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe",
        _EXPERTS
        | {
            "expert_count": ("num_experts", REQUIRED),
            "expert_feed_forward_length": ("moe_intermediate_size", REQUIRED),
        },
        constants={"norm_topk_prob": True},
    ),
    "gemma": Architecture("gemma", adds_one_to_norms=True, is_always_tied=True),
    "gemma2": Architecture(
        "gemma2",
        {
            "attention.sliding_window": ("sliding_window", 4096),
            "attn_logit_softcapping": ("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": ("final_logit_softcapping", 30.0),
        },
        adds_one_to_norms=True,
        is_always_tied=True,
        window_period=2,
        depth_of_wide_queries=46,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        {
            "attention.sliding_window": ("sliding_window", None),
            "final_logit_softcapping": ("final_logit_softcapping", None),
        },
        adds_one_to_norms=True,
        window_period=6,
        window_base=10_000.0,
        depth_of_wide_queries=62,
    ),
}
