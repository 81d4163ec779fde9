"""Draws step time and bytes written, against the budget and against the tokens in a step."""

from typing import NamedTuple

from matplotlib import pyplot


class Point(NamedTuple):
    x: int
    plain_seconds: float
    paged_seconds: float
    disk_seconds: float
    floor_seconds: float
    gigabytes_written: float


def draw(panels, path):
    """``panels`` maps the label of each x axis to its points."""
    figure, axes = pyplot.subplots(
        2, len(panels), figsize=(9, 5.5), sharex="col", height_ratios=(2, 1), layout="constrained"
    )
    for (label, points), (times, writes) in zip(panels.items(), axes.T, strict=True):
        x, plain, paged, disk, floor, written = zip(*points, strict=True)
        times.plot(x, paged, "o-", color="tab:blue", label="torchspill")
        times.plot(x, plain, "s-", color="tab:gray", label="Plain PyTorch, in memory")
        times.plot(x, floor, "--", color="black", label="Floor: compute and transfers overlap")
        times.plot(x, disk, "^:", color="tab:orange", label="Bytes moved over the disk's speed")
        times.set(ylabel="Seconds a step", ylim=(0, 1.08 * max(*paged, *plain)))
        writes.plot(x, written, "o-", color="tab:red")
        writes.set(xlabel=label, ylabel="GB written a step", xscale="log", ylim=(0, 1.15 * max(written)))
        writes.set_xticks(x, [f"{value:,}" for value in x])
        writes.minorticks_off()
        for panel in (times, writes):
            panel.grid(alpha=0.3)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
