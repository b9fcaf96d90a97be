"""A loop over the first dimension. Wick's compiles are short, so the loop is simply unrolled."""

from collections.abc import Callable
from typing import Any

import torch

from wick._torch_private import tree_leaves, tree_map


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: object = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Threads a carry through `fn(carry, x) -> (carry, y)`, and returns the last one and the stacked ys.

    `fn` works on copies, so it may write to its arguments.
    """
    lengths = {len(leaf) for leaf in tree_leaves(xs)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"the tensors of `xs` must have one leading size above 0, but have {sorted(lengths)}"
        )
    carry, ys = init, []
    for index in range(lengths.pop()):
        x = tree_map(lambda leaf, index=index: leaf[index].clone(), xs)
        carry, y = fn(tree_map(torch.clone, carry), x)
        ys.append(y)
    return carry, tree_map(lambda *steps: None if steps[0] is None else torch.stack(steps), *ys)
