"""SmolLM2 on the device with each kind of weights: its memory in inference and under LoRA, and its perplexity
beside llama.cpp's."""

import importlib
import os
from typing import Any

import torch

from bench import language, memory
from bench.entry import Options
from bench.process import WorkerError
from bench.report import table
from bench.suites import Section, _ggml, accuracy
from bench.suites._workers import worker
from bench.targets import Judge

MIB = 2**20
PEERS = ("Q4_0", "IQ4_NL")
MOST_MEMORY, MOST_BITS, MOST_INT4_PERPLEXITY = 1.15, 5, 1.12
# Their documentation is the samples' text, which perplexity is not measured on.
SAMPLED_MODULES = ("pdb", "argparse", "random", "statistics")


def format_bytes(model: Any, weights: str | None) -> int:
    """Of all parameters, each in the format that it gets."""
    from wick import _native, _precision, _quantized

    def size(weight: torch.Tensor) -> int:
        precision = _precision.parse("weights", weights)
        if weight.dim() != 2:
            return weight.nbytes
        format = _native.choose_format(precision, weight.shape[0], weight.shape[1], False)
        return weight.nbytes if format is None else _quantized.quantize(weight[None], format).nbytes

    sizes = {weight.shape: weight for weight in model.parameters()}
    known = {shape: size(torch.zeros(shape)) for shape in sizes}
    return sum(known[weight.shape] for weight in model.parameters())


def warmed_up(model: Any, weights: str | None) -> Any:
    """After two turns of a chat and three passes over a whole text."""
    import wick

    device = wick.device()
    wick.set_precision(model.to(device), weights=weights, keep_originals=weights is None)
    for _ in range(2):
        cache = model(language.tokens(32).to(device), logits_to_keep=1).past_key_values
        for _ in range(3):
            model(language.tokens(1).to(device), cache=cache).logits.cpu()
    for _ in range(3):
        model(language.tokens(32).to(device), logits_to_keep=1, use_cache=False).logits.cpu()
    return model


def resident_bytes() -> int:
    memory.release_free_memory()
    return memory.status_bytes("RssAnon")


class SmolLM:
    @torch.no_grad()
    def memory(self, weights: str | None) -> tuple[int, int, int]:
        """What the model adds to a process that has run a narrow one; what loading it added beside its
        floats, before Wick had seen it; and its weights' bytes."""
        import transformers

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # The heaps of its threads keep up to 45 MiB at random.
        narrow = {"hidden_size": 96, "intermediate_size": 128, "vocab_size": 20000, "num_hidden_layers": 2}
        config = transformers.AutoConfig.from_pretrained(language.SMOLLM, num_attention_heads=3, **narrow)
        warmed_up(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval(), weights)
        before = resident_bytes()
        model = language.pretrained(language.SMOLLM, generates=True)
        loading = resident_bytes() - before - format_bytes(model, None)
        warmed_up(model, weights)
        return resident_bytes() - before, loading, format_bytes(model, weights)

    def lora_peak(self, on_device: bool, weights: str | None) -> int:
        """What the model and its second step add to the process."""
        import wick

        importlib.import_module("peft")
        before = resident_bytes()
        model, (ids,) = language.lora_training(language.SMOLLM)
        if on_device:
            wick.set_precision(model.to(wick.device()), weights=weights, keep_originals=weights is None)
            ids = ids.to(wick.device())
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        for _ in range(2):
            memory.reset_peak()
            model(ids).backward()
            optimizer.step()
            optimizer.zero_grad()
            wick.sync()
        return memory.peak_data_bytes() - before

    @torch.no_grad()
    def perplexities(self) -> dict[str, tuple[float, float]]:
        """With the bits of a weight."""
        from transformers import AutoTokenizer

        model = language.pretrained(language.SMOLLM, generates=True)
        texts = accuracy.passages(language.SMOLLM, accuracy.LENGTH)
        count = sum(each.numel() for each in model.parameters())
        text = " ".join(" ".join(importlib.import_module(x).__doc__ or "" for x in SAMPLED_MODULES).split())
        ids = torch.tensor(AutoTokenizer.from_pretrained(language.SMOLLM)(text).input_ids)
        samples = [*ids[:1024].view(4, 1, -1)]

        def measure(model: Any, size: int, **options: Any) -> tuple[float, float]:
            call = accuracy.on_device(language.WholeSequence(model), options)
            return accuracy.perplexity(call, texts), 8 * size / count

        found = {name: measure(*_ggml.rounded(model, name)) for name in PEERS}
        size = format_bytes(model, "int4")
        return found | {
            "float32": measure(model, 4 * count),
            "int4": measure(model, size, weights="int4"),
            "int4 with samples": measure(model, size, weights="int4", samples=samples),
        }


def memory_table(options: Options, judge: Judge) -> str:
    rows = []
    for weights in (None, "int8", "int4"):
        with worker(SmolLM, "weights", options) as process:
            resident, loading, size = process.ask("memory", weights)
        name = weights or "float32"
        own = (resident - loading) / size
        judge.at_most(MOST_MEMORY, f"{name}: resident memory less Transformers', over the weights", own)
        sizes = (f"{each / MIB:.0f}" for each in (size, resident, loading))
        rows.append([name, *sizes, f"{resident / size:.2f}×", f"{own:.2f}×"])
    titles = "In their format, MiB", "Resident, with activations", "Of that, Transformers' own"
    return table(["Weights", *titles, "Ratio", "Without Transformers'"], rows)


def lora_table(options: Options, judge: Judge) -> str:
    peaks = {}
    for weights in ("eager", None, "int8", "int4"):
        with worker(SmolLM, "weights", options) as process:
            peaks[weights or "float32"] = process.ask("lora_peak", weights != "eager", weights)
    judge.at_most(1, "int4: LoRA's peak memory over eager's", peaks["int4"] / peaks["eager"])
    rows = [[name, f"{peak / MIB:.0f}", f"{peak / peaks['eager']:.2f}×"] for name, peak in peaks.items()]
    return table(["Frozen weights", "Peak, MiB", "Over eager in float32"], rows)


def perplexity_table(options: Options, judge: Judge) -> str:
    with worker(SmolLM, "weights", options) as process:
        found = process.ask("perplexities")
    exact, (ours, bits) = found["float32"][0], found["int4"]
    judge.at_most(MOST_BITS, "int4: bits a weight", bits)
    judge.at_most(MOST_INT4_PERPLEXITY, "int4: perplexity over float32's", ours / exact)
    judge.at_most(1, "int4: perplexity over llama.cpp's best", ours / min(found[name][0] for name in PEERS))
    rows = [
        [name, f"{bits:.2f}", f"{own:.2f}", f"{own / exact - 1:+.1%}"] for name, (own, bits) in found.items()
    ]
    return table(["Weights", "Bits a weight", "Perplexity", "Over float32"], rows)


def run(options: Options) -> Section:
    judge = Judge("weights", [])
    section = Section("SmolLM2-135M with quantized weights (`weights`)", verdicts=judge.verdicts)
    try:
        section.blocks += [
            "On the device, without the originals of quantized weights.",
            memory_table(options, judge),
            "A step of LoRA on 256 tokens, with the model.",
            lora_table(options, judge),
            "llama.cpp's formats are rounded by its own quantizer, and then multiplied in float32.",
            perplexity_table(options, judge),
        ]
    except WorkerError as error:
        section.failure = str(error)
    return section
