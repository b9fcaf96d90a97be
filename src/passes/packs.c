/* A kernel can read its weight as it lies, or packed, with the same bits. A pack pays where the caller
 * promises that the weight stays, and where one run uses it again and again, as a recurrent layer does. */
#include "base/numbers.h"
#include "passes/rewrite.h"
#include "passes/schedule.h"

enum { FEWEST_URGENT_USES = 4 };

/* One packed form of an input. */
typedef struct form {
    struct form *next;  /* of the same input */
    wk_id weight, pack; /* the view that it packs; and its node in the new graph, or 0 */
    int64_t format, bytes;
    int urgent_uses;
} form;

static bool is_same_view(const wk_schedule *schedule, wk_id a, wk_id b) {
    const wk_shape *shape = &schedule->graph->nodes[a].shape;
    return wk_shape_equal(shape, &schedule->graph->nodes[b].shape) &&
           wk_map_equal(shape, &schedule->layouts[a], &schedule->layouts[b]);
}

/* The form that the node would read, among its input's `forms`; or NULL. */
static form *note_use(const wk_schedule *schedule, const wk_node *node, form **forms, wk_arena *arena) {
    wk_kernel kernel = wk_kernel_of(schedule->graph, node, schedule->layouts);
    kernel.avoids_winograd = schedule->avoids_winograd;
    wk_packing packing = wk_family_of(schedule->backend, node->op)->packing(&kernel, schedule->target);
    if (!packing.bytes) return NULL;
    int64_t format = (int64_t)wk_hash(wk_hash(packing.format, node->op), schedule->target.isa);
    while (*forms &&
           ((*forms)->format != format || !is_same_view(schedule, (*forms)->weight, node->operands[1])))
        forms = &(*forms)->next;
    if (!*forms)
        *forms = WK_KEEP(arena, form,
                         {.weight = node->operands[1], .format = format, .bytes = (int64_t)packing.bytes});
    (*forms)->urgent_uses += packing.is_urgent;
    return *forms;
}

/* The input that the node's weight is a view of, or WK_NO_VALUE. */
static wk_id weight_input(const wk_schedule *schedule, const wk_node *node) {
    if (wk_node_class(node) != WK_KERNEL || node->operand_count < 2) return WK_NO_VALUE;
    wk_id root = wk_root(schedule->graph, node->operands[1]);
    bool packs =
        schedule->graph->nodes[root].op == WK_OP_input && wk_family_of(schedule->backend, node->op)->packing;
    return packs ? root : WK_NO_VALUE;
}

/* By node; NULL if no node has one. */
static form **choose_forms(const wk_schedule *schedule, wk_arena *arena) {
    const wk_graph *graph = schedule->graph;
    int count = graph->node_count, *uses = WK_NEW(arena, int, count);
    form **chosen = WK_NEW(arena, form *, count), **by_input = WK_NEW(arena, form *, count);
    bool has_any = false;
    for (wk_id id = 0; id < count; id++) {
        wk_id input = weight_input(schedule, &graph->nodes[id]);
        if (input != WK_NO_VALUE) uses[input]++;
    }
    for (wk_id id = 0; id < count; id++) {
        wk_id input = weight_input(schedule, &graph->nodes[id]);
        if (input != WK_NO_VALUE && (graph->nodes[input].promise || uses[input] >= FEWEST_URGENT_USES))
            chosen[id] = note_use(schedule, &graph->nodes[id], &by_input[input], arena);
    }
    for (wk_id id = 0; id < count; id++) {
        if (chosen[id] && !graph->nodes[wk_root(graph, chosen[id]->weight)].promise &&
            chosen[id]->urgent_uses < FEWEST_URGENT_USES)
            chosen[id] = NULL;
        has_any |= chosen[id] != NULL;
    }
    return has_any ? chosen : NULL;
}

void wk_pack_weights(wk_schedule *schedule, wk_arena *arena) {
    const wk_graph *graph = schedule->graph;
    form **chosen = choose_forms(schedule, arena);
    if (!chosen) return;
    int most = graph->node_count;
    for (wk_id id = 0; id < graph->node_count; id++) most += chosen[id] != NULL;
    wk_map *layouts = WK_NEW(arena, wk_map, most);
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++) {
        form *wanted = chosen[id];
        if (wanted && !wanted->pack) {
            int64_t attributes[] = {wanted->format, wanted->bytes, wanted->urgent_uses >= FEWEST_URGENT_USES};
            wanted->pack = wk_graph_add(rewrite.to, WK_OP_pack, 1, &rewrite.renamed[wanted->weight],
                                        WK_PACK_ATTRIBUTES, attributes);
            layouts[wanted->pack] = schedule->layouts[wanted->weight];
        }
        wk_id kept = wk_rewrite_keep(&rewrite, id);
        layouts[kept] = schedule->layouts[id];
        if (wanted) rewrite.to->nodes[kept].operands[1] = wanted->pack;
    }
    schedule->graph = wk_rewrite_finish(&rewrite);
    schedule->layouts = layouts;
}
