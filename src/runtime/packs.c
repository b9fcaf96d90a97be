#include "runtime/packs.h"
#include "base/counters.h"
#include "base/memory.h"
#include "base/os.h"
#include "runtime/pool.h"

/* An array that is sliced in ever new ways must not gather packed forms without end. */
enum { MOST_FORMS = 64 };

struct wk_pack {
    struct wk_pack *next;
    wk_pack_form form;
    uint64_t first_run;
    float *data;
    atomic_bool is_filled;
};

static struct wk_pack *find_or_add(wk_pack_cache *cache, wk_pack_form form, uint64_t run) {
    int count = 0;
    for (struct wk_pack *pack = cache->packs; pack; pack = pack->next, count++)
        if (pack->form.address == form.address && pack->form.key == form.key) return pack;
    struct wk_pack *pack = count < MOST_FORMS ? wk_alloc(sizeof *pack) : NULL;
    if (!pack) return NULL;
    *pack = (struct wk_pack){.next = cache->packs, .form = form, .first_run = run};
    cache->packs = pack;
    return pack;
}

float *wk_pack_find(wk_pack_cache *cache, wk_pack_form form, uint64_t run, struct wk_pack **unfilled) {
    *unfilled = NULL;
    wk_os_lock(WK_LOCK_PACKS);
    struct wk_pack *pack = find_or_add(cache, form, run);
    if (pack && !pack->data && (cache->frozen || pack->first_run != run)) {
        pack->data = wk_pool_take(form.bytes);
        if (pack->data) *unfilled = pack;
    }
    float *data = *unfilled || (pack && pack->is_filled) ? pack->data : NULL;
    wk_os_unlock(WK_LOCK_PACKS);
    return data;
}

void wk_pack_publish(struct wk_pack *pack) {
    pack->is_filled = true;
    wk_count(WK_COUNTER_weight_packs, 1);
}

void wk_pack_cache_clear(wk_pack_cache *cache) {
    while (cache->packs) {
        struct wk_pack *pack = cache->packs;
        cache->packs = pack->next;
        wk_pool_give(pack->data, pack->form.bytes);
        wk_free(pack);
    }
}
