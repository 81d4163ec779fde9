"""Tiny transformers models of each GGUF architecture, written as llama.cpp's converter would write them."""

import gguf
import numpy as np
import torch
import transformers

from .ggml import write_with_gguf

VOCABULARY = 288
TOKENS = torch.arange(48).view(2, 24) * 7 % VOCABULARY
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 2**-10}
_SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "max_position_embeddings": 256}
_GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0}
_GEMMA3_ROTARY = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
}
#: By transformers' model type: the architecture, and what its config adds.
FAMILIES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {"head_dim": 16}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "mixtral": ("llama", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 0.5}),
    "gemma3_text": ("gemma3", _GEMMA | {"num_hidden_layers": 7, "rope_parameters": _GEMMA3_ROTARY}),
}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def tiny(family, **options):
    options = _SIZES | FAMILIES[family][1] | options
    options.setdefault("rope_parameters", {"rope_type": "default", "rope_theta": 50.0})
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 12  # Biases and norms too.
    return model.eval()


def mixed(name):
    """As in a real file, the format goes by the tensor's job."""
    by_job = {"attn_v": "Q8_0", "attn_k": "Q5_1", "ffn_down": "Q5_0", "attn_output": "F16", "output": "Q8_0"}
    return next((kind for job, kind in by_job.items() if f".{job}" in f".{name}"), "Q4_0")


def tensors_of(model, kind_of=mixed, experts="stacked"):
    """Each name's stored array and type. The model's weights are rounded to what they then hold."""
    config, tensors = model.config, {}
    architecture = FAMILIES[config.model_type][0]
    (key,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(key, config.num_hidden_layers)

    def add(name, weight):
        kind = "F32" if weight.dim() == 1 or "gate_inp" in name else kind_of(name)
        offset = architecture.startswith("gemma") and name.endswith("norm.weight")
        stored = gguf.quantize(weight.contiguous().numpy() + offset, gguf.GGMLQuantizationType[kind])
        weight.copy_(torch.tensor(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]) - offset))
        heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            stored = stored.reshape(count, 2, -1, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
        tensors[name] = (np.ascontiguousarray(stored), kind)

    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            add(names.get_name(name, (".weight", ".bias")), parameter.data)
            continue
        _, _, layer, *_, last = name.split(".")
        jobs = [last.removesuffix("_proj")] if experts == "fused" else last.split("_")[:-1]
        for job, stack in zip(jobs, parameter.data.chunk(len(jobs), dim=1), strict=True):
            if experts == "apart":
                for index, expert in enumerate(stack):
                    add(f"blk.{layer}.ffn_{job}.{index}.weight", expert)
            else:
                add(f"blk.{layer}.ffn_{job}_exps.weight", stack)
    return tensors


def settings_of(config):
    settings = {key: getattr(config, name, None) for key, name in _SETTINGS.items()}
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings["rope.freq_base"] = rotary["rope_theta"]
    if rotary["rope_type"] == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": rotary["factor"]}
    return {key: value for key, value in settings.items() if value is not None}


def _add_tokenizer(writer):
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3, *[6] * 256]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words + [f"w{index}" for index in range(VOCABULARY - len(words))])
    writer.add_token_types(kinds + [1] * (VOCABULARY - len(kinds)))
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def write(model, path, tensors=None, settings=None, **writer_options):
    """``settings`` are added to the config's, and None takes one away."""
    architecture = FAMILIES[model.config.model_type][0]

    def add_metadata(writer):
        _add_tokenizer(writer)
        for key, value in (settings_of(model.config) | (settings or {})).items():
            if value is not None:
                writer.add_key_value(f"{architecture}.{key}", value, _kind(value))

    write_with_gguf(path, architecture, tensors or tensors_of(model), add_metadata, **writer_options)
    return path


def _kind(value):
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
