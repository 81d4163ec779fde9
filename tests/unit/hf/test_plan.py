"""`torchspill plan`, against real runs."""

import json
import re

import peft
import pytest
import torch

import torchspill
from torchspill._sizes import parse_size
from torchspill.cli import main
from torchspill.hf.estimate.outline import Recipe
from torchspill.hf.estimate.step import estimate_step

from support import MIB, inside
from support.models import Language
from support.training import train

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6, "use_cache": False}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.sampled(2)
def test_its_bytes_are_a_real_runs(checkpointing, tmp_path):
    model, budget = Language("llama", **SIZES), 8 * MIB
    model.net.config.save_pretrained(tmp_path)
    step = estimate_step(Recipe(model=str(tmp_path), tokens=128, checkpointing=checkpointing), budget)
    manager = torchspill.manage(model, budget)
    if checkpointing:
        model.net.gradient_checkpointing_enable()
    moved, after = a_steady_step(model, manager)
    assert step.rough_because is None and step.trained == after.managed_bytes["parameter"]
    assert (*traffic(step, budget), step.state) == pytest.approx((*moved, after.peak_bytes["disk"]), rel=0.15)


def a_steady_step(model, manager):
    """What it reads and writes, and the stats after it."""
    model.loss, history = lambda: model(torch.randint(90, (1, 128))), []
    train(model, "adamw-fused", steps=4, after_step=lambda: history.append(manager.stats()))
    *_, before, after = history
    return (after.bytes_read - before.bytes_read, after.bytes_written - before.bytes_written), after


def traffic(step, budget):
    return tuple(map(sum, zip(*step.traffic(budget), strict=True)))


RUNS = {
    "checkpointed and chunked": ("llama", {"checkpointing": True, "chunked_loss": True}),
    "LoRA": ("llama", {"lora": 4, "dtype": torch.float32}),
    "quantized mixture": ("mixtral", {"lora": 4, "lora_targets": ("q_proj",), "quantize": "q8_0"}),
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.sampled(3)
def test_so_are_those_of_other_kinds_of_run(name, tmp_path):
    (family, options), budget = RUNS[name], 4 * MIB
    model = Language(family, **SIZES)
    (model.net.bfloat16() if "dtype" in options else model.net).save_pretrained(tmp_path)
    step = estimate_step(recipe := Recipe(model=str(tmp_path), tokens=128, **options), budget)
    manager = torchspill.Manager(budget)
    model.net = torchspill.hf.from_pretrained(tmp_path, manager, recipe.quantize, dtype=recipe.dtype).train()
    if recipe.checkpointing:
        torchspill.hf.use_chunked_loss(model.net).gradient_checkpointing_enable()
    if recipe.lora:
        targets = list(recipe.lora_targets) or "all-linear"
        model.net = peft.get_peft_model(model.net, peft.LoraConfig(r=recipe.lora, target_modules=targets))
    moved, after = a_steady_step(model, manager)
    assert step.rough_because is None
    assert step.trained + step.frozen == pytest.approx(after.managed_bytes["parameter"], rel=0.001)
    assert traffic(step, budget) == pytest.approx(moved, rel=0.2)
    # It asks for room on the disk even for what the budget may hold.
    used = after.peak_bytes["disk"]
    assert 0.85 * used < step.changing + step.frozen_made < 1.15 * used + budget


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "t5"])
@pytest.mark.sampled(2)
def test_the_least_budget_works_and_little_less_does(family, tmp_path):
    Language(family).net.config.save_pretrained(tmp_path)
    step = estimate_step(Recipe(model=str(tmp_path), tokens=48), MIB)
    least = step.least_budget(on_gpu=False)
    assert step.rough_because is None
    torchspill.manage(model := Language(family), least)
    train(model, "adamw-fused", steps=1)
    torchspill.manage(model := Language(family), least - 3 * 4096)
    with pytest.raises(torchspill.BudgetError):
        train(model, "adamw-fused", steps=1)


def test_the_command(tmp_path, capsys, monkeypatch):
    inside.shorten_the_plans_measurements(monkeypatch)
    Language("llama", **SIZES | {"num_hidden_layers": 1}).net.config.save_pretrained(tmp_path)

    state = estimate_step(Recipe(model=str(tmp_path), tokens=1024), MIB).state

    def plan(*options, model=tmp_path):
        return main(["plan", str(model), *options]), "".join(capsys.readouterr())

    status, said = plan("--budget", "8MiB", "--tflops", "1e-6")
    assert status == 0 and "will keep up" in said
    assert parse_size(re.search(r"disk +(.*) in ", said)[1]) == pytest.approx(state, rel=0.01)
    assert "will not keep up" in plan("--budget", "8MiB", "--tflops", "1e5")[1]
    assert "holds everything" in plan("--budget", "1GiB", "--dtype", "bfloat16", "--tflops", "1")[1]
    (tmp_path / "odd.json").write_text(json.dumps({"model_type": "llama", "hidden_size": "wide"}))
    (tmp_path / "resnet.json").write_text(json.dumps({"model_type": "resnet"}))
    whisper = {"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1}
    (tmp_path / "unnamed.json").write_text(json.dumps(whisper))
    for name in ("WhisperForConditionalGeneration", "OwnModel"):
        (tmp_path / f"{name}.json").write_text(json.dumps(whisper | {"architectures": [name]}))
    gpu = ("--gpu", "2GiB", "--budget", "8MiB", "--tflops", "100")
    assert "this link will not keep up" in plan(*gpu, "--link", "0.01")[1]
    assert "this link will keep up" in plan(*gpu, "--link", "1000")[1]
    for (status, said), problem in (
        (plan(model=tmp_path / "WhisperForConditionalGeneration.json"), "Cannot plan for a WhisperForCond"),
        (plan(model=tmp_path / "unnamed.json"), "Cannot build a language model of type 'whisper'"),
        (plan(model=tmp_path / "OwnModel.json"), "has no 'OwnModel'"),
        (plan("--gpu", "64MiB", "--tflops", "1"), "GPU is too small"),
        (plan("--gpu", "8GiB"), "needs its speed"),
        (plan("--quantize", "q4_0"), "Add --lora"),
        (plan("--lora", "4", "--lora-targets", "nothing"), "Check --lora-targets"),
        (plan("--lora", "4", model=tmp_path / "missing.gguf"), "There is no file"),
        (plan("--budget", "64KiB"), "below the least"),
        (plan("--budget", "1G"), "Cannot read the budget"),
        (plan("--tokens", "0"), "must be positive"),
        (plan(model=tmp_path / "odd.json"), "Cannot read the config.*hidden_size.*wide"),
        (plan(model=tmp_path / "missing"), "no such file"),
        (plan(model=tmp_path / "resnet.json"), "Cannot build a language model"),
    ):
        assert status == 1 and re.search(problem, said)


@pytest.fixture
def said(tmp_path, capsys, monkeypatch):
    inside.shorten_the_plans_measurements(monkeypatch)

    def plan(options, **changes):
        config = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 2048} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        main(["plan", str(tmp_path), *options.split()])
        return "".join(capsys.readouterr())

    return plan


def test_more_tokens_are_advised_only_where_they_help(said):
    gpu = "--gpu 8GiB --budget 4MiB --ram 1GiB --tflops 1e-3 --tokens"
    enough = re.search(r"Try ([\d,]+) tokens", said(f"{gpu} 8 --link 0.025"))[1].replace(",", "")
    assert "will keep up" in said(f"{gpu} {enough} --link 0.025")
    assert "More tokens would not help" in said(f"{gpu} 8 --link 0.001")


def test_odd_options_are_planned_or_their_cause_is_named(said):
    assert "of LoRA" in said("--tflops 1 --lora 4 --lora-targets all-linear")
    assert "rough" not in said("--tflops 1 --lora 4 --lora-targets lm_head --chunked-loss")
    assert "LlamaMLP is not supported" in said("--lora 4 --lora-targets mlp")
    assert "floating" in said("", dtype="int8")
    assert "must be positive" in said("--tflops 1e-320")
