#include "compiler/cache.h"
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/os.h"
#include "compiler/compile.h"

void wk_cached_free(wk_cached *item) { wk_free(item); }

void wk_cached_release(wk_cached *item) {
    if (--item->references > 0) return;
    wk_program_free(item->program);
    item->free(item);
}

static void drop(void *item) { wk_cached_release(item); }

static wk_memo items = WK_EMPTY_MEMO(WK_PROGRAM_CACHE_BYTES, drop);

wk_cached *wk_cache_find(const wk_key *key) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    wk_cached *item = wk_memo_find(&items, key);
    if (item) item->references++;
    wk_os_unlock(WK_LOCK_PROGRAMS);
    return item;
}

wk_status wk_cache_store(const wk_key *key, wk_cached *item, size_t bytes, wk_error *error) {
    item->references++;
    wk_os_lock(WK_LOCK_PROGRAMS);
    bool is_kept =
        wk_memo_store(&items, key, item, bytes + (item->program ? wk_program_bytes(item->program) : 0));
    wk_os_unlock(WK_LOCK_PROGRAMS);
    return is_kept ? WK_OK : wk_fail(error, WK_NO_MEMORY, "out of memory while caching a program");
}

size_t wk_cache_reset(size_t byte_limit) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    size_t bytes = items.bytes;
    wk_memo_clear(&items);
    if (byte_limit) items.byte_limit = byte_limit;
    wk_os_unlock(WK_LOCK_PROGRAMS);
    return bytes;
}

/* Graphs that are the same, node for node, share one program. */
static void spell(wk_key *key, const wk_graph *graph, const wk_settings *settings) {
    wk_key_add(key, WK_CACHES_GRAPH);
    wk_key_add(key, settings->target.isa);
    wk_key_add(key, settings->target.threads);
    wk_key_add(key, (int64_t)settings->describes << 32 | settings->disabled_passes);
    wk_key_add(key, graph->node_count);
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        wk_key_add(key, (int64_t)node->op << 32 | node->promise << 24 | node->precision << 16 |
                            node->attribute_count);
        for (int i = 0; i < node->operand_count; i++) wk_key_add(key, node->operands[i]);
        wk_key_append(key, node->attributes, node->attribute_count);
        if (settings->describes) wk_key_add(key, node->source);
    }
    for (int i = 0; i < graph->output_count; i++) {
        const wk_graph_output *output = &graph->outputs[i];
        wk_key_add(key, (int64_t)output->placement << 32 | output->value);
        if (output->placement == WK_INTO_INPUT) wk_key_add(key, output->input);
        if (output->placement == WK_GIVEN_LAYOUT)
            wk_key_append(key, output->layout.strides, graph->nodes[output->value].shape.rank);
    }
}

static wk_status compile_and_keep(const wk_key *key, const wk_graph *graph, const wk_settings *settings,
                                  wk_cached **item, wk_error *error) {
    *item = wk_alloc(sizeof **item);
    if (!*item) return wk_fail(error, WK_NO_MEMORY, "out of memory while caching a program");
    **item = (wk_cached){1, wk_cached_free, NULL};
    WK_TRY(wk_program_compile(graph, settings, &(*item)->program, error));
    return wk_cache_store(key, *item, 0, error);
}

wk_status wk_program_find_or_compile(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                                     bool *is_new, wk_error *error) {
    wk_key key;
    wk_key_start(&key);
    spell(&key, graph, settings);
    wk_cached *item = wk_cache_find(&key);
    *is_new = !item;
    wk_status status = *is_new ? compile_and_keep(&key, graph, settings, &item, error) : WK_OK;
    wk_key_free(&key);
    *program = status == WK_OK ? item->program : NULL;
    if (*program) wk_program_retain(*program);
    if (item) wk_cached_release(item);
    return status;
}

wk_status wk_program_get(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                         wk_error *error) {
    int64_t start = wk_os_nanoseconds();
    bool is_new;
    wk_status status = wk_program_find_or_compile(graph, settings, program, &is_new, error);
    if (!is_new) return status;
    wk_count(WK_COUNTER_compiles, status == WK_OK);
    wk_count(WK_COUNTER_compile_ns, wk_os_nanoseconds() - start);
    return status;
}
