/* Finds the element-wise ops that can end a kernel's epilogue as its formula. */
#ifndef WK_PASSES_FORMULAS_H
#define WK_PASSES_FORMULAS_H

#include "ir/formula.h"

typedef struct {
    const wk_graph *graph;
    const int *uses;
    const wk_id *first_user; /* 0 if only an output names the node */
    bool *claimed;           /* nodes that an epilogue has taken */
} wk_formula_search;

typedef struct {
    wk_formula formula;
    wk_id nodes[WK_MOST_TERMS]; /* by term: the node that it stands for */
} wk_found_formula;

/* The most ops that follow from `start` and hide all their values but the last, with at most `room` operands.
 * Claims them. False if there are none. */
bool wk_find_formula(const wk_formula_search *search, wk_id start, int room, wk_found_formula *found);

#endif
