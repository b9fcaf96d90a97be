"""Starting programs under each interface, and the suites that run there."""

import importlib.metadata
import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:xdist")
ON_LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def test_the_torch_xla_suite(python, layer):
    assert " passed" in python(*PYTEST, HERE / "as_xla", path=[layer])


@pytest.mark.parametrize(("seeding", "state"), [("", "101"), ("torch.manual_seed(7)", "7")])
def test_the_generator_starts_alike_in_every_process(python, layer, seeding, state):
    script = f"import torch\n{seeding}\nimport torch_xla\nprint(torch_xla.xm.get_rng_state())"
    assert python("-c", script, path=[layer]).split() == [state]


def test_the_layer_asks_for_this_release_of_wick(layer):
    (installed,) = importlib.metadata.distributions(path=[str(layer)])
    assert installed.requires == [f"torch-wick=={importlib.metadata.version('torch-wick')}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", *ON_LOOPBACK, "--nproc-per-node=2"]]
)
def test_the_example_trains_on_two_replicas(python, layer, tmp_path, launcher):
    script, saved = HERE.parents[1] / "examples/train_xla.py", tmp_path / "model.pt"
    printed = python(
        *launcher, script, "--save", saved, path=[layer], CPU_NUM_DEVICES="2", GLOO_SOCKET_IFNAME="lo"
    )
    (accuracy,) = re.findall(r"Accuracy (\S+) on 2 replicas", printed)
    assert float(accuracy) > 0.9 and "Metric: ExecuteTime" in printed and saved.exists()


def test_the_torch_lazy_suite(python):
    assert " passed" in python("-m", "wick.lazy", *PYTEST, HERE / "as_lazy")


def test_wick_lazy_runs_a_script_as_python_would(python, tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 3")
    (tmp_path / "script.py").write_text(
        "import sys, torch, torch._lazy.ts_backend, neighbour, wick\n"
        "torch._lazy.ts_backend.init()\n"
        "x = torch.ones(2, device='lazy') * neighbour.VALUE\n"
        "print(__name__, sys.argv[1:], x.tolist(), wick.metrics.counters()['executions'])\n"
        "sys.exit(7)\n"
    )
    printed = python("-m", "wick.lazy", tmp_path / "script.py", "-m", "x", status=7)
    assert printed == "__main__ ['-m', 'x'] [3.0, 3.0] 1\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage"), (["-m"], "usage"), (["-x", "y"], "usage"), (["none.py"], "none.py")],
)
def test_wick_lazy_refuses_bad_arguments(arguments, message, capsys):
    from wick.lazy.__main__ import main

    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_torch_xla_refuses_to_start_beside_the_original_or_another_name(python, layer, tmp_path):
    original = tmp_path / "torch_xla-2.9.0.dist-info"
    original.mkdir()
    (original / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-xla\nVersion: 2.9.0\n")
    script = f"""
import sys, wick
def attempt():
    try:
        import torch_xla
    except ImportError as error:
        print(error)
sys.path.append({str(tmp_path)!r})
attempt()
sys.path.pop()
device = wick.device()
attempt()
print(wick.device() == device)
"""
    beside, named, works = python("-c", script, path=[layer]).splitlines()
    assert "PyTorch/XLA 2.9.0 and Wick's torch_xla layer are both installed" in beside
    assert "already registered as 'wick', so it cannot be 'xla'" in named
    assert works == "True"
