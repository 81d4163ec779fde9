"""Logits against llama.cpp's, also on files that its tools made. Run by `make check-llama-cpp`."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers

import torchspill

from support.gguf_models import FAMILIES, TOKENS, tensors_of, tiny, write

pytestmark = pytest.mark.filterwarnings("error:.*not applied")
LLAMA = Path(os.environ["LLAMA"]).resolve()
# The error's norm over that of the logits. ggml takes GELU from a table in float16, and rounds activations
# to 8 bits where a weight is quantized, unless there are 32 tokens or more and it has BLAS.
FLOATS, GELU, QUANTIZED = 1e-4, 3e-3, 0.2


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )
    assert done.returncode == 0, done.stderr[-3000:]


def quantized(path, kind):
    target = path.with_name(f"{path.stem}-{kind}.gguf")
    run(LLAMA / "bin/llama-quantize", "--allow-requantize", path, target, kind, 2)
    return target


def load(path):
    return torchspill.hf.from_pretrained(path.parent, torchspill.Manager("64MiB"), gguf_file=path)


@torch.no_grad()
def assert_agrees(model, path, tolerance, tokens=None):
    tokens = TOKENS.flatten() if tokens is None else tokens
    files = [path.with_name(name) for name in ("tokens.npy", "logits.npy")]
    np.save(files[0], tokens.numpy())
    run(LLAMA / "bin/python", "-I", Path(__file__).with_name("logits.py"), path, *files)
    theirs, ours = torch.tensor(np.load(files[1])), model(tokens[None]).logits[0]
    error = float((ours - theirs).norm() / theirs.norm())
    print(f"{path.name}: {error:.1e}")
    assert error < tolerance


def tolerance_of(family):
    return GELU if "gemma" in family else FLOATS


def in_floats(model, path, settings=None, **tensors):
    tensors = {f"{name}.weight": (values, "F32") for name, values in tensors.items()}
    if (
        model.config.model_type == "gemma3_text"
    ):  # This release of llama.cpp ignores it, and later ones do not.
        settings = {"final_logit_softcapping": None} | (settings or {})
    return write(model, path, tensors_of(model, lambda name: "F32") | tensors, settings)


def tuned(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.02)
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_in_q4_k_m_and_merged(family, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256} | ({"head_dim": 64} if family == "qwen2" else {})
    sizes |= {"moe_intermediate_size": 256} if family == "qwen3_moe" else {}
    path = quantized(in_floats(tiny(family, **sizes), tmp_path / "model.gguf"), "Q4_K_M")
    # Expanded by llama.cpp itself, the same weights are multiplied with no rounding.
    assert_agrees(model := load(path), quantized(path, "F32"), tolerance_of(family))

    experts = ["gate_up_proj", "down_proj"] if FAMILIES[family][1].get("num_experts_per_tok") else None
    model = tuned(model, target_modules=["q_proj", "k_proj", "v_proj"], target_parameters=experts)
    merged = torchspill.hf.save_merged(model, tmp_path / "merged.gguf", "f32").path
    assert_agrees(model, quantized(merged, "F32"), tolerance_of(family))


@pytest.mark.parametrize(
    "format",
    ["q4_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4", "bf16"],
)
def test_llama_cpp_runs_each_format_that_is_saved(format, tmp_path):
    model = load(in_floats(tiny("qwen3", hidden_size=256), tmp_path / "model.gguf"))
    model = tuned(model, target_modules=["q_proj", "up_proj"])
    path = torchspill.hf.save_merged(model, tmp_path / "merged.gguf", format).path
    assert {each.tensor_type.name for each in gguf.GGUFReader(path).tensors} == {"F32", format.upper()}
    assert_agrees(load(path), path, QUANTIZED)


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("family", "settings", "tensors"),
    [
        ("llama", LINEAR, {}),
        ("llama", YARN, {}),
        ("llama", YARN | {"rope.scaling.attn_factor": 1.2}, {}),
        ("llama", {}, {"rope_freqs": np.linspace(1, 8, 16, dtype=np.float32)}),
        ("mixtral", {"rope.freq_base": None}, {}),
        ("qwen3_moe", YARN, {}),
        ("gemma2", LINEAR, {}),
        ("gemma3_text", YARN, {}),
        ("gemma3_text", {"rope.scaling.attn_factor": 1.2}, {}),
    ],
)
def test_rotary_scaling(family, settings, tensors, tmp_path):
    path = in_floats(tiny(family), tmp_path / "model.gguf", settings, **tensors)
    assert_agrees(load(path), path, tolerance_of(family))


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemmas_scale_their_queries_otherwise(family, layers, tmp_path):
    path = in_floats(tiny(family, num_hidden_layers=layers), tmp_path / "model.gguf")
    assert_agrees(load(path), path, GELU)


def test_a_file_that_llama_cpp_split_and_joined(tmp_path):
    path, tool = in_floats(tiny("mixtral"), tmp_path / "model.gguf"), LLAMA / "bin/llama-gguf-split"
    run(tool, "--split-max-tensors", 9, path, tmp_path / "part")
    first, second, _ = sorted(tmp_path.glob("part-*"))
    assert_agrees(model := load(second), first, FLOATS)
    assert_agrees(model, torchspill.hf.save_merged(model, tmp_path / "saved.gguf").path, FLOATS)
    run(tool, "--merge", first, tmp_path / "joined.gguf")
    assert_agrees(load(tmp_path / "joined.gguf"), path, FLOATS)


def test_a_real_model_from_conversion_to_merge(tmp_path):
    folder = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    text = (
        "The quick brown fox jumps over the lazy dog. Paris is the capital of France, and Rome that of Italy."
    )
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(folder)(
            text + " Water boils at one hundred degrees, and it freezes at zero."
        ).input_ids
    )
    converter = [sys.executable, LLAMA / "bin/convert_hf_to_gguf.py", folder, "--outtype", "f32"]
    run(*converter, "--outfile", tmp_path / "real.gguf", env=os.environ | {"PYTHONPATH": LLAMA / "converter"})
    path = quantized(tmp_path / "real.gguf", "Q4_K_M")
    assert_agrees(model := load(path), quantized(path, "F32"), FLOATS, tokens)
    for count in (24, None):  # With ggml's rounding of activations, and without.
        assert_agrees(model, path, QUANTIZED, tokens[:count])
    model = tuned(model, target_modules=["q_proj", "k_proj", "v_proj"])
    print(report := torchspill.hf.save_merged(model, tmp_path / "merged.gguf", "q8_0"))
    assert_agrees(model, report.path, QUANTIZED, tokens)
    exact = torchspill.hf.save_merged(model, tmp_path / "exact.gguf", "f32").path
    assert_agrees(model, quantized(exact, "F32"), FLOATS, tokens)
