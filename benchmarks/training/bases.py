"""Writes the frozen bases that adapters are trained on, with random weights, a tensor at a time."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

MIXTURE_VOCABULARY, LLAMA_VOCABULARY = 151_936, 32_000
_Q4_K = gguf.GGMLQuantizationType.Q4_K
# With random codes and scales, a block's values have about this deviation, in units of its own scale.
_DEVIATION_OF_A_BLOCK = 258


def write_mixture(path, layers=48):
    """Qwen3-30B-A3B's shape, in Q4_K."""
    hidden, width, experts, heads, shared_heads, head = 2048, 768, 128, 32, 4, 128
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(40_960)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(6144)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_token_list([f"token {index}" for index in range(MIXTURE_VOCABULARY)])
    writer.add_token_merges([f"to ken{index}" for index in range(MIXTURE_VOCABULARY)])
    writer.add_token_types([1] * MIXTURE_VOCABULARY)
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head,)),
        "attn_q": (heads * head, hidden),
        **dict.fromkeys(("attn_k", "attn_v"), (shared_heads * head, hidden)),
        "attn_output": (hidden, heads * head),
        "ffn_gate_inp": (experts, hidden),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, hidden)),
        "ffn_down_exps": (experts, hidden, width),
    }
    shapes = dict.fromkeys(("token_embd", "output"), (MIXTURE_VOCABULARY, hidden)) | {
        "output_norm": (hidden,)
    }
    shapes |= {f"blk.{index}.{name}": layer[name] for index in range(layers) for name in sorted(layer)}
    is_packed = {name: len(shape) > 1 and not name.endswith("gate_inp") for name, shape in shapes.items()}
    for name, shape in shapes.items():
        kind = _Q4_K if is_packed[name] else gguf.GGMLQuantizationType.F32
        nbytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if is_packed[name]:
            # Large embeddings keep the tokens apart, so that they spread over the experts as real ones do.
            writer.write_tensor_data(_random_blocks(random, shape, 4 if name == "token_embd" else 0.01))
        else:
            values = np.ones(shape) if len(shape) == 1 else random.normal(0, 0.02, shape)
            writer.write_tensor_data(values.astype(np.float32))
    writer.close()


def _random_blocks(random, shape, deviation):
    values, nbytes = gguf.GGML_QUANT_SIZES[_Q4_K]
    words = random.bit_generator.random_raw(int(np.prod(shape)) // values * nbytes // 8)
    blocks, scale = words.view(np.float16).reshape(-1, nbytes // 2), deviation / _DEVIATION_OF_A_BLOCK
    blocks[:, :2] = scale, 7.5 * scale  # The second centres the codes.
    return blocks.view(np.uint8)


def write_llama(folder, layers=28):
    """3.0B parameters in bfloat16, with a shard for each layer."""
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=layers,
        hidden_size=3072,
        intermediate_size=8192,
        num_attention_heads=24,
        num_key_value_heads=8,
        vocab_size=LLAMA_VOCABULARY,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        outline = LlamaForCausalLM(config).state_dict()
    shards = {
        name: f"model-{name.split('.')[2] if 'layers' in name else 'rest'}.safetensors" for name in outline
    }
    torch.manual_seed(0)
    for shard in dict.fromkeys(shards.values()):
        shapes = {name: outline[name].shape for name in outline if shards[name] == shard}
        tensors = {name: torch.randn(s) / 50 if len(s) > 1 else torch.ones(s) for name, s in shapes.items()}
        save_file({name: each.bfloat16() for name, each in tensors.items()}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
