"""GGUF files of each architecture, against the transformers models that were written to them."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

import torchspill
from torchspill import FormatError, Manager
from torchspill.quant import QTensor

from support import assert_same_bits, ordinary
from support.gguf_models import FAMILIES, TOKENS, mixed, tensors_of, tiny, write

pytestmark = pytest.mark.filterwarnings("error:.*(not applied|mixes formats)")


def load(path, manager=None, **options):
    return torchspill.hf.from_pretrained(path.parent, manager or Manager("4MiB"), gguf_file=path, **options)


@torch.no_grad()
def assert_same_model(model, plain):
    assert type(model) is type(plain)
    weights = [{name: ordinary(t) for name, t in each.state_dict().items()} for each in (model, plain)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    torch.testing.assert_close(model(TOKENS)[0], plain(TOKENS)[0], rtol=1e-4, atol=1e-4)


def packed(model):
    return {name for name, each in model.named_parameters() if isinstance(each, QTensor)}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_stays_packed_and_agrees(family, tmp_path):
    path = write(plain := tiny(family), tmp_path / "model.gguf")
    assert_same_model(model := load(path, manager := Manager("96KiB")), plain)
    matrices = {name for name, each in plain.named_parameters() if each.dim() > 1}
    assert packed(model) == {name for name in matrices if not name.endswith(("o_proj.weight", "gate.weight"))}
    assert manager.stats().bytes_read > 0 and manager.stats().peak_bytes["cpu"] <= 96 << 10


@pytest.mark.parametrize("experts", ["apart", "fused"])
@pytest.mark.parametrize("kind", ["Q8_0", "F16"])
def test_other_layouts_of_experts(experts, kind, tmp_path):
    tensors = tensors_of(plain := tiny("mixtral"), lambda name: kind, experts)
    assert_same_model(model := load(write(plain, tmp_path / "model.gguf", tensors)), plain)
    assert ("model.layers.1.mlp.experts.gate_up_proj" in packed(model)) == (kind == "Q8_0")


@pytest.mark.parametrize(
    ("experts", "odd", "kind"),
    [("stacked", "1.ffn_up", "Q5_1"), ("stacked", "1.ffn_gate", "F16"), ("apart", "1.ffn_up.2", "Q8_0")],
)
def test_a_stack_in_several_formats_is_expanded_with_a_warning(experts, odd, kind, tmp_path):
    tensors = tensors_of(plain := tiny("mixtral"), lambda name: kind if odd in name else mixed(name), experts)
    with pytest.warns(UserWarning, match=r"within 1 stacks.*layers\.1\.mlp\.experts\.gate_up_proj"):
        model = load(write(plain, tmp_path / "model.gguf", tensors))
    assert_same_model(model, plain)
    assert "model.layers.0.mlp.experts.gate_up_proj" in packed(model)


def test_skip_expands_experts_too(tmp_path):
    path = write(plain := tiny("qwen3_moe"), tmp_path / "model.gguf")
    assert_same_model(model := load(path, skip=["layers.0.mlp.experts", "q_proj"]), plain)
    left = packed(load(path)) - packed(model)
    assert {name.removeprefix("model.layers.") for name in left} == {
        *("0.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj"),
        *("0.self_attn.q_proj.weight", "1.self_attn.q_proj.weight"),
    }


def test_other_classes_and_dtypes(tmp_path):
    path = write(plain := tiny("gemma2"), tmp_path / "model.gguf")
    assert_same_model(load(path, model_class=transformers.AutoModel), plain.model)
    assert_same_model(load(path, model_class=transformers.Gemma2ForSequenceClassification).model, plain.model)
    norm = load(path, dtype="bfloat16").model.norm.weight
    assert_same_bits(norm, plain.model.norm.weight.bfloat16())  # One is taken away before rounding.


SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("layer_types", "settings"),
    [
        ([FULL] * 3, {"attention.sliding_window": None}),
        ([SLIDING, FULL, SLIDING], {"attention.sliding_window_pattern": 2}),
        ([FULL, SLIDING, SLIDING], {"attention.sliding_window_pattern": [False, True, True]}),
    ],
)
def test_a_file_says_which_layers_slide(layer_types, settings, tmp_path):
    rotary = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in ((FULL, 50), (SLIDING, 9))}
    plain = tiny("gemma3_text", num_hidden_layers=3, layer_types=layer_types, rope_parameters=rotary)
    path = write(plain, tmp_path / "model.gguf", settings=settings | {"rope.freq_base_swa": 9.0})
    assert_same_model(load(path), plain)


def test_what_a_file_leaves_out_is_as_in_llama_cpp(tmp_path):
    plain = tiny("mixtral", rope_parameters={"rope_type": "default", "rope_theta": 10_000.0})
    assert_same_model(load(write(plain, tmp_path / "model.gguf", settings={"rope.freq_base": None})), plain)
    deep = tiny("gemma2", num_hidden_layers=46, intermediate_size=32)  # The 27B model is known by its depth.
    assert load(write(deep, tmp_path / "deep.gguf")).config.query_pre_attn_scalar == 64 // 4


def test_the_config_of_a_model_that_also_sees_gives_its_language_model(tmp_path):
    path = write(plain := tiny("gemma3_text"), tmp_path / "model.gguf")
    config = transformers.Gemma3Config(text_config=plain.config.to_dict())
    config.architectures = ["Gemma3ForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    assert_same_model(load(path, config=tmp_path), plain)


@pytest.mark.parametrize(
    ("settings", "dropped", "message"),
    [
        ({}, "blk.1.ffn_up_exps.weight", "nothing for 'model.layers.1.mlp.experts.gate_up_proj'"),
        ({"expert_count": 5}, None, r"shape \[6, 32, 64\], and the settings need \[5, 32, 64\]"),
        ({"expert_count": None}, None, "expert_count must be a positive whole number"),
        ({"expert_count": 6.5}, None, "expert_count must be a positive whole number"),
        ({"expert_used_count": 7}, None, "more experts than the 6"),
        ({"block_count": 1}, None, "no place for 'blk.1."),
    ],
)
def test_a_mixture_that_contradicts_itself_is_refused(settings, dropped, message, tmp_path):
    tensors = tensors_of(plain := tiny("qwen3_moe"))
    tensors.pop(dropped, None)
    with pytest.raises(FormatError, match=f"bad.gguf.*{message}"):
        load(write(plain, tmp_path / "bad.gguf", tensors, settings))


def split(model, folder, tensors_a_part=9, **options):
    folder.mkdir(exist_ok=True)
    write(model, folder / "model.gguf", split_max_tensors=tensors_a_part, **options)
    return sorted(folder.glob("model-*.gguf"))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_opens_by_any_part(small_first_shard, tmp_path):
    parts = split(plain := tiny("mixtral"), tmp_path, small_first_shard=small_first_shard)
    assert len(parts) == 3 + small_first_shard
    (link := tmp_path / "link.gguf").symlink_to(parts[1])
    for path in (parts[0], parts[-1], link):
        assert_same_model(load(path), plain)


def test_every_part_is_fetched_from_the_hub(tmp_path, monkeypatch):
    parts = split(plain := tiny("llama"), tmp_path / "hub")
    (cache := tmp_path / "cache").mkdir()

    def fetch(name, file, **options):
        return shutil.copy(tmp_path / "hub" / file, cache) if file.endswith(".gguf") else None

    monkeypatch.setattr(transformers.utils, "cached_file", fetch)
    monkeypatch.setattr(transformers.utils.peft_utils, "cached_file", fetch)
    options = {"gguf_file": parts[1].name, "local_files_only": True}
    assert_same_model(torchspill.hf.from_pretrained("some/model", Manager("4MiB"), **options), plain)


def test_a_missing_or_foreign_part_is_named(tmp_path):
    first, second, third = split(tiny("mixtral"), tmp_path / "ours")
    foreign = {
        "split.no is 2 in model-00002": third,
        "split.tensors.count is 21 in model-00002": split(tiny("llama"), tmp_path / "dense")[1],
        "both have the tensor": split(tiny("mixtral"), tmp_path / "shorter", 8)[1],
        "has the shape": split(tiny("mixtral", intermediate_size=64), tmp_path / "narrower")[1],
    }
    for message, part in foreign.items():
        second.unlink()
        shutil.copy(part, second)
        with pytest.raises(FormatError, match=message):
            load(first)
    second.unlink()
    with pytest.raises(FormatError, match=f"{second.name} is not beside it"):
        load(third)
    with pytest.raises(FormatError, match="one of 3 parts, and its name does not lead"):
        load(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(("first", "second"), [("Q4_K", "IQ4_NL"), ("IQ2_XS", "MXFP4")])
def test_experts_in_other_formats_and_in_one_that_only_gguf_decodes(tmp_path, first, second):
    plain = tiny("qwen3_moe", hidden_size=256, num_hidden_layers=1)
    tensors, experts = tensors_of(plain), plain.model.layers[0].mlp.experts
    gate, up = experts.gate_up_proj.data.chunk(2, dim=1)
    for job, stack, kind in (
        ("gate", gate, first),
        ("up", up, first),
        ("down", experts.down_proj, second),
    ):
        shape = gguf.quant_shape_to_byte_shape(stack.shape, gguf.GGMLQuantizationType[kind])
        blocks = np.random.default_rng(len(job)).integers(0, 16, shape, np.uint8)  # So the scales are small.
        tensors[f"blk.0.ffn_{job}_exps.weight"] = (blocks, kind)
        stack.data.copy_(torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])))
    assert_same_model(model := load(write(plain, tmp_path / "model.gguf", tensors)), plain)
    assert {each.ggml_dtype for each in model.model.layers[0].mlp.experts.parameters()} == {first, second}
