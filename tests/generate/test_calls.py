"""The cache, the options, changes to a model, and the calls that Transformers' own loop must serve."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import wick
from miniatures import VOCABULARY, assert_like_eager, generate, new, prompt, shared
from wick import _native


def logits(model, **arguments):
    kept = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 1}
    return generate(model, **arguments, **kept).logits[0].cpu()


def test_the_next_turn_reads_only_its_new_tokens():
    model = shared("llama")
    first = generate(model, **prompt(model, rows=1, length=1300), max_new_tokens=3)
    wick.metrics.reset()
    ids = torch.cat([first[:, :-2], torch.tensor([[7, 8, 9]])], 1)
    assert_like_eager(model, input_ids=ids, max_new_tokens=1, tolerance=5e-3)
    assert wick.metrics.counters()["executions"] == model.config.num_hidden_layers + 1


@pytest.mark.parametrize(("options", "most"), [({}, 0), ({"precision": "bf16"}, 1)])
def test_prompts_copy_no_floats_and_wait_for_few_other_packs(options, most):
    model, counts = new("llama", hidden_size=64), []
    for _ in range(34):
        before, ids = wick.metrics.counters()["weight_packs"], torch.randint(VOCABULARY, (1, 20))
        generate(model, input_ids=ids, max_new_tokens=2, options=options)
        counts.append(wick.metrics.counters()["weight_packs"] - before)
    assert counts[0] == counts[-1] == 0
    assert max(counts) <= most


def test_a_window_frees_its_past_and_can_start_again():
    model = shared("mistral")
    inputs = prompt(model, rows=1, length=4)
    long = generate(model, **inputs, max_new_tokens=200)
    before = _native.pool_bytes_in_use()
    generate(model, **inputs, max_new_tokens=900)
    assert _native.pool_bytes_in_use() <= before + 10_000
    assert_like_eager(model, input_ids=long[:, :100])


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_cache_of_transformers_goes_in_and_comes_out(family):
    model = shared(family)
    inputs, caches = prompt(model), [hf.DynamicCache(config=model.config) for _ in range(2)]
    expected = model.generate(**inputs, max_new_tokens=4, cache=caches[0])
    assert torch.equal(generate(model, **inputs, max_new_tokens=4, cache=caches[1]), expected)
    for cache in caches:  # Its contents count, and not the tokens that they came from.
        cache.layers[1].values = cache.layers[1].values * 3
    inputs = {"input_ids": expected, "attention_mask": (expected * 0 + 1).index_fill(1, torch.tensor(0), 0)}
    expected = model.generate(**inputs, max_new_tokens=6, cache=caches[0])
    assert torch.equal(generate(model, **inputs, max_new_tokens=6, cache=caches[1]), expected)
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    torch.testing.assert_close(caches[1].layers[0].keys, caches[0].layers[0].keys, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        pytest.param({"cache": "f16"}, 1e-5, 2e-3, marks=pytest.mark.slow),
        pytest.param({"cache": "bf16"}, 1e-4, 2e-2, marks=pytest.mark.slow),
        ({"cache": "int8"}, 1e-4, 2e-2),
        ({"weights": "int8"}, 1e-4, 5e-2),
    ],
    ids=str,
)
def test_fewer_bits_cost_a_little(options, least, most):
    model = shared("llama", initializer_range=0.1)
    inputs = prompt(model, length=70)
    exact, rounded = logits(model, **inputs), logits(model, **inputs, options=options)
    assert least < (rounded - exact).norm() / exact.norm() < most


def test_bad_options_and_tokens_are_named():
    model = shared("llama")
    for options, message in [({"cache": "int3"}, "cache must be one of"), ({"freeze": 1}, "unknown option")]:
        with pytest.raises(ValueError, match=message):
            generate(model, **prompt(model), options=options)
    with pytest.raises(IndexError, match=str(VOCABULARY)):
        generate(model, input_ids=torch.tensor([[5, VOCABULARY]]), max_new_tokens=2)
    assert_like_eager(model, **prompt(model))


def test_changes_to_the_model_show():
    model = new("llama", num_hidden_layers=1)
    inputs, layer = prompt(model), model.model.layers[0]
    for change in [
        lambda: None,
        lambda: layer.mlp.up_proj.weight.data.mul_(-2),
        lambda: setattr(layer.self_attn.k_proj.weight, "data", torch.randn(16, 32)),
        lambda: setattr(layer.self_attn, "scaling", 0.05),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.Tanh().eval()),
    ]:
        change()
        assert_like_eager(model, **inputs, max_new_tokens=2)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_on_the_device():
    on_cpu = new("llama", initializer_range=0.1)
    model, inputs = copy.deepcopy(on_cpu).to(wick.device()), prompt(on_cpu)
    moved = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    for _ in range(2):
        tokens = generate(model, **moved, max_new_tokens=8)
        assert tokens.device == model.device
        assert tokens.tolist() == on_cpu.generate(**inputs, max_new_tokens=8).tolist()
        for each in (model, on_cpu):
            each.lm_head.weight.data.neg_()
    exact = logits(model, **moved)
    wick.set_precision(model, weights="int8")
    assert 1e-4 < (logits(model, **moved) - exact).norm() / exact.norm() < 5e-2


def test_threads_share_a_model():
    model = shared("llama")
    prompts = [prompt(model, rows=1, length=5 + extra) for extra in range(4)]

    def run(inputs):
        return model.generate(**inputs, max_new_tokens=20, custom_generate=wick.generate).tolist()

    expected = [model.generate(**inputs, max_new_tokens=20).tolist() for inputs in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(run, prompts)] == expected


def branch_on_data(model):
    model.lm_head.forward = lambda x: x @ model.lm_head.weight.T * (2 if x.sum() > 0 else -1)


def branch_on_size(model):
    model.lm_head.forward = lambda x: x @ model.lm_head.weight.T * (-1 if x.shape[0] == 2 else 1)


def keep_state(model):
    def forward(x):
        model.last = x + getattr(model, "last", x)
        return model.last @ model.lm_head.weight.T

    model.lm_head.forward = forward


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (branch_on_data, {}, "_local_scalar_dense"),
        (branch_on_size, {}, "assumes Ne(rows, 2)"),
        (keep_state, {}, "does not change itself"),
        (lambda model: model.lm_head.register_forward_hook(lambda _, x, y: -y), {}, "a Linear has one"),
        (lambda model: model.train(), {}, "evaluation mode"),
        (None, {"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        (None, {"inputs_embeds": torch.ones(2, 9, 32), "num_beams": 2}, "inputs_embeds"),
    ],
)
def test_what_cannot_be_recorded_runs_as_before_and_says_why(change, arguments, reason):
    models = [new("llama", num_hidden_layers=1) for _ in range(2)]
    for model in models if change else ():
        change(model)
    arguments = {**prompt(models[0]), **arguments, "max_new_tokens": 4}
    explained = wick.explain(models[0].generate, **arguments, custom_generate=wick.generate)
    results = explained.result, models[1].generate(**arguments)
    assert torch.equal(*(getattr(each, "sequences", each) for each in results))
    assert reason in str(explained) and wick.metrics.fallbacks() == {"generate": 1}
    with pytest.warns(UserWarning, match="the options have no effect"):
        models[0].generate(**arguments, custom_generate=wick.generate, options={"weights": "int8"})


def test_a_hook_for_all_modules_is_heeded():
    model = shared("llama")
    arguments = {**prompt(model), "max_new_tokens": 4}
    before = generate(model, **arguments)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda m, _, y: -y if m is model.lm_head else y
    ):
        tokens = model.generate(**arguments, custom_generate=wick.generate)
        assert tokens.tolist() == model.generate(**arguments).tolist() != before.tolist()
