/* Moving weights to the NUMA nodes of the workers that read them. */
#include "base/numa.h"
#include "base/numbers.h"
#include "base/team/state.h"

bool wk_spans_nodes(const wk_team *team) { return team && team->nodes > 1; }

void wk_allow_placing(wk_team *team, bool allowed) {
    if (wk_spans_nodes(team)) team->places_weights = allowed;
}

bool wk_places_weights(const wk_team *team) { return team && team->places_weights; }

void wk_place_weight(const wk_team *team, const void *start, size_t bytes, int64_t first, int64_t end,
                     int64_t count) {
    size_t from = 0;
    for (int node = 0, worker = 0; wk_places_weights(team) && node < team->nodes; node++) {
        while (worker < team->threads && wk_node_of_worker(team, worker) == node) worker++;
        const int64_t next_task = wk_min(wk_max(wk_ceil_div(count * worker, team->threads), first), end);
        const size_t to = bytes * (size_t)(next_task - first) / (size_t)(end - first);
        if (to > from) wk_numa_move((char *)start + from, to - from, node);
        from = to;
    }
}
