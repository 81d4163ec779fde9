"""``update_on="cpu"`` gives the bits of a plain loop that updates CPU copies of the weights."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import DeviceMesh

import torchspill
from torchspill.testing import DistributedTest

from devices import DEVICE, THREE_TIERS, make_repeatable, take_faults
from support import THOROUGH, assert_paged_within_budget, assert_same_bits, is_paged, sharded
from support.models import MLP, MODELS, Language
from support.training import OPTIMIZERS, train

BUDGET = {"cuda": "256KiB", "cpu": "384KiB"}


class OnCopies:
    """The plain loop's optimizers."""

    def __init__(self, parameters, make):
        self.parameters = list(parameters)
        self.copies = [nn.Parameter(p.detach().cpu(), p.requires_grad) for p in self.parameters]
        self.optimizers = make(self.copies)

    def take_gradients(self):
        for parameter, on_cpu in zip(self.parameters, self.copies, strict=True):
            on_cpu.grad = None if parameter.grad is None else parameter.grad.cpu()

    @torch.no_grad()
    def give_weights(self):
        for parameter, on_cpu in zip(self.parameters, self.copies, strict=True):
            parameter.copy_(on_cpu.to(parameter.device))

    def step(self, closure=None):
        def evaluate():
            self.give_weights()
            loss = closure()
            self.take_gradients()
            return loss

        self.take_gradients()
        losses = [each.step(closure and evaluate) for each in self.optimizers]
        self.give_weights()
        return losses[0]

    def zero_grad(self, set_to_none=True):
        optim.SGD(self.parameters).zero_grad(set_to_none)


def assert_matches(build, make, program=train, budget=BUDGET):
    """``program(model, optimizers)``. Returns the managed model, its optimizers and its manager."""
    torch.manual_seed(1)
    plain = build().to(DEVICE)
    expected = program(plain, [OnCopies(plain.parameters(), make)])
    torch.manual_seed(1)
    manager = torchspill.manage(model := build(), budget, device=DEVICE, update_on="cpu")
    optimizers = make(list(model.parameters()))
    assert_same_bits(program(model, optimizers), expected)
    assert_same_bits(model.state_dict(), plain.state_dict())
    assert all(parameter.is_cuda and is_paged(parameter) for parameter in model.parameters())
    values = [value for each in optimizers for state in each.state.values() for value in state.values()]
    assert not any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)
    return model, optimizers, manager


@pytest.mark.parametrize("name", OPTIMIZERS if THOROUGH else ["adamw", "adamw-fused", "adafactor"])
@pytest.mark.parametrize("budget", [BUDGET, "auto"], ids=["spilling", "roomy"])
def test_optimizers(name, budget):
    *_, manager = assert_matches(
        lambda: MLP(300, 2) if budget == "auto" else MLP(), OPTIMIZERS[name], budget=budget
    )
    if budget != "auto":
        assert_paged_within_budget(manager)


@pytest.mark.parametrize("name", MODELS if THOROUGH else ["gpt2"])
def test_models_with_autocast_and_accumulation(name):
    program = functools.partial(train, steps=2, backward_calls=2, autocast=name != "lstm")
    assert_matches(MODELS[name], OPTIMIZERS["adamw-fused"], program, BUDGET | {"cuda": "1MiB"})


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-fused"])
def test_a_step_moves_at_most_13_bytes_for_each_parameter(optimizer):
    model = MLP(128, 24)
    manager = torchspill.manage(model, "512KiB", device=DEVICE, update_on="cpu", activations=False)
    train(model, optimizers := OPTIMIZERS[optimizer](model.parameters()))
    before = manager.stats()
    train(model, optimizers, steps=2)
    after = manager.stats()
    moved = after.bytes_uploaded + after.bytes_downloaded - before.bytes_uploaded - before.bytes_downloaded
    assert 8 <= moved / 2 / sum(parameter.numel() for parameter in model.parameters()) <= 13


def test_each_update_waits_for_the_forward_pass_to_need_its_weight():
    model, optimizers, manager = assert_matches(MLP, OPTIMIZERS["adamw-fused"], budget="256KiB")
    waiting = []
    for layer in [*model][::2]:
        layer.register_forward_hook(lambda *_: waiting.append(manager.stats().managed_bytes["gradient"]))
    train(model, optimizers, steps=2)
    assert waiting[6:] == sorted(set(waiting[6:]), reverse=True) and len(waiting) == 12


def test_clipped_gradients_can_be_read_after_the_step_and_zeroed_in_place():
    def program(model, optimizers):
        history = []
        for _ in range(3):
            model.loss().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizers[0].step()
            history.append([parameter.grad.clone() for parameter in model.parameters()])
            optimizers[0].zero_grad(set_to_none=False)
        return history

    assert_matches(MLP, OPTIMIZERS["adamw"], program)


@pytest.mark.parametrize("make", [optim.AdamW, functools.partial(optim.LBFGS, max_iter=3, history_size=2)])
def test_a_closure_computes_on_the_gpu(make):
    def program(model, optimizers):
        def closure():
            optimizers[0].zero_grad()
            (loss := model.loss()).backward()
            return loss.detach()

        return [optimizers[0].step(closure), optimizers[0].step(closure=closure)]

    assert_matches(
        lambda: MLP(64, 3), lambda parameters: [make(parameters)], program, {"cuda": "128KiB", "cpu": "1MiB"}
    )


def test_a_step_inside_autocast():
    def program(model, optimizers):
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                model.loss().backward()
                optimizers[0].step()
                optimizers[0].zero_grad()
        return model.loss().detach()

    assert_matches(MLP, OPTIMIZERS["adamw"], program)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_and_unscales(fused):
    def run(is_scaled):
        torch.manual_seed(1)
        torchspill.manage(model := MLP(), BUDGET, device=DEVICE, update_on="cpu")
        optimizer, scaler = (
            optim.AdamW(model.parameters(), fused=fused),
            torch.amp.GradScaler(enabled=is_scaled),
        )
        for factor in (1, float("inf"), 1):
            loss = model.loss() * factor
            if is_scaled or factor == 1:
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return model.state_dict()

    assert_same_bits(run(is_scaled=True), run(is_scaled=False))  # Its scales are powers of two.


def test_after_an_error_in_the_step_training_goes_on():
    class Failing(optim.SGD):
        fails = False

        def step(self, closure=None):
            if self.fails:
                raise KeyboardInterrupt
            return super().step(closure)

    def program(model, optimizers):
        inner = getattr(optimizers[0], "optimizers", optimizers)[0]
        history = train(model, optimizers, steps=1)
        model.loss().backward()
        inner.fails = True
        with pytest.raises(KeyboardInterrupt):
            optimizers[0].step()
        inner.fails = False
        optimizers[0].zero_grad(set_to_none=False)
        return history + train(model, optimizers, steps=2)

    assert_matches(MLP, lambda parameters: [Failing(parameters, momentum=0.9)], program)


def test_hooks_see_the_weights_on_the_gpu():
    torchspill.manage(model := MLP(), BUDGET, device=DEVICE, update_on="cpu")
    optimizer, views, seen = optim.SGD(model.parameters(), 1.0), model.state_dict(), set()
    optimizer.register_step_pre_hook(lambda *_: seen.add(model[0].weight.device))
    optimizer.register_step_post_hook(lambda *_: [view.clamp_(-0.01, 0.01) for view in views.values()])
    train(model, [optimizer], steps=2)
    assert seen == {DEVICE} and max(p.abs().max() for p in model.parameters()) <= 0.01


def test_an_optimizer_may_zero_its_gradients():
    class Zeroing(optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.data.zero_()

    torchspill.manage(model := MLP(), BUDGET, device=DEVICE, update_on="cpu")
    model.loss().backward()
    Zeroing(model.parameters()).step()
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("when", ["built", "stepped"])
@pytest.mark.parametrize("where", ["state", "attribute"])
def test_an_optimizer_that_keeps_views_of_its_parameters_is_refused(when, where):
    class Viewing(optim.SGD):
        def view(self):
            weight = self.param_groups[0]["params"][0]
            table = self.state[weight] if where == "state" else vars(self)
            return table.setdefault("flat", weight.detach().view(-1))

        def step(self):
            self.view().mul_(0.5)

    torchspill.manage(model := MLP(), BUDGET, device=DEVICE, update_on="cpu")
    optimizer = Viewing(model.parameters())
    if when == "built":
        optimizer.view()
    with pytest.raises(ValueError, match="keeps a view of a parameter"):
        train(model, [optimizer], steps=1)
    assert model[0].weight.is_cuda


@pytest.mark.parametrize("how", ["state dict", "checkpoint"])
def test_a_run_resumes(how, tmp_path):
    def start():
        torchspill.manage(model := MLP(), BUDGET, device=DEVICE, update_on="cpu")
        return model, OPTIMIZERS["adamw-fused"](model.parameters())

    first, second = start(), start()
    train(*first)
    if how == "checkpoint":
        torchspill.save_checkpoint(tmp_path / "run", *first)
        torchspill.load_checkpoint(tmp_path / "run", *second)
    else:
        for ours, theirs in ((first[0], second[0]), (first[1][0], second[1][0])):
            torch.save(ours.state_dict(), tmp_path / "state.pt")
            theirs.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    results = []
    for model, optimizers in (first, second):
        torch.manual_seed(1)
        results.append((train(model, optimizers), model.state_dict(), optimizers[0].state_dict()["state"]))
    assert_same_bits(*results)


def test_weights_that_came_from_a_file(tmp_path):
    plain = Language("llama").eval()
    plain.net.save_pretrained(tmp_path)
    model, manager = copy.deepcopy(plain), torchspill.Manager(THREE_TIERS, device=DEVICE, update_on="cpu")
    model.net = torchspill.hf.from_pretrained(tmp_path, manager=manager)
    torch.manual_seed(1)
    expected = train(plain.to(DEVICE), [OnCopies(plain.parameters(), OPTIMIZERS["adamw-fused"])])
    torch.manual_seed(1)
    assert_same_bits(train(model, "adamw-fused"), expected)
    manager.close()
    assert_same_bits(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("option", ["lr", "capturable"])
def test_options_that_need_the_gpu_are_refused(option):
    torchspill.manage(model := MLP(), BUDGET, device=DEVICE, update_on="cpu")
    value = torch.tensor(0.1, device=DEVICE) if option == "lr" else True
    with pytest.raises(ValueError, match=f'update_on="cpu".*{option}'):
        train(model, [optim.AdamW(model.parameters(), **{option: value})])


class TestTwoRanks(DistributedTest):
    def test_fsdp_and_ddp(self):
        make_repeatable()
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
        for wrap in (functools.partial(sharded.shard, mesh=mesh), nn.parallel.DistributedDataParallel):
            results = []
            for is_managed in (False, True):
                torch.manual_seed(1)
                model = sharded.Tied()
                manager = is_managed and torchspill.manage(model, BUDGET, device="cuda", update_on="cpu")
                model, make = wrap(model.cuda()), OPTIMIZERS["adamw-fused"]
                optimizer = make(model.parameters())[0] if manager else OnCopies(model.parameters(), make)
                sharded.seed_by_rank()
                history = sharded.train(model, optimizer)
                results.append((history, [getattr(p, "to_local", p.detach)() for p in model.parameters()]))
            assert_same_bits(*results)
            assert manager.stats().bytes_downloaded and not take_faults()
