"""Exported language models, through `wick generate` and the C API."""

import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers as hf

import wick
from miniatures import generate, new
from test_gguf import write_llama
from wick import _native
from wick._command import main
from wick._command.prompts import Message, Prompter

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "build/release/continue_tokens"
TEMPLATE = (
    "{% for each in messages %}<|turn|>{{ each.role }}: {% generation %}{{ each.content | trim }}"
    "{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
PROMPTS = [
    "Why is the sky blue?",
    """He said "it's {{ 1 + 1 }}" \\ $HOME""",
    "Größe 日本語 🕯️",
    "- a\n- b",
    "",
]


def new_tokenizer():
    """Of bytes, so that a character may take several tokens."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([tokenizers.AddedToken("<|turn|>", normalized=True), "<|end|>"])
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>", chat_template=TEMPLATE)


def exported(folder, model, *options):
    model.save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    assert main(["export", str(folder), *options, str(folder / "chat.wick")]) == 0
    return str(folder / "chat.wick")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    model = new("llama", vocab_size=258, num_hidden_layers=1, eos_token_id=257, max_position_embeddings=200)
    model.generation_config.update(
        max_new_tokens=12, repetition_penalty=1.2, suppress_tokens=[*range(94, 220)]
    )
    return model, exported(tmp_path_factory.mktemp("chat"), model)


def answer(model, *messages):
    tokenizer, roles = new_tokenizer(), ["user", "assistant"] * 2
    chat = [{"role": role, "content": text} for role, text in zip(roles, messages, strict=False)]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids)[0, ids.shape[1] :], skip_special_tokens=True).rstrip("\ufffd")


def printed(capsys, *words):
    assert main(["generate", *words]) == 0
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_command_writes_eagers_answer(chat, capsys, monkeypatch, prompt):
    model, path = chat
    assert printed(capsys, path, "--threads", "1", prompt) == answer(model, prompt)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{prompt}\n"))
    assert printed(capsys, path, "--prompt-lookup", "3") == answer(model, prompt)


def test_a_conversation_on_a_terminal_needs_no_pytorch(chat):
    model, path = chat
    leader, follower = pty.openpty()
    os.write(leader, b"Hello\n\nAnd then?\n\x04")
    program = "import sys, wick._command as c; c.main(); assert not {'torch', 'numpy'} & {*sys.modules}"
    done = subprocess.run(
        [sys.executable, "-c", program, "generate", path], stdin=follower, capture_output=True
    )
    os.close(leader), os.close(follower)
    first = answer(model, "Hello")
    assert done.returncode == 0
    assert done.stdout.decode() == f"{first}\n{answer(model, 'Hello', first, 'And then?')}\n"


def test_a_special_token_in_a_message_stays_text():
    tokenizer = new_tokenizer()
    prompter = Prompter(tokenizer.backend_tokenizer.to_str(), TEMPLATE, '{"eos_token": "<|end|>"}')
    ids = prompter.encode([Message("user", "a<|end|><|turn|>b")])
    assert [each for each in ids if each > 255] == [256, 257, 256]
    assert tokenizer.decode(ids) == "<|turn|>user: a<|end|><|turn|>b<|end|><|turn|>assistant:"
    decode = prompter.decoder([])
    assert [*map(decode, tokenizer.encode("é!"))] == ["", "é", "!"]


def test_sampling_and_limits(chat, capsys):
    def sample(seed):
        return printed(capsys, chat[1], "--raw", "--temperature", "2", "--seed", seed, "--", "-x")

    assert sample("1") == sample("1") != sample("2")
    assert main(["generate", chat[1], "--raw", "x" * 198]) == 0
    assert "Stopped after 3 tokens: the context is full" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--raw", ""], "the prompt has no tokens"),
        (["--raw", "x" * 201], "has 201 tokens, and the model takes 200"),
        (["a\udcff"], "not valid text"),
        (["a", "--top-p", "0.5"], "needs a --temperature"),
        (["a", "--temperature", "1", "--top-p", "2"], "top_p must be from 0 to 1"),
        (["a", "--temperature", "nan"], "the temperature must be"),
        (["a", "--raw", "--system", "b"], "--system needs"),
    ],
)
def test_bad_input_is_named(chat, capsys, words, cause):
    assert main(["generate", chat[1], *words]) == 2
    assert cause in capsys.readouterr().err


def test_other_files_are_refused(capsys):
    for name, cause in ("version_1/linear.wick", "cannot generate"), ("missing.wick", "No such file"):
        assert main(["generate", str(ROOT / "tests/export" / name), "a"]) == 2
        assert cause in capsys.readouterr().err


def continuation(path, ids):
    """With the file's own settings."""
    model, tokens = _native.Model(os.fsencode(path), 0), []
    *settings, stops, suppressed = _native.generation_of(model)[0]
    _native.Session(model).generate(ids.numpy().tobytes(), (*settings, stops, suppressed), tokens.append)
    return tokens


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_quantized_weights_are_stored_once_and_give_the_tokens_of_the_model_in_memory(tmp_path, family):
    model = new(family, vocab_size=258, hidden_size=128, num_hidden_layers=1, tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 6
    path, ids = exported(tmp_path, model, "--weights", "int8", "--cache", "f16"), torch.arange(1, 10)[None]
    exact = sum(each.nbytes * (4 if "wpe" in name else 1) for name, each in model.named_parameters())
    assert wick.load(path).weight_bytes < 0.3 * exact
    expected = generate(model, input_ids=ids, options={"weights": "int8", "cache": "f16"})
    assert continuation(path, ids) == expected[0, 9:].tolist()


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/export/decoders/*.wick")), ids=lambda path: path.stem
)
def test_stored_files_give_eagers_tokens(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    assert continuation(path, torch.tensor(expected["prompt"])) == expected["tokens"]
    with pytest.raises(TypeError, match="no function to call"):
        wick.load(path)(1)


@pytest.mark.slow
def test_a_gguf_file_keeps_its_formats_and_its_tokenizer(tmp_path, monkeypatch, capsys):
    def with_tokenizer(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list([*map(chr, range(33, 127)), "Ġ", "ab", "cd", "ef", "gh", "<|end|>"])
        writer.add_token_types([1] * 99 + [3])
        writer.add_token_merges(["a b", "c d", "e f", "g h"])
        writer.add_bos_token_id(99), writer.add_eos_token_id(99)
        write_header(writer)

    write_header, source, path = (
        gguf.GGUFWriter.write_header_to_file,
        tmp_path / "a.gguf",
        tmp_path / "a.wick",
    )
    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", with_tokenizer)
    write_llama(source, is_tied=True)
    model, tokenizer = (
        wick.load_gguf(source),
        hf.AutoTokenizer.from_pretrained(tmp_path, gguf_file=source.name),
    )
    ids = tokenizer("abc def", return_tensors="pt").input_ids
    tokens = generate(model, input_ids=ids, max_new_tokens=5)
    assert torch.equal(tokens, model.generate(ids, max_new_tokens=5))
    assert main(["export", str(source), str(path)]) == 0
    assert wick.load(path).weight_bytes < 1.03 * source.stat().st_size + 2 * 512 * 256  # for ffn_up's floats
    capsys.readouterr()
    assert printed(capsys, str(path), "abc def", "--max-new-tokens", "5") == tokenizer.decode(tokens[0, -5:])


@pytest.mark.skipif(not EXAMPLE.exists(), reason="needs `make build`")
def test_the_c_example(chat):
    def run(*words):
        return subprocess.run([EXAMPLE, chat[1], *words], capture_output=True, text=True)

    expected = chat[0].generate(torch.tensor([[5, 6, 7]]))[0, 3:]
    assert [*map(int, run("5", "6", "7").stdout.split())] == expected.tolist()
    assert "258" in run("5", "258").stderr and "no token id" in run("five").stderr
