/* Ctrl-C during a program. Python notes a signal in C and acts on it later, with the GIL, which a program
 * must not wait for. So Wick counts the signal on its way to Python's handler, and the program looks at the
 * count.
 *
 * That is done only while the signal would raise KeyboardInterrupt. `signal.signal` takes the counting
 * handler away, so a program never stops for a handler of the user's, which may want it to go on. */
#include "native.h"

#include "base/numbers.h"
#include "base/os.h"
#include "runtime/program.h"
#include <signal.h>

enum { NANOSECONDS_BETWEEN_LOOKS = 1000000 };

static atomic_uint count;
static unsigned long main_thread;
static PyObject *get_handler, *default_handler; /* of Python's module _signal */
static atomic_uint held_back;                   /* a bit for each signal */
static void (*pythons_handler)(int);

static void count_and_pass_on(int number) {
    pythons_handler(number);
    count++;
}

static void hold_back(int number) { held_back |= 1u << number; }

/* Runs no Python code, where a handler could raise. */
static void start_counting(void) {
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) != 0 || action.sa_flags & SA_SIGINFO) return;
    void (*current)(int) = action.sa_handler;
    if (current == SIG_DFL || current == SIG_IGN || current == count_and_pass_on || current == hold_back)
        return;
    /* Any other handler may be one that calls this one. */
    if (pythons_handler && current != pythons_handler) return;
    PyObject *answer = PyObject_CallFunction(get_handler, "i", SIGINT);
    if (!answer) PyErr_Clear();
    if (answer == default_handler) {
        pythons_handler = current;
        action.sa_handler = count_and_pass_on;
        sigaction(SIGINT, &action, NULL);
    }
    Py_XDECREF(answer);
}

PyThreadState *wk_py_pause(void) {
    static int64_t next_look;
    if (get_handler && PyThread_get_thread_ident() == main_thread) {
        int64_t now = wk_os_nanoseconds();
        if (now >= next_look) {
            next_look = now + NANOSECONDS_BETWEEN_LOOKS;
            start_counting();
        }
        wk_heed_interrupts(&count);
    }
    return PyEval_SaveThread();
}

void wk_py_resume(PyThreadState *thread) {
    wk_heed_interrupts(NULL);
    PyEval_RestoreThread(thread);
}

static int raise_now(void *exception) {
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)exception), exception);
    Py_DECREF((PyObject *)exception);
    return -1;
}

void wk_py_raise_later(void) {
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (Py_AddPendingCall(raise_now, exception) < 0) Py_XDECREF(exception);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
}

/* Says whether the signal had a handler, which `before` then describes. */
static bool start_holding(int number, struct sigaction *before) {
    if (PyThread_get_thread_ident() != main_thread || sigaction(number, NULL, before) != 0) return false;
    void (*handler)(int) = before->sa_handler;
    if (handler == SIG_DFL || handler == SIG_IGN || handler == hold_back) return false;
    return sigaction(number, &(struct sigaction){.sa_handler = hold_back, .sa_flags = SA_RESTART}, NULL) == 0;
}

static void stop_holding(int number, const struct sigaction *before) {
    struct sigaction now;
    if (sigaction(number, NULL, &now) == 0 && now.sa_handler == hold_back) sigaction(number, before, NULL);
    if (atomic_fetch_and(&held_back, ~(1u << number)) & 1u << number) raise(number);
}

/* No handler runs in the middle of an op of eager PyTorch. This gives one that is written in Python the same
 * peace from the signals that programs use to stop or to time out. */
static PyObject *call_uninterrupted(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static const int signals[] = {SIGINT, SIGTERM, SIGALRM, SIGHUP, SIGUSR1, SIGUSR2};
    PyObject *function = PyTuple_GetItem(args, 0);
    PyObject *rest = function ? PyTuple_GetSlice(args, 1, PyTuple_Size(args)) : NULL;
    if (!rest) return NULL;
    struct sigaction before[WK_COUNT_OF(signals)];
    bool holds[WK_COUNT_OF(signals)];
    for (int i = 0; i < WK_COUNT_OF(signals); i++) holds[i] = start_holding(signals[i], &before[i]);
    PyObject *result = PyObject_Call(function, rest, kwargs);
    for (int i = 0; i < WK_COUNT_OF(signals); i++)
        if (holds[i]) stop_holding(signals[i], &before[i]);
    Py_DECREF(rest);
    return result;
}

static PyObject *heed_interrupts(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "k", &main_thread)) return NULL;
    PyObject *signals = PyImport_ImportModule("_signal");
    default_handler = signals ? PyObject_GetAttrString(signals, "default_int_handler") : NULL;
    get_handler = default_handler ? PyObject_GetAttrString(signals, "getsignal") : NULL;
    Py_XDECREF(signals);
    return get_handler ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef wk_py_interrupts_functions[] = {
    {"heed_interrupts", heed_interrupts, METH_VARARGS, NULL},
    {"call_uninterrupted", (PyCFunction)(void (*)(void))call_uninterrupted, METH_VARARGS | METH_KEYWORDS,
     NULL},
    {0},
};
