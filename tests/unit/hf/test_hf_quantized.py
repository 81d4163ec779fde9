"""Quantized Hugging Face models, and LoRA on them."""

import copy
import math
import re
import warnings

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


@pytest.mark.parametrize("anew", ["mismatched head", "mismatched tied embedding", "missing layer"])
def test_what_is_initialised_anew_is_left_to_be_trained(anew, tmp_path):
    auto, options, layer = transformers.AutoModelForCausalLM, {"ignore_mismatched_sizes": True}, "lm_head"
    source = tiny(tie_word_embeddings=True, pad_token_id=0)
    if anew == "mismatched head":
        auto, layer = transformers.AutoModelForSequenceClassification, "score"
        source, options["num_labels"] = auto.from_config(source.config), 5
    elif anew == "missing layer":
        layer = "model.layers.1.mlp.up_proj"
        del source.model.layers[1].mlp.up_proj
    else:
        options["vocab_size"] = 210
    source.save_pretrained(tmp_path)
    torch.manual_seed(1)
    quantize_model(plain := auto.from_pretrained(tmp_path, **options), "q4_0", layer)
    torch.manual_seed(1)
    model = torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"), "q4_0", model_class=auto, **options)
    assert_same_bits(packed_parts(model), packed_parts(plain))
    for each in (model, plain):
        each(TOKENS).logits.square().sum().backward()
    gradient = model.get_submodule(layer).weight.grad
    assert_same_bits(gradient, plain.get_submodule(layer).weight.grad)
    assert gradient.any()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_quantized_model_that_was_saved_loads_packed(name, tmp_path):
    quantize_model(plain := tiny(tie_word_embeddings=True).bfloat16(), "int4")
    plain.config.architectures, plain.config.dtype = ["LlamaForCausalLM"], None
    plain.config.save_pretrained(tmp_path)
    if name.endswith("bin"):
        torch.save(plain.state_dict(), tmp_path / name)
    else:
        torchspill.quant.save_safetensors(tmp_path / name, plain.state_dict())
    model = torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"))
    assert_same_bits(packed_parts(model), packed_parts(plain))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model = torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"), skip="lm_head")
    assert_same_bits(
        model.model.embed_tokens.weight.detach(), plain.lm_head.weight.dequantize(torch.bfloat16)
    )


def convert(model, path, change=lambda tensors: None, settings=None):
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
        for key, value in (settings or {}).items():
            writer.add_key_value(f"{config.model_type}.{key}", value, gguf.GGUFValueType.get_type(value))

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


DIVISORS = np.linspace(1, 8, 8, dtype=np.float32)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}


def ggml_rotation(factor=1, magnitude=1, divisors=1, yarn_context=None):
    """The cosines and sines that ggml's rope op takes for TOKENS, with heads of 16 and a base of 50."""
    pairs = np.arange(8)
    unscaled = np.arange(24)[:, None] * 50 ** (-pairs / 8) / divisors
    angles = unscaled / factor
    if yarn_context:
        low, high = (8 * math.log(yarn_context / (turns * 2 * math.pi), 50) for turns in (32, 1))
        low, high = max(0, math.floor(low)), min(15, math.ceil(high))
        angles += (unscaled - angles) * (1 - np.clip((pairs - low) / (high - low), 0, 1))
        magnitude *= 1 + math.log(factor) / 10
    return [torch.tensor(np.tile(wave(angles) * magnitude, 2)).float()[None] for wave in (np.cos, np.sin)]


@pytest.mark.filterwarnings("error:.*not applied")
@pytest.mark.parametrize(
    ("settings", "tensors", "expected"),
    [
        ({"rope.scaling.factor": 4.0, "vocab_size": 200, "attention.causal": True}, {}, {"factor": 4}),
        ({"rope.scale_linear": 2.0}, {}, {"factor": 2}),
        ({"rope.scaling.factor": 4.0, "rope.scaling.type": "none"}, {}, {}),
        ({"rope.scaling.factor": 0.0, "rope.scaling.attn_factor": 1.5}, {}, {"magnitude": 1.5}),
        (YARN | {"rope.scaling.attn_factor": 1.5}, {}, {"factor": 4, "magnitude": 1.5, "yarn_context": 64}),
        ({"rope.scaling.factor": 2.0}, {"rope_freqs": DIVISORS}, {"factor": 2, "divisors": DIVISORS}),
        (
            {"rope.scaling.type": "longrope", "rope.scaling.original_context_length": 16},
            {"rope_factors_long": DIVISORS, "rope_factors_short": DIVISORS / 2},
            {"divisors": DIVISORS},
        ),
    ],
)
def test_a_gguf_file_is_rotated_as_in_llama_cpp(settings, tensors, expected, tmp_path):
    added = {f"{name}.weight": (values, "F32") for name, values in tensors.items()}
    convert(tiny(), tmp_path / "model.gguf", lambda tensors: tensors.update(added), settings)
    model = torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"), gguf_file="model.gguf")
    rotation = model.model.rotary_emb(torch.zeros(1), torch.arange(24)[None])
    torch.testing.assert_close(list(rotation), ggml_rotation(**expected), rtol=0, atol=1e-5)


def test_gguf_settings_that_are_not_applied_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    added = {"rope_freqs.weight": (DIVISORS, "F32")}
    settings = YARN | {"attention.causal": False, "yet_to_come": 3}
    convert(source := tiny(), tmp_path / "model.gguf", lambda tensors: tensors.update(added), settings)
    with pytest.warns(UserWarning, match="llama.attention.causal, llama.yet_to_come, rope_freqs.*config="):
        torchspill.hf.from_pretrained("~", Manager("1MiB"), gguf_file="~/model.gguf")
    source.config.architectures = ["LlamaForCausalLM"]
    source.config.save_pretrained(tmp_path)
    model = torchspill.hf.from_pretrained("~", Manager("1MiB"), gguf_file="model.gguf", config="~")
    assert model.config.rope_parameters == source.config.rope_parameters

    convert(source, tmp_path / "other.gguf", settings={"rope.scaling.type": "newer"})
    with pytest.raises(FormatError, match="type is 'newer'"):
        torchspill.hf.from_pretrained("~", Manager("1MiB"), gguf_file="other.gguf")


def packed_and_expanded(source, folder):
    """A function that loads a packed model given ``skip``, and transformers' model with the same values."""
    model, auto = tiny(tie_word_embeddings=True), transformers.AutoModelForCausalLM
    if source == "gguf":
        convert(model, folder / "model.gguf")
        options = {"gguf_file": "model.gguf"}
        state = auto.from_pretrained(folder, **options).state_dict()
        model = tiny(tie_word_embeddings=True, rms_norm_eps=1e-3, rope_theta=50.0)
        model.load_state_dict(state)
    else:
        quantize_model(packed := copy.deepcopy(model), "q8_0")
        model.load_state_dict(packed.state_dict())
        model.save_pretrained(folder)
        options = {"quantize": "q8_0"}
    return lambda skip=None: torchspill.hf.from_pretrained(
        folder, Manager("1MiB"), skip=skip, **options
    ), model


def advised_skip(error):
    return re.search(r"add '(.*?)' to skip=", str(error.value))[1]


def run_trainer(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, learning_rate=1e-2, logging_steps=1, use_cpu=True, disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:2]]


def resized(model):
    model.resize_token_embeddings(210)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[7]))


def with_pissa(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"))


def on_the_embedding(model):
    """PEFT then saves the embedding too, and the Trainer has no way to tell it not to."""
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"]))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("source", ["gguf", "quantize"])
@pytest.mark.parametrize("adapt", [resized, with_pissa, on_the_embedding])
def test_an_errors_skip_works_under_the_trainer(adapt, source, tmp_path):
    def train(model):
        torch.manual_seed(1)
        return run_trainer(adapt(model), tmp_path / "run")

    load, expanded = packed_and_expanded(source, tmp_path)
    layer = r"model\.layers\.0\.self_attn\.q_proj" if adapt is with_pissa else r"model\.embed_tokens"
    with pytest.raises(torchspill.TorchspillError, match=f"weight of '{layer}'") as error:
        train(load())
    model = load(advised_skip(error))
    assert isinstance(model.model.layers[0].mlp.down_proj.weight, QTensor)
    losses = train(model)
    assert (tmp_path / "run" / "checkpoint-2" / "adapter_model.safetensors").exists()
    assert losses == pytest.approx(train(expanded), abs=1e-3) and losses[1] < losses[0]


def test_a_trainer_with_no_adapter_is_told_how_to_save(tmp_path):
    load, _ = packed_and_expanded("quantize", tmp_path)
    with pytest.raises(torchspill.TorchspillError, match=r'save_safetensors.*save_strategy="no"'):
        run_trainer(load("lm_head"), tmp_path / "run")
    losses = run_trainer(model := load("lm_head"), tmp_path / "run", save_strategy="no")
    torchspill.quant.save_safetensors(tmp_path / "model.safetensors", model.state_dict())
    again = torchspill.hf.from_pretrained(tmp_path, Manager("1MiB"))
    assert_same_bits(packed_parts(again), packed_parts(model))
    assert losses[1] < losses[0]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("source", ["gguf", "quantize"])
def test_an_adapter_loads_on_packed_weights_and_merges_into_skipped_ones(source, tmp_path):
    load, expanded = packed_and_expanded(source, tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False)
    with pytest.raises(torchspill.TorchspillError) as error:
        peft.get_peft_model(load(), config).merge_and_unload()
    model = peft.get_peft_model(load(advised_skip(error)), config)
    expanded = peft.get_peft_model(expanded, config)
    peft.set_peft_model_state_dict(
        model, peft.get_peft_model_state_dict(expanded, save_embedding_layers=False)
    )
    expected = expanded(TOKENS).logits
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected, rtol=0, atol=1e-4)

    expanded.save_pretrained(tmp_path, save_embedding_layers=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        layer = (model := load()).model.layers[0].self_attn.q_proj
    if any("set_peft_model_state_dict" in str(each.message) for each in caught):
        # Some releases of transformers drop DoRA's magnitudes.
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(tmp_path)))
    assert isinstance(layer.weight, QTensor) and not isinstance(layer.lora_A.default.weight, QTensor)
    torch.testing.assert_close(model(TOKENS).logits, expected, rtol=0, atol=1e-4)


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
