"""The standings as a chart in SVG: a bar for each workload and mode, on a logarithmic axis."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from bench.standings import Standing, means
from bench.workloads import WORKLOADS

COLOURS = {"default": "#8fb4d9", "frozen": "#1f5c99", "loaded": "#3d9970", "training": "#d9822b"}
WIDTH, TOP, BAR, ROW = 860, 56, 11, 39
EVEN, DOUBLING = 400, 190  # where a ratio of 1 lies, and how far on twice that
TICKS = (0.75, 1, 1.25, 1.5, 2, 3, 4)


def _place(ratio: float) -> float:
    return EVEN + DOUBLING * math.log2(min(max(ratio, 0.7), 4.2))


def _text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _row(top: float, bars: Sequence[Standing]) -> Iterator[str]:
    yield _text(
        _place(0) - 8, top + ROW / 2 + 4, WORKLOADS[bars[0].workload].title.partition(", 4 layers")[0], "end"
    )
    for number, bar in enumerate(bars):
        y = top + (ROW - BAR * len(bars)) / 2 + BAR * number
        left, right = sorted((_place(1), _place(bar.ratio)))
        yield _box(left, y, right - left, BAR - 1, COLOURS[bar.mode])
        yield _text(right + 4, y + BAR - 2, f"{bar.ratio:.2f} {bar.peer}", size=10)


def as_svg(standings: Sequence[Standing]) -> str:
    names = list(dict.fromkeys(each.workload for each in standings))
    height = TOP + ROW * len(names) + 12
    parts = [_box(0, 0, WIDTH, height, "white"), _text(12, 22, "Speed-up over the fastest peer", size=15)]
    for number, (mode, mean) in enumerate(means(standings).items()):
        x = EVEN - 160 + 155 * number
        parts += [_box(x, 12, BAR, BAR, COLOURS[mode]), _text(x + 16, 22, f"{mode}, mean {mean:.2f}×")]
    for tick in TICKS:
        parts.append(_box(_place(tick), TOP - 4, 1, height - TOP, "#444" if tick == 1 else "#ddd"))
        parts.append(_text(_place(tick), TOP - 9, f"{tick:g}×", "middle"))
    for number, name in enumerate(names):
        parts += _row(TOP + ROW * number, [each for each in standings if each.workload == name])
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
