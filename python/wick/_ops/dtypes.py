"""PyTorch's dtypes as the IR numbers them, and the dtype that each is computed in."""

import torch

TORCH_DTYPES: tuple[torch.dtype, ...] = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)

# A value of these is one of the IR's with one more dimension, its first, for the real and the imaginary part.
COMPLEX_DTYPES = (torch.complex64, torch.complex128)

_CODES = {dtype: code for code, dtype in enumerate(TORCH_DTYPES)}


def dtype_code(dtype: torch.dtype) -> int | None:
    """The IR's number for a dtype, or None if it lacks that dtype."""
    return _CODES.get(dtype)


def is_lowered(dtype: torch.dtype) -> bool:
    return dtype in _CODES or dtype in COMPLEX_DTYPES


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The narrowest dtype that the IR does arithmetic in and that holds every value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else torch.int64
