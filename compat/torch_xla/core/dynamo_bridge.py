"""Where PyTorch's `openxla` backend looks for the bridge."""

from torch_xla._dynamo.dynamo_bridge import extract_compiled_graph

__all__ = ["extract_compiled_graph"]
