/* Shapes, and the affine maps that place their elements in memory or in another value. */
#ifndef WK_BASE_SHAPE_H
#define WK_BASE_SHAPE_H

#include "wick.h"
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int rank;
    int64_t sizes[WK_MAX_RANK];
} wk_shape;

/* Element (i0, i1, ...) of some shape lies at offset + i0 * strides[0] + ..., counted in elements. */
typedef struct {
    int64_t offset;
    int64_t strides[WK_MAX_RANK];
} wk_map;

typedef struct {
    char text[8 + 21 * WK_MAX_RANK];
} wk_shape_string;

int64_t wk_shape_count(const wk_shape *shape);
bool wk_shape_equal(const wk_shape *a, const wk_shape *b);
wk_shape_string wk_shape_text(const wk_shape *shape);

wk_map wk_map_row_major(const wk_shape *shape);
/* For rank 4: dimension 1 varies fastest. */
wk_map wk_map_channels_last(const wk_shape *shape);
/* The map without gaps whose dimensions are ordered as those of `like` are. */
wk_map wk_map_dense_like(const wk_shape *shape, const wk_map *like);
/* From the elements of `shape` to the row-major positions of `operand`, which broadcasts to it. */
wk_map wk_map_broadcast(const wk_shape *shape, const wk_shape *operand);

/* Whether the two place every element alike; the strides of size-1 dimensions don't matter. */
bool wk_map_equal(const wk_shape *shape, const wk_map *a, const wk_map *b);
/* Whether the map is a bijection onto 0 .. count - 1 with positive strides. */
bool wk_map_is_dense(const wk_shape *shape, const wk_map *map);
/* Whether no two elements share a position. May say no for exotic maps that are in fact free of overlap. */
bool wk_map_is_injective(const wk_shape *shape, const wk_map *map);
/* The lowest and highest position of a non-empty shape. */
void wk_map_range(const wk_shape *shape, const wk_map *map, int64_t *lowest, int64_t *highest);

/* `outer` takes the elements of `shape` to row-major positions in `middle`, and `inner` takes the elements
 * of `middle` further. Finds the one map that does both, if there is one that carries no digit. */
bool wk_map_compose(const wk_shape *shape, const wk_map *outer, const wk_shape *middle, const wk_map *inner,
                    wk_map *result);

#endif
