/* What a GEMM or convolution does to each result while it is still in a register. */
#ifndef WK_KERNELS_EPILOGUE_H
#define WK_KERNELS_EPILOGUE_H

#include <stdbool.h>
#include <stdint.h>

/* Element-wise work of any kind, in place on stored results that are still cached. */
typedef struct wk_activation {
    void (*apply)(const struct wk_activation *self, float *values, int64_t rows, int64_t columns,
                  int64_t pitch);
    const void *plan;
    void *const *addresses; /* of its other operands, and then of the kernel's result */
} wk_activation;

/* The parts that are set apply to the finished sum in this order, each rounded as the IR's op is, so that
 * fusing them changes no bit. "Channel" is a convolution's output channel or a GEMM's column. */
typedef struct {
    const float *bias;          /* value + bias[channel] */
    const float *scale, *shift; /* vec_fma(value, scale[channel], shift[channel]) */
    const float *residual;      /* value + residual[element]: laid out as the result, and apart from it */
    bool clamps;                /* vec_clamp(value, low, high) */
    float low, high;
    const wk_activation *activation;
} wk_epilogue;

/* `values` lie in the result, with `pitch` elements from row to row. A call repays its start from a few
 * hundred of them. */
static inline void wk_activate(const wk_epilogue *epilogue, float *values, int64_t rows, int64_t columns,
                               int64_t pitch) {
    if (epilogue->activation) epilogue->activation->apply(epilogue->activation, values, rows, columns, pitch);
}

#endif
