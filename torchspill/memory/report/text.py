"""What a manager has done, for people."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torchspill._sizes import format_size
from torchspill.memory.pager.file_pager import FilePager
from torchspill.memory.report.advice import Habits, advice
from torchspill.memory.report.stats import Stats

_CAUSES_SHOWN = 3


def format_report(stats: Stats, habits: Habits, pager: FilePager) -> str:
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
        "waiting": _waiting(stats, habits),
        "schedule": f"{stats.compute_steps_foreseen:,} of {stats.compute_steps:,} compute steps foreseen",
    }
    is_rereading = pager.files and pager.is_spilling()
    if not (stats.bytes_written or stats.bytes_downloaded or is_rereading):
        rows["schedule"] = "none is needed while everything fits"
    if stats.shared_bytes:
        rows["not paged"] = f"{format_size(stats.shared_bytes)}, shared with ordinary tensors or arrays"
    lines = [*rows.items(), *(("weights", text) for text in _weights(pager.files))]
    lines += [("try", text) for text in advice(stats, habits, pager.bytes_in_files())]
    return "\n".join(["torchspill", *(f"  {name:<10}{text}" for name, text in lines)])


def _weights(files: Mapping[Path, str | None]) -> Iterator[str]:
    for reason in dict.fromkeys(files.values()):
        first, *others = (path for path in files if files[path] == reason)
        named = f"{first} and {len(others)} more" if others else str(first)
        yield f"read in place from {named}" if reason is None else f"copied from {named}: {reason}"


def _waiting(stats: Stats, habits: Habits) -> str:
    text = f"{stats.stall_seconds:.1f} s for the disk"
    if habits.seconds.stalled:
        text += f" ({habits.seconds.stalled / habits.seconds.whole:.0%} of the loop's time)"
    causes = sorted(stats.stall_seconds_by_cause.items(), key=lambda cause: -cause[1])[:_CAUSES_SHOWN]
    shares = ", ".join(f"{seconds / stats.stall_seconds:.0%} {cause}" for cause, seconds in causes if seconds)
    return f"{text}: {shares}" if shares else text
