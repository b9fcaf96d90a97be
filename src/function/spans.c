#include "function/spans.h"
#include <stdlib.h>

wk_span wk_span_of(const void *data, int element_size, int rank, const int64_t *sizes,
                   const int64_t *strides) {
    int64_t count = 1;
    for (int axis = 0; axis < rank && count; axis++)
        count = sizes[axis] ? count + (sizes[axis] - 1) * strides[axis] : 0;
    return (wk_span){(uintptr_t)data, (uintptr_t)data + (uintptr_t)(count * element_size), false};
}

static int compare_starts(const void *first, const void *second) {
    const wk_span *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

bool wk_spans_conflict(wk_span *spans, size_t count) {
    qsort(spans, count, sizeof *spans, compare_starts);
    uintptr_t end_of_any = 0, end_of_written = 0;
    for (const wk_span *next = spans; next < spans + count; next++) {
        if (next->start == next->end) continue;
        if (next->start < (next->is_written ? end_of_any : end_of_written)) return true;
        if (next->end > end_of_any) end_of_any = next->end;
        if (next->is_written) end_of_written = next->end;
    }
    return false;
}
