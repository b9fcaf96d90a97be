/* The part of a graph that depends on frozen inputs alone. It runs only for the values that the store lacks.
 *
 * A weight in a mapped file is packed at its second run, so that the first result comes sooner. That run
 * packs the largest first, since each is in memory twice meanwhile. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "compiler/assemble.h"
#include "runtime/lookups.h"
#include <string.h>

struct wk_prelude {
    wk_graph *graph;
    wk_settings settings;
    wk_derivation *outputs;
    void **lookups;
};

/* The tables of one run. */
typedef struct {
    wk_argument *inputs; /* the caller's, and then the folded values */
    wk_kept **kept;
    uint64_t number;
} folding;

/* Compiles the graph for the values that are not filled, and runs it. */
static wk_status compute(const struct wk_prelude *prelude, const folding *run, wk_fault *fault,
                         wk_error *error) {
    const wk_graph *whole = prelude->graph;
    wk_graph part = {.backend = whole->backend,
                     .inputs = whole->inputs,
                     .input_count = whole->input_count,
                     .node_count = whole->node_count};
    part.nodes = wk_alloc(sizeof(wk_node) * (size_t)whole->node_count +
                          (sizeof(wk_graph_output) + sizeof(void *)) * (size_t)whole->output_count);
    if (!part.nodes) return wk_fail(error, WK_NO_MEMORY, "out of memory while folding frozen values");
    part.outputs = (wk_graph_output *)(part.nodes + whole->node_count);
    void **results = (void **)(part.outputs + whole->output_count);
    for (wk_id id = 0; id < whole->node_count; id++) {
        part.nodes[id] = whole->nodes[id];
        part.nodes[id].origin = id;
        part.nodes[id].promise = WK_MAY_CHANGE;
    }
    for (int i = 0; i < whole->output_count; i++) {
        if (run->kept[i]->is_filled) continue;
        results[part.output_count] = run->kept[i]->data;
        part.outputs[part.output_count++] = whole->outputs[i];
    }
    wk_program *program = NULL;
    wk_status status = wk_program_get(&part, &prelude->settings, &program, error);
    if (status == WK_OK) status = wk_program_execute(program, run->inputs, results, fault, error);
    if (status == WK_BAD_VALUE && fault) fault->node = whole->nodes[fault->node].origin;
    for (int i = 0; status == WK_OK && i < whole->output_count; i++)
        if (!run->kept[i]->is_filled)
            wk_store_publish(run->kept[i], &prelude->outputs[i], run->inputs, run->number);
    wk_program_free(program);
    wk_free(part.nodes);
    return status;
}

static wk_status find_folded(const struct wk_prelude *prelude, const folding *run, wk_fault *fault,
                             wk_error *error) {
    bool has_all = true;
    for (int i = 0; i < prelude->graph->output_count; i++) {
        wk_kept *kept = run->kept[i] = wk_store_take(&prelude->outputs[i], run->inputs, run->number);
        if (!kept)
            return wk_fail(error, WK_NO_MEMORY, "out of memory: a frozen value needs %zu bytes",
                           prelude->outputs[i].bytes);
        run->inputs[prelude->graph->input_count + i] = (wk_argument){kept->data, &kept->handle};
        has_all &= kept->is_filled;
    }
    return has_all ? WK_OK : compute(prelude, run, fault, error);
}

static wk_status execute(wk_program *program, const wk_argument *inputs, void *const *outputs,
                         wk_fault *fault, wk_error *error) {
    const wk_graph *graph = program->prelude->graph;
    size_t given = (size_t)graph->input_count, folded = (size_t)graph->output_count;
    wk_lookups *found = wk_lookups_take(program->prelude->lookups, inputs, graph->input_count,
                                        (sizeof *inputs + sizeof(wk_kept *)) * folded);
    if (!found) return wk_fail(error, WK_NO_MEMORY, "out of memory while folding frozen values");
    folding run = {found->inputs, (wk_kept **)(found->inputs + given + folded), wk_next_run()};
    wk_status status = WK_OK;
    if (!found->are_valid) {
        memset((void *)run.kept, 0, sizeof(wk_kept *) * folded);
        status = find_folded(program->prelude, &run, fault, error);
    }
    if (status == WK_OK) status = wk_execute_body(program, run.inputs, outputs, fault, error);
    if (!found->are_valid) found->are_valid = wk_store_release(run.kept, graph->output_count);
    wk_lookups_keep(program->prelude->lookups, found);
    return status;
}

/* By node; `places` is all zero between two walks. */
typedef struct {
    int *input_numbers, *places;
    wk_id *found;
} walk;

/* The key spells out all that the value is computed from, in an order that no other part of the graph
 * affects.
 */
static wk_derivation derive(const wk_graph *graph, wk_id value, const walk *self, wk_arena *lasting) {
    const wk_node *result = &graph->nodes[value];
    wk_derivation made = {.bytes = (size_t)(wk_shape_count(&result->shape) * wk_dtype_size(result->dtype))};
    int count = self->places[self->found[0] = value] = 1;
    for (int next = 0; next < count; next++) {
        const wk_node *node = &graph->nodes[self->found[next]];
        made.key = wk_hash(made.key, (uint64_t)node->op << 32 | node->precision << 16 |
                                         (unsigned)node->attribute_count);
        for (int i = 0; i < node->attribute_count; i++)
            made.key = wk_hash(made.key, (uint64_t)node->attributes[i]);
        for (const wk_id *operand = node->operands; operand < node->operands + node->operand_count;
             operand++) {
            if (!self->places[*operand]) self->found[count++] = *operand, self->places[*operand] = count;
            made.key = wk_hash(made.key, (uint64_t)self->places[*operand]);
        }
        made.input_count += node->op == WK_OP_input;
    }
    int *input = WK_NEW(lasting, int, made.input_count);
    made.inputs = input;
    for (const wk_id *id = self->found; id < self->found + count; id++) {
        if (graph->nodes[*id].op == WK_OP_input) *input++ = self->input_numbers[*id];
        self->places[*id] = 0;
    }
    return made;
}

void wk_attach_prelude(wk_program *program, const wk_graph *graph, const wk_settings *settings,
                       wk_arena *arena) {
    wk_arena *lasting = &program->arena;
    int count = graph->node_count;
    struct wk_prelude *prelude = WK_NEW(lasting, struct wk_prelude, 1);
    *prelude = (struct wk_prelude){wk_graph_in(lasting), *settings,
                                   WK_NEW(lasting, wk_derivation, graph->output_count),
                                   wk_arena_own(lasting, wk_free)};
    prelude->graph->nodes = WK_NEW(lasting, wk_node, count);
    prelude->graph->node_capacity = count;
    for (wk_id id = 0; id < count; id++) wk_graph_import(prelude->graph, &graph->nodes[id], NULL);
    walk self = {WK_NEW(arena, int, count), WK_NEW(arena, int, count), WK_NEW(arena, wk_id, count)};
    for (int i = 0; i < graph->input_count; i++) self.input_numbers[graph->inputs[i]] = i;
    for (int i = 0; i < graph->output_count; i++) {
        wk_graph_add_output(prelude->graph, &graph->outputs[i]);
        prelude->outputs[i] = derive(graph, graph->outputs[i].value, &self, lasting);
        /* Settings can change the arithmetic. */
        prelude->outputs[i].key =
            wk_hash(wk_hash(prelude->outputs[i].key, settings->target.isa), settings->disabled_passes);
    }
    program->prelude = prelude;
    program->execute_with_prelude = execute;
    program->signature.input_count = graph->input_count;
}
