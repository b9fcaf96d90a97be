/* Defines element-wise routines from scalar expressions, in loops that the compiler vectorises. */
#ifndef WK_LOOPS_ISA_ELEMENTWISE_H
#define WK_LOOPS_ISA_ELEMENTWISE_H

#include "loops/primitives.h"

/* Named as the dtypes are. A result may lie over an operand of another type, so all of these may alias. */
typedef uint8_t U8;
typedef int8_t I8;
typedef uint16_t U16 __attribute__((may_alias));
typedef int16_t I16 __attribute__((may_alias));
typedef uint32_t U32 __attribute__((may_alias));
typedef int32_t I32 __attribute__((may_alias));
typedef uint64_t U64 __attribute__((may_alias));
typedef int64_t I64 __attribute__((may_alias));
typedef float F32 __attribute__((may_alias));
typedef double F64 __attribute__((may_alias));

/* Each iteration reads and writes its own element alone. */
#if defined(__clang__)
#define WK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define WK_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 8")
#endif

/* `expression` of x, which has type First, and of y and z, which have type Rest. With two operands, z is y.
 */
#define WK_ELEMENTWISE(name, operand_count, Result, First, Rest, expression)                                 \
    static void name(void *result, const void *const operands[3], unsigned scalars, int64_t count) {         \
        const void *first = operands[0], *second = operands[1], *third = operands[(operand_count) - 1];      \
        for (int64_t start = 0; start < count; start += WK_GRANULE) {                                        \
            WK_INDEPENDENT for (int i = 0; i < WK_GRANULE; i++) {                                            \
                First x = ((const First *)first + (start & wk_index_mask(scalars, 0)))[i];                   \
                Rest y = ((const Rest *)second + (start & wk_index_mask(scalars, 1)))[i];                    \
                Rest z = ((const Rest *)third + (start & wk_index_mask(scalars, (operand_count) - 1)))[i];   \
                (void)z;                                                                                     \
                ((Result *)result + start)[i] = (Result)(expression);                                        \
            }                                                                                                \
        }                                                                                                    \
    }

/* `expression` of x, y and z, too slow to spend on padding or on each copy of a scalar. */
#define WK_SLOW(name, Type, operand_count, expression)                                                       \
    static void name(void *result, const void *const operands[3], unsigned scalars, int64_t count) {         \
        const Type *first = operands[0], *second = operands[(operand_count) > 1];                            \
        const Type *third = operands[(operand_count) - 1];                                                   \
        int64_t distinct = scalars == (1u << (operand_count)) - 1 ? 1 : count;                               \
        for (int64_t i = 0; i < distinct; i++) {                                                             \
            Type x = first[i & wk_index_mask(scalars, 0)], y = second[i & wk_index_mask(scalars, 1)];        \
            Type z = third[i & wk_index_mask(scalars, (operand_count) - 1)];                                 \
            (void)y, (void)z;                                                                                \
            ((Type *)result)[i] = (Type)(expression);                                                        \
        }                                                                                                    \
        for (int64_t i = distinct; i < count; i++) ((Type *)result)[i] = *(Type *)result;                    \
    }

/* `expression` of x alone. */
#define WK_UNARY(name, Result, Operand, expression)                                                          \
    static void name(void *result, const void *const operands[3], unsigned scalars, int64_t count) {         \
        (void)scalars;                                                                                       \
        const Operand *from = operands[0];                                                                   \
        for (int64_t start = 0; start < count; start += WK_GRANULE) {                                        \
            WK_INDEPENDENT for (int i = 0; i < WK_GRANULE; i++) {                                            \
                Operand x = from[start + i];                                                                 \
                ((Result *)result)[start + i] = (Result)(expression);                                        \
            }                                                                                                \
        }                                                                                                    \
    }

#endif
