"""The mock driver behaves as the reference of NVIDIA's driver API says."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

from cuda.mock import driver
from cuda.mock.calls import (
    HEADER,
    DriverError,
    assemble,
    call,
    download,
    function,
    kernel_text,
    launch,
    load,
    make,
    upload,
    use_device,
)

INCREMENT = "red.global.add.u32 [%rd0], 1;"
ZERO = np.zeros(1, np.uint32)
BLOCKING, NON_BLOCKING = 0, 1
GLOBAL, THREAD_LOCAL, RELAXED = range(3)


@pytest.fixture(autouse=True)
def on_device_0():
    use_device(0)
    yield
    use_device(0)
    driver.recover()


def fails(name):
    return pytest.raises(DriverError, match=name)


def in_another_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


def mapped_counter():
    pointer = make("cuMemHostAlloc", c_size_t(4), 2)
    counter = c_int.from_address(pointer.value)
    counter.value = 0
    return counter, make("cuMemHostGetDevicePointer_v2", pointer, 0)


def end_capture(stream):
    graph = c_void_p()
    call("cuStreamEndCapture", stream, byref(graph))
    return graph


def capture_status(stream):
    status = c_int()
    call("cuStreamIsCapturing", stream, byref(status))
    return status.value


def test_a_launch_runs_only_when_its_stream_is_waited_for():
    counter, address = mapped_counter()
    stream, before = make("cuStreamCreate", NON_BLOCKING), driver.counts()
    launch(function(INCREMENT), address, stream=stream)
    call("cuStreamSynchronize", None)
    assert counter.value == 0
    call("cuStreamSynchronize", stream)
    assert counter.value == 1
    assert driver.last_stream() == stream.value
    assert driver.counts() - before == driver.Counts(
        modules=1, kernels=1, launches=1, synchronizations=2, calls=5
    )


@pytest.mark.parametrize("flags, seen", [(BLOCKING, 1), (NON_BLOCKING, 0)])
def test_the_legacy_stream_waits_only_for_blocking_streams(flags, seen):
    address = upload(ZERO)
    launch(function(INCREMENT), address, stream=make("cuStreamCreate", flags))
    assert download(address, ZERO)[0] == seen


def test_an_event_stands_for_the_work_before_it():
    counter, address = mapped_counter()
    stream, event, kernel = (
        make("cuStreamCreate", NON_BLOCKING),
        make("cuEventCreate", 0),
        function(INCREMENT),
    )
    launch(kernel, address, stream=stream)
    call("cuEventRecord", event, stream)
    launch(kernel, address, stream=stream)
    with fails("NOT_READY"):
        call("cuEventQuery", event)
    call("cuStreamWaitEvent", None, event, 0)
    call("cuStreamSynchronize", None)
    assert counter.value == 1


def test_each_thread_has_its_own_stack_of_contexts():
    with fails("INVALID_CONTEXT"):
        in_another_thread(lambda: upload(ZERO))
    first, second = make("cuCtxGetCurrent"), make("cuDevicePrimaryCtxRetain", 1)
    call("cuCtxPushCurrent_v2", second)
    assert make("cuCtxPopCurrent_v2").value == second.value != first.value == make("cuCtxGetCurrent").value
    with fails("INVALID_DEVICE"):
        make("cuDeviceGet", 2)


def test_nothing_of_one_context_works_in_another():
    kernel, stream, address = function(INCREMENT), make("cuStreamCreate", 0), upload(ZERO)
    use_device(1)
    with fails("INVALID_HANDLE.*module"):
        launch(kernel, upload(ZERO))
    with fails("INVALID_HANDLE.*stream"):
        launch(function(INCREMENT), upload(ZERO), stream=stream)
    with fails("another context"):
        download(address, ZERO)
    launch(function(INCREMENT), address)
    with fails("ILLEGAL_ADDRESS"):
        call("cuStreamSynchronize", None)


def test_a_kernels_error_is_late_and_sticks_to_its_context():
    launch(function("trap;"), upload(ZERO))
    address = make("cuMemAlloc_v2", c_size_t(4))
    for later in [lambda: download(address, ZERO), lambda: upload(ZERO), lambda: function(INCREMENT)]:
        with fails("LAUNCH_FAILED: kernel k, line 8"):
            later()
    use_device(1)
    assert download(upload(ZERO), ZERO) == 0


@pytest.mark.parametrize("geometry", [{"threads": 257}, {"threads": 0}, {"blocks": 0}, {"rows": 65536}])
def test_a_launch_past_the_limits_is_refused(geometry):
    with fails("INVALID_VALUE"):
        launch(function(INCREMENT), upload(ZERO), **geometry)


@pytest.mark.parametrize("version, limit", [("7.8", 4096), ("8.1", 32764)])
def test_the_version_limits_the_parameters(version, limit, tmp_path):
    text = HEADER.replace("7.8", version) + ".visible .entry k(.param .align 4 .b8 p[%d]) { ret; }"
    load(text % limit)
    with fails("too much parameter space"):
        load(text % (limit + 4))
    assert not assemble(text % limit, tmp_path)
    assert assemble(text % (limit + 260), tmp_path)  # ptxas allows 256 bytes more than the ISA does.


def test_a_load_error_fills_the_log():
    log = ctypes.create_string_buffer(b"x" * 20)
    values = (c_void_p * 2)(ctypes.addressof(log), 8)
    with fails("INVALID_PTX"):
        make("cuModuleLoadDataEx", (HEADER + kernel_text("nop;")).encode(), 2, (c_int * 2)(5, 6), values)
    assert (log.value, values[1]) == (b"line 8:", 7)


def test_modules_are_saved_for_ptxas(tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_CUDA_PTX", str(tmp_path / "ptx"))
    function(INCREMENT)
    function(INCREMENT)
    assert [path.read_text() for path in tmp_path.glob("ptx/*.ptx")] == [HEADER + kernel_text(INCREMENT)]


def test_an_unloaded_modules_kernels_are_gone():
    module, address = load(HEADER + kernel_text(INCREMENT)), upload(ZERO)
    with fails("NOT_FOUND"):
        make("cuModuleGetFunction", module, b"other")
    kernel = make("cuModuleGetFunction", module, b"k")
    launch(kernel, address)
    call("cuModuleUnload", module)
    with fails("INVALID_HANDLE"):
        launch(kernel, address)
    with fails("unloaded before it ran"):
        call("cuStreamSynchronize", None)


def test_only_mapped_host_memory_has_a_device_pointer():
    with fails("INVALID_VALUE"):
        make("cuMemHostGetDevicePointer_v2", make("cuMemHostAlloc", c_size_t(4), 0), 0)


def test_a_graph_runs_at_each_launch_and_not_at_its_capture():
    counter, address = mapped_counter()
    stream, kernel = make("cuStreamCreate", NON_BLOCKING), function(INCREMENT)
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    launch(kernel, address, stream=stream)
    assert (capture_status(stream), capture_status(None)) == (1, 0)
    executable = make("cuGraphInstantiateWithFlags", end_capture(stream), ctypes.c_uint64(0))
    for launches in range(3):
        call("cuCtxSynchronize")
        assert counter.value == launches
        call("cuGraphLaunch", executable, None)


@pytest.mark.parametrize(
    "mode, action",
    [
        (RELAXED, lambda stream: call("cuStreamSynchronize", stream)),
        (RELAXED, lambda stream: call("cuCtxSynchronize")),
        (THREAD_LOCAL, lambda stream: make("cuMemAlloc_v2", c_size_t(4))),
        (THREAD_LOCAL, lambda stream: mapped_counter()),
        (THREAD_LOCAL, lambda stream: function(INCREMENT)),
        (GLOBAL, lambda stream: in_another_thread(lambda: (use_device(0), upload(ZERO)))),
    ],
)
def test_an_unsafe_call_invalidates_a_capture(mode, action):
    stream = make("cuStreamCreate", NON_BLOCKING)
    call("cuStreamBeginCapture_v2", stream, mode)
    with fails("STREAM_CAPTURE_UNSUPPORTED"):
        action(stream)
    assert capture_status(stream) == 2
    with fails("STREAM_CAPTURE_INVALIDATED"):
        end_capture(stream)
    assert capture_status(stream) == 0


def test_a_relaxed_thread_may_allocate_during_a_capture():
    stream, mode = make("cuStreamCreate", NON_BLOCKING), c_int(RELAXED)
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    make("cuMemAlloc_v2", c_size_t(4))
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    assert end_capture(stream).value


def test_the_legacy_stream_is_unusable_while_a_blocking_one_captures():
    stream, kernel, address = make("cuStreamCreate", BLOCKING), function(INCREMENT), upload(ZERO)
    with fails("STREAM_CAPTURE_UNSUPPORTED"):
        call("cuStreamBeginCapture_v2", None, GLOBAL)
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    with fails("STREAM_CAPTURE_IMPLICIT"):
        launch(kernel, address)
    with fails("STREAM_CAPTURE_INVALIDATED"):
        end_capture(stream)


def test_a_stream_that_joined_a_capture_must_be_waited_for():
    stream, side = make("cuStreamCreate", NON_BLOCKING), make("cuStreamCreate", NON_BLOCKING)
    event, kernel, address = make("cuEventCreate", 0), function(INCREMENT), upload(ZERO)
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    call("cuEventRecord", event, stream)
    call("cuStreamWaitEvent", side, event, 0)
    launch(kernel, address, stream=side)
    with fails("STREAM_CAPTURE_UNJOINED"):
        end_capture(stream)


def test_the_nth_call_fails_once():
    with driver.failing_call(2) as failed:
        make("cuStreamCreate", 0)
        assert not failed()
        with fails("OUT_OF_MEMORY"):
            make("cuStreamCreate", 0)
        make("cuStreamCreate", 0)
        assert failed()
