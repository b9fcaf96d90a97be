/* A kernel can read its weight as it lies, or packed, with the same bits. A pack pays where the caller
 * promises that the weight stays, and where one run uses it again and again, as a recurrent layer does. A
 * kernel for quantized weights requires one. */
#include "base/numbers.h"
#include "passes/rewrite.h"
#include "passes/schedule.h"

enum { FEWEST_URGENT_USES = 4 };

/* One packed form of a value. */
typedef struct form {
    struct form *next;  /* of the same value */
    wk_id weight, pack; /* the view that it packs; and its node in the new graph, or 0 */
    int64_t format, bytes;
    int urgent_uses;
    bool is_required;
} form;

static bool is_same_view(const wk_schedule *schedule, wk_id a, wk_id b) {
    const wk_shape *shape = &schedule->graph->nodes[a].shape;
    return wk_shape_equal(shape, &schedule->graph->nodes[b].shape) &&
           wk_map_equal(shape, &schedule->layouts[a], &schedule->layouts[b]);
}

/* The form that the node would read, among its root's `forms`; or NULL. */
static form *note_use(const wk_schedule *schedule, const wk_node *node, form **forms, wk_arena *arena) {
    wk_kernel kernel = wk_kernel_of(schedule->graph, node, schedule->layouts);
    kernel.avoids_winograd = schedule->avoids_winograd;
    wk_packing packing = wk_family_of(schedule->backend, node->op)->packing(&kernel, schedule->target);
    if (!packing.bytes) return NULL;
    int64_t format = (int64_t)packing.format;
    if (packing.need != WK_PACK_REQUIRED)
        format = (int64_t)wk_hash(wk_hash(packing.format, node->op), schedule->target.isa);
    while (*forms &&
           ((*forms)->format != format || !is_same_view(schedule, (*forms)->weight, node->operands[1])))
        forms = &(*forms)->next;
    if (!*forms)
        *forms = WK_KEEP(arena, form,
                         {.weight = node->operands[1], .format = format, .bytes = (int64_t)packing.bytes});
    (*forms)->urgent_uses += packing.need == WK_PACK_URGENT;
    (*forms)->is_required = packing.need == WK_PACK_REQUIRED;
    return *forms;
}

static bool has_weight(const wk_schedule *schedule, const wk_node *node) {
    return wk_node_class(node) == WK_KERNEL && node->operand_count >= 2 &&
           wk_family_of(schedule->backend, node->op)->packing;
}

static int64_t need_of(const form *wanted) {
    return wanted->is_required                         ? WK_PACK_REQUIRED
           : wanted->urgent_uses >= FEWEST_URGENT_USES ? WK_PACK_URGENT
                                                       : WK_PACK_OPTIONAL;
}

/* A weight that is read in several forms, as by a backward pass over frozen layers, would be kept once for
 * each, beside itself. Only a user who froze it has asked for that. */
static bool pays(const wk_graph *graph, const form *wanted, form *const *by_root) {
    const wk_id id = wk_root(graph, wanted->weight);
    const wk_node *root = &graph->nodes[id];
    return wanted->is_required || root->promise == WK_FROZEN || (root->promise && !by_root[id]->next) ||
           (root->op == WK_OP_input && need_of(wanted));
}

/* By node; NULL if no node has one. */
static form **choose_forms(const wk_schedule *schedule, wk_arena *arena) {
    const wk_graph *graph = schedule->graph;
    int count = graph->node_count;
    form **chosen = WK_NEW(arena, form *, count), **by_root = WK_NEW(arena, form *, count);
    bool has_any = false;
    for (wk_id id = 0; id < count; id++) {
        const wk_node *node = &graph->nodes[id];
        if (has_weight(schedule, node))
            chosen[id] = note_use(schedule, node, &by_root[wk_root(graph, node->operands[1])], arena);
    }
    for (wk_id id = 0; id < count; id++) {
        if (chosen[id] && !pays(graph, chosen[id], by_root)) chosen[id] = NULL;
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
            int64_t attributes[] = {wanted->format, wanted->bytes, need_of(wanted)};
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
