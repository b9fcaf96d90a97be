/* Ops that give the same bits on small integers and bools as they lie in memory, with more to a vector.
 * One with one operand takes it twice. */
#include "loops/isa/elementwise.h"

/* Whole vectors of bytes are longer than a granule, so arrays that are no scalars take a loop of their own.
 */
#define NARROW(name, type, expression)                                                                       \
    WK_ELEMENTWISE(name##_granules, 2, type, type, type, expression)                                         \
    static void name(void *result, const void *const operands[3], unsigned scalars, int64_t count) {         \
        enum { BLOCK = 128 };                                                                                \
        const type *first = operands[0], *second = operands[1];                                              \
        typedef type element;                                                                                \
        element *to = result;                                                                                \
        for (; !scalars && count >= BLOCK; count -= BLOCK, first += BLOCK, second += BLOCK, to += BLOCK) {   \
            WK_INDEPENDENT for (int i = 0; i < BLOCK; i++) {                                                 \
                type x = first[i], y = second[i];                                                            \
                to[i] = (type)(expression);                                                                  \
            }                                                                                                \
        }                                                                                                    \
        name##_granules(to, (const void *[3]){first, second}, scalars, count);                               \
    }

#define INTEGERS(op, expression) NARROW(op##_u8, U8, expression) NARROW(op##_u16, U16, expression)

INTEGERS(add, x + y)
INTEGERS(sub, x - y)
INTEGERS(and, x &y)
INTEGERS(or, x | y)
INTEGERS(xor, x ^ y)
INTEGERS(mul, (unsigned)x *y)
NARROW(maximum_u8, U8, x > y ? x : y)
NARROW(minimum_u8, U8, x < y ? x : y)
NARROW(eq_u8, U8, x == y)
NARROW(ne_u8, U8, x != y)
NARROW(lt_u8, U8, x < y)
NARROW(le_u8, U8, x <= y)
NARROW(not_bool, U8, (x | y) == 0)
NARROW(and_bool, U8, (x != 0) & (y != 0))
NARROW(or_bool, U8, (x | y) != 0)
NARROW(xor_bool, U8, (x != 0) ^ (y != 0))

#define WRAPPING(op) [WK_U8] = op##_u8, [WK_I8] = op##_u8, [WK_I16] = op##_u16

const wk_arithmetic_table WK_PER_ISA(wk_narrow_arithmetic) = {{
    [WK_OP_add] = {WRAPPING(add)},
    [WK_OP_sub] = {WRAPPING(sub)},
    [WK_OP_mul] = {WRAPPING(mul)},
    [WK_OP_maximum] = {[WK_U8] = maximum_u8},
    [WK_OP_minimum] = {[WK_U8] = minimum_u8},
    [WK_OP_eq] = {[WK_U8] = eq_u8, [WK_I8] = eq_u8},
    [WK_OP_ne] = {[WK_U8] = ne_u8, [WK_I8] = ne_u8},
    [WK_OP_lt] = {[WK_U8] = lt_u8},
    [WK_OP_le] = {[WK_U8] = le_u8},
    [WK_OP_not] = {[WK_BOOL] = not_bool},
    [WK_OP_and] = {[WK_BOOL] = and_bool, WRAPPING(and)},
    [WK_OP_or] = {[WK_BOOL] = or_bool, WRAPPING(or)},
    [WK_OP_xor] = {[WK_BOOL] = xor_bool, WRAPPING(xor)},
}};
