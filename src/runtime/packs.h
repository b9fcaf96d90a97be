/* The packed forms of one unchanging array, shared by all the programs that take it as a weight. */
#ifndef WK_RUNTIME_PACKS_H
#define WK_RUNTIME_PACKS_H

#include <stdbool.h>

/* All zero is an empty cache. */
typedef struct {
    struct wk_pack *packs;
    /* Pack at first use. Otherwise a weight is packed when a second run asks for the same form, so that
     * one which changes at every step costs no memory. */
    bool frozen;
} wk_pack_cache;

/* For when the array changes or dies. No run may be using the cache. */
void wk_pack_cache_clear(wk_pack_cache *cache);

#endif
