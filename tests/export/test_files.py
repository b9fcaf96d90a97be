"""A file of any earlier version gives eager's results, and a bad file gets an error that names the cause."""

import os
import resource
import shutil
import struct
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import wick
from wick import _native

FOLDER = Path(__file__).parent
SAMPLES = sorted(FOLDER.glob("version_*/*.wick"))
LINEAR = FOLDER / "version_1" / "linear.wick"
# These round their operands.
ROUNDED = {"narrow", "quantized", "int8_operands", "int8_depthwise", *_native.FORMATS}


def check_calls(model, sample):
    with np.load(sample.with_name("calls.npz")) as calls:
        for call in range(2):
            inputs, expected = (
                [calls[name] for name in calls if name.startswith(f"{sample.stem}.{call}.{side}.")]
                for side in ("in", "out")
            )
            tolerance = 2e-2 if sample.stem in ROUNDED else 1e-5
            for got, wanted in zip(model.forward.run(inputs), expected, strict=True):
                np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("isa", _native.supported_isas())
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_version_gives_eagers_results_on_each_instruction_set(sample, isa):
    _native.override_settings(isa, None)
    try:
        check_calls(wick.load(sample), sample)
    finally:
        _native.override_settings(None, None)


def test_the_present_version_has_samples():
    assert SAMPLES[-1].parent.name == f"version_{_native.FORMAT_VERSION}"


def test_a_model_outlasts_its_file(tmp_path):
    path = shutil.copy(LINEAR, tmp_path / "model.wick")
    model = wick.load(path)
    wick.export(torch.nn.ReLU(), (torch.ones(2),), path)
    check_calls(model, LINEAR)
    assert wick.load(path)([-1.0, 1.0]).tolist() == [0, 1]
    path.unlink()
    check_calls(model.with_new_state(), LINEAR)


# The format, as its page describes it


def checksum(data, place):
    def mix(hashed, word):
        product = (hashed ^ word) * 0x9E3779B97F4A7C15 % 2**64
        return product ^ product >> 29

    total = 0
    for first, last in (0, place), (place + 8, len(data)):
        for start in range(first, last, 2**20):
            hashed = min(start + 2**20, last)
            piece, lanes = data[start:hashed], [0] * 8
            for index, (word,) in enumerate(struct.iter_unpack("<Q", piece + bytes(64 - len(piece) % 64))):
                lanes[index % 8] = mix(lanes[index % 8], word)
            for lane in lanes:
                hashed = mix(hashed, lane)
            total += hashed
    return total % 2**64


def value_of(key, data):
    return data.index(key) + len(key) + 4


def patched(data, place, layout, value):
    return data[:place] + struct.pack(layout, value) + data[place + struct.calcsize(layout) :]


def mended(data):
    place = value_of(b"wick.checksum", data)
    return patched(data, place, "<Q", checksum(data, place))


def test_gguf_tools_read_it_and_the_checksum_is_as_documented(tmp_path):
    model, path = torch.nn.Linear(600, 500), tmp_path / "model.wick"
    wick.export(model, (torch.ones(1, 600),), path)
    reader = gguf.GGUFReader(path)
    assert reader.fields["general.architecture"].contents() == "wick"
    torch.testing.assert_close({x.name: torch.tensor(x.data) for x in reader.tensors}, model.state_dict())
    assert mended(path.read_bytes()) == path.read_bytes()


def test_tensors_lie_in_the_order_of_their_sizes(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(9, 30), torch.nn.Linear(30, 4))
    wick.export(model, (x := torch.randn(1, 9),), tmp_path / "model.wick")
    assert [each.n_elements for each in gguf.GGUFReader(tmp_path / "model.wick").tensors] == [4, 30, 120, 270]
    torch.testing.assert_close(wick.load(tmp_path / "model.wick")(x), model(x))


def assembled(strings, words, version=1):
    """A file without tensors."""

    def counted(data):
        return struct.pack("<Q", len(data)) + data

    code = bytearray()
    for word in words:
        bits = word << 1 ^ word >> 63
        code += bytes(bits >> shift & 127 | 128 for shift in range(0, bits.bit_length(), 7)) or b"\x80"
        code[-1] -= 128
    texts = b"".join(counted(text.encode(errors="surrogateescape")) for text in strings)
    keys = {
        b"general.alignment": struct.pack("<II", 4, 64),
        b"wick.version": struct.pack("<II", 4, version),
        b"wick.strings": struct.pack("<IIQ", 9, 8, len(strings)) + texts,
        b"wick.code": struct.pack("<II", 9, 0) + counted(code),
        b"wick.checksum": struct.pack("<IQ", 10, 0),
    }
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, 5) + b"".join(counted(key) + keys[key] for key in keys)
    return mended(data + bytes(-len(data) % 64))


NOTHING = '{"arguments": [], "result": ["constant", 7]}'
# A function of nothing; and an entry for it, with string 0 as its name and string 1 as its structure.
EMPTY_FUNCTION, ENTRY = [0, 3, 0, 0, 0], [0, 1, 0, 0, 0, 0]

# Files may hold these. Add to the lists; never take from them.
STORED_OPS = """input constant iota undefined view update gather scatter result cast neg abs not floor
ceil trunc round sqrt exp exp2 expm1 log log2 log10 log1p sin cos erf erfc lgamma tanh sigmoid silu gelu
gelu_tanh hardswish mantissa exponent add sub mul div rem atan2 pow copysign nextafter gcd zeta igamma
igammac orthogonal maximum minimum and or xor shl shr eq ne lt le fma clamp select philox require sum dot
prod amax amin matmul attention attention_grad rnn_tanh rnn_relu gru lstm lstm_projected conv
conv_input_grad conv_weight_grad max_pool max_pool_index max_pool_grad avg_pool avg_pool_grad wide_matmul
search bag_sum cumsum cumprod cumlogsumexp cummax cummin cumargmax cumargmin argsort argtopk argkth
argmedian argmode resample spread window_max window_argmax
nms roi_align roi_align_grad fft rfft irfft nonzero quantized_matmul dequantize recurrence recurrence_grad ctc
cholesky lu triangular_solve lu_solve grouped_matmul nibble_matmul"""
INSTRUCTIONS = """tensor number variable extra constant size stride random_count add sub mul div lt le eq
mod min max pow sqrt real single floor guard set increase result result_stride result_number no_result fix
bound randomize"""


def test_stored_ops_and_instructions_keep_their_names(tmp_path):
    ops, instructions = STORED_OPS.split(), INSTRUCTIONS.split()
    numbers = range(2, 2 + len(ops) + len(instructions))
    tables = [len(ops), *numbers[: len(ops)], len(instructions), *numbers[len(ops) :], 0]
    path = tmp_path / "model.wick"
    path.write_bytes(assembled(["é", NOTHING, *ops, *instructions], [*tables, 1, *EMPTY_FUNCTION, 1, *ENTRY]))
    assert wick.load(path).functions["é"]() == 7


# Bad files


def with_entry(name="forward", structure=NOTHING):
    return assembled([name, structure], [0, 0, 0, 1, *EMPTY_FUNCTION, 1, *ENTRY])


def with_function(objects, words, strings=(), tables=(0, 0, 0)):
    return assembled(["f", NOTHING, *strings], [*tables, 1, *objects, len(words), *words, 1, *ENTRY])


def nested(depth):
    functions = [word for inner in range(depth) for word in (1, 3, inner, 3, 0, 0, 0)]
    return assembled(["f", NOTHING], [0, 0, 0, 1 + depth, *EMPTY_FUNCTION, *functions, 1, *ENTRY])


def with_long_seed():
    graph = [1, 0, 0, 0, 0, 1, 0, 0, 3, 5, 1 << 30, 1]
    return with_function([1, 4, 1, 1, *graph, 0], [0, 0, 0], ["input", "extra"], [1, 2, 1, 3, 0])


def with_weight(format, columns, channels, size):
    index, weight = [0, 0, 3, 5, 1, 1], [0, 0, 5, 1, 1, size, size, 1]
    graph = [0, 3, *index, *weight, 1, 2, 0, 1, 3, format, columns, channels]
    return with_function([1, 4, 1, 1, *graph, 0], [0, 0, 0], ["input", "dequantize"], [2, 2, 3, 0, 0])


def with_kinds_but_no_calls():
    segment = [0, 0, -1, 0, 0, -1, -1, -1, 0, 2, 0, 0]
    return with_function([1, 2, 0], [0, 1, *segment, 0])


GOOD = LINEAR.read_bytes()
BAD_FILES = {
    "is empty": b"",
    "is truncated or corrupted": GOOD[:100],
    f"is truncated: it has {len(GOOD) - 1} bytes, and its header says {len(GOOD)}": GOOD[:-1],
    "is too long": GOOD + b"\n",
    "checksum does not match": patched(GOOD, len(GOOD) - 64, "<f", 1.5),
    "version 99 of the format.*upgrade": patched(GOOD, value_of(b"wick.version", GOOD), "<I", 99),
    "version 4 of the GGUF container": patched(GOOD, 4, "<I", 4),
    "claims 1099511627776 tensors": patched(GOOD, 8, "<Q", 1 << 40),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2048\n",
    "does not start with GGUF": b"<!DOCTYPE html>",
    "op 'matmux', which this Wick lacks": mended(GOOD.replace(b"matmul", b"matmux")),
    "op 'quantize'": assembled(["quantize"], [1, 0, 0, 0, 0, 0]),
    "99 is no format": with_weight(99, 16, 32, 336),
    "operand 1 is u8.1,335., not u8.1,432.": with_weight(3, 16, 32, 335),
    "0 is no valid size of a weight": with_weight(3, 0, 32, 128),
    "4611686018427387904 is no valid size": with_weight(3, 1 << 62, 1 << 62, 128),
    "its decoder does not fit": assembled(["f", NOTHING], [0, 0, 0, 1, *EMPTY_FUNCTION, 0, 0, 0, 1, 1], 2),
    "more follows its end": assembled(["f", NOTHING], [0, 0, 0, 1, *EMPTY_FUNCTION, 0, 0, 0, 1, 1]),
    "op 'pack'": assembled(["pack"], [1, 0, 0, 0, 0, 0]),
    "instruction 'guarx'": mended(GOOD.replace(b"guard", b"guarx")),
    "has no function": assembled([], [0, 0, 0, 0, 0]),
    "string 0 is not UTF-8": with_entry("\udced\udca0\udc80"),
    "string 1 is not UTF-8": with_entry(structure="caf\udce9"),
    "broken structure": with_entry(structure="[" * 100_000),
    "nested too deeply": nested(17),
    "a seed is more than one number": with_long_seed(),
    # These would take time and memory out of proportion to their size.
    "invalid before word 3": with_function([0], [4_000_000, 0, 0]),
    "invalid before word 13": with_kinds_but_no_calls(),
    "names repeat too often": assembled(
        ["f" * 10_000, NOTHING], [0, 0, 0, 1, *EMPTY_FUNCTION, 1000, *ENTRY * 1000]
    ),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_its_cause(tmp_path, cause):
    path = tmp_path / "model.wick"
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(ValueError, match=f"cannot load {path}: .*{cause}"):
        wick.load(path)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "no Wick model"),
        (GOOD, "too long"),
        (patched(GOOD, value_of(b"wick.code", GOOD) + 4, "<Q", 1 << 35), "larger than the limit"),
        (patched(GOOD, value_of(b"wick.strings", GOOD) + 4, "<Q", 1 << 32)[:200], "larger than the limit"),
    ],
    ids=["zeros", "tail", "code", "strings"],
)
def test_a_huge_file_is_not_read(tmp_path, start, cause):
    path = tmp_path / "model.wick"
    path.write_bytes(start)
    os.truncate(path, 1 << 36)
    before, faults = time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    with pytest.raises(ValueError, match=cause):
        wick.load(path)
    assert time.thread_time() - before < 1
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 1 << 15


def test_other_things_than_a_model(tmp_path):
    with pytest.raises(FileNotFoundError):
        wick.load(tmp_path / "missing.wick")
    with pytest.raises(IsADirectoryError):
        wick.load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    torch.save({"weight": torch.ones(2)}, tmp_path / "model.pt")
    writer = gguf.GGUFWriter(tmp_path / "llama.gguf", "llama")
    writer.add_token_list(["a", "b"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    for name, cause in (
        ("pipe", "a pipe"),
        ("model.pt", r"\.pt2 files"),
        ("llama.gguf", "holds no Wick model"),
    ):
        with pytest.raises(ValueError, match=cause):
            wick.load(tmp_path / name)


def test_the_texts_of_faults_belong_to_their_model(tmp_path):
    path = tmp_path / "model.wick"
    path.write_bytes(
        mended((FOLDER / "version_1" / "tables.wick").read_bytes().replace(b"out of", b"beyond"))
    )
    before = _native.fault_tag("RuntimeError", f"before {path}", False)
    with pytest.raises(IndexError, match="beyond"):
        wick.load(path)(np.ones((2, 4), "float32"), np.full((2, 3), 4))
    assert _native.fault_tag("RuntimeError", f"after {path}", False) == before + 1
