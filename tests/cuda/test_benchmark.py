"""The `cuda` suite's own code, on small models and without Inductor, whose kernels the mock cannot run."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from bench.entry import Options
from bench.suites import cuda
from bench.suites.cuda import sessions
from cuda.on_gpu import conv_net


@pytest.mark.parametrize("is_spoiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_suite_times_and_checks(is_spoiled, monkeypatch, tmp_path):
    def in_this_process(kind, name, options):
        def ask(request, *arguments):
            answer = getattr(session, request)(
                *(each if each != "inductor" else "eager" for each in arguments)
            )
            return answer * 0 if is_spoiled and request == "result" and name.endswith("wick") else answer

        session = kind()
        return nullcontext(SimpleNamespace(ask=ask))

    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    monkeypatch.setattr(cuda, "worker", in_this_process)
    monkeypatch.setattr(cuda, "ThreadPoolExecutor", lambda _, pool=cuda.ThreadPoolExecutor: pool(1))
    for module in (cuda, sessions):
        monkeypatch.setattr(module, "MODELS", {"small": lambda: (conv_net(), torch.randn(4, 3, 10, 10))})
    for name in ("_ROWS", "_COLUMNS", "_WARM_UP_STEPS", "_SAMPLES"):
        monkeypatch.setattr(sessions, name, 2)
    section = cuda.run(Options(1, 1, tmp_path, warm=False, remembered=False))
    assert (len(section.blocks), len(section.verdicts), bool(section.failure)) == (3, 10, is_spoiled)
