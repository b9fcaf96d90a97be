/* Moving `width` lines between an array and the lanes of a buffer. Lanes without a line get zeros. */
#include "base/numbers.h"

/* A vector of lines: element j of line l lies at l * lane + j * point. */
typedef struct {
    real *start;
    wk_fft_strides strides;
    int width;
} lines;

#if WIDTH == LANES
/* Lines that lie along their points pass through transpositions of square blocks. */
WK_INLINE void move_block(bool writes, const lines *array, int64_t first, int width, int count, vec *buffer,
                          int step) {
    float *start = array->start + first;
    const int64_t lane = array->strides.lane;
    vec block[LANES];
    WK_UNROLL for (int i = 0; i < LANES; i++) {
        if (i >= (writes ? count : width))
            block[i] = vec_zero();
        else if (writes)
            block[i] = buffer[(first + i) * step];
        else
            block[i] = count == LANES ? vec_load(start + i * lane) : vec_load_first(start + i * lane, count);
    }
    vec_transpose(block);
    WK_UNROLL for (int i = 0; i < LANES; i++) {
        if (i >= (writes ? width : count)) break;
        if (!writes)
            buffer[(first + i) * step] = block[i];
        else if (count == LANES)
            vec_store(start + i * lane, block[i]);
        else
            vec_store_first(start + i * lane, block[i], count);
    }
}

WK_INLINE void move_vector(bool writes, float *array, int count, vec *value) {
    if (count == LANES && writes)
        vec_store(array, *value);
    else if (writes)
        vec_store_first(array, *value, count);
    else
        *value = count == LANES ? vec_load(array) : vec_load_first(array, count);
}

WK_INLINE bool moved_by_vectors(bool writes, const lines *array, int64_t count, vec *buffer, int step) {
    const int width = array->width;
    if (array->strides.lane == 1) {
        for (int64_t j = 0; j < count; j++)
            move_vector(writes, array->start + j * array->strides.point, width, &buffer[j * step]);
        return true;
    }
    if (array->strides.point != 1) return false;
    int64_t j = 0;
    for (; width == LANES && j + LANES <= count; j += LANES)
        move_block(writes, array, j, LANES, LANES, buffer, step);
    for (; j < count; j += LANES)
        move_block(writes, array, j, width, (int)wk_min(LANES, count - j), buffer, step);
    return true;
}

/* For neighbouring lines whose parts alternate. */
WK_INLINE bool moved_by_shuffles(bool writes, const lines *array, int64_t count, numbers *buffer) {
    if (array->strides.part != 1 || array->strides.lane != 2) return false;
    const ivec lane = vec_lane_numbers(), takes_first = writes ? (lane & 1) == 0 : lane < LANES / 2;
    const ivec order = writes ? lane >> 1 : lane * 2 & (LANES - 1), next = order + (writes ? LANES / 2 : 1);
    const int low = (int)wk_min(2 * (int64_t)array->width, LANES), high = 2 * array->width - low;
    for (int64_t j = 0; j < count; j++) {
        float *start = array->start + j * array->strides.point;
        numbers x = buffer[j];
        if (!writes) move_vector(false, start, low, &x.re), move_vector(false, start + low, high, &x.im);
        x = (numbers){vec_select(takes_first, vec_shuffle(x.re, order), vec_shuffle(x.im, order)),
                      vec_select(takes_first, vec_shuffle(x.re, next), vec_shuffle(x.im, next))};
        if (writes)
            move_vector(true, start, low, &x.re), move_vector(true, start + low, high, &x.im);
        else
            buffer[j] = x;
    }
    return true;
}
#else
#define moved_by_vectors(...) false
#define moved_by_shuffles(...) false
#endif

/* Element j of the lines is buffer[j * step]. */
WK_INLINE void move_reals_as(bool writes, const lines *array, int64_t count, reals *buffer, int step) {
    if (moved_by_vectors(writes, array, count, buffer, step)) return;
    const int64_t lane = array->strides.lane;
    for (int64_t j = 0; j < count; j++) {
        real *start = array->start + j * array->strides.point;
        reals *value = &buffer[j * step];
        if (!writes) *value = (reals){0};
        for (int l = 0; l < array->width; l++) {
            if (writes)
                start[l * lane] = (*value)[l];
            else
                (*value)[l] = start[l * lane];
        }
    }
}

static void move_reals(bool writes, lines array, int64_t count, numbers *buffer, int part, int step) {
    if (writes)
        move_reals_as(true, &array, count, (reals *)buffer + part, step);
    else
        move_reals_as(false, &array, count, (reals *)buffer + part, step);
}

static void move_numbers(bool writes, lines array, int64_t count, numbers *buffer) {
    if (array.strides.part == 1 && array.strides.point == 2) {
        array.strides.point = 1;
        move_reals(writes, array, 2 * count, buffer, 0, 1);
    } else if (!moved_by_shuffles(writes, &array, count, buffer)) {
        move_reals(writes, array, count, buffer, 0, 2);
        array.start += array.strides.part;
        move_reals(writes, array, count, buffer, 1, 2);
    }
}

/* The same for one line, and a buffer of single numbers. */

static void move_reals_folded(bool writes, lines array, int64_t count, number *buffer, int part, int step) {
    real *own = (real *)buffer + part, *to = writes ? array.start : own;
    const real *from = writes ? own : array.start;
    const int64_t point = array.strides.point, to_step = writes ? point : step,
                  from_step = writes ? step : point;
    if (to_step == 1 && from_step == 1)
        memcpy(to, from, sizeof(real) * (size_t)count);
    else
        for (int64_t j = 0; j < count; j++) to[j * to_step] = from[j * from_step];
}

static void move_numbers_folded(bool writes, lines array, int64_t count, number *buffer) {
    if (array.strides.part == 1 && array.strides.point == 2) {
        array.strides.point = 1;
        move_reals_folded(writes, array, 2 * count, buffer, 0, 1);
        return;
    }
    move_reals_folded(writes, array, count, buffer, 0, 2);
    array.start += array.strides.part;
    move_reals_folded(writes, array, count, buffer, 1, 2);
}
