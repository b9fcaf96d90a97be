/* Matching Python's objects against what a recording saw. */
#include "script.h"
#include <string.h>

static int64_t kind_of(const wk_tensor *tensor) {
    return (int64_t)tensor->device_type << 48 | (int64_t)tensor->device_index << 32 |
           tensor->element.kind << 8 | tensor->element.bits;
}

static bool tensor_matches(wk_script_run *run, PyObject *object) {
    const int64_t *words = run->next;
    wk_tensor tensor;
    if (!wk_tensor_read(object, &tensor) || kind_of(&tensor) != words[1] || tensor.rank != words[2])
        return false;
    const int64_t *sizes = words + 3, *strides = sizes + tensor.rank;
    for (int d = 0; d < tensor.rank; d++)
        if (tensor.sizes[d] != sizes[d] || tensor.strides[d] != strides[d]) return false;
    run->registers[words[0]] = Py_NewRef(object);
    run->addresses[words[0]] = (wk_address)tensor.data;
    run->next = strides + tensor.rank;
    return true;
}

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *object) {
    wk_tensor tensor;
    if (!wk_tensor_read(object, &tensor)) {
        PyErr_Clear(); /* a sparse or meta tensor */
        Py_RETURN_NONE;
    }
    PyObject *words = PyTuple_New(2 + 2 * tensor.rank);
    wk_py_fill(&words, 0, PyLong_FromLongLong(kind_of(&tensor)));
    wk_py_fill(&words, 1, PyLong_FromLong(tensor.rank));
    for (int d = 0; d < tensor.rank; d++) {
        wk_py_fill(&words, 2 + d, PyLong_FromLongLong(tensor.sizes[d]));
        wk_py_fill(&words, 2 + tensor.rank + d, PyLong_FromLongLong(tensor.strides[d]));
    }
    return words;
}

bool wk_count_on(PyObject *tensor, int64_t additions, bool stores, double *value) {
    wk_tensor count;
    if (!wk_tensor_read(tensor, &count)) return false;
    bool is_single = count.element.bits == 32;
    *value = is_single ? *(float *)count.data : *(double *)count.data;
    for (int64_t i = 0; i < additions; i++) *value = is_single ? (float)(*value + 1) : *value + 1;
    if (stores && is_single) *(float *)count.data = (float)*value;
    if (stores && !is_single) *(double *)count.data = *value;
    return true;
}

static bool are_equal(PyObject *a, PyObject *b) {
    if (a == b) return true;
    if (Py_TYPE(a) != Py_TYPE(b)) return false;
    if (!PyFloat_Check(a)) return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
    uint64_t bits[2];
    memcpy(bits, (const double[]){PyFloat_AsDouble(a), PyFloat_AsDouble(b)}, sizeof bits);
    return bits[0] == bits[1];
}

/* Most of a module's fields are settled here. Matching the others may run Python, which could drop them. */
static inline bool part_matches(wk_script_run *run, PyObject *part) {
    const int64_t *next = run->next;
    if (*next == WK_SCRIPT_ANY) return run->next += 1, true;
    if ((*next == WK_SCRIPT_IS || *next == WK_SCRIPT_EQUAL) && next[1] < 0 &&
        run->constants[~next[1]] == part)
        return run->next += 2, true;
    Py_XINCREF(part);
    bool matches = wk_pattern_matches(run, part);
    Py_XDECREF(part);
    return matches;
}

/* Takes the reference. NULL comes with an exception. */
static bool result_matches(wk_script_run *run, PyObject *result) {
    if (!result && (*run->next != WK_SCRIPT_ABSENT || !PyErr_ExceptionMatches(PyExc_Exception))) return false;
    if (!result) PyErr_Clear();
    bool matches = part_matches(run, result);
    Py_XDECREF(result);
    return matches;
}

static bool items_match(wk_script_run *run, PyObject *sequence) {
    int64_t count = *run->next++;
    bool is_list = PyList_Check(sequence);
    if (Py_SIZE(sequence) != count) return false;
    for (int64_t i = 0; i < count; i++)
        if (!part_matches(run, (is_list ? PyList_GetItem : PyTuple_GetItem)(sequence, i))) return false;
    return true;
}

static bool entries_match(wk_script_run *run, PyObject *dict) {
    int64_t count = *run->next++;
    if (PyDict_Size(dict) != count) return false;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; count > 0; count--)
        if (!PyDict_Next(dict, &position, &key, &value) || !part_matches(run, key) ||
            !part_matches(run, value))
            return false;
    return true;
}

bool wk_pattern_matches(wk_script_run *run, PyObject *object) {
    if (!object) return *run->next++ == WK_SCRIPT_ABSENT;
    double count;
    for (;;) {
        switch (*run->next++) {
        case WK_SCRIPT_ANY: return true;
        case WK_SCRIPT_IS: return object == wk_script_operand(run);
        case WK_SCRIPT_REFERENT:
            return object != Py_None && object == PyWeakref_GetObject(wk_script_operand(run));
        case WK_SCRIPT_EQUAL: return are_equal(object, wk_script_operand(run));
        case WK_SCRIPT_KEEP: run->registers[*run->next++] = Py_NewRef(object); break;
        case WK_SCRIPT_TYPE:
            if ((PyObject *)Py_TYPE(object) != wk_script_operand(run)) return false;
            break;
        case WK_SCRIPT_ALL:
            for (int64_t left = *run->next++; left > 0; left--)
                if (!wk_pattern_matches(run, object)) return false;
            return true;
        case WK_SCRIPT_ITEMS: return items_match(run, object);
        case WK_SCRIPT_ENTRIES: return entries_match(run, object);
        case WK_SCRIPT_ENTRY: return part_matches(run, PyDict_GetItem(object, wk_script_operand(run)));
        case WK_SCRIPT_FIELDS: return result_matches(run, PyObject_GenericGetDict(object, NULL));
        case WK_SCRIPT_ATTRIBUTE:
            return result_matches(run, PyObject_GenericGetAttr(object, wk_script_operand(run)));
        case WK_SCRIPT_APPLY:
            return result_matches(run, PyObject_CallFunctionObjArgs(wk_script_operand(run), object, NULL));
        case WK_SCRIPT_COUNT:
            return wk_count_on(object, *run->next++, false, &count) &&
                   result_matches(run, PyFloat_FromDouble(count));
        case WK_SCRIPT_TENSOR: return tensor_matches(run, object);
        default: return false;
        }
    }
}

PyMethodDef wk_py_pattern_functions[] = {{"replay_describe", describe, METH_O, NULL}, {0}};
