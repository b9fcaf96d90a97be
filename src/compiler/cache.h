/* The one cache of programs, bounded in bytes. It knows a program by its graph, and by each shorter way that
 * a front end has to it. Every function is safe from several threads. */
#ifndef WK_COMPILER_CACHE_H
#define WK_COMPILER_CACHE_H

#include "base/memo.h"
#include "runtime/program.h"

/* What it may hold beside its newest item. Generating text compiles a program for each length, and a deep
 * model's takes megabytes. Each way to a program counts its bytes again. */
#define WK_PROGRAM_CACHE_BYTES ((size_t)256 << 20)

/* A key's first word says whose it is. */
enum { WK_CACHES_GRAPH, WK_CACHES_VARIANT, WK_CACHES_BATCH };

/* The start of an item. */
typedef struct wk_cached {
    atomic_int references;
    void (*free)(struct wk_cached *item); /* on any thread, after the program has been dropped */
    wk_program *program;                  /* a reference, or NULL */
} wk_cached;

/* Gives a reference, or NULL. */
wk_cached *wk_cache_find(const wk_key *key);
/* Takes a reference of its own. `bytes` leaves out the program. */
wk_status wk_cache_store(const wk_key *key, wk_cached *item, size_t bytes, wk_error *error);
void wk_cached_release(wk_cached *item);
/* For an item that is one block of wk_alloc's. */
void wk_cached_free(wk_cached *item);

/* For tests: empties the cache, and gives it that bound unless that is 0. Returns the bytes that it held. */
size_t wk_cache_reset(size_t byte_limit);

#endif
