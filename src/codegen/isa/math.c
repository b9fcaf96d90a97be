/* The float32 functions of vec_math.h and vec_functions.h, on tiles. */
#include "codegen/isa/vectorised.h"

#define UNARY(name) WK_VECTORISED(map_##name, 1, float, LANES, vec_##name(x))
#define BINARY(name) WK_VECTORISED(map_##name, 2, float, LANES, vec_##name(x, y))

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
UNARY(exp2)
UNARY(expm1)
UNARY(log)
UNARY(log2)
UNARY(log10)
UNARY(log1p)
UNARY(sin)
UNARY(cos)
UNARY(erf)
UNARY(erfc)
ACTIVATION(tanh)
ACTIVATION(sigmoid)
ACTIVATION(silu)
ACTIVATION(gelu)
ACTIVATION(gelu_tanh)
ACTIVATION(hardswish)
BINARY(pow)
BINARY(rem)
BINARY(atan2)

#define MAP(name) [WK_OP_##name] = map_##name
#define IN_PLACE(name) [WK_OP_##name] = {activate_##name}

const wk_math_table WK_PER_ISA(wk_math) = {
    .of = {MAP(floor),   MAP(ceil),  MAP(trunc), MAP(round),     MAP(exp),       MAP(expm1),
           MAP(log),     MAP(log1p), MAP(sin),   MAP(cos),       MAP(erf),       MAP(tanh),
           MAP(sigmoid), MAP(silu),  MAP(gelu),  MAP(gelu_tanh), MAP(hardswish), MAP(pow),
           MAP(exp2),    MAP(log2),  MAP(log10), MAP(erfc),      MAP(rem),       MAP(atan2)},
    .in_place = {IN_PLACE(tanh), IN_PLACE(sigmoid), IN_PLACE(silu), IN_PLACE(gelu), IN_PLACE(gelu_tanh),
                 IN_PLACE(hardswish)},
};
