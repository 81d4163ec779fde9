"""All that tests of behaviour know of torchspill's inside. When the inside changes, only this should.

Nothing here returns one of its objects. ``patch`` is a ``pytest.MonkeyPatch``, which undoes the change.
"""

import contextlib
import hashlib
import importlib
import itertools
import json
import linecache
import os
import sys
import threading
from types import SimpleNamespace

import torch
from torch import nn

from torchspill import _libc, _progress
from torchspill.checkpoint import manifest, writing
from torchspill.hf import weights
from torchspill.memory import TensorState
from torchspill.memory.paged import elementwise
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.pager import allocator
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.tiers import folder
from torchspill.memory.tiers.host import HostTier

# Tensors and blocks


def is_paged(tensor):
    """A wrapper whose values are in blocks, or will be as soon as room is needed."""
    if not isinstance(tensor, PagedTensor):
        return False
    storage = storage_of(tensor)
    return storage.outside() is None or (storage.reals is not None and not storage.is_aliased())


def merge_in_pieces_of(values, patch):
    for module in ("weights", "layout"):
        patch.setattr(f"torchspill.hf.merging.{module}.VALUES_AT_ONCE", values)


def is_in_place(tensor):
    return isinstance(tensor, PagedTensor) and storage_of(tensor).reals is not None


def paged(manager, tensor):
    """A paged copy of ``tensor``, with the same strides."""
    holder = nn.ParameterList([nn.Parameter(tensor.detach().clone(), requires_grad=False)])
    manager._tracker.adopt(holder, rename=True, spare_graphs=False)
    return holder[0].data


def count_storages(tensors):
    """Unlike ``untyped_storage()``, this moves nothing."""
    return len({storage_of(tensor) for tensor in tensors})


def evict_all(manager):
    pager = manager._pager
    with pager.exclusive():
        pager.move_everything()
        pager.page_all_unshared()
        for frame in [frame for frame in pager.gpu.residents if not frame.pins] if pager.gpu else ():
            pager.gpu.evict(frame)
        blocks = [b for storage in pager.storages for b in storage.blocks if b.tier == "cpu" and not b.pins]
        for block in blocks:
            pager.ram.evict(block)
        for block in blocks:
            pager.ram.settle(block)


def assert_ledger_matches_blocks(manager):
    ledger, stats, pager = manager.ledger, manager.stats(), manager._pager
    blocks = [block for storage in pager.storages for block in storage.blocks]
    count = pager.in_place[torch.device("cpu")]
    in_place = count.activation_bytes() + sum(s.nbytes for s in pager.storages if s.reals is not None)
    for tier, others in (("cpu", in_place), ("disk", 0)):
        assert ledger.total(tier) == others + sum(block.size for block in blocks if block.tier == tier)
    idle = pager.ram.host.pooled_bytes + (0 if count.has_everything else count.limit - in_place)
    assert ledger.total("cpu") + idle == stats.used_bytes["cpu"]
    assert ledger.total(state=TensorState.COMPUTE) == stats.pinned_bytes


def eviction_container_class(manager):
    return type(manager._pager.ram.residents.victims)


def entries_kept_by(container):
    """With those that were replaced, which a heap drops late."""
    return len(getattr(container, "_heap", ()))


# Ops and passes


def begin_pass(manager):
    """As a call of a model would. From the first on, ops can be deferred."""
    manager._pager.begin_pass("pass", trains=False)


def count_deferred_ops(manager):
    return len(manager._pager.deferrals)


def at_the_start_of_each_op(patch, manager, action):
    """``action()`` runs while the manager is busy."""
    patch.setattr(manager._pager, "prepare", action)


def after_each_slice(patch, action):
    """``action()`` runs when a slice of an op has been computed, and is not yet recorded as done."""
    run_slice = elementwise.run_slice

    def run_and_act(*args):
        result = run_slice(*args)
        action()
        return result

    patch.setattr(elementwise, "run_slice", run_and_act)


def last_step(manager):
    """What the timeline would draw."""
    step = manager._pager.timeline.last_step()
    return SimpleNamespace(
        bytes_moved=sum(each.cargo.nbytes for each in step.transfers),
        bytes_read=sum(each.cargo.nbytes for each in step.transfers if each.cargo.verb == "read"),
        stalls=len(step.stalls),
        bytes_in_ram=[sum(n for (tier, _), n in each.held.items() if tier == "cpu") for each in step.samples],
    )


# RAM


@contextlib.contextmanager
def budget_divided(manager, divisor):
    ram = manager._pager.ram
    limit, ram.limit = ram.limit, ram.limit // divisor
    try:
        yield
    finally:
        ram.limit = limit


def pretend_free_ram(patch, nbytes):
    for module in ("manager", "options"):
        patch.setattr(f"torchspill.memory.{module}.available_host_bytes", lambda: nbytes)


def poison_freed_ram(patch):
    pool = HostTier.pool

    def poison(self, region, offset, nbytes):
        region.write(offset, memoryview(b"\xff" * nbytes))  # NaN in every float format.
        pool(self, region, offset, nbytes)

    patch.setattr(HostTier, "pool", poison)


def count_page_moves(patch, *, fail):
    """A list that grows by the size of each. One that fails leaves its target unmapped, as Linux may."""
    sizes, move = [], _libc.move_pages

    def counted(source, target, nbytes):
        sizes.append(nbytes)
        return _libc.library().munmap(target, nbytes) != 0 if fail else move(source, target, nbytes)

    patch.setattr(_libc, "move_pages", counted)
    return sizes


def trim_heap(manager):
    manager._pager.allocator.trim()


def is_arena_installed():
    return allocator._arena.library is not None


# The disk


def spill_fd(manager):
    return manager._pager.ram.disk._file.fd


def is_default_spill_folder_in_ram():
    return folder.is_in_ram(folder.default_folder())


def intercept_disk(patch, verb, instead):
    """Each "read" or "write" of a spill file calls ``instead(move, fd, buffer, offset)``.

    ``move(fd, buffer, offset)`` is the system call. Both return the number of bytes moved. Of several buffers
    it gets the first, so the transfer is a short one.
    """
    name = {"read": "preadv", "write": "pwritev"}[verb]
    call = getattr(os, name)

    def move(fd, buffer, offset):
        return call(fd, [buffer], offset)

    patch.setattr(os, name, lambda fd, buffers, offset: instead(move, fd, buffers[0], offset))


def shorten_joined_transfers(patch, nbytes):
    """No system call moves more than this. Returns how many, by verb, were given several buffers."""
    together = {"read": 0, "write": 0}

    def shortened(verb, call):
        def move(fd, buffers, offset):
            together[verb] += len(buffers) > 1
            starts = itertools.accumulate(map(len, buffers), initial=0)
            return call(
                fd, [b[: nbytes - at] for b, at in zip(buffers, starts, strict=False) if at < nbytes], offset
            )

        return move

    patch.setattr(os, "preadv", shortened("read", os.preadv))
    patch.setattr(os, "pwritev", shortened("write", os.pwritev))
    return together


def before_disk(patch, verb, action):
    """``action()`` runs before each "read" or "write", on its thread. It may raise."""

    def act_and_move(move, *args):
        action()
        return move(*args)

    intercept_disk(patch, verb, act_and_move)


def fail_disk(patch, verb, error, *, after=0, background_only=False):
    """Every "read" or "write" raises ``error``, once ``after`` of them have worked."""
    working = iter(range(after))

    def fail():
        is_spared = background_only and threading.current_thread() is threading.main_thread()
        if not is_spared and next(working, None) is None:
            raise error

    before_disk(patch, verb, fail)


def make_disk_instant(manager):
    """Each transfer is over when it has been started."""
    manager._pager.ram.transfers.close()


def watch_disk_timing(patch):
    """Lists that grow: the sizes of reads that an op had to ask for, and of writes ahead of an eviction."""
    seen = SimpleNamespace(late_reads=[], early_writes=[])
    fetch, write_back_early = RamCache.fetch, RamCache.write_back_early

    def spy_on_fetch(self, block, *, read):
        seen.late_reads.append(block.size * (read and block.copy is not None))
        fetch(self, block, read=read)

    def spy_on_write(self, block):
        seen.early_writes.append(block.size)
        write_back_early(self, block)

    patch.setattr(RamCache, "fetch", spy_on_fetch)
    patch.setattr(RamCache, "write_back_early", spy_on_write)
    return seen


# The GPU

# Each wait that orders a copy: the function that asks for it, and some text of the line on which it does.
GPU_WAITS = [
    ("_upload", "wait_stream"),
    ("_upload", "hold_up"),
    ("_await_upload", "hold_up"),
    ("pin", "hold_up"),
    ("take_over", "wait_stream"),
    ("_download", "wait_stream"),
    ("_download", "hold_up"),
    ("_retire", "hold_up"),
    ("_copy", "synchronize"),
    ("copy_out", "synchronize"),
]


def is_in_gpu_wait(wait):
    """Whether this thread is inside one of ``GPU_WAITS``, through however many helpers."""
    (function, text), frame = wait, sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == function and text in linecache.getline(code.co_filename, frame.f_lineno):
            return True
        frame = frame.f_back
    return False


def start_download(manager, tensor):
    """Of a tensor of one block, which stays on the GPU."""
    manager._pager.move_everything()
    manager._pager.gpu.write_back(storage_of(tensor).blocks[0].frame)


def start_upload_and_leave_ram(manager, tensor):
    """A tensor of one block, which is on disk. Nothing waits for the upload."""
    pager, storage = manager._pager, storage_of(tensor)
    pager.ram.stage(storage.blocks[0])
    pager.gpu._prefetch(storage, storage.blocks)
    pager.ram.evict(storage.blocks[0])


def evict_from_gpu(manager, tensor):
    """A tensor of one block. It does not wait for the download."""
    manager._pager.gpu.evict(storage_of(tensor).blocks[0].frame)


def watch_gpu_timing(patch, manager):
    """Lists that grow: the sizes of uploads, and of reads into RAM, that an op had to ask for."""
    seen = SimpleNamespace(late_uploads=[], late_reads=[])
    gpu, ram = manager._pager.gpu, manager._pager.ram
    fill, fetch = gpu._fill, ram.fetch

    def spy_on_fill(frame, block):
        seen.late_uploads.append(block.size)
        fill(frame, block)

    def spy_on_fetch(block, read):
        seen.late_reads.append(block.size * read)
        fetch(block, read=read)

    patch.setattr(gpu, "_fill", spy_on_fill)
    patch.setattr(ram, "fetch", spy_on_fetch)
    return seen


# Files and commands


def instead_of_syncing_a_checkpoint(patch, action):
    """``action()`` runs when this rank has written its data."""
    patch.setattr(writing.DataFile, "sync", lambda self: action())


def read_manifest(checkpoint):
    data, trailer = (checkpoint / ".metadata").read_bytes(), manifest._TRAILER
    length, _, _ = trailer.unpack(data[-trailer.size :])
    return json.loads(data[-trailer.size - length : -trailer.size])


def write_manifest(checkpoint, tree):
    """With a checksum that fits, so that it is parsed."""
    path, trailer, text = checkpoint / ".metadata", manifest._TRAILER, json.dumps(tree).encode()
    _, _, magic = trailer.unpack(path.read_bytes()[-trailer.size :])
    path.write_bytes(text + trailer.pack(len(text), hashlib.sha256(text).digest(), magic))


def shard_names(index_path):
    """The files that loading a Hugging Face model would open."""
    return weights.shard_names(index_path)


def show_progress_at_once(patch):
    patch.setattr(_progress, "_SECONDS_UNTIL_SHOWN", 0)


def room_left_for_unmanaged(manager):
    return manager._pager.gpu.room.peak_unmanaged


def shorten_the_plans_measurements(patch):
    patch.setattr(importlib.import_module("torchspill.cli.speeds"), "SECONDS_OF_A_MEASUREMENT", 0.01)


def limit_checkpoint_chunks(patch, nbytes):
    patch.setattr("torchspill.checkpoint.save._CHUNK_BYTES", nbytes)


def limit_manifests(patch, nbytes):
    patch.setattr(manifest, "_MOST_BYTES", nbytes)


def let_checkpoints_save_code(patch):
    """Saving no longer checks that what it pickles would load."""
    patch.setattr("torchspill.checkpoint.trees.decode", lambda data: None)


def before_each_checkpoint_write(patch, action):
    append = writing.DataFile.append

    def after_the_action(*arguments):
        action()
        return append(*arguments)

    patch.setattr(writing.DataFile, "append", after_the_action)


def read_in_place(manager, path):
    """The tensors of a safetensors file, as a load has them before transformers sees them."""
    return weights.read_weights(path, weights.WeightFiles(manager._pager, in_place=True))


def pretend_file_system(patch, kind):
    patch.setattr("torchspill.memory.attach.weight_files.file_system_of", lambda path: kind)
