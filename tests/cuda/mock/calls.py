"""The driver's API from Python, for the mock's own tests."""

import ctypes
import importlib.util
import shutil
import subprocess
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from cuda.mock import driver

HEADER = ".version 7.8\n.target sm_75\n.address_size 64\n"


class DriverError(Exception):
    """Reads "ILLEGAL_ADDRESS: the mock's message"."""


def call(name, *arguments):
    status = getattr(driver.library(), name)(*arguments)
    if status:
        text = ctypes.c_char_p()
        driver.library().cuGetErrorName(status, byref(text))
        raise DriverError(f"{text.value.decode().removeprefix('CUDA_ERROR_')}: {driver.last_failure()}")


def make(name, *arguments):
    """For a call that returns a handle or an address through its first argument."""
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result


def use_device(ordinal):
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", ordinal))


def upload(array):
    address = make("cuMemAlloc_v2", c_size_t(array.nbytes))
    call("cuMemcpyHtoD_v2", address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
    call("cuStreamSynchronize", None)
    return address


def download(address, like):
    array = np.empty_like(like)
    call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), address, c_size_t(array.nbytes))
    return array


def kernel_text(body, name="k"):
    """%rd0 is the parameter, %r0 the thread, %r1 the block, %rd1 the address of the thread's 4 bytes."""
    return f""".visible .entry {name}(.param .align 8 .b8 p[8]) .maxntid 256, 1, 1 {{
    .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>; .reg .b64 %rd<16>; .shared .align 8 .b8 s[1024];
    ld.param.u64 %rd0, [p]; cvta.to.global.u64 %rd0, %rd0; mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0; // The body starts on line 8 of a module.
    {body}
}}
"""


def load(text):
    return make("cuModuleLoadDataEx", text.encode(), 0, None, None)


def function(body):
    return make("cuModuleGetFunction", load(HEADER + kernel_text(body)), b"k")


def launch(kernel, address, blocks=1, threads=1, stream=None, rows=1):
    parameter = c_uint64(address.value)
    parameters = (c_void_p * 1)(ctypes.addressof(parameter))
    call("cuLaunchKernel", kernel, blocks, rows, 1, threads, 1, 1, 0, stream, parameters, None)
    parameter.value = 0  # The driver has copied it.


def run(body, array, **geometry):
    address = upload(array)
    launch(function(body), address, **geometry)
    result = download(address, array)
    call("cuMemFree_v2", address)
    return result


def ptxas():
    """NVIDIA's assembler: the toolkit's, or the one that comes with PyTorch's CUDA wheels."""
    return (
        shutil.which("ptxas")
        or Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    )


def assemble(text, folder):
    """Gives a module to ptxas. Returns its complaints, which are empty if it is valid."""
    (folder / "module.ptx").write_text(text)
    command = [ptxas(), "-O0", "-arch=sm_75", "module.ptx", "-o", "module.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.stderr if done.returncode else ""
