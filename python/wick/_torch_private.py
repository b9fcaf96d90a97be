"""Every private PyTorch name that Wick uses; tests/test_torch_private.py checks what each must do.

Names from Dynamo and AOTAutograd are imported inside functions: loading those takes a second, which a
program that uses only the device should not pay.
"""

import torch

OpOverload = torch._ops.OpOverload
