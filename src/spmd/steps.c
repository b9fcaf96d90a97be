/* Nodes keep their order, with these exceptions.
 *
 * What comes from the inputs without a kernel waits for its first user. An exchange of such a value, a weight
 * say, starts when the one before it arrives. An exchange that no kernel waits for, such as a gradient's,
 * starts when its bucket is full, and its users move to the end. Any other starts before the next kernel.
 * Each is waited for at its first use.
 *
 * A bucket holds 1/16 of all such bytes, from 32 KiB to 4 MiB, or 4 MiB for all-reduces. A value of 1 MiB or
 * more shares only an all-reduce, which needs no copy. A gathered weight is dropped once four kernels have
 * run without it. At most two reduce-scatters stay under way, because each holds whole gradients. */
#include "spmd/steps.h"
#include "base/numbers.h"
#include <limits.h>

enum {
    LARGEST_BUCKET = 4 << 20,
    /* Buckets that hold whole weights or gradients are kept to a small share of all, down to a size at which
     * latency would rule. */
    SHARES_OF_ALL = 16,
    SMALLEST_BUCKET = 32 << 10,
    /* Sharing a bucket costs a value up to two copies, except in an all-reduce. */
    LARGEST_COPIED = 1 << 20,
    MOST_SCATTERS_UNDER_WAY = 2,
};

typedef enum { URGENT, PREFETCHED, DEFERRED, PACE_COUNT } pace;

typedef struct {
    wk_id root;
    bool floats; /* comes from the inputs without a kernel or an exchange */
    bool feeds_kernel;
    bool feeds_write, has_earlier_user;
    int level; /* the deferred exchanges on the longest path to it */
    int first_use;
    wk_id next_in_bucket;
} traits;

typedef struct {
    pace pace;
    int64_t bytes;
    wk_id last;
} filling;

typedef struct {
    const wk_graph *graph;
    const wk_grid *grid;
    wk_timetable table;
    traits *traits;
    filling *fillings;     /* by bucket */
    int *open, open_count; /* the buckets that can take more */
    int *scatters, scatters_started, scatters_ended;
    int prefetched_count, next_prefetch; /* these buckets come first */
    int64_t limits[PACE_COUNT][WK_COLLECTIVE_COUNT];
    int current; /* the subprogram that nodes join, or WK_NO_STEP */
} scheduler;

/* The elements of one of an exchange's blocks. */
static int64_t block_count(const wk_graph *graph, wk_id exchange) {
    const wk_node *node = &graph->nodes[exchange];
    bool has_many = wk_receives_from_each(node->attributes[WK_EXCHANGE_KIND]);
    return has_many ? node->shape.sizes[1] : wk_shape_count(&node->shape);
}

static const wk_node *node_of(const scheduler *self, wk_id id) { return &self->graph->nodes[id]; }
static int64_t kind_of(const scheduler *self, wk_id id) {
    return node_of(self, id)->attributes[WK_EXCHANGE_KIND];
}
static bool is_kernel(const wk_node *node) {
    return wk_node_class(node) == WK_KERNEL && !wk_is_exchange(node);
}

/* Whether the node only works out what is written over inputs. */
static bool sinks(const scheduler *self, wk_id id) {
    wk_op_class class = wk_node_class(node_of(self, id));
    return class != WK_KERNEL && class != WK_REDUCTION && !wk_may_fail(node_of(self, id)) &&
           self->traits[id].feeds_write && !self->traits[id].has_earlier_user;
}

static bool needs_step(const scheduler *self, wk_id id) {
    wk_op_class class = wk_node_class(node_of(self, id));
    return class != WK_SOURCE && class != WK_VIEW && !sinks(self, id);
}

static pace pace_of(const scheduler *self, wk_id exchange) {
    if (!self->traits[exchange].feeds_kernel) return DEFERRED;
    return self->traits[node_of(self, exchange)->operands[0]].floats ? PREFETCHED : URGENT;
}

static void look_at_users(scheduler *self) {
    const wk_graph *graph = self->graph;
    for (int i = 0; i < graph->output_count; i++)
        self->traits[graph->outputs[i].value].feeds_write |= graph->outputs[i].placement == WK_INTO_INPUT;
    for (wk_id id = graph->node_count; id-- > 0;) {
        const wk_node *node = node_of(self, id);
        for (int i = 0; i < node->operand_count; i++) {
            traits *operand = &self->traits[node->operands[i]];
            operand->feeds_kernel |= is_kernel(node) || self->traits[id].feeds_kernel;
            *(sinks(self, id) ? &operand->feeds_write : &operand->has_earlier_user) = true;
        }
    }
}

static void look_at_operands(scheduler *self) {
    for (wk_id id = 0; id < self->graph->node_count; id++) {
        const wk_node *node = node_of(self, id);
        traits *own = &self->traits[id];
        own->root = node->op == WK_OP_view ? self->traits[node->operands[0]].root : id;
        own->floats = wk_node_class(node) != WK_KERNEL;
        own->first_use = INT_MAX;
        for (const wk_id *operand = node->operands; operand < node->operands + node->operand_count;
             operand++) {
            bool is_deferred = wk_is_exchange(node_of(self, *operand)) && pace_of(self, *operand) == DEFERRED;
            own->floats &= self->traits[*operand].floats;
            own->level = (int)wk_max(own->level, self->traits[*operand].level + is_deferred);
        }
    }
}

/* Of the larger of its two buffers. */
static int64_t exchange_bytes(const scheduler *self, wk_id id) {
    const wk_node *node = node_of(self, id);
    int64_t members = wk_grid_parts(self->grid, (unsigned)node->attributes[WK_EXCHANGE_AXES]);
    return block_count(self->graph, id) * wk_dtype_size(node->dtype) *
           (kind_of(self, id) == WK_all_reduce ? 1 : members);
}

static void set_limits(scheduler *self) {
    for (wk_id id = 0; id < self->graph->node_count; id++)
        if (wk_is_exchange(node_of(self, id)))
            self->limits[pace_of(self, id)][kind_of(self, id)] += exchange_bytes(self, id);
    for (int at = 0; at < PACE_COUNT; at++) {
        int64_t *limits = self->limits[at];
        for (int kind = 0; kind < WK_COLLECTIVE_COUNT; kind++)
            limits[kind] = wk_min(wk_max(limits[kind] / SHARES_OF_ALL, SMALLEST_BUCKET), LARGEST_BUCKET);
        limits[WK_all_reduce] = LARGEST_BUCKET;
        limits[WK_permute] = 0; /* each has its own partners */
    }
}

static int add_step(scheduler *self, wk_action_kind kind, int bucket) {
    int step = self->table.step_count++;
    self->table.steps[step] = (wk_action){kind, bucket};
    self->current = kind == WK_COMPUTE ? step : WK_NO_STEP;
    return step;
}

static int current_subprogram(scheduler *self) {
    return self->current != WK_NO_STEP ? self->current : add_step(self, WK_COMPUTE, 0);
}

static void close_bucket(scheduler *self, int bucket) {
    int kept = 0;
    for (int i = 0; i < self->open_count; i++)
        if (self->open[i] != bucket) self->open[kept++] = self->open[i];
    self->open_count = kept;
}

static bool can_join(const scheduler *self, wk_id id, int bucket) {
    wk_id first = self->table.buckets[bucket].first;
    const wk_node *a = node_of(self, id), *b = node_of(self, first);
    return self->fillings[bucket].pace == pace_of(self, id) && a->dtype == b->dtype &&
           kind_of(self, id) == kind_of(self, first) &&
           a->attributes[WK_EXCHANGE_AXES] == b->attributes[WK_EXCHANGE_AXES];
}

/* Returns whether the bucket is then full. A large exchange gets one to itself. */
static bool join_bucket(scheduler *self, wk_id id) {
    int64_t bytes = exchange_bytes(self, id), limit = self->limits[pace_of(self, id)][kind_of(self, id)];
    if (bytes >= LARGEST_COPIED && kind_of(self, id) != WK_all_reduce) limit = 0;
    int at = bytes < limit ? 0 : self->open_count;
    while (at < self->open_count && !can_join(self, id, self->open[at])) at++;
    if (at == self->open_count) {
        int fresh = self->open[self->open_count++] = self->table.bucket_count++;
        self->table.buckets[fresh] = (wk_bucket){id, 0, 0, WK_NO_STEP, WK_NO_STEP};
        self->fillings[fresh] = (filling){pace_of(self, id), 0, WK_NO_VALUE};
    }
    int number = self->table.timings[id].bucket = self->open[at];
    wk_bucket *bucket = &self->table.buckets[number];
    filling *contents = &self->fillings[number];
    self->table.timings[id].offset = bucket->count;
    bucket->count += block_count(self->graph, id);
    bucket->exchange_count++;
    self->traits[id].next_in_bucket = contents->last;
    contents->last = id;
    contents->bytes += bytes;
    if (contents->bytes >= limit) close_bucket(self, number);
    return contents->bytes >= limit;
}

static void end(scheduler *self, int bucket) {
    if (self->table.buckets[bucket].wait == WK_NO_STEP)
        self->table.buckets[bucket].wait = add_step(self, WK_WAIT, bucket);
}

static void start(scheduler *self, int bucket) {
    close_bucket(self, bucket);
    self->table.buckets[bucket].start = add_step(self, WK_START, bucket);
    if (kind_of(self, self->table.buckets[bucket].first) != WK_reduce_scatter) return;
    /* Its buffer holds whole gradients until it ends. */
    self->scatters[self->scatters_started++] = bucket;
    if (self->scatters_started - self->scatters_ended > MOST_SCATTERS_UNDER_WAY)
        end(self, self->scatters[self->scatters_ended++]);
}

static void start_open_buckets(scheduler *self, pace wanted) {
    for (int at = 0; at < self->open_count;) {
        if (self->fillings[self->open[at]].pace == wanted)
            start(self, self->open[at]);
        else
            at++;
    }
}

/* Returns whether the prefetched bucket has yet to start; it is then filled in the current subprogram. */
static bool fill_in_time(scheduler *self, int bucket) {
    if (bucket == self->prefetched_count || self->table.buckets[bucket].start != WK_NO_STEP) return false;
    for (wk_id id = self->fillings[bucket].last; id != WK_NO_VALUE; id = self->traits[id].next_in_bucket)
        self->table.timings[id].step = current_subprogram(self);
    return true;
}

static void prefetch(scheduler *self, int needed) {
    while (self->next_prefetch < self->prefetched_count &&
           (self->next_prefetch == needed || self->table.buckets[self->next_prefetch].start != WK_NO_STEP))
        self->next_prefetch++;
    bool is_late = fill_in_time(self, needed), has_next = fill_in_time(self, self->next_prefetch);
    if (is_late) start(self, needed);
    if (has_next) start(self, self->next_prefetch);
}

static void await(scheduler *self, int bucket) {
    if (self->table.buckets[bucket].wait != WK_NO_STEP) return;
    if (self->fillings[bucket].pace == PREFETCHED)
        prefetch(self, bucket);
    else if (self->table.buckets[bucket].start == WK_NO_STEP)
        start_open_buckets(self, self->fillings[bucket].pace);
    end(self, bucket);
}

/* The exchange that operand `i` is, or is a view of; else WK_NO_VALUE. */
static wk_id exchange_under(const scheduler *self, const wk_node *node, int i) {
    wk_id root = self->traits[node->operands[i]].root;
    return wk_is_exchange(node_of(self, root)) ? root : WK_NO_VALUE;
}

static void place(scheduler *self, wk_id id) {
    const wk_node *node = node_of(self, id);
    if (node->op == WK_OP_result) {
        self->table.timings[id].step = self->table.timings[node->operands[0]].step;
        return;
    }
    if (is_kernel(node)) start_open_buckets(self, URGENT);
    for (int i = 0; i < node->operand_count; i++) {
        wk_id exchange = exchange_under(self, node, i);
        if (exchange != WK_NO_VALUE) await(self, self->table.timings[exchange].bucket);
    }
    self->table.timings[id].step = current_subprogram(self);
    if (wk_is_exchange(node) && join_bucket(self, id)) start(self, self->table.timings[id].bucket);
}

/* The nodes that take their turn, by level and then as they came. */
static wk_id *list_in_order(const scheduler *self, int *count, wk_arena *arena) {
    int nodes = self->graph->node_count, *starts = WK_NEW(arena, int, nodes + 1);
    wk_id *listed = WK_NEW(arena, wk_id, nodes), *sorted = WK_NEW(arena, wk_id, nodes);
    *count = 0;
    for (wk_id id = 0; id < nodes; id++) {
        if (!needs_step(self, id) || self->traits[id].floats) continue;
        if (wk_is_exchange(node_of(self, id)) && pace_of(self, id) == PREFETCHED) continue;
        listed[(*count)++] = id;
        starts[self->traits[id].level + 1]++;
    }
    for (int level = 0; level < nodes; level++) starts[level + 1] += starts[level];
    for (int i = 0; i < *count; i++) sorted[starts[self->traits[listed[i]].level]++] = listed[i];
    return sorted;
}

static void bucket_prefetches(scheduler *self, const wk_id *order, int count) {
    for (const wk_id *id = order; id < order + count; id++) {
        for (int i = 0; i < node_of(self, *id)->operand_count; i++) {
            wk_id exchange = exchange_under(self, node_of(self, *id), i);
            if (exchange != WK_NO_VALUE && pace_of(self, exchange) == PREFETCHED &&
                self->table.timings[exchange].bucket < 0)
                join_bucket(self, exchange);
        }
    }
    self->open_count = 0;
    self->prefetched_count = self->table.bucket_count;
}

static void take_turns(scheduler *self, wk_arena *arena) {
    int count;
    const wk_id *order = list_in_order(self, &count, arena);
    bucket_prefetches(self, order, count);
    for (int i = 0; i < count; i++) {
        if (i && self->traits[order[i]].level > self->traits[order[i - 1]].level)
            start_open_buckets(self, DEFERRED);
        place(self, order[i]);
    }
    start_open_buckets(self, DEFERRED);
    for (int bucket = 0; bucket < self->table.bucket_count; bucket++) await(self, bucket);
}

static void place_floating_nodes(scheduler *self, int last_subprogram) {
    for (wk_id id = self->graph->node_count; id-- > 0;) {
        const wk_node *node = node_of(self, id);
        int *step = &self->table.timings[id].step,
            first_use = (int)wk_min(self->traits[id].first_use, last_subprogram);
        /* Indices are small, and the sooner their checks are over, the sooner inputs can be written. */
        if (wk_may_fail(node) && node->dtype == WK_I64) first_use = 0;
        if (self->traits[id].floats && needs_step(self, id)) *step = first_use;
        if (wk_may_fail(node)) self->table.last_check = (int)wk_max(self->table.last_check, *step);
        for (int i = 0; i < node->operand_count; i++) {
            int *use = &self->traits[node->operands[i]].first_use;
            *use = (int)wk_min(*use, *step != WK_NO_STEP ? *step : first_use);
        }
    }
}

static void place_outputs(scheduler *self, const wk_writing *writings) {
    wk_timetable *table = &self->table;
    for (int i = 0; i < self->graph->output_count; i++) {
        const wk_graph_output *output = &self->graph->outputs[i];
        wk_id root = self->traits[output->value].root;
        int step = table->timings[root].step;
        if (output->placement == WK_INTO_INPUT || step == WK_NO_STEP || wk_is_exchange(node_of(self, root))) {
            if (writings[i] == WK_SHARED && table->shared_commit == WK_NO_STEP)
                table->shared_commit = add_step(self, WK_COMPUTE, 0);
            step = writings[i] == WK_SHARED ? table->shared_commit : table->commit;
        }
        table->output_steps[i] = step;
        table->timings[output->value].last_use = (int)wk_max(table->timings[output->value].last_use, step);
    }
}

static void find_last_uses(scheduler *self) {
    wk_node_timing *timings = self->table.timings;
    for (wk_id id = self->graph->node_count; id-- > 0;) {
        const wk_node *node = node_of(self, id);
        int step = timings[id].step != WK_NO_STEP ? timings[id].step : timings[id].last_use;
        /* An input may be sent as it lies. */
        if (wk_is_exchange(node) && node_of(self, self->traits[node->operands[0]].root)->op == WK_OP_input)
            step = self->table.buckets[timings[id].bucket].wait;
        for (int i = 0; i < node->operand_count; i++)
            timings[node->operands[i]].last_use = (int)wk_max(timings[node->operands[i]].last_use, step);
    }
}

/* A value that kernels go on to read, such as a cache of keys, would otherwise be copied there and back. */
static void write_in_place(scheduler *self, const wk_writing *writings) {
    wk_timetable *table = &self->table;
    for (int i = 0; i < self->graph->output_count; i++) {
        const wk_graph_output *output = &self->graph->outputs[i];
        if (output->placement != WK_INTO_INPUT || writings[i] != WK_AFTER_CHECKS) continue;
        wk_id root = self->traits[output->value].root;
        int step = table->timings[root].step;
        if (step > table->last_check && !wk_is_exchange(node_of(self, root)) &&
            table->timings[self->graph->inputs[output->input]].last_use <= step)
            table->output_steps[i] = step;
    }
}

wk_timetable wk_order_steps(const wk_graph *graph, const wk_grid *grid, const wk_writing *writings,
                            wk_arena *arena) {
    int exchanges = 0;
    for (wk_id id = 0; id < graph->node_count; id++) exchanges += wk_is_exchange(&graph->nodes[id]);
    scheduler self = {.graph = graph,
                      .grid = grid,
                      .table = {.graph = graph,
                                .steps = WK_NEW(arena, wk_action, 4 * exchanges + 3),
                                .buckets = WK_NEW(arena, wk_bucket, exchanges),
                                .timings = WK_NEW(arena, wk_node_timing, graph->node_count),
                                .output_steps = WK_NEW(arena, int, graph->output_count),
                                .last_check = WK_NO_STEP,
                                .shared_commit = WK_NO_STEP},
                      .traits = WK_NEW(arena, traits, graph->node_count),
                      .fillings = WK_NEW(arena, filling, exchanges),
                      .open = WK_NEW(arena, int, exchanges),
                      .scatters = WK_NEW(arena, int, exchanges),
                      .current = WK_NO_STEP};
    for (wk_id id = 0; id < graph->node_count; id++)
        self.table.timings[id] = (wk_node_timing){WK_NO_STEP, WK_NO_STEP, -1, 0};
    look_at_users(&self);
    look_at_operands(&self);
    set_limits(&self);
    take_turns(&self, arena);
    int last_subprogram = current_subprogram(&self);
    place_floating_nodes(&self, last_subprogram);
    self.table.commit =
        self.table.last_check == last_subprogram ? add_step(&self, WK_COMPUTE, 0) : last_subprogram;
    place_outputs(&self, writings);
    find_last_uses(&self);
    write_in_place(&self, writings);
    return self.table;
}
