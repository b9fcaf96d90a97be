/* The values that are kept between runs because they depend on unchanging inputs alone: folded values and
 * packed weights. All programs share them. Every function is safe from several threads. */
#ifndef WK_RUNTIME_STORE_H
#define WK_RUNTIME_STORE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Stands for one array for as long as that is unchanged. All zero is a new one; once used, it must not move.
 */
typedef struct {
    struct wk_link *links; /* to the values that depend on it */
    uint64_t first_run;    /* that gave it one */
    /* The part of a mapped file around the array, which is seldom read again once a value is derived from it.
     */
    const void *mapping;
    size_t mapped_bytes;
} wk_handle;

/* For when the array changes or dies: frees all that depends on it. No run may be using the handle. */
void wk_handle_clear(wk_handle *handle);

typedef struct {
    void *data;        /* element (0, 0, ...) */
    wk_handle *handle; /* for an input with a promise; with NULL, nothing that depends on it is kept */
} wk_argument;

/* How a program derives a value from some of its inputs. */
typedef struct {
    uint64_t key; /* all that decides the value's bytes, those inputs' contents apart */
    size_t bytes;
    int input_count;
    const int *inputs;
} wk_derivation;

typedef struct wk_link {
    struct wk_link *next, **back;
    struct wk_kept *kept;
} wk_link;

typedef struct wk_kept {
    void *data;
    wk_handle handle; /* for the packs of a folded value */
    atomic_bool is_filled;
    /* The rest is the store's. */
    bool is_pack;
    uint64_t key, run;
    size_t bytes;
    int references, link_count;
    wk_link links[];
} wk_kept;

/* A folded value with a reference for the caller, or NULL if there is no memory. If it is not filled, it is
 * the caller's alone, who may fill and then publish it. */
wk_kept *wk_store_take(const wk_derivation *value, const wk_argument *inputs, uint64_t run);
void wk_store_publish(wk_kept *kept, const wk_derivation *value, const wk_argument *inputs, uint64_t run);
/* Says that the value is filled, so that its inputs need not stay in memory if they are mapped. */
void wk_store_filled(wk_kept *kept, const wk_derivation *value, const wk_argument *inputs);
/* Entries may be NULL. */
void wk_store_release(wk_kept *const *kept, int count);

/* A pack, which lasts as long as its weight's handle; NULL if this run is to do without. If it is not filled,
 * the caller must fill it and say so. Unless it is made `at_once`, that happens when a second run asks, so
 * that a weight which changes at every step costs no memory. So it does for a mapped weight, whose first
 * result would else wait for as many fresh pages. */
wk_kept *wk_store_find_pack(const wk_derivation *value, const wk_argument *inputs, uint64_t run,
                            bool at_once);

#endif
