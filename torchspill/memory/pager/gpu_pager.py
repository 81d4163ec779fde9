"""What a pager does only once it has a GPU: takes it on, hands values over to it, and meets its shortages."""

import torch

from torchspill import _gpu
from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill._sizes import KIB
from torchspill.memory.options import Options
from torchspill.memory.pager import shortage
from torchspill.memory.pager.allocator import Allocator
from torchspill.memory.pager.gpu import GpuCache
from torchspill.memory.pager.gpu_room import GpuRoom
from torchspill.memory.pager.handover import Handover
from torchspill.memory.pager.in_place import InPlace
from torchspill.memory.pager.pager import Pager
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tiers.pinned import PinnedPool

# Only what is in blocks can be updated on the CPU late, while the GPU is busy.
_LARGEST_UPDATED_AT_ONCE = 256 * KIB
_SECONDS_TO_WAIT_FOR_THE_LOCK = 0.25


class GpuPager(Pager):
    def __init__(self, options: Options, disk: DiskTier, allocator: Allocator) -> None:
        super().__init__(options, disk, allocator)
        self.handover: Handover | None = None
        if options.gpu is not None:
            self.serves(options.gpu)

    def serves(self, device: torch.device) -> bool:
        """Whether it can page a tensor on this device. It takes the first GPU that it is asked about."""
        if self.gpu is None and _gpu.is_gpu(device) and not self.closed:
            self.start_moving(private.CPU)
            options, gpu = self.options, _gpu.Gpu(device)
            room = GpuRoom(gpu, options.policy, options.gpu_budget)
            self.ram.pinned = PinnedPool(self.ram.host, gpu, self.block_bytes)
            self.leases.gpu = GpuCache(gpu, room, self.ram, self.forecast, self.ledger, options.eviction)
            self.in_place[device] = InPlace(self.leases.gpu, self.ledger)
            self.handover = Handover(self.ram, self.leases.gpu, self.leases)
            if options.updates_on_the_cpu:
                self._narrow(self.in_place[device], _LARGEST_UPDATED_AT_ONCE)
                self._narrow(self.in_place[private.CPU], PAGE - 1)
            self._room.note_gpu()
            self.ram.limit = self._room.limit
            shortage.listen(self, may_change_the_allocator=self.allocator.may_tune)
        return self.already_serves(device)

    def expect(self, nbytes: int, device: torch.device) -> None:
        """If all that is coming cannot stay in place, none of it is fetched only to be evicted again."""
        if not self.in_place[device].has_room_for(nbytes):
            self.start_moving(device)

    def hand_over(self, source: PagedStorage, target: PagedStorage, *, is_last_use: bool = False) -> None:
        assert self.handover is not None
        self.timeline.tick()
        self._free(target.backing, target.blocks)
        target.backing.norms = None
        self.handover.run(source, target, is_last_use=is_last_use)

    # --- Shortages ---

    def relieve_gpu(self) -> bool:
        """Evicts, after an out-of-memory error. False if nothing could go."""
        return self.gpu is not None and self._relieve(self.gpu, None, is_retried=True)

    def make_way(self, nbytes: int, *, is_retried: bool) -> bool:
        """For a request that has failed on the current GPU, in any op on any thread."""
        gpu = self.gpu
        if gpu is None or self.closed or not gpu.gpu.is_current() or private.is_capturing():
            return False
        # The thread that has the lock may be waiting for one that this thread holds.
        if not self.counting.acquire(timeout=_SECONDS_TO_WAIT_FOR_THE_LOCK):
            return False
        try:
            with self.exclusive():
                self.tidy()
                gpu.room.note_shortage()
                is_possible = gpu.room.lacking_for(nbytes) <= gpu.room.used_bytes - gpu.pinned_bytes
                return is_possible and self._relieve(gpu, nbytes, is_retried=is_retried)
        finally:
            self.counting.release()

    def _relieve(self, gpu: GpuCache, nbytes: int | None, *, is_retried: bool) -> bool:
        self.tidy()
        before, in_place = gpu.gpu.usage().now, self.in_place[gpu.gpu.device]
        self.start_moving(gpu.gpu.device)
        if not gpu.relieve(nbytes, is_retried) and in_place.nbytes:
            self._narrow(in_place, at_most=0)
            gpu.relieve(nbytes, is_retried)
        return gpu.gpu.usage().now < before
