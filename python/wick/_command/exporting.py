"""`wick export`."""

import importlib
import logging
import os
import re
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wick._command.running import describe
from wick._command.terminal import progress
from wick._model import load

_GRAPH = re.compile(r"[^/]*/models/[^/]+\.json")
_RESULT_MODULE = re.compile(rb'"type\\": \\"(transformers\.(?:\w+\.)*modeling_\w+)\.\w+')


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
    if arguments.no_head or arguments.image_size or arguments.labels or arguments.cache:
        raise ValueError("--no-head, --image-size, --labels and --cache are for Hugging Face models")
    with open(arguments.source, "rb") as file:
        archive = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
        graphs = [name for name in archive.namelist() if _GRAPH.fullmatch(name)] if archive else []
        if not (archive and graphs):
            raise ValueError(
                f"{arguments.source} is no .pt2 file with a graph; torch.export.save writes those"
            )
        with progress(f"Loading {arguments.source}"):
            from wick import _export, _torch_private

            # PyTorch knows a class of results only once its module is imported.
            for module in {each for name in graphs for each in _RESULT_MODULE.findall(archive.read(name))}:
                importlib.import_module(module.decode())
            file.seek(0)
            programs = _torch_private.programs_in(file)
    with progress("Exporting"):
        _export.export(programs["model"] if [*programs] == ["model"] else programs, output, options=options)


def export(arguments: Namespace) -> None:
    source = Path(os.path.abspath(arguments.source))
    is_file = source.is_file() or (source.suffix in (".pt2", ".gguf") and not source.is_dir())
    is_program = is_file and source.suffix != ".gguf"
    output, *others = [*map(Path, arguments.inputs), *filter(None, [arguments.output])] or [
        Path(f"{source.stem if is_file else source.name}.wick")
    ]
    if others:
        raise ValueError(f"there is one output, but both {output} and {others[0]} are named")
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
