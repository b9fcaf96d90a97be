/* The float32 functions of vec_math.h, on tiles. */
#include "codegen/primitives.h"
#include "kernels/vec_math.h"

#define UNARY(name)                                                                                          \
    static void map_##name(void *result, const void *const operands[3], unsigned scalars, int64_t count) {   \
        (void)scalars;                                                                                       \
        const float *from = operands[0];                                                                     \
        for (int64_t i = 0; i < count; i += LANES)                                                           \
            vec_store((float *)result + i, vec_##name(vec_load(from + i)));                                  \
    }

#define ACTIVATION(name)                                                                                     \
    UNARY(name)                                                                                              \
    static void activate_##name(const wk_activation *self, float *values, int64_t rows, int64_t columns,     \
                                int64_t pitch) {                                                             \
        (void)self;                                                                                          \
        for (int64_t row = 0; row < rows; row++) map_in_place(map_##name, values + row * pitch, columns);    \
    }

/* Exactly `count` values, with no padding after them. */
WK_INLINE void map_in_place(wk_pointwise *map, float *values, int64_t count) {
    int rest = (int)(count % LANES);
    map(values, (const void *[3]){values}, 0, count - rest);
    if (!rest) return;
    vec last = vec_load_first(values + count - rest, rest);
    map(&last, (const void *[3]){&last}, 0, LANES);
    vec_store_first(values + count - rest, last, rest);
}

UNARY(floor)
UNARY(ceil)
UNARY(trunc)
UNARY(round)
UNARY(exp)
UNARY(expm1)
UNARY(log)
UNARY(log1p)
UNARY(sin)
UNARY(cos)
UNARY(erf)
ACTIVATION(tanh)
ACTIVATION(sigmoid)
ACTIVATION(silu)
ACTIVATION(gelu)
ACTIVATION(gelu_tanh)
ACTIVATION(hardswish)

static void map_pow(void *result, const void *const operands[3], unsigned scalars, int64_t count) {
    const float *base = operands[0], *exponent = operands[1];
    int64_t base_mask = wk_index_mask(scalars, 0), exponent_mask = wk_index_mask(scalars, 1);
    for (int64_t i = 0; i < count; i += LANES)
        vec_store((float *)result + i,
                  vec_pow(vec_load(base + (i & base_mask)), vec_load(exponent + (i & exponent_mask))));
}

#define MAP(name) [WK_OP_##name] = map_##name
#define IN_PLACE(name) [WK_OP_##name] = {activate_##name}

const wk_math_table WK_PER_ISA(wk_math) = {
    .of = {MAP(floor), MAP(ceil), MAP(trunc), MAP(round), MAP(exp), MAP(expm1), MAP(log), MAP(log1p),
           MAP(sin), MAP(cos), MAP(erf), MAP(tanh), MAP(sigmoid), MAP(silu), MAP(gelu), MAP(gelu_tanh),
           MAP(hardswish), MAP(pow)},
    .in_place = {IN_PLACE(tanh), IN_PLACE(sigmoid), IN_PLACE(silu), IN_PLACE(gelu), IN_PLACE(gelu_tanh),
                 IN_PLACE(hardswish)},
};
