/* What the device's files in the extension share. Every function needs the GIL. */
#ifndef WK_NATIVE_DEVICE_H
#define WK_NATIVE_DEVICE_H

#include "base/memo.h"
#include "dlpack.h"
#include "trace/trace.h"

/* device.c */

/* What device_start was given. */
typedef struct {
    PyObject *get_num_threads, *get_default_dtype, *describe_failure, *recover, *draw_seed;
    PyObject *generator_type, *constant_types;
} wk_device_hooks;

extern wk_device_hooks wk_device;

/* Raises the error's exception, and returns NULL. */
PyObject *wk_device_raise(const wk_trace_error *error);
/* Lets Python undo its part of a failed step, and leaves the exception as it is. */
void wk_device_recover(void);
/* False for a dtype or rank that the IR lacks. */
bool wk_tensor_window(const wk_tensor *tensor, wk_window *window);
/* A tensor on a new storage, laid out as `window`, whose address this sets. */
PyObject *wk_device_tensor_new(wk_window *window, int device_index);

/* device_arguments.c */

typedef enum {
    WK_LEAF_CONSTANT,
    WK_LEAF_INTEGER,
    WK_LEAF_REAL,
    WK_LEAF_TENSOR,
    WK_LEAF_CPU_SCALAR, /* a CPU tensor without dimensions, which may mix with any device's */
} wk_leaf_kind;

typedef struct {
    PyObject *object; /* borrowed */
    wk_leaf_kind kind;
    union {
        int64_t integer; /* also a bool, and the bytes of a CPU scalar */
        double real;
    };
    wk_window window;
    /* A tensor's first dimension has size 1 and a stride beyond all else, which the signature leaves out. The
     * last token of a growing sequence has another such stride at every step. */
    bool has_loose_stride;
} wk_leaf;

/* A call's arguments, flattened as wick._ops.lowered.Input describes. It points into itself. */
typedef struct {
    wk_leaf *leaves;
    int count;
    PyObject *generator; /* borrowed, or NULL */
    wk_key signature;    /* all but the tensors' addresses and the numbers' values */
    wk_leaf first_leaves[24];
} wk_arguments;

/* 1 if the arguments could be recorded, 0 if only PyTorch can take them, -1 with an exception. Free them in
 * each case. `kwargs` may be NULL. */
int wk_arguments_read(wk_arguments *arguments, PyObject *args, PyObject *kwargs);
void wk_arguments_free(wk_arguments *arguments);

static inline bool wk_leaf_is_number(const wk_leaf *leaf) {
    return leaf->kind == WK_LEAF_INTEGER || leaf->kind == WK_LEAF_REAL;
}

/* device_recipe.c */

/* A _native.Recipe: a lowered call, in the form that recording replays. */
typedef struct wk_recipe wk_recipe;

int wk_py_add_recipe(PyObject *module);
/* NULL with an exception for any other object. */
const wk_recipe *wk_py_recipe(PyObject *object);
size_t wk_recipe_bytes(const wk_recipe *recipe);
/* Whether the numbers are within the recipe's limits. */
bool wk_recipe_serves(const wk_recipe *recipe, const wk_arguments *arguments);
/* Whether a written tensor overlaps itself or another argument, so that the order of writes would matter. */
bool wk_recipe_overlaps(const wk_recipe *recipe, const wk_arguments *arguments);
/* Records the call and returns its result. */
PyObject *wk_recipe_record(const wk_recipe *recipe, const wk_arguments *arguments);

/* device_kernel.c */

int wk_py_add_kernel(PyObject *module);

/* device_inspect.c */

int wk_py_add_inspection(PyObject *module);

#endif
