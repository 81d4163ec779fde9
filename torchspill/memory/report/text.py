"""What a manager has done, for people."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torchspill import _libc
from torchspill import _torch as private
from torchspill._sizes import MIB, format_size
from torchspill.memory.paged.lender import Lender
from torchspill.memory.report.advice import Habits, advice
from torchspill.memory.report.overhead import Cause, Models, causes_of
from torchspill.memory.report.stats import Stats

_CAUSES_SHOWN = 3
# A part of the overhead is named if it is this large, and gets advice if it is also this share of the peak.
_NOTABLE_BYTES, _NOTABLE_SHARE = 32 * MIB, 0.1


def format_report(stats: Stats, habits: Habits, pager: Lender, models: Models) -> str:
    def peak(tier: str) -> str:
        budget = stats.budget_bytes[tier]
        within = "" if budget is None else f" of a {format_size(budget)} budget"
        return f"peak {format_size(stats.peak_bytes[tier])}{within}"

    kinds = ", ".join(f"{kind} {format_size(size)}" for kind, size in stats.managed_bytes.items() if size)
    rows, remedies = {"managed": kinds or "nothing"}, list[str]()

    def overhead(tier: str, nbytes: int, whole: str, causes: list[Cause]) -> str:
        total = stats.peak_bytes[tier] + nbytes
        remedies.extend(
            c.remedy for c in causes if c.remedy and c.nbytes >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * total)
        )
        parts = (f"\n{'':<14}{format_size(c.nbytes)}: {c.what}" for c in causes if c.nbytes >= _NOTABLE_BYTES)
        return f"{format_size(nbytes)} beyond that, so {whole} peaked at {format_size(total)}{''.join(parts)}"

    if (gpu := pager.gpu) is not None:
        up, down = format_size(stats.bytes_uploaded), format_size(stats.bytes_downloaded)
        at_rest = 0 if pager.closed else gpu.gpu.usage().now - stats.used_bytes["cuda"]
        causes = causes_of(stats.gpu_overhead_bytes, at_rest, gpu.gpu.device, pager, models)
        rows["GPU"] = f"{peak('cuda')}, and {overhead('cuda', stats.gpu_overhead_bytes, 'torch', causes)}"
        rows["link"] = f"up {up}, down {down}, through {format_size(stats.page_locked_bytes)} of pinned RAM"
    pager.allocator.trim()  # What it keeps idle belongs to the peak that has passed.
    at_rest = max(sum(_libc.resident_bytes()) - stats.used_bytes["cpu"], 0)
    causes = causes_of(stats.overhead_bytes, at_rest, private.CPU, pager, models)
    rows |= {"RAM": peak("cpu"), "overhead": overhead("cpu", stats.overhead_bytes, "RSS", causes)}
    if (peaks := pager.allocator.peaks).earlier > peaks.total + _NOTABLE_BYTES:
        rows["earlier"] = (
            f"RSS had peaked at {format_size(peaks.earlier)}, which hides any spike inside an op"
        )
    traffic = f"read {format_size(stats.bytes_read)}, written {format_size(stats.bytes_written)}"
    if a_day := habits.bytes_written_a_day(stats):
        traffic += f" (the loop writes {format_size(a_day)} a day)"
    rows |= {
        "disk": f"{peak('disk')} in {stats.spill_dir} ({'direct' if stats.direct_io else 'buffered'} I/O)",
        "traffic": traffic,
        "waiting": _waiting(stats, habits),
        "schedule": f"{stats.compute_steps_foreseen:,} of {stats.compute_steps:,} compute steps foreseen",
    }
    is_rereading = pager.files and pager.is_spilling()
    if not (stats.bytes_written or stats.bytes_downloaded or is_rereading):
        rows["schedule"] = "none is needed while everything fits"
    if stats.shared_bytes:
        rows["not paged"] = f"{format_size(stats.shared_bytes)}, shared with ordinary tensors or arrays"
    lines = [
        *rows.items(),
        *(("not paged", text) for text in _unpaged(models)),
        *(("weights", text) for text in _weights(pager.files)),
    ]
    lines += [("try", text) for text in dict.fromkeys([*remedies, *advice(stats, habits, pager)])]
    return "\n".join(["torchspill", *(f"  {name:<10}{text}" for name, text in lines)])


def _unpaged(models: Models) -> Iterator[str]:
    for reason in dict.fromkeys(why for *_, why in models.unpaged):
        (first, *others), sizes = zip(
            *((name, nbytes) for name, nbytes, why in models.unpaged if why == reason), strict=True
        )
        named = f"{first!r} and {len(others)} more" if others else repr(first)
        yield f"{format_size(sum(sizes))} in {named}: {reason}"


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
