"""The release of PyTorch/XLA whose interface this is. Libraries choose their code paths by it."""

__version__ = "2.9.0+wick"
