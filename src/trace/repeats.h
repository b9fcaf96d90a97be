/* Finding the period in a list of records: the steps of a loop, or the layers of a model. */
#ifndef WK_TRACE_REPEATS_H
#define WK_TRACE_REPEATS_H

#include "trace/state.h"

typedef struct {
    uint64_t hash; /* of what the record computes, less its operands and offset */
    int64_t serial;
    int border; /* scratch for wk_find_repeat */
} wk_item;

typedef struct {
    int start, end, period;
} wk_repeat;

wk_item wk_item_of(const wk_record *record);

/* The longest stretch that repeats at least twice and reaches the last quarter of the items; that quarter
 * may hold other work. A period of 0 means that no long stretch repeats. */
wk_repeat wk_find_repeat(wk_item *items, int count);

#endif
