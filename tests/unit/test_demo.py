"""The examples, on a tiny model."""

import re
import subprocess
import sys

import pytest
import transformers

from support import ROOT, assert_same_bits
from support.models import Language


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(["some words"], vocab_size=260)
    tokenizer.save_pretrained(folder)
    Language("llama", vocab_size=len(tokenizer), tie_word_embeddings=True).net.save_pretrained(folder)
    return folder


def start(tiny_model, *options, example="finetune.py"):
    command = [sys.executable, ROOT / "examples" / example, "--model", tiny_model, *options]
    command += ["--steps", "4", "--tokens", "64", "--lr", "0.003"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_loss_falls_and_equals_the_plain_runs(tiny_model, tmp_path):
    runs = [
        start(tiny_model, "--budget", "256KiB", "--output", tmp_path / "paged"),
        start(tiny_model, "--plain", "--output", tmp_path / "plain"),
    ]
    (paged, errors), (plain, _) = (run.communicate() for run in runs)
    assert [run.returncode for run in runs] == [0, 0], errors
    losses = [re.findall(r"loss (\S+)|(\S+) before, (\S+) after", output) for output in (paged, plain)]
    assert losses[0] == losses[1] and len(losses[0]) == 5
    _, before, after = losses[0][-1]
    assert float(after) < float(before)
    assert "Peak RSS" in paged and re.search(r"read [\d.]+ MiB", paged)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_same_bits(load(tmp_path / "paged").state_dict(), load(tmp_path / "plain").state_dict())


@pytest.mark.thorough
def test_lora_follows_the_dequantized_run(tiny_model, tmp_path):
    ways = [("--budget", "96KiB"), ("--dequantized",)]
    runs = [start(tiny_model, *way, "--output", tmp_path / way[0], example="lora.py") for way in ways]
    (paged, errors), (plain, _) = (run.communicate() for run in runs)
    assert [run.returncode for run in runs] == [0, 0], errors
    losses, expected = (
        [float(loss) for loss in re.findall(r"\d\.\d{6}", output)] for output in (paged, plain)
    )
    assert losses == pytest.approx(expected, rel=1e-4) and len(losses) == 7 and losses[-2] < losses[-3]
    assert losses[-1] == pytest.approx(losses[-2], rel=1e-4) and "kept 100.0%" in paged  # Once merged.
    assert re.search(r"read [\d.]+ MiB", paged) and (tmp_path / "--budget/adapter_model.safetensors").exists()


@pytest.mark.thorough
def test_bad_input_is_one_line(tiny_model, tmp_path):
    (tmp_path / "latin.txt").write_bytes("caf\xe9 ".encode("latin-1") * 100)
    runs = {
        "is not UTF-8": start(tiny_model, "--text", tmp_path / "latin.txt", "--output", tmp_path),
        "Cannot read the budget": start(tiny_model, "--budget", "lots", "--output", tmp_path),
    }
    for message, run in runs.items():
        _, errors = run.communicate()
        assert run.returncode == 1 and message in errors and "Traceback" not in errors


@pytest.mark.thorough
def test_the_image_adapter_equals_the_plain_runs(tmp_path):
    def run(*options):
        command = [
            sys.executable,
            ROOT / "examples/image_lora.py",
            "--steps=3",
            "--output",
            tmp_path / options[0],
        ]
        said = subprocess.check_output([*command, *options], text=True)
        return said, (tmp_path / options[0] / "adapter_model.safetensors").read_bytes()

    (said, paged), (_, plain) = run("--budget", "4MiB"), run("--plain")
    assert paged == plain and re.search(r"read [\d.]+ MiB", said) and "read in place" in said
