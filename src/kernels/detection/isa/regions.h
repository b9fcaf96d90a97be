/* roi_align and its gradient. The file that includes this defines `real`, and `reals`, a vector of them,
 * which runs over the channels. Each step rounds as torchvision's does. */
#include "base/numbers.h"
#include "ir/typing.h"
#include "kernels/detection/detection.h"
#include <math.h>

enum { WIDTH = sizeof(reals) / sizeof(real) };

typedef struct {
    real start, bin;
    int64_t size, samples;
    bool is_adaptive;
} axis;

typedef struct {
    int64_t low, high;
    real near, far; /* their weights */
} taps;

static axis axis_of(const wk_roi_align *align, int dimension, real start, real end) {
    real extent = end - start;
    if (!align->is_aligned && extent < 1) extent = 1;
    real bin = extent / (real)align->bins[dimension];
    int64_t adaptive = bin > 0 && bin < (real)WK_MAX_EXTENT ? (int64_t)ceil((double)bin) : 0;
    return (axis){start, bin, align->size[dimension], align->samples ? align->samples : adaptive,
                  !align->samples};
}

static real position_of(const axis *side, int64_t bin, int64_t sample) {
    return side->start + (real)bin * side->bin +
           (real)((float)sample + 0.5f) * side->bin / (real)side->samples;
}

static int64_t count_below(const axis *side, int64_t bin, real bound) {
    int64_t low = 0, high = side->samples;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (position_of(side, bin, middle) < bound)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

typedef struct {
    int64_t first, end;
} span;

/* The samples that may lie on the image. A huge box then costs no more than one of the image's size. */
static span samples_of(const axis *side, int64_t bin) {
    if (!side->is_adaptive) return (span){0, side->samples};
    return (span){count_below(side, bin, -1), count_below(side, bin, 2 * (real)side->size)};
}

/* False for a sample outside the image. */
static bool find_taps(const axis *side, int64_t bin, int64_t sample, taps *found) {
    real at = position_of(side, bin, sample);
    if (!(at >= -1 && at <= (real)side->size)) return false;
    int64_t last = side->size - 1, low = at > 0 ? wk_min((int64_t)at, last) : 0;
    real far = at > 0 && low < last ? at - (real)low : 0;
    *found = (taps){low, wk_min(low + 1, last), 1 - far, far};
    return true;
}

#define VECTOR(address) (*(reals *)(address))
#define SCALAR(address) (*(address))
#define FOR_CHANNELS(STATEMENT)                                                                              \
    do {                                                                                                     \
        int64_t c = 0;                                                                                       \
        for (; c + WIDTH <= count; c += WIDTH) STATEMENT(VECTOR);                                            \
        for (; c < count; c++) STATEMENT(SCALAR);                                                            \
    } while (0)
#define POOL(AT)                                                                                             \
    AT(pooled + c) += weights[0] * AT(pixels[0] + c) + weights[1] * AT(pixels[1] + c) +                      \
                      weights[2] * AT(pixels[2] + c) + weights[3] * AT(pixels[3] + c)
#define SPREAD(AT) AT(pixels[i] + c) += AT(pooled + c) * weights[i] / samples
#define AVERAGE(AT) AT(pooled + c) /= samples

/* One region, in `count` channels from `first` on. Adds to the result. */
WK_INLINE void visit_region(bool is_gradient, const wk_roi_align_job *job, int64_t region, int64_t first,
                            int64_t count) {
    const wk_roi_align *align = job->align;
    const int64_t channels = align->channels, row = align->size[1] * channels, item = job->items[region];
    const int64_t bins = align->bins[0] * align->bins[1];
    if (item < 0 || item >= align->batch) return;
    real *image = (real *)(is_gradient ? job->result : job->source) + item * align->size[0] * row + first;
    real *pooled = (real *)(is_gradient ? job->source : job->result) + region * bins * channels + first;
    const real *box = (const real *)job->boxes + 4 * region;
    const axis down = axis_of(align, 0, box[1], box[3]), across = axis_of(align, 1, box[0], box[2]);
    const real samples = (real)wk_max(down.samples * across.samples, 1);
    for (int64_t bin = 0; bin < bins; bin++, pooled += channels) {
        const int64_t bin_row = bin / align->bins[1], bin_column = bin % align->bins[1];
        const span rows = samples_of(&down, bin_row), columns = samples_of(&across, bin_column);
        taps y, x;
        for (int64_t j = rows.first; j < rows.end; j++) {
            if (!find_taps(&down, bin_row, j, &y)) continue;
            real *upper = image + y.low * row, *lower = image + y.high * row;
            for (int64_t k = columns.first; k < columns.end; k++) {
                if (!find_taps(&across, bin_column, k, &x)) continue;
                const int64_t left = x.low * channels, right = x.high * channels;
                real *const pixels[] = {upper + left, upper + right, lower + left, lower + right};
                const real weights[] = {y.near * x.near, y.near * x.far, y.far * x.near, y.far * x.far};
                if (!is_gradient) FOR_CHANNELS(POOL);
                for (int i = 0; is_gradient && i < 4; i++) FOR_CHANNELS(SPREAD);
            }
        }
        if (!is_gradient) FOR_CHANNELS(AVERAGE);
    }
}

static void pool_region(void *context, int64_t region, int worker) {
    (void)worker;
    const wk_roi_align_job *job = context;
    const int64_t count = job->align->bins[0] * job->align->bins[1] * job->align->channels;
    memset((real *)job->result + region * count, 0, sizeof(real) * (size_t)count);
    visit_region(false, job, region, 0, job->align->channels);
}

static void spread_regions(void *context, int64_t task, int worker) {
    (void)worker;
    const wk_roi_align_job *job = context;
    const wk_roi_align *align = job->align;
    const int64_t item = task % align->batch, first = task / align->batch * WK_CHANNELS_A_TASK;
    const int64_t count = wk_min(WK_CHANNELS_A_TASK, align->channels - first);
    const int64_t pixels = align->size[0] * align->size[1];
    for (int64_t pixel = item * pixels; pixel < (item + 1) * pixels; pixel++)
        memset((real *)job->result + pixel * align->channels + first, 0, sizeof(real) * (size_t)count);
    for (int64_t region = 0; region < align->regions; region++)
        if (job->items[region] == item) visit_region(true, job, region, first, count);
}
