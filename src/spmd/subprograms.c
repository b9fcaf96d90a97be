/* Each computing step becomes a graph of its own, which the ordinary pipeline compiles. It writes what later
 * steps read, in whatever layout suits it, and writes what is to be sent straight into its bucket. */
#include "base/numbers.h"
#include "base/os.h"
#include "compiler/compile.h"
#include "passes/rewrite.h"
#include "spmd/partitioned.h"
#include <stdlib.h>

/* Where a value lies between steps. */
typedef struct {
    wk_place place;
    wk_buffer *buffer; /* in the arena, the place counts from here */
    wk_map layout;
} home;

/* Something that a subprogram writes. */
typedef struct product {
    struct product *next;
    wk_id value;
    enum { FOR_LATER, FOR_BUCKET, FOR_OUTPUT } purpose;
    int number; /* of the exchange or output */
} product;

typedef struct {
    wk_partitioned *program;
    wk_device_plan *plan;
    int local;
    const wk_timetable *table;
    const wk_graph *graph, *whole;
    const wk_device *device;
    wk_port *outputs;
    wk_settings settings;
    wk_arena *arena, *lasting;
    home *homes;        /* by node */
    home *outboxes;     /* by exchange: where its operand goes */
    product **products; /* by step */
    wk_buffer **buffers;
    int buffer_count;
    wk_relocation *relocations;
    int64_t pipeline_ns;
    /* For the subprogram in the making. */
    int *visited; /* by node: the step, plus 1 */
    wk_id *nodes, *renamed;
} planner;

static wk_buffer *add_buffer(planner *self, size_t bytes, int first, int last) {
    wk_buffer buffer = {.region = WK_IN_ARENA, .first = first, .last = last, .bytes = bytes};
    return self->buffers[self->buffer_count++] = WK_KEEP(self->arena, wk_buffer, buffer);
}

static void point_at(planner *self, wk_place *place, const home *target) {
    *place = target->place;
    if (target->buffer) wk_relocate_later(&self->relocations, &place->offset, target->buffer, self->arena);
}

static wk_place port_place(const planner *self, wk_region region, int number, const wk_port *port) {
    size_t pitch =
        port->sharding == WK_REPLICATED ? 0 : wk_shard_pitch(port->sharding, port->dtype, &port->shape);
    return (wk_place){region, number, (int64_t)pitch * self->local};
}

static void add_product(planner *self, int step, product wanted) {
    wanted.next = self->products[step];
    self->products[step] = WK_KEEP(self->arena, product, wanted);
}

/* An exchange's share of a buffer that has one block, or one for each member. */
static home share_of(const planner *self, wk_id exchange, wk_id value, wk_buffer *buffer, bool has_many) {
    const wk_node *node = &self->graph->nodes[value];
    const wk_node_timing *timing = &self->table->timings[exchange];
    home share = {{WK_IN_ARENA, 0, timing->offset * wk_dtype_size(node->dtype)},
                  buffer,
                  wk_map_row_major(&node->shape)};
    if (has_many) share.layout.strides[0] = self->table->buckets[timing->bucket].count;
    return share;
}

/* The input that a bucket can send as it lies, or WK_NO_VALUE. */
static wk_id sendable_input(const planner *self, const wk_bucket *bucket) {
    const wk_node *exchange = &self->graph->nodes[bucket->first];
    int64_t kind = exchange->attributes[WK_EXCHANGE_KIND];
    wk_id root = wk_root(self->graph, exchange->operands[0]);
    const wk_node *input = &self->graph->nodes[root], *sent = &self->graph->nodes[exchange->operands[0]];
    if (bucket->exchange_count > 1 || (kind != WK_all_gather && kind != WK_permute) ||
        input->op != WK_OP_input)
        return WK_NO_VALUE;
    wk_map row_major = wk_map_row_major(&sent->shape), map = row_major, layout = wk_node_map(input);
    bool lies_so = wk_map_to_root(self->graph, exchange->operands[0], &sent->shape, &map) &&
                   wk_map_compose(&sent->shape, &map, &input->shape, &layout, &map) &&
                   wk_map_equal(&sent->shape, &map, &row_major);
    return lies_so ? root : WK_NO_VALUE;
}

static void extend(wk_buffer *buffer, int step) {
    buffer->first = (int)wk_min(buffer->first, step);
    buffer->last = (int)wk_max(buffer->last, step);
}

static void plan_buckets(planner *self) {
    const wk_timetable *table = self->table;
    home *sent = WK_NEW(self->arena, home, table->bucket_count),
         *received = WK_NEW(self->arena, home, table->bucket_count);
    for (int i = 0; i < table->bucket_count; i++) {
        const wk_bucket *bucket = &table->buckets[i];
        wk_transfer *transfer = &self->plan->transfers[i];
        *transfer = wk_transfer_of(table, i, self->device, self->program->groups, self->lasting);
        size_t block = wk_block_bytes(transfer), all = block * (size_t)transfer->group->count;
        received[i].buffer = add_buffer(self, wk_receives_from_each(transfer->kind) ? all : block,
                                        bucket->start, bucket->wait);
        wk_id input = sendable_input(self, bucket);
        if (transfer->kind == WK_all_reduce)
            sent[i] = received[i];
        else if (input != WK_NO_VALUE)
            sent[i] = self->homes[input];
        else
            sent[i].buffer =
                add_buffer(self, wk_sends_to_each(transfer->kind) ? all : block, bucket->start, bucket->wait);
        point_at(self, &transfer->send, &sent[i]);
        point_at(self, &transfer->receive, &received[i]);
    }
    for (wk_id id = self->graph->node_count; id-- > 0;) {
        const wk_node *node = &self->graph->nodes[id];
        const wk_node_timing *timing = &table->timings[id];
        if (!wk_is_exchange(node)) continue;
        int64_t kind = node->attributes[WK_EXCHANGE_KIND];
        wk_buffer *outbox = sent[timing->bucket].buffer, *inbox = received[timing->bucket].buffer;
        self->homes[id] = share_of(self, id, id, inbox, wk_receives_from_each(kind));
        extend(inbox, timing->last_use);
        if (!outbox) continue;
        self->outboxes[id] = share_of(self, id, node->operands[0], outbox, wk_sends_to_each(kind));
        extend(outbox, timing->step);
        add_product(self, timing->step, (product){NULL, node->operands[0], FOR_BUCKET, id});
    }
}

/* What the devices of a process share, the first of them writes. */
static void list_products(planner *self) {
    const wk_graph *graph = self->graph;
    bool *is_written = WK_NEW(self->arena, bool, graph->node_count);
    for (int i = graph->output_count; i-- > 0;) {
        wk_id value = graph->outputs[i].value;
        int step = self->table->output_steps[i];
        if (self->local > 0 && self->outputs[i].sharding == WK_REPLICATED) continue;
        add_product(self, step, (product){NULL, value, FOR_OUTPUT, i});
        is_written[value] |= step == self->table->timings[value].step;
    }
    for (wk_id id = graph->node_count; id-- > 0;) {
        const wk_node_timing *timing = &self->table->timings[id];
        if (timing->step != WK_NO_STEP && timing->last_use > timing->step && !is_written[id] &&
            !wk_is_exchange(&graph->nodes[id]))
            add_product(self, timing->step, (product){NULL, id, FOR_LATER, 0});
    }
}

static bool comes_from_outside(const planner *self, wk_id id, int step) {
    const wk_node *node = &self->graph->nodes[id];
    int own = self->table->timings[id].step;
    return node->op == WK_OP_input || wk_is_exchange(node) || (own != WK_NO_STEP && own != step);
}

static void visit(planner *self, wk_id id, int step, int *count) {
    if (self->visited[id] != step + 1) self->nodes[(*count)++] = id;
    self->visited[id] = step + 1;
}

static int compare_ids(const void *a, const void *b) { return *(const wk_id *)a - *(const wk_id *)b; }

/* Lists the nodes that the step's products need, in order, and returns their number. */
static int list_nodes(planner *self, int step) {
    int count = 0;
    for (const product *made = self->products[step]; made; made = made->next) {
        visit(self, made->value, step, &count);
        const wk_graph_output *output =
            made->purpose == FOR_OUTPUT ? &self->graph->outputs[made->number] : NULL;
        if (output && output->placement == WK_INTO_INPUT)
            visit(self, self->graph->inputs[output->input], step, &count);
    }
    for (int at = 0; at < count; at++) {
        const wk_node *node = &self->graph->nodes[self->nodes[at]];
        for (int i = 0; !comes_from_outside(self, self->nodes[at], step) && i < node->operand_count; i++)
            visit(self, node->operands[i], step, &count);
    }
    qsort(self->nodes, (size_t)count, sizeof(wk_id), compare_ids);
    return count;
}

/* Inputs come first, so that each one's name is its number. */
static wk_graph *copy_nodes(planner *self, int step, wk_subprogram *subprogram) {
    int count = list_nodes(self, step), inputs = 0;
    wk_graph *graph = wk_graph_in(self->arena);
    for (int i = 0; i < count; i++) inputs += comes_from_outside(self, self->nodes[i], step);
    subprogram->inputs = WK_NEW(self->lasting, wk_place, inputs);
    subprogram->origins = WK_NEW(self->lasting, wk_id, count);
    for (const wk_id *id = self->nodes; id < self->nodes + count; id++) {
        const wk_node *node = &self->graph->nodes[*id];
        if (!comes_from_outside(self, *id, step)) continue;
        point_at(self, &subprogram->inputs[graph->input_count], &self->homes[*id]);
        self->renamed[*id] =
            wk_graph_add_input(graph, node->dtype, &node->shape, self->homes[*id].layout.strides);
        /* Folding may fail, which a subprogram cannot; it only packs. */
        if (node->promise) graph->nodes[self->renamed[*id]].promise = WK_UNCHANGED;
    }
    for (const wk_id *id = self->nodes; id < self->nodes + count; id++) {
        if (comes_from_outside(self, *id, step)) continue;
        wk_id copy = self->renamed[*id] = wk_graph_import_from(graph, self->graph, *id, self->renamed);
        wk_node *node = &graph->nodes[copy];
        if (wk_may_fail(node)) subprogram->origins[copy] = self->whole->nodes[node->origin].origin;
        node->origin = copy;
    }
    return graph;
}

static wk_graph_output output_for(const planner *self, const product *made) {
    wk_graph_output output = {0};
    if (made->purpose == FOR_OUTPUT) output = self->graph->outputs[made->number];
    if (made->purpose == FOR_BUCKET)
        output =
            (wk_graph_output){.placement = WK_GIVEN_LAYOUT, .layout = self->outboxes[made->number].layout};
    if (output.placement == WK_INTO_INPUT) output.input = self->renamed[self->graph->inputs[output.input]];
    output.value = self->renamed[made->value];
    return output;
}

static void compile(planner *self, const wk_graph *graph, int step, wk_subprogram *subprogram) {
    wk_settings settings = self->settings;
    if (step != self->table->shared_commit) settings.target.threads = self->program->threads_each;
    int64_t start = wk_os_nanoseconds();
    wk_error error;
    bool is_new;
    wk_program_free(subprogram->program);
    if (wk_program_find_or_compile(graph, &settings, &subprogram->program, &is_new, &error) != WK_OK)
        wk_arena_escape(self->arena, &error);
    /* Devices mostly share their subprograms. */
    if (is_new || self->local == 0)
        self->program->program.subprogram_bytes += wk_program_bytes(subprogram->program);
    self->pipeline_ns += wk_os_nanoseconds() - start;
}

/* All shards of an output lie alike, as the first device chose. Returns whether that binds the subprogram to
 * a layout other than the one it has. */
static bool agree_on_layouts(planner *self, int step, wk_graph *graph, const wk_port *ports) {
    bool changes = false;
    wk_graph_output *output = graph->outputs;
    for (const product *made = self->products[step]; made; made = made->next, output++, ports++) {
        if (made->purpose != FOR_OUTPUT || self->graph->outputs[made->number].placement != WK_ANY_LAYOUT)
            continue;
        wk_port *whole = &self->outputs[made->number];
        if (self->local == 0)
            whole->layout = whole->sharding == WK_REPLICATED
                                ? ports->layout
                                : wk_map_dense_like(&whole->shape, &ports->layout);
        output->placement = WK_GIVEN_LAYOUT;
        output->layout = wk_shard_port(whole, self->device->number).layout;
        changes |= !wk_map_equal(&ports->shape, &ports->layout, &output->layout);
    }
    return changes;
}

static home house(planner *self, const product *made, int step, const wk_port *port) {
    if (made->purpose == FOR_BUCKET) return self->outboxes[made->number];
    home found = {.layout = port->layout};
    if (made->purpose == FOR_LATER)
        found.buffer = add_buffer(self, port->bytes, step, self->table->timings[made->value].last_use);
    else if (port->input >= 0)
        found = self->homes[self->graph->inputs[self->outputs[made->number].input]];
    else
        found.place = port_place(self, WK_IN_OUTPUT, made->number, &self->outputs[made->number]);
    if (self->table->timings[made->value].step == step) self->homes[made->value] = found;
    return found;
}

static void plan_subprogram(planner *self, int step) {
    wk_subprogram *subprogram = &self->plan->subprograms[step];
    wk_graph *graph = copy_nodes(self, step, subprogram);
    for (const product *made = self->products[step]; made; made = made->next) {
        wk_graph_output output = output_for(self, made);
        wk_graph_add_output(graph, &output);
    }
    compile(self, graph, step, subprogram);
    if (agree_on_layouts(self, step, graph, subprogram->program->signature.outputs))
        compile(self, graph, step, subprogram);

    subprogram->outputs = WK_NEW(self->lasting, wk_place, graph->output_count);
    int number = 0;
    for (const product *made = self->products[step]; made; made = made->next, number++) {
        home found = house(self, made, step, &subprogram->program->signature.outputs[number]);
        point_at(self, &subprogram->outputs[number], &found);
    }
    wk_relocate_later(&self->relocations, &subprogram->run_offset,
                      add_buffer(self, wk_run_bytes(subprogram->program), step, step), self->arena);
    self->plan->most_inputs = (int)wk_max(self->plan->most_inputs, graph->input_count);
    self->plan->most_outputs = (int)wk_max(self->plan->most_outputs, graph->output_count);
}

int64_t wk_plan_device(wk_partitioned *program, int local, const wk_timetable *table, const wk_device *device,
                       const wk_graph *whole, wk_port *outputs, const wk_settings *settings,
                       wk_arena *arena) {
    const wk_graph *graph = table->graph;
    int nodes = graph->node_count;
    planner self = {.program = program,
                    .plan = &program->plans[local],
                    .local = local,
                    .table = table,
                    .graph = graph,
                    .whole = whole,
                    .device = device,
                    .outputs = outputs,
                    .settings = *settings,
                    .arena = arena,
                    .lasting = &program->program.arena,
                    .homes = WK_NEW(arena, home, nodes),
                    .outboxes = WK_NEW(arena, home, nodes),
                    .products = WK_NEW(arena, product *, table->step_count),
                    .buffers =
                        WK_NEW(arena, wk_buffer *, nodes + 2 * table->bucket_count + table->step_count),
                    .visited = WK_NEW(arena, int, nodes),
                    .nodes = WK_NEW(arena, wk_id, nodes),
                    .renamed = WK_NEW(arena, wk_id, nodes)};
    self.plan->subprograms = WK_NEW(self.lasting, wk_subprogram, table->step_count);
    self.plan->transfers = WK_NEW(self.lasting, wk_transfer, table->bucket_count);
    for (int i = 0; i < graph->input_count; i++)
        self.homes[graph->inputs[i]] =
            (home){port_place(&self, WK_IN_INPUT, i, &program->program.signature.inputs[i]), NULL,
                   wk_node_map(&graph->nodes[graph->inputs[i]])};
    plan_buckets(&self);
    list_products(&self);
    for (int step = 0; step < table->step_count; step++)
        if (self.products[step]) plan_subprogram(&self, step);
    self.plan->bytes = wk_plan_memory(self.buffers, self.buffer_count, true, arena);
    wk_apply_relocations(self.relocations);
    return self.pipeline_ns;
}
