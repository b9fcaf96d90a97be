/* The order of a float32 product's sum, which passes rely on to keep its bits: the terms are summed in
 * slices, each from zero, and the slices' sums are then added in order. */
#ifndef WK_IR_SLICES_H
#define WK_IR_SLICES_H

#include "base/numbers.h"

enum { WK_LONGEST_SLICE = 512, WK_SLICE_UNIT = 16 };

/* How many of `terms` each slice but the last has, where none may have more than `most`. */
static inline int64_t wk_slice_length(int64_t terms, int64_t most) {
    return terms <= most ? terms : wk_round_up(wk_ceil_div(terms, wk_ceil_div(terms, most)), WK_SLICE_UNIT);
}

#endif
