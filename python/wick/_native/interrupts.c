/* Ctrl-C during a program. Python notes a signal in C and acts on it later, with the GIL, which a program
 * must not wait for. So Wick counts the signal on its way to Python's handler, and the program looks at the
 * count.
 *
 * That is done only while the signal would raise KeyboardInterrupt. `signal.signal` takes the counting
 * handler away, so a program never stops for a handler of the user's, which may want it to go on. */
#include "native.h"

#include "base/os.h"
#include "runtime/program.h"
#include <signal.h>

enum { NANOSECONDS_BETWEEN_LOOKS = 1000000 };

static atomic_uint count;
static unsigned long main_thread;
static PyObject *default_is_set;
static void (*pythons_handler)(int);

static void count_and_pass_on(int number) {
    pythons_handler(number);
    count++;
}

static void start_counting(void) {
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) != 0 || action.sa_flags & SA_SIGINFO) return;
    void (*current)(int) = action.sa_handler;
    if (current == SIG_DFL || current == SIG_IGN || current == count_and_pass_on) return;
    /* Any other handler may be one that calls this one. */
    if (pythons_handler && current != pythons_handler) return;
    PyObject *answer = PyObject_CallNoArgs(default_is_set);
    if (!answer) PyErr_Clear();
    if (answer == Py_True) {
        pythons_handler = current;
        action.sa_handler = count_and_pass_on;
        sigaction(SIGINT, &action, NULL);
    }
    Py_XDECREF(answer);
}

PyThreadState *wk_py_pause(void) {
    static int64_t next_look;
    if (default_is_set && PyThread_get_thread_ident() == main_thread) {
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

static PyObject *heed_interrupts(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "kO", &main_thread, &default_is_set)) return NULL;
    Py_INCREF(default_is_set);
    Py_RETURN_NONE;
}

int wk_py_add_interrupts(PyObject *module) {
    static PyMethodDef functions[] = {{"heed_interrupts", heed_interrupts, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
