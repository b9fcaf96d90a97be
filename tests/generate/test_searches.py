"""Processors, stopping rules, sampling, beams and proposals, against Transformers' own loops."""

import pytest
import torch
import transformers as hf

import wick
from miniatures import VOCABULARY, assert_like_eager, generate, new, prompt, shared
from wick._generate import processors


@pytest.fixture
def model():
    return shared("llama")


def test_processors_and_stop_tokens_in_c(model, monkeypatch):
    inputs = prompt(model, rows=3)
    plain = model.generate(**inputs, max_new_tokens=4)[:, -4:].tolist()
    for settings in [
        {"repetition_penalty": 1.7, "max_new_tokens": 20},
        {"no_repeat_ngram_size": 2, "max_new_tokens": 30},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": plain[0], "begin_suppress_tokens": plain[1]},
        {"eos_token_id": [plain[0][1], plain[1][3]]},
        {"eos_token_id": plain[0][1], "min_new_tokens": 3},
        {"eos_token_id": plain[1][0], "min_length": 11},
        {"forced_eos_token_id": [7, 5], "renormalize_logits": True},
        {"forced_bos_token_id": 9, **prompt(model, length=1)},
    ]:
        assert_like_eager(model, **inputs | settings)
        with monkeypatch.context() as patch:
            patch.setattr(hf.LogitsProcessorList, "__call__", None)
            generate(model, **{"max_new_tokens": 3, **inputs, **settings})


class Doubled(hf.TemperatureLogitsWarper):
    def __call__(self, ids, scores):
        return scores * 2 + (torch.arange(VOCABULARY) == ids[:, -2:-1])


def test_python_runs_what_c_lacks_in_its_place(model):
    assert processors.translate(Doubled(0.5), 1) is None
    inputs = prompt(model)
    assert_like_eager(
        model,
        **inputs,
        repetition_penalty=1.3,
        bad_words_ids=[model.generate(**inputs, max_new_tokens=2)[0, -2:].tolist()],
        prefix_allowed_tokens_fn=lambda row, ids: range(row, 50),
        logits_processor=[Doubled(0.5)],
        renormalize_logits=True,
        stopping_criteria=[lambda ids, scores: ids[:, -1] % 5 == len(scores) % 5],
    )


def test_an_exception_in_a_hook_comes_out_and_the_next_call_works(model):
    def fail(ids, scores):
        raise KeyError("mine")

    for name in ("logits_processor", "stopping_criteria"):
        with pytest.raises(KeyError, match="mine"):
            generate(model, **prompt(model), max_new_tokens=3, **{name: [fail]})
    assert_like_eager(model, **prompt(model))


class Stream(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_a_streamer_gets_what_it_gets_from_transformers(model):
    inputs, streams = prompt(model), [Stream(), Stream()]
    model.generate(**inputs, max_new_tokens=5, streamer=streams[0])
    generate(model, **inputs, max_new_tokens=5, streamer=streams[1])
    assert streams[0] == streams[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2.0, "top_k": 0},
        {"temperature": 1.5, "top_k": 7},
        {"temperature": 3.0, "top_p": 0.8, "top_k": 0},
        {"temperature": 2.0, "min_p": 0.2},
        {"temperature": 3.0, "top_k": 20, "top_p": 0.7, "min_p": 0.1, "typical_p": 0.9},
    ],
    ids=str,
)
def test_sampled_tokens_have_eagers_distribution(model, settings):
    arguments = {**prompt(model, rows=1, length=2), **settings, "do_sample": True, "max_new_tokens": 1}
    kept = {"return_dict_in_generate": True, "output_scores": True}
    scores = model.generate(**arguments, **kept).scores[0]
    torch.testing.assert_close(generate(model, **arguments, **kept).scores[0], scores, rtol=1e-4, atol=1e-4)
    drawn = torch.cat([generate(model, **arguments, num_return_sequences=500)[:, -1] for _ in range(6)])
    counts, expected = drawn.bincount(minlength=VOCABULARY), len(drawn) * scores[0].softmax(0)
    assert counts[expected == 0].sum() == 0
    is_common = expected > 5
    cells = int(is_common.sum())
    assert ((counts - expected) ** 2 / expected)[is_common].sum() < cells + 5 * (2 * cells) ** 0.5


@pytest.mark.slow
def test_a_wide_nucleus_keeps_eagers_tokens():
    model = new("gpt2", vocab_size=2000, initializer_range=0.05)
    arguments = {**prompt(model), "do_sample": True, "top_k": 0, "top_p": 0.6, "max_new_tokens": 1}
    arguments |= {"return_dict_in_generate": True, "output_scores": True}
    kept = [each.scores[0].isfinite() for each in (generate(model, **arguments), model.generate(**arguments))]
    assert kept[0].sum(1).min() > 600 and torch.equal(*kept)


def test_a_seed_repeats_a_sample(model):
    def sample(seed, **more):
        torch.manual_seed(seed)
        return generate(model, **inputs, do_sample=True, max_new_tokens=12, **more).tolist()

    inputs = prompt(model, rows=1)
    assert sample(1) == sample(1) == sample(1, prompt_lookup_num_tokens=3) != sample(2)
    assert sample(1, num_beams=3) == sample(1, num_beams=3) != sample(2, num_beams=3)


def test_scores_that_allow_no_token_are_an_error(model):
    with pytest.raises(RuntimeError, match="no token can be drawn"):
        generate(
            model, **prompt(model), do_sample=True, max_new_tokens=2, suppress_tokens=[*range(VOCABULARY)]
        )


@pytest.mark.parametrize("family", ["bart", pytest.param("llama", marks=pytest.mark.slow)])
def test_beams(family):
    model = shared(family)
    inputs = prompt(model)
    common = model.generate(**inputs, max_new_tokens=9, num_beams=3)[:, -7:].flatten().bincount().topk(2)[1]
    for settings in [
        {"num_return_sequences": 2},
        {"eos_token_id": common.tolist(), "num_return_sequences": 3, "max_new_tokens": 20},
        {"eos_token_id": int(common[0]), "early_stopping": True, "length_penalty": 0.5, "max_new_tokens": 20},
        {"eos_token_id": int(common[1]), "early_stopping": "never", "length_penalty": 2.0},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "max_new_tokens": 70},
    ]:
        assert_like_eager(model, **inputs, num_beams=3, **settings, tolerance=2e-3)


def passes(model, **arguments):
    """The tokens, and how many programs have run for them."""
    wick.metrics.reset()
    return generate(model, **arguments).tolist(), wick.metrics.counters()["executions"]


@pytest.mark.parametrize("rows", [1, 2])
def test_lookup_changes_no_token_and_saves_passes(model, rows):
    arguments = {**prompt(model, rows), "max_new_tokens": 40, "suppress_tokens": [*range(2, VOCABULARY)]}
    tokens, plain = passes(model, **arguments)
    found, fewer = passes(model, **arguments, prompt_lookup_num_tokens=4)
    assert found == tokens == model.generate(**arguments).tolist()
    assert fewer < plain


def test_an_assistant_changes_no_token():
    model = shared("mistral")
    arguments = {**prompt(model, rows=1, length=120), "max_new_tokens": 30, "repetition_penalty": 1.1}
    expected = model.generate(**arguments).tolist()
    for assistant in (model, shared("llama")):
        lengths = Stream()
        assert generate(model, **arguments, assistant_model=assistant, streamer=lengths).tolist() == expected
        assert len(lengths) == 32


@pytest.mark.slow
def test_an_assistant_that_agrees_saves_the_models_passes():
    for each in (model := new("llama", num_hidden_layers=9), assistant := new("gpt2", num_hidden_layers=1)):
        each.lm_head.weight.data.zero_()
    assistant.generation_config.assistant_confidence_threshold = 0
    arguments = {**prompt(model, rows=1), "max_new_tokens": 40}
    (tokens, plain), (found, fewer) = (
        passes(model, **arguments),
        passes(model, **arguments, assistant_model=assistant),
    )
    assert found == tokens and fewer < plain / 2
