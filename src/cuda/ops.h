/* The element-wise ops of ops.def, in PTX. None uses an approximate instruction. */
#ifndef WK_CUDA_OPS_H
#define WK_CUDA_OPS_H

#include "cuda/ptx.h"
#include "ir/ops.h"

/* Any but cast and require. `dtype` is that of the last operand. The first operand is a register. */
wk_term wk_ptx_apply(wk_op op, wk_dtype dtype, const wk_term *operands);
wk_term wk_ptx_cast(wk_term x, wk_dtype from, wk_dtype to);

/* functions.c: the ops on floats that take more than a few instructions. */
wk_term wk_ptx_function(wk_op op, wk_dtype dtype, const wk_term *operands);
/* What those need in their module. */
extern const char wk_ptx_tables[];

#endif
