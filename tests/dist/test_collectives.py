"""Collectives write to their operands without saying so, and go on after they return."""

import torch
import torch.distributed as dist

import torchspill
from torchspill.testing import DistributedTest

from support import evict_all, paged


class TestCollectives(DistributedTest):
    def test_results_survive_eviction(self):
        rank, manager = dist.get_rank(), torchspill.Manager("128KiB")
        tensors = [paged(manager, torch.full((10_000,), float(rank + index))) for index in range(9)]
        side_channel = dist.new_group()

        # Rank 1 joins only after rank 0 has tried to evict the operand.
        if rank == 1:
            dist.barrier(side_channel)
        work = dist.all_reduce(tensors[0], async_op=True)
        evict_all(manager)
        if rank == 0:
            assert manager.stats().pinned_bytes >= 40_000
            dist.barrier(side_channel)
        work.wait()

        # Together they are more than the budget.
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors[1:6]]:
            work.wait()
        dist.broadcast(tensors[6], src=1)
        (dist.send if rank else dist.recv)(tensors[7], 1 - rank)
        functional = torch.ops._c10d_functional
        functional.wait_tensor(functional.all_reduce_(tensors[8], "sum", dist.group.WORLD.group_name))
        assert tensors[8].unique().tolist() == [17]
        evict_all(manager)
        assert [tensor.unique().item() for tensor in tensors] == [1, 3, 5, 7, 9, 11, 7, 8, 17]
        assert manager.stats().pinned_bytes == 0 and manager.stats().bytes_read > 0
