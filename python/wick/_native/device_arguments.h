/* A call's arguments, as the device reads them. */
#ifndef WK_NATIVE_DEVICE_ARGUMENTS_H
#define WK_NATIVE_DEVICE_ARGUMENTS_H

#include "base/memo.h"
#include "device.h"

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

#endif
