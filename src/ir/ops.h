/* The op table of ops.def, as an enum and an array. */
#ifndef WK_IR_OPS_H
#define WK_IR_OPS_H

typedef enum {
#define OP(name, ...) WK_OP_##name,
#include "ir/ops.def"
#undef OP
    WK_OP_COUNT
} wk_op;

typedef enum { WK_SOURCE, WK_VIEW, WK_UPDATE, WK_POINTWISE, WK_REDUCTION, WK_KERNEL } wk_op_class;

enum {
    WK_COMMUTES = 1,
    WK_COMPARES = 2, /* the result is bool */
    WK_COSTLY = 4,   /* not worth computing twice */
    WK_CHECKS = 16,  /* may fail the run */
    WK_TAKES_EPILOGUE = 32,
    WK_ALONG = 64,           /* a kernel that treats each line along one axis alone */
    WK_ANOTHER_RESULT = 128, /* counts the results after the first */
};

typedef struct {
    const char *name;
    int operand_count;
    wk_op_class class;
    unsigned dtypes; /* one bit for each wk_dtype */
    unsigned flags;
} wk_op_info;

extern const wk_op_info wk_ops[WK_OP_COUNT];

static inline int wk_result_count(wk_op op) { return 1 + (int)(wk_ops[op].flags / WK_ANOTHER_RESULT); }

/* Whether a model file may hold the op. Such an op keeps its name, operands, attributes and meaning for good.
 */
static inline int wk_op_is_stored(wk_op op) {
    return op != WK_OP_pack && op != WK_OP_shard && op != WK_OP_copy && op != WK_OP_quantize &&
           op != WK_OP_affine_matmul;
}

/* WK_OP_COUNT if there is none of that name. */
wk_op wk_op_named(const char *name);

#endif
