"""Wick's own decompositions for traces, in which lengths stay variables and checks are data."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from wick import _torch_private as private
from wick._compile import fakes, nodes
from wick._ops import recurrent_layers
from wick._ops.composites import COMPOSITES
from wick._ops.registry import aten

_lasting = ExitStack()


@contextmanager
def replaced() -> Iterator[None]:
    """For `torch.export` and `run_decompositions`."""
    with ExitStack() as stack, warnings.catch_warnings():
        # A layer lists its weights anew whenever they are swapped, as they are for fake ones.
        warnings.filterwarnings("ignore", r"The tensor attributes? (\S*\._flat_weights\[\d+\],? )+w(as|ere) ")
        for name, function in COMPOSITES.items():
            stack.enter_context(private.decompositions_replaced(aten(name), partial(partial, function)))
        yield


def replace_for(backend: Callable[..., Any]) -> None:
    """From now on, since Dynamo has traced an op before a backend sees it."""

    def unroll(decomposition: Callable[..., Any], *arguments: Any) -> Any:
        private.break_graph_unless_rnn_allowed("Wick has no kernel for this call of a recurrent layer")
        return decomposition(*arguments)

    def replace(name: str, decomposition: Callable[..., Any]) -> Callable[..., Any]:
        otherwise = partial(unroll, decomposition) if name in recurrent_layers.COMPOSITES else decomposition
        own = partial(COMPOSITES[name], otherwise)

        def choose(*args: Any, **kwargs: Any) -> Any:
            if not fakes.is_tracing_for(backend):
                return decomposition(*args, **kwargs)
            # A GPU's programs have no kernels for Wick's own ops.
            return (otherwise if any(x.is_cuda for x in nodes.tensors_in(args)) else own)(*args, **kwargs)

        return choose

    for name in COMPOSITES:
        _lasting.enter_context(private.decompositions_replaced(aten(name), partial(replace, name)))
    private.allow_rnn_if(lambda: fakes.is_tracing_for(backend))
