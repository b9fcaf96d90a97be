import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wick
from wick import _native
from wick._command import check, main
from wick._reports import startup

ROOT = Path(__file__).parents[2]


def test_the_command_passes_its_self_test_and_debugging_needs_no_change_to_it():
    settings = {"WICK_DEBUG": "1,perf", "WICK_CHECK": "0"}
    process = subprocess.Popen(
        [sys.executable, "-m", "wick"],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert output.count("passed") == 2 and "WICK_DEBUG=1,perf" in output and torch.__version__ in output
    assert re.search(r"wick: barrier at .*: a tensor is read", errors)
    assert re.search(r"wick: \d+ barriers, \d+ compiles, 0 fallbacks", errors)
    symbols = Path(f"/tmp/perf-{process.pid}.map")
    if _native.current_isa() != "portable" and os.environ.get("WICK_JIT") != "0":
        assert re.match(r"[0-9a-f]+ [0-9a-f]+ wick::loop", symbols.read_text())
    symbols.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("name", "valid"), [("DEBUG", "times"), ("DISABLE_PASSES", "simplify"), ("ISA", "portable"), ("JIT", "0")]
)
def test_a_mistyped_value_lists_the_valid_ones(name, valid, monkeypatch):
    x = torch.ones(3).to(wick.device())
    _native.clear_program_cache()
    with monkeypatch.context() as patch:
        patch.setenv(f"WICK_{name}", "typo")
        with pytest.raises(ValueError, match=f"WICK_{name}.*typo.*{valid}"):
            (x * 2).cpu()
    assert (x * 2).tolist() == [2, 2, 2]


def test_mistyped_names_and_switches_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("WICK_CHECK", "yes")
    with pytest.raises(ValueError, match="0 and 1"):
        startup.checks()
    monkeypatch.setenv("WICK_DEBGU", "1")
    assert main(["check"]) == 2
    assert "WICK_DEBUG" in capsys.readouterr().err


def test_the_docs_list_every_variable_that_the_code_reads():
    files = [*ROOT.glob("src/**/*.c"), *ROOT.glob("python/wick/**/*.py")]
    read = {name for file in files for name in re.findall(r'"(WICK_[A-Z_]+)"', file.read_text())}
    listed = re.findall(r"^\| `(WICK_[A-Z_]+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert read == set(listed) == set(check.VARIABLES)
