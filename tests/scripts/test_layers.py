"""The check of includes and imports against the table of folders."""

import subprocess

import pytest

from scripts import layers

TABLE = """
| Folder | Its job | May use |
|---|---|---|
| `src/base` | Arenas | |
| `src/ir` | Graphs | `base` |
| `src/passes` | Rewrites | `ir` |
| `python/pack/_low.py` | Rules | |
| `python/pack` | The rest | `_low.py` |
"""
CLEAN = {
    "docs/architecture.md": TABLE,
    "src/base/arena.h": "#include <stddef.h>\n",
    "src/ir/graph.h": '#include "base/arena.h"\n',
    "src/passes/deep/fuse.c": '#include "base/arena.h"\n#include "ir/graph.h"\n',
    "python/pack/__init__.py": "import os\nfrom pack import _low\n",
    "python/pack/_low.py": "import math\n",
    "python/pack/high.py": "from pack._low import rule\n",
}


@pytest.fixture
def violations(tmp_path):
    def of(changes):
        subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
        for name, text in (CLEAN | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return list(layers.violations(tmp_path))

    return of


def test_a_folder_may_use_what_its_folders_may(violations):
    assert violations({}) == []


def test_an_include_from_above_is_named(violations):
    found = violations({"src/base/arena.h": '\n#include "ir/graph.h"\n'})
    assert found == ["src/base/arena.h:2: src/base may not use src/ir"]


@pytest.mark.parametrize(
    "line",
    [
        "import pack.high",
        "from pack import high",
        "from . import high",
        "from .high import x",
        "from pack import name",
    ],
)
def test_an_import_from_above_is_found_inside_a_function(violations, line):
    found = violations({"python/pack/_low.py": f"def rule():\n    {line}\n"})
    assert found == ["python/pack/_low.py:2: python/pack/_low.py may not use python/pack"]


def test_a_new_folder_needs_a_row(violations):
    assert violations({"src/new/a.c": ""}) == ["src/new/a.c: belongs to no row of docs/architecture.md"]


def test_a_folder_holds_thirty_files(violations):
    assert violations({f"tests/{i}.py": "" for i in range(30)}) == []
    assert violations({"tests/last.py": ""}) == ["tests: has 31 files, and may have 30"]


def test_the_table_cannot_allow_a_cycle(violations):
    with pytest.raises(SystemExit, match="cycle: .*src/base uses src/passes"):
        violations({"docs/architecture.md": TABLE.replace("Arenas | |", "Arenas | `passes` |")})
