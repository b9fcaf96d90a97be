"""Measurements that are more than one model's steady call: each module here is one, named by its file.

A suite has `def run(options: Options) -> Section`. It times Wick and its peers in turns, in processes of its
own, and checks their results. Names that start with an underscore are helpers.
"""

import importlib
import pkgutil
from dataclasses import dataclass, field

from bench.entry import Options
from bench.targets import Verdict

SUITES = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


@dataclass
class Section:
    title: str
    blocks: list[str] = field(default_factory=list)  # Markdown paragraphs and tables
    verdicts: list[Verdict] = field(default_factory=list)
    failure: str = ""  # a crash or a wrong result; a missed target is none


def run_suite(name: str, options: Options) -> Section:
    section: Section = importlib.import_module(f"{__name__}.{name}").run(options)
    return section
