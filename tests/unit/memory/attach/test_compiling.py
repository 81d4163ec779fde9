"""A compiled block of a managed model is one graph, and gives the bits that it gives without a manager."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchspill

from support import KIB, is_paged
from support.models import MLP, Language
from support.training import assert_matches, train


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("activations", [True, False])
@pytest.mark.sampled(2)
def test_transformer_blocks_are_whole_graphs(activations):
    def program(model):
        for layer in model.net.model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
        return train(model, "adamw-fused", backward_calls=2)

    assert_matches(lambda: Language("llama", use_cache=False), program, "320KiB", activations=activations)


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


def blocks():
    return MLP(depth=0).extend(Residual(96, 96) for _ in range(6))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant):
    def program(model):
        for block in model:
            block.compile(backend="aot_eager", fullgraph=True)

        def forward(x):
            for block in model:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
            return x

        model.forward = forward
        return train(model)

    assert_matches(blocks, program)


def test_wrapped_blocks_under_inductor_are_not_compiled_again():
    def program(model):
        torch.compiler.reset()
        for index, block in enumerate(model):
            model[index] = torch.compile(block, fullgraph=True)
        history = train(model, steps=2)
        with torch.compiler.set_stance("fail_on_recompile"):
            return history + train(model, steps=2)

    model, manager = assert_matches(blocks, program)
    assert all(map(is_paged, model.parameters()))
    manager.close()
    assert train(model, steps=1)


def test_the_weights_that_a_block_saves_are_not_kept_twice():
    manager = torchspill.manage(model := blocks(), "192KiB")
    for block in model:
        block.compile(backend="aot_eager", fullgraph=True)
    loss = model.loss(rows=1)
    assert manager.stats().managed_bytes["activation"] < 4 * KIB
    with torch.no_grad():
        model[3].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(96, 96)
        self.register_buffer("seen", torch.zeros(20_000))

    def forward(self, x):
        self.seen.add_(1)
        return super().forward(x)


def test_what_a_block_changes_in_place_is_kept():
    def program(model):
        for block in model:
            block.compile(backend="aot_eager", fullgraph=True)
        history = train(model)
        with torch.inference_mode():
            history.append(model.loss())
        return history, copy.deepcopy(model).state_dict()

    model, _ = assert_matches(lambda: MLP(depth=0).extend(Counting() for _ in range(4)), program, "256KiB")
    assert model[0].seen.unique().tolist() == [4]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.sampled(2)
def test_a_whole_model_is_right(in_place):
    def program(model):
        compile = functools.partial(nn.Module.compile if in_place else torch.compile, backend="aot_eager")
        compiled = compile(model)
        compiled = model if in_place else compiled
        x, optimizer = torch.randn(32, 96), torch.optim.AdamW(model.parameters())
        for _ in range(2):
            compiled(x).square().mean().backward()
            optimizer.step()
        return compiled(x)

    assert_matches(MLP, program)


class Inquisitive(nn.Linear):
    def __init__(self):
        super().__init__(96, 96)
        self.weight.scale = 0.5
        self.register_buffer("holes", torch.full((20_000,), torch.nan))

    def forward(self, x):
        scale = getattr(self.weight, "scale", 1.0) if isinstance(self.weight, nn.Parameter) else 0.0
        self.bias.data.mul_(0.5)
        return super().forward(x) * scale * self.holes[:96].isnan()


class Secretive(nn.Linear):
    @torch.compiler.disable
    def adjust(self, x):
        self.bias.data.copy_(x.mean(0))

    def forward(self, x):
        self.adjust(x.detach())
        return super().forward(x)


@pytest.mark.parametrize(("build", "fullgraph"), [(Inquisitive, True), (lambda: Secretive(96, 96), False)])
def test_a_block_sees_its_own_parameters(build, fullgraph):
    def program(model):
        for block in model:
            block.compile(backend="aot_eager", fullgraph=fullgraph)
        return train(model)

    assert_matches(lambda: MLP(depth=0).extend(build() for _ in range(4)), program, "256KiB")


def test_a_second_thread_is_refused():
    torchspill.manage(model := blocks(), "192KiB")
    model[0].compile(backend="aot_eager", fullgraph=True)
    model.loss()
    with ThreadPoolExecutor() as pool, pytest.raises(torchspill.TorchspillError, match="MainThread"):
        pool.submit(model.loss).result()
