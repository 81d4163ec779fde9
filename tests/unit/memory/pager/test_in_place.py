"""While everything fits, nothing moves and little Python runs. When it stops fitting, nothing is lost."""

import copy
import ctypes
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchspill

from support import (
    KIB,
    MIB,
    assert_paged_within_budget,
    assert_same_bits,
    evict_all,
    is_paged,
    python,
    result_of,
)
from support.calls import python_calls
from support.inside import assert_ledger_matches_blocks, is_in_place
from support.models import MLP, MODELS
from support.training import OPTIMIZERS, train


@pytest.mark.parametrize(
    ("op", "most"),
    [
        (lambda x, layer: F.linear(x, layer.weight, layer.bias), 16),
        (lambda x, layer: x * layer.bias, 16),
        (lambda x, layer: layer.weight.t(), 16),
        (lambda x, layer: layer.weight.lerp_(layer.weight, 0.1), 24),
    ],
)
def test_an_op_makes_few_python_calls(op, most):
    layer, x = nn.Linear(96, 96), torch.randn(4, 96)
    torchspill.manage(layer, "64MiB")
    with torch.no_grad():
        assert python_calls(lambda: op(x, layer)) <= most


def test_a_step_makes_few_python_calls_for_each_layer():
    """In a process of its own, so that nothing that other tests have left adds calls."""
    source = """
        import torchspill
        from support.calls import python_calls
        from support.models import MLP
        from support.training import train

        def added_calls(depth):
            counts = []
            for is_managed in (False, True):
                model = MLP(depth=depth)
                optimizer = torch.optim.AdamW(model.parameters(), fused=True)
                manager = is_managed and torchspill.manage(model, "64MiB")
                counts.append(python_calls(lambda: train(model, [optimizer], steps=1)))
            manager.close()
            return counts[1] - counts[0]

        print((added_calls(12) - added_calls(4)) / 8)
    """
    assert 0 < result_of(python(source)) <= 180


def twins(build, program, budget):
    results = []
    for is_managed in (False, True):
        torch.manual_seed(1)
        model = build()
        manager = is_managed and torchspill.manage(model, budget)
        results.append((program(model), model.state_dict()))
    assert_same_bits(*results)
    return model, manager


@pytest.mark.parametrize("optimizer", ["adamw-fused", "adamw-foreach", "adamw", "adafactor"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(4)
def test_training_is_exact_and_moves_nothing(name, optimizer):
    autocast = optimizer == "adamw" and name != "lstm"
    model, manager = twins(MODELS[name], lambda m: train(m, optimizer, 2, 2, autocast), "64MiB")
    stats, nbytes = manager.stats(), sum(parameter.nbytes for parameter in model.parameters())
    assert stats.bytes_written == stats.shared_bytes == 0 and all(map(is_paged, model.parameters()))
    assert nbytes <= stats.used_bytes["cpu"] < 2 * nbytes + MIB and stats.peak_bytes["cpu"] > 2 * nbytes
    assert_ledger_matches_blocks(manager)


# They are outgrown in the forward pass, the backward pass, the first update and a later, larger batch.
@pytest.mark.parametrize("kib", [280, 400, 700, 1200])
@pytest.mark.parametrize("optimizer", ["adamw-fused", "adamw-foreach"])
def test_a_run_that_outgrows_its_budget_stays_within_it(kib, optimizer):
    def program(model):
        history = train(model, optimizer, steps=2)
        loss = model.loss(rows=512)
        loss.backward()
        return history, loss, train(model, optimizer, steps=2)

    model, manager = twins(MLP, program, kib * KIB)
    assert_paged_within_budget(manager)
    assert_ledger_matches_blocks(manager)
    assert all(map(is_paged, model.parameters())) and manager.stats().shared_bytes == 0


def test_weights_that_a_graph_has_saved_are_paged_when_room_is_needed():
    model = MLP()
    manager = torchspill.manage(model, "512KiB")
    loss = model.loss(rows=2)
    copies = [copy.deepcopy(model) for _ in range(3)]
    evict_all(manager)
    assert all(is_paged(parameter) for each in (model, *copies) for parameter in each.parameters())
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert manager.stats().peak_bytes["cpu"] <= 512 * KIB and manager.stats().bytes_written > 0


@pytest.mark.parametrize("trains", [False, True])
def test_a_weight_that_changes_before_the_backward_pass_is_an_error(trains):
    model = MLP()
    torchspill.manage(model, "64MiB")
    model[2].requires_grad_(trains)
    loss = model.loss()
    with torch.no_grad():
        torch._foreach_add_([model[2].weight], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_updates_on_one_thread_are_not_lost_when_another_makes_everything_move():
    model = nn.ParameterList(torch.zeros(20_000) for _ in range(4)).requires_grad_(False)
    manager, has_begun = torchspill.manage(model, "512KiB"), threading.Event()

    def count():
        for _ in range(100):
            torch._foreach_add_(list(model), 1)
            has_begun.set()

    (thread := threading.Thread(target=count)).start()
    has_begun.wait()
    manager.manage(MLP(128, 8))
    thread.join()
    assert {value for tensor in model for value in tensor.tolist()} == {100}
    assert manager.stats().bytes_written > 0


def test_what_is_written_straight_into_a_modules_tables_is_found():
    model = MLP()
    torchspill.manage(model, "64MiB")
    train(model, steps=2)
    model[0]._parameters["weight"] = nn.Parameter(torch.randn(96, 96))
    model._modules["2"] = nn.Linear(96, 96)
    model.loss()
    assert all(map(is_paged, model.parameters()))


def test_a_weight_that_was_mapped_from_a_file_no_longer_depends_on_it(tmp_path):
    torch.save(torch.ones(5000), path := tmp_path / "weights")
    model = nn.ParameterList([torch.load(path, mmap=True, weights_only=True)])
    torchspill.manage(model, "64MiB")
    path.write_bytes(bytes(path.stat().st_size))
    assert set(model[0].tolist()) == {1}


def test_a_tensor_that_was_saved_can_still_grow():
    model = nn.ParameterList([torch.ones(2000)]).requires_grad_(False)
    manager = torchspill.manage(model, "64MiB")
    assert model[0].untyped_storage().nbytes() == 8000
    model[0].resize_(50_000)[2000:] = 2
    assert model[0].sum() == 98_000 and manager.stats().used_bytes["cpu"] >= 200_000


@pytest.mark.parametrize("called_within", [False, True])
def test_a_model_that_was_built_for_inference(called_within):
    def build():
        with torch.inference_mode():
            return nn.Linear(96, 96).requires_grad_(called_within)

    def program(layer):
        with torch.inference_mode(called_within):
            return [layer(torch.randn(rows, 7, 96).transpose(0, 1)) for rows in (1, 2, 5, 33)]

    twins(build, program, "64MiB")


def test_a_backward_pass_that_changes_a_weight_which_is_still_needed_is_an_error():
    class Stepping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.saved_tensors[0].mul_(0.5).T, None

    class Twice(nn.Linear):
        def forward(self, x):
            return Stepping.apply(Stepping.apply(x, self.weight), self.weight)

    torchspill.manage(layer := Twice(96, 96), "64MiB")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        layer(torch.randn(2, 96, requires_grad=True)).sum().backward()


class Derived(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2)


class Sliced(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach().repeat(48, 1)[:2])


@pytest.mark.parametrize("cls", [Derived, Sliced])
def test_all_that_graphs_keep_alive_counts(cls):
    def program(layer):
        x = torch.randn(2, 96, requires_grad=True)
        sum([layer(x).sum() for _ in range(20)]).backward()
        return layer.weight.grad

    assert_paged_within_budget(twins(lambda: cls(96, 96), program, "512KiB")[1])


def test_a_graph_that_is_kept_does_not_keep_later_batches():
    model, data = MLP(), torch.randn(30_000, 96)
    manager = torchspill.manage(model, "1MiB")
    kept = model(data[:32])
    for batch in data[: 100 * 64].split(64):
        model(batch).sum().backward()
    assert manager.stats().bytes_written == 0 and kept.requires_grad


def test_a_storage_that_is_taken_beside_a_live_graph_keeps_its_address():
    model = MLP()
    manager = torchspill.manage(model, "512KiB")
    loss, expected = model.loss(), model[2].weight.tolist()
    address, identity = model[2].weight.detach().data_ptr(), id(model[2].weight.untyped_storage())
    manager.manage(other := MLP(128, 8))
    assert ctypes.c_float.from_address(address).value == expected[0][0] and is_paged(other[0].weight)
    loss.backward()
    assert (model[2].weight.detach().data_ptr(), id(model[2].weight.untyped_storage())) == (address, identity)


def test_after_a_save_and_close_a_weight_is_ordinary_in_every_way(tmp_path):
    model = MLP()
    manager, expected = torchspill.manage(model, "64MiB"), model[0].weight.tolist()
    torch.save(model.state_dict(), tmp_path / "weights")
    manager.close()
    assert model[0].weight.tolist() == expected and model[0].weight.untyped_storage().resizable()


def test_an_alias_by_assignment_ends_when_it_goes():
    model, alias = MLP(), torch.ones(1)
    manager = torchspill.manage(model, "64MiB")
    alias.data = model[0].weight
    model.loss()
    assert manager.stats().shared_bytes == alias.nbytes
    del alias
    model.loss()
    assert manager.stats().shared_bytes == 0


def test_another_managers_weights_are_not_counted():
    class Outer(nn.Linear):
        def forward(self, x):
            return inner(super().forward(x))

    inner, outer = MLP(), Outer(96, 96)
    torchspill.manage(inner, "64MiB")
    manager = torchspill.manage(outer, "128KiB")
    outer(torch.randn(2, 96)).sum().backward()
    assert manager.stats().bytes_written == 0


class Adapted(nn.Module):
    """A frozen base of 2.3 MiB, with adapters of 768 bytes."""

    def __init__(self, depth=16):
        super().__init__()
        self.base = MLP(192, depth).requires_grad_(False)
        self.down, self.up = (
            nn.ModuleList(nn.Linear(*shape) for _ in range(depth)) for shape in ((192, 1), (1, 192))
        )

    def forward(self, x):
        for layer, down, up in zip([*self.base][::2], self.down, self.up, strict=True):
            x = torch.tanh(layer(x) + up(down(x)))
        return x

    def loss(self):
        return self(torch.randn(1, 192)).square().mean()


@pytest.mark.parametrize("optimizer", ["adamw-fused", "adamw-foreach", "adamw"])
def test_small_tensors_stay_while_large_ones_spill(optimizer):
    def program(model):
        optimizers = OPTIMIZERS[optimizer]([p for p in model.parameters() if p.requires_grad])
        return train(model, optimizers, steps=2), optimizers

    model, manager = twins(Adapted, lambda model: program(model)[0], "1MiB")
    assert_paged_within_budget(manager)
    assert_ledger_matches_blocks(manager)
    written = manager.stats().bytes_written
    _, optimizers = program(model)
    assert manager.stats().bytes_written == written
    moment = next(iter(optimizers[0].state.values()))["exp_avg"]
    assert all(map(is_in_place, (moment, *model.down.parameters()))) and not is_in_place(model.base[0].weight)


def test_small_tensors_that_outgrow_their_share_move_too():
    model, manager = twins(Adapted, lambda model: train(model, "adamw-fused"), "400KiB")
    assert_paged_within_budget(manager)
    assert_ledger_matches_blocks(manager)
    assert not is_in_place(model.down[0].weight) and is_in_place(model.down[0].bias)


def test_small_tensors_make_way_for_an_op_that_needs_the_whole_budget():
    def build():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(50)), nn.Linear(16, 8000, bias=False))

    model, manager = twins(build, lambda model: model(torch.ones(1, 16)).detach(), "512KiB")
    stats = manager.stats()
    assert stats.bytes_written and stats.peak_bytes["cpu"] <= 512 * KIB and stats.shared_bytes == 0
    assert not is_in_place(model[0].weight)


def test_a_list_with_rows_in_place_and_in_blocks_keeps_its_order():
    def program(model):
        small, large = model.down[0].weight.detach(), model.base[0].weight.detach()
        versions = small._version, large._version
        torch._foreach_add_([small, large[:1], small, small], [large[1:2], small, small, large[:1]])
        return (
            small._version > versions[0],
            large._version > versions[1],
            torch._foreach_norm([small, large, small]),
        )

    model, manager = twins(Adapted, program, "1MiB")
    assert manager.stats().bytes_written and is_in_place(model.down[0].weight)
