/* A loop's iteration space, put in the order of its memory and cut into tiles. */
#ifndef WK_CODEGEN_SPACE_H
#define WK_CODEGEN_SPACE_H

#include "codegen/primitives.h"

enum { WK_COLUMNS = 1, WK_ROWS = 2 }; /* the bits of dimensions 0 and 1 in a mask */

/* Dimension 0 runs along a tile's rows and dimension 1 down its columns; a tile is one element thick in the
 * others. The rank is at least 2. Every stride is 0 along a dimension of size 1. */
typedef struct {
    int rank;
    int64_t sizes[WK_MAX_RANK];
    int64_t (*strides)[WK_MAX_RANK]; /* for each access */
    unsigned reduced;
    bool transposes;  /* some array is contiguous down the columns instead */
    bool single_rows; /* tiles of one row are cheaper than joining rows in slots */
} wk_space;

wk_space wk_space_of(const wk_loop *loop, wk_arena *arena);
/* A tile of about `target` elements, and if possible a multiple of `block`. */
wk_extent wk_space_tile(const wk_space *space, int64_t target, int64_t block);
/* The mask of the dimensions along which the access moves. */
unsigned wk_space_varies(const wk_space *space, int access);
/* Whether the access's part of every tile is one dense row-major run. */
bool wk_space_is_dense(const wk_space *space, int access, wk_extent tile);

#endif
