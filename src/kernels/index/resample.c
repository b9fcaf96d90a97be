/* Shares windows among the threads; or, where windows write to common places, lines and columns.
 *
 * Vectors run along the inner dimension, or across windows where the axis is innermost, with the same bits.
 * Several dimensions take one table each; maxima are found from the innermost out, which gives PyTorch's
 * ties. */
#include "kernels/index/resample.h"
#include "base/dtype.h"
#include "base/numbers.h"
#include <string.h>

enum { WINDOWS_PER_UNIT = 1024, COLUMNS_PER_UNIT = 512 };

typedef struct {
    const wk_resampling *resampling;
    const wk_resample_arrays *arrays;
    const wk_resample_routines *routines;
    int64_t size, result_size; /* of an element */
} job;

static job start_job(const wk_resampling *resampling, const wk_resample_arrays *arrays, wk_isa isa) {
    int64_t size = wk_dtype_size(resampling->along.dtype);
    return (job){resampling, arrays, &wk_resamplers(isa)->of[resampling->along.dtype][resampling->kind], size,
                 resampling->kind == WK_RESAMPLE_ARGMAX ? 4 : size};
}

static wk_windows windows_at(const job *self, int64_t first_tap, int64_t count, int64_t step, int64_t limit) {
    const char *weights = self->arrays->weights;
    return (wk_windows){self->arrays->taps + first_tap, weights ? weights + first_tap * self->size : NULL,
                        count, step, limit};
}

/* The windows of a line of `outer`, from one on. */
static wk_windows windows_of(const job *self, int64_t outer, int64_t first) {
    const wk_resampling *resampling = self->resampling;
    const wk_along *along = &resampling->along;
    bool spreads = resampling->kind == WK_RESAMPLE_SPREAD;
    int64_t windows = spreads ? along->length : along->result_length;
    int64_t group = resampling->groups == 1 ? 0 : outer / (along->outer / resampling->groups);
    return windows_at(self, group * resampling->tap_count * windows + first, resampling->tap_count, windows,
                      spreads ? along->result_length : along->length);
}

static const char *operand_at(const job *self, int64_t outer, int64_t position) {
    const wk_along *along = &self->resampling->along;
    return (const char *)self->arrays->operand +
           (outer * along->length + position) * along->inner * self->size;
}

static char *result_at(const job *self, int64_t outer, int64_t position) {
    const wk_along *along = &self->resampling->along;
    return (char *)self->arrays->result +
           (outer * along->result_length + position) * along->inner * self->result_size;
}

static void read_rows(const void *context, int64_t first, int64_t end, int worker) {
    (void)worker;
    const job *self = context;
    const wk_along *along = &self->resampling->along;
    int64_t outer = first / along->result_length, position = first % along->result_length;
    for (int64_t count; first < end; first += count, outer++, position = 0) {
        wk_windows windows = windows_of(self, outer, position);
        count = wk_min(end - first, along->result_length - position);
        self->routines->columns(&windows, operand_at(self, outer, 0), result_at(self, outer, position),
                                (wk_columns){along->inner, along->inner, count});
    }
}

static void read_lines(const void *context, int64_t first, int64_t end, int worker) {
    (void)worker;
    const job *self = context;
    const int64_t count = self->resampling->along.result_length, parts = wk_ceil_div(count, WINDOWS_PER_UNIT);
    int64_t outer = first / parts, position = first % parts * WINDOWS_PER_UNIT;
    for (int64_t unit = first; unit < end; unit++) {
        wk_windows windows = windows_of(self, outer, position);
        self->routines->line(&windows, operand_at(self, outer, 0), result_at(self, outer, position),
                             wk_min(WINDOWS_PER_UNIT, count - position));
        if ((position += WINDOWS_PER_UNIT) >= count) outer++, position = 0;
    }
}

static void spread_lines(const void *context, int64_t first, int64_t end, int worker) {
    (void)worker;
    const job *self = context;
    const wk_along *along = &self->resampling->along;
    for (int64_t outer = first; outer < end; outer++) {
        wk_windows windows = windows_of(self, outer, 0);
        memset(result_at(self, outer, 0), 0, (size_t)(along->result_length * self->size));
        self->routines->line(&windows, operand_at(self, outer, 0), result_at(self, outer, 0), along->length);
    }
}

static void spread_columns(const void *context, int64_t first, int64_t end, int worker) {
    (void)worker;
    const job *self = context;
    const wk_along *along = &self->resampling->along;
    const int64_t parts = wk_ceil_div(along->inner, COLUMNS_PER_UNIT);
    for (int64_t unit = first; unit < end; unit++) {
        int64_t outer = unit / parts, column = unit % parts * COLUMNS_PER_UNIT, skipped = column * self->size;
        wk_columns columns = {wk_min(COLUMNS_PER_UNIT, along->inner - column), along->inner, along->length};
        for (int64_t position = 0; position < along->result_length; position++)
            memset(result_at(self, outer, position) + skipped, 0, (size_t)(columns.width * self->size));
        wk_windows windows = windows_of(self, outer, 0);
        self->routines->columns(&windows, operand_at(self, outer, 0) + skipped,
                                result_at(self, outer, 0) + skipped, columns);
    }
}

void wk_resample(const wk_resampling *resampling, const wk_resample_arrays *arrays,
                 const wk_workspace *workspace) {
    const job self = start_job(resampling, arrays, workspace->target.isa);
    const int64_t outer = resampling->along.outer, inner = resampling->along.inner;
    const int64_t taps = resampling->tap_count, count = resampling->along.result_length;
    if (resampling->kind == WK_RESAMPLE_SPREAD)
        wk_share_units(workspace, outer * wk_ceil_div(inner, COLUMNS_PER_UNIT),
                       taps * resampling->along.length * wk_min(inner, COLUMNS_PER_UNIT),
                       inner == 1 ? spread_lines : spread_columns, &self);
    else if (inner == 1)
        wk_share_units(workspace, outer * wk_ceil_div(count, WINDOWS_PER_UNIT),
                       taps * wk_min(count, WINDOWS_PER_UNIT), read_lines, &self);
    else
        wk_share_units(workspace, outer * count, taps * inner, read_rows, &self);
}

static void read_bags(const void *context, int64_t first, int64_t end, int worker) {
    (void)worker;
    const job *self = context;
    const wk_along *along = &self->resampling->along;
    const int64_t taps = self->resampling->tap_count;
    for (int64_t bag = first; bag < end; bag++) {
        int64_t start = wk_min(wk_max(self->arrays->offsets[bag], 0), taps);
        int64_t count = wk_min(self->arrays->offsets[bag + 1], taps) - start;
        wk_windows window = windows_at(self, start, count, 1, along->length);
        self->routines->columns(&window, self->arrays->operand, result_at(self, 0, bag),
                                (wk_columns){along->inner, along->inner, 1});
    }
}

void wk_sum_bags(const wk_resampling *resampling, const wk_resample_arrays *arrays,
                 const wk_workspace *workspace) {
    const job self = start_job(resampling, arrays, workspace->target.isa);
    const int64_t bags = resampling->along.result_length;
    wk_share_units(workspace, bags, wk_ceil_div(resampling->tap_count, bags) * resampling->along.inner,
                   read_bags, &self);
}
