"""Checks the tree against the table of folders in docs/architecture.md. Usage: layers.py [ROOT]

A C include or Python import of another row's file must be in that row's "May use", or in theirs in turn. The
table may have no cycle, and no folder more than 30 files.
"""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

TABLE = "docs/architecture.md"
MOST_FILES = 30
# The folders whose sources need a row, and in which includes and imports are looked up.
SOURCE_ROOTS = ("include", "src", "python", "compat")
SOURCE_SUFFIXES = (".c", ".h", ".def", ".py", ".pyi")


class Layers:
    """A row is named by the last part of any of its paths; here it goes by its first path."""

    def __init__(self, page: str) -> None:
        table = re.search(r"^\| Folder .*\| May use \|\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
        if not table:
            sys.exit(f"{TABLE}: there is no table with the columns 'Folder' and 'May use'")
        cells = [line.strip("|").split("|") for line in table[1].splitlines()]
        rows = [(re.findall("`(.+?)`", row[0]), re.findall("`(.+?)`", row[-1])) for row in cells]
        self.row_of_path: dict[str, str] = {path: paths[0] for paths, _ in rows for path in paths}
        self.direct = {paths[0]: {self.row_named(name) for name in uses} for paths, uses in rows}
        self.allowed: dict[str, set[str]] = {}
        try:
            for row in graphlib.TopologicalSorter(self.direct).static_order():
                self.allowed[row] = {row}.union(*(self.allowed[used] for used in self.direct[row]))
        except graphlib.CycleError as error:
            sys.exit(f"{TABLE}: the folders form a cycle: {' uses '.join(reversed(error.args[1]))}")

    def row_named(self, name: str) -> str:
        rows = {row for path, row in self.row_of_path.items() if f"/{path}".endswith(f"/{name}")}
        if len(rows) != 1:
            sys.exit(f"{TABLE}: `{name}` names {len(rows)} rows")
        return rows.pop()

    def row_of(self, file: PurePosixPath) -> str | None:
        """By the longest path that holds the file. A package's row has its stub too."""
        for path in (file, file.with_suffix(""), *file.parents):
            if str(path) in self.row_of_path:
                return self.row_of_path[str(path)]
        return None


def included(file: PurePosixPath, text: str) -> Iterator[tuple[int, list[PurePosixPath]]]:
    """Each include's line, and the files that it may mean, the likeliest first."""
    for number, line in enumerate(text.splitlines(), 1):
        if match := re.match(r'\s*#\s*include "(.+?)"', line):
            yield number, [PurePosixPath(folder, match[1]) for folder in (file.parent, "src", "include")]


def imported(file: PurePosixPath, text: str) -> Iterator[tuple[int, list[PurePosixPath]]]:
    """The same for imports, those inside functions included."""
    for node in ast.walk(ast.parse(text, str(file))):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        roots, package = [PurePosixPath(root) for root in SOURCE_ROOTS], []
        if isinstance(node, ast.ImportFrom):
            roots = [file.parents[node.level - 1]] if node.level else roots
            package = node.module.split(".") if node.module else []
        for alias in node.names:
            modules = [
                root.joinpath(*parts)
                for parts in (package + alias.name.split("."), package)
                for root in roots
            ]
            yield (
                node.lineno,
                [PurePosixPath(f"{x}{end}") for x in modules for end in (".py", ".pyi", "/__init__.py")],
            )


def violations(root: Path) -> Iterator[str]:
    listing = ["git", "-C", str(root), "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.splitlines()
    files = {PurePosixPath(name) for name in names if (root / name).is_file()}
    for folder, count in sorted(Counter(file.parent for file in files).items()):
        if count > MOST_FILES:
            yield f"{folder}: has {count} files, and may have {MOST_FILES}"
    layers = Layers((root / TABLE).read_text())
    yield from (f"{TABLE}: there is no {path}" for path in layers.row_of_path if not (root / path).exists())
    for file in sorted(files):
        if file.parts[0] not in SOURCE_ROOTS or file.suffix not in SOURCE_SUFFIXES:
            continue
        if not (row := layers.row_of(file)):
            yield f"{file}: belongs to no row of {TABLE}"
            continue
        uses = imported if file.suffix.startswith(".py") else included
        for line, candidates in uses(file, (root / file).read_text()):
            used = next((layers.row_of(each) for each in candidates if each in files), None)
            if used and used not in layers.allowed[row]:
                yield f"{file}:{line}: {row} may not use {used}"


def main(root: Path) -> int:
    found = list(dict.fromkeys(violations(root)))
    print(*found, f"layers: {len(found)} violations", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parent.parent))
