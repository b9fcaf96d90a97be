/* The values that are kept between runs because they depend on unchanging inputs alone: folded values and
 * packed weights. All programs share them. Every function is safe from several threads. */
#ifndef WK_RUNTIME_STORE_H
#define WK_RUNTIME_STORE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct wk_program;
struct wk_step;

/* Stands for one array for as long as that is unchanged. All zero is a new one; once used, it must not move.
 */
typedef struct wk_handle {
    struct wk_link *links; /* to the values that depend on it */
    uint64_t first_run;    /* that gave it one */
    /* The part of a mapped file around the array, which is seldom read again once a value is derived from it.
     */
    const void *mapping;
    size_t mapped_bytes;
    uintptr_t moved_by; /* the array's address, less its first one */
    /* Runs that have asked for a pack since one read the array as it lies, and how many more than two it
     * takes. */
    atomic_int asks;
    int patience;
    int deferred_runs; /* that ask in vain for a pack which would be made soon, so that none waits for many */
    bool stays_in_memory;    /* so a pack with all of its floats would be a second copy, and is not made */
    atomic_int placing_runs; /* in which it may have moved between NUMA nodes */
    /* For quantizing: NULL, or the mean square of the inputs of each of that many channels. */
    float *importance;
    int64_t channels;
    /* NULL, or what a run calls once it has the one pack through which it reads the array. */
    void (*give_way)(struct wk_handle *self, const struct wk_program *program, const struct wk_step *step,
                     void *pack);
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
    uint64_t key, run, last_asked;
    size_t bytes;
    int references, link_count, asks;
    wk_link links[];
} wk_kept;

/* Changes whenever the store drops a value. */
uint64_t wk_store_drops(void);
/* A folded value with a reference for the caller, or NULL if there is no memory. If it is not filled, it is
 * the caller's alone, who may fill and then publish it. */
wk_kept *wk_store_take(const wk_derivation *value, const wk_argument *inputs, uint64_t run);
void wk_store_publish(wk_kept *kept, const wk_derivation *value, const wk_argument *inputs, uint64_t run);
/* Says that the value is filled, so that its inputs need not stay in memory if they are mapped. */
void wk_store_filled(wk_kept *kept, const wk_derivation *value, const wk_argument *inputs);
/* Entries may be NULL. Returns whether the store has all of them for as long as their inputs' handles. */
bool wk_store_release(wk_kept *const *kept, int count);

/* When a pack is made. */
typedef enum {
    WK_PACK_AT_ONCE,
    /* Unless the weight is mapped, as the first result would then wait for as many fresh pages; else as the
       next. */
    WK_PACK_SOON,
    WK_PACK_WHEN_ASKED_AGAIN, /* so that a weight which changes at every step costs no memory */
} wk_pack_timing;

/* A pack, which lasts as long as its weight's handle; NULL if this run is to do without. If it is not filled,
 * the caller must fill it and say so. One that `replaces` its weight in memory and has to wait also waits
 * while other runs read the weight as it lies. */
wk_kept *wk_store_find_pack(const wk_derivation *value, const wk_argument *inputs, uint64_t run,
                            wk_pack_timing timing, bool replaces);
/* Whether the pack of that argument is filled. */
bool wk_store_has(const wk_derivation *pack, const wk_argument *weight);

#endif
