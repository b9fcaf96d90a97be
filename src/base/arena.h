/* A bump allocator whose blocks are all freed together. */
#ifndef WK_BASE_ARENA_H
#define WK_BASE_ARENA_H

#include <setjmp.h>
#include <stddef.h>

/* All zero is an empty arena. */
typedef struct {
    struct wk_chunk *chunks;
    char *next, *end;
    /* If set, a failed allocation jumps here with WK_NO_MEMORY instead of returning NULL. The compiler
     * sets it: all that a pass owns is in the arena, so passes need no checks. */
    jmp_buf *escape;
} wk_arena;

/* Zeroed memory, aligned to 16 bytes. */
void *wk_arena_alloc(wk_arena *arena, size_t bytes);
void wk_arena_free(wk_arena *arena);

#define WK_NEW(arena, type, count) ((type *)wk_arena_alloc(arena, sizeof(type) * (size_t)(count)))

#endif
