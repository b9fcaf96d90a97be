/* Runs an epilogue's formula on a kernel's results, with the bits that a loop gives. */
#ifndef WK_LOOPS_FORMULA_H
#define WK_LOOPS_FORMULA_H

#include "ir/formula.h"
#include "kernels/epilogue.h"
#include "loops/loop.h"

/* All but its addresses. The plan lives in `arena`, whose escape is set. */
wk_activation wk_plan_formula(const wk_formula *formula, wk_isa isa, const wk_code_generator *generator,
                              wk_arena *arena);

#endif
