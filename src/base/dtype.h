/* Facts about element types. */
#ifndef WK_BASE_DTYPE_H
#define WK_BASE_DTYPE_H

#include "wick.h"
#include <stdbool.h>

#define WK_DTYPE_COUNT (WK_F64 + 1)

static inline int wk_dtype_size(wk_dtype dtype) {
    static const int sizes[WK_DTYPE_COUNT] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
    return sizes[dtype];
}

static inline const char *wk_dtype_name(wk_dtype dtype) {
    static const char *const names[WK_DTYPE_COUNT] = {"bool", "u8",  "i8",   "i16", "i32",
                                                      "i64",  "f16", "bf16", "f32", "f64"};
    return names[dtype];
}

static inline bool wk_dtype_is_float(wk_dtype dtype) { return dtype >= WK_F16; }

/* How much accuracy a matrix product or convolution may trade for speed. Kernels use what they are allowed
 * only where it pays, and decide that from the shapes and the processor alone. */
typedef enum {
    WK_FULL_PRECISION,
    WK_BF16_OPERANDS, /* both are rounded to bfloat16, and sums are float32 */
    WK_INT8_WEIGHT,   /* a matmul's second operand is quantized to that many bits, and its first to 8 */
    WK_INT4_WEIGHT,
    WK_INT8_OPERANDS, /* both are quantized to 8 bits, with one scale for all that a result sums */
    /* A matmul's second operand is quantized as its transpose would be, and its first stays. */
    WK_INT8_TRANSPOSED,
    WK_INT4_TRANSPOSED,
    WK_PRECISION_COUNT
} wk_precision;

/* A weight's mark is the precision of its products. With one of the two flags, a quantized weight has one
 * form: its channels lie along its last axis, or not, and a product that sums over the other axis reads the
 * same bytes. The gradient of a product is one. */
enum { WK_MARKED_PRECISION = 15, WK_CHANNELS_LAST = 16, WK_CHANNELS_NOT_LAST = 32 };
enum { WK_ORIENTATION = WK_CHANNELS_LAST | WK_CHANNELS_NOT_LAST };

#endif
