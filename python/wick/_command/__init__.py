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
from wick._command.terminal import note

_FAILED = 2  # as argparse has it; 1 is a self-test that ran and failed


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 on")
    return int(text)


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

    export = add("export", "exporting", "save a .pt2 file or a Hugging Face model as a .wick file")
    export.add_argument("source", help="a .pt2 file that you trust, or a Hugging Face name or folder")
    export.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: the source's name, with .wick"
    )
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
    paragraph = str(error).strip().partition("\n\n")[0].removeprefix("wick: ")
    return " ".join(line.strip() for line in paragraph.split("\n")) or type(error).__name__


def main(words: Sequence[str] | None = None) -> int:
    parser, arguments = _parser(), argparse.Namespace(traceback=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # argparse ends a list of inputs at the first option.
        _, rest = parser.parse_known_args(words, arguments)
        if rest and ("inputs" not in arguments or any(word.startswith("-") for word in rest)):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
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
