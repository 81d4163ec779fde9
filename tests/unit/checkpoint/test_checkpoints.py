"""Checkpoints in one process."""

import collections
import copy
import functools
import hashlib
import json
import math
import os
import pickle
import random
import resource
import signal
import struct

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import torchspill
from torchspill import FormatError, TorchspillError, load_checkpoint, save_checkpoint
from torchspill.checkpoint.boxes import Box
from torchspill.cli import main

from support import ROOT, assert_paged_within_budget, assert_same_bits, inside, is_paged, python, result_of
from support.models import MLP, MODELS
from support.sharded import Tied
from support.training import OPTIMIZERS, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def _several_chunks_a_tensor(monkeypatch):
    inside.limit_checkpoint_chunks(monkeypatch, 20_000)


def build(make=MLP, optimizer="adamw-fused", budget="192KiB", seed=0):
    torch.manual_seed(seed)
    model = make()
    manager = budget and torchspill.manage(model, budget)
    return model, OPTIMIZERS[optimizer](list(model.parameters())), manager


def everything(model, optimizers):
    return copy.deepcopy([model.state_dict(), [optimizer.state_dict() for optimizer in optimizers]])


@pytest.fixture
def saved(tmp_path):
    """A checkpoint's folder, and what it should restore."""
    model, optimizers, _ = build(functools.partial(MLP, depth=2), budget=None)
    train(model, optimizers, steps=1)
    save_checkpoint(tmp_path / "saved", model, optimizers[0], {"step": 1})
    return tmp_path / "saved", everything(model, optimizers)


def assert_restores(folder, expected):
    model, optimizers, _ = build(functools.partial(MLP, depth=2), seed=5)
    load_checkpoint(folder, model, optimizers)
    assert_same_bits(everything(model, optimizers), expected)


def assert_refused(folder, match, make=None, optimizer="adamw-fused"):
    model, optimizers, _ = build(make or functools.partial(MLP, depth=2), optimizer, seed=5)
    before = everything(model, optimizers)
    with pytest.raises(FormatError, match=match) as caught:
        load_checkpoint(folder, model, optimizers)
    assert str(folder) in str(caught.value)
    assert_same_bits(everything(model, optimizers), before)


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [
        *((MLP, name) for name in ("adamw", "adamw-fused", "sgd", "adafactor", "muon")),
        (MODELS["gpt2"], "adamw-fused"),
        (lambda: MODELS["resnet"]().to(memory_format=torch.channels_last), "adamw-fused"),
        (lambda: MLP().bfloat16(), "nadam"),
    ],
)
def test_three_steps_and_three_are_six(make, optimizer, tmp_path, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "nadam", lambda parameters: [torch.optim.NAdam(parameters)])

    def start(budget, seed):
        model, optimizers, manager = build(make, optimizer, budget, seed)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [2, 4])
        return model, optimizers, scheduler, manager

    plain, optimizers, scheduler, _ = start(None, 0)
    expected = train(plain, optimizers, 6, after_step=scheduler.step), everything(plain, optimizers)
    model, optimizers, scheduler, _ = start("256KiB", 0)
    history = train(model, optimizers, 3, after_step=scheduler.step)
    save_checkpoint(tmp_path, model, optimizers, [scheduler.state_dict(), torch.get_rng_state()])

    model, optimizers, scheduler, manager = start("320KiB", 1)
    schedule, generator = load_checkpoint(tmp_path, model, optimizers)
    scheduler.load_state_dict(schedule)
    torch.set_rng_state(generator)
    state = [value for each in optimizers for entry in each.state.values() for value in entry.values()]
    assert all(is_paged(value) for value in state if value.dim())
    history += train(model, optimizers, 3, after_step=scheduler.step)
    assert_same_bits((history, everything(model, optimizers)), expected)
    assert_paged_within_budget(manager)


def test_plain_torch_reads_it(saved, tmp_path):
    folder, (weights, (optimizer,)) = saved
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt", weights_only=True)
    assert state["extra"] == {"step": 1} and state["optimizer"]["param_groups"][0]["params"] == list(weights)
    assert_same_bits({name: state["model"][name] for name in weights}, weights)
    for index, name in enumerate(weights):
        for key, value in optimizer["state"][index].items():
            assert_same_bits(state["optimizer"]["state"][name][key], value)


def test_extra_comes_back_as_it_was(tmp_path):
    extra = {
        "generators": (random.getstate(), torch.get_rng_state()),
        "kinds": [None, {}, [], 2**70, 1.5, b"\0", "../\ud800\n", {3}, torch.float16],
        "counts": collections.Counter({1: 2}),
        "tensors": [
            torch.zeros(0, 3),
            torch.tensor(2j).conj(),
            torch.ones(3, 9000).t(),
            {7: torch.tensor(True)},
        ],
    }
    save_checkpoint(tmp_path, nn.Identity(), extra=extra | {"numpy": numpy.random.get_state()})
    loaded = load_checkpoint(tmp_path, nn.Identity())
    assert numpy.array_equal(loaded.pop("numpy")[1], numpy.random.get_state()[1])
    assert type(loaded["counts"]) is collections.Counter
    assert_same_bits(loaded, extra)


def test_large_tensors_in_extra_come_back_paged(tmp_path):
    model, _, _ = build(functools.partial(MLP, width=200, depth=2), budget="512KiB")
    extra = {"average": copy.deepcopy(model.state_dict()), "rng": torch.get_rng_state()}
    save_checkpoint(tmp_path, model, extra=extra)
    loaded = load_checkpoint(tmp_path, model)
    assert is_paged(loaded["average"]["0.weight"]) and type(loaded["rng"]) is torch.Tensor
    assert_same_bits(loaded, extra)


def test_an_observer_takes_the_shape_that_it_had(tmp_path):
    used, fresh = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    used(torch.randn(5, 3))
    save_checkpoint(tmp_path, used)
    load_checkpoint(tmp_path, fresh)
    assert_same_bits(fresh.state_dict(), used.state_dict())


def test_wrappers_and_extra_state(tmp_path):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    first, second = (nn.Sequential(Counting(3, 3)) for _ in range(2))
    first[0].seen, second[0].seen = {"tokens": torch.arange(5)}, None
    save_checkpoint(tmp_path, torch.compile(first))
    assert load_checkpoint(tmp_path, second) is None
    assert_same_bits(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("format", ["q4_0", "int4"])
def test_a_quantized_model(format, tmp_path):
    def quantized(seed, format=format):
        model, _, _ = build(functools.partial(MLP, width=128, depth=2), seed=seed)
        torchspill.nn.quantize_model(model, format)
        return model

    first, second = quantized(0), quantized(1)
    save_checkpoint(tmp_path, first)
    load_checkpoint(tmp_path, second)
    assert second[0].weight.format == first[0].weight.format and is_paged(second[0].weight.qdata)
    assert_same_bits(second[2].weight.parts(), first[2].weight.parts())
    for other in (MLP(width=128, depth=2), quantized(1, "q8_0")):
        with pytest.raises(FormatError, match=r"'0\.weight' is (Q4_0|int4).* there"):
            load_checkpoint(tmp_path, other)

    frozen = nn.Sequential(*(part for _ in range(2) for part in (torchspill.nn.Linear(128, 128), nn.Tanh())))
    load_checkpoint(tmp_path, frozen)
    assert_same_bits(frozen[2].weight.parts(), first[2].weight.parts())
    assert main(["export", str(tmp_path), str(tmp_path)]) == 0
    exported = torchspill.quant.load_safetensors(tmp_path / "model.safetensors")
    assert_same_bits(exported["2.weight"].parts(), first[2].weight.parts())


def test_ties_are_stored_once_and_exported(tmp_path, capsys):
    model, folder = Tied(depth=0), tmp_path / "tied"
    save_checkpoint(folder, model)
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1.5 * model.head.weight.nbytes
    assert main(["export", str(folder), str(tmp_path / "out.safetensors")]) == 0
    assert_same_bits(safetensors.torch.load_file(tmp_path / "out.safetensors"), dict(model.state_dict()))
    for arguments in (
        [tmp_path / "none", tmp_path],
        [folder, folder / ".metadata"],
        [folder, tmp_path / "a/b"],
    ):
        assert main(["export", *map(str, arguments)]) == 1 and "torchspill: " in capsys.readouterr().err

    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    save_checkpoint(folder, model)
    load_checkpoint(folder, Tied(depth=0))
    nn.init.zeros_(model.head.weight)
    save_checkpoint(folder, model)
    with pytest.raises(FormatError, match="tied here, and differ there"):
        load_checkpoint(folder, Tied(depth=0))


def test_another_models_is_refused(saved):
    folder, _ = saved
    assert_refused(folder, r"its model lacks '4\.bias', '4\.weight'", lambda: MLP(depth=3))
    assert_refused(folder, r"this model lacks '2\.bias'", lambda: MLP(depth=1))
    assert_refused(folder, r"'model\.0\.weight' is float32 \[96, 96\] there", lambda: MLP(width=64, depth=2))
    assert_refused(folder, "bfloat16", lambda: MLP(depth=2).bfloat16())
    assert_refused(folder, "AdamW of 1 groups there, and SGD", optimizer="sgd")
    model = MLP(depth=2)
    with pytest.raises(FormatError, match=r"this optimizer's group lacks '2\.bias'"):
        load_checkpoint(folder, model, torch.optim.AdamW(model[0].parameters()))
    model[0].bias.data = torch.zeros(1).expand(96)
    with pytest.raises(TorchspillError, match=r"'model\.0\.bias': it is expanded"):
        load_checkpoint(folder, model)
    with pytest.raises(TorchspillError, match="to_empty"):
        load_checkpoint(folder, model.to("meta"))
    save_checkpoint(folder, MLP(depth=2))
    assert_refused(folder, "optimizer is absent there")


def test_a_damaged_one_is_refused(saved):
    folder, expected = saved
    for file in list(folder.iterdir()):
        whole = file.read_bytes()
        for at in (0, len(whole) // 2, len(whole) - 30, len(whole) - 1):
            for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
                file.write_bytes(damaged)
                assert_refused(folder, file.name)
        file.unlink()
        assert_refused(folder, file.name)
        file.write_bytes(whole)
    assert_restores(folder, expected)
    with pytest.raises(FileNotFoundError):
        load_checkpoint(folder / "none", MLP())


def rewrite(folder, change, pickled=b""):
    """As docs/checkpoints.md describes the file."""
    data = (folder / ".metadata").read_bytes()
    (length,) = struct.unpack("<Q", data[-50:-42])
    manifest = json.loads(data[-50 - length : -50])
    change(manifest)
    text = json.dumps(manifest).encode()
    trailer = struct.pack("<Q", len(text)) + hashlib.sha256(pickled + text).digest() + b"torchspill"
    (folder / ".metadata").write_bytes(pickled + text + trailer)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda manifest: manifest.update(version=2), "version 2.*Upgrade"),
        (lambda manifest: manifest["files"].update({"../other": 0}), "names a file"),
        (lambda manifest: manifest["tensors"]["model.0.weight"]["chunks"].pop(), "incomplete"),
        (lambda manifest: manifest["tensors"]["model.0.weight"].update(dtype="load"), "incomplete"),
        (lambda manifest: manifest["tensors"].pop("model.2.bias"), "makes no sense"),
        (lambda manifest: manifest["ranks"][0]["state"].__setitem__(2, 2**60), "past the end"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(saved, change, match):
    rewrite(saved[0], change)
    assert_refused(saved[0], match)


def test_a_manifest_has_a_limit(saved, monkeypatch):
    folder, expected = saved
    with monkeypatch.context() as patch:
        inside.limit_manifests(patch, 3000)
        with pytest.raises(TorchspillError, match=r"manifest would be .* the limit is"):
            save_checkpoint(folder, MLP(depth=12))
    assert_restores(folder, expected)
    with open(folder / ".metadata", "wb") as file:
        file.seek(200 << 20)
        file.write(struct.pack("<Q", 200 << 20) + bytes(32) + b"torchspill")
    assert_refused(folder, "is 200 MiB, and the limit is 128 MiB")


def test_loading_runs_no_code(saved, tmp_path, monkeypatch):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, expected = saved
    rewrite(folder, lambda manifest: None, pickle.dumps(Marks()))
    assert_restores(folder, expected)
    (folder / ".metadata").write_bytes(pickle.dumps(Marks()))
    assert_refused(folder, "not written by save_checkpoint")

    model, optimizers, _ = build(functools.partial(MLP, depth=2))
    with pytest.raises(TorchspillError, match=r"Cannot save 'extra\.hook', a Marks"):
        save_checkpoint(folder, model, optimizers, {"hook": Marks()})
    with monkeypatch.context() as patch:
        inside.let_checkpoints_save_code(patch)
        save_checkpoint(folder, model, optimizers, {"hook": Marks()})
    assert_refused(folder, "not plain data")
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_the_last_one(saved):
    folder, expected = saved
    files, model = sorted(folder.iterdir()), MLP(depth=12)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(TorchspillError, match=r"File too large.*earlier checkpoint there is unchanged"):
            save_checkpoint(folder, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    with pytest.raises(TorchspillError, match="not the model's"):
        save_checkpoint(folder, model, torch.optim.SGD(MLP().parameters()))
    with pytest.raises(TorchspillError, match="that is a file"):
        save_checkpoint(files[0], model)
    assert sorted(folder.iterdir()) == files
    assert_restores(folder, expected)


KILLS = """
    import json, os, signal, pytest, torch, torchspill
    from support import inside
    import torch.distributed.checkpoint

    torch.set_num_threads(1)
    folder, model, loaded = sys.argv[1], torch.nn.Linear(50, 50), torch.nn.Linear(50, 50)

    def save(number):
        for parameter in model.parameters():
            parameter.data.fill_(number)
        torchspill.save_checkpoint(folder, model, extra=number)

    def save_until_call(number, fatal):
        calls = iter(range(10**6))

        def count():
            next(calls) == fatal and os.kill(os.getpid(), signal.SIGKILL)

        for name in ("fsync", "replace", "unlink"):
            setattr(os, name, lambda *args, real=getattr(os, name): count() or real(*args))
        inside.before_each_checkpoint_write(pytest.MonkeyPatch(), count)
        save(number)
        os._exit(0)

    outcomes = []
    for fatal in range(100):
        save(1)
        assert len(os.listdir(folder)) == 2
        status = os.waitpid(os.fork() or save_until_call(2, fatal), 0)[1]
        number = torchspill.load_checkpoint(folder, loaded)
        assert all((parameter == number).all() for parameter in loaded.parameters())
        outcomes.append([status, number])
        if not status:
            break
    print(json.dumps(outcomes))
"""


def test_a_kill_at_each_moment_leaves_one_whole(tmp_path):
    outcomes = result_of(python(KILLS, tmp_path))
    assert outcomes.count([signal.SIGKILL, 1]) >= 8 and [signal.SIGKILL, 2] in outcomes
    assert outcomes[-1] == [0, 2] and outcomes == sorted(outcomes, key=lambda outcome: outcome[1])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=4), st.integers(1, 40))
def test_boxes_cover_each_element_once(dimensions, most):
    box = Box(tuple(offset for offset, _ in dimensions), tuple(size for _, size in dimensions))
    counts = torch.zeros(box.sizes)
    for part in box.cut(most):
        assert part.volume <= most and counts[part.within(box)].is_contiguous()
        assert part.overlap(box).volume == part.volume
        counts[part.within(box)] += 1
    assert (counts == 1).sum() == math.prod(box.sizes)


def test_a_checkpoint_of_version_1_still_loads():
    """Two FSDP2 ranks wrote it, after one step of SGD at a rate of 0.5 on gradients of 1."""
    model = nn.Sequential(nn.Linear(2, 3, bias=False), torchspill.nn.Linear(32, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.1)
    assert load_checkpoint(ROOT / "tests" / "stored" / "checkpoint-1", model, optimizer) == {"rank": 0}
    assert model[0].weight.tolist() == [[-0.5, 0.5], [1.5, 2.5], [3.5, 4.5]]
    assert model[1].weight.ggml_dtype == "Q4_0" and model[1].weight.tolist() == [[1] * 32]
    assert optimizer.state[model[0].weight]["momentum_buffer"].tolist() == [[1, 1]] * 3
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.5, 0.9)
