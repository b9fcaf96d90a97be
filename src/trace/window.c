#include "trace/window.h"

wk_address wk_window_end(const wk_window *window) {
    int64_t last = 0;
    for (int d = 0; d < window->shape.rank; d++) last += (window->shape.sizes[d] - 1) * window->strides[d];
    return window->address + (wk_address)((last + 1) * wk_dtype_size(window->dtype));
}

bool wk_windows_equal(const wk_window *a, const wk_window *b) {
    wk_map first = wk_window_map(a), second = wk_window_map(b);
    return a->address == b->address && a->dtype == b->dtype && wk_shape_equal(&a->shape, &b->shape) &&
           wk_map_equal(&a->shape, &first, &second);
}

typedef struct {
    int64_t start, length;
} span;

/* A run of bytes that holds the whole window when offsets count modulo `period`. */
static span span_modulo(const wk_window *window, int64_t period) {
    int64_t size = wk_dtype_size(window->dtype);
    span result = {wk_address_offset(window->address) % period, size};
    for (int d = 0; d < window->shape.rank; d++)
        result.length += (window->shape.sizes[d] - 1) * (window->strides[d] * size % period);
    return result;
}

static bool apart_modulo(const wk_window *a, const wk_window *b, int64_t period) {
    span first = span_modulo(a, period), second = span_modulo(b, period);
    int64_t distance = (second.start - first.start + period) % period;
    return first.length <= distance && distance + second.length <= period;
}

/* Two columns of a matrix span the same addresses, but are apart modulo the length of a row. */
static bool apart_modulo_a_stride(const wk_window *a, const wk_window *b) {
    for (int d = 0; d < a->shape.rank; d++) {
        if (a->shape.sizes[d] == 1 || a->strides[d] == 0) continue;
        if (apart_modulo(a, b, a->strides[d] * wk_dtype_size(a->dtype))) return true;
    }
    return false;
}

bool wk_windows_overlap(const wk_window *a, const wk_window *b) {
    if (wk_address_slot(a->address) != wk_address_slot(b->address)) return false;
    if (wk_shape_count(&a->shape) == 0 || wk_shape_count(&b->shape) == 0) return false;
    return !apart_modulo(a, b, (int64_t)1 << WK_OFFSET_BITS) && !apart_modulo_a_stride(a, b) &&
           !apart_modulo_a_stride(b, a);
}
