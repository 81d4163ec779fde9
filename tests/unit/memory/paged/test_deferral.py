"""Updates wait for the next use of their tensors, and nothing can tell."""

import copy
import errno
import gc
import io
import signal
import threading
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode

import torchspill
from torchspill import SpillError

from support import assert_paged_within_budget, assert_same_bits, evict_all, inside, ordinary
from support.models import MLP
from support.training import OPTIMIZERS, assert_matches, train


def stepped(optimizer="adamw-fused", steps=2, budget="192KiB", **shape):
    """A plain and a paged (model, optimizer), and the manager, with the last update still to run."""
    pairs = []
    for is_paged in (False, True):
        torch.manual_seed(0)
        model = MLP(**shape)
        manager = torchspill.manage(model, budget=budget) if is_paged else None
        optimizers = OPTIMIZERS[optimizer](list(model.parameters()))
        train(model, optimizers, steps)
        pairs.append((model, optimizers[0]))
    assert inside.count_deferred_ops(manager)
    return *pairs, manager


def traffic_of_a_step(optimizer, step):
    """Bytes read and written, in units of the model's size, which is four times the budget."""
    model = MLP(width=256, depth=48)
    manager = torchspill.manage(model, budget="3MiB", activations=False)
    (optimizer,) = OPTIMIZERS[optimizer](list(model.parameters()))
    for _ in range(4):
        before = manager.stats()
        step(model, optimizer)
    after, size = manager.stats(), sum(p.nbytes for p in model.parameters())
    return (after.bytes_read - before.bytes_read) / size, (after.bytes_written - before.bytes_written) / size


@pytest.mark.parametrize(
    ("optimizer", "states"), [("adamw-fused", 2), ("adamw", 2), ("adamw-foreach", 2), ("sgd", 1)]
)
@pytest.mark.sampled(2)
def test_weights_are_read_twice_a_step_and_the_rest_once(optimizer, states):
    read, written = traffic_of_a_step(optimizer, lambda model, optimizer: train(model, [optimizer], 1))
    assert 2 + states < read < 3.1 + states
    assert 1 + states < written < 2.1 + states


def test_zeroing_gradients_in_place_costs_no_traffic():
    def step(model, optimizer):
        model.loss().backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    read, written = traffic_of_a_step("adamw-fused", step)
    assert read < 5.1 and written < 4.1


@pytest.mark.parametrize("backward_calls", [1, 3])
@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"norm_type": "inf"}, {"norm_type": 1}])
@pytest.mark.sampled(2)
def test_clipping_and_stepping_move_nothing(backward_calls, options):
    def program(model, bytes_read):
        optimizer, norms, moved = torch.optim.AdamW(model.parameters(), fused=True), [], []
        torch.manual_seed(1)
        for _ in range(3):
            for _ in range(backward_calls):
                model.loss().backward()
            before = bytes_read()
            norms.append(clip_grad_norm_(model.parameters(), 0.01, **options))
            optimizer.step()
            moved.append(bytes_read() - before)
            optimizer.zero_grad()
        return norms, moved

    model = copy.deepcopy(plain := MLP(depth=24))
    manager = torchspill.manage(model, budget="256KiB")
    expected, _ = program(plain, lambda: 0)
    norms, (first, _, last) = program(model, lambda: manager.stats().bytes_read)
    assert_paged_within_budget(manager)
    assert_same_bits([norms, model.state_dict()], [expected, plain.state_dict()])
    # The last figure is a read ahead for the next pass.
    assert first > 24 * 96 * 96 * 4 / 2 and last <= 256 * 1024 / 4


def saved_by_torch(model, optimizer):
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()["state"]], file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def on_another_thread(model, _):
    results = []
    thread = threading.Thread(target=lambda: results.extend(map(ordinary, model.parameters())))
    thread.start()
    thread.join()
    return results


def evaluated(context):
    def read(model, _):
        with context():
            return model(torch.ones(3, model.width)).detach()

    return read


READERS = {
    "torch.save": saved_by_torch,
    "safetensors": lambda model, _: safetensors.torch.save(model.state_dict()),
    "tolist": lambda model, _: [p.tolist() for p in model.parameters()],
    "numpy": lambda model, _: [p.detach().numpy().tobytes() for p in model.parameters()],
    "repr": lambda model, _: repr(model[0].weight),
    "deepcopy": lambda model, _: copy.deepcopy(model).state_dict(),
    "a view": lambda model, _: model[2].weight[5, 3:9].sum().item(),
    "state": lambda _, optimizer: [state["exp_avg_sq"].max() for state in optimizer.state.values()],
    "dtype": lambda model, _: model.double().state_dict(),
    "thread": on_another_thread,
    "no_grad": evaluated(torch.no_grad),
    "inference": evaluated(torch.inference_mode),
    "autocast": evaluated(lambda: torch.autocast("cpu", torch.bfloat16)),
    "vmap": lambda model, _: torch.vmap(model)(torch.ones(3, model.width)),
}


@pytest.mark.parametrize("optimizer", ["adamw-fused", "adamw-foreach"])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.sampled(2)
def test_whatever_reads_a_tensor_sees_it_updated(reader, optimizer):
    plain, paged, _ = stepped(optimizer)
    assert_same_bits(READERS[reader](*paged), READERS[reader](*plain))
    assert_same_bits(saved_by_torch(*paged), saved_by_torch(*plain))


def test_resident_and_close_see_it_updated():
    plain, (model, optimizer), manager = stepped()
    with torch.no_grad():
        stale_view = model[4].weight[0]
        model[4].weight.mul_(1)
    with manager.resident(model[0].bias):
        assert model[0].bias.detach().numpy().tobytes() == plain[0][0].bias.detach().numpy().tobytes()
        assert inside.count_deferred_ops(manager)
    manager.close()
    assert type(model[2].weight) is nn.Parameter and stale_view.shape == (96,)
    assert_same_bits(saved_by_torch(model, optimizer), saved_by_torch(*plain))


def test_updates_run_before_resident_takes_their_room():
    (plain, _), (model, _), manager = stepped(depth=8)
    with manager.resident(model[0], model[2], model[4]):
        assert not inside.count_deferred_ops(manager)
        assert_same_bits(model(torch.ones(3, 96)), plain(torch.ones(3, 96)))


def test_close_can_discard_them():
    _, (model, _), manager = stepped()
    before = manager.stats().bytes_read
    manager.close(discard=True)
    assert not inside.count_deferred_ops(manager) and manager.stats().bytes_read == before
    with pytest.raises(torchspill.TorchspillError, match=r"'0\.weight' was dropped"):
        model[0].weight.sum()


@pytest.mark.parametrize("options", [{"fused": True}, {"fused": True, "amsgrad": True}, {}])
def test_later_changes_to_the_arguments_do_not_reach_back(options):
    def program(model):
        rate = torch.tensor(0.01)
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate, **options)
        average = copy.deepcopy(model).requires_grad_(False)
        for step in range(4):
            model.loss().backward()
            optimizer.step()
            rate.mul_(0.5)
            optimizer.step()  # Raises the step counts under the first.
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
                model[0].weight.grad.fill_(7)
                model[2].weight.clamp_(-0.05, 0.05)
                model[4].weight.grad.numpy()[:] = 3
                model[6].weight[step] = 1
                model[8].weight.data = model[8].weight.data * 2
            optimizer.zero_grad(set_to_none=bool(step % 2))
        return average.state_dict()

    assert_matches(MLP, program)


def test_a_gradient_scaler_skips_and_scales_alike():
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(5):
            scaler.scale(model.loss() * (torch.inf if step == 2 else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    assert_matches(MLP, program)


def test_it_runs_with_the_threads_and_the_denormals_of_its_call(threads):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            threads(1)
            model.loss().backward()
            threads(3)
            optimizer.step()
            with torch.no_grad():
                model[0].weight.mul_(1e-38)
            threads(1)
            torch.set_flush_denormal(True)
            try:
                model.loss()
            finally:
                torch.set_flush_denormal(False)
        assert model[0].weight.count_nonzero() > 0

    assert_matches(lambda: MLP(width=333, depth=3), program, budget="1MiB")


def test_a_mode_does_not_see_ops_from_before_it():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(str(op))
            return op(*args, **kwargs or {})

    _, (model, _), _ = stepped()
    seen = set()
    with Names():
        model[0].weight.tolist()
        model.loss()
    assert "aten.addmm.default" in seen and not any("adam" in name for name in seen)


def test_bad_arguments_raise_at_the_call():
    _, (model, _), manager = stepped()
    weight = model[0].weight.detach()
    with pytest.raises(RuntimeError, match="can't be cast"):
        weight.mul_(1j)
    with pytest.raises(RuntimeError, match="without overflow"):
        weight.add_(model[2].weight.detach(), alpha=1e300)
    assert weight.isfinite().all() and manager.stats().pinned_bytes == 0


CHANGES = {
    "op": lambda gradient, manager: gradient.mul_(3),
    "view": lambda gradient, manager: gradient[3].add_(torch.ones(96)),
    "zero": lambda gradient, manager: gradient.zero_(),
    "numpy": lambda gradient, manager: gradient.numpy().__imul__(3),
    "storage": lambda gradient, manager: gradient.untyped_storage().fill_(1),
    "data": lambda gradient, manager: setattr(gradient, "data", torch.ones(96, 96)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_norm_that_was_taken_ahead_is_dropped_by_a_change(change):
    (plain, _), (model, _), manager = stepped()
    norms = []
    for net in (plain, model):
        torch.manual_seed(2)
        net.loss().backward()
        evict_all(manager)
        gradients = [net[0].weight.grad]
        before = manager.stats().bytes_read
        torch._foreach_norm(gradients, 2.0)[0].mul_(5)
        unchanged = torch._foreach_norm(gradients, 2.0)
        assert manager.stats().bytes_read == before
        other = torch._foreach_norm(gradients, 1.0)
        CHANGES[change](gradients[0], manager)
        norms.append([unchanged, other, torch._foreach_norm(gradients, 2.0)])
    assert_same_bits(*norms)


@pytest.mark.parametrize("verb", ["write", "read"])
@pytest.mark.parametrize("working", [0, 7, 30])
def test_an_update_that_fails_goes_on_where_it_stopped(verb, working, monkeypatch):
    plain, paged, _ = stepped(width=160, depth=4, budget="256KiB")
    with monkeypatch.context() as patch:
        inside.fail_disk(patch, verb, OSError(errno.EIO, "Input/output error"), after=working)
        with pytest.raises(SpillError):
            paged[0].loss()
    assert_same_bits(saved_by_torch(*paged), saved_by_torch(*plain))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_full_disk_does_not_stop_an_updated_save(steps, monkeypatch):
    plain, paged, _ = stepped(steps=steps)
    inside.fail_disk(monkeypatch, "write", OSError(errno.ENOSPC, "No space left on device"))
    assert_same_bits(saved_by_torch(*paged), saved_by_torch(*plain))


def test_dropping_the_model_frees_what_was_waiting_without_a_collection():
    _, paged, manager = stepped("adamw")
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(paged[0][0].weight)
        del paged
        assert weight() is None
        assert not inside.count_deferred_ops(manager) and manager.ledger.total() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("calls_the_model", [True, False])
@pytest.mark.sampled(2)
def test_what_is_never_read_does_not_pile_up(calls_the_model):
    _, (model, optimizer), manager = stepped("adamw")
    totals = [torch.zeros_like(p) for p in model.parameters()]
    managed = []
    for _ in range(12):
        if calls_the_model:
            model.loss().backward()
        else:
            sum(p.square().sum() for p in model.parameters()).backward()
        for total, parameter in zip(totals, model.parameters(), strict=True):
            total.addcmul_(parameter.grad, parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        managed.append(sum(manager.stats().managed_bytes.values()))
    assert max(managed) <= 1.05 * managed[2]


def test_old_gradients_go_before_new_ones_come():
    heads = nn.ModuleList(MLP(depth=2) for _ in range(6))
    manager = torchspill.manage(heads, budget="192KiB")
    optimizer, samples = torch.optim.SGD(heads.parameters()), []
    for head in heads:
        head.loss().backward()
        assert manager.stats().managed_bytes["gradient"] == sum(p.nbytes for p in head.parameters())
        optimizer.step()
        samples.append(head[0].weight.grad[:12].clone())
        optimizer.zero_grad()
    assert inside.count_deferred_ops(manager)


def test_no_norm_is_taken_of_values_that_are_behind():
    (plain, _), (model, _), manager = stepped(width=160, depth=4, budget="256KiB")
    norms = []
    for net in (plain, model):
        torch.manual_seed(2)
        net.loss().backward()
        weight, gradient = net[0].weight.detach(), net[0].weight.grad
        gradient.norm()
        weight.sub_(gradient)
        gradient.add_(net[2].weight.detach())
        with inside.budget_divided(manager, 64):  # So that the first of the two runs outside the budget.
            weight.tolist()
        manager.manage(model)
        norms.append(gradient.norm())
    assert_same_bits(*norms)


def test_two_interrupts_do_not_repeat_a_slice(monkeypatch):
    plain, paged, _ = stepped()

    def interrupt_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inside.after_each_slice(patch, interrupt_twice)
        paged[0].loss()
    signal.signal(signal.SIGINT, previous)
    paged[0].loss()
    assert_same_bits(saved_by_torch(*paged), saved_by_torch(*plain))
