/* _native.Plan: runs a compiled graph's steps, which are its segments and the PyTorch calls between them.
 *
 * Values lie in numbered slots: the inputs, and then each step's results in turn. A slot is emptied after its
 * last use. A negative number, ~i, stands for constant i. */
#include "call.h"

#include "base/numbers.h"

typedef struct {
    PyObject *function; /* borrowed from `description` */
    bool is_segment;
    int read_count, result_count;
    const int *reads;
} step;

typedef struct {
    PyObject ob_base;
    PyObject *description; /* the constructor's arguments */
    PyObject *constants;   /* borrowed from that */
    int input_count, slot_count, step_count, most_reads;
    step *steps;     /* one more than `step_count`: the last has no function, and reads the outputs */
    int *all_reads;  /* of one step after the other */
    int *last_steps; /* for each slot, the last step that needs it */
    void *spare;     /* the slots, all NULL, and then one step's arguments */
} plan;

static void gather(const plan *self, const step *next, PyObject *const *slots, PyObject **arguments) {
    for (int i = 0; i < next->read_count; i++) {
        int read = next->reads[i];
        arguments[i] = read < 0 ? PyTuple_GetItem(self->constants, ~read) : slots[read];
    }
}

static bool run_step(const step *next, PyObject *const *arguments, PyObject **results) {
    if (next->is_segment) return wk_variants_run(next->function, arguments, next->read_count, results);
    PyObject *tuple = wk_py_tuple(arguments, next->read_count);
    results[0] = tuple ? PyObject_CallObject(next->function, tuple) : NULL;
    Py_XDECREF(tuple);
    return results[0] != NULL;
}

/* The outputs as a tuple; NULL with an exception. */
static PyObject *run_steps(const plan *self, PyObject **slots) {
    PyObject **arguments = slots + self->slot_count;
    int filled = self->input_count;
    for (int s = 0; s < self->step_count; s++) {
        const step *next = &self->steps[s];
        gather(self, next, slots, arguments);
        if (!run_step(next, arguments, slots + filled)) return NULL;
        for (int i = 0; i < next->read_count; i++)
            if (next->reads[i] >= 0 && self->last_steps[next->reads[i]] == s) Py_CLEAR(slots[next->reads[i]]);
        for (int end = filled + next->result_count; filled < end; filled++)
            if (self->last_steps[filled] == s) Py_CLEAR(slots[filled]);
    }
    const step *outputs = &self->steps[self->step_count];
    gather(self, outputs, slots, arguments);
    return wk_py_tuple(arguments, outputs->read_count);
}

/* `inputs` is a tuple, or a list, which this empties so that each input can die after its last use. */
static PyObject *run(plan *self, PyObject *inputs, bool is_list) {
    Py_ssize_t count = is_list ? PyList_Size(inputs) : PyTuple_Size(inputs);
    if (count != self->input_count)
        return PyErr_Format(PyExc_TypeError, "wick: the graph takes %d inputs, not %zd", self->input_count,
                            count);
    PyObject **slots = (PyObject **)wk_room_take(
        &self->spare, sizeof *slots * (size_t)(self->slot_count + self->most_reads));
    if (!slots) return NULL;
    for (int i = 0; i < count; i++)
        slots[i] = Py_NewRef(is_list ? PyList_GetItem(inputs, i) : PyTuple_GetItem(inputs, i));
    PyObject *outputs =
        !is_list || PyList_SetSlice(inputs, 0, count, NULL) == 0 ? run_steps(self, slots) : NULL;
    for (int i = 0; i < self->slot_count; i++) Py_CLEAR(slots[i]);
    wk_room_give(&self->spare, (void *)slots);
    return outputs;
}

static PyObject *plan_call(PyObject *self, PyObject *inputs, PyObject *Py_UNUSED(keywords)) {
    return run((plan *)self, inputs, false);
}

static PyObject *plan_consume(PyObject *self, PyObject *inputs) {
    if (!PyList_Check(inputs)) return PyErr_Format(PyExc_TypeError, "expected a list of inputs");
    PyObject *outputs = run((plan *)self, inputs, true), *list = outputs ? PySequence_List(outputs) : NULL;
    Py_XDECREF(outputs);
    return list;
}

/* Construction */

/* Step `s` as (function, reads); the step past the last reads `outputs`. */
static bool unpack(PyObject *steps, PyObject *outputs, int s, PyObject **function, PyObject **reads) {
    *function = NULL;
    *reads = outputs;
    return s == PyTuple_Size(steps) ||
           PyArg_ParseTuple(PyTuple_GetItem(steps, s), "OO!", function, &PyTuple_Type, reads);
}

static bool measure(plan *self, PyObject *steps, PyObject *outputs) {
    size_t all_reads = 0;
    self->slot_count = self->input_count;
    for (int s = 0; s <= self->step_count; s++) {
        step *next = &self->steps[s];
        PyObject *reads;
        if (!unpack(steps, outputs, s, &next->function, &reads)) return false;
        int result_count = next->function ? wk_variants_result_count(next->function) : 0;
        next->is_segment = result_count >= 0;
        next->result_count = next->is_segment ? result_count : 1;
        next->read_count = (int)PyTuple_Size(reads);
        self->slot_count += next->result_count;
        self->most_reads = (int)wk_max(self->most_reads, next->read_count);
        all_reads += (size_t)next->read_count;
    }
    self->all_reads = wk_alloc_array(all_reads, sizeof *self->all_reads);
    self->last_steps = wk_alloc_array((size_t)self->slot_count, sizeof *self->last_steps);
    return (self->all_reads && self->last_steps) || PyErr_NoMemory();
}

static bool read_steps(plan *self, PyObject *steps, PyObject *outputs) {
    int *read = self->all_reads, filled = self->input_count;
    for (int s = 0; s <= self->step_count; s++) {
        step *next = &self->steps[s];
        PyObject *reads;
        if (!unpack(steps, outputs, s, &next->function, &reads)) return false;
        next->reads = read;
        for (int i = 0; i < next->read_count; i++, read++) {
            long slot = PyLong_AsLong(PyTuple_GetItem(reads, i));
            if (PyErr_Occurred()) return false;
            if (slot >= filled || ~slot >= PyTuple_Size(self->constants))
                return PyErr_Format(PyExc_ValueError, "step %d reads slot %ld, which is empty", s, slot);
            *read = (int)slot;
            if (slot >= 0) self->last_steps[slot] = s;
        }
        for (int i = 0; i < next->result_count; i++) self->last_steps[filled++] = s;
    }
    return true;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *constants, *steps, *outputs;
    int input_count;
    if (!PyArg_ParseTuple(arguments, "iO!O!O!", &input_count, &PyTuple_Type, &constants, &PyTuple_Type,
                          &steps, &PyTuple_Type, &outputs))
        return NULL;
    plan *self = (plan *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->description = Py_NewRef(arguments);
    self->constants = constants;
    self->input_count = input_count;
    self->step_count = (int)PyTuple_Size(steps);
    self->steps = wk_alloc_array((size_t)self->step_count + 1, sizeof *self->steps);
    if (!self->steps) PyErr_NoMemory();
    if (!self->steps || !measure(self, steps, outputs) || !read_steps(self, steps, outputs)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void plan_dealloc(PyObject *object) {
    plan *self = (plan *)object;
    Py_DECREF(self->description);
    wk_free(self->steps);
    wk_free(self->all_reads);
    wk_free(self->last_steps);
    wk_free(self->spare);
    wk_py_free_instance(object);
}

int wk_py_add_plan(PyObject *module) {
    static PyMethodDef methods[] = {{"consume", plan_consume, METH_O, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_new, plan_new},
                                  {Py_tp_dealloc, plan_dealloc},
                                  {Py_tp_call, plan_call},
                                  {Py_tp_methods, methods},
                                  {0}};
    static PyType_Spec spec = {"wick._native.Plan", sizeof(plan), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}
