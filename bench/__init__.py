"""Wick beside its peers. Run `python -m bench --help`; docs/performance.md gives the method."""
