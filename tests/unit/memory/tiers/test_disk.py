"""The disk tier, and what happens when it fails."""

import contextlib
import copy
import errno
import fcntl
import io
import os
import resource
import signal
import subprocess

import pytest
import torch
from torch.utils.data import DataLoader

import torchspill
from torchspill import BudgetError, Manager, SpillError, TorchspillError

from support import KIB, assert_same_bits, evict_all, inside, is_paged, paged, python, result_of
from support.models import MLP
from support.training import assert_matches, train


def test_the_file_is_unnamed_private_and_direct(tmp_path):
    _, manager = assert_matches(MLP, spill_dir=tmp_path / "made" / "here")
    status = os.fstat(inside.spill_fd(manager))
    assert status.st_nlink == 0 and status.st_mode & 0o077 == 0 and not os.listdir(tmp_path / "made" / "here")
    assert not os.get_inheritable(inside.spill_fd(manager))
    assert manager.stats().direct_io == bool(
        fcntl.fcntl(inside.spill_fd(manager), fcntl.F_GETFL) & os.O_DIRECT
    )


def test_buffered_where_direct_io_is_refused(monkeypatch):
    def refuse_direct(write, fd, *args):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(fd, *args)

    inside.intercept_disk(monkeypatch, "write", refuse_direct)
    _, manager = assert_matches(MLP)
    assert not manager.stats().direct_io and "buffered" in manager.report()


def test_partial_transfers_are_continued(monkeypatch):
    for verb in ("write", "read"):
        inside.intercept_disk(monkeypatch, verb, lambda move, fd, buffer, at: move(fd, buffer[:4096], at))
    assert_matches(MLP, budget="512KiB")


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file" / "below", "/proc"):
        with pytest.raises(SpillError, match=f"{path}.*spill_dir="):
            Manager("1MiB", spill_dir=path)


def test_a_folder_in_ram_gets_a_warning_and_is_not_the_default(monkeypatch, tmp_path):
    (tmp_path / "link").symlink_to("/dev/shm")
    with pytest.warns(UserWarning, match="link is in RAM"):
        Manager("1MiB", spill_dir=tmp_path / "link")
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/shm")
    assert not inside.is_default_spill_folder_in_ram()


@contextlib.contextmanager
def file_size_limit(manager):
    """The operating system itself refuses to let the file grow."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (os.fstat(inside.spill_fd(manager)).st_size + 100 * KIB, before[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def failing(verb, error, **options):
    with pytest.MonkeyPatch.context() as patch:
        inside.fail_disk(patch, verb, error, **options)
        yield


def no_space(manager):
    return failing("write", OSError(errno.ENOSPC, "No space left on device"))


@pytest.mark.parametrize("full_disk", [file_size_limit, no_space])
def test_a_full_disk_loses_nothing(full_disk, tmp_path):
    plain = MLP(depth=12)
    model = copy.deepcopy(plain)
    manager = torchspill.manage(model, budget="128KiB", spill_dir=tmp_path)
    saved = io.BytesIO()
    with full_disk(manager):
        with pytest.raises(SpillError, match=f"{tmp_path}.*disk is full.*still in memory"):
            train(model)
        assert [p.tolist() for p in model.parameters()] == [p.tolist() for p in plain.parameters()]
        torch.save(model.state_dict(), saved)
    assert_same_bits(torch.load(io.BytesIO(saved.getvalue())), plain.state_dict())
    model.zero_grad()
    histories = []
    for each in (model, plain):
        torch.manual_seed(2)
        histories.append([train(each), each.state_dict()])
    assert_same_bits(*histories)
    assert all(map(is_paged, model.parameters())) and manager.stats().peak_bytes["cpu"] <= 128 * KIB


def test_an_error_says_that_an_update_is_half_done(manager):
    tensor = paged(manager, torch.ones(300_000))
    evict_all(manager)
    full = OSError(errno.ENOSPC, "No space left")
    with failing("write", full), pytest.raises(SpillError, match="add_ had already changed part of the"):
        tensor.add_(1)


def test_a_full_disk_in_manage_loses_nothing():
    plain, manager = MLP(depth=12), Manager("128KiB")
    model = copy.deepcopy(plain)
    with no_space(manager):
        with pytest.raises(SpillError):
            manager.manage(model)
        manager.close()
    assert_same_bits(model.state_dict(), plain.state_dict())


def test_the_disk_budget_is_a_cap(tmp_path):
    model = MLP(depth=12)
    manager = torchspill.manage(model, budget={"cpu": "128KiB", "disk": "600KiB"}, spill_dir=tmp_path)
    with pytest.raises(BudgetError, match=f"disk budget of 600 KiB is used up in {tmp_path}"):
        train(model)
    assert manager.stats().peak_bytes["disk"] <= 600 * KIB


@pytest.mark.parametrize("verb", ["read", "write"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), MemoryError("of any kind")])
def test_a_background_error_reaches_the_training_thread(verb, error, tmp_path):
    model, manager = assert_matches(lambda: MLP(depth=12), budget="512KiB", spill_dir=tmp_path)
    with failing(verb, error, background_only=True), pytest.raises(SpillError, match=str(tmp_path)):
        train(model)
    assert manager.stats().pinned_bytes == 0
    assert len(train(model)) == 6


@pytest.mark.parametrize("written_again", [False, True])
def test_a_truncated_file_is_an_error_and_never_zeros(written_again, tmp_path):
    manager = Manager("64KiB", spill_dir=tmp_path)
    first, last = (paged(manager, torch.ones(5000)) for _ in range(2))
    evict_all(manager)
    os.ftruncate(inside.spill_fd(manager), 4096)
    if written_again:
        last.fill_(2)
        evict_all(manager)
    for read in (first.sum, first.tolist, lambda: torch.save(first, io.BytesIO()), manager.close):
        with pytest.raises(SpillError, match=f"Short read.*{tmp_path}"):
            read()
    manager.close(discard=True)


def test_two_managers_share_a_folder(tmp_path):
    tensors = torch.randn(2, 100_000)
    wrappers = [paged(Manager("64KiB", spill_dir=tmp_path), tensor) for tensor in tensors]
    assert_same_bits(wrappers, list(tensors))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.sampled(2)
def test_a_stopped_process_leaves_no_file(stop, tmp_path):
    program = """
        import signal, torchspill
        from support.models import MLP
        from support.training import train
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = MLP()
        torchspill.manage(model, budget="128KiB", spill_dir=sys.argv[1])
        train(model, steps=10_000, after_step=lambda: print("training", flush=True))
    """
    with python(program, tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == "training\n"
            assert_matches(MLP, spill_dir=tmp_path)  # Beside the other process, in the same folder.
            process.send_signal(stop)
            assert process.wait(60) == -stop
        finally:
            process.kill()
    assert not os.listdir(tmp_path)


def test_saving_at_exit():
    program = """
        import atexit, json, torch, torchspill
        from support.models import MLP
        model = MLP()
        total = lambda: sum(p.sum().item() for p in model.parameters())
        expected = total()
        torchspill.manage(model, budget="64KiB")
        atexit.register(lambda: print(json.dumps(total() == expected)))
    """
    assert result_of(python(program)) is True


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_training_survives_forked_workers():
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            for batch in DataLoader(torch.randn(96, 96), 32, num_workers=2, multiprocessing_context="fork"):
                model(batch).square().mean().backward()
                optimizer.step()

    assert_matches(MLP, program)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_worker_cannot_use_paged_tensors(manager):
    tensor = paged(manager, torch.ones(5000))
    loader = DataLoader([0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: tensor.sum())
    with pytest.raises(TorchspillError, match="forked process"):
        next(iter(loader))
    assert tensor.sum() == 5000
