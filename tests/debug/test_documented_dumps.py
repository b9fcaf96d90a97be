import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


def test_the_architecture_page_shows_what_its_example_prints():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    printed = subprocess.run(
        [sys.executable, "-c", example],
        env=os.environ | {"WICK_DEBUG": "ir,times"},
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    dumps = re.findall(r"```\n(wick: .*?)```", PAGE, re.S)
    assert len(dumps) == 3
    for dump in dumps:
        assert dump in re.sub(r"(?m)^ *[\d.]+ us  ", "", printed)
