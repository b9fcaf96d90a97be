/* _native.Kernel: what PyTorch's dispatcher calls for one op. Once a signature has been lowered, recording it
 * again runs no Python.
 *
 * Which of a call's numbers are mere data, and which loose strides don't matter, is known only after
 * lowering. So each kernel remembers the patterns that it has met, one byte for each leaf, and a key holds
 * the values that its pattern doesn't mark. */
#include "device_lowered_call.h"
#include "trace/marks.h"
#include <string.h>

typedef struct {
    PyObject_HEAD PyObject *op, *lower, *run;
    PyObject *patterns; /* a list of bytes */
    int sees_negation;  /* PyTorch passes tensors with the negative bit to this op */
    bool falls_back;    /* even where it could record */
    bool imitates;      /* its result is like its first argument, in sharding too */
    int64_t recordings, lowerings;
} kernel;

enum { LARGEST_CALLS_KEPT = 24 };

/* Called around each recording, unless NULL. The first gets the op's name and arguments. */
static PyObject *before_recording, *after_recording;

static void complete_key(wk_arguments *arguments, int signature_length, const char *pattern) {
    wk_key *key = &arguments->signature;
    key->count = signature_length;
    for (int i = 0; i < arguments->count; i++) {
        const wk_leaf *leaf = &arguments->leaves[i];
        if (!wk_leaf_is_number(leaf) && !leaf->has_loose_stride) continue;
        wk_key_add(key, pattern[i]);
        if (!pattern[i]) wk_key_add(key, leaf->has_loose_stride ? leaf->window.strides[0] : leaf->integer);
    }
}

/* A LoweredCall, None for a call that cannot be lowered, or NULL. */
static PyObject *remembered(const kernel *self, wk_arguments *arguments, int signature_length) {
    for (Py_ssize_t i = 0; i < PyList_Size(self->patterns); i++) {
        PyObject *pattern = PyList_GetItem(self->patterns, i);
        if (PyBytes_Size(pattern) != arguments->count) continue;
        complete_key(arguments, signature_length, PyBytes_AsString(pattern));
        PyObject *found = wk_memo_find(&wk_py_lowered_calls, &arguments->signature);
        if (found && (found == Py_None || wk_lowered_call_serves(wk_py_lowered_call(found), arguments)))
            return found;
    }
    return NULL;
}

/* `answer` is what `lower` gave: a lowered call or None, and its pattern. Returns a reference to the former.
 */
static PyObject *remember(const kernel *self, wk_arguments *arguments, int signature_length,
                          PyObject *answer) {
    PyObject *lowered, *pattern;
    if (!PyArg_ParseTuple(answer, "OS", &lowered, &pattern) ||
        (lowered != Py_None && !wk_py_lowered_call(lowered)))
        return NULL;
    if (PyBytes_Size(pattern) != arguments->count)
        return PyErr_Format(PyExc_ValueError, "a pattern needs one byte for each leaf");
    int known = PySequence_Contains(self->patterns, pattern);
    if (known < 0 || (!known && PyList_Append(self->patterns, pattern) < 0)) return NULL;
    complete_key(arguments, signature_length, PyBytes_AsString(pattern));
    size_t bytes = lowered == Py_None ? 0 : wk_lowered_call_bytes(wk_py_lowered_call(lowered));
    /* An optimizer's step is some calls on lists of all parameters, which must not push each other out. */
    if (wk_py_lowered_calls.byte_limit < LARGEST_CALLS_KEPT * bytes)
        wk_py_lowered_calls.byte_limit = LARGEST_CALLS_KEPT * bytes;
    wk_memo_store(&wk_py_lowered_calls, &arguments->signature, Py_NewRef(lowered), bytes);
    return Py_NewRef(lowered);
}

static PyObject *call_python(PyObject *function, PyObject *op, PyObject *args, PyObject *kwargs) {
    PyObject *keywords = kwargs ? Py_NewRef(kwargs) : PyDict_New();
    PyObject *result = keywords ? PyObject_CallFunctionObjArgs(function, op, args, keywords, NULL) : NULL;
    Py_XDECREF(keywords);
    return result;
}

static PyObject *lowered_call_for(kernel *self, wk_arguments *arguments, PyObject *args, PyObject *kwargs) {
    PyObject *default_dtype = PyObject_CallNoArgs(wk_device.get_default_dtype);
    if (!default_dtype) return NULL;
    wk_key_add(&arguments->signature, (int64_t)default_dtype); /* dtypes and kernels live for ever */
    wk_key_add(&arguments->signature, (int64_t)self);
    Py_DECREF(default_dtype);

    int signature_length = arguments->signature.count;
    PyObject *lowered = remembered(self, arguments, signature_length);
    if (lowered) return Py_NewRef(lowered);
    PyObject *answer = call_python(self->lower, self->op, args, kwargs);
    lowered = answer ? remember(self, arguments, signature_length, answer) : NULL;
    Py_XDECREF(answer);
    self->lowerings += lowered && lowered != Py_None;
    return lowered;
}

/* 1 if no tensor has the negative bit, which DLPack doesn't show; 0 if one has; -1 with an exception. */
static int none_negated(const wk_arguments *arguments) {
    static PyObject *is_neg;
    if (!is_neg) is_neg = PyUnicode_InternFromString("is_neg");
    if (!is_neg) return -1;
    for (int i = 0; i < arguments->count; i++) {
        const wk_leaf *leaf = &arguments->leaves[i];
        if (leaf->kind != WK_LEAF_TENSOR && leaf->kind != WK_LEAF_CPU_SCALAR) continue;
        PyObject *answer = PyObject_CallMethodObjArgs(leaf->object, is_neg, NULL);
        int outcome = answer ? answer == Py_False : -1;
        Py_XDECREF(answer);
        if (outcome != 1) return outcome;
    }
    return 1;
}

/* False with an exception. */
static bool shard_like(PyObject *result, const wk_leaf *model) {
    wk_tensor tensor;
    wk_window window;
    wk_trace_error error;
    if (!wk_tensor_read(result, &tensor)) return false;
    if (model->kind != WK_LEAF_TENSOR || !tensor.data || !wk_tensor_window(&tensor, &window)) return true;
    return wk_trace_shard_like(&window, &model->window, &error) == WK_OK || wk_device_raise(&error);
}

static PyObject *record(kernel *self, const wk_lowered_call *lowered, const wk_arguments *arguments) {
    PyObject *result = wk_lowered_call_record(lowered, arguments);
    if (result && self->imitates && !shard_like(result, &arguments->leaves[0])) Py_CLEAR(result);
    self->recordings += result != NULL;
    if (!result || !after_recording) return result;
    PyObject *hook = Py_NewRef(after_recording), *outcome = PyObject_CallNoArgs(hook);
    if (!outcome) Py_CLEAR(result);
    Py_XDECREF(outcome);
    Py_DECREF(hook);
    return result;
}

static bool announce(const kernel *self, PyObject *args, PyObject *kwargs) {
    if (!before_recording) return true;
    PyObject *hook = Py_NewRef(before_recording), *outcome = call_python(hook, self->op, args, kwargs);
    Py_XDECREF(outcome);
    Py_DECREF(hook);
    return outcome != NULL;
}

static PyObject *call_kernel(PyObject *object, PyObject *args, PyObject *kwargs) {
    kernel *self = (kernel *)object;
    wk_arguments arguments;
    int outcome = wk_arguments_read(&arguments, args, kwargs);
    if (outcome == 1 && self->falls_back) outcome = 0;
    if (outcome == 1 && self->sees_negation) outcome = none_negated(&arguments);
    PyObject *lowered = outcome == 1 ? lowered_call_for(self, &arguments, args, kwargs) : NULL;

    PyObject *result = NULL;
    if (lowered && lowered != Py_None && !wk_lowered_call_overlaps(wk_py_lowered_call(lowered), &arguments)) {
        if (announce(self, args, kwargs)) result = record(self, wk_py_lowered_call(lowered), &arguments);
    } else if (lowered || outcome == 0) {
        result = call_python(self->run, self->op, args, kwargs);
    }
    if (!result && PyErr_ExceptionMatches(PyExc_MemoryError)) wk_device_recover();
    Py_XDECREF(lowered);
    wk_arguments_free(&arguments);
    return result;
}

/* A kernel is never freed, as its address is part of keys. */
static PyObject *new_kernel(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    kernel *self = (kernel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (PyArg_ParseTuple(args, "UOOp", &self->op, &self->lower, &self->run, &self->sees_negation))
        self->patterns = PyList_New(0);
    if (!self->patterns) {
        Py_DECREF(self);
        return NULL;
    }
    const char *name = PyUnicode_AsUTF8AndSize(self->op, NULL);
    if (!name) return NULL;
    self->imitates = strstr(name, "_like") && !strstr(name, "out");
    Py_INCREF(args);
    return Py_NewRef((PyObject *)self);
}

static PyObject *take_counts(PyObject *object, PyObject *Py_UNUSED(args)) {
    kernel *self = (kernel *)object;
    const int64_t counts[] = {self->recordings, self->lowerings};
    self->recordings = self->lowerings = 0;
    return wk_py_int_tuple(counts, 2);
}

static PyObject *force_fallback(PyObject *self, PyObject *flag) {
    ((kernel *)self)->falls_back = flag == Py_True;
    Py_RETURN_NONE;
}

static PyObject *set_hook(PyObject **place, PyObject *hook) {
    PyObject *earlier = *place;
    *place = hook == Py_None ? NULL : Py_NewRef(hook);
    Py_XDECREF(earlier);
    Py_RETURN_NONE;
}

static PyObject *before_each_op(PyObject *Py_UNUSED(module), PyObject *hook) {
    return set_hook(&before_recording, hook);
}

static PyObject *after_each_op(PyObject *Py_UNUSED(module), PyObject *hook) {
    return set_hook(&after_recording, hook);
}

int wk_py_add_kernel(PyObject *module) {
    static PyMethodDef methods[] = {{"take_counts", take_counts, METH_NOARGS, NULL},
                                    {"force_fallback", force_fallback, METH_O, NULL},
                                    {0}};
    static PyMethodDef functions[] = {{"device_before_each_op", before_each_op, METH_O, NULL},
                                      {"device_after_each_op", after_each_op, METH_O, NULL},
                                      {0}};
    if (PyModule_AddFunctions(module, functions) < 0) return -1;
    PyType_Slot slots[] = {{Py_tp_new, new_kernel}, {Py_tp_call, call_kernel}, {Py_tp_methods, methods}, {0}};
    PyType_Spec spec = {"wick._native.Kernel", sizeof(kernel), 0, Py_TPFLAGS_DEFAULT, slots};
    return wk_py_add_type(module, &spec);
}
