/* _native.specialize: walks a segment's template with one call's sizes, and splices the fragment of each of
 * its calls into one graph. Only a call whose signature is new runs Python. wick._compile.template describes
 * templates, and wick._compile.builder fragments. */
#include "call.h"

#include "base/memo.h"
#include "base/numbers.h"
#include "signature.h"
#include <math.h>
#include <string.h>

#define FRAGMENT_BYTES ((size_t)16 << 20)
/* About what the Python objects around a fragment's graph take. */
#define FRAGMENT_OVERHEAD 1024

/* The kinds of step that need no fragment. */
enum { CONSTANT = -1, ARITHMETIC = -2, SIZE = -3, STRIDE = -4, COUNT = -5 };

typedef struct {
    PyObject *number; /* owned; NULL for a tensor */
    wk_id id;         /* WK_NO_VALUE for a number that is no input, and so is known */
    union {
        int64_t strides[WK_MAX_RANK]; /* eager's */
        struct {
            /* What the graph assumes about a number that is an input. */
            bool is_fixed, is_bounded;
            double low, high;
        };
    };
} value;

typedef struct {
    wk_graph *graph;
    wk_arena scratch;
    value *values; /* the arguments, and then each step's results in turn */
    int filled, capacity;
    PyObject *extras;       /* a list: the sources of the graph's inputs beyond the arguments */
    wk_id generator_ids[2]; /* of SEED and OFFSET */
    int64_t random_count;
} walk;

static void drop_fragment(void *fragment) { Py_DECREF((PyObject *)fragment); }

/* The GIL guards the table. */
static wk_memo fragments = {.byte_limit = FRAGMENT_BYTES, .drop = drop_fragment};

static bool refuse(const char *what) { return PyErr_Format(PyExc_ValueError, "specialize: %s", what); }

static bool added(const walk *self, wk_id id) {
    return id != WK_NO_VALUE || wk_py_raise(&self->graph->error);
}

static value *next_value(walk *self) {
    return self->filled < self->capacity ? &self->values[self->filled++] : (refuse("too many values"), NULL);
}

/* Takes the reference, which may be NULL with an exception. */
static bool add_number(walk *self, PyObject *number) {
    value *result = number ? next_value(self) : NULL;
    if (result)
        *result = (value){.number = number, .id = WK_NO_VALUE};
    else
        Py_XDECREF(number);
    return result != NULL;
}

/* Arguments */

static bool declare_number(walk *self, PyObject *argument) {
    if (!add_number(self, Py_NewRef(argument))) return false;
    wk_dtype dtype = PyBool_Check(argument) ? WK_BOOL : PyLong_Check(argument) ? WK_I64 : WK_F64;
    value *result = &self->values[self->filled - 1];
    result->id = wk_graph_add_input(self->graph, dtype, &(wk_shape){0}, NULL);
    result->low = -INFINITY;
    result->high = INFINITY;
    return added(self, result->id);
}

/* `layout` is None if the tensor has eager's strides; else those as a tuple, or its axes as a list, the
 * fastest first. */
static bool find_eager_strides(const wk_shape *shape, PyObject *layout, int64_t *strides) {
    int64_t given[WK_MAX_RANK], step = 1;
    if (layout == Py_None) return true;
    if (wk_py_read_ints(layout, given, WK_MAX_RANK) != shape->rank) return refuse("a layout of another rank");
    if (PyTuple_Check(layout)) return memcpy(strides, given, sizeof *given * (size_t)shape->rank);
    for (int i = 0; i < shape->rank; i++) {
        if (given[i] < 0 || given[i] >= shape->rank) return refuse("no such axis");
        strides[given[i]] = step;
        step *= wk_max(shape->sizes[given[i]], 1);
    }
    return true;
}

static bool declare_tensor(walk *self, PyObject *argument, PyObject *layout) {
    wk_tensor tensor;
    wk_dtype dtype;
    value *result = next_value(self);
    if (!result || !wk_tensor_peek(argument, &tensor)) return false;
    if (tensor.rank > WK_MAX_RANK || !wk_element_dtype(tensor.element, &dtype))
        return refuse("a tensor that no program can take");
    wk_shape shape = {.rank = tensor.rank};
    for (int axis = 0; axis < tensor.rank; axis++) {
        shape.sizes[axis] = tensor.sizes[axis];
        result->strides[axis] = tensor.strides[axis];
    }
    result->id = wk_graph_add_input(self->graph, dtype, &shape, result->strides);
    return added(self, result->id) && find_eager_strides(&shape, layout, result->strides);
}

/* Steps */

typedef struct {
    long long kind;
    PyObject *function;
    int count;
    value **operands;
} step;

static bool find_operands(walk *self, PyObject *slots, step *next) {
    next->count = (int)PyTuple_Size(slots);
    next->operands = (value **)wk_arena_alloc(&self->scratch, sizeof(value *) * (size_t)(next->count + 1));
    if (!next->operands) return PyErr_NoMemory();
    for (int i = 0; i < next->count; i++) {
        long slot = PyLong_AsLong(PyTuple_GetItem(slots, i));
        if (slot < 0 || slot >= self->filled) return refuse("an operand that has no value yet");
        next->operands[i] = &self->values[slot];
    }
    return true;
}

static PyObject *compute(const step *next) {
    PyObject *numbers = PyTuple_New(next->count);
    for (int i = 0; numbers && i < next->count; i++) {
        value *operand = next->operands[i];
        if (operand->number) operand->is_fixed = true;
        PyTuple_SetItem(numbers, i, Py_NewRef(operand->number ? operand->number : Py_None));
    }
    PyObject *result = numbers ? PyObject_CallObject(next->function, numbers) : NULL;
    Py_XDECREF(numbers);
    return result;
}

/* A step that measures has its axis in place of a function. */
static PyObject *measure(const walk *self, const step *next) {
    if (next->count != 1 || next->operands[0]->number) return refuse("only a tensor has a shape"), NULL;
    const value *tensor = next->operands[0];
    const wk_shape *shape = &self->graph->nodes[tensor->id].shape;
    if (next->kind == COUNT) return PyLong_FromLongLong(wk_shape_count(shape));
    long axis = PyLong_AsLong(next->function);
    if (axis < 0 || axis >= shape->rank) return refuse("no such axis"), NULL;
    return PyLong_FromLongLong(next->kind == SIZE ? shape->sizes[axis] : tensor->strides[axis]);
}

static void spell(wk_key *key, const walk *self, const step *next) {
    wk_key_start(key);
    wk_key_add(key, next->kind);
    for (int i = 0; i < next->count; i++) {
        const value *operand = next->operands[i];
        wk_number number;
        if (operand->number) {
            key->incomplete |= !wk_number_read(operand->number, &number);
            wk_key_add(key, (int64_t)Py_TYPE(operand->number) + (operand->id == WK_NO_VALUE));
            wk_key_add(key, number.integer);
        } else {
            const wk_node *node = &self->graph->nodes[operand->id];
            wk_key_add(key, node->dtype << 8 | (unsigned)node->shape.rank);
            wk_key_append(key, node->shape.sizes, node->shape.rank);
            wk_key_append(key, operand->strides, node->shape.rank);
        }
    }
}

/* (value, whether it is an input) for a number, and (dtype, shape, strides) for a tensor. */
static PyObject *describe(const walk *self, const value *operand) {
    if (operand->number)
        return Py_BuildValue("ON", operand->number, PyBool_FromLong(operand->id != WK_NO_VALUE));
    const wk_node *node = &self->graph->nodes[operand->id];
    return Py_BuildValue("iNN", node->dtype, wk_py_int_tuple(node->shape.sizes, node->shape.rank),
                         wk_py_int_tuple(operand->strides, node->shape.rank));
}

static PyObject *lower(const walk *self, const step *next) {
    PyObject *operands = PyTuple_New(next->count);
    for (int i = 0; operands && i < next->count; i++) {
        PyObject *operand = describe(self, next->operands[i]);
        if (!operand || PyTuple_SetItem(operands, i, operand) < 0) Py_CLEAR(operands);
    }
    PyObject *fragment = operands ? PyObject_CallObject(next->function, operands) : NULL;
    Py_XDECREF(operands);
    return fragment;
}

static bool restrict_number(value *number, PyObject *limits) {
    double low, high;
    if (limits == Py_None) number->is_fixed = true;
    if (limits == Py_None || PyTuple_Size(limits) == 0) return true;
    if (!PyArg_ParseTuple(limits, "dd", &low, &high)) return false;
    number->is_bounded = true;
    number->low = low > number->low ? low : number->low;
    number->high = high < number->high ? high : number->high;
    return true;
}

/* The graph's value for a fragment's input that is no operand; WK_NO_VALUE with an exception. */
static wk_id extra_input(walk *self, PyObject *source, const wk_node *input) {
    wk_id id = WK_NO_VALUE, *shared = &id;
    if (PyLong_Check(source)) shared = &self->generator_ids[PyLong_AsLong(source) & 1];
    if (*shared != WK_NO_VALUE) return *shared;
    if (source == Py_None)
        id = wk_graph_add(self->graph, WK_OP_constant, 0, NULL, 2, (int64_t[]){WK_I64, self->random_count});
    else if (PyList_Append(self->extras, source) == 0)
        id = wk_graph_add(self->graph, WK_OP_input, 0, NULL, input->attribute_count, input->attributes);
    else
        return WK_NO_VALUE;
    *shared = id;
    return added(self, id) ? id : WK_NO_VALUE;
}

typedef struct {
    const wk_graph *graph;
    PyObject *limits, *extras, *results;
    long long random_count;
} fragment;

static bool unpack(PyObject *object, fragment *result) {
    PyObject *graph;
    return PyArg_ParseTuple(object, "OO!O!O!L", &graph, &PyTuple_Type, &result->limits, &PyTuple_Type,
                            &result->extras, &PyTuple_Type, &result->results, &result->random_count) &&
           (result->graph = wk_py_graph(graph));
}

static bool find_inputs(walk *self, const step *next, const fragment *part, wk_id *inputs) {
    int count = 0, declared = part->graph->input_count - (int)PyTuple_Size(part->extras);
    for (int i = 0; i < next->count; i++) {
        value *operand = next->operands[i];
        if (operand->id == WK_NO_VALUE) continue;
        PyObject *limits = PyTuple_GetItem(part->limits, count);
        if (!limits || count >= declared) return refuse("a fragment with too few inputs");
        if (operand->number && !restrict_number(operand, limits)) return false;
        inputs[count++] = operand->id;
    }
    if (count != declared) return refuse("a fragment with too many inputs");
    for (; count < part->graph->input_count; count++) {
        const wk_node *input = &part->graph->nodes[part->graph->inputs[count]];
        inputs[count] = extra_input(self, PyTuple_GetItem(part->extras, count - declared), input);
        if (inputs[count] == WK_NO_VALUE) return false;
    }
    return true;
}

static bool splice(walk *self, const step *next, const fragment *part) {
    int input_count = part->graph->input_count, output_count = part->graph->output_count, output = 0;
    wk_id *ids = WK_NEW(&self->scratch, wk_id, input_count + output_count + 1);
    if (!ids) return PyErr_NoMemory();
    if (!find_inputs(self, next, part, ids)) return false;
    if (wk_graph_inline(self->graph, part->graph, ids, ids + input_count) != WK_OK)
        return wk_py_raise(&self->graph->error);
    self->random_count += part->random_count;
    for (Py_ssize_t i = 0; i < PyTuple_Size(part->results); i++) {
        PyObject *strides = PyTuple_GetItem(part->results, i);
        if (strides == Py_None) {
            if (!add_number(self, Py_NewRef(Py_None))) return false;
            continue;
        }
        value *result = next_value(self);
        if (!result || wk_py_read_ints(strides, result->strides, WK_MAX_RANK) < 0) return false;
        if (output == output_count) return refuse("a fragment with too few outputs");
        result->id = ids[input_count + output++];
    }
    return true;
}

static bool add_call(walk *self, const step *next) {
    wk_key key;
    spell(&key, self, next);
    PyObject *known = Py_XNewRef(wk_memo_find(&fragments, &key));
    PyObject *object = known ? known : lower(self, next);
    fragment part;
    bool is_spliced = object && unpack(object, &part) && splice(self, next, &part);
    if (is_spliced && !known)
        (void)wk_memo_store(&fragments, &key, Py_NewRef(object),
                            wk_arena_bytes(part.graph->arena) + FRAGMENT_OVERHEAD);
    Py_XDECREF(object);
    wk_key_free(&key);
    return is_spliced;
}

static bool add_step(walk *self, PyObject *description) {
    step next;
    PyObject *slots;
    if (!PyArg_ParseTuple(description, "LOO!|i", &next.kind, &next.function, &PyTuple_Type, &slots,
                          &self->graph->source) ||
        !find_operands(self, slots, &next))
        return false;
    if (next.kind >= 0) return add_call(self, &next);
    if (next.kind == CONSTANT) return add_number(self, Py_NewRef(next.function));
    return add_number(self, next.kind == ARITHMETIC ? compute(&next) : measure(self, &next));
}

/* The answer */

static PyObject *limits_of(const value *argument) {
    if (!argument->number || argument->is_fixed) Py_RETURN_NONE;
    return argument->is_bounded ? Py_BuildValue("dd", argument->low, argument->high) : PyTuple_New(0);
}

/* A number itself, or (id, dtype, shape, strides). */
static PyObject *output_of(const walk *self, const value *output) {
    if (output->number) return Py_NewRef(output->number);
    const wk_node *node = &self->graph->nodes[output->id];
    return Py_BuildValue("iiNN", output->id, node->dtype,
                         wk_py_int_tuple(node->shape.sizes, node->shape.rank),
                         wk_py_int_tuple(output->strides, node->shape.rank));
}

static PyObject *answer(walk *self, int argument_count, PyObject *output_slots) {
    step last;
    if (!find_operands(self, output_slots, &last)) return NULL;
    PyObject *limits = PyTuple_New(argument_count), *outputs = PyTuple_New(last.count);
    for (int i = 0; limits && i < argument_count; i++) {
        PyObject *item = limits_of(&self->values[i]);
        if (!item || PyTuple_SetItem(limits, i, item) < 0) Py_CLEAR(limits);
    }
    for (int i = 0; outputs && i < last.count; i++) {
        PyObject *item = output_of(self, last.operands[i]);
        if (!item || PyTuple_SetItem(outputs, i, item) < 0) Py_CLEAR(outputs);
    }
    return Py_BuildValue("NNOL", outputs, limits, self->extras, (long long)self->random_count);
}

static bool walk_template(walk *self, PyObject *arguments, PyObject *layouts, PyObject *steps) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(arguments); i++) {
        PyObject *argument = PyTuple_GetItem(arguments, i), *layout = PyTuple_GetItem(layouts, i);
        if (!layout) return false;
        if (!(wk_is_tensor(argument) ? declare_tensor(self, argument, layout)
                                     : declare_number(self, argument)))
            return false;
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(steps); i++)
        if (!add_step(self, PyTuple_GetItem(steps, i))) return false;
    return true;
}

static PyObject *specialize(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *graph, *arguments, *layouts, *steps, *outputs, *result = NULL;
    walk self = {.generator_ids = {WK_NO_VALUE, WK_NO_VALUE}};
    if (!PyArg_ParseTuple(args, "OO!(O!O!O!i)", &graph, &PyTuple_Type, &arguments, &PyTuple_Type, &layouts,
                          &PyTuple_Type, &steps, &PyTuple_Type, &outputs, &self.capacity) ||
        !(self.graph = wk_py_graph(graph)) || !wk_dlpack_load())
        return NULL;
    self.values = WK_NEW(&self.scratch, value, wk_max(self.capacity, 1));
    self.extras = self.values ? PyList_New(0) : PyErr_NoMemory();
    if (self.extras && walk_template(&self, arguments, layouts, steps))
        result = answer(&self, (int)PyTuple_Size(arguments), outputs);
    for (int i = 0; i < self.filled; i++) Py_XDECREF(self.values[i].number);
    Py_XDECREF(self.extras);
    wk_arena_free(&self.scratch);
    return result;
}

int wk_py_add_specialize(PyObject *module) {
    static PyMethodDef functions[] = {{"specialize", specialize, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
