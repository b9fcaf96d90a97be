"""Gives this process two mock GPUs, which PyTorch uses as `cuda:0` and `cuda:1`.

    from cuda.mock.install import install  # with tests/ on the path
    install()  # before anything imports torch

PyTorch's allocators, streams, events, generators and CUDA graphs are its own, over runtime.c. Its kernels are
not: see eager.py. The caching allocator hides a small overrun of a tensor inside one of its segments; with
PYTORCH_NO_CUDA_MEMORY_CACHING=1 each storage is an allocation of its own, but nothing can be captured.
"""

import sys

from cuda.mock import driver


def install():
    if "cuda.mock.eager" in sys.modules:
        return
    if "torch" in sys.modules:
        raise RuntimeError("the mock must be installed before torch is imported")
    driver.library()

    import torch

    from cuda.mock import eager

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    # NVML would count the machine's real GPUs.
    torch.cuda._device_count_nvml = lambda: -1
    # Unlike a GPU, the mock survives a fork.
    torch.cuda._is_in_bad_fork = lambda: False
    eager.register()
