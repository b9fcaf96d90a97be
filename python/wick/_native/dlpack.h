/* Reading and making torch.Tensors through DLPack's C exchange API, which needs no link to libtorch.
 * Every function needs the GIL. */
#ifndef WK_NATIVE_DLPACK_H
#define WK_NATIVE_DLPACK_H

#include "native.h"

/* DLPack's numbers for the devices that Wick knows. PrivateUse1 is the extension device. */
enum { WK_DEVICE_CPU = 1, WK_DEVICE_CUDA = 2, WK_DEVICE_EXTENSION = 12 };

/* A dtype as DLPack describes it, which covers those that wk_dtype lacks. */
typedef struct {
    uint8_t kind, bits;
    uint16_t lanes;
} wk_element_type;

/* A tensor's metadata. `sizes` and `strides` point into the tensor, and last until it changes or dies. */
typedef struct {
    /* Element (0, 0, ...): the storage's pointer plus the offset. NULL for a tensor without elements. */
    void *data;
    int32_t device_type, device_index;
    int32_t rank;
    wk_element_type element;
    const int64_t *sizes, *strides;
} wk_tensor;

/* Imports torch and finds its exchange API; false with an exception. The functions below call it. */
bool wk_dlpack_load(void);

/* Whether the object is a torch.Tensor, of any subclass. Needs wk_dlpack_load. */
bool wk_is_tensor(PyObject *object);
/* The same, of none. */
bool wk_is_plain_tensor(PyObject *object);

/* False with an exception for an object that is no tensor, or has no memory (sparse, meta). The negative
 * and conjugate bits don't show. */
bool wk_tensor_read(PyObject *object, wk_tensor *tensor);

/* The same for memory that will not be written. To a frozen weight, wk_tensor_read looks like a write. */
bool wk_tensor_peek(PyObject *object, wk_tensor *tensor);

/* `means` is the capsule of a read-only exchange API, or a function that gives for a tensor one that
 * wk_tensor_read may take in its place, and keeps it alive. False with an exception. */
bool wk_dlpack_peek_through(PyObject *means);

/* PyTorch's current stream on that GPU; false with an exception. */
bool wk_current_stream(int device, void **stream);

/* From the first element to the end of the last. */
size_t wk_tensor_bytes(const wk_tensor *tensor);

/* A new tensor over `tensor->data`, whose storage starts there, ends with the last element and cannot be
 * resized. `release(context)` is called exactly once: when the storage dies, on any thread and with or
 * without the GIL, or before this function returns NULL with an exception. */
PyObject *wk_tensor_wrap(const wk_tensor *tensor, void (*release)(void *context), void *context);

/* False for a type that Wick lacks. */
bool wk_element_dtype(wk_element_type element, wk_dtype *dtype);
wk_element_type wk_dtype_element(wk_dtype dtype);
/* The same for complex64 and complex128, and the type of their parts. */
bool wk_element_part(wk_element_type element, wk_dtype *part);
wk_element_type wk_complex_element(wk_dtype part);

static inline int wk_element_size(wk_element_type element) { return (element.bits * element.lanes + 7) / 8; }

#endif
