/* The cache of programs by a batch's key, and the graph that a miss builds.
 *
 * The offsets of views and updates are compiled in, which lets them fuse, until one is seen to change. From
 * then on it is an input, so a slice that moves at every step costs one more compile and no others. */
#include "base/counters.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "compiler/cache.h"
#include "spmd/process.h"
#include "trace/batch.h"

static void free_plan(void *item) {
    wk_plan *plan = item;
    if (plan->program) wk_program_free(plan->program);
    wk_free(plan);
}

static wk_memo plans = {.byte_limit = WK_PROGRAM_CACHE_BYTES, .drop = free_plan};

typedef struct {
    const wk_batch *batch;
    wk_graph *graph;
    wk_id *values; /* by number, so negative indices are the inputs */
    wk_id *operands;
} builder;

/* A gather or scatter: `attributes` holds those that precede the strides. */
static wk_id add_shifted(wk_graph *graph, wk_op op, const wk_id *operands, int64_t *attributes, int count,
                         const wk_shape *shape, const wk_map *map) {
    for (int d = 0; d < shape->rank; d++) attributes[count++] = map->strides[d];
    return wk_graph_add(graph, op, wk_ops[op].operand_count, operands, count, attributes);
}

/* `shift` is the input that holds the offset, or WK_NO_VALUE. */
static wk_id add_movement(const builder *build, const wk_record *record, wk_id shift) {
    const wk_id *operands = build->operands;
    int64_t attributes[WK_MAX_ATTRIBUTES] = {0};
    if (record->kind == WK_RECORD_UPDATE) {
        if (shift == WK_NO_VALUE)
            return wk_graph_add_update(build->graph, operands[0], operands[1], &record->map);
        return add_shifted(build->graph, WK_OP_scatter, (const wk_id[]){operands[0], operands[1], shift},
                           attributes, 2, &record->operands[1]->shape, &record->map);
    }
    const wk_shape *shape = &record->outputs[0]->shape;
    if (shift == WK_NO_VALUE) return wk_graph_add_view(build->graph, operands[0], shape, &record->map);
    for (int d = 0; d < shape->rank; d++) attributes[1 + d] = shape->sizes[d];
    return add_shifted(build->graph, WK_OP_gather, (const wk_id[]){operands[0], shift}, attributes,
                       1 + shape->rank, shape, &record->map);
}

static wk_id add_zeros(wk_graph *graph, const wk_value *zeros) {
    int64_t attributes[WK_MAX_ATTRIBUTES] = {zeros->dtype, 0};
    for (int d = 0; d < zeros->shape.rank; d++) attributes[2 + d] = zeros->shape.sizes[d];
    return wk_graph_add(graph, WK_OP_constant, 0, NULL, 2 + zeros->shape.rank, attributes);
}

static bool add_records(const builder *build, wk_plan *plan) {
    const wk_batch *batch = build->batch;
    wk_id *outputs = build->values;
    const bool *variable = plan->variable;
    for (int r = 0; r < batch->record_count; r++) {
        const wk_record *record = batch->records[r];
        for (int i = 0; i < record->operand_count; i++)
            build->operands[i] = build->values[record->operands[i]->number];
        build->graph->source = record->source;
        if (record->kind == WK_RECORD_FRAGMENT) {
            wk_graph_inline(build->graph, record->fragment->graph, build->operands, outputs);
        } else if (record->kind == WK_RECORD_ZEROS) {
            *outputs = add_zeros(build->graph, record->outputs[0]);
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
        plan->node_ends[r] = build->graph->node_count;
    }
    return true;
}

const wk_id *wk_batch_add_nodes(wk_batch *batch, wk_graph *graph, wk_plan *plan) {
    int64_t most_operands = 0;
    for (int r = 0; r < batch->record_count; r++)
        most_operands = wk_max(most_operands, batch->records[r]->operand_count);
    wk_id *ids = WK_NEW(&batch->arena, wk_id, batch->input_count + batch->value_count + most_operands);
    if (!ids) {
        wk_fail(&graph->error, WK_NO_MEMORY, "out of memory while building a graph");
        return NULL;
    }
    wk_id *values = ids + batch->input_count;
    for (int i = 0; i < batch->input_count; i++) {
        const wk_value *input = batch->inputs[i];
        values[~i] = wk_graph_add_input(graph, input->dtype, &input->shape, input->layout.strides);
    }
    builder build = {batch, graph, values, values + batch->value_count};
    return graph->error.status == WK_OK && add_records(&build, plan) ? values : NULL;
}

static bool build_graph(wk_batch *batch, wk_graph *graph, wk_plan *plan) {
    const wk_id *values = wk_batch_add_nodes(batch, graph, plan);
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

static wk_status compile(wk_batch *batch, int threads, wk_plan *plan, wk_error *error) {
    wk_graph *graph = wk_graph_in(&batch->arena);
    if (!graph) return wk_fail(error, WK_NO_MEMORY, "out of memory while building a graph");
    int64_t start = wk_os_nanoseconds();
    bool is_built = build_graph(batch, graph, plan);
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
    wk_settings settings;
    WK_TRY(wk_settings_current(threads, &settings, error));
    return wk_process_compile(graph, inputs, outputs, &settings, &plan->program, error);
}

static bool is_variable(const wk_plan *plan, const wk_batch *batch, int offset) {
    return plan && (plan->variable[offset] || plan->offsets[offset] != batch->offsets[offset]);
}

static bool serves(const wk_plan *plan, const wk_batch *batch) {
    for (int i = 0; i < batch->offset_count; i++)
        if (is_variable(plan, batch, i) != plan->variable[i]) return false;
    return true;
}

/* A plan without a program, to take the place of `outdated`, which may be NULL. */
static wk_plan *new_plan(const wk_batch *batch, const wk_plan *outdated) {
    size_t offsets = (size_t)batch->offset_count, records = (size_t)batch->record_count;
    wk_plan *plan =
        wk_alloc(sizeof *plan + offsets * (sizeof(int64_t) + sizeof(bool)) + records * sizeof(wk_id));
    if (!plan) return NULL;
    plan->offsets = (int64_t *)(plan + 1);
    plan->node_ends = (wk_id *)(plan->offsets + offsets);
    plan->variable = (bool *)(plan->node_ends + records);
    for (int i = 0; i < batch->offset_count; i++) {
        plan->offsets[i] = batch->offsets[i];
        plan->variable[i] = is_variable(outdated, batch, i);
    }
    return plan;
}

void wk_trace_forget_programs(void) {
    wk_trace_enter();
    wk_memo_clear(&plans);
    wk_trace_leave();
}

const wk_plan *wk_plan_find(wk_batch *batch, int threads) {
    static unsigned epoch;
    if (epoch != wk_settings_epoch()) wk_memo_clear(&plans);
    epoch = wk_settings_epoch();

    wk_key_add(&batch->key, threads);
    const wk_plan *known = wk_memo_find(&plans, &batch->key);
    return known && serves(known, batch) ? known : NULL;
}

wk_status wk_plan_make(wk_batch *batch, int threads, const wk_plan **result, wk_error *error) {
    wk_plan *plan = new_plan(batch, wk_memo_find(&plans, &batch->key));
    wk_status status = plan ? compile(batch, threads, plan, error) : WK_OK;
    if (status != WK_OK) {
        free_plan(plan);
        return status;
    }
    if (!plan || !wk_memo_store(&plans, &batch->key, plan, wk_program_bytes(plan->program)))
        return wk_fail(error, WK_NO_MEMORY, "out of memory while caching a program");
    *result = plan;
    return WK_OK;
}
