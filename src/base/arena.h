/* A bump allocator whose blocks are all freed together. */
#ifndef WK_BASE_ARENA_H
#define WK_BASE_ARENA_H

#include "wick.h"
#include <setjmp.h>
#include <stddef.h>

/* All zero is an empty arena. */
typedef struct {
    struct wk_chunk *chunks;
    struct wk_cleanup *cleanups;
    char *next, *end;
    /* If set, a failed allocation jumps here instead of returning NULL. The compiler
     * sets it: all that a pass owns is in the arena, so passes need no checks. */
    jmp_buf *escape;
    wk_error *error; /* filled before a jump */
} wk_arena;

/* Zeroed memory, aligned to 16 bytes. */
void *wk_arena_alloc(wk_arena *arena, size_t bytes);
/* The same, with the first `used` bytes copied from `old`. */
void *wk_arena_copy(wk_arena *arena, const void *old, size_t used, size_t bytes);
/* Calls `body` with the arena's escape set, and returns the status of the escape that it took, if any. */
wk_status wk_arena_try(wk_arena *arena, void (*body)(wk_arena *, void *), void *context, wk_error *error);
/* Takes the escape, which must be set, with this error. */
_Noreturn void wk_arena_escape(wk_arena *arena, const wk_error *error);
/* A place for something that the arena is to own: when the arena is freed, `release` gets what the place then
 * holds, unless that is NULL. The escape must be set. */
void **wk_arena_own(wk_arena *arena, void (*release)(void *));
size_t wk_arena_bytes(const wk_arena *arena);
/* Frees the blocks of more than 64 KiB, except those in `kept`, that were allocated since `chunks` was
 * `mark`. */
void wk_arena_free_large(wk_arena *arena, const struct wk_chunk *mark, const void *const *kept,
                         int kept_count);
void wk_arena_free(wk_arena *arena);

#define WK_NEW(arena, type, count) ((type *)wk_arena_alloc(arena, sizeof(type) * (size_t)(count)))
/* A new object, from a value or an initialiser in braces. */
#define WK_KEEP(arena, type, ...)                                                                            \
    ((type *)wk_arena_copy(arena, (type[]){__VA_ARGS__}, sizeof(type), sizeof(type)))

#endif
