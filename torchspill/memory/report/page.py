"""Draws a step's timeline as one HTML page, with no script and nothing to fetch."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator

from torchspill._sizes import format_size
from torchspill.memory.pager.timeline import Recording, Sample
from torchspill.memory.stateful.blocks import Kind
from torchspill.memory.tiers.history import Interval

_TIERS = {"cuda": "GPU", "cpu": "RAM", "disk": "Disk"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {
    Kind.PARAMETER.value: "#0072b2",
    Kind.BUFFER.value: "#56b4e9",
    Kind.OPTIMIZER_STATE.value: "#009e73",
    Kind.GRADIENT.value: "#e69f00",
    Kind.ACTIVATION.value: "#cc79a7",
    Kind.TEMPORARY.value: "#999999",
}
_WIDTH, _LEFT, _PLOT_WIDTH, _PANEL_HEIGHT, _LANE_HEIGHT, _GAP = 1000, 90, 890, 130, 20, 30
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 1000px; margin: 1.5em auto; padding: 0 1em; color: #222 }
h1 { font-size: 1.3em } pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }
svg { width: 100% } svg text { font-size: 13px; fill: #222 } .right { text-anchor: end }
.key { white-space: nowrap; margin-right: 1em } .key i { display: inline-block; width: .8em; height: .8em }
"""


def timeline_page(step: Recording, report: str) -> str:
    chart = _Chart(step.samples)
    for tier in step.samples[-1].limits:
        chart.add_tier(tier)
    for verb in ("read", "write"):
        chart.add_lane(f"Disk {verb}s", (each for each in step.transfers if each.cargo.verb == verb))
    if "cuda" in step.samples[-1].limits:
        chart.add_link("Uploads", [sample.uploaded for sample in step.samples])
        chart.add_link("Downloads", [sample.downloaded for sample in step.samples])
    chart.add_lane("Stalls", step.stalls)
    chart.add_axis()
    waited = sum(stall.ended - stall.began for stall in step.stalls)
    keys = (
        f'<span class="key"><i style="background: {c}"></i> {kind}</span>' for kind, c in _COLOURS.items()
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>torchspill timeline</title>
<style>{_STYLE}</style>
<h1>One step: {chart.seconds:.3g} s, of which compute waited {waited:.2g} s for the disk</h1>
<p>{" ".join(keys)}</p>
<svg viewBox="0 0 {_WIDTH} {chart.top}" role="img" aria-label="Memory by tier and kind, transfers and stalls">
{chart.drawing()}
</svg>
<p>Hover over a transfer or a stall to see its tensor. For the whole run:</p>
<pre>{html.escape(report)}</pre>
</html>
"""


class _Chart:
    """Panels, one below another, on one time axis."""

    def __init__(self, samples: list[Sample]) -> None:
        self.top = 0
        self.seconds = max(samples[-1].time - samples[0].time, 1e-6)
        self._samples = samples
        self._parts: list[str] = []

    def drawing(self) -> str:
        return "\n".join(self._parts)

    def add_tier(self, tier: str) -> None:
        samples, limit = self._samples, self._samples[-1].limits[tier]
        peak = max(sum(sample.held[tier, kind] for kind in Kind) for sample in samples)
        shows_limit = limit is not None and limit <= 2 * peak  # A far larger one would flatten the rest.
        most, bottom = max(peak, (limit or 0) * shows_limit, 1), self.top + _GAP + _PANEL_HEIGHT

        def y_of(nbytes: int) -> float:
            return bottom - nbytes / most * _PANEL_HEIGHT

        budget = "" if limit is None else f" of a {format_size(limit)} budget"
        self._text(_LEFT, self.top + _GAP - 8, f"{_TIERS[tier]}: up to {format_size(peak)}{budget}")
        self._box(_LEFT, bottom - _PANEL_HEIGHT, _PLOT_WIDTH, _PANEL_HEIGHT, "#f4f4f4")
        lower = [0] * len(samples)
        for name, colour in _COLOURS.items():
            upper = [
                below + sample.held[tier, Kind(name)] for below, sample in zip(lower, samples, strict=True)
            ]
            if upper != lower:
                outline = [*zip(samples, upper, strict=True), *reversed([*zip(samples, lower, strict=True)])]
                points = " ".join(f"{self._x_of(s.time):.1f},{y_of(nbytes):.1f}" for s, nbytes in outline)
                self._parts.append(
                    f'<polygon points="{points}" fill="{colour}"><title>{name}</title></polygon>'
                )
            lower = upper
        if limit is not None and shows_limit:
            self._parts.append(
                f'<path d="M{_LEFT} {y_of(limit):.1f}h{_PLOT_WIDTH}" stroke="#c00" stroke-dasharray="6 3">'
                "<title>The budget</title></path>"
            )
        self._text(_LEFT - 6, bottom - _PANEL_HEIGHT + 10, format_size(most), right=True)
        self._text(_LEFT - 6, bottom, "0", right=True)
        self.top = bottom + 6

    def add_lane(self, title: str, intervals: Iterable[Interval]) -> None:
        top = self._begin_lane(title)
        for began, ended, (verb, kind, name, nbytes) in intervals:
            hint = f"{verb} {kind} {name!r}, {format_size(nbytes)}: {(ended - began) * 1e3:.2f} ms"
            self._bar(began, ended, top, _LANE_HEIGHT, _COLOURS[kind], hint)

    def add_link(self, title: str, totals: list[int]) -> None:
        """The host does not learn when a copy on the GPU ran, so this shows what was queued."""
        top, amounts = (
            self._begin_lane(title),
            [after - before for before, after in itertools.pairwise(totals)],
        )
        for (first, last), nbytes in zip(itertools.pairwise(self._samples), amounts, strict=True):
            if nbytes:
                height = _LANE_HEIGHT * nbytes / max(amounts)
                hint = f"{format_size(nbytes)} queued"
                self._bar(first.time, last.time, top + _LANE_HEIGHT - height, height, "#555", hint)

    def add_axis(self) -> None:
        for seconds in _ticks(self.seconds):
            x = self._x_of(self._samples[0].time + seconds)
            self._box(x, self.top + 2, 1, 5, "#222")
            self._text(x - 4, self.top + 22, f"{seconds:.4g} s")
        self.top += _GAP

    def _begin_lane(self, title: str) -> int:
        top = self.top + 6
        self.top = top + _LANE_HEIGHT
        self._text(_LEFT - 6, top + 15, title, right=True)
        self._box(_LEFT, top, _PLOT_WIDTH, _LANE_HEIGHT, "#f4f4f4")
        return top

    def _x_of(self, time: float) -> float:
        return _LEFT + _PLOT_WIDTH * min(max((time - self._samples[0].time) / self.seconds, 0), 1)

    def _bar(self, began: float, ended: float, top: float, height: float, colour: str, hint: str) -> None:
        left = self._x_of(began)
        self._box(left, top, max(self._x_of(ended) - left, 0.2), height, colour, hint)

    def _box(self, x: float, y: float, width: float, height: float, colour: str, hint: str = "") -> None:
        title = f"<title>{html.escape(hint)}</title>" if hint else ""
        place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
        self._parts.append(f'<rect {place} fill="{colour}">{title}</rect>')

    def _text(self, x: float, y: float, text: str, right: bool = False) -> None:
        align = ' class="right"' if right else ""
        self._parts.append(f'<text x="{x:.1f}" y="{y:.1f}"{align}>{html.escape(text)}</text>')


def _ticks(seconds: float) -> Iterator[float]:
    power = 10.0 ** math.floor(math.log10(seconds / 10))
    step = next(power * factor for factor in (1, 2, 5, 10) if seconds / (power * factor) <= 10)
    return (index * step for index in range(math.ceil(0.98 * seconds / step)))
