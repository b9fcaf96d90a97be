/* A worker's position in a running loop, and what it does there. */
#ifndef WK_LOOPS_CURSOR_H
#define WK_LOOPS_CURSOR_H

#include "loops/tiled.h"

typedef struct {
    const wk_tiled_loop *loop;
    void *const *addresses;
    char *scratch;
    char **places;
    uint64_t *offsets; /* for each access, from its address to the tile */
    char *totals;
    wk_loop_fault fault; /* the lowest `require` that has failed; its instruction is INT_MAX if none has */
    int64_t indices[WK_MAX_RANK]; /* for each axis */
    wk_tile tile;
} wk_cursor;

/* Sets the places that are the same for every tile, and runs the uniform phase. */
void wk_cursor_prepare(wk_cursor *c);
void wk_cursor_run_tile(wk_cursor *c, bool new_plane);

void wk_cursor_clear_totals(const wk_cursor *c);
/* Folds in the totals of a later chunk of the same group. */
void wk_cursor_merge_totals(const wk_cursor *c, char *others);
void wk_cursor_store_totals(const wk_cursor *c);

#endif
