"""`torchspill plan`, against real runs."""

import json
import re

import pytest
import torch

import torchspill
from torchspill._sizes import parse_size
from torchspill.cli import main
from torchspill.hf.estimate import estimate_step

from support import MIB, inside
from support.models import Language
from support.training import train

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6, "use_cache": False}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.sampled(2)
def test_its_bytes_are_a_real_runs(checkpointing, tmp_path):
    model, budget = Language("llama", **SIZES), 8 * MIB
    model.net.config.save_pretrained(tmp_path)
    step = estimate_step(str(tmp_path), 128, None, checkpointing)
    manager = torchspill.manage(model, budget)
    if checkpointing:
        model.net.gradient_checkpointing_enable()
    model.loss, history = lambda: model(torch.randint(90, (1, 128))), []
    train(model, "adamw-fused", steps=4, after_step=lambda: history.append(manager.stats()))
    *_, before, after = history
    moved = after.bytes_read - before.bytes_read, after.bytes_written - before.bytes_written
    assert step.rough_because is None and step.weights == after.managed_bytes["parameter"]
    assert (*step.traffic(budget), step.state) == pytest.approx((*moved, after.peak_bytes["disk"]), rel=0.15)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "t5"])
@pytest.mark.sampled(2)
def test_the_least_budget_works_and_little_less_does(family, tmp_path):
    Language(family).net.config.save_pretrained(tmp_path)
    step = estimate_step(str(tmp_path), 48, None, False)
    least = step.least_budget
    assert step.rough_because is None
    torchspill.manage(model := Language(family), least)
    train(model, "adamw-fused", steps=1)
    torchspill.manage(model := Language(family), least - 3 * 4096)
    with pytest.raises(torchspill.BudgetError):
        train(model, "adamw-fused", steps=1)


def test_the_command(tmp_path, capsys, monkeypatch):
    inside.shorten_the_plans_measurements(monkeypatch)
    Language("llama", **SIZES).net.config.save_pretrained(tmp_path)

    state = estimate_step(str(tmp_path), 1024, None, False).state

    def plan(*options, model=tmp_path):
        return main(["plan", str(model), *options]), "".join(capsys.readouterr())

    status, said = plan("--budget", "8MiB", "--tflops", "1e-6")
    assert status == 0 and "will keep up" in said
    assert parse_size(re.search(r"disk +(.*) in ", said)[1]) == pytest.approx(state, rel=0.01)
    assert "will not keep up" in plan("--budget", "8MiB", "--tflops", "1e5")[1]
    assert "holds everything" in plan("--budget", "1GiB", "--dtype", "bfloat16")[1]
    (tmp_path / "odd.json").write_text(json.dumps({"model_type": "llama", "hidden_size": "wide"}))
    (tmp_path / "resnet.json").write_text(json.dumps({"model_type": "resnet"}))
    for (status, said), problem in (
        (plan("--budget", "64KiB"), "below the least"),
        (plan("--budget", "1G"), "Cannot read the budget"),
        (plan("--tokens", "0"), "must be positive"),
        (plan(model=tmp_path / "odd.json"), "Cannot read the config.*hidden_size.*wide"),
        (plan(model=tmp_path / "missing"), "no such file"),
        (plan(model=tmp_path / "resnet.json"), "Cannot build a language model"),
    ):
        assert status == 1 and re.search(problem, said)
