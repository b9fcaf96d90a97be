"""What PyTorch's recurrent layers expect of a device, in ops that autograd knows.

The last result of a fused cell is a workspace for a backward kernel, which is not needed here.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from wick._ops.registry import aten
from wick._torch_private import call_composite


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (hidden - new) * (input_keep + hidden_keep).sigmoid() + new, new


def _packed(name: str) -> Callable[..., Any]:
    """PyTorch's kernel reads the memory of the batch sizes without asking where they are."""

    def kernel(data: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
        return call_composite(aten(name), data, batch_sizes.cpu(), *rest)

    return kernel


KERNELS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    **{name: _packed(name) for name in ("lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data")},
}
