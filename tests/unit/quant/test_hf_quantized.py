"""Quantized Hugging Face models, and LoRA on them."""

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers

import torchspill
from torchspill import FormatError, Manager
from torchspill.nn import quantize_model
from torchspill.quant import QTensor

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.ggml import write_with_gguf

SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
TOKENS = torch.arange(48).view(2, 24) * 7 % 200


def tiny(family="llama", **options):
    options |= {"head_dim": 16} if family == "qwen3" else {}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES, **options)
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20  # Biases and norms too.
    return model


def packed_parts(model):
    return {name: t.parts() if hasattr(t, "qdata") else t for name, t in model.state_dict().items()}


@pytest.mark.filterwarnings("ignore:Some layers have a width")
@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("llama", "q4_0", {}),
        ("llama", "q4_k", {"dtype": "bfloat16", "skip": "o_proj"}),
        ("gpt2", "int4", {}),
        ("mixtral", "q8_0", {}),
    ],
)
def test_quantizing_as_it_loads_is_quantizing_after(family, format, options, tmp_path):
    tiny(family, tie_word_embeddings=family != "mixtral").save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=options.get("dtype", "auto"))
    report = quantize_model(plain, format, options.get("skip"))
    manager = Manager("96KiB" if family == "llama" else "2MiB")
    model = torchspill.hf.from_pretrained(tmp_path, manager, quantize=format, **options)
    if "dtype" not in options and family == "llama":
        assert manager.stats().peak_bytes["disk"] < report.bytes_before / 2
    assert_same_bits(packed_parts(model), packed_parts(plain))
    assert_same_bits(model(TOKENS).logits, plain(TOKENS).logits)
    head = model.get_output_embeddings().weight
    assert is_paged(head.qdata) and (head is model.get_input_embeddings().weight) == (family != "mixtral")


def test_a_new_head_is_left_to_be_trained(tmp_path):
    tiny(pad_token_id=0).save_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification
    model = torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"), quantize="q4_0", model_class=classifier)
    model(TOKENS).logits.sum().backward()
    assert model.score.weight.grad.any() and isinstance(model.model.embed_tokens.weight, QTensor)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_quantized_model_that_was_saved_loads_packed(name, tmp_path):
    quantize_model(plain := tiny(tie_word_embeddings=True), "int4")
    plain.config.architectures = ["LlamaForCausalLM"]
    plain.config.save_pretrained(tmp_path)
    if name.endswith("bin"):
        torch.save(plain.state_dict(), tmp_path / name)
    else:
        torchspill.quant.save_safetensors(tmp_path / name, plain.state_dict())
    model = torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"))
    assert_same_bits(packed_parts(model), packed_parts(plain))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def convert(model, path, change=lambda tensors: None):
    """As llama.cpp's converter does, in a mix of formats."""
    config, tensors = model.config, {}
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.model_type)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for index, (name, weight) in enumerate(model.named_parameters()):
        values = weight.detach().numpy()
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}.get(
            name.split(".")[-2]
        )
        if heads and config.model_type == "llama":
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = "F32" if weight.dim() == 1 else ["Q4_0", "Q8_0", "Q5_1", "Q4_1", "Q5_0"][index % 5]
        tensors[names.get_name(name, (".weight", ".bias"))] = (values, "F16" if "1.mlp.up" in name else kind)

    def add_metadata(writer):
        writer.add_name("tiny")
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(256)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(16)
        writer.add_layer_norm_rms_eps(1e-3)
        writer.add_rope_freq_base(50.0)
        writer.add_token_list([str(token) for token in range(config.vocab_size)])

    change(tensors)
    write_with_gguf(path, config.model_type, tensors, add_metadata)


@pytest.mark.parametrize(
    ("family", "tied"), [("llama", True), ("llama", False), ("qwen2", False), ("qwen3", True)]
)
def test_a_gguf_file_stays_packed_and_agrees_with_transformers(family, tied, tmp_path):
    convert(tiny(family, tie_word_embeddings=tied), tmp_path / "model.gguf")
    options = {"head_dim": 16} if family == "qwen3" else {}
    expanded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", **options)
    model = torchspill.hf.from_pretrained(tmp_path, manager := Manager("96KiB"), gguf_file="model.gguf")
    torch.testing.assert_close(model(TOKENS).logits, expanded(TOKENS).logits, rtol=1e-4, atol=1e-4)
    assert sum(isinstance(p, QTensor) for p in model.parameters()) == 4 * 7 + (not tied)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_paged_within_budget(manager)


def test_a_gguf_file_that_is_no_model_is_refused_by_name(tmp_path):
    def poison(tensors):
        tensors["blk.2.attn_k.weight"] = (np.full((32, 64), np.nan, np.float32), "Q8_0")

    cases = [
        (
            lambda tensors: tensors.update({"blk.4.ffn_norm.weight": tensors["output_norm.weight"]}),
            "no place for",
        ),
        (poison, "'blk.2.attn_k.weight' has NaN"),
        (
            lambda tensors: tensors.pop("blk.3.ffn_up.weight"),
            "nothing for 'model.layers.3.mlp.up_proj.weight'",
        ),
        (
            lambda tensors: tensors.update({"blk.0.ffn_up_exps.weight": tensors["output_norm.weight"]}),
            "_exps",
        ),
    ]
    for change, message in cases:
        with np.errstate(invalid="ignore"):
            convert(tiny(), tmp_path / "bad.gguf", change)
        with pytest.raises(FormatError, match=f"bad.gguf.*{message}"):
            torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"), gguf_file="bad.gguf")
    write_with_gguf(tmp_path / "other.gguf", "mamba", {})
    with pytest.raises(FormatError, match=r"'mamba'.*load_gguf"):
        torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"), gguf_file=tmp_path / "other.gguf")


def train_lora(model, checkpointing=None):
    torch.manual_seed(1)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)
    ).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for _ in range(3):
        losses.append(model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    return model, [losses, peft.get_peft_model_state_dict(model, save_embedding_layers=False)]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("format", [None, "q4_0"])
@pytest.mark.sampled(2)
def test_lora_matches_under_both_kinds_of_checkpointing(format, checkpointing, tmp_path):
    tiny(num_labels=2).save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    if format:
        quantize_model(plain, format)
    model = torchspill.hf.from_pretrained(tmp_path, manager := Manager("128KiB"), quantize=format)
    assert_same_bits(train_lora(model, checkpointing)[1], train_lora(plain, checkpointing)[1])
    assert_paged_within_budget(manager)


def test_lora_on_a_gguf_file_follows_the_dequantized_run(tmp_path):
    convert(tiny(), tmp_path / "model.gguf")
    expanded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf")
    model = torchspill.hf.from_pretrained(tmp_path, manager := Manager("96KiB"), gguf_file="model.gguf")
    assert manager.stats().managed_bytes["parameter"] > 96 << 10
    (model, (losses, adapter)), (_, (expected, _)) = train_lora(model), train_lora(expanded)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert_paged_within_budget(manager)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    saved = peft.load_peft_weights(str(tmp_path / "adapter"))
    assert_same_bits({name: saved[name] for name in adapter}, adapter)
    for attempt in (
        model.merge_and_unload,
        lambda: model.get_base_model().save_pretrained(tmp_path / "whole"),
    ):
        with pytest.raises(torchspill.TorchspillError, match=r"unquantized model|save_safetensors"):
            attempt()
