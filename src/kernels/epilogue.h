/* What a GEMM or convolution does to each result while it is still in a register. */
#ifndef WK_KERNELS_EPILOGUE_H
#define WK_KERNELS_EPILOGUE_H

#include <stdbool.h>
#include <stdint.h>

/* The parts that are set apply to the finished sum in this order, each rounded as the IR's op is, so that
 * fusing them changes no bit. "Channel" is a convolution's output channel or a GEMM's column. */
typedef struct {
    const float *bias;          /* value + bias[channel] */
    const float *scale, *shift; /* vec_fma(value, scale[channel], shift[channel]) */
    const float *residual;      /* value + residual[element]: laid out as the result, and apart from it */
    bool clamps;                /* vec_clamp(value, low, high) */
    float low, high;
    void (*activation)(float *values, int64_t count); /* in place, on stored results that are still cached */
} wk_epilogue;

#endif
