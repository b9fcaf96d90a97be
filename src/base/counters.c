#include "base/counters.h"
#include <stdatomic.h>

static _Atomic int64_t values[WK_COUNTER_COUNT];

void wk_count(wk_counter counter, int64_t amount) {
    atomic_fetch_add_explicit(&values[counter], amount, memory_order_relaxed);
}

int64_t wk_counter_value(wk_counter counter) { return values[counter]; }

const char *wk_counter_name(wk_counter counter) {
#define WK_COUNTER(name) #name,
    static const char *const names[] = {WK_COUNTERS(WK_COUNTER)};
#undef WK_COUNTER
    return names[counter];
}

void wk_counters_reset(void) {
    for (int i = 0; i < WK_COUNTER_COUNT; i++) values[i] = 0;
}
