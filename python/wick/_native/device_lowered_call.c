/* Replaying a lowered call on new arguments. */
#include "device_lowered_call.h"

#include "base/numbers.h"
#include "trace/inspect.h"
#include <stdlib.h>
#include <string.h>

/* As in wick._ops.lowered. */
enum { SEED = -1, OFFSET = -2 };

typedef struct {
    int leaf;
    wk_dtype dtype;
    bool limited;
    double limits[2];
} input;

/* Where an output goes: into an argument, or into a new tensor if `leaf` is negative. */
typedef struct {
    int output, leaf;
    wk_window window;
    bool is_complex; /* the new tensor, whose parts the output holds */
} target;

struct wk_lowered_call {
    PyObject_HEAD wk_fragment *fragment;
    input *inputs;
    target *targets;
    int input_count, target_count;
    int leaf_count;   /* one more than the highest leaf that it uses */
    int device_index; /* of new tensors */
    long long random_count;
    int allow_equal; /* an argument may be the very tensor that is written to */
    /* None, a target's number, ~leaf, or a tuple or list of these. */
    PyObject *result;
};

static PyTypeObject *lowered_call_type;

const wk_lowered_call *wk_py_lowered_call(PyObject *object) {
    if (Py_IS_TYPE(object, lowered_call_type)) return (wk_lowered_call *)object;
    PyErr_SetString(PyExc_TypeError, "expected a LoweredCall");
    return NULL;
}

size_t wk_lowered_call_bytes(const wk_lowered_call *lowered) {
    return sizeof *lowered + sizeof(input) * (size_t)lowered->input_count +
           sizeof(target) * (size_t)lowered->target_count + wk_fragment_bytes(lowered->fragment);
}

static double real_of(const wk_leaf *leaf) {
    return leaf->kind == WK_LEAF_REAL ? leaf->real : (double)leaf->integer;
}

bool wk_lowered_call_serves(const wk_lowered_call *lowered, const wk_arguments *arguments) {
    for (int i = 0; i < lowered->input_count; i++) {
        const input *source = &lowered->inputs[i];
        if (!source->limited || source->leaf >= arguments->count) continue;
        double number = real_of(&arguments->leaves[source->leaf]);
        if (!(source->limits[0] <= number && number <= source->limits[1])) return false;
    }
    return true;
}

typedef struct {
    const wk_window *window;
    bool is_written;
} extent;

static int by_address(const void *first, const void *second) {
    const wk_address a = ((const extent *)first)->window->address,
                     b = ((const extent *)second)->window->address;
    return (a > b) - (a < b);
}

/* In the order of addresses, each can meet only those that start before it ends. */
static bool any_meets_a_write(extent *extents, int count, bool allow_equal) {
    qsort(extents, (size_t)count, sizeof *extents, by_address);
    for (const extent *a = extents; a + 1 < extents + count; a++) {
        const wk_address end = wk_window_end(a->window);
        for (const extent *b = a + 1; b < extents + count && b->window->address < end; b++)
            if ((a->is_written || b->is_written) && wk_windows_overlap(a->window, b->window) &&
                !(allow_equal && wk_windows_equal(a->window, b->window)))
                return true;
    }
    return false;
}

/* `extents` has room for the leaves. */
static bool overlaps(const wk_lowered_call *lowered, const wk_arguments *arguments, extent *extents) {
    for (int i = 0; i < arguments->count; i++) extents[i] = (extent){&arguments->leaves[i].window, false};
    for (const target *each = lowered->targets; each < lowered->targets + lowered->target_count; each++) {
        if (each->leaf < 0) continue;
        const wk_leaf *written = &arguments->leaves[each->leaf];
        if (written->kind != WK_LEAF_TENSOR) return true;
        wk_map map = wk_window_map(&written->window);
        if (!wk_map_is_injective(&written->window.shape, &map)) return true;
        extents[each->leaf].is_written = true;
    }
    int count = 0;
    for (int i = 0; i < arguments->count; i++)
        if (arguments->leaves[i].kind == WK_LEAF_TENSOR && wk_shape_count(&extents[i].window->shape) > 0)
            extents[count++] = extents[i];
    return any_meets_a_write(extents, count, lowered->allow_equal);
}

bool wk_lowered_call_overlaps(const wk_lowered_call *lowered, const wk_arguments *arguments) {
    /* Targets that are arguments come last. */
    if (lowered->target_count == 0 || lowered->targets[lowered->target_count - 1].leaf < 0) return false;
    if (lowered->leaf_count > arguments->count) return true;
    extent few[64];
    extent *extents =
        arguments->count <= WK_COUNT_OF(few) ? few : wk_alloc_array((size_t)arguments->count, sizeof *few);
    bool may_overlap = !extents || overlaps(lowered, arguments, extents);
    if (extents != few) wk_free(extents);
    return may_overlap;
}

int64_t wk_leaf_element(const wk_leaf *leaf, wk_dtype dtype) {
    union {
        int64_t integer;
        double real;
        float single;
        bool truth;
    } element = {0};
    double real = real_of(leaf);
    bool is_real = leaf->kind == WK_LEAF_REAL;
    switch (dtype) {
    case WK_BOOL: element.truth = real != 0; break;
    case WK_F32: element.single = is_real ? (float)real : (float)leaf->integer; break;
    case WK_F64: element.real = real; break;
    default:
        element.integer = !is_real                           ? leaf->integer
                          : real >= -0x1p63 && real < 0x1p63 ? (int64_t)real
                                                             : INT64_MIN;
    }
    return element.integer;
}

/* A generator among the arguments gives the call a stream of its own, and leaves the device's alone. */
static bool read_random_operand(const input *source, PyObject *generator, wk_operand *operand) {
    *operand = (wk_operand){.kind = generator              ? WK_FROM_SCALAR
                                    : source->leaf == SEED ? WK_FROM_SEED
                                                           : WK_FROM_OFFSET};
    if (!generator || source->leaf != SEED) return true;
    PyObject *seed = PyObject_CallFunctionObjArgs(wk_device.draw_seed, generator, NULL);
    operand->scalar = seed ? PyLong_AsLongLong(seed) : 0;
    Py_XDECREF(seed);
    return !PyErr_Occurred();
}

static bool read_operand(const input *source, const wk_arguments *arguments, wk_operand *operand) {
    if (source->leaf < 0) return read_random_operand(source, arguments->generator, operand);
    const wk_leaf *leaf = &arguments->leaves[source->leaf];
    if (leaf->kind == WK_LEAF_TENSOR) {
        *operand = (wk_operand){.kind = WK_FROM_WINDOW, .window = &leaf->window};
    } else if (wk_leaf_is_number(leaf)) {
        *operand = (wk_operand){.kind = WK_FROM_SCALAR,
                                .scalar = wk_leaf_element(leaf, source->dtype),
                                .unrounded = leaf->kind == WK_LEAF_REAL ? &leaf->real : NULL,
                                .limits = source->limited ? source->limits : NULL};
    } else if (leaf->kind == WK_LEAF_CPU_SCALAR && leaf->window.dtype == source->dtype) {
        *operand = (wk_operand){.kind = WK_FROM_SCALAR, .scalar = leaf->integer};
    } else {
        PyErr_Format(PyExc_TypeError, "argument %d should be a tensor on the device or a number",
                     source->leaf);
        return false;
    }
    return true;
}

typedef struct {
    PyObject *tensor;
    wk_window window;
} fresh;

static bool prepare_write(const target *place, const wk_arguments *arguments, int device_index, fresh *made,
                          wk_write *write) {
    if (place->leaf < 0) {
        made->window = place->window;
        made->tensor =
            (place->is_complex ? wk_device_complex_new : wk_device_tensor_new)(&made->window, device_index);
        *write = (wk_write){place->output, &made->window};
        return made->tensor != NULL;
    }
    *write = (wk_write){place->output, &arguments->leaves[place->leaf].window};
    if (arguments->leaves[place->leaf].kind == WK_LEAF_TENSOR) return true;
    PyErr_Format(PyExc_TypeError, "argument %d is written to, so it should be on the device", place->leaf);
    return false;
}

static PyObject *build_result(PyObject *form, const wk_arguments *arguments, const fresh *made) {
    if (form == Py_None) Py_RETURN_NONE;
    if (PyLong_Check(form)) {
        long index = PyLong_AsLong(form);
        return Py_NewRef(index >= 0 ? made[index].tensor : arguments->leaves[~index].object);
    }
    bool is_list = PyList_Check(form);
    Py_ssize_t count = Py_SIZE(form);
    PyObject *result = is_list ? PyList_New(count) : PyTuple_New(count);
    for (Py_ssize_t i = 0; result && i < count; i++) {
        PyObject *item = build_result((is_list ? PyList_GetItem : PyTuple_GetItem)(form, i), arguments, made);
        if (!item || (is_list ? PyList_SetItem : PyTuple_SetItem)(result, i, item) < 0) Py_CLEAR(result);
    }
    return result;
}

/* `made` is zeroed, and is followed by room for the writes and the operands. */
static PyObject *record(const wk_lowered_call *lowered, const wk_arguments *arguments, fresh *made) {
    wk_write *writes = (wk_write *)(made + lowered->target_count);
    wk_operand *operands = (wk_operand *)(writes + lowered->target_count);
    for (int i = 0; i < lowered->input_count; i++)
        if (!read_operand(&lowered->inputs[i], arguments, &operands[i])) return NULL;
    for (int i = 0; i < lowered->target_count; i++)
        if (!prepare_write(&lowered->targets[i], arguments, lowered->device_index, &made[i], &writes[i]))
            return NULL;
    wk_call call = {lowered->fragment, operands, writes, lowered->target_count,
                    arguments->generator ? 0 : lowered->random_count};
    wk_trace_error error;
    if (wk_trace_record(&call, &error) != WK_OK) return wk_device_raise(&error);
    return build_result(lowered->result, arguments, made);
}

PyObject *wk_lowered_call_record(const wk_lowered_call *lowered, const wk_arguments *arguments) {
    if (arguments->count < lowered->leaf_count)
        return PyErr_Format(PyExc_TypeError, "expected at least %d arguments", lowered->leaf_count);
    fresh *made = wk_alloc((sizeof(fresh) + sizeof(wk_write)) * (size_t)lowered->target_count +
                           sizeof(wk_operand) * (size_t)lowered->input_count);
    if (!made) return PyErr_NoMemory();
    PyObject *result = record(lowered, arguments, made);
    for (int i = 0; i < lowered->target_count; i++) Py_XDECREF(made[i].tensor);
    wk_free(made);
    return result;
}

static PyObject *call_lowered_call(PyObject *self, PyObject *args, PyObject *kwargs) {
    wk_arguments arguments;
    int outcome = wk_arguments_read(&arguments, args, kwargs);
    if (outcome == 0)
        PyErr_Format(PyExc_TypeError,
                     "argument %d is not on the device, or has a type or rank that Wick lacks",
                     arguments.count - 1);
    PyObject *result = outcome == 1 ? wk_lowered_call_record((wk_lowered_call *)self, &arguments) : NULL;
    wk_arguments_free(&arguments);
    return result;
}

static bool parse_input(PyObject *item, input *parsed) {
    PyObject *limits;
    if (!PyArg_ParseTuple(item, "iO", &parsed->leaf, &limits)) return false;
    parsed->limited = limits != Py_None;
    return !parsed->limited || PyArg_ParseTuple(limits, "dd", &parsed->limits[0], &parsed->limits[1]);
}

static bool parse_target(PyObject *item, const wk_graph *graph, target *parsed) {
    PyObject *strides;
    int is_complex = false;
    if (!PyArg_ParseTuple(item, "iiO|p", &parsed->output, &parsed->leaf, &strides, &is_complex)) return false;
    parsed->is_complex = is_complex;
    if (parsed->output < 0 || parsed->output >= graph->output_count) {
        PyErr_Format(PyExc_ValueError, "the fragment has no output %d", parsed->output);
        return false;
    }
    const wk_node *node = &graph->nodes[graph->outputs[parsed->output].value];
    parsed->window = (wk_window){.dtype = node->dtype, .shape = node->shape};
    return wk_py_read_ints(strides, parsed->window.strides, WK_MAX_RANK) >= 0;
}

static bool parse_lowered_call(wk_lowered_call *lowered, PyObject *args) {
    PyObject *fragment, *inputs, *targets, *result;
    const char *name;
    if (!PyArg_ParseTuple(args, "OO!O!OLpis", &fragment, &PyList_Type, &inputs, &PyList_Type, &targets,
                          &result, &lowered->random_count, &lowered->allow_equal, &lowered->device_index,
                          &name))
        return false;
    const wk_graph *graph = wk_py_graph(fragment);
    if (!graph) return false;
    lowered->result = Py_NewRef(result);
    lowered->input_count = graph->input_count;
    lowered->target_count = (int)PyList_Size(targets);
    lowered->inputs = wk_alloc_array((size_t)lowered->input_count, sizeof(input));
    lowered->targets = wk_alloc_array((size_t)lowered->target_count, sizeof(target));
    lowered->fragment = wk_fragment_new(graph);
    if (!lowered->inputs || !lowered->targets || !lowered->fragment ||
        !wk_fragment_set_name(lowered->fragment, name))
        return PyErr_NoMemory();

    for (int i = 0; i < lowered->input_count; i++) {
        PyObject *item = PyList_GetItem(inputs, i);
        if (!item || !parse_input(item, &lowered->inputs[i])) return false;
        lowered->inputs[i].dtype = graph->nodes[graph->inputs[i]].dtype;
        lowered->leaf_count = (int)wk_max(lowered->leaf_count, lowered->inputs[i].leaf + 1);
    }
    for (int i = 0; i < lowered->target_count; i++) {
        if (!parse_target(PyList_GetItem(targets, i), graph, &lowered->targets[i])) return false;
        lowered->leaf_count = (int)wk_max(lowered->leaf_count, lowered->targets[i].leaf + 1);
    }
    return true;
}

static PyObject *new_lowered_call(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !parse_lowered_call((wk_lowered_call *)self, args)) Py_CLEAR(self);
    return self;
}

static void free_lowered_call(PyObject *self) {
    wk_lowered_call *lowered = (wk_lowered_call *)self;
    wk_fragment_release(lowered->fragment);
    wk_free(lowered->inputs);
    wk_free(lowered->targets);
    Py_XDECREF(lowered->result);
    PyObject_Free(self);
    Py_DECREF(lowered_call_type);
}

int wk_py_add_lowered_call(PyObject *module) {
    PyType_Slot slots[] = {{Py_tp_new, new_lowered_call},
                           {Py_tp_dealloc, free_lowered_call},
                           {Py_tp_call, call_lowered_call},
                           {0}};
    PyType_Spec spec = {"wick._native.LoweredCall", sizeof(wk_lowered_call), 0, Py_TPFLAGS_DEFAULT, slots};
    lowered_call_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return lowered_call_type ? PyModule_AddType(module, lowered_call_type) : -1;
}
