"""Paged training gives plain PyTorch's bits."""

import random
import time
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import torchspill

from support import KIB, assert_paged_within_budget, assert_same_bits, inside, is_paged
from support.models import MLP, MODELS, Language, Sequence, encoder
from support.training import OPTIMIZERS, assert_matches, train

every_model = pytest.mark.parametrize("name", MODELS)


@every_model
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.sampled(10)
def test_models_and_optimizers(name, optimizer):
    assert_matches(MODELS[name], partial(train, optimizers=optimizer))


@every_model
@pytest.mark.sampled(4)
def test_autocast(name):
    # oneDNN has no bfloat16 LSTM on some processors, with or without paging.
    with torch.backends.mkldnn.flags(enabled=name != "lstm", allow_tf32=None):
        assert_matches(MODELS[name], partial(train, autocast=True))


@every_model
@pytest.mark.parametrize("optimizer", ["adamw", "adamw-fused"])
@pytest.mark.sampled(4)
def test_bfloat16_weights(name, optimizer):
    assert_matches(lambda: MODELS[name]().bfloat16(), partial(train, optimizers=optimizer), budget="128KiB")


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "t5"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.sampled(3)
def test_gradient_checkpointing(family, reentrant):
    def build():
        model = Language(family)
        model.net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_matches(build)


@pytest.mark.parametrize("calls", [3, 1, 7])
@pytest.mark.sampled(3)
def test_accumulation(calls):
    assert_matches(MODELS["llama"], partial(train, backward_calls=calls))


@every_model
@pytest.mark.sampled(4)
def test_born_paged(name):
    torch.manual_seed(1)
    plain = MODELS[name]()
    expected = train(plain)
    torch.manual_seed(1)
    manager = torchspill.Manager("192KiB")
    with manager.init():
        model = MODELS[name]()
    assert all(is_paged(parameter) for parameter in model.parameters())
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    assert_same_bits(train(model), expected)
    assert_same_bits(model.state_dict(), plain.state_dict())
    assert_paged_within_budget(manager)


@every_model
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.sampled(4)
def test_evaluation_between_steps(name, mode):
    def program(model):
        def evaluate():
            with mode():
                losses.append(model.eval().loss())
            model.train()

        losses = []
        return train(model, after_step=evaluate), losses

    assert_matches(MODELS[name], program, budget="256KiB")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("autocast", [False, True])
def test_encoder_fast_path(autocast):
    def program(model):
        layer, tokens = model.eval().body.layers[0], torch.randn(2, 24, 64)
        padding = torch.arange(24) >= torch.tensor([[24], [17]])
        history = [model.loss()]
        with torch.no_grad():
            history.append(model.body(tokens, src_key_padding_mask=padding))
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                history.append(layer.self_attn(tokens, tokens, tokens)[0])
        return history

    assert_matches(encoder, program, budget="256KiB")


@pytest.mark.parametrize(
    "options", [{"eviction": "queue"}, {"activations": False}, {"placement": "cpu"}, {"device": "cpu"}]
)
def test_options(options):
    assert_matches(MODELS["llama"], **options)


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.Adam, amsgrad=True, fused=True),
        partial(optim.AdamW, lr=torch.tensor(0.01), maximize=True),
        partial(optim.SGD, momentum=0.9, nesterov=True, fused=True),
        partial(optim.SGD, momentum=0.9, foreach=True),
        partial(optim.Adagrad, fused=True),
        partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
        partial(optim.NAdam, foreach=True),
        partial(optim.RAdam, foreach=True),
        optim.Adadelta,
        optim.Adamax,
        optim.ASGD,
        optim.Rprop,
    ],
    ids=repr,
)
@pytest.mark.sampled(2)
def test_other_optimizers(make):
    assert_matches(MLP, lambda model: train(model, [make(model.parameters())]))


def test_lbfgs_closure():
    def program(model):
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = model.loss()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)]

    assert_matches(MLP, program, budget="512KiB")


def test_groups_schedulers_and_frozen_weights():
    def program(model):
        model[0].requires_grad_(False)
        parameters = list(model.parameters())
        groups = [{"params": parameters[:6], "lr": 0.1}, {"params": parameters[6:]}]
        optimizer = optim.AdamW(groups, weight_decay=0.1)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        history = train(model, [optimizer], after_step=scheduler.step)
        model[0].requires_grad_(True)
        return history + train(model, [optimizer], after_step=scheduler.step)

    assert_matches(MLP, program)


def test_optimizer_made_and_used_before_manage():
    histories = []
    for manage in (False, True):
        torch.manual_seed(1)
        model = MLP()
        optimizer = optim.AdamW(model.parameters())
        train(model, [optimizer])
        model.loss().backward()
        if manage:
            manager = torchspill.manage(model, budget="192KiB")
            assert all(is_paged(p.grad) for p in model.parameters())
        histories.append([train(model, [optimizer]), model.state_dict(), optimizer.state_dict()["state"]])
    assert_same_bits(histories[1], histories[0])
    assert all(is_paged(state["exp_avg"]) for state in optimizer.state.values())
    assert_paged_within_budget(manager)


def test_gradients_kept_between_steps_and_clipped_by_value():
    def program(model):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            (model.loss() + sum(p.square().sum() for p in model.parameters())).backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return [p.grad for p in model.parameters()]

    assert_matches(MLP, program)


def test_gradient_scaler():
    def program(model):
        optimizer, scaler = optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        for blow_up in (1.0, float("inf"), 1.0):
            scaler.scale(model.loss() * blow_up).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    assert_matches(MLP, program)


def test_optimizer_in_backward():
    def program(model):
        optimizers = {p: optim.AdamW([p]) for p in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        for _ in range(3):
            model.loss().backward()

    assert_matches(MLP, program)


def test_channels_last():
    assert_matches(lambda: MODELS["resnet"]().to(memory_format=torch.channels_last))


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_slow_disk_and_poisoned_buffers(name, monkeypatch):
    delays = random.Random(0)
    for verb in ("read", "write"):
        inside.before_disk(monkeypatch, verb, lambda: time.sleep(delays.random() * 0.002))
    inside.poison_freed_ram(monkeypatch)
    assert_matches(MODELS[name], partial(train, steps=4), budget="640KiB")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)

    def forward(self, hidden):
        return self.attention(hidden, hidden, hidden)


def test_parent_reads_its_childs_weight():
    assert_matches(lambda: Sequence(Attention()))


class Erratic(MLP):
    """Skips layers, routes rows to random experts, and recomputes some."""

    def forward(self, hidden):
        layers = list(self)[::2]
        for _ in range(4):
            if torch.rand(()) < 0.3:
                continue
            choice = torch.randint(len(layers), (len(hidden),)) * (torch.rand(()) < 0.8)
            output = torch.zeros_like(hidden)
            for index in choice.unique().tolist():
                rows = (choice == index).nonzero().flatten()
                output = output.index_add(0, rows, layers[index](hidden[rows]).tanh())
            hidden = checkpoint(layers[0], output, use_reentrant=False)
        return layers[-1](hidden)


@pytest.mark.parametrize("eviction", ["heap", "queue"])
def test_random_routing_and_skipped_layers(eviction):
    assert_matches(Erratic, partial(train, steps=12), budget="320KiB", eviction=eviction)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_interruptions_between_steps(error):
    def program(model):
        def fail(*_):
            raise error

        def interrupt():
            texts.append(model.net.generate(torch.randint(3, 90, (1, 4)), max_new_tokens=4, do_sample=False))
            model.loss()
            with model.net.model.layers[1].register_forward_hook(fail), pytest.raises(error):
                model.loss()

        texts = []
        return train(model, after_step=interrupt), texts, model.loss().item()

    _, manager = assert_matches(MODELS["llama"], program)
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert manager.stats().managed_bytes["activation"] == 0


@pytest.mark.thorough
def test_eight_times_longer_after_warm_up():
    def program(model):
        history = train(model)
        model.loss = partial(model.loss, length=8 * 24)
        return history + train(model, steps=2)

    assert_matches(MODELS["llama"], program, budget=96 * KIB)


def test_two_models_share_a_manager():
    def distil(manager):
        torch.manual_seed(1)
        teacher, student = MLP(), MLP()
        if manager:
            manager.manage(teacher).manage(student)
        optimizer = optim.AdamW(student.parameters())
        for _ in range(4):
            batch = torch.randn(32, 96)
            with torch.no_grad():
                target = teacher(batch)
            (student(batch) - target).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return student.state_dict()

    manager = torchspill.Manager("192KiB")
    assert_same_bits(distil(manager), distil(None))
    assert_paged_within_budget(manager)
