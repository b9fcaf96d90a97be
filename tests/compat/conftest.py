"""A process can give the device one name, so `as_xla` and `as_lazy` each run in a pytest of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

collect_ignore = ["as_xla", "as_lazy"]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def layer(tmp_path_factory):
    """A folder into which the torch_xla distribution is installed. In the environment itself, it would change
    what Transformers does in every other test."""
    target = tmp_path_factory.mktemp("compat")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--no-index"]
    subprocess.run([sys.executable, "-m", *install, "--target", target, ROOT / "compat"], check=True)
    return target


@pytest.fixture
def python():
    """`python(*arguments, path=[...], NAME=value)` runs an interpreter, and returns what it printed."""

    def run(*arguments, path=(), status=0, **variables):
        folders = [*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout + done.stderr

    return run
