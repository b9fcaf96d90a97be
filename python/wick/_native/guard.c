/* The methods of PyTorch's device guard, in C.
 *
 * A device that is registered from Python gets a C++ guard whose methods call Python for the device's type,
 * some of them from destructors and `noexcept` functions. The way there runs Python's signal handlers,
 * whatever the Python method is, so a handler that raises would end the process. Here those methods are
 * replaced in a copy of the guard's table of virtual functions, as the Itanium C++ ABI lays it out. */
#include "native.h"

#include <string.h>

/* c10::Device and c10::Stream, which are returned in registers. */
typedef struct {
    int8_t type, index;
} device;

typedef struct {
    device device;
    int64_t id;
} stream;

typedef void method(void);

/* Positions in the table; `GUARD_METHODS` in _torch_private.py names them all. */
enum {
    TYPE = 0,
    EXCHANGE_DEVICE = 1,
    GET_DEVICE = 2,
    GET_STREAM = 5,
    GET_NEW_STREAM = 8,
    EXCHANGE_STREAM = 9
};
/* An object points past the table's offset and type information. The class has about 26 methods. */
enum { TABLE_PREFIX = 2, MOST_METHODS = 48 };

static int8_t device_type;

/* The answers do not depend on the arguments, which the caller puts in registers. */
static int8_t the_type(void) { return device_type; }
static device the_device(void) { return (device){device_type, 0}; }
static stream the_stream(void) { return (stream){the_device(), 0}; }

static PyObject *replace_guard_methods(PyObject *Py_UNUSED(module), PyObject *args) {
    static method *table[TABLE_PREFIX + MOST_METHODS];
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "Kb", &address, &device_type)) return NULL;
    method ***guard = (method ***)address; // NOLINT(performance-no-int-to-ptr)
    method **methods = table + TABLE_PREFIX;
    memmove(table, *guard - TABLE_PREFIX, sizeof table);
    methods[TYPE] = (method *)the_type;
    methods[EXCHANGE_DEVICE] = methods[GET_DEVICE] = (method *)the_device;
    methods[GET_STREAM] = methods[GET_NEW_STREAM] = methods[EXCHANGE_STREAM] = (method *)the_stream;
    *guard = methods;
    Py_RETURN_NONE;
}

PyMethodDef wk_py_guard_functions[] = {{"replace_guard_methods", replace_guard_methods, METH_VARARGS, NULL},
                                       {0}};
