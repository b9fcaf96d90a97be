#include "base/arena.h"
#include "base/memory.h"
#include <string.h>

/* Chunks start small because the lowering keeps thousands of tiny graphs. */
enum { FIRST_CHUNK = 2048, LARGEST_CHUNK = 1 << 16, GRAIN = 16 };

struct wk_chunk {
    struct wk_chunk *previous;
    size_t bytes;
    _Alignas(GRAIN) char data[];
};

struct wk_cleanup {
    struct wk_cleanup *previous;
    void (*release)(void *);
    void *item;
};

static bool add_chunk(wk_arena *arena, size_t at_least) {
    size_t bytes = arena->chunks ? 2 * arena->chunks->bytes : FIRST_CHUNK;
    if (bytes > LARGEST_CHUNK) bytes = LARGEST_CHUNK;
    if (bytes < at_least) bytes = at_least;
    struct wk_chunk *chunk = wk_alloc(sizeof *chunk + bytes);
    if (!chunk) return false;
    chunk->previous = arena->chunks;
    chunk->bytes = bytes;
    arena->chunks = chunk;
    arena->next = chunk->data;
    arena->end = chunk->data + bytes;
    return true;
}

void *wk_arena_alloc(wk_arena *arena, size_t bytes) {
    size_t rounded = (bytes + GRAIN - 1) / GRAIN * GRAIN;
    bool fits = arena->chunks && rounded <= (size_t)(arena->end - arena->next);
    if (bytes > SIZE_MAX / 2 || (fits ? wk_allocation_should_fail() : !add_chunk(arena, rounded))) {
        if (arena->escape) wk_arena_escape(arena, &(wk_error){WK_NO_MEMORY, "out of memory while compiling"});
        return NULL;
    }
    void *block = arena->next;
    arena->next += rounded;
    return block;
}

void *wk_arena_copy(wk_arena *arena, const void *old, size_t used, size_t bytes) {
    void *block = wk_arena_alloc(arena, bytes);
    return block && used ? memcpy(block, old, used) : block;
}

wk_status wk_arena_try(wk_arena *arena, void (*body)(wk_arena *, void *), void *context, wk_error *error) {
    wk_error ignored;
    jmp_buf escape;
    arena->escape = &escape;
    arena->error = error ? error : &ignored;
    arena->error->status = WK_OK;
    if (!setjmp(escape)) body(arena, context);
    wk_status status = arena->error->status;
    arena->escape = NULL;
    arena->error = NULL;
    return status;
}

_Noreturn void wk_arena_escape(wk_arena *arena, const wk_error *error) {
    if (arena->error) *arena->error = *error;
    longjmp(*arena->escape, (int)error->status);
}

void **wk_arena_own(wk_arena *arena, void (*release)(void *)) {
    arena->cleanups = WK_KEEP(arena, struct wk_cleanup, {arena->cleanups, release, NULL});
    return &arena->cleanups->item;
}

size_t wk_arena_bytes(const wk_arena *arena) {
    size_t bytes = 0;
    for (const struct wk_chunk *chunk = arena->chunks; chunk; chunk = chunk->previous) bytes += chunk->bytes;
    return bytes;
}

/* Such a block fills its chunk. */
void wk_arena_free_large(wk_arena *arena, const struct wk_chunk *mark, const void *const *kept,
                         int kept_count) {
    for (struct wk_chunk **link = &arena->chunks; *link != mark;) {
        struct wk_chunk *chunk = *link;
        bool stays = chunk->bytes <= LARGEST_CHUNK;
        for (int i = 0; i < kept_count; i++) stays |= kept[i] == chunk->data;
        if (stays) {
            link = &chunk->previous;
            continue;
        }
        /* A block of no bytes must still get an address. */
        if (arena->end == chunk->data + chunk->bytes) arena->next = arena->end = (char *)arena;
        *link = chunk->previous;
        wk_free(chunk);
    }
}

void wk_arena_free(wk_arena *arena) {
    struct wk_chunk *chunk = arena->chunks;
    for (const struct wk_cleanup *cleanup = arena->cleanups; cleanup; cleanup = cleanup->previous)
        if (cleanup->item) cleanup->release(cleanup->item);
    *arena = (wk_arena){0};
    while (chunk) {
        struct wk_chunk *previous = chunk->previous;
        wk_free(chunk);
        chunk = previous;
    }
}
