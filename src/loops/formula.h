/* Runs an epilogue's formula on a kernel's results, with the bits that a loop gives. */
#ifndef WK_LOOPS_FORMULA_H
#define WK_LOOPS_FORMULA_H

#include "ir/formula.h"
#include "kernels/epilogue.h"
#include "loops/loop.h"

typedef struct wk_formula_plan wk_formula_plan;

/* What a kernel's epilogue points to during one call. */
typedef struct {
    wk_activation activation;
    const wk_formula_plan *plan;
    void *const *operands;
    const float *result;
} wk_formula_call;

/* The plan lives in `arena`, whose escape is set. */
const wk_formula_plan *wk_formula_plan_of(const wk_formula *formula, wk_isa isa,
                                          const wk_code_generator *generator, wk_arena *arena);
/* `addresses` holds those of the formula's operands, and then that of the result. */
wk_formula_call wk_formula_bind(const wk_formula_plan *plan, void *const *addresses);

#endif
