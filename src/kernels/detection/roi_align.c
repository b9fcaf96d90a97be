/* A task is one region, and the inner loops run over the channels. Each step rounds as torchvision's does. */
#include "base/numbers.h"
#include "ir/typing.h"
#include "kernels/detection/detection.h"
#include <math.h>

typedef struct {
    const wk_roi_align *align;
    wk_roi_align_arrays arrays;
} aligning;

/* Compilers vectorise a loop of a fixed length. */
enum { BLOCK = 8 };

#define BILINEAR(c)                                                                                          \
    (y.near * x.near * upper[left + (c)] + y.near * x.far * upper[right + (c)] +                             \
     y.far * x.near * lower[left + (c)] + y.far * x.far * lower[right + (c)])

#define ALIGN(type, Real)                                                                                    \
    typedef Real real_##type;                                                                                \
                                                                                                             \
    typedef struct {                                                                                         \
        Real start, bin;                                                                                     \
        int64_t size, samples;                                                                               \
    } axis_##type;                                                                                           \
                                                                                                             \
    typedef struct {                                                                                         \
        int64_t low, high;                                                                                   \
        Real near, far; /* their weights */                                                                  \
    } taps_##type;                                                                                           \
                                                                                                             \
    static axis_##type axis_of_##type(const wk_roi_align *align, int axis, Real start, Real end) {           \
        Real extent = end - start;                                                                           \
        if (!align->is_aligned && extent < 1) extent = 1;                                                    \
        Real bin = extent / (Real)align->bins[axis];                                                         \
        int64_t adaptive = bin > 0 && bin < (Real)WK_MAX_EXTENT ? (int64_t)ceil((double)bin) : 0;            \
        return (axis_##type){start, bin, align->size[axis], align->samples ? align->samples : adaptive};     \
    }                                                                                                        \
                                                                                                             \
    /* False for a sample outside the image. */                                                              \
    static bool find_taps_##type(const axis_##type *axis, int64_t bin, int64_t sample, taps_##type *taps) {  \
        Real at = axis->start + (Real)bin * axis->bin +                                                      \
                  (Real)((float)sample + 0.5f) * axis->bin / (Real)axis->samples;                            \
        if (!(at >= -1 && at <= (Real)axis->size)) return false;                                             \
        int64_t last = axis->size - 1, low = at > 0 ? wk_min((int64_t)at, last) : 0;                         \
        Real far = at > 0 && low < last ? at - (Real)low : 0;                                                \
        *taps = (taps_##type){low, wk_min(low + 1, last), 1 - far, far};                                     \
        return true;                                                                                         \
    }                                                                                                        \
                                                                                                             \
    static void add_sample_##type(const wk_roi_align *align, const Real *image, taps_##type y,               \
                                  taps_##type x, real_##type *restrict sums) {                               \
        const int64_t channels = align->channels, row = align->size[1] * channels;                           \
        const int64_t left = x.low * channels, right = x.high * channels;                                    \
        const Real *upper = image + y.low * row, *lower = image + y.high * row;                              \
        int64_t c = 0;                                                                                       \
        for (; c + BLOCK <= channels; c += BLOCK)                                                            \
            for (int i = 0; i < BLOCK; i++) sums[c + i] += BILINEAR(c + i);                                  \
        for (; c < channels; c++) sums[c] += BILINEAR(c);                                                    \
    }                                                                                                        \
                                                                                                             \
    static void pool_region_##type(void *context, int64_t region, int worker) {                              \
        (void)worker;                                                                                        \
        const aligning *job = context;                                                                       \
        const wk_roi_align *align = job->align;                                                              \
        const int64_t channels = align->channels, bins = align->bins[0] * align->bins[1];                    \
        const int64_t item = job->arrays.items[region], pixels = align->size[0] * align->size[1];            \
        real_##type *sums = (Real *)job->arrays.result + region * bins * channels;                           \
        for (int64_t i = 0; i < bins * channels; i++) sums[i] = 0;                                           \
        if (item < 0 || item >= align->batch) return;                                                        \
        const Real *image = (const Real *)job->arrays.images + item * pixels * channels;                     \
        const Real *box = (const Real *)job->arrays.boxes + 4 * region;                                      \
        const axis_##type down = axis_of_##type(align, 0, box[1], box[3]);                                   \
        const axis_##type across = axis_of_##type(align, 1, box[0], box[2]);                                 \
        const Real count = (Real)wk_max(down.samples * across.samples, 1);                                   \
        for (int64_t bin = 0; bin < bins; bin++, sums += channels) {                                         \
            taps_##type y, x;                                                                                \
            for (int64_t i = 0; i < down.samples; i++) {                                                     \
                if (!find_taps_##type(&down, bin / align->bins[1], i, &y)) continue;                         \
                for (int64_t j = 0; j < across.samples; j++)                                                 \
                    if (find_taps_##type(&across, bin % align->bins[1], j, &x))                              \
                        add_sample_##type(align, image, y, x, sums);                                         \
            }                                                                                                \
            for (int64_t c = 0; c < channels; c++) sums[c] /= count;                                         \
        }                                                                                                    \
    }

ALIGN(f32, float)
ALIGN(f64, double)

void wk_roi_align_run(const wk_roi_align *align, wk_roi_align_arrays arrays, const wk_workspace *workspace) {
    wk_parallel(workspace->team, align->regions, align->dtype == WK_F32 ? pool_region_f32 : pool_region_f64,
                &(aligning){align, arrays});
}
