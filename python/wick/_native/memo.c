/* The cache of lowered calls. It holds Python objects, and the GIL guards it. */
#include "native.h"

static void drop(void *object) { Py_DECREF((PyObject *)object); }

wk_memo wk_py_lowered_calls = WK_EMPTY_MEMO((size_t)64 << 20, drop);

/* One word, which is shorter than any key of the device's. */
static void start_key(wk_key *key, int64_t hash) {
    wk_key_start(key);
    wk_key_add(key, hash);
}

static PyObject *recall(PyObject *Py_UNUSED(module), PyObject *hash) {
    wk_key key;
    start_key(&key, PyLong_AsLongLong(hash));
    if (PyErr_Occurred()) return NULL;
    PyObject *found = wk_memo_find(&wk_py_lowered_calls, &key);
    return Py_NewRef(found ? found : Py_None);
}

static PyObject *remember(PyObject *Py_UNUSED(module), PyObject *args) {
    long long hash;
    PyObject *object;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "LOn", &hash, &object, &bytes)) return NULL;
    wk_key key;
    start_key(&key, hash);
    wk_memo_store(&wk_py_lowered_calls, &key, Py_NewRef(object), (size_t)bytes);
    Py_RETURN_NONE;
}

static PyObject *forget(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    wk_memo_clear(&wk_py_lowered_calls);
    Py_RETURN_NONE;
}

PyMethodDef wk_py_memo_functions[] = {{"recall", recall, METH_O, NULL},
                                      {"remember", remember, METH_VARARGS, NULL},
                                      {"forget_lowered_calls", forget, METH_NOARGS, NULL},
                                      {0}};
