"""`wick export`."""

import logging
import os
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wick._command.running import describe
from wick._command.terminal import progress
from wick._model import load


@contextmanager
def _quiet() -> Iterator[None]:
    """The libraries' warnings are about calls that Wick made, which the user cannot change."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _export_program(arguments: Namespace, output: Path, options: dict[str, str]) -> None:
    if arguments.no_head or arguments.image_size or arguments.labels:
        raise ValueError("--no-head, --image-size and --labels are for Hugging Face models")
    with open(arguments.source, "rb") as file:
        if not zipfile.is_zipfile(file) or not any(
            name.endswith(("archive_format", "serialized_exported_program.json"))
            for name in zipfile.ZipFile(file).namelist()
        ):
            raise ValueError(f"{arguments.source} is no .pt2 file; torch.export.save writes those")
        with progress(f"Loading {arguments.source}"):
            import torch

            from wick import _export

            file.seek(0)
            program = torch.export.load(file)
    with progress("Exporting"):
        _export.export(program, output, options=options)


def export(arguments: Namespace) -> None:
    source = Path(os.path.abspath(arguments.source))
    is_program = source.is_file() or (source.suffix == ".pt2" and not source.is_dir())
    output = arguments.output or Path(f"{source.stem if is_program else source.name}.wick")
    for path in filter(None, (output, arguments.labels)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
        if path.resolve() == source.resolve():
            raise ValueError(f"{path} would replace the source")
    options = {name: value for name in ("weights", "precision") if (value := getattr(arguments, name))}
    with _quiet():
        if is_program:
            _export_program(arguments, output, options)
        else:
            with progress("Importing PyTorch and Transformers"):
                from wick._command import pretrained
            pretrained.export(arguments, output, options)
    describe(output, load(output))
