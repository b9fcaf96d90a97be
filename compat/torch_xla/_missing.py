"""Errors that say what to use in place of a name or a module that this layer lacks."""

import dis
import functools
import importlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# The first pattern that the full name matches applies.
_ADVICE = {
    r"hlo|saved_model|mlir|xla_builder|op_registry|op_builder|xla_marker|mark_pattern|lowering": (
        "HLO and StableHLO belong to XLA itself. Export a model with torch.export or torch.onnx.export; "
        "see Wick's graphs with WICK_DEBUG=ir or torch_xla._XLAC._get_xla_tensors_text"
    ),
    r"pallas|custom_kernel|splash|megablox|triton|jax|assume_pure": (
        "Pallas and JAX belong to XLA itself. Use torch.nn.functional.scaled_dot_product_attention for "
        "attention, and torch.library.custom_op for a kernel of your own"
    ),
    r"data_parallel|xla_dist|pjrt": "Start one process for each device, with torch_xla.launch or torchrun",
    r"gradient_accumulation": "Call backward() on each part of the batch in a Python loop",
    r"quantiz": "Use wick.set_precision",
    r"dlpack": "Use torch.utils.dlpack on tensor.cpu()",
    r"donor|donation|alias": "Leave it out: Wick reuses memory by itself when its old value is dead",
    r"tpu|neuron|gpu|xpu|plugins|gcsfs|xrt": "Wick runs on CPUs; torch_xla.runtime describes its devices",
    r"debug|metric": "Use torch_xla.debug.metrics, torch_xla.debug.profiler or PT_XLA_DEBUG=1",
    r"": "Use plain PyTorch on torch_xla.device(); Wick's docs/migration.md lists what this layer has",
}


def explanation(name: str) -> str:
    advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, name))
    return f"{name} is not part of Wick's torch_xla layer. {advice}."


def install(package: ModuleType) -> None:
    _explain_attributes(package)
    sys.meta_path.insert(0, _Finder())


def _explain_attributes(module: ModuleType) -> None:
    vars(module).setdefault("__getattr__", functools.partial(_find_attribute, module))


def _find_attribute(module: ModuleType, name: str) -> ModuleType:
    """Programs reach modules that the original happens to import as attributes of their packages."""
    qualified, caller = f"{module.__name__}.{name}", sys._getframe(1)
    if not name.startswith("__") and PathFinder.find_spec(qualified, vars(module).get("__path__", [])):
        return importlib.import_module(qualified)
    # `from module import name` would replace an AttributeError's text with its own.
    is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    raise (ImportError if is_import else AttributeError)(explanation(qualified))


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _explain_attributes(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("torch_xla."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            raise ModuleNotFoundError(explanation(name))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
