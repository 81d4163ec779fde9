"""Checkpoints across process counts, and with ranks that fail."""

import contextlib
import errno
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchspill
from torchspill import load_checkpoint, save_checkpoint
from torchspill.testing import DistributedTest

from support import ROOT, assert_paged_within_budget, assert_same_bits, inside, is_paged, ordinary
from support.sharded import Tied, seed_by_rank, shard, train, whole

SPREADS = {"fsdp": shard, "ddp": DistributedDataParallel}


def build(spread, budget, seed):
    torch.manual_seed(seed)
    model = Tied()
    manager = budget and torchspill.manage(model, budget)
    model = spread(model)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True), manager


def everything(model, optimizer):
    inner = getattr(model, "module", model)
    return whole({"model": inner.state_dict(), "state": optimizer.state_dict()["state"]})


class Stages(DistributedTest):
    """Each stage has new processes."""

    __test__ = False

    def test_save(self, folder):
        for name, spread in SPREADS.items():
            model, optimizer, _ = build(spread, "96KiB", seed=0)
            seed_by_rank()
            train(model, optimizer)
            save_checkpoint(
                folder / name, model, optimizer, {"rng": torch.get_rng_state(), "by": dist.get_rank()}
            )
            model, optimizer, _ = build(spread, None, seed=0)
            seed_by_rank()
            train(model, optimizer)
            halfway = everything(model, optimizer)
            history = train(model, optimizer)
            torch.save(
                [halfway, history, everything(model, optimizer)], folder / f"{name}-{dist.get_rank()}.pt"
            )

        self.check_what_each_rank_has_of_its_own(folder / "own")

    def check_what_each_rank_has_of_its_own(self, path):
        def start(seed):
            torch.manual_seed(seed + dist.get_rank())
            model = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 4))
            torchspill.manage(fully_shard(model, ignored_params=set(model[2].parameters())), "96KiB")
            return model, torch.optim.AdamW(model.parameters(), foreach=False)

        model, optimizer = start(0)
        model(torch.randn(5, 8)).square().sum().backward()
        optimizer.step()
        weight = model[0].weight.detach()
        optimizer.state[model[0].weight] |= {"rows": weight.sum(1), "local": weight.to_local().sum(0)}
        save_checkpoint(path, model, optimizer)
        other, other_optimizer = start(7)
        load_checkpoint(path, other, other_optimizer)
        assert_same_bits(everything(other, other_optimizer), everything(model, optimizer))
        state = other_optimizer.state[other[0].weight]
        assert state["rows"].placements == weight.placements and not hasattr(state["local"], "placements")
        dcp.async_save(model.state_dict(), checkpoint_id=f"{path}-stock").result()
        with torch.no_grad():
            other[0].weight.zero_()
        dcp.load(other.state_dict(), checkpoint_id=f"{path}-stock")
        assert_same_bits(*(whole(dict(each[:2].named_parameters())) for each in (other, model)))
        # torch's own saver takes what is not sharded to be the same on all ranks, and keeps one rank's.
        of_each_rank = [torch.empty(4, 6) for _ in range(dist.get_world_size())]
        dist.all_gather(of_each_rank, ordinary(model[2].weight))
        assert any(torch.equal(ordinary(other[2].weight), each) for each in of_each_rank)

    def test_resume(self, folder):
        rank = dist.get_rank()
        for name, spread in SPREADS.items():
            _, history, final = torch.load(folder / f"{name}-{rank}.pt", weights_only=True)
            model, optimizer, manager = build(spread, "160KiB", seed=1)
            extra = load_checkpoint(folder / name, model, optimizer)
            assert extra["by"] == rank
            torch.set_rng_state(extra["rng"])
            assert_same_bits([train(model, optimizer), everything(model, optimizer)], [history, final])
            assert_paged_within_budget(manager)

    def test_reshard(self, folder):
        for saved in SPREADS:
            halfway, *_ = torch.load(folder / f"{saved}-0.pt", weights_only=True)
            with torch.device("meta"):
                model = Tied()
            manager = torchspill.manage(shard(model), "96KiB")
            optimizer = torch.optim.AdamW(model.to_empty(device="cpu").parameters(), fused=True)
            assert load_checkpoint(folder / saved, model, optimizer)["by"] == dist.get_rank() % 2
            assert is_paged(optimizer.state[model.head.weight]["exp_avg"].to_local())
            assert manager.stats().shared_bytes == 0 < manager.stats().managed_bytes["optimizer state"]
            assert_same_bits(everything(model, optimizer), halfway)

            plain, plain_optimizer, _ = build(shard, None, seed=2)
            state = dict(zip(("model", "optimizer"), get_state_dict(plain, plain_optimizer), strict=True))
            dcp.load(state, checkpoint_id=folder / saved)
            set_state_dict(
                plain, plain_optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            results = []
            for pair in ((model, optimizer), (plain, plain_optimizer)):
                seed_by_rank()
                results.append([train(*pair, steps=2), everything(*pair)])
            assert_same_bits(*results)

    def test_fail(self, folder):
        rank, path = dist.get_rank(), folder / "fsdp"
        model, optimizer, _ = build(shard, "96KiB", seed=3)
        before, files = everything(model, optimizer), sorted(os.listdir(path))

        def full():
            raise OSError(errno.ENOSPC, "No space left on device")

        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(torchspill.TorchspillError, match="No space"),
        ):
            if rank == 1:
                inside.instead_of_syncing_a_checkpoint(patch, full)
            save_checkpoint(path, model, optimizer)
        with pytest.raises(torchspill.TorchspillError, match="same path"):
            save_checkpoint(folder / f"apart-{rank}", model)
        with pytest.raises(torchspill.TorchspillError, match="cannot hold a DTensor"):
            save_checkpoint(path, model, extra=model.state_dict())
        dist.barrier()
        assert sorted(os.listdir(path)) == files

        # Only rank 1 reads the part that is damaged, and neither rank changes anything.
        with pytest.raises(torchspill.FormatError, match="checksum"):
            load_checkpoint(folder / "damaged", model, optimizer)
        assert_same_bits(everything(model, optimizer), before)

        if rank == 1:
            inside.instead_of_syncing_a_checkpoint(patch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        with contextlib.suppress(RuntimeError):
            save_checkpoint(path, model, optimizer)


def test_saving_and_resuming(tmp_path):
    stages = Stages()
    stages.test_save(folder=tmp_path)
    subprocess.run(["cp", "-r", tmp_path / "fsdp", tmp_path / "damaged"], check=True)
    (second,) = (tmp_path / "damaged").glob("*-1.distcp")
    second.write_bytes(bytes(2000) + second.read_bytes()[2000:])
    with pytest.raises(pytest.fail.Exception, match=r"\ARank 1 of 2 failed: it exited with code -9\.\Z"):
        stages.test_fail(folder=tmp_path)
    stages.test_resume(folder=tmp_path)
    stages.world_size = 3
    stages.test_reshard(folder=tmp_path)

    with pytest.raises(torchspill.FormatError, match=r"each of its 2 ranks has its own 'model\.2\.weight'"):
        load_checkpoint(tmp_path / "own", nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 4)))
    model, optimizer, _ = build(lambda model: model, "96KiB", seed=4)
    load_checkpoint(tmp_path / "fsdp", model, optimizer)
    assert_same_bits(everything(model, optimizer), torch.load(tmp_path / "fsdp-0.pt", weights_only=True)[0])


@pytest.mark.thorough
def test_the_example_runs_under_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    example = [ROOT / "examples" / "distributed.py", "--layers", "1", "--steps", "4", "--budget", "8MiB"]
    output = subprocess.check_output(
        [*launcher, "--nproc-per-node", "2", *example],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=280,
    )
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert len(losses) == 4 and losses[-1] < losses[0] and "read 0 B" not in output
    assert len(list(tmp_path.glob("checkpoints/distributed/*.distcp"))) == 2
