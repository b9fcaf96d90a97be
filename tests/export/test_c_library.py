"""The installed C libraries, and the example that classifies a photo with them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import wick

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/release"

pytestmark = pytest.mark.skipif(not (BUILD / "classify_photo").exists(), reason="needs `make build`")


def output_of(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def test_the_libraries_export_the_headers_functions_and_no_more(tmp_path):
    output_of(Path(sys.executable).with_name("cmake"), "--install", BUILD, "--prefix", tmp_path)
    declared = {*re.findall(r"(wk_\w+)\(", (tmp_path / "include/wick.h").read_text())}
    for name, table in [("libwick.so", "--dynamic"), ("libwick.a", "--extern-only")]:
        listed = output_of("nm", "--defined-only", table, next(tmp_path.glob(f"lib*/{name}")))
        assert {*re.findall(r"^\w+ \w (.+)", listed, re.MULTILINE)} == declared


def test_the_example_gives_eagers_classes(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 12 * 12, 7)).eval()
    wick.export(model, (torch.ones(1, 3, 14, 14),), tmp_path / "model.wick")
    pixels = torch.randint(256, (32, 40, 3), dtype=torch.uint8)
    photo = b"P6\n# a comment\n40 32\n255\n" + pixels.numpy().tobytes()
    (tmp_path / "photo.ppm").write_bytes(photo)
    (tmp_path / "labels.txt").write_text("".join(f"class {index}\r\n" for index in range(7)))
    words = [
        BUILD / "classify_photo",
        *(tmp_path / name for name in ("model.wick", "photo.ppm", "labels.txt")),
    ]
    printed = re.findall(r"([\d.]+)% +\d+  class (\d)\n", output_of(*words))

    middle = (pixels[2:30, 6:34] / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    chances, classes = model(nn.functional.avg_pool2d(middle.permute(2, 0, 1)[None], 2))[0].softmax(0).topk(5)
    assert [int(index) for _, index in printed] == classes.tolist()
    assert [float(chance) / 100 for chance, _ in printed] == pytest.approx(chances.tolist(), abs=1e-4)

    expected = output_of(*words)
    (tmp_path / "labels.txt").write_text("".join(f"class {index}\r" for index in range(7)))
    assert output_of(*words) == expected
    (tmp_path / "labels.txt").write_text("")
    assert "fewer lines" in subprocess.run(words, capture_output=True, text=True).stderr

    for broken, cause in [
        (photo[:-1], "truncated"),
        (b"P3 1 1 9 ", "binary PPM"),
        (b"P6 1 1 65535 ", "8 bits"),
    ]:
        (tmp_path / "photo.ppm").write_bytes(broken)
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 1 and cause in done.stderr
