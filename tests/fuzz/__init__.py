"""Random programs against eager. `python -m fuzz` runs them for a while, and shrinks those that fail."""
