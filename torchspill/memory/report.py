"""What a manager has done, as numbers and as text."""

from dataclasses import dataclass, replace

from torchspill._sizes import format_size
from torchspill.memory.pager import Pager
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
    #: The highest RSS beyond the managed bytes, imports included, sampled between ops since ``manage``.
    overhead_bytes: int
    bytes_read: int
    bytes_written: int
    #: Copied to the GPU and from it.
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    #: The part of ``used_bytes["cpu"]`` that is pinned for those copies.
    page_locked_bytes: int = 0
    #: The most that unmanaged tensors have been seen to take on the GPU.
    gpu_overhead_bytes: int = 0
    #: How long compute has waited for the disk.
    stall_seconds: float
    #: Ops, or slices of ops, on paged tensors, and how many of them the schedule had foreseen.
    compute_steps: int
    compute_steps_foreseen: int
    spill_dir: str
    #: Whether the spill file bypasses the page cache.
    direct_io: bool


def collect_stats(pager: Pager) -> Stats:
    mover = pager.mover
    managed = dict.fromkeys((kind.value for kind in Kind), 0)
    for storage in () if pager.closed else pager.storages:
        managed[storage.label.kind.value] += storage.nbytes
    stats = Stats(
        budget_bytes={mover.host.name: mover.limit, mover.disk.name: mover.disk.budget},
        peak_bytes={tier.name: tier.peak_bytes for tier in (mover.host, mover.disk)},
        used_bytes={tier.name: tier.used_bytes for tier in (mover.host, mover.disk)},
        managed_bytes=managed,
        pinned_bytes=pager.pinned_bytes,
        shared_bytes=0 if pager.closed else sum(storage.nbytes for storage in pager.shared),
        overhead_bytes=pager.allocator.peak_unmanaged,
        bytes_read=mover.transfers.bytes_read,
        bytes_written=mover.transfers.bytes_written,
        stall_seconds=mover.transfers.stall_seconds,
        compute_steps=pager.forecast.steps_seen,
        compute_steps_foreseen=pager.forecast.steps_foreseen,
        spill_dir=str(mover.disk.folder),
        direct_io=mover.disk.direct,
    )
    if (gpu := pager.gpu) is None or mover.pinned is None:
        return stats
    return replace(
        stats,
        budget_bytes={"cuda": gpu.room.limit, **stats.budget_bytes},
        peak_bytes={"cuda": gpu.room.peak_bytes, **stats.peak_bytes},
        used_bytes={"cuda": gpu.room.used_bytes, **stats.used_bytes},
        bytes_uploaded=gpu.bytes_uploaded,
        bytes_downloaded=gpu.bytes_downloaded,
        page_locked_bytes=mover.pinned.nbytes,
        gpu_overhead_bytes=gpu.room.peak_unmanaged,
    )


def format_report(stats: Stats) -> str:
    def peak(tier: str) -> str:
        budget = stats.budget_bytes[tier]
        within = "" if budget is None else f" of a {format_size(budget)} budget"
        return f"peak {format_size(stats.peak_bytes[tier])}{within}"

    kinds = ", ".join(f"{kind} {format_size(size)}" for kind, size in stats.managed_bytes.items() if size)
    rows = {"managed": kinds or "nothing"}
    if "cuda" in stats.peak_bytes:
        up, down = format_size(stats.bytes_uploaded), format_size(stats.bytes_downloaded)
        rows["GPU"] = f"{peak('cuda')}, beside {format_size(stats.gpu_overhead_bytes)} that is not managed"
        rows["link"] = f"up {up}, down {down}, through {format_size(stats.page_locked_bytes)} of pinned RAM"
    rows |= {
        "RAM": peak("cpu"),
        "overhead": f"{format_size(stats.overhead_bytes)} beyond that (imports, and the running layer)",
        "disk": f"{peak('disk')} in {stats.spill_dir} ({'direct' if stats.direct_io else 'buffered'} I/O)",
        "traffic": f"read {format_size(stats.bytes_read)}, written {format_size(stats.bytes_written)}",
        "waiting": f"{stats.stall_seconds:.1f} s for the disk",
        "schedule": f"{stats.compute_steps_foreseen:,} of {stats.compute_steps:,} compute steps foreseen",
    }
    if stats.shared_bytes:
        rows["not paged"] = f"{format_size(stats.shared_bytes)}, shared with ordinary tensors or arrays"
    return "\n".join(["torchspill", *(f"  {name:<10}{text}" for name, text in rows.items())])
