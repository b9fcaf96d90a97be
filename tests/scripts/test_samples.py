"""The manual's samples run as they are written."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scripts import samples

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def pages_with(mark):
    chosen = [page for page in PAGES if mark in samples.marks_of(page)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.stem)


@pages_with("")
def test_the_samples_of_a_page_run(page, tmp_path, monkeypatch, fresh_dynamo):
    monkeypatch.chdir(tmp_path)
    with torch.enable_grad():
        assert samples.run(page) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples.marks_of(page) - {""}], ids=lambda page: page.stem
)
def test_so_do_those_that_download_or_need_a_process_group(page, tmp_path):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    command = [sys.executable, samples.__file__, page, *samples.marks_of(page)]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | job).returncode == 0


def test_a_broken_sample_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n<!-- downloads -->\n```python\n1 / x\n```\n```sh\nfalse\n```\n")
    assert samples.run(page) == 1
    with pytest.raises(ZeroDivisionError) as failure:
        samples.run(page, ["downloads"])
    assert failure.traceback[-1].lineno + 1 == 6
