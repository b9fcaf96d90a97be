"""The parts of the `sweep` suite. `python -m bench.suites._sweep` runs single models of it."""
