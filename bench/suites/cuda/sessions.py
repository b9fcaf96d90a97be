"""What the `cuda` suite's workers do. The models have random weights, so they need no network."""

import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench import language

_WARM_UP_STEPS, _STEPS_A_SAMPLE, _SAMPLES = 10, 5, 3
_ROWS, _COLUMNS = 1 << 16, 1 << 11


def _transformer(kind: str, **settings: Any) -> tuple[nn.Module, Tensor]:
    import transformers

    model = getattr(transformers, kind)
    return language.WholeSequence(model(model.config_class(**settings))), language.tokens(256, 16)


def _resnet() -> tuple[nn.Module, Tensor]:
    import torchvision

    model, images = torchvision.models.resnet50(), torch.randn(32, 3, 224, 224)
    # With these statistics, the result depends on the input.
    torch.optim.swa_utils.update_bn([images.cuda()], model.cuda())
    return model.to(memory_format=torch.channels_last), images.contiguous(memory_format=torch.channels_last)


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "BERT-base": lambda: _transformer("BertModel", hidden_dropout_prob=0, attention_probs_dropout_prob=0),
    "GPT-2": lambda: _transformer("GPT2LMHeadModel", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "ResNet-50": _resnet,
}
STREAMS: dict[str, Callable[[Tensor], Tensor]] = {
    "scale and shift": lambda x: x * 3 + 1,
    "GELU": functional.gelu,
    "softmax": lambda x: x.softmax(1),
    "layer norm": lambda x: functional.layer_norm(x, x.shape[1:]),
}


def _seconds(step: Callable[[], object], count: int = _STEPS_A_SAMPLE) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


class Session:
    def __init__(self) -> None:
        os.environ["WICK_CUDA"] = "1"
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # The driver would remember the kernels of an earlier run.

    def describe(self) -> str | None:
        return (
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}."
            if torch.cuda.is_available()
            else None
        )

    def start(self, name: str, trains: bool, runner: str) -> float:
        """Gives the seconds of the first step."""
        torch.manual_seed(0)
        model, inputs = MODELS[name]()
        self.model, self.inputs, self.trains = model.cuda().train(trains), inputs.cuda(), trains
        mode = "reduce-overhead" if runner == "inductor" else None
        self.run = self.model if runner == "eager" else torch.compile(self.model, backend=runner, mode=mode)
        first = _seconds(self._step, 1)
        _seconds(self._step, _WARM_UP_STEPS)
        return first

    def _step(self, autocasts: bool = True) -> Tensor:
        """The forward pass, and in training the backward pass. The optimizer would be PyTorch's for all."""
        torch.compiler.cudagraph_mark_step_begin()
        self.model.zero_grad()
        with torch.set_grad_enabled(self.trains), torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            output: Tensor = self.run(self.inputs)
        if self.trains:
            output[..., :8].float().sin().mean().backward()
        return output

    def sample(self) -> list[float]:
        self._step()
        return [_seconds(self._step) for _ in range(_SAMPLES)]

    def result(self, autocasts: bool) -> Any:
        """Some of the output, or in training of each gradient."""
        output = self._step(autocasts)
        parts = (
            [each.grad for each in self.model.parameters() if each.grad is not None]
            if self.trains
            else [output]
        )
        return (
            torch.cat([part.detach().flatten()[:: 1 + part.numel() // 9973] for part in parts])
            .double()
            .cpu()
            .numpy()
        )

    def share_of_copy(self, name: str, dtype: str, rounds: int) -> tuple[float, bool]:
        """Each reads one tensor and writes one, as a copy does. Also gives whether its result is right."""
        torch.compiler.reset()
        function, x = STREAMS[name], torch.randn(_ROWS, _COLUMNS, device="cuda").to(getattr(torch, dtype))
        run = torch.compile(lambda x: function(x), backend="wick")
        tolerance = 16 * torch.finfo(x.dtype).eps
        is_right = torch.allclose(
            run(x).float(), function(x.float()), tolerance, tolerance if name != "softmax" else 0
        )
        pairs = [(_seconds(x.clone, 20), _seconds(lambda: run(x), 20)) for _ in range(rounds)]
        return median(copy / ours for copy, ours in pairs), is_right
