#include "base/shape.h"
#include "base/numbers.h"
#include <inttypes.h>
#include <stdio.h>

int64_t wk_shape_count(const wk_shape *shape) {
    int64_t count = 1;
    for (int d = 0; d < shape->rank; d++) count *= shape->sizes[d];
    return count;
}

bool wk_shape_equal(const wk_shape *a, const wk_shape *b) {
    if (a->rank != b->rank) return false;
    for (int d = 0; d < a->rank; d++)
        if (a->sizes[d] != b->sizes[d]) return false;
    return true;
}

wk_shape_string wk_shape_text(const wk_shape *shape) {
    wk_shape_string string = {"["};
    size_t length = 1;
    for (int d = 0; d < shape->rank; d++)
        length += (size_t)snprintf(string.text + length, sizeof string.text - length, "%s%" PRId64,
                                   d ? "," : "", shape->sizes[d]);
    string.text[length] = ']';
    return string;
}

/* The dense map in which order[0] varies fastest. */
static wk_map dense_in_order(const wk_shape *shape, const int *order) {
    wk_map map = {0};
    int64_t stride = 1;
    for (int i = 0; i < shape->rank; i++) {
        map.strides[order[i]] = stride;
        stride *= wk_max(shape->sizes[order[i]], 1);
    }
    return map;
}

/* Dimensions by rising stride; among equals the later one comes first, and zero strides come last. */
static void order_by_stride(const wk_shape *shape, const wk_map *map, int *order) {
    uint64_t keys[WK_MAX_RANK];
    for (int i = 0; i < shape->rank; i++) {
        int dimension = shape->rank - 1 - i, place = i;
        uint64_t key = (uint64_t)wk_abs(map->strides[dimension]) - 1;
        for (; place > 0 && keys[place - 1] > key; place--) {
            keys[place] = keys[place - 1];
            order[place] = order[place - 1];
        }
        keys[place] = key;
        order[place] = dimension;
    }
}

wk_map wk_map_row_major(const wk_shape *shape) {
    wk_map map = {0};
    int64_t stride = 1;
    for (int d = shape->rank; d-- > 0; stride *= wk_max(shape->sizes[d], 1)) map.strides[d] = stride;
    return map;
}

wk_map wk_map_channels_last(const wk_shape *shape) {
    return dense_in_order(shape, (const int[WK_MAX_RANK]){1, 3, 2, 0});
}

wk_map wk_map_dense_like(const wk_shape *shape, const wk_map *like) {
    int order[WK_MAX_RANK] = {0};
    order_by_stride(shape, like, order);
    return dense_in_order(shape, order);
}

wk_map wk_map_broadcast(const wk_shape *shape, const wk_shape *operand) {
    wk_map own = wk_map_row_major(operand), map = {0};
    for (int d = 0; d < operand->rank; d++)
        if (operand->sizes[d] != 1) map.strides[shape->rank - operand->rank + d] = own.strides[d];
    return map;
}

bool wk_map_equal(const wk_shape *shape, const wk_map *a, const wk_map *b) {
    if (wk_shape_count(shape) == 0) return true;
    for (int d = 0; d < shape->rank; d++)
        if (shape->sizes[d] != 1 && a->strides[d] != b->strides[d]) return false;
    return a->offset == b->offset;
}

bool wk_map_is_dense(const wk_shape *shape, const wk_map *map) {
    wk_map dense = wk_map_dense_like(shape, map);
    return wk_map_equal(shape, map, &dense);
}

bool wk_map_is_injective(const wk_shape *shape, const wk_map *map) {
    if (wk_shape_count(shape) == 0) return true;
    int order[WK_MAX_RANK] = {0};
    order_by_stride(shape, map, order);
    int64_t reach = 0;
    for (int i = 0; i < shape->rank; i++) {
        int64_t size = shape->sizes[order[i]], stride = wk_abs(map->strides[order[i]]);
        if (size > 1 && stride <= reach) return false;
        reach += (size - 1) * stride;
    }
    return true;
}

void wk_map_range(const wk_shape *shape, const wk_map *map, int64_t *lowest, int64_t *highest) {
    *lowest = *highest = map->offset;
    for (int d = 0; d < shape->rank; d++)
        *(map->strides[d] < 0 ? lowest : highest) += (shape->sizes[d] - 1) * map->strides[d];
}

/* A position in `middle` is a number whose digits are the runs of dimensions that `inner` steps through
 * evenly. Lists them from the lowest, with their radixes and strides. */
static int find_digits(const wk_shape *middle, const wk_map *inner, int64_t *radixes, int64_t *strides) {
    int count = 0;
    for (int d = middle->rank; d-- > 0;) {
        if (middle->sizes[d] == 1) continue;
        if (count && inner->strides[d] == strides[count - 1] * radixes[count - 1]) {
            radixes[count - 1] *= middle->sizes[d];
        } else {
            radixes[count] = middle->sizes[d];
            strides[count++] = inner->strides[d];
        }
    }
    return count;
}

/* Most maps have one digit, which then needs no division. */
static int64_t digit_of(int64_t position, int64_t weight, int64_t radix) {
    return weight == 1 && position >= 0 && position < radix ? position : position / weight % radix;
}

bool wk_map_compose(const wk_shape *shape, const wk_map *outer, const wk_shape *middle, const wk_map *inner,
                    wk_map *result) {
    wk_map composed = {.offset = inner->offset};
    if (wk_shape_count(shape) == 0) {
        *result = (wk_map){0};
        return true;
    }
    int64_t radixes[WK_MAX_RANK], strides[WK_MAX_RANK], weight = 1;
    int digits = find_digits(middle, inner, radixes, strides);
    for (int i = 0; i < digits; weight *= radixes[i++]) {
        /* How this digit starts, and what one step along each dimension does to it. */
        wk_map digit = {.offset = digit_of(outer->offset, weight, radixes[i])};
        for (int d = 0; d < shape->rank; d++) {
            if (shape->sizes[d] == 1) continue;
            digit.strides[d] = digit_of(outer->offset + outer->strides[d], weight, radixes[i]) - digit.offset;
            composed.strides[d] += digit.strides[d] * strides[i];
        }
        composed.offset += digit.offset * strides[i];
        int64_t lowest, highest;
        wk_map_range(shape, &digit, &lowest, &highest);
        if (lowest < 0 || highest >= radixes[i]) return false;
    }
    *result = composed;
    return true;
}
