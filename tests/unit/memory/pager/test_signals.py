"""A signal may come at any moment."""

import faulthandler
import gc
import random
import signal
import sys

import pytest
import torch

import torchspill

from support import assert_same_bits, inside, paged
from support.models import MLP
from support.training import train


@pytest.fixture
def on_alarm():
    before = signal.getsignal(signal.SIGALRM)
    yield lambda handler: signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


# Python drops an exception that a handler raises inside a finalizer, so the timer repeats.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_training_goes_on_after_interrupts(on_alarm):
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    plain, model, moments = MLP(), MLP(), random.Random(0)
    model.load_state_dict(plain.state_dict())
    manager = torchspill.manage(model, budget="256KiB")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    train(model, [optimizer], steps=1)
    on_alarm(interrupt)
    for _ in range(60):
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.001, 0.15), 0.5)
            train(model, [optimizer], steps=10_000)
        except KeyboardInterrupt:
            armed = False
        gc.collect()  # A context manager that was cut short restores its mode only when it is freed.
        torch.set_grad_enabled(True)
        assert manager.stats().pinned_bytes == 0
    model.zero_grad()
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append([train(each), each.state_dict()])
    assert_same_bits(*results)
    assert manager.stats().peak_bytes["cpu"] <= 256 << 10 and signal.getsignal(signal.SIGALRM) is interrupt
    manager.close()


def test_closing_passes_over_what_has_died_and_is_still_referred_to(manager):
    """The traceback of an interrupt in a finalizer keeps its frame, as this does."""
    kept, dying, frames = paged(manager, torch.ones(90_000)), paged(manager, torch.zeros(90_000)), []
    sys.setprofile(lambda frame, *_: frames.append(frame) if frame.f_code.co_name == "__del__" else None)
    del dying
    gc.collect()
    sys.setprofile(None)
    manager.close()
    assert frames and kept.sum() == 90_000


def test_a_handler_runs_between_ops(on_alarm, manager):
    tensor, seen = paged(manager, torch.zeros(300_000)), []
    on_alarm(lambda *_: seen.append(set(tensor.tolist())))
    while len(seen) < 5:
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        tensor += 1
    assert all(len(values) == 1 for values in seen)


def test_a_handler_that_waited_has_autograd(on_alarm, manager, monkeypatch):
    tensor, seen = paged(manager, torch.zeros(3000)), []
    on_alarm(lambda *_: seen.append(torch.ones(1, requires_grad=True).mul(2).requires_grad))
    inside.at_the_start_of_each_op(monkeypatch, manager, lambda: signal.raise_signal(signal.SIGALRM))
    tensor += 1
    assert seen and all(seen)


def test_faulthandler_keeps_its_signal(on_alarm, manager, tmp_path):
    on_alarm(lambda *_: None)
    with open(tmp_path / "dump", "w") as file:
        faulthandler.register(signal.SIGALRM, file, chain=True)
        paged(manager, torch.zeros(3000)).add_(1)
        signal.raise_signal(signal.SIGALRM)
        faulthandler.unregister(signal.SIGALRM)
    assert "most recent call first" in (tmp_path / "dump").read_text()
