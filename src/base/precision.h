/* How much accuracy a matrix product or convolution may trade for speed. Kernels use what they are allowed
 * only where it pays, and decide that from the shapes and the processor alone. */
#ifndef WK_BASE_PRECISION_H
#define WK_BASE_PRECISION_H

typedef enum {
    WK_FULL_PRECISION,
    WK_BF16_OPERANDS, /* both are rounded to bfloat16, and sums are float32 */
    WK_INT8_WEIGHT,   /* a matmul's second operand is quantized to that many bits, and its first to 8 */
    WK_INT4_WEIGHT,
    WK_PRECISION_COUNT
} wk_precision;

#endif
