"""`python -m wick` is the `wick` command, and `wick check` if it has no arguments."""

import sys

from wick._command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["check"]))
