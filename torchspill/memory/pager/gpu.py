"""Keeps blocks on the GPU, as a write-back cache over host memory and disk.

Note [Ordering on the GPU]
The host only queues work, so each hazard has a wait, and nearly all of those are on a stream:

- An upload waits for earlier kernels, which may be using the memory that its frame was given, and for the
  download that is still filling its source.
- A kernel waits for the uploads of its blocks, the downloads of those that it writes, and the stream that
  used its frame last.
- A download waits for the kernels that wrote its blocks.
- Before a frame's memory goes back to torch, the stream that it was allocated on waits for all of the above.
  So torch may reuse it at once, with no ``record_stream``, whose delays would make the peak vary.
- Whatever writes pinned memory waits for the copies that last used it, perhaps for another block.
- On the host, the disk and ``copy_out`` wait for a block's download.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable

import torch
from torch import UntypedStorage

from torchspill import _gpu
from torchspill import _torch as private
from torchspill._gpu import Copy, Fence, Gpu, Stream, retry_out_of_memory
from torchspill.errors import TorchspillError
from torchspill.memory.pager import shortage
from torchspill.memory.pager.cache import Cache
from torchspill.memory.pager.gpu_room import GpuRoom
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.stateful import Ledger, TensorState
from torchspill.memory.stateful.blocks import Backing, Block, Frame, Mode, Place, bytes_of
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.history import in_the_profiler
from torchspill.memory.tiers.pinned import PinnedPool

_WHOLE_STORAGES_IN_A_BUDGET = 8
_TRIES_FOR_A_WHOLE_PIECE = 8


class GpuCache(Cache[Frame, int]):
    """It is asked for room in bytes."""

    _FREEING_WAITS = False

    def __init__(
        self, gpu: Gpu, room: GpuRoom, ram: RamCache, forecast: Forecast, ledger: Ledger, eviction: str
    ) -> None:
        super().__init__(Frame.TIER, forecast, eviction)
        self.gpu = gpu
        self.room = room
        self.pinned_bytes = self.bytes_uploaded = self.bytes_downloaded = 0
        self._ram = ram
        self._ledger = ledger
        self._last_evicting_pass: int | None = None
        # If the manager is dropped, the frames' memory must outlive the copies that are still running.
        self._memories: dict[int, UntypedStorage] = {}
        assert ram.pinned is not None
        self._finish = weakref.finalize(self, _finish, os.getpid(), ram.pinned, self._memories)
        self._finish.atexit = False

    @property
    def is_closed(self) -> bool:
        return not self._finish.alive

    @property
    def is_spilling(self) -> bool:
        return self._last_evicting_pass is not None and self._forecast.passes - self._last_evicting_pass < 2

    @property
    def capacity(self) -> int:
        return self.room.kept

    # --- Pinning ---

    def run_for(self, whole: list[Block], wanted: Iterable[Block]) -> list[Block]:
        """The blocks of a frame for ``wanted``. Only a large storage is split, as joining costs a copy."""
        if whole[0].backing.padded_bytes <= self.room.kept // _WHOLE_STORAGES_IN_A_BUDGET:
            return whole
        return run_of(whole, wanted)

    def frame_for(self, run: list[Block], wanted: Iterable[Block], stream: Stream, *, tightly: bool) -> Frame:
        """One with room for ``wanted``. It is ``run`` if it is new, or if ``tightly``."""
        frame = frame_around(wanted)
        if frame is not None and tightly and not frame.pins and len(frame.blocks) > len(run):
            self.evict(frame)
            frame = None
        if frame is None:
            self._make_room(bytes_of(run), self.target, wait=True)
            memory = retry_out_of_memory(lambda: self._allocate(run), self.relieve)
            frame = self._new_frame(run, memory, stream)
        return frame

    def pin(self, frame: Frame, wanted: dict[Block, Mode], stream: Stream) -> None:
        """Gives it the values of ``wanted``, for this stream."""
        self.hold(frame)
        try:
            if frame.stream is not stream:
                self.take_over(frame, stream)
            for block, mode in wanted.items():
                if block not in frame.filled and mode is not Mode.OVERWRITE:
                    self._fill(frame, block)
                if frame.uploads:
                    self._await_upload(frame, block)
                if frame.downloads and mode is not Mode.READ and block in frame.downloads:
                    frame.downloads.pop(block).hold_up(stream)
        except BaseException:
            self.unpin(frame, {}, stream, succeeded=False)
            raise

    def hold(self, frame: Frame) -> None:
        frame.pins += 1
        if frame.pins == 1:
            self.pinned_bytes += frame.size
            frame.enter(TensorState.COMPUTE)
            self.residents.keep(frame)

    def unpin(self, frame: Frame, used: dict[Block, Mode], stream: Stream, *, succeeded: bool) -> None:
        """It cannot fail."""
        if frame.stream is not stream:
            self.take_over(frame, stream)
        for block, mode in used.items():
            if mode is not Mode.READ and (succeeded or block in frame.filled):
                block.backing.norms = None
                if block not in frame.dirty:
                    frame.filled.add(block)
                    frame.dirty.add(block)
                    self._ram.drop(block)
            elif block.is_in_ram:
                self._ram.residents.mark_used(block)
        frame.pins -= 1
        if frame.pins:
            return
        self.pinned_bytes -= frame.size
        frame.enter(TensorState.HOLD)
        self.residents.mark_used(frame)
        try:
            for block in used if frame.dirty else ():
                if block in frame.dirty and self.outlook.should_write_back(block):
                    self._download(frame, block)
            if not self.room.kept:
                self.evict(frame)
        except TorchspillError:  # Nothing depends on these yet.
            return

    def take_over(self, memory: Frame | Backing, stream: Stream) -> None:
        if memory.stream is not stream:
            self.gpu.wait_stream(stream, memory.stream)
            memory.stream = stream

    # --- In ---

    def prefetch(self) -> None:
        """Starts the uploads that the plan wants by now, as far as there is room and the disk has got."""
        if self.room.kept:
            self.outlook.look_ahead(self._prefetch)

    def _prefetch(self, storage: PagedStorage, blocks: list[Block]) -> bool:
        if not storage.backing.on_gpu or storage.backing.place is not Place.BLOCKS:
            return True
        if (op := storage.last_deferred()) is not None and op.awaits_the_host:
            return True
        for block in blocks:
            if block.frame is not None and block.frame in self.residents.leaving:
                self.residents.keep(block.frame)
                self.residents.offer(block.frame)
            if block.is_null() or (block.frame is not None and block in block.frame.filled):
                continue
            if block.frame is None:
                run = self.run_for(storage.blocks, blocks)
                # Frames are joined only when they are wanted, as that holds up the kernels.
                run = [block] if len(run) > 1 and any(other.frame for other in run) else run
                if not self._make_room(bytes_of(run), self.target, wait=False):
                    return False
                try:
                    with shortage.excused():
                        memory = self._allocate(run)
                except torch.OutOfMemoryError:
                    self.room.back_off(bytes_of(run))
                    return False
                self.residents.offer(self._new_frame(run, memory, _gpu.current_stream(self.gpu.device)))
            if not self._ram.stage_if_ready(block):
                return False
            assert block.frame is not None
            self._upload(block.frame, block)
        return True

    def adopt(self, blocks: list[Block], ordinary: UntypedStorage) -> None:
        """Makes the memory of an ordinary storage a frame, with no copy."""
        backing, nbytes = blocks[0].backing, bytes_of(blocks)
        fits = nbytes <= self.target - self.pinned_bytes and self._make_room(nbytes, self.target, wait=True)
        frame = Frame(blocks, ordinary, ordinary.data_ptr(), backing.home, self._ledger)
        frame.stream = backing.stream
        self.take_over(frame, self.gpu.current_stream())  # An alias may have written to it there.
        frame.filled.update(blocks)
        frame.dirty.update(blocks)
        if fits:
            self._admit(frame)
            self.residents.offer(frame)
            return
        self._last_evicting_pass = self._forecast.passes
        try:
            for block in blocks:
                self._download(frame, block)
        finally:
            self._retire(frame)

    def _allocate(self, run: list[Block]) -> UntypedStorage:
        return self.gpu.allocate(bytes_of(run) + run[0].backing.shift)

    def _new_frame(self, run: list[Block], memory: UntypedStorage, stream: Stream) -> Frame:
        """Takes over the blocks that other frames have, and evicts the rest of those."""
        backing = run[0].backing
        address = memory.data_ptr() + backing.shift + backing.lead - run[0].start
        frame, others = Frame(run, memory, address, stream, self._ledger), frames_of(run)
        for old in others:
            if old.pins:
                raise TorchspillError(
                    f"Part of the {backing.label} is held on the GPU by an alias, so the whole of it cannot "
                    "be used. Delete the alias, or make it inside manager.resident()."
                )
            for block in old.blocks:
                if block in old.dirty and block not in run:
                    self._download(old, block)
        for old in others:
            self.take_over(old, stream)
            for block in old.filled.intersection(run):
                self._await_upload(old, block)
                first, last = block.byte_range
                self.gpu.copy(Copy(frame.address + first, old.address + first, last - first), self.gpu.device)
                frame.filled.add(block)
            frame.dirty |= old.dirty
            self._free(old)
        self._admit(frame)
        return frame

    def _admit(self, frame: Frame) -> None:
        for block in frame.blocks:
            block.frame = frame
        self.residents.add(frame)
        self._memories[id(frame)] = frame.memory
        self.room.charge(frame.size)

    def _fill(self, frame: Frame, block: Block) -> None:
        if block.is_null():
            first, last = block.byte_range
            self.gpu.zero(frame.address + first, last - first)
            frame.filled.add(block)
        else:
            self._ram.stage(block)
            self._upload(frame, block)

    def _upload(self, frame: Frame, block: Block) -> None:
        link, (_, download) = self.gpu.uploads, block.copies
        self.gpu.wait_stream(link.stream, frame.stream)
        if download is not None:
            download.hold_up(link.stream)
        copies = [Copy(frame.address + at, host, nbytes) for at, host, nbytes in block.host_ranges()]
        with in_the_profiler("start upload", block.backing.label.kind.value, block.backing.label.name):
            frame.uploads[block] = link.start(copies)
        block.copies = Fence(frame.uploads[block], download)
        frame.filled.add(block)
        self.bytes_uploaded += block.size
        self._ram.residents.mark_used(block)

    def _await_upload(self, frame: Frame, block: Block) -> None:
        if (upload := frame.uploads.pop(block, None)) is not None:
            upload.hold_up(frame.stream)

    # --- Out ---

    def shrink_to_fit(self) -> None:
        """For when unmanaged memory has grown."""
        if self.room.used_bytes > self.target:
            with contextlib.suppress(TorchspillError):
                self._make_room(0, self.target, wait=True)

    def relieve(self, nbytes: int | None = None, is_retried: bool = True) -> bool:
        """Evicts for a request that has failed, whose size may not be known. False if nothing could go."""
        before = self.room.used_bytes
        evictable = before - self.pinned_bytes
        if nbytes is None:
            self.room.back_off(evictable // 2)
        else:
            # Memory may be free, but in pieces. How much more must go is found by trying, if that can be.
            least = min(nbytes, evictable // _TRIES_FOR_A_WHOLE_PIECE) if is_retried else nbytes
            self.room.back_off(max(self.room.lacking_for(nbytes), least))
        self._make_room(0, min(self.target, before - 1), wait=True)
        return self.room.used_bytes < before

    def make_room(self, nbytes: int) -> bool:
        return self._make_room(nbytes, self.target, wait=True)

    def _charge(self, nbytes: int) -> None:
        self.room.charge(nbytes)

    def _bytes_with(self, need: int) -> int:
        return self.room.used_bytes + need

    def _is_needed_soon(self, unit: Frame) -> bool:
        return any(map(self.outlook.is_needed_soon, unit.blocks))

    def _is_clean(self, unit: Frame) -> bool:
        return not unit.dirty

    def _start_leaving(self, unit: Frame) -> None:
        """Kernels wait for a frame that is freed, so its download should have started well before."""
        self.write_back(unit)
        self.residents.mark_leaving(unit)

    def _finish_leaving(self, unit: Frame) -> None:
        self._free(unit)

    def evict(self, frame: Frame) -> None:
        self.write_back(frame)
        self._free(frame)

    def write_back(self, frame: Frame) -> None:
        self._last_evicting_pass = self._forecast.passes
        for block in frame.blocks:
            if block in frame.dirty:
                self._download(frame, block)

    def _download(self, frame: Frame, block: Block) -> None:
        self._ram.fetch(block, read=False)
        link, (upload, _) = self.gpu.downloads, block.copies
        self.gpu.wait_stream(link.stream, frame.stream)
        if upload is not None:
            upload.hold_up(link.stream)
        copies = [Copy(host, frame.address + at, nbytes) for at, host, nbytes in block.host_ranges()]
        with in_the_profiler("start download", block.backing.label.kind.value, block.backing.label.name):
            frame.downloads[block] = link.start(copies)
        block.copies = Fence(None, frame.downloads[block])
        block.dirty, self._writes_failing = True, False
        frame.dirty.remove(block)
        self.bytes_downloaded += block.size
        self._ram.residents.mark_used(block)

    def free(self, blocks: list[Block]) -> None:
        """Drops what the GPU has of a storage."""
        for frame in frames_of(blocks):
            self._free(frame)

    def _free(self, frame: Frame) -> None:
        self._retire(frame)
        for block in frame.blocks:
            block.frame = None
        self.residents.remove(frame)
        del self._memories[id(frame)]
        self.room.charge(-frame.size)

    def _retire(self, frame: Frame) -> None:
        self.take_over(frame, frame.home)
        for ticket in (*frame.uploads.values(), *frame.downloads.values()):
            ticket.hold_up(frame.home)
        frame.vacate()

    def copy_out(self, block: Block, start: int, stop: int, address: int) -> None:
        """Copies bytes ``start`` to ``stop`` of the storage to the GPU, without moving the block."""
        frame = block.frame
        if frame is not None and block in frame.filled:
            self.take_over(frame, self.gpu.current_stream())
            self._await_upload(frame, block)
            self.gpu.copy(Copy(address, frame.address + start, stop - start), self.gpu.device)
        else:
            on_host = UntypedStorage(stop - start, device=private.CPU)
            self._ram.copy_out(block, start, stop, on_host.data_ptr())
            self.gpu.copy(Copy(address, on_host.data_ptr(), stop - start), private.CPU)

    def close(self) -> None:
        self._finish()


def frames_of(blocks: Iterable[Block]) -> list[Frame]:
    return list({block.frame: None for block in blocks if block.frame is not None})


def run_of(whole: list[Block], wanted: Iterable[Block]) -> list[Block]:
    indices = [block.index for block in wanted]
    return whole[min(indices) : max(indices) + 1]


def frame_around(blocks: Iterable[Block]) -> Frame | None:
    frames = {block.frame for block in blocks}
    return frames.pop() if len(frames) == 1 else None


def _finish(pid: int, pinned: PinnedPool, memories: dict[int, UntypedStorage]) -> None:
    if os.getpid() == pid:  # CUDA does not work in a forked child.
        pinned.close()
        memories.clear()
