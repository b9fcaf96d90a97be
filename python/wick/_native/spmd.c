/* The functions behind wick.spmd: devices, shardings, and the marks and shards of the device's tensors. */
#include "spmd.h"

#include "device.h"
#include "trace/marks.h"

PyObject *wk_py_device_tuple(const int *devices, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) wk_py_fill(&tuple, i, PyLong_FromLong(devices[i]));
    return tuple;
}

static PyObject *requested_devices(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    int count;
    wk_error error;
    return wk_device_count(&count, &error) == WK_OK ? PyLong_FromLong(count) : wk_py_raise(&error);
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args) {
    int count, rank;
    PyObject *object;
    if (!PyArg_ParseTuple(args, "iiO", &count, &rank, &object)) return NULL;
    if (count < 1 || count > WK_MAX_DEVICES || rank < 0 || rank >= count)
        return PyErr_Format(PyExc_ValueError, "wick: cannot be device %d of %d", rank, count);
    const wk_peers *peers = object == Py_None ? NULL : wk_py_peers(object);
    if (PyErr_Occurred()) return NULL;
    wk_process_configure(peers ? (wk_devices){count, rank, 1} : (wk_devices){count, 0, count}, peers);
    Py_RETURN_NONE;
}

static bool read_spec(PyObject *groups, wk_spec *spec) {
    spec->rank = (int)PyTuple_Size(groups);
    if (spec->rank > WK_MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "a sharded tensor has at most %d dimensions, not %d", WK_MAX_RANK,
                     spec->rank);
        return false;
    }
    for (int d = 0; d < spec->rank; d++) {
        int64_t axes[WK_MAX_AXES];
        spec->axis_counts[d] = wk_py_read_ints(PyTuple_GetItem(groups, d), axes, WK_MAX_AXES);
        if (spec->axis_counts[d] < 0) return false;
        for (int i = 0; i < spec->axis_counts[d]; i++) spec->axes[d][i] = (int)axes[i];
    }
    return true;
}

static PyObject *sharding_on(const wk_mesh *mesh, const wk_spec *spec) {
    wk_sharding sharding;
    wk_error error;
    return wk_sharding_get(mesh, spec, &sharding, &error) == WK_OK ? PyLong_FromLong(sharding)
                                                                   : wk_py_raise(&error);
}

static PyObject *sharding(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *ids, *size_list, *groups;
    int64_t sizes[WK_MAX_AXES], count = 1;
    wk_spec spec;
    if (!PyArg_ParseTuple(args, "O!OO!", &PyTuple_Type, &ids, &size_list, &PyTuple_Type, &groups))
        return NULL;
    int axis_count = wk_py_read_ints(size_list, sizes, WK_MAX_AXES);
    if (axis_count < 0 || !read_spec(groups, &spec)) return NULL;
    for (int axis = 0; axis < axis_count; axis++)
        if (__builtin_mul_overflow(count, sizes[axis], &count)) count = 0;
    if (count != PyTuple_Size(ids)) return PyErr_Format(PyExc_ValueError, "the devices do not fill the mesh");
    int *devices = wk_alloc_array((size_t)count, sizeof(int));
    if (!devices) return PyErr_NoMemory();
    for (int64_t i = 0; i < count; i++) devices[i] = (int)PyLong_AsLong(PyTuple_GetItem(ids, i));
    PyObject *result = PyErr_Occurred() ? NULL : sharding_on(&(wk_mesh){axis_count, sizes, devices}, &spec);
    wk_free(devices);
    return result;
}

static PyObject *tiling(PyObject *Py_UNUSED(module), PyObject *args) {
    int number;
    if (!PyArg_ParseTuple(args, "i", &number)) return NULL;
    const wk_tile_assignment *found = wk_sharding_tiling(number);
    if (!found) return PyErr_Format(PyExc_ValueError, "%d is no sharding that splits", number);
    return Py_BuildValue("NN", wk_py_int_tuple(found->tiles.sizes, found->tiles.rank),
                         wk_py_device_tuple(found->devices, found->device_count));
}

/* For "O&": the window of a device tensor that has elements. */
static int read_window(PyObject *object, void *window) {
    wk_tensor tensor;
    if (!wk_tensor_read(object, &tensor)) return 0;
    if (tensor.device_type == WK_DEVICE_EXTENSION && tensor.data && wk_tensor_window(&tensor, window))
        return 1;
    PyErr_SetString(PyExc_TypeError,
                    "expected a device tensor with elements, of a dtype and rank that Wick has");
    return 0;
}

static PyObject *mark(PyObject *Py_UNUSED(module), PyObject *args) {
    wk_window window;
    int number;
    if (!PyArg_ParseTuple(args, "O&i", read_window, &window, &number)) return NULL;
    wk_trace_error error;
    return wk_device_none_or_raise(wk_trace_mark(&window, number, &error), &error);
}

static PyObject *unmark(PyObject *Py_UNUSED(module), PyObject *tensor) {
    wk_window window;
    if (!read_window(tensor, &window)) return NULL;
    wk_trace_error error;
    return wk_device_none_or_raise(wk_trace_unmark(&window, &error), &error);
}

static PyObject *state(PyObject *Py_UNUSED(module), PyObject *tensor) {
#define WK_SHARDING_STATE(name) #name,
    static const char *const names[] = {WK_SHARDING_STATES(WK_SHARDING_STATE)};
#undef WK_SHARDING_STATE
    wk_window window;
    if (!read_window(tensor, &window)) return NULL;
    wk_sharding_state found;
    wk_sharding number;
    wk_trace_error error;
    if (wk_trace_sharding(&window, &found, &number, &error) != WK_OK) return wk_device_raise(&error);
    return Py_BuildValue("si", names[found], (int)number);
}

static void end_loan(void *loan) { wk_loan_end(loan); }

static PyObject *lend_shard(PyObject *Py_UNUSED(module), PyObject *args) {
    wk_window window;
    int device, writable;
    if (!PyArg_ParseTuple(args, "O&ip", read_window, &window, &device, &writable)) return NULL;
    wk_loan *loan;
    void *data;
    wk_port shard;
    wk_trace_error error;
    if (wk_trace_lend_shard(&window, device, writable, &loan, &data, &shard, &error) != WK_OK)
        return wk_device_raise(&error);
    if (!loan) Py_RETURN_NONE;
    wk_tensor tensor = {.data = data,
                        .device_type = WK_DEVICE_CPU,
                        .rank = shard.shape.rank,
                        .element = wk_dtype_element(shard.dtype),
                        .sizes = shard.shape.sizes,
                        .strides = shard.layout.strides};
    return Py_BuildValue("iN", (int)shard.sharding, wk_tensor_wrap(&tensor, end_loan, loan));
}

static PyObject *cost_of(const wk_spmd_cost *cost) {
    PyObject *collectives = PyDict_New();
    for (int kind = 0; collectives && kind < WK_COLLECTIVE_COUNT; kind++) {
        if (cost->collectives[kind] == 0) continue;
        PyObject *item = Py_BuildValue("iL", cost->collectives[kind], (long long)cost->bytes[kind]);
        if (!item || PyDict_SetItemString(collectives, wk_collective_names[kind], item) < 0)
            Py_CLEAR(collectives);
        Py_XDECREF(item);
    }
    return Py_BuildValue("NLLiL", collectives, (long long)cost->multiplies, (long long)cost->temporary_bytes,
                         cost->unpartitioned_ops, (long long)cost->partition_ns);
}

static PyObject *describe(const wk_program *program) {
    int count = wk_process_devices().local_count;
    PyObject *costs = PyTuple_New(count);
    for (int local = 0; costs && local < count; local++)
        wk_py_fill(&costs, local, cost_of(wk_spmd_program_cost(program, local)));
    wk_text text = {0};
    wk_spmd_describe(program, &text);
    PyObject *result = Py_BuildValue("Ns", costs, text.data ? text.data : "");
    wk_free(text.data);
    return result;
}

static PyObject *take_last_program(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    wk_program *program = wk_process_take_last_program();
    if (!program) Py_RETURN_NONE;
    PyObject *result = describe(program);
    wk_program_free(program);
    return result;
}

PyMethodDef wk_py_spmd_functions[] = {
    {"spmd_requested_devices", requested_devices, METH_NOARGS, NULL},
    {"spmd_configure", configure, METH_VARARGS, NULL},
    {"spmd_sharding", sharding, METH_VARARGS, NULL},
    {"spmd_tiling", tiling, METH_VARARGS, NULL},
    {"spmd_mark", mark, METH_VARARGS, NULL},
    {"spmd_unmark", unmark, METH_O, NULL},
    {"spmd_state", state, METH_O, NULL},
    {"spmd_lend_shard", lend_shard, METH_VARARGS, NULL},
    {"spmd_take_last_program", take_last_program, METH_NOARGS, NULL},
    {0},
};
