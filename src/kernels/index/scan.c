/* A scan is a chain of dependent operations, so several lines advance together: neighbouring columns, or
 * a few rows where the axis is innermost. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "kernels/index/along.h"
#include <math.h>

#define INLINE static inline __attribute__((always_inline))

enum { ROWS = 4, COLUMNS = 256 };

typedef struct {
    const wk_along *along;
    wk_scan_kind kind;
    const void *operand;
    void *result;
} scanning;

/* `count` lines, `gap` elements apart, of which the first starts at `start`. */
typedef struct {
    int64_t start, count, gap;
} line_set;

/* For log-sum-exp, the sum so far is exp(real) * (1 + rest). */
typedef struct {
    double real, rest;
    int64_t whole, position;
} state;

INLINE void add_exponential(state *line, double x) {
    if (x <= line->real) {
        line->rest += x == line->real ? 1 : exp(x - line->real);
    } else {
        line->rest = (line->rest + 1) * exp(line->real - x);
        line->real = x;
    }
}

INLINE bool seeks_maximum(wk_scan_kind kind) { return kind == WK_SCAN_MAX || kind == WK_SCAN_ARGMAX; }

/* A new extreme is rare, so a predicted branch leaves no chain to hide. */
INLINE bool seeks_extreme(wk_scan_kind kind) {
    return seeks_maximum(kind) || kind == WK_SCAN_MIN || kind == WK_SCAN_ARGMIN;
}

INLINE double next_real(wk_scan_kind kind, state *line, double x, int64_t position) {
    if (kind == WK_SCAN_SUM) return line->real += x;
    if (kind == WK_SCAN_PRODUCT) return line->real *= x;
    if (kind == WK_SCAN_LOG_SUM_EXP) {
        add_exponential(line, x);
        return line->real + log1p(line->rest);
    }
    if (__builtin_expect(seeks_maximum(kind) ? x < line->real : x > line->real, true)) return line->real;
    if (!isnan(line->real) || isnan(x)) line->real = x, line->position = position;
    return line->real;
}

INLINE int64_t next_whole(wk_scan_kind kind, state *line, int64_t x, int64_t position) {
    if (kind == WK_SCAN_SUM) return line->whole = (int64_t)((uint64_t)line->whole + (uint64_t)x);
    if (kind == WK_SCAN_PRODUCT) return line->whole = (int64_t)((uint64_t)line->whole * (uint64_t)x);
    if (seeks_maximum(kind) ? x >= line->whole : x <= line->whole) line->whole = x, line->position = position;
    return line->whole;
}

INLINE state first_state(wk_scan_kind kind) {
    if (kind == WK_SCAN_SUM) return (state){0};
    if (kind == WK_SCAN_PRODUCT) return (state){.real = 1, .whole = 1};
    if (kind == WK_SCAN_LOG_SUM_EXP || seeks_maximum(kind)) return (state){-INFINITY, -1, INT64_MIN, 0};
    return (state){.real = INFINITY, .whole = INT64_MAX};
}

INLINE void advance(wk_dtype dtype, wk_scan_kind kind, state *line, const void *from, void *to, int64_t at,
                    int64_t position) {
    double real = 0;
    int64_t whole = 0;
    if (dtype == WK_F32) real = next_real(kind, line, ((const float *)from)[at], position);
    if (dtype == WK_F64) real = next_real(kind, line, ((const double *)from)[at], position);
    if (dtype == WK_I32) whole = next_whole(kind, line, ((const int32_t *)from)[at], position);
    if (dtype == WK_I64) whole = next_whole(kind, line, ((const int64_t *)from)[at], position);
    if (kind >= WK_SCAN_ARGMAX)
        ((int64_t *)to)[at] = line->position;
    else if (dtype == WK_F32)
        ((float *)to)[at] = (float)real;
    else if (dtype == WK_F64)
        ((double *)to)[at] = real;
    else if (dtype == WK_I32)
        ((int32_t *)to)[at] = (int32_t)whole;
    else
        ((int64_t *)to)[at] = whole;
}

/* With a constant count of lines, their states stay in registers. */
INLINE void scan_lines(wk_dtype dtype, wk_scan_kind kind, const scanning *job, line_set lines,
                       state *states) {
    const int64_t length = job->along->length, inner = job->along->inner;
    const void *from = job->operand;
    void *to = job->result;
    for (int64_t i = 0; i < lines.count; i++) states[i] = first_state(kind);
    for (int64_t position = 0; position < length; position++) {
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < lines.count; i++) advance(
            dtype, kind, &states[i], from, to, lines.start + position * inner + i * lines.gap, position);
    }
}

INLINE void scan_unit(wk_dtype dtype, wk_scan_kind kind, const scanning *job, int64_t unit) {
    const int64_t length = job->along->length, inner = job->along->inner;
    if (inner > 1) {
        state columns[COLUMNS];
        int64_t blocks = wk_ceil_div(inner, COLUMNS), column = unit % blocks * COLUMNS;
        line_set lines = {unit / blocks * length * inner + column, wk_min(COLUMNS, inner - column), 1};
        scan_lines(dtype, kind, job, lines, columns);
    } else if (!seeks_extreme(kind) && (unit + 1) * ROWS <= job->along->outer) {
        state rows[ROWS];
        scan_lines(dtype, kind, job, (line_set){unit * ROWS * length, ROWS, length}, rows);
    } else {
        state alone;
        for (int64_t row = unit * ROWS; row < wk_min((unit + 1) * ROWS, job->along->outer); row++)
            scan_lines(dtype, kind, job, (line_set){row * length, 1, 0}, &alone);
    }
}

INLINE void scan_unit_of(wk_dtype dtype, const scanning *job, int64_t unit) {
    switch (job->kind) {
    case WK_SCAN_SUM: scan_unit(dtype, WK_SCAN_SUM, job, unit); break;
    case WK_SCAN_PRODUCT: scan_unit(dtype, WK_SCAN_PRODUCT, job, unit); break;
    case WK_SCAN_MAX: scan_unit(dtype, WK_SCAN_MAX, job, unit); break;
    case WK_SCAN_MIN: scan_unit(dtype, WK_SCAN_MIN, job, unit); break;
    case WK_SCAN_ARGMAX: scan_unit(dtype, WK_SCAN_ARGMAX, job, unit); break;
    case WK_SCAN_ARGMIN: scan_unit(dtype, WK_SCAN_ARGMIN, job, unit); break;
    case WK_SCAN_LOG_SUM_EXP:
        if (wk_dtype_is_float(dtype)) scan_unit(dtype, WK_SCAN_LOG_SUM_EXP, job, unit);
    }
}

static void scan_units(const void *context, int64_t first, int64_t end, int worker) {
    (void)worker;
    const scanning *job = context;
    for (int64_t unit = first; unit < end; unit++) {
        switch (job->along->dtype) {
        case WK_F32: scan_unit_of(WK_F32, job, unit); break;
        case WK_F64: scan_unit_of(WK_F64, job, unit); break;
        case WK_I32: scan_unit_of(WK_I32, job, unit); break;
        default: scan_unit_of(WK_I64, job, unit);
        }
    }
}

void wk_scan(const wk_along *along, wk_scan_kind kind, const void *operand, void *result,
             const wk_workspace *workspace) {
    scanning job = {along, kind, operand, result};
    bool has_columns = along->inner > 1;
    int64_t units =
        has_columns ? along->outer * wk_ceil_div(along->inner, COLUMNS) : wk_ceil_div(along->outer, ROWS);
    int64_t lines = has_columns ? wk_min(along->inner, COLUMNS) : ROWS;
    wk_share_units(workspace, units, lines * along->length, scan_units, &job);
}
