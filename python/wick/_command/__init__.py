"""The `wick` command. Only `export` and `check` import PyTorch."""

import argparse
import importlib
import io
import math
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from wick import _precision
from wick._command.terminal import first_paragraph, note

_FAILED = 2  # as argparse has it; 1 is a self-test that ran and failed
_CACHES = ("f32", "f16", "bf16", "int8")


def _whole(text: str, least: int = 0) -> int:
    if not (text.isdecimal() and least <= int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} on")
    return int(text)


def _count(text: str) -> int:
    return _whole(text, 1)


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds")
    return float(text)


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=8")
    return name, _count(size)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        raise ValueError(f"{message}; see {self.prog} --help")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="wick", description="Saves models to one file, and runs them without PyTorch.")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")

    def add(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.add_argument("--traceback", action="store_true", help="show the whole of an error")
        command.set_defaults(module=module)
        return command

    export = add(
        "export", "exporting", "save a .pt2 file, a GGUF file or a Hugging Face model as a .wick file"
    )
    export.add_argument(
        "source", help="a .pt2 file that you trust, a .gguf file, or a Hugging Face name or folder"
    )
    export.add_argument(
        "inputs",
        nargs="?",
        type=lambda word: [word],
        default=[],
        metavar="OUTPUT",
        help="default: the source's name, with .wick",
    )
    export.add_argument("-o", "--output", type=Path, metavar="FILE", help="the same")
    export.add_argument("--weights", choices=_precision.words("weights"), help="quantize the weights")
    export.add_argument(
        "--precision", choices=_precision.words("precision"), help="of products; default: f32"
    )
    pretrained = export.add_argument_group("for Hugging Face models")
    pretrained.add_argument("--no-head", action="store_true", help="leave out the task's head")
    pretrained.add_argument("--image-size", type=_count, metavar="SIDE", help="default: the model's own")
    pretrained.add_argument(
        "--labels", type=Path, metavar="FILE", help="also write the classes' names, one a line"
    )
    pretrained.add_argument(
        "--cache", choices=_CACHES, help="of a language model's keys and values; default: f32"
    )

    generate = add("generate", "generating", "write text with a language model")
    generate.add_argument("model", type=Path, help="a .wick file")
    generate.add_argument(
        "inputs",
        nargs="*",
        metavar="PROMPT",
        help="default: the standard input, or on a terminal a conversation",
    )
    generate.add_argument("--system", metavar="TEXT", help="the chat's system message")
    generate.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    generate.add_argument("--threads", type=_count, metavar="N", help="default: every core")
    settings = generate.add_argument_group("in place of the model's own settings")
    for name, kind, summary in (
        ("max-new-tokens", _count, None),
        ("temperature", float, "0 takes the likeliest token"),
        ("top-k", _whole, "0 keeps all"),
        ("top-p", float, None),
        ("min-p", float, None),
        ("repetition-penalty", float, None),
        ("seed", _whole, "default: a new one"),
        ("prompt-lookup", _whole, "guess that many tokens at a time from the earlier text"),
    ):
        settings.add_argument(f"--{name}", type=kind, metavar="X" if kind is float else "N", help=summary)

    info = add("info", "running", "list a model's functions, with their inputs and outputs")
    run = add("run", "running", "run a model on arrays from .npy and .npz files")
    bench = add("bench", "running", "time a model, on those arrays or on random ones")
    for command in (info, run, bench):
        command.add_argument("model", type=Path, help="a .wick file")
    for command in (run, bench):
        command.add_argument("inputs", nargs="*", metavar="INPUT", help="FILE.npy, NAME=FILE.npy or FILE.npz")
        command.add_argument("--function", metavar="NAME", help="default: the first")
        command.add_argument("--threads", type=_count, metavar="N", help="default: every core")
    run.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help=".npz, or .npy for one array; default: print"
    )
    bench.add_argument(
        "--size",
        type=_named_size,
        action="append",
        default=[],
        metavar="NAME=N",
        help="a variable size of the random inputs; default: 1 for a first dimension, else 128",
    )
    bench.add_argument("--seconds", type=_seconds, default=2.0, help="how long to go on; default: 2")
    add("check", "check", "print the versions and settings, and run a self-test")
    return parser


def _cause_of(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"this needs the package {error.name.partition('.')[0]}, which is not installed"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return first_paragraph(error)


def _is_option(word: str) -> bool:
    return word.startswith("-") and " " not in word


def main(words: Sequence[str] | None = None) -> int:
    parser, arguments = _parser(), argparse.Namespace(traceback=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # argparse ends a list of inputs at the first option, and leaves a later "--" in the rest.
        _, rest = parser.parse_known_args(words, arguments)
        end = [*rest, "--"].index("--")
        if rest and ("inputs" not in arguments or any(map(_is_option, rest[:end]))):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        del rest[end : end + 1]
        if not arguments.command:
            parser.print_help()
            return 0
        arguments.inputs = getattr(arguments, "inputs", []) + rest
        module = importlib.import_module(f"{__name__}.{arguments.module}")
        return getattr(module, arguments.command)(arguments) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        return 128 + signal.SIGPIPE
    except Exception as error:
        if arguments.traceback:
            raise
        note(f"wick: {_cause_of(error)}")
        return _FAILED
