/* A table from exact keys to items, bounded in bytes, which forgets the item that was used longest ago. */
#ifndef WK_BASE_MEMO_H
#define WK_BASE_MEMO_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define WK_KEY_INLINE_WORDS 128

/* A growing list of words. It points into itself, so it is never copied. */
typedef struct {
    int64_t *words;
    int count, capacity;
    bool incomplete; /* memory ran out; such a key is never found or stored */
    int64_t first_words[WK_KEY_INLINE_WORDS];
} wk_key;

void wk_key_start(wk_key *key);
void wk_key_append(wk_key *key, const int64_t *words, int count);
uint64_t wk_key_hash(const wk_key *key);
void wk_key_free(wk_key *key);

static inline void wk_key_add(wk_key *key, int64_t word) {
    if (key->count < key->capacity) {
        key->words[key->count++] = word;
    } else {
        wk_key_append(key, &word, 1);
    }
}

#define WK_MEMO_BUCKETS 4096

/* The caller keeps other threads out. */
typedef struct {
    size_t byte_limit; /* on the keys and items beside the newest */
    void (*drop)(void *item);
    size_t bytes;
    struct wk_memo_entry *newest, *oldest, **buckets;
} wk_memo;

/* An empty table, outside any function. Its buckets lie apart, so that they take no room in the library. */
#define WK_EMPTY_MEMO(limit, dropper)                                                                        \
    {.byte_limit = (limit), .drop = (dropper), .buckets = (struct wk_memo_entry *[WK_MEMO_BUCKETS]){0}}

/* NULL if there is none. The item stays the table's. */
void *wk_memo_find(wk_memo *memo, const wk_key *key);
/* Takes the item, in place of any under that key. False, with the item dropped, when out of memory. */
bool wk_memo_store(wk_memo *memo, const wk_key *key, void *item, size_t item_bytes);
void wk_memo_clear(wk_memo *memo);

#endif
