#include "dlpack.h"

#include "base/memory.h"
#include <stddef.h>

/* The structures of DLPack 1.x, under our own names. */

#define MAJOR_VERSION 1
#define MINOR_VERSION 3

enum { KIND_INT = 0, KIND_UINT = 1, KIND_FLOAT = 2, KIND_BFLOAT = 4, KIND_COMPLEX = 5, KIND_BOOL = 6 };

typedef struct {
    wk_tensor tensor;
    uint64_t byte_offset;
} plain_tensor;

typedef struct managed_tensor {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct managed_tensor *self);
    uint64_t flags;
    plain_tensor plain;
} managed_tensor;

typedef struct exchange_api {
    uint32_t major, minor;
    const struct exchange_api *older;
    void *allocate;
    void *export_managed;
    int (*import_managed)(managed_tensor *tensor, void **object);
    int (*export_plain)(void *object, plain_tensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} exchange_api;

_Static_assert(offsetof(wk_tensor, rank) == 16 && offsetof(wk_tensor, element) == 20 &&
                   offsetof(wk_tensor, sizes) == 24 && offsetof(plain_tensor, byte_offset) == 40,
               "plain_tensor must be laid out as DLTensor");
_Static_assert(offsetof(managed_tensor, deleter) == 16 && offsetof(managed_tensor, plain) == 32,
               "managed_tensor must be laid out as DLManagedTensorVersioned");
_Static_assert(offsetof(exchange_api, import_managed) == 32 && offsetof(exchange_api, export_plain) == 40,
               "exchange_api must be laid out as DLPackExchangeAPI");

static const wk_element_type elements[WK_DTYPE_COUNT] = {
    [WK_BOOL] = {KIND_BOOL, 8, 1},  [WK_U8] = {KIND_UINT, 8, 1},      [WK_I8] = {KIND_INT, 8, 1},
    [WK_I16] = {KIND_INT, 16, 1},   [WK_I32] = {KIND_INT, 32, 1},     [WK_I64] = {KIND_INT, 64, 1},
    [WK_F16] = {KIND_FLOAT, 16, 1}, [WK_BF16] = {KIND_BFLOAT, 16, 1}, [WK_F32] = {KIND_FLOAT, 32, 1},
    [WK_F64] = {KIND_FLOAT, 64, 1},
};

static const exchange_api *api, *peeking_api;
static PyObject *stand_in_for;
static PyTypeObject *tensor_type;

static const exchange_api *find_api(PyObject *capsule) {
    const exchange_api *found = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!found) return NULL;
    while (found && found->major != MAJOR_VERSION) found = found->older;
    if (found && found->export_plain) return found;
    PyErr_SetString(PyExc_ImportError, "wick: this PyTorch lacks version 1 of DLPack's C exchange API");
    return NULL;
}

bool wk_dlpack_load(void) {
    if (api) return true;
    PyObject *torch = PyImport_ImportModule("torch");
    if (!torch) return false;
    tensor_type = (PyTypeObject *)PyObject_GetAttrString(torch, "Tensor");
    Py_DECREF(torch);
    PyObject *capsule =
        tensor_type ? PyObject_GetAttrString((PyObject *)tensor_type, "__dlpack_c_exchange_api__") : NULL;
    if (capsule) api = find_api(capsule);
    Py_XDECREF(capsule);
    return api != NULL;
}

bool wk_dlpack_peek_through(PyObject *means) {
    if (PyCallable_Check(means))
        stand_in_for = Py_NewRef(means);
    else
        peeking_api = find_api(means);
    return stand_in_for || peeking_api;
}

bool wk_is_tensor(PyObject *object) { return PyObject_TypeCheck(object, tensor_type); }

bool wk_is_plain_tensor(PyObject *object) { return Py_IS_TYPE(object, tensor_type); }

static bool export(const exchange_api *through, PyObject *object, wk_tensor *tensor) {
    plain_tensor plain;
    if (through->export_plain(object, &plain) != 0) return false;
    *tensor = plain.tensor;
    if (plain.byte_offset) tensor->data = (char *)tensor->data + plain.byte_offset;
    return true;
}

bool wk_tensor_read(PyObject *object, wk_tensor *tensor) {
    return wk_dlpack_load() && export(api, object, tensor);
}

bool wk_tensor_peek(PyObject *object, wk_tensor *tensor) {
    if (peeking_api) return export(peeking_api, object, tensor);
    PyObject *stand_in =
        stand_in_for ? PyObject_CallFunctionObjArgs(stand_in_for, object, NULL) : Py_NewRef(object);
    bool is_read = stand_in && wk_tensor_read(stand_in, tensor);
    Py_XDECREF(stand_in);
    return is_read;
}

bool wk_current_stream(int device, void **stream) {
    return wk_dlpack_load() && api->current_stream(WK_DEVICE_CUDA, device, stream) == 0;
}

size_t wk_tensor_bytes(const wk_tensor *tensor) {
    int64_t last = 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->sizes[axis] == 0) return 0;
        last += (tensor->sizes[axis] - 1) * tensor->strides[axis];
    }
    return (size_t)(last + 1) * (size_t)wk_element_size(tensor->element);
}

typedef struct {
    managed_tensor managed;
    void (*release)(void *context);
    int holders; /* the storage, and wk_tensor_wrap while it runs */
    int64_t dimensions[];
} wrapper;

static void drop_wrapper(managed_tensor *managed) {
    wrapper *self = (wrapper *)managed;
    if (--self->holders > 0) return;
    self->release(managed->context);
    wk_free(self);
}

static wrapper *new_wrapper(const wk_tensor *tensor, void (*release)(void *context), void *context) {
    wrapper *self = wk_alloc(sizeof *self + 2 * (size_t)tensor->rank * sizeof(int64_t));
    if (!self) return NULL;
    int64_t *sizes = self->dimensions, *strides = sizes + tensor->rank;
    for (int axis = 0; axis < tensor->rank; axis++) {
        sizes[axis] = tensor->sizes[axis];
        strides[axis] = tensor->strides[axis];
    }
    self->managed = (managed_tensor){MAJOR_VERSION, MINOR_VERSION, context, drop_wrapper, 0, {*tensor, 0}};
    self->managed.plain.tensor.sizes = sizes;
    self->managed.plain.tensor.strides = strides;
    self->release = release;
    self->holders = 2;
    return self;
}

PyObject *wk_tensor_wrap(const wk_tensor *tensor, void (*release)(void *context), void *context) {
    wrapper *self = wk_dlpack_load() ? new_wrapper(tensor, release, context) : NULL;
    if (!self) {
        release(context);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    void *object = NULL;
    /* A failed import may or may not have called the deleter, but no storage outlives it. */
    if (api->import_managed(&self->managed, &object) != 0) {
        self->holders = 1;
        object = NULL;
    }
    drop_wrapper(&self->managed);
    return object;
}

bool wk_element_dtype(wk_element_type element, wk_dtype *dtype) {
    for (int code = WK_DTYPE_COUNT; code-- > 0;) {
        if (elements[code].kind != element.kind || elements[code].bits != element.bits) continue;
        *dtype = (wk_dtype)code;
        return element.lanes == 1;
    }
    return false;
}

bool wk_element_part(wk_element_type element, wk_dtype *part) {
    *part = element.bits == 64 ? WK_F32 : WK_F64;
    return element.kind == KIND_COMPLEX && element.bits >= 64;
}

wk_element_type wk_complex_element(wk_dtype part) {
    return (wk_element_type){KIND_COMPLEX, (uint8_t)(2 * elements[part].bits), 1};
}

wk_element_type wk_dtype_element(wk_dtype dtype) { return elements[dtype]; }
