/* The float32 ops of float_ops.h and vec_functions.h, on tiles. */
#include "loops/isa/vectorised.h"

#define UNARY(name) WK_VECTORISED(map_##name, 1, float, LANES, vec_##name(x))
#define BINARY(name) WK_VECTORISED(map_##name, 2, float, LANES, vec_##name(x, y))
#define TERNARY(name) WK_VECTORISED(map_##name, 3, float, LANES, vec_##name(x, y, z))
WK_FLOAT_OPS(UNARY, BINARY, TERNARY)
WK_INTERPRETED_FLOAT_OPS(UNARY, BINARY)

#define MAP(name) [WK_OP_##name] = map_##name,
const wk_math_table WK_PER_ISA(wk_math) = {{WK_FLOAT_OPS(MAP, MAP, MAP) WK_INTERPRETED_FLOAT_OPS(MAP, MAP)}};
