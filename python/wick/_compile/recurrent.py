"""Keeps LSTM, GRU and RNN layers whole while they are traced, so that their length stays a variable."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from wick import _torch_private as private
from wick._ops import recurrent_layers
from wick._ops.registry import aten
from wick._ops.rules.products.recurrent import GATE_COUNTS

_lasting = ExitStack()


def _replace(stack: ExitStack, run_whole: Callable[..., Any]) -> None:
    """`run_whole(kind, *arguments)` goes ahead of PyTorch's decompositions, and gives None to pass."""

    def ahead_of(kind: str, decomposition: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: run_whole(kind, *arguments) or decomposition(*arguments)

    for kind in GATE_COUNTS:
        stack.enter_context(private.decompositions_replaced(aten(f"{kind}.input"), partial(ahead_of, kind)))


@contextmanager
def kept_whole() -> Iterator[None]:
    """For `torch.export` and `run_decompositions`. The layers of such a trace have no gradient."""
    with ExitStack() as stack, warnings.catch_warnings():
        # A layer lists its weights anew whenever they are swapped, as they are for fake ones.
        warnings.filterwarnings("ignore", r"The tensor attributes? (\S*\._flat_weights\[\d+\],? )+w(as|ere) ")
        _replace(stack, partial(recurrent_layers.run_whole, drops_gradients=True))
        yield


def keep_whole_if(is_for_wick: Callable[[], bool]) -> None:
    """From now on, in calls that need no gradient. Dynamo has traced a layer before a backend sees it."""
    _replace(_lasting, lambda *call: recurrent_layers.run_whole(*call) if is_for_wick() else None)
