"""Copies between a storage's blocks and ordinary memory."""

from torch import UntypedStorage

from torchspill import _libc
from torchspill._gpu import Copy
from torchspill.memory.pager.leases import Leases
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.stateful.blocks import Block, Mode
from torchspill.memory.stateful.storage import PagedStorage, empty_storage
from torchspill.memory.tiers.host import copy_bytes


class _Holding:
    def __init__(self, leases: Leases, op: str, whole: list[Block], block: Block, mode: Mode) -> None:
        self._leases = leases
        self._lease = leases.take_block(op, whole, block, mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._leases.release(self._lease, error_type is None)


class Copier:
    """Callers hold the pager's lock, and have run the storage's deferred ops."""

    def __init__(self, ram: RamCache, leases: Leases) -> None:
        self._ram = ram
        self._leases = leases

    def fill(self, blocks: list[Block], source: UntypedStorage) -> None:
        backing, gpu = blocks[0].backing, self._leases.gpu
        if gpu is not None and backing.on_gpu:
            self._leases.observe("adopt", dict.fromkeys(blocks, Mode.OVERWRITE))
            gpu.adopt(blocks, source)
        elif not self._leases.has_room_for(blocks[0]):
            self._ram.store_directly(backing, blocks, _libc.buffer_at(source.data_ptr(), backing.nbytes))
        else:
            for block in blocks:
                first, last = block.byte_range
                with _Holding(self._leases, "adopt", blocks, block, Mode.OVERWRITE):
                    copy_bytes(backing.address + first, source.data_ptr() + first, last - first)

    def read(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        """Like ``copy_out``, but block by block through memory, so that the schedule can prefetch it."""
        if storage.outside() is not None or not self._leases.has_room_for(storage.blocks[0]):
            return self.copy_out(storage, start, stop)
        copy = empty_storage(stop - start, storage.backing.alignment + start, storage.device)
        for block, first, last in storage.parts(start, stop):
            with _Holding(self._leases, "read", storage.blocks, block, Mode.READ):
                if self._leases.gpu is not None and storage.on_gpu:
                    self._leases.gpu.copy_out(block, first, last, copy.data_ptr() + first - start)
                else:
                    copy_bytes(copy.data_ptr() + first - start, storage.backing.address + first, last - first)
        return copy

    def copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        outside, gpu = storage.outside(), self._leases.gpu if storage.on_gpu else None
        like = (storage.backing.alignment if outside is None else outside.data_ptr()) + start
        copy = empty_storage(stop - start, like, storage.device)
        if outside is None:
            for block, first, last in storage.parts(start, stop):
                (gpu or self._ram).copy_out(block, first, last, copy.data_ptr() + first - start)
        elif gpu is not None:
            gpu.gpu.copy(Copy(copy.data_ptr(), outside.data_ptr() + start, stop - start), storage.device)
        else:
            copy_bytes(copy.data_ptr(), outside.data_ptr() + start, stop - start)
        return copy
