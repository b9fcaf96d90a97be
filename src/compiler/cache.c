/* The program cache: graphs that are the same, node for node, share one program. */
#include "base/counters.h"
#include "base/error.h"
#include "base/memo.h"
#include "base/os.h"
#include "compiler/compile.h"

static void drop_program(void *program) { wk_program_free(program); }

static wk_memo programs = {.byte_limit = WK_PROGRAM_CACHE_BYTES, .drop = drop_program};

static void spell(wk_key *key, const wk_graph *graph, const wk_settings *settings) {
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

static wk_program *find(const wk_key *key) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    wk_program *program = wk_memo_find(&programs, key);
    if (program) wk_program_retain(program);
    wk_os_unlock(WK_LOCK_PROGRAMS);
    return program;
}

static wk_status compile_and_keep(const wk_key *key, const wk_graph *graph, const wk_settings *settings,
                                  wk_program **program, wk_error *error) {
    WK_TRY(wk_program_compile(graph, settings, program, error));
    wk_program_retain(*program);
    wk_os_lock(WK_LOCK_PROGRAMS);
    bool is_kept = wk_memo_store(&programs, key, *program, wk_program_bytes(*program));
    wk_os_unlock(WK_LOCK_PROGRAMS);
    if (is_kept) return WK_OK;
    wk_program_free(*program);
    *program = NULL;
    return wk_fail(error, WK_NO_MEMORY, "out of memory while caching a program");
}

wk_status wk_program_find_or_compile(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                                     bool *is_new, wk_error *error) {
    wk_key key;
    wk_key_start(&key);
    spell(&key, graph, settings);
    *program = find(&key);
    *is_new = !*program;
    wk_status status = *is_new ? compile_and_keep(&key, graph, settings, program, error) : WK_OK;
    wk_key_free(&key);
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

void wk_program_cache_clear(void) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    wk_memo_clear(&programs);
    wk_os_unlock(WK_LOCK_PROGRAMS);
}
