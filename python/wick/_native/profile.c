/* The functions behind wick.profile, and Wick's events in torch.profiler. */
#include "native.h"

#include "base/memory.h"
#include "base/team/rehearsal.h"
#include "kernels/vec/peak.h"
#include "runtime/debug.h"
#include "runtime/observe.h"

static PyObject *start_profile(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    if (wk_profile_start()) Py_RETURN_NONE;
    return PyErr_Format(PyExc_RuntimeError,
                        "wick: a profile is open already, and a process has room for one");
}

/* `texts` holds one string for each program, which its runs share. */
static PyObject *run_of(const wk_timing *timing, PyObject *texts) {
    PyObject *key = PyLong_FromVoidPtr(timing->program);
    PyObject *text = key ? Py_XNewRef(PyDict_GetItem(texts, key)) : NULL;
    if (key && !text && (text = PyUnicode_FromString(timing->description)) &&
        PyDict_SetItem(texts, key, text) < 0)
        Py_CLEAR(text);
    Py_XDECREF(key);
    return text ? Py_BuildValue("NN", text, wk_py_int_tuple(timing->times, timing->count)) : NULL;
}

static PyObject *end_profile(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *texts = PyDict_New(), *runs = texts ? PyList_New(0) : NULL;
    for (wk_timing *timing = wk_profile_end(), *next; timing; timing = next) {
        PyObject *run = runs ? run_of(timing, texts) : NULL;
        if (!run || PyList_Append(runs, run) < 0) Py_CLEAR(runs);
        Py_XDECREF(run);
        next = timing->earlier;
        wk_timing_free(timing);
    }
    Py_XDECREF(texts);
    if (runs) (void)PyList_Reverse(runs);
    return runs;
}

static PyObject *call_described(PyObject *Py_UNUSED(module), PyObject *function) {
    wk_text lines = {0}, *outer = wk_collect_descriptions(&lines);
    PyObject *result = PyObject_CallNoArgs(function);
    wk_collect_descriptions(outer);
    if (result && lines.truncated) {
        Py_CLEAR(result);
        PyErr_NoMemory();
    }
    if (result) result = Py_BuildValue("Ns", result, lines.data ? lines.data : "");
    wk_free(lines.data);
    return result;
}

static PyObject *measure_limits(PyObject *Py_UNUSED(module), PyObject *args) {
    int threads;
    wk_settings settings;
    wk_error error;
    wk_limits limits;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    if (wk_settings_current(threads, &settings, &error) != WK_OK) return wk_py_raise(&error);
    PyThreadState *thread = PyEval_SaveThread();
    bool is_measured = wk_measure_limits(settings.target, &limits);
    PyEval_RestoreThread(thread);
    return is_measured ? Py_BuildValue("dd", limits.flops_per_second, limits.bytes_per_second)
                       : PyErr_NoMemory();
}

/* A type written in C: given a name, it makes a context manager. */
static PyObject *range_type;

/* Runs with the device locked, so the collector must not start any finaliser. Only a thread of Python's
 * can be one that its profiler follows. */
static void *with_python(PyObject *(*work)(void *), void *argument) {
    if (!PyGILState_GetThisThreadState()) return NULL;
    PyGILState_STATE state = PyGILState_Ensure();
    int was_collecting = PyGC_Disable();
    PyObject *result = work(argument);
    PyErr_Clear();
    if (was_collecting) PyGC_Enable();
    PyGILState_Release(state);
    return result;
}

static PyObject *enter_range(void *name) {
    PyObject *range = PyObject_CallFunction(range_type, "N", PyUnicode_FromFormat("wick::%s", name));
    if (range) Py_DecRef(PyObject_CallMethod(range, "__enter__", NULL));
    return range;
}

static PyObject *leave_range(void *range) {
    Py_DecRef(PyObject_CallMethod(range, "__exit__", "OOO", Py_None, Py_None, Py_None));
    Py_DecRef(range);
    return NULL;
}

static void *enter_step(const char *name) { return with_python(enter_range, (void *)name); }

static void leave_step(void *range) {
    if (range) with_python(leave_range, range);
}

static PyObject *show_steps(PyObject *Py_UNUSED(module), PyObject *type) {
    static const wk_step_viewer viewer = {enter_step, leave_step};
    if (type != Py_None && !range_type) range_type = Py_NewRef(type);
    wk_show_steps(type == Py_None ? NULL : &viewer);
    Py_RETURN_NONE;
}

static PyObject *rehearse(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function;
    Py_buffer times;
    if (!PyArg_ParseTuple(args, "Ow*", &function, &times)) return NULL;
    wk_rehearsal rehearsal = {times.buf, 0, times.len / (Py_ssize_t)sizeof(int64_t)};
    wk_rehearse(&rehearsal);
    PyObject *result = PyObject_CallNoArgs(function);
    wk_rehearse(NULL);
    PyBuffer_Release(&times);
    return result ? Py_BuildValue("NL", result, (long long)rehearsal.count) : NULL;
}

static PyObject *team_nanoseconds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLongLong(wk_team_nanoseconds());
}

static PyObject *measure_hand_over(PyObject *Py_UNUSED(module), PyObject *args) {
    int threads, stages;
    if (!PyArg_ParseTuple(args, "ip", &threads, &stages)) return NULL;
    return PyLong_FromLongLong(wk_measure_hand_over(threads > 1 ? threads : 1, stages));
}

static PyObject *debugs(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *topic;
    wk_error error;
    if (!PyArg_ParseTuple(args, "s", &topic)) return NULL;
    return wk_debug_check_setting(&error) == WK_OK ? PyBool_FromLong(wk_debugs(topic)) : wk_py_raise(&error);
}

static PyObject *current_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    wk_settings settings;
    wk_error error;
    if (wk_settings_current(1, &settings, &error) != WK_OK) return wk_py_raise(&error);
    return PyUnicode_FromString(wk_isa_name(settings.target.isa));
}

PyMethodDef wk_py_profile_functions[] = {
    {"start_profile", start_profile, METH_NOARGS, NULL},
    {"end_profile", end_profile, METH_NOARGS, NULL},
    {"call_described", call_described, METH_O, NULL},
    {"measure_limits", measure_limits, METH_VARARGS, NULL},
    {"show_steps", show_steps, METH_O, NULL},
    {"rehearse", rehearse, METH_VARARGS, NULL},
    {"team_nanoseconds", team_nanoseconds, METH_NOARGS, NULL},
    {"measure_hand_over", measure_hand_over, METH_VARARGS, NULL},
    {"debugs", debugs, METH_VARARGS, NULL},
    {"current_isa", current_isa, METH_NOARGS, NULL},
    {0},
};
