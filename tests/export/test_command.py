"""The `wick` command."""

import os
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.export import Dim

import wick
from export_checks import Of
from wick._command import main, terminal


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 64), nn.Linear(64, 64)

    def forward(self, tokens, scale):
        scores = self.linear(self.table(tokens)) * scale[..., None]
        return {"scores": scores, "file": scores.sum(-1)}


TOKENS, SCALE = np.arange(15).reshape(3, 5) % 9, np.linspace(0, 1, 15, dtype=np.float32).reshape(3, 5)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("command"), Scores().eval()
    sizes = {0: Dim("batch"), 1: Dim("length", max=40)}
    example = torch.zeros(2, 4, dtype=torch.int64), torch.ones(2, 4)
    wick.export(model, example, folder / "model.wick", dynamic_shapes=(sizes, sizes))
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=(sizes, sizes)), folder / "saved.pt2"
    )
    np.save(folder / "tokens.npy", TOKENS)
    np.save(folder / "scale.npy", SCALE)
    np.savez_compressed(folder / "named.npz", scale=SCALE, tokens=TOKENS)
    np.savez(folder / "ordered.npz", TOKENS.astype(np.uint8), np.asfortranarray(SCALE.astype(">f8")))
    np.save(folder / "pickled.npy", np.array([{}]), allow_pickle=True)
    np.save(folder / "huge.npy", SCALE.astype(np.float64) * 1e300)
    np.save(folder / "far.npy", TOKENS + 5)
    np.save(folder / "short.npy", SCALE[:2])
    (folder / "cut.npy").write_bytes((folder / "scale.npy").read_bytes()[:-4])
    (folder / "cut.wick").write_bytes((folder / "model.wick").read_bytes()[:-100])
    with torch.no_grad():
        return folder, model(torch.tensor(TOKENS), torch.tensor(SCALE))


@pytest.fixture
def expected(made, monkeypatch):
    monkeypatch.chdir(made[0])
    return made[1]


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        actual, printed = main(line.split()), capsys.readouterr()
        assert actual == status, printed.err
        return printed.err if status else printed.out

    return run


def check_results(expected, atol=1e-5):
    with np.load("out.npz") as results:
        assert [*results] == [*expected]
        for name, array in results.items():
            assert_allclose(array, expected[name], atol=atol)
    os.unlink("out.npz")


@pytest.mark.parametrize(
    "words",
    [
        "tokens.npy scale.npy -o out.npz",
        "scale=scale.npy -o out.npz tokens.npy",
        "--threads 1 -o out.npz named.npz --function forward",
        "ordered.npz -o out.npz",
    ],
)
def test_run_takes_arrays_by_name_and_by_position(expected, command, words):
    assert "scores: float32[3, 5, 64]" in command(f"run model.wick {words}")
    check_results(expected)


def test_info_lists_the_inputs_and_their_ranges(expected, command):
    lines = [" ".join(line.split()) for line in command("info model.wick").splitlines()]
    assert {"input tokens: int64[batch, length]", "output file: float32[batch, length]"} < {*lines}
    assert lines[-2:] == ["size batch: from 1 on", "size length: from 1 to 40"]


def test_bench_makes_up_inputs_within_their_ranges(expected, command):
    assert "tokens: int64[1, 40]" in command("bench model.wick --seconds 0")
    assert "scale: float32[6, 7]" in command("bench model.wick --seconds 0 --size batch=6 --size length=7")
    assert "of 3 calls" in command("bench model.wick named.npz --seconds 0")


def test_a_program_is_exported_with_the_options(expected, command):
    command("export saved.pt2")
    command("run saved.wick named.npz -o out.npz")
    check_results(expected)
    command("export saved.pt2 --weights int8 --precision bf16 -o small.wick")
    command("run small.wick named.npz -o out.npz")
    assert not np.allclose(np.load("out.npz")["scores"], expected["scores"], atol=1e-4)
    check_results(expected, atol=0.3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("info none.wick", "none.wick: No such file"),
        ("info cut.wick", "cannot load cut.wick"),
        ("info model.wick more", "unrecognized arguments: more"),
        ("run model.wick tokens.npy", "'scale' is missing"),
        ("run model.wick named.npz scale.npy", "too many inputs"),
        ("run model.wick named.npz scale=scale.npy", "given twice"),
        ("run model.wick weight=scale.npy", "no input 'weight'"),
        ("run model.wick scale.npy tokens.npy", "must be int64, not float32"),
        ("run model.wick tokens.npy huge.npy", "float32 cannot hold"),
        ("run model.wick tokens.npy short.npy", "dimension 0"),
        ("run model.wick far.npy scale.npy", "out of"),
        ("run model.wick pickled.npy", "cannot read pickled.npy"),
        ("run model.wick cut.npy", "cannot read cut.npy"),
        ("run model.wick model.wick", "no .npy or .npz file"),
        ("run model.wick saved.pt2", "no .npz file"),
        ("run model.wick named.npz -o out.npy", "there are 2 outputs"),
        ("run model.wick named.npz -o model.wick", "must end in .npy or .npz"),
        ("run model.wick --function decode", "only forward"),
        ("run model.wick --threads 0", "--threads"),
        ("bench model.wick --size width=3", "sizes are batch, length"),
        ("bench model.wick --size length=41", "41"),
        ("export none.pt2", "none.pt2: No such file"),
        ("export named.npz", "no .pt2 file"),
        ("export saved.pt2 -o saved.pt2", "would replace"),
        ("export saved.pt2 -o none/model.wick", "cannot write"),
        ("export saved.pt2 --weights int3", "int8"),
        ("export ./none", "no file or folder"),
        ("export . -o new.wick", "no config.json"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(expected, command, line, cause):
    *_, error = lines = command(line, status=2).splitlines()
    assert error.startswith("wick: ") and cause in error
    assert all(each.endswith(" ...") for each in lines[:-1])


def test_names_from_a_file_stay_text(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    name = "\x1b[2J\x9b\n\u202e/../x"
    program = torch.export.export(Of(lambda _, x: {name: x + 1}), (torch.ones(2),))
    wick.export({name: program}, "model.wick")
    np.save("x.npy", np.ones(2))
    for line, status in [("info", 0), ("bench --seconds 0", 0), ("run --function f", 2), ("run -o y.npz", 0)]:
        printed = command(f"{line} model.wick {'x.npy' * (line != 'info')}", status)
        assert r"\x1b[2J\x9b" in printed and printed.replace("\n", "").isprintable()
    assert "/" not in zipfile.ZipFile("y.npz").namelist()[0]


def test_state_bfloat16_and_derived_sizes(tmp_path, monkeypatch, command):
    class Steps(Of):
        def forward(self, x):
            self.position += 1
            return x[1::2] * self.table[self.position]

    monkeypatch.chdir(tmp_path)
    model = Steps(None, position=torch.zeros(1, dtype=torch.int64), table=torch.tensor([0, 1.5]).bfloat16())
    odd = 2 * Dim("n", min=2) + 1
    wick.export(model, (torch.ones(9).bfloat16(),), "model.wick", dynamic_shapes=({0: odd},))
    assert "position: int64[1]" in command("info model.wick")
    assert "bfloat16[7]" in command("bench model.wick --seconds 0 --size n=3")
    np.save("x.npy", np.arange(5.0))
    assert "[1.5 4.5]" in command("run model.wick x.npy")
    command("run model.wick x.npy -o y.npy")
    assert np.load("y.npy").tolist() == [1.5, 4.5]


def test_running_needs_no_pytorch(expected):
    script = """if True:
        import runpy, sys
        sys.modules["torch"] = None
        for line in ["info model.wick", "bench model.wick --seconds 0", "run model.wick named.npz -o out.npz",
                     "", "export saved.pt2"]:
            sys.argv[1:] = line.split()
            try:
                runpy.run_module("wick", run_name="__main__")
            except SystemExit as end:
                print("status", end.code)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert [line[7:] for line in done.stdout.splitlines() if line.startswith("status")] == [*"00002"]
    assert "PyTorch   not installed" in done.stdout and "needs the package torch" in done.stderr
    check_results(expected)


def test_only_a_long_step_is_named(capsys):
    with terminal.progress("Short"):
        pass
    with terminal.progress("Long"):
        deadline, printed = time.monotonic() + 60, ""
        while not printed.endswith("\n") and time.monotonic() < deadline:
            time.sleep(0.1)
            printed += capsys.readouterr().err
    assert printed == "Long ...\n"
