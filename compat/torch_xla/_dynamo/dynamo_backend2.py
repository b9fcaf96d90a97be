"""The second `torch.compile` backend: Wick's own, with the bridge's metrics."""

from torch_xla._dynamo.dynamo_bridge import backend as dynamo_backend

__all__ = ["dynamo_backend"]
