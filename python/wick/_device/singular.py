"""When the device checks that a matrix could be factored.

The check is part of the program, and so raises late, unless the caller may be waiting for the error. Programs
commonly try a factorisation, and fall back on a larger diagonal or a pseudo-inverse.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor

from wick._device import transfers
from wick._ops.registry import aten
from wick._torch_private import hide_from_dynamo

# The ops that can check, and their names in PyTorch's messages.
CHECKING_OPS = {
    "linalg_cholesky_ex": "linalg.cholesky",
    "linalg_inv_ex": "linalg.inv",
    "_linalg_solve_ex": "torch.linalg.solve",
    "linalg_lu_factor_ex": "torch.linalg.lu_factor",
}
_LIBRARIES = ("torch", "wick")


def checking_if_awaited(name: str, recorded: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(a: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("check_errors") and _is_awaited()):
            return recorded(a, *args, **kwargs)
        results = recorded(a, *args, **{**kwargs, "check_errors": False})
        failures = transfers.readable(results[-1])
        aten("_linalg_check_errors")(failures, CHECKING_OPS[name], is_matrix=a.dim() == 2)
        return results

    hide_from_dynamo(kernel, callees_too=True)
    return kernel


def _is_awaited() -> bool:
    """Handlers in other modules than the caller's count only if they name the error. The rest belong to a
    notebook, a server or a test runner, and enclose the barrier too."""
    frame, caller = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if caller is None and frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            caller = frame.f_globals
        if frame.f_globals is caller or "LinAlgError" in frame.f_code.co_names:
            position = frame.f_lasti
            if any(position in span for span in _handled_spans(frame.f_code)):
                return True
    return False


@functools.lru_cache(maxsize=1024)
def _handled_spans(code: CodeType) -> list[range]:
    """The instructions inside `try`; and those inside `with`, if it may be one that takes an exception."""
    bytecode: Any = dis.Bytecode(code)
    pairs = itertools.pairwise(instruction.opname for instruction in bytecode)
    has_try = any(first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START" for first, second in pairs)
    names_error = any(name.endswith(("Error", "Exception")) for name in code.co_names)
    return [range(each.start, each.end) for each in bytecode.exception_entries if has_try or names_error]
