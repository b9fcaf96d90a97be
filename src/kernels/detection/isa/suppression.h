/* Non-maximum suppression of one run of boxes. Each meets only those that have stayed, a vector of them at a
 * time. The file that includes this defines `real`, and `reals`, a vector of them. */
#include "kernels/detection/detection.h"
#include "kernels/math/vec_math.h"

enum { BOXES = sizeof(reals) / sizeof(real) };

/* Places that no box has taken hold NaNs, and so cover nothing. */
typedef struct {
    reals x1, y1, x2, y2, area;
} box_block;

#define CHOOSE(condition, a, b) ((reals)vec_select((ivec)(condition), (vec)(a), (vec)(b)))

WK_INLINE reals overlap(real start, real end, reals starts, reals ends) {
    const reals zero = {0},
                length = CHOOSE(end < ends, end - zero, ends) - CHOOSE(start > starts, start - zero, starts);
    return CHOOSE(length > 0, length, zero);
}

static bool is_covered(const real *box, real area, const box_block *block, const box_block *end,
                       real threshold) {
    const real x1 = box[0], y1 = box[1], x2 = box[2], y2 = box[3];
    for (; block < end; block++) {
        /* Most boxes lie apart, and share nothing. */
        if (threshold >= 0 &&
            !vec_any((ivec)((block->x1 < x2) & (block->x2 > x1) & (block->y1 < y2) & (block->y2 > y1))))
            continue;
        const reals shared = overlap(x1, x2, block->x1, block->x2) * overlap(y1, y2, block->y1, block->y2);
        if (vec_any((ivec)(shared / (block->area + area - shared) > threshold))) return true;
    }
    return false;
}

static void suppress(const void *boxes, int64_t count, const void *threshold, uint8_t *stays, void *scratch) {
    const reals none = (real)NAN - (reals){0};
    const real *box = boxes;
    box_block *blocks = scratch, *end = blocks;
    for (int64_t i = 0, kept = 0; i < count; i++, box += 4) {
        const real area = (box[2] - box[0]) * (box[3] - box[1]);
        stays[i] = !is_covered(box, area, blocks, end, *(const real *)threshold);
        if (!stays[i]) continue;
        const int64_t place = kept++ % BOXES;
        if (place == 0) *end++ = (box_block){none, none, none, none, none};
        box_block *last = end - 1;
        last->x1[place] = box[0], last->y1[place] = box[1];
        last->x2[place] = box[2], last->y2[place] = box[3];
        last->area[place] = area;
    }
}
