import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("timm")
pytest.importorskip("skimage")

DEMO = Path(__file__).parents[2] / "examples/classify.py"


@pytest.mark.slow
def test_without_the_hub_the_demo_uses_random_weights_and_says_so(tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    run = subprocess.run([sys.executable, DEMO], env=offline, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr  # It fails if a result differs from eager's.
    assert "random weights" in run.stdout
    for way in ("torch.compile ", "torch.compile, frozen ", "wick.device() "):
        assert f"\n{way}" in run.stdout
