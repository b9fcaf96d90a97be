"""The registry of patches: docs/patches.md lists it, and nothing changes PyTorch in another way."""

import importlib
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from wick import _patches
from wick._patches import Patch

ROOT = Path(__file__).parent.parent

FIND_UNREGISTERED = """
import sys, torch, torch._dynamo, torch._lazy.extract_compiled_graph, torch.distributed.checkpoint

def attributes():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
    values = [value for module in modules for value in vars(module).values()]
    owners = modules + [value for value in values if issubclass(type(value), type)]
    return {(id(each), name): (each, value) for each in owners for name, value in vars(each).items()}

before = attributes()
exec(sys.argv[1])
from wick import _patches
registered = {(id(change.owner), change.attribute) for change in _patches.changes}
owners = {owner for owner, _ in before}
is_code = lambda value: callable(value) or isinstance(value, (property, staticmethod, classmethod))
for key, (owner, value) in attributes().items():
    is_changed = key not in before or before[key][1] is not value
    is_op = isinstance(owner, type(torch.ops.aten))  # looking one up caches it
    if key[0] in owners and is_changed and is_code(value) and not is_op and key not in registered:
        print(owner.__name__, key[1])
"""


def test_the_docs_list_every_patch_and_no_other():
    rows = re.findall(r"^\| (.+?) \|", (ROOT / "docs/patches.md").read_text(), re.MULTILINE)
    assert sorted(row for row in rows if row != "Patch") == sorted(patch.value for patch in Patch)


def test_every_patch_is_made_somewhere():
    sources = [path.read_text() for folder in ("python", "compat") for path in (ROOT / folder).rglob("*.py")]
    assert set(re.findall(r"\bPatch\.([A-Z_]+)\b", "\n".join(sources))) == set(Patch.__members__)


@pytest.mark.parametrize(
    "start", ["import torch_xla, wick.spmd", "import wick.lazy; wick.lazy.install()"], ids=["xla", "lazy"]
)
def test_nothing_in_pytorch_is_replaced_behind_the_registry(start):
    path = os.pathsep.join([str(ROOT / "compat"), *sys.path])
    result = subprocess.run(
        [sys.executable, "-c", FIND_UNREGISTERED, f"{start}; torch.Tensor.smuggled = print"],
        env={**os.environ, "PYTHONPATH": path, "LTC_ENABLE_SYMBOLIC_SHAPES": "1"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines() == ["Tensor smuggled"], result.stderr


def test_a_temporary_patch_is_undone_after_an_error():
    owner = types.SimpleNamespace(value=1)
    with pytest.raises(KeyError), Patch.FLOATS.set_meanwhile(owner, "value", 2):
        raise KeyError(owner.value)
    assert owner.value == 1


def test_a_library_is_patched_whether_it_is_imported_before_or_after(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)

    def double(module):
        Patch.HUB_KERNELS.wrap(module, "value", lambda value: value * 2)

    Patch.HUB_KERNELS.on_import("some_library", double)
    library = importlib.import_module("some_library")
    assert library.value == 2
    Patch.HUB_KERNELS.on_import("some_library", double)
    assert library.value == 4
    assert (Patch.HUB_KERNELS, library, "value") in _patches.changes
