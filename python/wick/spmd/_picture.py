"""A sharding as text: a grid of tiles, each with the devices that hold it."""

import itertools
import math
from collections.abc import Sequence

from wick.spmd._sharding import Sharding

_MOST_NAMED = 8


def draw(sharding: Sharding, shape: Sequence[int]) -> str:
    """Two dimensions make a grid: the last two that are split, if there are as many. The others repeat it."""
    rank = len(shape)
    shown = sorted(sorted(range(rank), key=lambda dim: (sharding.tiles[dim] > 1, dim))[-2:])
    columns = sharding.tiles[shown[-1]] if shown else 1
    per_grid = math.prod(sharding.tiles[dim] for dim in shown)
    places = list(itertools.product(*map(range, sharding.tiles)))
    order = sorted(
        range(len(places)), key=lambda tile: [at for dim, at in enumerate(places[tile]) if dim not in shown]
    )
    cells = [_cell(sharding, shape, tile) for tile in order]
    width = max(len(line) for cell in cells for line in cell) + 2

    def rule(left: str, middle: str, right: str) -> str:
        return left + middle.join(["─" * width] * columns) + right

    lines = [f"{list(shape)} as {sharding}" if len(sharding.devices) <= 4 * _MOST_NAMED else str(list(shape))]
    for start in range(0, len(cells), columns):
        lines.append(rule("├", "┼", "┤") if start % per_grid else rule("┌", "┬", "┐"))
        for texts in zip(*cells[start : start + columns], strict=True):
            lines.append("│" + "│".join(text.center(width) for text in texts) + "│")
        if (start + columns) % per_grid == 0:
            lines.append(rule("└", "┴", "┘"))
    return "\n".join(lines)


def _cell(sharding: Sharding, shape: Sequence[int], tile: int) -> tuple[str, str]:
    holders = sharding.devices[tile * sharding.replicas : (tile + 1) * sharding.replicas]
    names = list(map(str, holders))
    if len(names) > _MOST_NAMED:
        names[2:-1] = ["…"]
    parts = sharding.indices(shape, holders[0])
    spans = (
        f"{part.start}:{part.stop}" if count > 1 else ":"
        for part, count in zip(parts, sharding.tiles, strict=True)
    )
    return f"device{'s' * (len(holders) > 1)} {', '.join(names)}", f"[{', '.join(spans)}]"
