"""The fused recurrent cells that PyTorch expects of every device but the CPU.

Each is one recorded op where it can be. That op takes no complex numbers, cannot be traced and has no
forward-mode derivative, so those calls are spelled out. The last result is a workspace for a backward kernel.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from wick._ops.registry import aten
from wick._torch_private import call_with_derivative, is_in_forward_mode


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(from_input: Tensor, from_hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    gates = from_input + from_hidden
    admit, keep, candidate, emit = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    input_reset, input_keep, input_new = from_input.chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = from_hidden.chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (hidden - new) * (input_keep + hidden_keep).sigmoid() + new, new


def _cell(name: str, spelled_out: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(
        from_input: Tensor,
        from_hidden: Tensor,
        state: Tensor,
        input_bias: Tensor | None = None,
        hidden_bias: Tensor | None = None,
    ) -> Any:
        if type(from_input) is not Tensor or state.is_complex() or is_in_forward_mode():
            return spelled_out(_biased(from_input, input_bias), _biased(from_hidden, hidden_bias), state)
        return call_with_derivative(aten(name), from_input, from_hidden, state, input_bias, hidden_bias)

    return kernel


lstm, gru = _cell("_thnn_fused_lstm_cell", _lstm), _cell("_thnn_fused_gru_cell", _gru)
# For autograd's dispatch key. Below it, the ops are recorded like any other.
KERNELS = {"_thnn_fused_lstm_cell": lstm, "_thnn_fused_gru_cell": gru}
