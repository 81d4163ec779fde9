"""Merged models, read back by plain transformers and the gguf package, against PEFT's forward and merge."""

import copy
import os
import pathlib
import resource

import gguf
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from torchspill import Manager, TorchspillError
from torchspill.hf import from_pretrained, save_merged
from torchspill.nn import quantize_model

from support import MIB, assert_same_bits, ordinary, python, result_of
from support.gguf_models import TOKENS, tensors_of, tiny, write
from support.inside import merge_in_pieces_of
from support.models import Language, ResNet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:.*(To keep|gets the settings)")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(autouse=True)
def _several_pieces(monkeypatch):
    merge_in_pieces_of(1500, monkeypatch)


def tuned(model, *configs, size=0.05):
    """With an adapter for each dict of options, all active, as if trained."""
    torch.manual_seed(1)
    first, *others = (peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options) for options in configs)
    model = peft.get_peft_model(model, first)
    for index, config in enumerate(others):
        model.add_adapter(f"other{index}", config)
    if others:
        model.base_model.set_adapter(list(model.peft_config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape) * size)
    return model.eval()


def values_of(model):
    return {name: ordinary(tensor) for name, tensor in model.state_dict().items()}


def files_in(folder):
    return {str(each): each.is_file() and each.read_bytes() for each in folder.rglob("*")}


def loaded(folder, like):
    model, info = type(like).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def assert_same_outputs(model, expected, **inputs):
    inputs = inputs or {"input_ids": TOKENS % 96}
    torch.testing.assert_close(model(**inputs).logits, expected(**inputs).logits, rtol=2e-4, atol=2e-4)


def assert_close_weights(model, expected):
    torch.testing.assert_close(values_of(model), values_of(expected), rtol=1e-5, atol=1e-6)


ADAPTERS = {
    "linears": ("llama", {"target_modules": "all-linear", "rank_pattern": {"up_proj": 2}}),
    "rsLoRA and biases": ("qwen2", {"target_modules": ["q_proj"], "use_rslora": True, "lora_bias": True}),
    "DoRA": ("qwen2", {"target_modules": ["embed_tokens", "k_proj", "down_proj"], "use_dora": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "copies": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "model.norm"]}),
    "tokens": ("qwen3", {"target_modules": ["v_proj"], "trainable_token_indices": [7, 14, 287]}),
    "experts": (
        "mixtral",
        {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "mlp.gate.weight"]},
    ),
    "several": ("llama", {"target_modules": "all-linear"}, {"target_modules": ["q_proj"], "use_dora": True}),
}


@pytest.mark.parametrize("format", [None, "q4_0"])
@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.sampled(2)
def test_a_folder_has_pefts_merge_and_the_model_does_not_change(case, format, tmp_path):
    family, *configs = ADAPTERS[case]
    (plain := tiny(family)).save_pretrained(tmp_path / "base")
    options = {"quantize": format, "skip": ["lm_head"]} if format else {}
    model = from_pretrained(tmp_path / "base", manager := Manager("192KiB"), **options)
    plain.load_state_dict(values_of(model))
    model, expected = tuned(model, *configs), tuned(plain, *configs)
    before, read = values_of(model), manager.stats().bytes_read
    report = save_merged(model, tmp_path / "merged", max_shard_size="100KB")
    assert manager.stats().bytes_read > read or format
    assert manager.stats().peak_bytes["cpu"] <= 192 << 10
    assert_same_bits(values_of(model), before)
    assert report.kept == 1 and report.error == 0 and "kept 100.0% of the tuning" in str(report)
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) > 2
    assert_same_outputs(merged := loaded(tmp_path / "merged", plain), expected)
    assert_close_weights(merged, expected.merge_and_unload())


def whisper():
    sizes = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    sizes |= {
        "vocab_size": 96,
        "pad_token_id": 0,
        "d_model": 16,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
    }
    return transformers.WhisperModel(transformers.WhisperConfig(**sizes))


def unusual(family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": 96, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
    sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2} if family == "gpt_oss" else {}
    auto = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    return auto.from_config(transformers.AutoConfig.for_model(family, **sizes))


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: tiny("qwen3_moe"), {"target_modules": [], "target_parameters": EXPERTS}),
        (lambda: tiny("mixtral"), {"target_modules": [], "target_parameters": EXPERTS}),
        (lambda: unusual("gpt_oss"), {"target_modules": [], "target_parameters": EXPERTS}),
        (lambda: unusual("nomic_bert"), {"target_modules": ["k_proj"]}),  # Its files join q, k and v.
        (lambda: Language("gpt2").net, {"target_modules": ["c_attn"], "use_dora": True}),
        (lambda: Language("t5").net, {"target_modules": ["q", "wo"]}),
        (whisper, {"target_modules": ["conv1", "conv2"]}),
        (lambda: ResNet().net, {"target_modules": ["convolution"]}),
    ],
)
def test_the_files_are_laid_out_as_transformers_saves_them(build, options, tmp_path):
    save_merged(model := tuned(build(), options), tmp_path / "ours")
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "theirs"))
    ours, theirs = (
        safetensors.torch.load_file(tmp_path / x / "model.safetensors") for x in ("ours", "theirs")
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    ours, theirs = (transformers.AutoConfig.from_pretrained(tmp_path / x) for x in ("ours", "theirs"))
    assert ours.to_diff_dict() | {"_name_or_path": 0} == theirs.to_diff_dict() | {"_name_or_path": 0}


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("gpt2", "int4", {"target_modules": ["c_fc"]}),
        ("llama", "int4", {"target_modules": ["q_proj"]}),
        ("gpt2", "q8_0", {"target_modules": ["c_fc"], "use_dora": True}),
    ],
)
def test_integer_formats_merge(family, format, options, tmp_path):
    quantize_model(model := copy.deepcopy(plain := Language(family).net), format)
    plain.load_state_dict(values_of(model))
    save_merged(tuned(model, options), tmp_path)
    assert_close_weights(loaded(tmp_path, plain), tuned(plain, options).merge_and_unload())


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}, False),
        (
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            True,
        ),
    ],
)
def test_tied_weights_part_only_where_the_adapter_parts_them(options, stays_tied, tmp_path):
    save_merged(model := tuned(plain := tiny("gemma"), options), tmp_path)
    assert_same_outputs(merged := loaded(tmp_path, plain), model)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == stays_tied
    assert merged.config.tie_word_embeddings == stays_tied and plain.config.tie_word_embeddings


def test_t5_keeps_its_scaling_when_its_head_is_parted(tmp_path):
    save_merged(model := tuned(plain := Language("t5").net, {"target_modules": ["lm_head"]}), tmp_path)
    assert_same_outputs(loaded(tmp_path, plain), model, input_ids=TOKENS % 96, decoder_input_ids=TOKENS % 96)


def test_only_the_active_adapter_is_merged_and_only_once(tmp_path):
    model = tuned(plain := tiny("llama"), {"target_modules": ["q_proj"]}, {"target_modules": ["up_proj"]})
    model.set_adapter("other0")
    save_merged(model, tmp_path / "one")
    assert_same_outputs(loaded(tmp_path / "one", plain), model)
    with model.disable_adapter():
        assert not save_merged(model, tmp_path / "none").formats
        assert_same_outputs(loaded(tmp_path / "none", plain), model)
    model.merge_adapter()
    save_merged(model, tmp_path / "again")
    assert_close_weights(loaded(tmp_path / "again", plain), loaded(tmp_path / "one", plain))


def test_saving_between_the_passes_of_a_step_changes_nothing(tmp_path):
    (plain := tiny("llama")).save_pretrained(tmp_path)
    models = [tuned(each, {}).train() for each in (from_pretrained(tmp_path, Manager("192KiB")), plain)]
    losses, random = [each(TOKENS, labels=TOKENS).loss for each in models], torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        save_merged(torch.compile(models[0], backend="eager"), tmp_path / "merged")
    assert torch.equal(torch.get_rng_state(), random) and models[0].training
    sum(losses).backward()
    assert_same_bits(*([each.grad for each in model.parameters()] for model in models))
    assert_close_weights(loaded(tmp_path / "merged", plain), models[1].merge_and_unload())


def test_an_adapter_that_transformers_loaded_merges(tmp_path):
    (plain := tiny("llama")).save_pretrained(tmp_path / "base")
    plain = loaded(tmp_path / "base", plain)
    (expected := tuned(plain, {"target_modules": ["q_proj"]})).save_pretrained(tmp_path / "adapter")
    model = from_pretrained(tmp_path / "adapter", Manager("1MiB"))
    with pytest.raises(TorchspillError, match="holds an adapter"):
        save_merged(model, tmp_path / "adapter")
    save_merged(model, tmp_path / "merged")
    assert_same_outputs(loaded(tmp_path / "merged", plain), expected)


def test_a_narrow_dtype_is_rounded_once_and_its_loss_is_measured(tmp_path):
    model = tuned(plain := tiny("llama").bfloat16(), {"target_modules": ["q_proj"]}, size=1e-4)
    with pytest.warns(UserWarning, match="to bfloat16 kept .*dtype=torch.float32"):
        report = save_merged(model, tmp_path / "narrow")
    assert save_merged(model, tmp_path / "wide", dtype="float32").kept == 1
    narrow, wide = (loaded(tmp_path / name, plain) for name in ("narrow", "wide"))
    assert (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    assert_same_bits(values_of(narrow), {name: each.bfloat16() for name, each in values_of(wide).items()})
    weights = (each.state_dict() for each in (model.unload(), wide, narrow))
    assert_measured(report, *([w[name].double().numpy() for name in report.formats] for w in weights))


def test_the_dtype_reaches_every_layer_of_a_model_whose_embedding_is_wider(tmp_path):
    (plain := tiny("llama").bfloat16()).model.embed_tokens.float()
    report = save_merged(tuned(plain, {}, size=1e-4), tmp_path, dtype=torch.float32)
    assert report.kept == 1 and set(report.formats.values()) == {"float32"}


def assert_measured(report, *weights):
    base, exact, saved = (np.concatenate([each.ravel() for each in arrays]) for arrays in weights)
    tuning = exact - base
    assert report.kept == pytest.approx((saved - base) @ tuning / (tuning @ tuning), abs=2e-3)
    assert report.error == pytest.approx(np.linalg.norm(saved - exact) / np.linalg.norm(tuning), 2e-3, 1e-4)


def with_a_new_layer(model):
    model.value_head = torch.nn.Linear(64, 1)
    return model


def with_a_narrower_head(model):
    model.lm_head = torch.nn.Linear(64, 5, bias=False)
    return model


def with_an_adapter_under_weight_norm(_):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7, num_conv_pos_embedding_groups=1)
    return tuned(transformers.Wav2Vec2Model(config), {"target_modules": ["pos_conv_embed.conv"]})


def adapted(config):
    return lambda model: peft.get_peft_model(model, config)


CAUSAL = {"task_type": "CAUSAL_LM"}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (adapted(peft.PromptTuningConfig(num_virtual_tokens=2, **CAUSAL)), {}, "PromptTuningConfig"),
        (adapted(peft.IA3Config()), {}, "IA3Config"),
        (adapted(peft.LoraConfig(alora_invocation_tokens=[3], **CAUSAL)), {}, "ALora"),
        (adapted(peft.LoraConfig(lora_bias=True)), {}, "no bias to take it"),
        (lambda model: tuned(model, {}, size=float("nan")), {}, "q_proj.weight' are NaN"),
        (lambda model: tuned(model, {}, size=1e3), {"dtype": torch.float16}, "too large for float16"),
        (with_an_adapter_under_weight_norm, {}, "pos_conv_embed.conv': its weight is computed"),
        (with_a_new_layer, {}, "'value_head.weight' would be left out"),
        (with_a_narrower_head, {}, r"'lm_head.weight' has the shape \[5, 64\]"),
        (lambda model: model.to("meta"), {}, "no values for"),
        (lambda model: model.lm_head, {}, "takes a transformers model"),
        (lambda model: model, {"format": "q8_0"}, "ends in .gguf"),
        (lambda model: model, {"dtype": torch.int8}, "dtype must be"),
        (lambda model: model, {"max_shard_size": "large"}, "max_shard_size must be"),
    ],
)
def test_what_cannot_be_merged_is_refused_and_leaves_nothing(change, options, message, tmp_path):
    with pytest.raises(TorchspillError, match=message):
        save_merged(change(tiny("llama")), tmp_path / "merged", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("before", "after"), [("100KB", "1GB"), ("1GB", "100KB"), ("100KB", "100KB")])
def test_saving_over_the_folder_that_was_loaded(before, after, tmp_path):
    (plain := tiny("llama")).save_pretrained(tmp_path, max_shard_size=before)
    (tmp_path / "tokenizer.json").write_text("kept")
    model = tuned(from_pretrained(tmp_path, Manager("128KiB")), {})
    save_merged(model, tmp_path, max_shard_size=after)
    assert_same_outputs(loaded(tmp_path, plain), expected := tuned(plain, {}))
    assert_same_outputs(model, expected)
    weights = [name for name in os.listdir(tmp_path) if name not in ("config.json", "generation_config.json")]
    assert ("model.safetensors" in weights) == (len(weights) == 2) == (after == "1GB")
    assert (tmp_path / "tokenizer.json").read_text() == "kept"


def test_a_full_disk_or_an_interruption_loses_nothing(tmp_path, monkeypatch):
    (plain := tiny("llama")).save_pretrained(tmp_path, max_shard_size="200KB")
    model = tuned(load_gguf_model(path := write(plain, tmp_path / "model.gguf")), {})
    before, limits = files_in(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        for target in (tmp_path, path):
            with pytest.raises(OSError, match="Nothing was saved"):
                save_merged(model, target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tmp_path) == before

    rename, left = pathlib.Path.rename, []

    def interrupted(self, target):
        rename(self, target)
        if left and left.pop():
            raise KeyboardInterrupt

    monkeypatch.setattr(pathlib.Path, "rename", interrupted)
    for moves in (0, 4, 7):
        left[:] = [True, *[False] * moves]
        with pytest.raises(KeyboardInterrupt):
            save_merged(model, tmp_path)
        assert files_in(tmp_path) == before


@pytest.mark.thorough
def test_no_tensor_is_whole_in_memory(tmp_path):
    tiny("qwen3", vocab_size=1 << 20).save_pretrained(tmp_path)  # The embedding has 256 MiB.
    program = """
        import peft, torchspill
        model = torchspill.hf.from_pretrained(sys.argv[1], torchspill.Manager("32MiB"))
        model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["embed_tokens"]))
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        open("/proc/self/clear_refs", "w").write("5")
        before = peak()
        torchspill.hf.save_merged(model, sys.argv[1])
        print(peak() - before)
    """
    assert result_of(python(program, tmp_path)) < 96 * MIB


# --- GGUF ---


def load_gguf_model(path, **options):
    return from_pretrained(path.parent, Manager("1MiB"), gguf_file=path, **options)


def read(path):
    """By the gguf package: each tensor's bytes and type, and each setting's bytes."""
    reader = gguf.GGUFReader(path)
    tensors = {each.name: (np.array(each.data), each.tensor_type.name) for each in reader.tensors}
    fields = {key: b"".join(map(bytes, field.parts)) for key, field in reader.fields.items()}
    return tensors, {key: value for key, value in fields.items() if not key.startswith(("GGUF.", "split."))}


def decoded(tensor):
    return gguf.dequantize(tensor[0], gguf.GGMLQuantizationType[tensor[1]]).astype(np.float64)


def assert_copied(saved, source, names):
    assert names
    for name in names:
        assert (saved[name][0].tobytes(), saved[name][1]) == (source[name][0].tobytes(), source[name][1]), (
            name
        )


ATTENTION = {"target_modules": ["q_proj", "k_proj", "o_proj"]}


@pytest.mark.parametrize(
    ("family", "options", "format"),
    [
        ("llama", ATTENTION | {"use_dora": True}, "f32"),
        ("mixtral", ATTENTION | {"target_parameters": EXPERTS}, "q8_0"),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}, "f16"),
        ("gemma2", ATTENTION | {"modules_to_save": ["post_feedforward_layernorm"]}, "q5_1"),
    ],
)
def test_a_gguf_file_has_pefts_merge_and_the_rest_as_it_was(family, options, format, tmp_path):
    divisors = {"rope_freqs.weight": (np.linspace(1, 8, 16, dtype=np.float32), "F32")}
    tensors = tensors_of(plain := tiny(family)) | (divisors if family == "llama" else {})
    source, settings = read(write(plain, tmp_path / "base.gguf", tensors))
    model = tuned(load_gguf_model(tmp_path / "base.gguf"), options)
    report = save_merged(model, tmp_path / "new" / "merged.gguf", format)
    saved, saved_settings = read(report.path)
    assert saved_settings == settings and saved.keys() == source.keys()
    assert_copied(saved, source, saved.keys() - report.formats.keys())

    exact = tensors_of(tuned(plain, options).merge_and_unload(), lambda name: "F32")
    changed = [name for name in exact if not np.array_equal(exact[name][0], decoded(source[name]))]
    assert report.formats == {name: "F32" if "norm" in name else format.upper() for name in changed}
    for name in changed:
        kind = gguf.GGMLQuantizationType[saved[name][1]]
        expected = decoded((gguf.quantize(exact[name][0], kind), kind.name))
        assert np.isclose(decoded(saved[name]), expected, rtol=1e-3, atol=1e-5).mean() > 0.999, name
    assert_measured(report, *([decoded(each[name]) for name in changed] for each in (source, exact, saved)))


def test_a_format_that_loses_the_tuning_is_warned_of(tmp_path):
    path = write(tiny("llama"), tmp_path / "base.gguf")
    model = tuned(load_gguf_model(path), {"target_modules": ["q_proj"]}, size=1e-3)
    with pytest.warns(UserWarning, match="to Q4_0 kept .* finer format="):
        assert save_merged(model, tmp_path / "same.gguf", "q4_0").kept < 0.2
    default = save_merged(model, tmp_path / "default.gguf")
    assert default.kept > 0.9 and set(default.formats.values()) == {"F16"}
    assert set(save_merged(model, tmp_path / "narrow.gguf", "q6_k").formats.values()) == {"Q8_0"}


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"skip": ["k_proj", "experts", "lm_head"]}])
def test_what_was_cast_or_expanded_is_still_copied_and_what_was_trained_is_not(options, tmp_path):
    source, _ = read(path := write(tiny("mixtral"), tmp_path / "base.gguf"))
    model = tuned(load_gguf_model(path, **options), ATTENTION, size=0)
    model.get_base_model().model.norm.weight.data.mul_(2)
    assert list(save_merged(model, path).formats) == ["output_norm.weight"]
    saved, _ = read(path)
    assert_copied(saved, source, source.keys() - {"output_norm.weight"})
    np.testing.assert_allclose(
        saved["output_norm.weight"][0], 2 * source["output_norm.weight"][0], rtol=2**-8
    )


def test_a_split_file_of_the_older_layout_is_saved_whole_even_once_it_is_deleted(tmp_path):
    write(
        plain := tiny("mixtral"),
        tmp_path / "old.gguf",
        tensors_of(plain, experts="apart"),
        split_max_tensors=20,
    )
    model = tuned(load_gguf_model(next(tmp_path.glob("old-00002*"))), {"target_modules": ["q_proj"]})
    for part in tmp_path.glob("old-*"):
        with pytest.raises(TorchspillError, match="parts, and the others"):
            save_merged(model, part)
        part.unlink()
    report = save_merged(model, tmp_path / "merged.gguf", "f32")
    assert_same_outputs(load_gguf_model(report.path), model)
    saved, _ = read(report.path)
    assert saved["blk.0.ffn_up_exps.weight"][1] == "Q4_0" and saved["blk.0.attn_output.weight"][1] == "F16"
    save_merged(model, tmp_path / "folder")
    assert_same_outputs(loaded(tmp_path / "folder", plain), model)


def test_a_head_that_the_adapter_parts_gets_its_own_tensor(tmp_path):
    source, _ = read(path := write(tiny("qwen3"), tmp_path / "base.gguf"))
    save_merged(model := tuned(load_gguf_model(path), {"target_modules": ["embed_tokens"]}), path, "f32")
    assert_copied(read(path)[0], {"output.weight": source["token_embd.weight"]}, ["output.weight"])
    assert_same_outputs(load_gguf_model(path), model)


def test_what_llama_cpp_could_not_run_is_refused(tmp_path):
    path, target = write(tiny("gemma"), tmp_path / "base.gguf"), tmp_path / "merged.gguf"
    (resized := load_gguf_model(path, skip="embed_tokens")).resize_token_embeddings(300, mean_resizing=False)
    shallow = load_gguf_model(path)
    del shallow.model.layers[1]
    shallow.config.num_hidden_layers = 1
    cases = [
        (shallow, {}, "layers differ .* at 'model.layers.1"),
        (tiny("llama"), {}, "loaded with gguf_file="),
        (tuned(load_gguf_model(path), {"target_modules": ["lm_head"]}), {}, "ensure_weight_tying"),
        (resized, {}, "300 tokens, and the tokenizer in its file has 288"),
        (load_gguf_model(path, model_class=transformers.AutoModel), {}, "it is a GemmaModel"),
        (tuned(load_gguf_model(path), {}, size=float("nan")), {}, "attn_q.weight' are NaN"),
        (resized, {"format": "q8_k"}, "does not run weights in Q8_K"),
        (resized, {"format": "q4_k_m"}, "The formats are"),
        (resized, {"dtype": "float16"}, "pass format="),
    ]
    for model, options, message in cases:
        with pytest.raises(TorchspillError, match=message):
            save_merged(model, target, **options)
    with pytest.raises(TorchspillError, match="is a file"):
        save_merged(resized, path.rename(tmp_path / "base"))
    assert os.listdir(tmp_path) == ["base"]


@pytest.mark.parametrize("how", ["target_modules", "modules_to_save"])
def test_gemma_is_saved_when_its_tuning_is_tied(how, tmp_path):
    model = load_gguf_model(write(tiny("gemma"), tmp_path / "base.gguf"), skip="embed_tokens")
    model = tuned(model, ATTENTION | {how: ["embed_tokens"], "ensure_weight_tying": True})
    assert "token_embd.weight" in save_merged(model, tmp_path / "merged.gguf", "f32").formats
    assert_same_outputs(load_gguf_model(tmp_path / "merged.gguf"), model)


def test_a_gguf_file_beside_an_adapter_is_warned_of(tmp_path):
    model = tuned(load_gguf_model(write(tiny("llama"), tmp_path / "base.gguf")), {})
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.warns(UserWarning, match="holds an adapter"):
        save_merged(model, tmp_path / "merged.gguf")


def test_a_setting_that_the_file_will_not_have_is_named(tmp_path):
    model = load_gguf_model(write(tiny("llama"), tmp_path / "base.gguf"), rms_norm_eps=0.1)
    with pytest.warns(UserWarning, match="config has others: rms_norm_eps\\."):
        save_merged(model, tmp_path / "merged.gguf")
