/* A value is linked into the handle of each input that it depends on, and is looked up in the first one's.
 *
 * It is found by those handles and a hash of how it is computed, so programs of all shapes share it, and
 * clearing a handle frees all that depends on it. Values folded after a weight's first run depend on the
 * shape; the least recently used are dropped when all take 128 MiB. */
#include "runtime/store.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "runtime/pool.h"

/* An array that is sliced in ever new ways must not gather packs without end. */
enum { MOST_PACKS = 64 };

/* What is folded after a handle's first run depends on a shape, and shapes may keep coming. The last link of
 * such a value is in this list, with the latest used first. */
static wk_handle evictable;
static size_t evictable_bytes;
#define MOST_EVICTABLE_BYTES ((size_t)128 << 20)

static void detach(wk_link *link) {
    if (!link->back) return;
    *link->back = link->next;
    if (link->next) link->next->back = link->back;
    link->back = NULL;
}

static void put_first(wk_link *link, wk_handle *handle) {
    detach(link);
    link->next = handle->links;
    link->back = &handle->links;
    if (link->next) link->next->back = &link->next;
    handle->links = link;
}

static wk_link *eviction_link(wk_kept *kept) { return &kept->links[kept->link_count - 1]; }

static size_t footprint(const wk_kept *kept) {
    return kept->bytes + sizeof *kept + sizeof(wk_link) * (size_t)kept->link_count;
}

static void forget(wk_kept *kept);

static void clear(wk_handle *handle) {
    while (handle->links) forget(handle->links->kept);
    handle->first_run = 0;
    handle->asks = 0;
}

static void release(wk_kept *kept) {
    if (--kept->references > 0) return;
    clear(&kept->handle);
    wk_pool_give(kept->data, kept->bytes);
    wk_free(kept);
}

static _Atomic uint64_t drops;

uint64_t wk_store_drops(void) { return drops; }

static void forget(wk_kept *kept) {
    drops++;
    if (eviction_link(kept)->back) evictable_bytes -= footprint(kept);
    for (int i = 0; i < kept->link_count; i++) detach(&kept->links[i]);
    release(kept);
}

void wk_handle_clear(wk_handle *handle) {
    if (!handle->first_run) return;
    wk_os_lock(WK_LOCK_STORE);
    clear(handle);
    wk_os_unlock(WK_LOCK_STORE);
}

/* False if an input has no handle. The shards of one array share a handle, so addresses count too. */
static bool key_of(const wk_derivation *value, const wk_argument *inputs, uint64_t *key) {
    *key = value->key;
    for (const int *input = value->inputs; input < value->inputs + value->input_count; input++) {
        if (!inputs[*input].handle) return false;
        const wk_handle *handle = inputs[*input].handle;
        *key = wk_hash(wk_hash(*key, (uintptr_t)handle), (uintptr_t)inputs[*input].data - handle->moved_by);
    }
    return true;
}

static wk_kept *find(wk_handle *handle, uint64_t key, int *packs_seen) {
    for (wk_link *link = handle->links; link; link = link->next) {
        *packs_seen += link->kept->is_pack;
        if (link->kept->key != key) continue;
        put_first(link, handle);
        return link->kept;
    }
    return NULL;
}

static wk_kept *new_value(const wk_derivation *value) {
    wk_kept *kept = wk_alloc(sizeof *kept + sizeof(wk_link) * (size_t)(value->input_count + 1));
    if (!kept) return NULL;
    kept->bytes = value->bytes;
    kept->references = 1;
    kept->link_count = value->input_count + 1;
    for (int i = 0; i < kept->link_count; i++) kept->links[i].kept = kept;
    return kept;
}

static void add(wk_kept *kept, uint64_t key, const wk_derivation *value, const wk_argument *inputs,
                uint64_t run) {
    kept->key = key;
    kept->run = run;
    for (int i = 0; i < value->input_count; i++) {
        wk_handle *handle = inputs[value->inputs[i]].handle;
        put_first(&kept->links[i], handle);
        if (!handle->first_run) handle->first_run = run;
    }
}

wk_kept *wk_store_take(const wk_derivation *value, const wk_argument *inputs, uint64_t run) {
    uint64_t key;
    wk_os_lock(WK_LOCK_STORE);
    wk_kept *kept = key_of(value, inputs, &key) ? find(inputs[*value->inputs].handle, key, &(int){0}) : NULL;
    if (kept) {
        kept->references++;
        kept->run = run;
        if (eviction_link(kept)->back) put_first(eviction_link(kept), &evictable);
    }
    wk_os_unlock(WK_LOCK_STORE);
    if (kept || !(kept = new_value(value))) return kept;
    kept->data = wk_pool_take(kept->bytes);
    if (kept->data) return kept;
    wk_free(kept);
    return NULL;
}

/* Keeps half of the allowance, and all that this run uses. */
static void evict(uint64_t run) {
    size_t bytes = 0;
    for (wk_link *link = evictable.links, *next; link; link = next) {
        next = link->next;
        bytes += footprint(link->kept);
        if (bytes > MOST_EVICTABLE_BYTES / 2 && link->kept->run != run) forget(link->kept);
    }
}

void wk_store_filled(wk_kept *kept, const wk_derivation *value, const wk_argument *inputs) {
    kept->is_filled = true;
    for (int i = 0; i < value->input_count; i++) {
        const wk_handle *handle = inputs[value->inputs[i]].handle;
        if (handle) wk_os_drop_file_pages(handle->mapping, handle->mapped_bytes);
    }
}

void wk_store_publish(wk_kept *kept, const wk_derivation *value, const wk_argument *inputs, uint64_t run) {
    uint64_t key;
    wk_handle *first = inputs[*value->inputs].handle;
    wk_store_filled(kept, value, inputs);
    wk_os_lock(WK_LOCK_STORE);
    if (key_of(value, inputs, &key) && !find(first, key, &(int){0})) {
        kept->references++;
        add(kept, key, value, inputs, run);
        if (first->first_run != run) {
            put_first(eviction_link(kept), &evictable);
            evictable_bytes += footprint(kept);
            if (evictable_bytes > MOST_EVICTABLE_BYTES) evict(run);
        }
    }
    wk_os_unlock(WK_LOCK_STORE);
}

bool wk_store_release(wk_kept *const *kept, int count) {
    bool all_last = true;
    wk_os_lock(WK_LOCK_STORE);
    for (int i = 0; i < count; i++) {
        all_last &= kept[i] && kept[i]->links->back && !eviction_link(kept[i])->back;
        if (kept[i]) release(kept[i]);
    }
    wk_os_unlock(WK_LOCK_STORE);
    return all_last;
}

static bool is_due(wk_kept *kept, wk_handle *weight, uint64_t run, wk_pack_timing timing, bool replaces) {
    if (timing == WK_PACK_AT_ONCE) return true;
    if (replaces && weight->stays_in_memory) return false;
    const bool is_new_run = kept->last_asked != run;
    kept->last_asked = run;
    if (timing == WK_PACK_SOON && !weight->mapped_bytes)
        return (kept->asks += is_new_run) > weight->deferred_runs;
    weight->asks += is_new_run;
    return kept->run != run && (!replaces || weight->asks >= 2 + weight->patience);
}

wk_kept *wk_store_find_pack(const wk_derivation *value, const wk_argument *inputs, uint64_t run,
                            wk_pack_timing timing, bool replaces) {
    uint64_t key;
    int packs = 0;
    if (!key_of(value, inputs, &key)) return NULL;
    wk_os_lock(WK_LOCK_STORE);
    wk_handle *weight = inputs[*value->inputs].handle;
    wk_kept *kept = find(weight, key, &packs);
    if (!kept && packs < MOST_PACKS && (kept = new_value(value))) {
        kept->is_pack = true;
        add(kept, key, value, inputs, run);
    }
    bool is_usable = kept && kept->is_filled;
    if (kept && !kept->data && is_due(kept, weight, run, timing, replaces)) {
        kept->data = wk_pool_take(kept->bytes);
        is_usable = kept->data != NULL;
    }
    wk_os_unlock(WK_LOCK_STORE);
    return is_usable ? kept : NULL;
}

bool wk_store_has(const wk_derivation *pack, const wk_argument *weight) {
    uint64_t key;
    key_of(&(wk_derivation){pack->key, pack->bytes, 1, &(int){0}}, weight, &key);
    wk_os_lock(WK_LOCK_STORE);
    const wk_kept *kept = find(weight->handle, key, &(int){0});
    const bool has = kept && kept->is_filled;
    wk_os_unlock(WK_LOCK_STORE);
    return has;
}
