#include "runtime/lookups.h"
#include "base/memory.h"

wk_lookups *wk_lookups_take(void **kept, const wk_argument *inputs, int count, size_t further_bytes) {
    wk_lookups *self = __atomic_exchange_n(kept, NULL, __ATOMIC_ACQ_REL);
    if (!self) self = wk_alloc(sizeof *self + sizeof *inputs * (size_t)count + further_bytes);
    if (!self) return NULL;
    const uint64_t drops = wk_store_drops();
    bool are_valid = self->are_valid && self->drops == drops;
    for (int i = 0; i < count; i++) {
        const wk_argument last = self->inputs[i];
        are_valid &= last.handle == inputs[i].handle && (!last.handle || last.data == inputs[i].data);
        self->inputs[i] = inputs[i];
    }
    self->are_valid = are_valid, self->drops = drops;
    return self;
}

void wk_lookups_keep(void **kept, wk_lookups *lookups) {
    wk_free(__atomic_exchange_n(kept, lookups, __ATOMIC_ACQ_REL));
}
