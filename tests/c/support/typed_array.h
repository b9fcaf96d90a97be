/* Test values in other dtypes than float32, at any strides. */
#ifndef WK_TESTS_TYPED_ARRAY_H
#define WK_TESTS_TYPED_ARRAY_H

#include "base/dtype.h"
#include "product_check.h"

typedef struct {
    void *memory; /* release with free */
    const void *first;
    int64_t strides[4];
} typed_array;

/* Truncates, and takes what would be subnormal for zero. */
static inline uint16_t half_bits(wk_dtype dtype, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (dtype == WK_BF16) return (uint16_t)(bits >> 16);
    uint32_t magnitude = fabsf(value) < 0x1p-14f ? 0 : ((bits & INT32_MAX) >> 13) - ((127 - 15) << 10);
    return (uint16_t)((bits >> 16 & 0x8000) | (isfinite(value) ? magnitude : 0x7c00 | (bits >> 13 & 0x3ff)));
}

/* As lay_out. The dtype should hold the values exactly. */
static inline typed_array lay_out_as(wk_dtype dtype, const float *values, const int64_t sizes[4],
                                     const int order[4], bool irregular) {
    strided_array floats = lay_out(values, sizes, order, irregular);
    int64_t size = wk_dtype_size(dtype), span = 1;
    for (int d = 0; d < 4; d++) span += (sizes[d] - 1) * wk_abs(floats.strides[d]);
    char *memory = malloc((size_t)(span * size));
    CHECK(memory, "out of memory");
    for (int64_t i = 0; i < span; i++) {
        float value = floats.memory[i];
        if (dtype == WK_F32) ((float *)memory)[i] = value;
        if (size == 2) ((uint16_t *)memory)[i] = half_bits(dtype, value);
        if (dtype == WK_I64) ((int64_t *)memory)[i] = (int64_t)value;
        if (dtype == WK_BOOL) memory[i] = (char)(value != 0);
    }
    typed_array array = {memory, memory + (floats.first - floats.memory) * size, {0}};
    memcpy(array.strides, floats.strides, sizeof array.strides);
    free(floats.memory);
    return array;
}

#endif
