/* The packed forms of one unchanging array, shared by all the programs that take it as a weight. */
#ifndef WK_RUNTIME_PACKS_H
#define WK_RUNTIME_PACKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* All zero is an empty cache. */
typedef struct {
    struct wk_pack *packs;
    /* Pack at first use. Otherwise a weight is packed when a second run asks for the same form, so that
     * one which changes at every step costs no memory. */
    bool frozen;
} wk_pack_cache;

/* For when the array changes or dies. No run may be using the cache. */
void wk_pack_cache_clear(wk_pack_cache *cache);

/* One packed form of the weight at `address`. */
typedef struct {
    const void *address;
    uint64_t key;
    size_t bytes;
} wk_pack_form;

/* The packed weight, or NULL if the run numbered `run` is to do without. Memory that the caller must fill
 * and then publish comes with `*unfilled` set. */
float *wk_pack_find(wk_pack_cache *cache, wk_pack_form form, uint64_t run, struct wk_pack **unfilled);
void wk_pack_publish(struct wk_pack *pack);

#endif
