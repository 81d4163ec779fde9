"""FSDP2 and DDP give the same bits with torchspill as without. Tests loop, further with THOROUGH set."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchspill
from torchspill.testing import DistributedTest

from support import KIB, THOROUGH, assert_paged_within_budget, assert_same_bits, is_paged
from support.sharded import WORDS, Tied, seed_by_rank, shard, train, whole

FUSED = functools.partial(torch.optim.AdamW, lr=1e-2, fused=True)


def new_manager():
    """The ranks page differently."""
    return torchspill.Manager(
        (96 + 16 * dist.get_rank()) * KIB, eviction=["heap", "queue"][dist.get_rank() % 2]
    )


@contextlib.contextmanager
def case(*what):
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module=".*(torchspill|test_data_parallel).*")
            yield
    except BaseException as error:
        error.add_note(f"In the case {what}")
        raise


def assert_matches(spread, order, make_optimizer=FUSED, program=train, **options):
    def run(manager):
        torch.manual_seed(0)
        with manager.init() if manager and order == "init" else contextlib.nullcontext():
            model = Tied()
        if manager and order == "before":
            manager.manage(model)
        model = spread(model)
        if manager and order == "after":
            manager.manage(model)
        if manager and order == "within":
            manager.manage(model.module)
        optimizer = make_optimizer(model.parameters())
        seed_by_rank()
        history = program(model, optimizer, **options)
        return model, optimizer, [history, whole(model.state_dict()), whole(optimizer.state_dict()["state"])]

    with case(spread, order, make_optimizer, options):
        manager = new_manager()
        *_, expected = run(None)
        model, optimizer, actual = run(manager)
        assert_same_bits(actual, expected)
        assert_paged_within_budget(manager)
        assert manager.stats().shared_bytes == 0
    return model, optimizer, manager


def checkpointed(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    return shard(model)


def with_evaluation_and_an_average(model, optimizer):
    live = model.state_dict()
    average, history = copy.deepcopy(live), []
    for _ in range(2):
        history += train(model, optimizer, steps=1)
        for name in average:
            average[name].lerp_(live[name], 0.5)
        with torch.no_grad():
            history += [model(torch.arange(WORDS)) for _ in range(2)]
    return history, whole(average)


class TestFullyShard(DistributedTest):
    world_size = (2, 3) if THOROUGH else 2

    def test_it_matches(self):
        for order in ("before", "after", "init") if THOROUGH else ("init",):
            model, optimizer, _ = assert_matches(shard, order, program=with_evaluation_and_an_average)
            weight = model.blocks[0].up.weight
            assert is_paged(weight.to_local()) and is_paged(optimizer.state[weight]["exp_avg"].to_local())
            assert model.head.weight is model.embedding.weight
        mixed = functools.partial(shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        assert_matches(shard, "before", steps=2, backward_calls=2, sync=False)
        assert_matches(mixed, "after", steps=2, backward_calls=3, sync=False)
        if dist.get_world_size() == 3:
            return
        assert_matches(checkpointed, "before", steps=2)
        self.check_quantized_weights()
        if not THOROUGH:
            return
        assert_matches(mixed, "before", torch.optim.AdamW, backward_calls=2, set_to_none=False)
        assert_matches(shard, "after", functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True))
        assert_matches(functools.partial(shard, reshard_after_forward=False), "after", autocast=True)
        assert_matches(
            lambda model: fully_shard(nn.Sequential(model)), "before", backward_calls=2, sync=False
        )
        replicas = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("replicate", "shard"))
        assert_matches(functools.partial(shard, mesh=replicas), "after")

    def check_quantized_weights(self):
        torchspill.nn.quantize_model(model := Tied(depth=1), "int8")
        frozen = {p for p in model.parameters() if not p.requires_grad}
        new_manager().manage(shard(model, ignored_params=frozen))
        train(model, FUSED(p for p in model.parameters() if p.requires_grad), steps=2)
        assert is_paged(model.blocks[0].up.weight.qdata)


class TestShardedMemory(DistributedTest):
    def test_each_rank_pages_all_of_its_share(self):
        with torch.device("meta"):
            model = Tied(depth=8)
        size = sum(p.nbytes for p in model.parameters())
        manager = new_manager().manage(shard(model).to_empty(device="cpu"))
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, 0.01)
        optimizer = FUSED(model.parameters())
        train(model, optimizer)

        before = manager.stats()
        train(model, optimizer, steps=1)
        after = manager.stats()
        assert after.compute_steps_foreseen - before.compute_steps_foreseen == (
            after.compute_steps - before.compute_steps
        )
        assert after.managed_bytes["parameter"] == pytest.approx(size / 2, rel=0.03)
        assert after.managed_bytes["optimizer state"] == pytest.approx(size, rel=0.03)

        model.set_requires_gradient_sync(False)
        loss = model(torch.arange(WORDS))
        assert manager.stats().managed_bytes["activation"] > size
        loss.backward()
        assert manager.stats().managed_bytes["gradient"] == size
        model.set_requires_gradient_sync(True)
        model(torch.arange(WORDS)).backward()
        assert manager.stats().managed_bytes["gradient"] == pytest.approx(size / 2, rel=0.03)
        assert manager.stats().shared_bytes == 0
        assert_paged_within_budget(manager)

        def closing(model, optimizer):
            history = train(model, optimizer, steps=2)
            for manager in managers:
                manager.close()
            return history + train(model, optimizer, steps=2)

        results = []
        for managed in (False, True):
            torch.manual_seed(0)
            model = shard(Tied())
            managers = [new_manager().manage(model)] * managed
            results.append([closing(model, FUSED(model.parameters())), whole(model.state_dict())])
        assert type(model.head.weight.to_local()) is torch.Tensor
        assert_same_bits(*results)


class TestDistributedDataParallel(DistributedTest):
    world_size = (2, 3) if THOROUGH else 2

    def test_it_matches(self):
        for order in ("before", "after", "init") if THOROUGH else ("after",):
            assert_matches(DistributedDataParallel, order, backward_calls=2, sync=False)
        assert_matches(DistributedDataParallel, "within")
        assert_matches(DistributedDataParallel, "before", torch.optim.AdamW, autocast=True)
        for option in ("gradient_as_bucket_view", "find_unused_parameters", "static_graph")[
            : 3 if THOROUGH else 1
        ]:
            spread = functools.partial(DistributedDataParallel, bucket_cap_mb=0.05, **{option: True})
            assert_matches(spread, "after", set_to_none=option != "gradient_as_bucket_view")

        used, hooked = DistributedDataParallel(Tied()), DistributedDataParallel(Tied())
        train(used, FUSED(used.parameters()), steps=1)
        hooked.register_comm_hook(None, allreduce_hook)
        for model in (used, hooked):
            with pytest.raises(torchspill.TorchspillError, match=r"Call manage\(\) first"):
                torchspill.manage(model, "1MiB")
            train(model, FUSED(model.parameters()), steps=1)
