/* Defines element-wise routines from functions on vectors, and divides integers on vectors. */
#ifndef WK_LOOPS_ISA_VECTORISED_H
#define WK_LOOPS_ISA_VECTORISED_H

#include "kernels/math/vec_functions.h"
#include "loops/primitives.h"

/* `expression` of the vectors x, y and z, which have `lanes` elements. Those beyond the operands repeat one.
 */
#define WK_VECTORISED(name, operand_count, Element, lanes, expression)                                       \
    static void name(void *result, const void *const operands[3], unsigned scalars, int64_t count) {         \
        typedef Element vector                                                                               \
            __attribute__((vector_size((lanes) * sizeof(Element)), aligned(sizeof(Element)), may_alias));    \
        const Element *first = operands[0], *second = operands[(operand_count) > 1];                         \
        const Element *third = operands[(operand_count) - 1];                                                \
        const int64_t first_mask = (operand_count) > 1 ? wk_index_mask(scalars, 0) : -1;                     \
        for (int64_t i = 0; i < count; i += (lanes)) {                                                       \
            vector x = *(const vector *)(first + (i & first_mask));                                          \
            vector y = *(const vector *)(second + (i & wk_index_mask(scalars, (operand_count) > 1)));        \
            vector z = *(const vector *)(third + (i & wk_index_mask(scalars, (operand_count) - 1)));         \
            (void)y, (void)z;                                                                                \
            *(vector *)((Element *)result + i) = (vector)(expression);                                       \
        }                                                                                                    \
    }

/* Truncates, and gives 0 for a divisor of 0. Below 2^51 a quotient in float64 never rounds to a wrong
 * integer. */
WK_INLINE wide_mask small_quotient(wide_mask x, wide_mask y) {
    const qvec rounder = (qvec)dvec_splat(WIDE_ROUNDER);
    dvec exact = ((dvec)((qvec)x + rounder) - WIDE_ROUNDER) / ((dvec)((qvec)y + rounder) - WIDE_ROUNDER);
    dvec size = dvec_abs(exact), shifted = size + WIDE_ROUNDER;
    qvec whole = (qvec)shifted - rounder + (qvec)(shifted - WIDE_ROUNDER > size), negates = (qvec)(exact < 0);
    return (wide_mask)((whole ^ negates) - negates) & (y != 0);
}

WK_INLINE wide_mask wide_quotient(wide_mask x, wide_mask y) {
    const uint64_t half_range = UINT64_C(1) << 50;
    if (!vec_any((ivec)((((qvec)x + half_range) | ((qvec)y + half_range)) >> 51)))
        return small_quotient(x, y);
    for (int i = 0; i < WIDE_LANES; i++)
        x[i] = y[i] == 0 ? 0 : y[i] == -1 ? (int64_t)-(uint64_t)x[i] : x[i] / y[i];
    return x;
}

WK_INLINE ivec narrow_quotient(ivec x, ivec y) {
    typedef double doubles __attribute__((vector_size(8 * LANES)));
    ivec negates = y == -1, is_special = negates | (y == 0), divisor = (y & ~is_special) - is_special;
    ivec whole = __builtin_convertvector(
        __builtin_convertvector(x, doubles) / __builtin_convertvector(divisor, doubles), ivec);
    return (ivec)((uvec)(whole ^ negates) - (uvec)negates) & (y != 0);
}

#endif
