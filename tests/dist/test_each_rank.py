"""What each rank does by itself, beside the others."""

import os

import pytest
import torch
import torch.distributed as dist

import torchspill
from torchspill.ops import UtilsBuilder
from torchspill.testing import DistributedTest

from support import inside
from support.containers import EXPECTED_VICTIMS, victims_of_a_forward_and_backward

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16, torch.int32, torch.int64]


class TestEachRank(DistributedTest):
    def test_byte_cast_and_containers(self):
        accelerator, cast = torchspill.get_accelerator(), UtilsBuilder().load().cast_to_byte_tensor
        for dtype in DTYPES:
            host = torch.full((1024,), dist.get_rank() + 1, dtype=dtype)
            for tensor in (host, accelerator.pin_memory(host), host.to(accelerator.device_name())):
                for count in (1, 8, 15):
                    aliases = [cast(tensor), *cast([tensor] * count)]
                    facts = {(a.dtype, a.shape, a.device, a.data_ptr()) for a in aliases}
                    assert facts == {(torch.uint8, (tensor.nbytes,), tensor.device, tensor.data_ptr())}
                    assert len(aliases) == count + 1
            dist.broadcast(cast(host), src=1)
            assert (host == 2).all()
        for container_class, expected in EXPECTED_VICTIMS.items():
            assert victims_of_a_forward_and_backward(container_class, "cpu", "disk") == expected

    def test_auto_divides_the_host(self):
        inside.pretend_free_ram(pytest.MonkeyPatch(), 1 << 40)

        def share():
            return torchspill.Manager().stats().budget_bytes["cpu"] / (0.9 * 2**40)

        assert share() == pytest.approx(1 / 2, rel=0.01)
        os.environ["LOCAL_WORLD_SIZE"] = "1"
        assert share() == pytest.approx(1, rel=0.01)
        del os.environ["LOCAL_WORLD_SIZE"]
        assert share() == pytest.approx(1 / 2, rel=0.01)
