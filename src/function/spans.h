/* Whether a tensor that is written shares memory with another. */
#ifndef WK_FUNCTION_SPANS_H
#define WK_FUNCTION_SPANS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* From a tensor's first element to the end of its last. */
typedef struct {
    uintptr_t start, end;
    bool is_written;
} wk_span;

wk_span wk_span_of(const void *data, int element_size, int rank, const int64_t *sizes,
                   const int64_t *strides);

/* Whether a written span meets any other. Sorts them. */
bool wk_spans_conflict(wk_span *spans, size_t count);

#endif
