"""FSDP2 shards quantized weights as they are. Ranks are slow to start, so one test loops."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import torchspill
from torchspill import load_checkpoint, save_checkpoint
from torchspill.nn import quantize_model
from torchspill.quant import QTensor, ScaledTensor
from torchspill.testing import DistributedTest

from support import ROOT, assert_paged_within_budget, assert_same_bits, is_paged
from support.mixtures import Routed
from support.sharded import whole

TOKENS = torch.arange(7)


def quantized(format, seed=0, **sizes):
    torch.manual_seed(seed)
    quantize_model(model := Routed(**{"width": 128} | sizes), format)
    return model


def shard(model, **options):
    for module in (model.experts, model.head, model):
        fully_shard(module, **options)
    return model


def train(model):
    """Each rank has the same batch, so the mean of their gradients is exact."""
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1), []
    for _ in range(2):
        (loss := model(TOKENS)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [losses, whole(model.state_dict())]


class TestPackedShards(DistributedTest):
    def test_quantized_weights_stay_packed(self, tmp_path):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module=".*(torchspill|test_packed_shards).*")
            # Shards that are uneven, even and empty.
            for format, sizes in [
                ("q4_0", {}),
                ("q8_0", {"count": 4, "rows": 8}),
                ("int8", {"count": 1}),
                ("int4", {"rows": 8}),
            ]:
                self.check_training(format, sizes)
                self.check_checkpoints(format, sizes, tmp_path / format)
            self.check_other_meshes_and_dtypes()
        self.check_what_is_expanded()
        with pytest.raises(torchspill.FormatError, match=r"'experts.up_proj' is unquantized.*skip="):
            load_checkpoint(
                ROOT / "tests/stored/dense-experts-1/checkpoint", quantized("q4_0", count=2, width=32)
            )

    def check_training(self, format, sizes):
        expected = train(plain := quantized(format, **sizes))
        for order in ("never", "before", "after"):
            model, manager = quantized(format, **sizes), torchspill.Manager("96KiB")
            if order == "before":
                manager.manage(model)
            shard(model)
            if order == "after":
                manager.manage(model)
            assert_same_bits(train(model), expected, f"{format}, managed {order}")
            for name in ("embedding.weight", "experts.up_proj", "head.weight"):
                local, unsharded = model.get_parameter(name).to_local(), plain.get_parameter(name)
                assert isinstance(local, QTensor | ScaledTensor) and is_paged(local.qdata) == (
                    order != "never"
                )
                assert len(local.qdata) <= (len(unsharded.qdata) + 1) // 2
            if order != "never":
                packed = sum(p.qdata.nbytes for p in plain.parameters() if hasattr(p, "qdata"))
                assert manager.stats().managed_bytes["parameter"] < packed * (
                    0.7 if len(plain.experts.up_proj) > 1 else 1.1
                )
            manager.close()

    def check_checkpoints(self, format, sizes, folder):
        source = quantized(format, **sizes)
        save_checkpoint(folder / "sharded", sharded := shard(copy.deepcopy(source)))
        save_checkpoint(folder / "whole", source)
        with torch.device("meta"):
            blank = quantized(format, **sizes)
        torchspill.manage(shard(blank).to_empty(device="cpu"), "96KiB")
        load_checkpoint(folder / "whole", blank)
        load_checkpoint(folder / "sharded", unsharded := quantized(format, seed=1, **sizes))
        (assigned := shard(quantized(format, seed=1, **sizes))).load_state_dict(sharded.state_dict())
        expected = train(source)
        for model in (blank, unsharded, assigned):
            assert_same_bits(train(model), expected, format)

    def check_other_meshes_and_dtypes(self):
        replicas = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("replicate", "shard"))
        assert_same_bits(train(shard(quantized("int8"), mesh=replicas)), train(quantized("int8")))
        halved = shard(quantized("q4_0"), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        assert_same_bits(halved(TOKENS), quantized("q4_0").bfloat16()(TOKENS))
        manager = torchspill.manage(model := shard(quantized("q8_0", count=6)), "128KiB")
        train(model)
        assert_paged_within_budget(manager)

    def check_what_is_expanded(self):
        across = {"shard_placement_fn": lambda parameter: Shard(1 if parameter.dim() > 1 else 0)}
        for format, options in (("q4_0", across), ("int4", {})):
            with pytest.warns(UserWarning, match="expanding a quantized weight.*'head'"):
                model = shard(quantized(format, rows=10), **options)
            torch.testing.assert_close(model(TOKENS), quantized(format, rows=10)(TOKENS))
