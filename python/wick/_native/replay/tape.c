/* _native.Tape: what this thread does on the device until `stop`, and the plan for doing that again. */
#include "script.h"

typedef struct {
    PyObject_HEAD wk_tape *tape;
} tape_object;

static const char plan_name[] = "wick.plan";

static wk_tape *tape_of(PyObject *self) { return ((tape_object *)self)->tape; }

/* False, without an exception, for all but a device tensor that a program could take. */
static bool read_window(PyObject *object, wk_window *window) {
    wk_tensor tensor;
    if (!wk_is_tensor(object)) return false;
    if (wk_tensor_read(object, &tensor))
        return tensor.device_type == WK_DEVICE_EXTENSION &&
               (wk_tensor_window(&tensor, window) || wk_parts_window(&tensor, window));
    PyErr_Clear();
    return false;
}

static PyObject *new_tape(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *objects;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &objects)) return NULL;
    if (wk_tape_is_running()) return PyErr_Format(PyExc_RuntimeError, "this thread has a tape already");
    int count = (int)PyList_Size(objects);
    wk_window *windows = wk_alloc_array((size_t)count + 1, sizeof *windows);
    if (!windows) return PyErr_NoMemory();
    for (int i = 0; i < count; i++)
        if (!read_window(PyList_GetItem(objects, i), &windows[i])) windows[i].shape = (wk_shape){.rank = 1};
    tape_object *self = (tape_object *)PyType_GenericAlloc(type, 0);
    if (self && !(self->tape = wk_tape_start(windows, count))) {
        Py_CLEAR(self);
        PyErr_NoMemory();
    }
    wk_free(windows);
    return (PyObject *)self;
}

/* Waiting for the device's lock calls Python, which an exception under way must survive. */
static void free_quietly(wk_tape *tape, wk_plan *plan) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (tape) wk_tape_free(tape);
    wk_plan_free(plan);
    PyErr_Restore(type, value, traceback);
}

static void free_tape(PyObject *self) {
    free_quietly(tape_of(self), NULL);
    wk_py_free_instance(self);
}

static Py_ssize_t length(PyObject *self) { return tape_of(self)->entry_count; }

static PyObject *stop(PyObject *self, PyObject *Py_UNUSED(args)) {
    wk_tape_stop(tape_of(self));
    Py_RETURN_NONE;
}

static PyObject *problem(PyObject *self, PyObject *Py_UNUSED(args)) {
    return Py_BuildValue("z", tape_of(self)->problem);
}

static PyObject *list_of(const wk_tape *tape, int count, PyObject *(*item)(const wk_tape *tape, int index)) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) wk_py_fill(&list, i, item(tape, i));
    return list;
}

static PyObject *digest_item(const wk_tape *tape, int index) {
    return PyLong_FromUnsignedLongLong(tape->entries[index].digest);
}

static PyObject *number_item(const wk_tape *tape, int index) {
    const wk_number_on_tape *number = &tape->numbers[index];
    return Py_BuildValue("iiLddd", number->entry, number->dtype, (long long)number->bits, number->unrounded,
                         number->low, number->high);
}

static PyObject *region_item(const wk_tape *tape, int index) {
    const wk_region *region = &tape->regions[index];
    return Py_BuildValue("iLii", region->count ? tape->tensors[region->first].tensor : -1,
                         (long long)region->bytes, region->precision, region->is_written);
}

static PyObject *digests(PyObject *self, PyObject *Py_UNUSED(args)) {
    return list_of(tape_of(self), tape_of(self)->entry_count, digest_item);
}

static PyObject *numbers(PyObject *self, PyObject *Py_UNUSED(args)) {
    return list_of(tape_of(self), tape_of(self)->number_count, number_item);
}

static PyObject *regions(PyObject *self, PyObject *Py_UNUSED(args)) {
    return list_of(tape_of(self), tape_of(self)->region_count, region_item);
}

static PyObject *transfers(PyObject *self, PyObject *Py_UNUSED(args)) {
    const wk_tape *tape = tape_of(self);
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < tape->entry_count; i++) {
        const wk_entry *entry = &tape->entries[i];
        if (entry->kind == WK_ENTRY_CALL) continue;
        PyObject *item = Py_BuildValue("iNiy#", i, PyBool_FromLong(entry->kind == WK_ENTRY_READ),
                                       entry->places->region, entry->contents, (Py_ssize_t)entry->bytes);
        if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *random_count(PyObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLongLong(tape_of(self)->random_count);
}

static PyObject *locate(PyObject *self, PyObject *tensor) {
    wk_window window;
    wk_place_on_tape place;
    if (!read_window(tensor, &window) || !wk_tape_locate(tape_of(self), &window, &place)) Py_RETURN_NONE;
    return Py_BuildValue("iL", place.region, (long long)place.window.address);
}

/* Makes a list of that length from a dict, with -1 for the missing items. */
static bool spread(PyObject *dict, int *items, int count) {
    PyObject *key, *value;
    for (int i = 0; i < count; i++) items[i] = -1;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
        long index = PyLong_AsLong(key);
        if (index < 0 || index >= count)
            return PyErr_Format(PyExc_IndexError, "the tape has no item %R", key);
        items[index] = (int)PyLong_AsLong(value);
    }
    return !PyErr_Occurred();
}

static void free_plan(PyObject *capsule) { free_quietly(NULL, PyCapsule_GetPointer(capsule, plan_name)); }

const wk_plan *wk_py_plan(PyObject *capsule) { return PyCapsule_GetPointer(capsule, plan_name); }

static PyObject *plan(PyObject *self, PyObject *args) {
    const wk_tape *tape = tape_of(self);
    PyObject *dicts[4];
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyDict_Type, &dicts[0], &PyDict_Type, &dicts[1], &PyDict_Type,
                          &dicts[2], &PyDict_Type, &dicts[3]))
        return NULL;
    if (tape->problem) return PyErr_Format(PyExc_ValueError, "%s", tape->problem);
    int *sources = wk_alloc_array(2 * (size_t)tape->region_count + (size_t)tape->entry_count +
                                      (size_t)tape->number_count + 1,
                                  sizeof(int));
    if (!sources) return PyErr_NoMemory();
    int *results = sources + tape->region_count, *copies = results + tape->region_count,
        *variables = copies + tape->entry_count;
    wk_plan *made = NULL;
    wk_trace_error error;
    if (spread(dicts[0], sources, tape->region_count) && spread(dicts[1], results, tape->region_count) &&
        spread(dicts[2], copies, tape->entry_count) && spread(dicts[3], variables, tape->number_count) &&
        wk_plan_new(tape, &(wk_wiring){sources, results, copies, variables}, &made, &error) != WK_OK)
        wk_py_raise(&error.error);
    wk_free(sources);
    PyObject *capsule = made ? PyCapsule_New(made, plan_name, free_plan) : NULL;
    if (!capsule) free_quietly(NULL, made);
    return capsule;
}

static PyObject *is_running(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(wk_tape_is_running());
}

int wk_py_add_tape(PyObject *module) {
    static PyMethodDef methods[] = {{"stop", stop, METH_NOARGS, NULL},
                                    {"problem", problem, METH_NOARGS, NULL},
                                    {"digests", digests, METH_NOARGS, NULL},
                                    {"numbers", numbers, METH_NOARGS, NULL},
                                    {"regions", regions, METH_NOARGS, NULL},
                                    {"transfers", transfers, METH_NOARGS, NULL},
                                    {"random_count", random_count, METH_NOARGS, NULL},
                                    {"locate", locate, METH_O, NULL},
                                    {"plan", plan, METH_VARARGS, NULL},
                                    {"is_running", is_running, METH_NOARGS | METH_STATIC, NULL},
                                    {0}};
    PyType_Slot slots[] = {{Py_tp_new, new_tape},
                           {Py_tp_dealloc, free_tape},
                           {Py_sq_length, length},
                           {Py_tp_methods, methods},
                           {0}};
    PyType_Spec spec = {"wick._native.Tape", sizeof(tape_object), 0, Py_TPFLAGS_DEFAULT, slots};
    return wk_py_add_type(module, &spec);
}
