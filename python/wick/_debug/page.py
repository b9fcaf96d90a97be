"""A profile as one HTML page. It has no script and loads nothing, and every name in it is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from wick._debug.advice import Advice
from wick._debug.profiler import Kernel, Program

_WIDTH = 1100
_ROW = 22
_MOST_PROGRAMS = 8
_MOST_BARS = 5000
_COLOURS = {
    "matmul": "#3b78b8",
    "conv": "#2f9168",
    "attention": "#8d5fc0",
    "loop": "#d4852a",
    "other": "#7d8590",
}

_STYLE = """
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif; }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; }
.scroll { max-height: 26em; overflow: auto; border: 1px solid #8884; border-radius: 4px; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 8px; text-align: right; white-space: nowrap; }
th { position: sticky; top: 0; background: Canvas; }
th:last-child, td:last-child { text-align: left; white-space: normal; width: 100%; }
tr:nth-child(even) { background: #8881; }
svg { display: block; width: 100%; font-size: 12px; } text { fill: currentColor; }
rect:hover { stroke: currentColor; } path { fill: none; stroke: #888a; }
summary { cursor: pointer; font-weight: 600; margin: .6em 0; }
"""


def _colour(kernel: Kernel) -> str:
    return next(
        (colour for kind, colour in _COLOURS.items() if kernel.name.startswith(kind)), _COLOURS["other"]
    )


def _svg(height: float, shapes: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height:.0f}">{"".join(shapes)}</svg>'


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str) -> str:
    place = f'x="{x:.2f}" y="{y:.2f}" width="{max(width, 0.3):.2f}" height="{max(height, 0.3):.2f}"'
    return f'<rect {place} fill="{colour}"><title>{escape(tip)}</title></rect>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _tip(kernel: Kernel, seconds: float) -> str:
    source = kernel.source
    return f"{kernel.name}\n{1e3 * seconds:.3f} ms\n{source}  {source.code}\n{source.module}"


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _table(rows: list[list[str]]) -> str:
    body = _row("th", rows[0]) + "".join(_row("td", row) for row in rows[1:])
    return f'<h2>By {escape(rows[0][-1].lower())}</h2><div class="scroll"><table>{body}</table></div>'


def _timeline(programs: Sequence[Program]) -> str:
    bars = sorted(
        (
            (start, end, kernel)
            for program in programs
            for run in program.runs
            for kernel, start, end in zip(program.kernels, run, run[1:], strict=False)
        ),
        key=lambda bar: bar[0],
    )
    shown = bars[:_MOST_BARS]
    origin, span = shown[0][0], max(shown[-1][1] - shown[0][0], 1)
    boxes = [
        _box(
            (start - origin) / span * _WIDTH,
            0,
            (end - start) / span * _WIDTH,
            40,
            _colour(k),
            _tip(k, (end - start) / 1e9),
        )
        for start, end, k in shown
    ]
    ticks = [
        _text(
            _WIDTH * quarter / 4,
            56,
            f"{span * quarter / 4e6:.2f} ms",
            {0: "start", 4: "end"}.get(quarter, "middle"),
        )
        for quarter in range(5)
    ]
    legend = " ".join(f'<span style="color:{colour}">■</span> {kind}' for kind, colour in _COLOURS.items())
    cut = f" These are the first {len(shown):,} of {len(bars):,} calls." if len(shown) < len(bars) else ""
    words = f"{legend}. Gaps are Python, fallbacks and compiling.{cut}"
    return f"<h2>Timeline</h2><p>{words}</p>{_svg(62, boxes + ticks)}"


def _graph(program: Program) -> str:
    """The kernels in the order that they run, with an arc from each to those that read its result."""
    left, longest = 110, max(kernel.seconds for kernel in program.kernels) or 1
    shapes = []
    for first, second in program.edges:
        top, bottom = (first + 0.5) * _ROW, (second + 0.5) * _ROW
        reach = left - min(left, 10 + 6 * (second - first))
        shapes.append(f'<path d="M{left},{top} C{reach},{top} {reach},{bottom} {left},{bottom}"/>')
    for row, kernel in enumerate(program.kernels):
        y, seconds = row * _ROW, kernel.seconds / kernel.calls
        shapes += [
            _box(
                left,
                y + 3,
                6 + 90 * kernel.seconds / longest,
                _ROW - 6,
                _colour(kernel),
                _tip(kernel, seconds),
            ),
            _text(left + 165, y + 15, f"{1e3 * seconds:.3f} ms", "end"),
            _text(left + 180, y + 15, kernel.name[:80]),
            _text(_WIDTH - 8, y + 15, (kernel.source.module or str(kernel.source))[-45:], "end"),
        ]
    return f'<h3>Fused graph</h3><div class="scroll">{_svg(_ROW * len(program.kernels), shapes)}</div>'


def _memory_plan(program: Program) -> str:
    height, step = 200, _WIDTH / len(program.kernels)
    total = max((offset + size for offset, size, _, _ in program.buffers), default=0)
    if total == 0:
        return "<h3>Memory plan</h3><p>It needs no temporaries.</p>"
    boxes = (
        _box(
            first * step,
            height * (1 - (offset + size) / total),
            (last + 1 - first) * step - min(1, step / 4),
            height * size / total - 0.5,
            _colour(program.kernels[first]),
            f"{size:,} bytes, from {program.kernels[first].name}",
        )
        for offset, size, first, last in program.buffers
    )
    words = (
        f"{total / 2**20:.2f} MiB of temporaries. Kernels run from left to right, and addresses rise upwards."
    )
    return f'<h3>Memory plan</h3><p>{words}</p><div class="scroll">{_svg(height, boxes)}</div>'


def render(
    headline: str, advice: Iterable[Advice], tables: Iterable[list[list[str]]], programs: Sequence[Program]
) -> str:
    programs = [program for program in programs if program.kernels]
    parts = [f"<h1>Wick profile</h1><p>{escape(headline)}</p>"]
    parts += ["<ul>", *(f"<li>{escape(str(piece))}</li>" for piece in advice), "</ul>"]
    parts.append(_timeline(programs) if programs else "")
    parts += map(_table, tables)
    slowest = sorted(programs, key=lambda program: -sum(kernel.seconds for kernel in program.kernels))
    parts.append(
        f"<h2>Programs ({min(len(programs), _MOST_PROGRAMS)} of {len(programs)}, the slowest first)</h2>"
    )
    for rank, program in enumerate(slowest[:_MOST_PROGRAMS]):
        seconds = sum(kernel.seconds for kernel in program.kernels)
        title = f"{len(program.kernels)} kernels × {len(program.runs)}: {1e3 * seconds:.2f} ms"
        pictures = _graph(program) + _memory_plan(program)
        parts.append(f"<details{' open' * (rank == 0)}><summary>{title}</summary>{pictures}</details>")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Wick profile</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width">'
        f"<style>{_STYLE}</style><body>{''.join(parts)}</html>\n"
    )
