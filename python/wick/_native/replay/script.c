/* A replayed call: finding the recording whose script matches, and running that.
 *
 * A recording is a tuple that starts with a script's capsule and its constants, so that Python's collector
 * sees all that it refers to. */
#include "script.h"
#include "../device_lowered_call.h"
#include "base/numbers.h"
#include <string.h>

/* A recording is checked against its body after that many runs, and then ever more rarely. */
enum { RUNS_BEFORE_FIRST_CHECK = 16, CHECK_GROWTH = 4, MOST_RUNS_BETWEEN_CHECKS = 4096 };

/* A plan that fails its checks has run for nothing. It gains a credit when it succeeds, loses one when it
 * fails, and is dropped once it has none. */
enum { FIRST_CREDITS = 4, MOST_CREDITS = 64 };

typedef struct {
    const wk_plan *plan; /* its capsule is a constant */
    PyObject **constants;
    int register_count, number_count, credits;
    int64_t runs_left, runs_between_checks;
    int64_t new_runs; /* since they were last taken */
    int64_t words[];
} script;

typedef enum { GOES_ON, MISSED, DUE, RETURNED, RAISED } outcome;

typedef struct {
    wk_script_run run;
    script *script;
    int64_t *numbers;
    PyObject *undo, *undo_argument, *result; /* borrowed */
    bool has_run;
} call;

static const char script_name[] = "wick.script";

/* Tensor._use_count, Tensor.untyped_storage, the name of a storage's pointer, and what counts its uses. */
static PyObject *use_count, *storage_of, *pointer_name, *storage_use_count;
static long fewest_holders;

static long take_long(PyObject *number) {
    long value = number ? PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

/* A sum that is at its least if nothing but its parameter and the caller refers to a gradient or its storage.
 */
static long holders_of(PyObject *tensor) {
    long count = (long)Py_REFCNT(tensor) + take_long(PyObject_CallFunctionObjArgs(use_count, tensor, NULL));
    PyObject *storage = PyObject_CallFunctionObjArgs(storage_of, tensor, NULL);
    PyObject *pointer = storage ? PyObject_GetAttr(storage, pointer_name) : NULL;
    if (pointer)
        count += (long)Py_REFCNT(storage) +
                 take_long(PyObject_CallFunctionObjArgs(storage_use_count, pointer, NULL));
    Py_XDECREF(pointer);
    Py_XDECREF(storage);
    return PyErr_Occurred() ? -1 : count;
}

static PyObject *learn_holders(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *parameter;
    if (!PyArg_ParseTuple(args, "OOOUO", &parameter, &use_count, &storage_of, &pointer_name,
                          &storage_use_count))
        return NULL;
    Py_INCREF(args); /* keeps them for good */
    PyObject *gradient = PyObject_GetAttrString(parameter, "grad");
    fewest_holders = gradient ? holders_of(gradient) : -1;
    Py_XDECREF(gradient);
    return fewest_holders < 0 ? NULL : Py_NewRef(Py_None);
}

/* A gradient that is about to be dropped serves as the next, which spares making one tensor and freeing
 * another. */
static PyObject *new_tensor(wk_script_run *run, int64_t target) {
    int64_t old = *run->next++;
    int device_index = (int)*run->next++;
    wk_window window = {.dtype = (wk_dtype)run->next[0], .shape.rank = (int)run->next[1]};
    const int64_t *sizes = run->next + 2, *strides = sizes + window.shape.rank;
    run->next = strides + window.shape.rank;
    if (old >= 0 && holders_of(run->registers[old]) == fewest_holders) {
        run->addresses[target] = run->addresses[old];
        return Py_NewRef(run->registers[old]);
    }
    if (PyErr_Occurred()) return NULL;
    for (int d = 0; d < window.shape.rank; d++)
        window.shape.sizes[d] = sizes[d], window.strides[d] = strides[d];
    PyObject *tensor = wk_device_tensor_new(&window, device_index);
    run->addresses[target] = window.address;
    return tensor;
}

static PyObject *new_tuple(wk_script_run *run) {
    int count = (int)*run->next++;
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(wk_script_operand(run)));
    return tuple;
}

static PyObject *make_call(wk_script_run *run) {
    PyObject *callee = wk_script_operand(run);
    if (*run->next > 3) {
        PyObject *arguments = new_tuple(run),
                 *result = arguments ? PyObject_CallObject(callee, arguments) : NULL;
        Py_XDECREF(arguments);
        return result;
    }
    PyObject *arguments[3] = {0};
    for (int64_t i = 0, count = *run->next++; i < count; i++) arguments[i] = wk_script_operand(run);
    return PyObject_CallFunctionObjArgs(callee, arguments[0], arguments[1], arguments[2], NULL);
}

static bool set_number(call *self) {
    int64_t index = *self->run.next++;
    PyObject *object = wk_script_operand(&self->run);
    wk_dtype dtype = (wk_dtype)*self->run.next;
    double limits[2];
    memcpy(limits, self->run.next + 1, sizeof limits);
    self->run.next += 3;
    wk_leaf leaf;
    leaf.kind = PyFloat_Check(object) ? WK_LEAF_REAL : WK_LEAF_INTEGER;
    if (leaf.kind == WK_LEAF_REAL) leaf.real = PyFloat_AsDouble(object);
    if (leaf.kind == WK_LEAF_INTEGER) leaf.integer = PyLong_AsLongLong(object);
    double real = leaf.kind == WK_LEAF_REAL ? leaf.real : (double)leaf.integer;
    self->numbers[index] = wk_leaf_element(&leaf, dtype);
    return !PyErr_Occurred() && limits[0] <= real && real <= limits[1];
}

static outcome run_plan(call *self) {
    wk_trace_error error;
    if (wk_plan_run(self->script->plan, self->run.addresses, self->numbers, &self->has_run, &error) !=
        WK_OK) {
        wk_device_raise(&error);
        return RAISED;
    }
    self->script->runs_left -= self->has_run;
    self->script->new_runs += self->has_run;
    self->script->credits = (int)wk_min(self->script->credits + (self->has_run ? 1 : -1), MOST_CREDITS);
    return self->has_run ? GOES_ON : MISSED;
}

static bool assign(wk_script_run *run) {
    PyObject *owner = wk_script_operand(run), *name = wk_script_operand(run), *value = wk_script_operand(run);
    return value == wk_script_operand(run) || PyObject_SetAttr(owner, name, value) == 0;
}

static outcome step(call *self) {
    wk_script_run *run = &self->run;
    int64_t word = *run->next++, target;
    bool succeeds = true;
    PyObject *subject;
    switch (word) {
    case WK_SCRIPT_MATCH:
        subject = wk_script_operand(run);
        succeeds = wk_pattern_matches(run, subject);
        break;
    case WK_SCRIPT_CALL:
    case WK_SCRIPT_TUPLE:
    case WK_SCRIPT_NEW_TENSOR:
        target = *run->next++;
        subject = word == WK_SCRIPT_CALL    ? make_call(run)
                  : word == WK_SCRIPT_TUPLE ? new_tuple(run)
                                            : new_tensor(run, target);
        succeeds = (run->registers[target] = subject) != NULL;
        break;
    case WK_SCRIPT_UNDO:
        self->undo = wk_script_operand(run);
        self->undo_argument = wk_script_operand(run);
        break;
    case WK_SCRIPT_NUMBER: succeeds = set_number(self); break;
    case WK_SCRIPT_MATCHED: return self->script->runs_left > 0 ? GOES_ON : DUE;
    case WK_SCRIPT_RUN: return run_plan(self);
    case WK_SCRIPT_ASSIGN: succeeds = assign(run); break;
    case WK_SCRIPT_ADVANCE:
        subject = wk_script_operand(run);
        succeeds = wk_count_on(subject, *run->next++, true, &(double){0});
        break;
    default: self->result = wk_script_operand(run); return RETURNED;
    }
    if (succeeds) return GOES_ON;
    /* The body will raise the same, if it gets there. */
    if (PyErr_Occurred() && (self->has_run || !PyErr_ExceptionMatches(PyExc_Exception))) return RAISED;
    PyErr_Clear();
    return MISSED;
}

/* What a check needs: the recording, the registers, and the bytes of the plan's numbers. */
static PyObject *describe_due(const call *self, PyObject *recording) {
    script *own = self->script;
    own->runs_left = own->runs_between_checks =
        wk_min(own->runs_between_checks * CHECK_GROWTH, MOST_RUNS_BETWEEN_CHECKS);
    PyObject *registers = PyList_New(own->register_count);
    for (int i = 0; registers && i < own->register_count; i++)
        PyList_SetItem(registers, i, Py_NewRef(self->run.registers[i] ? self->run.registers[i] : Py_None));
    return Py_BuildValue("ONN", recording, registers, wk_py_int_tuple(self->numbers, own->number_count));
}

static void take_back(const call *self) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallFunctionObjArgs(self->undo, self->undo_argument, NULL);
    if (!result) wk_py_raise_later();
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

static script *script_of(PyObject *recording) {
    return PyCapsule_GetPointer(PyTuple_GetItem(recording, 0), script_name);
}

/* Stores the result, or what a check needs. */
static outcome attempt(PyObject *recording, PyObject *args, PyObject *kwargs, PyObject **answer) {
    script *own = script_of(recording);
    if (!own) return RAISED;
    size_t count = (size_t)own->register_count, words = 2 * count + (size_t)own->number_count;
    int64_t few[512];
    int64_t *room =
        words <= WK_COUNT_OF(few) ? memset(few, 0, sizeof *few * words) : wk_alloc_array(words, sizeof *few);
    if (!room) return MISSED;
    call self = {{own->words, own->constants, (PyObject **)room, (wk_address *)room + count},
                 .script = own,
                 .numbers = room + 2 * count};
    self.run.registers[0] = Py_NewRef(args);
    self.run.registers[1] = Py_NewRef(kwargs);
    outcome ending;
    while ((ending = step(&self)) == GOES_ON) continue;
    if (self.undo && !self.has_run) take_back(&self);
    *answer = ending == RETURNED ? Py_NewRef(self.result)
              : ending == DUE    ? describe_due(&self, recording)
                                 : NULL;
    for (size_t i = 0; i < count; i++) Py_XDECREF(self.run.registers[i]);
    if (room != few) wk_free(room);
    return ending == DUE && !*answer ? RAISED : ending;
}

/* Another thread may have changed the list meanwhile. */
static bool is_at(PyObject *recordings, Py_ssize_t index, PyObject *recording) {
    return index < PyList_Size(recordings) && PyList_GetItem(recordings, index) == recording;
}

static void move_to_front(PyObject *recordings, Py_ssize_t index, PyObject *recording) {
    if (index == 0 || !is_at(recordings, index, recording)) return;
    for (; index > 0; index--)
        PyList_SetItem(recordings, index, Py_NewRef(PyList_GetItem(recordings, index - 1)));
    PyList_SetItem(recordings, 0, Py_NewRef(recording));
}

/* (recordings, args, kwargs, otherwise). A body that is being traced must see all of its callees' ops. */
static PyObject *replay_call(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    if (count != 4 || !PyList_Check(given[0]))
        return PyErr_Format(PyExc_TypeError, "expected a list and three more");
    PyObject *recordings = given[0], *answer = NULL;
    for (Py_ssize_t i = 0; !answer && !wk_tape_is_running() && i < PyList_Size(recordings); i++) {
        PyObject *recording = Py_NewRef(PyList_GetItem(recordings, i));
        outcome ending = attempt(recording, given[1], given[2], &answer);
        if (ending == RETURNED) move_to_front(recordings, i, recording);
        if (ending == MISSED && script_of(recording)->credits <= 0 && is_at(recordings, i, recording) &&
            PyList_SetSlice(recordings, i, i + 1, NULL) == 0)
            i--;
        Py_DECREF(recording);
        if (ending == RETURNED || ending == RAISED) return answer;
    }
    PyObject *result =
        PyObject_CallFunctionObjArgs(given[3], given[1], given[2], answer ? answer : Py_None, NULL);
    Py_XDECREF(answer);
    return result;
}

static PyObject *take_runs(PyObject *Py_UNUSED(module), PyObject *recordings) {
    int64_t total = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(recordings); i++) {
        script *own = script_of(PyList_GetItem(recordings, i));
        if (!own) return NULL;
        total += own->new_runs;
        own->new_runs = 0;
    }
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(total);
}

static void free_script(PyObject *capsule) { wk_free(PyCapsule_GetPointer(capsule, script_name)); }

/* The words are trusted, and the constants must outlive the script. */
static PyObject *new_script(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *constants;
    const char *words;
    Py_ssize_t bytes;
    int register_count, number_count;
    if (!PyArg_ParseTuple(args, "Oy#O!ii", &capsule, &words, &bytes, &PyTuple_Type, &constants,
                          &register_count, &number_count))
        return NULL;
    const wk_plan *plan = wk_py_plan(capsule);
    if (!plan) return NULL;
    script *own =
        wk_alloc(sizeof *own + (size_t)bytes + sizeof(PyObject *) * (size_t)PyTuple_Size(constants));
    if (!own) return PyErr_NoMemory();
    *own = (script){plan,
                    (PyObject **)((char *)own->words + bytes),
                    register_count,
                    number_count,
                    FIRST_CREDITS,
                    RUNS_BEFORE_FIRST_CHECK,
                    RUNS_BEFORE_FIRST_CHECK,
                    0};
    memcpy(own->words, words, (size_t)bytes);
    for (Py_ssize_t i = 0; i < PyTuple_Size(constants); i++)
        own->constants[i] = PyTuple_GetItem(constants, i);
    PyObject *result = PyCapsule_New(own, script_name, free_script);
    if (!result) wk_free(own);
    return result;
}

int wk_py_add_replay(PyObject *module) {
    static PyMethodDef functions[] = {
        {"replay_call", (PyCFunction)(void (*)(void))replay_call, METH_FASTCALL, NULL},
        {"replay_script", new_script, METH_VARARGS, NULL},
        {"replay_take_runs", take_runs, METH_O, NULL},
        {"replay_learn_holders", learn_holders, METH_VARARGS, NULL},
        {0}};
#define WORD(name) #name " "
    static const char words[] =
#include "script.def"
        ;
#undef WORD
    if (PyModule_AddFunctions(module, functions) < 0 ||
        PyModule_AddFunctions(module, wk_py_pattern_functions) < 0 ||
        PyModule_AddStringConstant(module, "SCRIPT_WORDS", words) < 0)
        return -1;
    return wk_py_add_tape(module);
}
