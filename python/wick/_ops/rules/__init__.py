"""The lowering rules, one package for each family of ops. Importing a module registers its rules.

A rule is a function in `python/wick/_ops/rules`, from the op's arguments to its results:

    @lowers("_log_softmax")
    def log_softmax(x: Value, dim: int) -> Value:
        shifted = _shifted(x.widened(), dim)
        return shifted - ir.log(ir.total(ir.exp(shifted), [dim]))

Before a rule runs, a *probe* calls eager's kernel on miniature operands. That decides whether the call is
valid, and the results' dtypes and strides, so a rule only states the arithmetic. An op whose validity depends
on arithmetic between sizes names another probe from `probes.py`. A rule declines a call with `need(...)`;
`wick._ops.lowering.lower_or_explain` gives the reason.

Sizes may be symbols, on which a rule computes and branches as on integers. A `range` over one, a hash of it
or a call into PyTorch pins it to its value. The rule is still right then, but it runs for each new size, and
a saved model cannot have that size vary. `tests/compile/test_symbolic.py` shows how to test for it.

PyTorch sometimes passes a Python number for a tensor. A rule gets such a call only if it annotates that
parameter as `Value | Number`; otherwise PyTorch runs the call.

A rule can use another op's through `nesting.call`. For a smooth function without a primitive,
`approximation.fitted` gives a polynomial that is as precise as the dtype.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
