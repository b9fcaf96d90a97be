/* Finding a program in the cache by a batch's key, and the graph that a miss builds.
 *
 * The offsets of views and updates are compiled in, which lets them fuse, until one is seen to change. From
 * then on it is an input, so a slice that moves at every step costs one more compile and no others. */
#include "base/counters.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "spmd/process.h"
#include "trace/batch.h"

typedef struct {
    const wk_batch *batch;
    wk_graph *graph;
    wk_id *values; /* by number, so negative indices are the inputs */
    wk_id *operands;
} builder;

/* `shift` is the input that holds the offset, or WK_NO_VALUE. */
static wk_id add_movement(const builder *build, const wk_record *record, wk_id shift) {
    bool writes = record->kind == WK_RECORD_UPDATE, moves = shift != WK_NO_VALUE;
    wk_op op = writes ? (moves ? WK_OP_scatter : WK_OP_update) : (moves ? WK_OP_gather : WK_OP_view);
    wk_id operands[] = {build->operands[0], writes ? build->operands[1] : shift, shift};
    wk_map map = record->map;
    if (moves) map.offset = 0;
    const wk_value *moved = writes ? record->operands[1] : record->outputs[0];
    return wk_graph_add_mapped(build->graph, op, operands, 0, &moved->shape, &map);
}

static bool add_records(const builder *build, wk_cached_program *cached) {
    const wk_batch *batch = build->batch;
    wk_id *outputs = build->values;
    const bool *variable = cached->variable;
    for (int r = 0; r < batch->record_count; r++) {
        const wk_record *record = batch->records[r];
        for (int i = 0; i < record->operand_count; i++)
            build->operands[i] = build->values[record->operands[i]->number];
        build->graph->source = record->source;
        if (record->kind == WK_RECORD_FRAGMENT) {
            wk_graph_inline(build->graph, record->fragment->graph, build->operands, outputs);
        } else if (record->kind == WK_RECORD_ZEROS) {
            *outputs =
                wk_graph_add_constant(build->graph, record->outputs[0]->dtype, &record->outputs[0]->shape, 0);
        } else if (record->kind == WK_RECORD_SHARD) {
            *outputs = wk_graph_add_shard(build->graph, build->operands[0], record->sharding);
        } else {
            const int64_t no_strides[1] = {0};
            wk_id shift = *variable++ ? wk_graph_add_input(build->graph, WK_I64, &(wk_shape){0}, no_strides)
                                      : WK_NO_VALUE;
            *outputs = add_movement(build, record, shift);
        }
        if (build->graph->error.status != WK_OK) return false;
        outputs += record->output_count;
        cached->node_ends[r] = build->graph->node_count;
    }
    return true;
}

const wk_id *wk_batch_add_nodes(wk_batch *batch, wk_graph *graph, wk_cached_program *cached) {
    int64_t most_operands = 0, nodes = batch->input_count;
    for (int r = 0; r < batch->record_count; r++) {
        const wk_record *record = batch->records[r];
        most_operands = wk_max(most_operands, record->operand_count);
        nodes += record->fragment ? record->fragment->graph->node_count - record->operand_count : 2;
    }
    /* An array that grows would take up to four times the memory. */
    graph->node_capacity = (int)wk_min(nodes, WK_MAX_NODES);
    graph->nodes = WK_NEW(graph->arena, wk_node, graph->node_capacity);
    if (!graph->nodes) graph->node_capacity = 0;
    wk_id *ids = WK_NEW(&batch->arena, wk_id, batch->input_count + batch->value_count + most_operands);
    if (!ids || !graph->nodes) {
        wk_fail(&graph->error, WK_NO_MEMORY, "out of memory while building a graph");
        return NULL;
    }
    wk_id *values = ids + batch->input_count;
    for (int i = 0; i < batch->input_count; i++) {
        const wk_value *input = batch->inputs[i];
        values[~i] = wk_graph_add_input(graph, input->dtype, &input->shape, input->layout.strides);
    }
    builder build = {batch, graph, values, values + batch->value_count};
    return graph->error.status == WK_OK && add_records(&build, cached) ? values : NULL;
}

static bool build_graph(wk_batch *batch, wk_graph *graph, wk_cached_program *cached) {
    const wk_id *values = wk_batch_add_nodes(batch, graph, cached);
    for (int i = 0; values && i < batch->input_count; i++) graph->nodes[values[~i]].promise = WK_UNCHANGED;
    for (int i = 0; values && i < batch->output_count; i++) {
        const wk_batch_output *output = &batch->outputs[i];
        wk_graph_output added = {.value = values[output->number],
                                 .placement = output->placement,
                                 .input = output->input,
                                 .layout = output->layout ? *output->layout : (wk_map){0}};
        if (wk_graph_add_output(graph, &added) != WK_OK) return false;
    }
    return values != NULL;
}

typedef struct {
    const wk_graph *graph;
    const wk_sharding *inputs, *outputs;
    wk_settings settings;
    wk_program **program;
    wk_error *error;
    wk_status status;
} compilation;

static void compile_graph(void *context) {
    compilation *self = context;
    self->status = wk_process_compile(self->graph, self->inputs, self->outputs, &self->settings,
                                      self->program, self->error);
}

static wk_status compile(wk_batch *batch, int threads, wk_cached_program *cached, wk_error *error) {
    wk_graph *graph = wk_graph_in(&batch->arena);
    if (!graph) return wk_fail(error, WK_NO_MEMORY, "out of memory while building a graph");
    int64_t start = wk_os_nanoseconds();
    bool is_built = build_graph(batch, graph, cached);
    wk_count(WK_COUNTER_compile_ns, wk_os_nanoseconds() - start);
    if (!is_built) {
        *error = graph->error;
        return error->status;
    }
    wk_sharding *inputs = WK_NEW(&batch->arena, wk_sharding, graph->input_count + batch->output_count);
    if (!inputs) return wk_fail(error, WK_NO_MEMORY, "out of memory while building a graph");
    wk_sharding *outputs = inputs + graph->input_count;
    for (int i = 0; i < batch->input_count; i++) inputs[i] = batch->inputs[i]->sharding;
    for (int i = 0; i < batch->output_count; i++) outputs[i] = batch->outputs[i].sharding;
    compilation job = {graph, inputs, outputs, .program = &cached->item.program, .error = error};
    WK_TRY(wk_settings_current(threads, &job.settings, error));
    wk_work_aside(batch->claim, compile_graph, NULL, &job);
    return job.status;
}

static bool is_current(const wk_cached_program *cached) {
    return cached && cached->epoch == wk_settings_epoch();
}

static bool is_variable(const wk_cached_program *cached, const wk_batch *batch, int offset) {
    return cached && (cached->variable[offset] || cached->offsets[offset] != batch->offsets[offset]);
}

static bool serves(const wk_cached_program *cached, const wk_batch *batch) {
    for (int i = 0; i < batch->offset_count; i++)
        if (is_variable(cached, batch, i) != cached->variable[i]) return false;
    return true;
}

/* An entry without a program, to take the place of `outdated`, which may be NULL. */
static wk_cached_program *new_entry(const wk_batch *batch, const wk_cached_program *outdated) {
    size_t offsets = (size_t)batch->offset_count, records = (size_t)batch->record_count;
    wk_cached_program *cached =
        wk_alloc(sizeof *cached + offsets * (sizeof(int64_t) + sizeof(bool)) + records * sizeof(wk_id));
    if (!cached) return NULL;
    cached->item = (wk_cached){1, wk_cached_free, NULL};
    cached->epoch = wk_settings_epoch();
    cached->offsets = (int64_t *)(cached + 1);
    cached->node_ends = (wk_id *)(cached->offsets + offsets);
    cached->variable = (bool *)(cached->node_ends + records);
    for (int i = 0; i < batch->offset_count; i++) {
        cached->offsets[i] = batch->offsets[i];
        cached->variable[i] = is_variable(outdated, batch, i);
    }
    return cached;
}

const wk_cached_program *wk_cached_program_find(wk_batch *batch, int threads) {
    wk_key_add(&batch->key, threads);
    batch->cached = (wk_cached_program *)wk_cache_find(&batch->key);
    return is_current(batch->cached) && serves(batch->cached, batch) ? batch->cached : NULL;
}

wk_status wk_cached_program_make(wk_batch *batch, int threads, const wk_cached_program **result,
                                 wk_error *error) {
    wk_cached_program *cached = new_entry(batch, is_current(batch->cached) ? batch->cached : NULL);
    if (!cached) return wk_fail(error, WK_NO_MEMORY, "out of memory while caching a program");
    if (batch->cached) wk_cached_release(&batch->cached->item);
    batch->cached = cached;
    WK_TRY(compile(batch, threads, cached, error));
    WK_TRY(wk_cache_store(&batch->key, &cached->item, 0, error));
    *result = cached;
    return WK_OK;
}

wk_status wk_batch_compile(wk_batch *batch, int threads, wk_program **program, wk_error *error) {
    wk_cached_program *entry = new_entry(batch, NULL);
    if (!entry) return wk_fail(error, WK_NO_MEMORY, "out of memory while compiling a program");
    wk_status status = compile(batch, threads, entry, error);
    *program = entry->item.program;
    wk_free(entry);
    return status;
}
