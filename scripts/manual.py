"""A hook for MkDocs: adds the pages that live outside docs/, so that their links are checked too."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Files, config: Any) -> Files:
    for source, page in PAGES.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    header = (ROOT / "include/wick.h").read_text("utf-8")
    files.append(File.generated(config, "c-reference.md", content=f"# C reference\n\n```c\n{header}```\n"))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for source, page in PAGES.items():
        for before, after in ("../../", "../"), ("../", ""), ("", ""):
            markdown = markdown.replace(f"]({before}{source}", f"]({after}{page}")
    return markdown.replace("](../include/wick.h", "](c-reference.md")
