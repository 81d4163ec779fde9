"""Training over GPU, pinned memory and disk gives plain PyTorch's bits."""

import functools

import pytest
import torch
from torch import nn

import torchspill

from devices import DEVICE, IS_STAND_IN, THREE_TIERS, assert_matches, train_on_several_streams
from support import THOROUGH, assert_paged_within_budget, assert_same_bits
from support.models import MLP, MODELS, Language
from support.training import OPTIMIZERS, train

IS_QUICK = IS_STAND_IN and not THOROUGH  # Each of its ops goes through Python.


@pytest.mark.parametrize("name", ["llama", "resnet", "lstm"] if IS_QUICK else MODELS)
def test_models(name):
    budget = THREE_TIERS | ({"cuda": "1MiB"} if name == "lstm" else {})  # cuDNN takes all layers at once.
    assert_matches(MODELS[name], functools.partial(train, optimizers="adamw-fused", steps=2), budget)


@pytest.mark.parametrize("name", ["adamw", "adamw-foreach", "adafactor-foreach"] if IS_QUICK else OPTIMIZERS)
def test_optimizers(name):
    assert_matches(MLP, functools.partial(train, optimizers=name))


@pytest.mark.parametrize("options", [{"eviction": "queue"}, {"activations": False}, {"placement": "cpu"}])
def test_options(options):
    assert_matches(MLP, **options)


def test_tensors_of_many_blocks():
    assert_matches(lambda: MLP(200, 3), budget={"cuda": "512KiB", "cpu": "64KiB"})


def test_autocast_accumulation_and_checkpointing():
    def build():
        model = Language("llama")
        model.net.gradient_checkpointing_enable()
        return model

    assert_matches(build, functools.partial(train, optimizers="adamw-fused", backward_calls=2, autocast=True))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused):
    def program(model):
        optimizer, history = torch.optim.AdamW(model.parameters(), fused=fused), []
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**32, backoff_factor=2.0**-8)
        for step in range(6):
            with torch.autocast(DEVICE.type, torch.float16):
                loss = model.loss()
            scaler.scale(loss).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            history.append((loss.detach(), scaler.get_scale()))
        assert history[0][1] < 2.0**32 and history[-1][1] == history[-2][1]  # Some are skipped, some taken.
        return history

    assert_matches(MLP, program)


def test_steps_on_several_streams():
    assert_matches(MLP, train_on_several_streams)


def test_with_room_on_the_host_the_disk_is_not_used():
    def check(manager):
        stats = manager.stats()
        assert stats.bytes_uploaded and stats.bytes_downloaded and not stats.bytes_written
        assert stats.peak_bytes["cuda"] <= stats.budget_bytes["cuda"] == 192 << 10

    assert_matches(MLP, budget="192KiB", check=check)


@pytest.mark.parametrize("placement", ["cuda", "auto"])
def test_with_room_on_the_gpu_nothing_leaves_it(placement):
    def check(manager):
        stats = manager.stats()
        assert stats.used_bytes["cuda"] >= stats.managed_bytes["parameter"] > 0
        assert stats.bytes_downloaded == stats.bytes_written == stats.page_locked_bytes == 0

    assert_matches(MLP, budget="auto", placement=placement, check=check)


def test_the_cpu_policy_keeps_nothing_on_the_gpu():
    def check(manager):
        stats = manager.stats()
        assert (
            stats.used_bytes["cuda"] == 0 and 0 < stats.peak_bytes["cuda"] < stats.managed_bytes["parameter"]
        )

    assert_matches(MLP, budget="auto", placement="cpu", check=check)


@pytest.mark.parametrize("format", ["q4_0", "int8"])
def test_a_quantized_model(format):
    def build():
        model = MLP(256, 8)
        torchspill.nn.quantize_model(model, format)
        return model.append(nn.Linear(256, 8))

    def program(model):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        return train(model, [optimizer]), model.loss(rows=1).detach()

    torch.manual_seed(1)
    expected = program(build().to(DEVICE))
    torch.manual_seed(1)
    manager = torchspill.manage(model := build(), THREE_TIERS, device=DEVICE)
    assert_same_bits(program(model), expected)
    assert_paged_within_budget(manager)
