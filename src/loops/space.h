/* A loop's iteration space, put in the order of its memory and cut into tiles. */
#ifndef WK_LOOPS_SPACE_H
#define WK_LOOPS_SPACE_H

#include "loops/primitives.h"

enum { WK_COLUMNS = 1, WK_ROWS = 2, WK_LAYERS = 4 }; /* the bits of dimensions 0 to 2 in a mask */

/* A tile has several layers only where one layer holds all of dimensions 0 and 1, and is still small. */
typedef struct {
    int64_t layers, rows, columns;
} wk_tile;

static inline int64_t wk_tile_count(wk_tile tile) { return tile.layers * tile.rows * tile.columns; }

/* Dimension 0 runs along a tile's rows, dimension 1 down its columns and dimension 2 through its layers; a
 * tile is one element thick in the others. The rank is at least 3. Every stride is 0 along a dimension of
 * size 1. */
typedef struct {
    int rank;
    int64_t sizes[WK_MAX_RANK];
    int64_t (*strides)[WK_MAX_RANK]; /* for each access */
    unsigned reduced;
    bool transposes;  /* some array is contiguous down the columns instead */
    bool single_rows; /* tiles of one row are cheaper than joining rows in slots */
} wk_space;

wk_space wk_space_of(const wk_loop *loop, wk_arena *arena);
/* A tile of about `target` elements, and if possible a multiple of `block`. Code that reads arrays `in_place`
 * has no need of single rows. */
wk_tile wk_space_tile(const wk_space *space, int64_t target, int64_t block, bool in_place);
/* The mask of the dimensions along which the access moves. */
unsigned wk_space_varies(const wk_space *space, int access);
/* Whether the access's part of every tile is one dense row-major run. */
bool wk_space_is_dense(const wk_space *space, int access, wk_tile tile);
/* The first dimension that the tile does not hold all of, but at most 2. */
int wk_space_advancing(const wk_space *space, wk_tile tile);

#endif
