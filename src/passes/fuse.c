/* One backward sweep. An element-wise node sinks into the first loop that uses it, which runs before all its
 * other users, so no cycle can form and nothing is computed twice. A node that cannot, joins a later loop
 * over the same data if that runs in time; this is how sums share a pass. Equal parts of a concatenation
 * share a loop too. Any other node starts one.
 *
 * A gather of single elements joins the loop that uses it; one of whole rows stays a kernel. */
#include "passes/rewrite.h"
#include "passes/schedule.h"

/* Bounds a loop's live tiles, and the quadratic work of building it. */
enum { MAX_LOOP_NODES = 192 };
/* Each kernel's result waits in memory for the loop that reads it, so a long running total is cut up. */
enum { MAX_KERNEL_RESULTS = 8 };

/* What the users that are placed so far want from a value. */
typedef struct {
    wk_id task;       /* the first to run among them, or WK_NO_VALUE */
    wk_map map;       /* how that task reads it... */
    bool needs_array; /* ...unless it reads it in several ways, or as only memory can be read */
    bool escapes;     /* another task, or an output, needs it too */
    wk_id overwriter; /* the node that would like to take its memory, or WK_NO_VALUE */
} demand;

typedef struct {
    wk_shape space;
    unsigned reduced;
    int size;
    int kernel_results; /* those that it is the last to read */
} cluster;

typedef struct {
    const wk_backend *backend;
    const wk_graph *graph;
    const wk_map *layouts;
    wk_membership *members;
    demand *demands;
    cluster *clusters;
    wk_id *families;     /* union-find: nodes that are linked by whole arrays */
    wk_id *family_loops; /* by family: its first loop to run among those made so far */
    wk_id *next_parts;   /* for an update that a concatenation's next one goes on from: that one; else 0 */
} fuser;

static bool is_loop_node(const wk_node *node) {
    return wk_node_class(node) == WK_POINTWISE || wk_node_class(node) == WK_REDUCTION ||
           node->op == WK_OP_update;
}

static wk_id find(wk_id *families, wk_id id) {
    while (families[id] != id) id = families[id] = families[families[id]];
    return id;
}

/* A reduction belongs with its operand, not with the users of its result. */
static wk_id family_of(fuser *self, wk_id id) {
    const wk_node *node = &self->graph->nodes[id];
    return find(self->families,
                wk_node_class(node) == WK_REDUCTION ? wk_root(self->graph, node->operands[0]) : id);
}

static void find_families(fuser *self) {
    const wk_graph *graph = self->graph;
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        self->families[id] = id;
        if (!is_loop_node(node) || node->op == WK_OP_update) continue;
        wk_shape space = wk_node_space(graph, node);
        for (int i = 0; i < node->operand_count; i++) {
            wk_id root = wk_root(graph, node->operands[i]);
            if (graph->nodes[root].op != WK_OP_constant &&
                wk_shape_count(&graph->nodes[root].shape) == wk_shape_count(&space))
                self->families[find(self->families, root)] = family_of(self, id);
        }
    }
}

/* `map` is NULL where only an array will do. */
static void add_demand(fuser *self, wk_id value, wk_id by, const wk_map *map) {
    demand *wanted = &self->demands[value];
    if (wanted->task == WK_NO_VALUE && wk_node_class(&self->graph->nodes[value]) == WK_KERNEL)
        self->clusters[by].kernel_results++;
    if (wanted->task == by) {
        wanted->needs_array |= !map || !wk_map_equal(&self->clusters[by].space, map, &wanted->map);
        return;
    }
    wanted->escapes |= wanted->task != WK_NO_VALUE;
    if (wanted->task != WK_NO_VALUE && wanted->task < by) return;
    wanted->task = by;
    wanted->needs_array = !map;
    if (map) wanted->map = *map;
}

static void place(fuser *self, wk_id id, wk_id into, const wk_map *map, bool stored) {
    const wk_node *node = &self->graph->nodes[id];
    cluster *host = &self->clusters[into];
    self->members[id] = (wk_membership){into, stored, *map};
    host->size++;
    if (wk_node_class(node) == WK_REDUCTION) host->reduced = (unsigned)node->attributes[0];
    for (int i = 0; i < node->operand_count; i++) {
        wk_map read;
        bool fusable = (is_loop_node(node) || into != id) &&
                       !(i == 0 && (wk_has_base(node) || node->op == WK_OP_gather)) &&
                       wk_operand_map(self->graph, node, i, &host->space, map, &read) &&
                       wk_map_to_root(self->graph, node->operands[i], &host->space, &read);
        add_demand(self, wk_root(self->graph, node->operands[i]), into, fusable ? &read : NULL);
    }
}

/* Whether running the node in `into` would keep an operand alive past the node that would overwrite it. */
static bool delays_a_read(const fuser *self, wk_id id, wk_id into) {
    const wk_node *node = &self->graph->nodes[id];
    for (int i = 0; i < node->operand_count; i++) {
        wk_id overwriter = self->demands[wk_root(self->graph, node->operands[i])].overwriter;
        if (overwriter > id && self->members[overwriter].task < into) return true;
    }
    return false;
}

static bool has_room(const fuser *self, wk_id id, wk_id into) {
    const cluster *host = &self->clusters[into];
    return host->size < MAX_LOOP_NODES && host->kernel_results < MAX_KERNEL_RESULTS &&
           !delays_a_read(self, id, into);
}

/* Whether a loop that visits the node through `map` could load its operands, were they in memory. */
static bool can_load_operands(const fuser *self, const wk_node *node, const wk_shape *space,
                              const wk_map *map) {
    bool gathers = node->op == WK_OP_gather;
    wk_map read = gathers ? wk_node_map(node) : (wk_map){0};
    if (gathers && !wk_map_compose(space, map, &node->shape, &read, &read)) return false;
    for (int i = gathers; i < node->operand_count; i++) {
        wk_id operand = node->operands[i];
        if (!wk_operand_map(self->graph, node, i, space, map, &read) ||
            !wk_map_compose(space, &read, &self->graph->nodes[operand].shape, &self->layouts[operand], &read))
            return false;
    }
    return true;
}

static bool is_cheap(const wk_node *node) {
    return wk_node_class(node) == WK_POINTWISE &&
           (node->op == WK_OP_sqrt || !(wk_ops[node->op].flags & WK_COSTLY));
}

static bool sink_into_user(fuser *self, wk_id id) {
    const wk_node *node = &self->graph->nodes[id];
    const demand *wanted = &self->demands[id];
    if (wanted->task == WK_NO_VALUE || wanted->needs_array || !has_room(self, id, wanted->task)) return false;
    /* A loop reports the faults of one node. */
    if (node->op == WK_OP_gather && self->graph->nodes[wanted->task].op == WK_OP_require) return false;
    const wk_shape *space = &self->clusters[wanted->task].space;
    int64_t count = wk_shape_count(&node->shape), visits = wk_shape_count(space);
    wk_map store;
    bool fits =
        wanted->escapes
            ? visits == count && wk_map_is_dense(space, &wanted->map) &&
                  wk_map_compose(space, &wanted->map, &node->shape, &self->layouts[id], &store)
            : visits <= count || count == 1 || (self->backend->repeats_broadcast_ops && is_cheap(node));
    if (!fits || !can_load_operands(self, node, space, &wanted->map)) return false;
    place(self, id, wanted->task, &wanted->map, wanted->escapes);
    return true;
}

/* A gather of single elements. One of whole rows is faster as the kernel's copies. */
static bool gathers_elements(const wk_graph *graph, const wk_node *node) {
    if (node->op != WK_OP_gather) return false;
    int64_t table = wk_shape_count(&graph->nodes[node->operands[0]].shape);
    return table > 0 && table <= INT32_MAX &&
           wk_shape_count(&graph->nodes[node->operands[1]].shape) == wk_shape_count(&node->shape);
}

static bool join_next_part(fuser *self, wk_id id, const wk_shape *space) {
    if (!self->next_parts[id]) return false;
    wk_id into = self->members[self->next_parts[id]].task;
    if (!wk_shape_equal(space, &self->clusters[into].space) || !has_room(self, id, into)) return false;
    wk_map identity = wk_map_row_major(space);
    place(self, id, into, &identity, true);
    return true;
}

static bool join_sibling(fuser *self, wk_id id, const wk_shape *space) {
    const wk_node *node = &self->graph->nodes[id];
    wk_id deadline = self->demands[id].task == WK_NO_VALUE ? self->graph->node_count : self->demands[id].task;
    wk_id sibling = self->family_loops[family_of(self, id)];
    /* Only the family's next loop is tried: beyond it, the data has left the cache. */
    if (sibling == WK_NO_VALUE || sibling >= deadline) return false;
    const cluster *host = &self->clusters[sibling];
    bool clashes =
        wk_node_class(node) == WK_REDUCTION && host->reduced && host->reduced != node->attributes[0];
    if (clashes || !wk_shape_equal(space, &host->space) || !has_room(self, id, sibling)) return false;
    wk_map identity = wk_map_row_major(space);
    place(self, id, sibling, &identity, true);
    return true;
}

static void start_task(fuser *self, wk_id id, const wk_shape *space) {
    const wk_node *node = &self->graph->nodes[id];
    wk_map identity = wk_map_row_major(space);
    self->clusters[id].space = *space;
    if (is_loop_node(node) && node->op != WK_OP_update) self->family_loops[family_of(self, id)] = id;
    bool is_read = self->demands[id].task != WK_NO_VALUE || self->demands[id].escapes;
    place(self, id, id, &identity, is_read || (node->op != WK_OP_require && wk_result_count(node->op) == 1));
}

static void note_overwriters(fuser *self) {
    const wk_graph *graph = self->graph;
    for (const wk_graph_output *output = graph->outputs; output < graph->outputs + graph->output_count;
         output++) {
        wk_id root = wk_root(graph, output->value);
        self->demands[root].escapes = true;
        if (output->placement == WK_INTO_INPUT && wk_node_class(&graph->nodes[root]) != WK_SOURCE)
            self->demands[graph->inputs[output->input]].overwriter = root;
    }
    for (wk_id id = 0; id < graph->node_count; id++)
        if (wk_has_base(&graph->nodes[id]))
            self->demands[wk_root(graph, graph->nodes[id].operands[0])].overwriter = id;
}

/* Links the updates that fill a fresh value in order along one dimension, and that only the next one uses. */
static void link_parts(fuser *self, wk_arena *arena) {
    const wk_graph *graph = self->graph;
    const int *uses = wk_count_uses(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++) {
        int dimension, earlier_dimension;
        int64_t start, earlier_start;
        if (!wk_is_slab(graph, &graph->nodes[id], &dimension, &start)) continue;
        wk_id base = graph->nodes[id].operands[0];
        const wk_node *earlier = &graph->nodes[base];
        if (uses[base] != 1 || !wk_is_slab(graph, earlier, &earlier_dimension, &earlier_start)) continue;
        bool is_fresh = graph->nodes[earlier->operands[0]].op == WK_OP_undefined ||
                        self->next_parts[earlier->operands[0]];
        if (is_fresh && dimension == earlier_dimension &&
            start >= earlier_start + graph->nodes[earlier->operands[1]].shape.sizes[dimension])
            self->next_parts[base] = id;
    }
}

static bool joins_a_loop(fuser *self, wk_id id, const wk_shape *space) {
    const wk_node *node = &self->graph->nodes[id];
    if (node->op == WK_OP_update) return join_next_part(self, id, space);
    if (gathers_elements(self->graph, node)) return sink_into_user(self, id);
    /* A check stays where it is, ahead of the writes to inputs, and sees all of its elements. */
    if (!is_loop_node(node) || node->op == WK_OP_require) return false;
    return (wk_node_class(node) == WK_POINTWISE && sink_into_user(self, id)) || join_sibling(self, id, space);
}

const wk_membership *wk_fuse(const wk_schedule *schedule, bool fuses, wk_arena *arena) {
    const wk_graph *graph = schedule->graph;
    int count = graph->node_count;
    fuser self = {schedule->backend,
                  graph,
                  schedule->layouts,
                  WK_NEW(arena, wk_membership, count),
                  WK_NEW(arena, demand, count),
                  WK_NEW(arena, cluster, count),
                  WK_NEW(arena, wk_id, count),
                  WK_NEW(arena, wk_id, count),
                  WK_NEW(arena, wk_id, count)};
    for (wk_id id = 0; id < count; id++)
        self.members[id].task = self.demands[id].task = self.demands[id].overwriter = self.family_loops[id] =
            WK_NO_VALUE;
    find_families(&self);
    note_overwriters(&self);
    link_parts(&self, arena);
    for (wk_id id = count; id-- > 0;) {
        const wk_node *node = &graph->nodes[id];
        if (wk_node_class(node) == WK_SOURCE || wk_node_class(node) == WK_VIEW || node->op == WK_OP_pack)
            continue;
        if (node->op == WK_OP_result) {
            self.members[id] = (wk_membership){.task = node->operands[0], .stored = true};
            continue;
        }
        wk_shape space = wk_node_space(graph, node);
        if (!fuses || !joins_a_loop(&self, id, &space)) start_task(&self, id, &space);
    }
    return self.members;
}
