/* The float32 functions of vec_math.h and vec_functions.h, on tiles. */
#include "loops/isa/vectorised.h"

#define UNARY(name) WK_VECTORISED(map_##name, 1, float, LANES, vec_##name(x))
#define BINARY(name) WK_VECTORISED(map_##name, 2, float, LANES, vec_##name(x, y))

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
UNARY(tanh)
UNARY(sigmoid)
UNARY(silu)
UNARY(gelu)
UNARY(gelu_tanh)
UNARY(hardswish)
BINARY(pow)
BINARY(rem)
BINARY(atan2)

#define MAP(name) [WK_OP_##name] = map_##name

const wk_math_table WK_PER_ISA(wk_math) = {
    .of = {MAP(floor),   MAP(ceil),  MAP(trunc), MAP(round),     MAP(exp),       MAP(expm1),
           MAP(log),     MAP(log1p), MAP(sin),   MAP(cos),       MAP(erf),       MAP(tanh),
           MAP(sigmoid), MAP(silu),  MAP(gelu),  MAP(gelu_tanh), MAP(hardswish), MAP(pow),
           MAP(exp2),    MAP(log2),  MAP(log10), MAP(erfc),      MAP(rem),       MAP(atan2)},
};
