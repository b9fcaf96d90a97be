#include "base/memo.h"
#include "base/memory.h"
#include "base/numbers.h"
#include <string.h>

typedef struct wk_memo_entry {
    struct wk_memo_entry *next_in_bucket, *newer, *older;
    void *item;
    uint64_t hash;
    size_t bytes;
    int count;
    int16_t shorts[]; /* Most words fit one. Each of the others follows a WIDE. */
} entry;

enum { WIDE = INT16_MIN, SHORTS_A_WORD = sizeof(int64_t) / sizeof(int16_t) };

static bool is_wide(int64_t word) { return word <= WIDE || word > INT16_MAX; }

static size_t shortened_bytes(const wk_key *key) {
    size_t count = (size_t)key->count;
    for (int i = 0; i < key->count; i++) count += is_wide(key->words[i]) ? SHORTS_A_WORD : 0;
    return count * sizeof(int16_t);
}

static void shorten(int16_t *to, const wk_key *key) {
    for (const int64_t *word = key->words; word < key->words + key->count; word++) {
        *to++ = (int16_t)(is_wide(*word) ? WIDE : *word);
        if (is_wide(*word)) memcpy(to, word, sizeof *word), to += SHORTS_A_WORD;
    }
}

static bool spells(const int16_t *shorts, const wk_key *key) {
    for (int i = 0; i < key->count; i++) {
        int64_t word = *shorts++;
        if (word == WIDE) memcpy(&word, shorts, sizeof word), shorts += SHORTS_A_WORD;
        if (word != key->words[i]) return false;
    }
    return true;
}

void wk_key_start(wk_key *key) {
    key->words = key->first_words;
    key->count = 0;
    key->capacity = WK_KEY_INLINE_WORDS;
    key->incomplete = false;
}

void wk_key_free(wk_key *key) {
    if (key->words != key->first_words) wk_free(key->words);
}

static bool grow(wk_key *key, int capacity) {
    int64_t *words = wk_resize(NULL, sizeof(int64_t) * (size_t)capacity);
    if (!words) return false;
    memcpy(words, key->words, sizeof(int64_t) * (size_t)key->count);
    wk_key_free(key);
    key->words = words;
    key->capacity = capacity;
    return true;
}

void wk_key_append(wk_key *key, const int64_t *words, int count) {
    if (key->count + count > key->capacity && !grow(key, 2 * (key->count + count))) {
        key->incomplete = true;
        return;
    }
    for (int i = 0; i < count; i++) key->words[key->count++] = words[i];
}

uint64_t wk_key_hash(const wk_key *key) {
    uint64_t hash = 0;
    for (int i = 0; i < key->count; i++) hash = wk_hash(hash + 1, (uint64_t)key->words[i]);
    return hash;
}

static entry *find_entry(wk_memo *memo, const wk_key *key, uint64_t hash) {
    for (entry *found = memo->buckets[hash % WK_MEMO_BUCKETS]; found; found = found->next_in_bucket)
        if (found->hash == hash && found->count == key->count && spells(found->shorts, key)) return found;
    return NULL;
}

static void leave_order(wk_memo *memo, const entry *leaving) {
    *(leaving->newer ? &leaving->newer->older : &memo->newest) = leaving->older;
    *(leaving->older ? &leaving->older->newer : &memo->oldest) = leaving->newer;
}

static void make_newest(wk_memo *memo, entry *newest) {
    newest->newer = NULL;
    newest->older = memo->newest;
    *(memo->newest ? &memo->newest->newer : &memo->oldest) = newest;
    memo->newest = newest;
}

static void forget(wk_memo *memo, entry *forgotten) {
    entry **link = &memo->buckets[forgotten->hash % WK_MEMO_BUCKETS];
    while (*link != forgotten) link = &(*link)->next_in_bucket;
    *link = forgotten->next_in_bucket;
    leave_order(memo, forgotten);
    memo->bytes -= forgotten->bytes;
    memo->drop(forgotten->item);
    wk_free(forgotten);
}

void *wk_memo_find(wk_memo *memo, const wk_key *key) {
    entry *found = key->incomplete ? NULL : find_entry(memo, key, wk_key_hash(key));
    if (!found) return NULL;
    leave_order(memo, found);
    make_newest(memo, found);
    return found->item;
}

bool wk_memo_store(wk_memo *memo, const wk_key *key, void *item, size_t item_bytes) {
    size_t bytes = shortened_bytes(key);
    entry *added = key->incomplete ? NULL : wk_alloc(sizeof(entry) + bytes);
    if (!added) {
        memo->drop(item);
        return false;
    }
    *added = (entry){.item = item,
                     .hash = wk_key_hash(key),
                     .bytes = sizeof(entry) + bytes + item_bytes,
                     .count = key->count};
    shorten(added->shorts, key);

    entry *replaced = find_entry(memo, key, added->hash);
    if (replaced) forget(memo, replaced);
    while (memo->bytes > memo->byte_limit) forget(memo, memo->oldest);
    entry **bucket = &memo->buckets[added->hash % WK_MEMO_BUCKETS];
    added->next_in_bucket = *bucket;
    *bucket = added;
    make_newest(memo, added);
    memo->bytes += added->bytes;
    return true;
}

void wk_memo_clear(wk_memo *memo) {
    for (entry *next = memo->oldest; next;) {
        entry *forgotten = next;
        next = next->newer;
        forget(memo, forgotten);
    }
}
