/* Each box meets only the boxes that have stayed, which lie in blocks so that the test vectorises. */
#include "kernels/detection/detection.h"
#include <math.h>

enum { BLOCK = 16 };

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

#define SUPPRESS(type, Real)                                                                                 \
    /* Places that no box has taken have a NaN area, and so cover nothing. */                                \
    typedef struct {                                                                                         \
        Real x1[BLOCK], y1[BLOCK], x2[BLOCK], y2[BLOCK], area[BLOCK];                                        \
    } block_##type;                                                                                          \
                                                                                                             \
    static bool covers_##type(const block_##type *block, const Real *box, Real area, Real threshold) {       \
        const Real x1 = box[0], y1 = box[1], x2 = box[2], y2 = box[3];                                       \
        Real widths[BLOCK], heights[BLOCK];                                                                  \
        for (int i = 0; i < BLOCK; i++) {                                                                    \
            Real width = LEAST(x2, block->x2[i]) - MOST(x1, block->x1[i]);                                   \
            Real height = LEAST(y2, block->y2[i]) - MOST(y1, block->y1[i]);                                  \
            widths[i] = MOST(width, 0), heights[i] = MOST(height, 0);                                        \
        }                                                                                                    \
        int count = 0;                                                                                       \
        for (int i = 0; i < BLOCK; i++) {                                                                    \
            Real shared = widths[i] * heights[i];                                                            \
            count += shared / (block->area[i] + area - shared) > threshold;                                  \
        }                                                                                                    \
        return count;                                                                                        \
    }                                                                                                        \
                                                                                                             \
    static void suppress_##type(const Real *box, int64_t count, const Real *threshold, uint8_t *stays,       \
                                block_##type *blocks) {                                                      \
        for (int64_t i = 0, kept = 0; i < count; i++, box += 4) {                                            \
            const Real area = (box[2] - box[0]) * (box[3] - box[1]);                                         \
            stays[i] = true;                                                                                 \
            for (int64_t j = 0; j * BLOCK < kept && stays[i]; j++)                                           \
                stays[i] = !covers_##type(&blocks[j], box, area, *threshold);                                \
            if (!stays[i]) continue;                                                                         \
            block_##type *last = &blocks[kept / BLOCK];                                                      \
            const int64_t place = kept++ % BLOCK;                                                            \
            for (int j = 0; place == 0 && j < BLOCK; j++)                                                    \
                last->x1[j] = last->y1[j] = last->x2[j] = last->y2[j] = last->area[j] = (Real)NAN;           \
            last->x1[place] = box[0], last->y1[place] = box[1];                                              \
            last->x2[place] = box[2], last->y2[place] = box[3];                                              \
            last->area[place] = area;                                                                        \
        }                                                                                                    \
    }

SUPPRESS(f32, float)
SUPPRESS(f64, double)

wk_scratch wk_nms_scratch(const wk_nms *nms) {
    size_t block_bytes = nms->dtype == WK_F32 ? sizeof(block_f32) : sizeof(block_f64);
    return (wk_scratch){.shared = (size_t)(nms->count / BLOCK + 1) * block_bytes};
}

void wk_nms_run(const wk_nms *nms, const void *boxes, const int64_t *groups, const void *threshold,
                uint8_t *stays, const wk_workspace *workspace) {
    void *blocks = workspace->shared;
    for (int64_t first = 0, end = 0; first < nms->count; first = end) {
        while (end < nms->count && groups[end] == groups[first]) end++;
        if (nms->dtype == WK_F32)
            suppress_f32((const float *)boxes + 4 * first, end - first, threshold, stays + first, blocks);
        else
            suppress_f64((const double *)boxes + 4 * first, end - first, threshold, stays + first, blocks);
    }
}
