"""What a manager has done, as numbers."""

from dataclasses import dataclass, field, replace

from torchspill.memory.paged.lender import Lender
from torchspill.memory.stateful.blocks import Kind


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Sizes are in bytes. Counts run from the manager's creation."""

    #: The cap on each tier. None where there is none.
    budget_bytes: dict[str, int | None]
    #: The most that each tier has held, with pools, buffers in flight and padding.
    peak_bytes: dict[str, int]
    #: What each tier holds now, counted in the same way.
    used_bytes: dict[str, int]
    #: The paged tensors alive now, by kind: "parameter", "gradient", "activation" and so on.
    managed_bytes: dict[str, int]
    #: Held in memory now, by ``resident()``, a collective or a running op.
    pinned_bytes: int
    #: Managed, but outside the budget now, because an ordinary tensor or array shares the memory.
    shared_bytes: int
    #: The process's peak RSS since the manager was made, less ``peak_bytes["cpu"]``. It includes imports.
    overhead_bytes: int
    bytes_read: int
    bytes_written: int
    #: Copied to the GPU and from it.
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    #: The part of ``used_bytes["cpu"]`` that is pinned for those copies.
    page_locked_bytes: int = 0
    #: The same of what torch has allocated on the GPU, less ``peak_bytes["cuda"]``.
    gpu_overhead_bytes: int = 0
    #: How long compute has waited for the disk.
    stall_seconds: float
    #: The same by what it waited for, such as "parameter reads" or "gradient writes".
    stall_seconds_by_cause: dict[str, float] = field(default_factory=dict)
    #: Ops, or slices of ops, on paged tensors, and how many of them the schedule had foreseen.
    compute_steps: int
    compute_steps_foreseen: int
    spill_dir: str
    #: Whether the spill file bypasses the page cache.
    direct_io: bool


def collect_stats(pager: Lender) -> Stats:
    ram = pager.ram
    managed = dict.fromkeys((kind.value for kind in Kind), 0)
    for storage in () if pager.closed else pager.storages:
        managed[storage.label.kind.value] += pager.shared.counted_bytes(storage)
    managed[Kind.ACTIVATION.value] += 0 if pager.closed else pager.bundles.waiting_bytes
    shared = list(pager.shared)
    for in_place in () if pager.closed else pager.in_place.values():
        managed[Kind.ACTIVATION.value] += in_place.activation_bytes()
        shared += in_place.aliased_storages()
    stats = Stats(
        budget_bytes={ram.host.name: ram.limit, ram.disk.name: ram.disk.budget},
        peak_bytes={tier.name: tier.peak_bytes for tier in (ram.host, ram.disk)},
        used_bytes={tier.name: tier.used_bytes for tier in (ram.host, ram.disk)},
        managed_bytes=managed,
        pinned_bytes=pager.pinned_bytes,
        shared_bytes=0 if pager.closed else sum(map(pager.shared.counted_bytes, shared)),
        overhead_bytes=max(pager.allocator.peaks.total - ram.host.peak_bytes, 0),
        bytes_read=ram.transfers.bytes_read,
        bytes_written=ram.transfers.bytes_written,
        stall_seconds=ram.transfers.stall_seconds,
        stall_seconds_by_cause=dict(ram.transfers.history.stall_seconds),
        compute_steps=pager.forecast.steps_seen,
        compute_steps_foreseen=pager.forecast.steps_foreseen,
        spill_dir=str(ram.disk.folder),
        direct_io=ram.disk.direct,
    )
    if (gpu := pager.gpu) is None or ram.pinned is None:
        return stats
    return replace(
        stats,
        budget_bytes={"cuda": gpu.room.limit, **stats.budget_bytes},
        peak_bytes={"cuda": gpu.room.peak_bytes, **stats.peak_bytes},
        used_bytes={"cuda": gpu.room.used_bytes, **stats.used_bytes},
        bytes_uploaded=gpu.bytes_uploaded,
        bytes_downloaded=gpu.bytes_downloaded,
        page_locked_bytes=ram.pinned.locked_bytes,
        gpu_overhead_bytes=max(gpu.room.peaks.total - gpu.room.peak_bytes, 0),
    )
