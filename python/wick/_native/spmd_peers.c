/* The other processes, as a Python object stands for them: wick.spmd._peers.Peers. Its methods are called
 * from a running program, which has released the GIL. */
#include "spmd.h"

#include "base/error.h"
#include "dlpack.h"

/* Turns the exception into an error, unless there is a result, whose reference this drops. */
static wk_status outcome_of(PyObject *result, wk_error *error) {
    if (result) {
        Py_DECREF(result);
        return WK_OK;
    }
    bool is_interrupt = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    wk_status status = PyErr_ExceptionMatches(PyExc_MemoryError) ? WK_NO_MEMORY : WK_INTERNAL;
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    PyObject *message = PyObject_Str(exception);
    const char *text = message ? PyUnicode_AsUTF8AndSize(message, NULL) : NULL;
    wk_fail(error, status, "%s",
            text && *text ? text : "the exchange with the other processes was cut short");
    PyErr_Clear();
    Py_XDECREF(message);
    Py_XDECREF(type);
    Py_XDECREF(exception);
    Py_XDECREF(traceback);
    if (is_interrupt) PyErr_SetInterrupt(); /* Python raises it again once the program has given up */
    return status;
}

static void keep_memory(void *Py_UNUSED(context)) {}

/* A tensor with a row for each block. */
static PyObject *blocks_of(const wk_collective *collective, const void *data, bool for_each_member) {
    const int64_t sizes[] = {for_each_member ? collective->member_count : 1, collective->count};
    const int64_t strides[] = {collective->count, 1};
    wk_tensor tensor = {(void *)data, WK_DEVICE_CPU, 0, 2, wk_dtype_element(collective->dtype),
                        sizes,        strides};
    return wk_tensor_wrap(&tensor, keep_memory, NULL);
}

static PyObject *call_start(PyObject *peers, const wk_collective *collective) {
    wk_collective_kind kind = collective->kind;
    PyObject *devices = kind == WK_permute
                            ? Py_BuildValue("ii", collective->source, collective->destination)
                            : wk_py_device_tuple(collective->members, collective->member_count);
    PyObject *send =
        devices ? blocks_of(collective, collective->send, kind == WK_reduce_scatter || kind == WK_all_to_all)
                : NULL;
    PyObject *receive =
        send ? blocks_of(collective, collective->receive, kind == WK_all_gather || kind == WK_all_to_all)
             : NULL;
    PyObject *finish = receive ? PyObject_CallMethod(peers, "start", "sOOO", wk_collective_names[kind],
                                                     devices, send, receive)
                               : NULL;
    Py_XDECREF(devices);
    Py_XDECREF(send);
    Py_XDECREF(receive);
    return finish;
}

static wk_status start(void *peers, const wk_collective *collective, void **pending, wk_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *finish = call_start(peers, collective);
    *pending = finish;
    wk_status status = outcome_of(Py_XNewRef(finish), error);
    PyGILState_Release(state);
    return status;
}

static wk_status wait_for(void *peers, void *pending, wk_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    wk_status status = outcome_of(PyObject_CallMethod(peers, "wait", "(N)", pending), error);
    PyGILState_Release(state);
    return status;
}

static wk_status announce(void *peers, wk_intent intent, wk_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    wk_status status = outcome_of(
        PyObject_CallMethod(peers, "announce", "LL", (long long)intent.program, (long long)intent.values),
        error);
    PyGILState_Release(state);
    return status;
}

static wk_status confirm(void *peers, wk_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    wk_status status = outcome_of(PyObject_CallMethod(peers, "confirm", NULL), error);
    PyGILState_Release(state);
    return status;
}

static bool conclude(void *peers) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *answer = PyObject_CallMethod(peers, "conclude", NULL);
    bool is_yes = answer == Py_True;
    outcome_of(answer, NULL);
    PyGILState_Release(state);
    return is_yes;
}

const wk_peers *wk_py_peers(PyObject *object) {
    wk_peers *peers = wk_alloc(sizeof *peers);
    if (!peers) return PyErr_NoMemory(), NULL;
    *peers = (wk_peers){{start, wait_for, Py_NewRef(object)}, announce, confirm, conclude};
    return peers;
}
