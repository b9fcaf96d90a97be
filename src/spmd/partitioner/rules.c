/* The ways to divide each op. Cutting a summed dimension gives partial sums; other reductions are gathered
 * and reduced again. Products are cut along any dimension, convolutions and pooling along batch and channels
 * (evenly between groups), attention along batch and heads, recurrent layers along the batch, and kernels
 * along an axis in any other dimension. Random draws have the unsharded values. A table is cut only where the
 * graph proves the index's range, or where one index shifts a whole slice. */
#include "spmd/partitioner/rules.h"
#include "base/numbers.h"
#include "ir/attention.h"
#include "ir/target.h"
#include "passes/rewrite.h"
#include "spmd/partitioner/mapping.h"
#include <string.h>

static const wk_shape *side_shape(const wk_graph *graph, const wk_node *node, int side) {
    return side == WK_RESULT ? &node->shape : &graph->nodes[node->operands[side]].shape;
}

/* The cut of `space`, as it falls on a shape that broadcasts to it. */
static wk_cut broadcast_cut(wk_cut cut, const wk_shape *space, const wk_shape *shape) {
    int d = cut.dimension - (space->rank - shape->rank);
    return d >= 0 && shape->sizes[d] != 1 ? (wk_cut){d, cut.block} : (wk_cut){0};
}

static bool loop_way(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, wk_way *way) {
    const wk_shape *space = &node->shape;
    cut.dimension += space->rank - side_shape(graph, node, side)->rank;
    for (int i = 0; i < node->operand_count; i++)
        way->cuts[i] = broadcast_cut(cut, space, side_shape(graph, node, i));
    way->is_partial = space->sizes[cut.dimension] == 1;
    if (!way->is_partial) way->cuts[WK_RESULT] = cut;
    return true;
}

/* A letter for each dimension of each operand, and then of the result. Dimensions with the same letter are
 * cut together, and one that the result lacks is summed over. A dot stays whole. */
typedef struct {
    const char *operands[4], *result;
} formula;

static bool formula_way(const wk_node *node, formula letters, int side, wk_cut cut, wk_way *way) {
    char letter = (side == WK_RESULT ? letters.result : letters.operands[side])[cut.dimension];
    if (letter == '.') return false;
    for (int i = 0; i <= node->operand_count; i++) {
        bool is_result = i == node->operand_count;
        const char *word = is_result ? letters.result : letters.operands[i], *found = strchr(word, letter);
        if (found) way->cuts[is_result ? WK_RESULT : i] = (wk_cut){(int)(found - word), cut.block};
    }
    way->is_partial = !way->cuts[WK_RESULT].block;
    return true;
}

static formula product_formula(const wk_node *node) {
    if (node->op == WK_OP_matmul || node->op == WK_OP_wide_matmul)
        return node->shape.rank == 2 ? (formula){{"mk", "kn"}, "mn"} : (formula){{"bmk", "bkn"}, "bmn"};
    bool has_groups = node->attributes[WK_CONV_GROUPS] > 1;
    if (node->op == WK_OP_conv_weight_grad)
        return has_groups ? (formula){{"ng..", "ng.."}, "g..."} : (formula){{"no..", "nc.."}, "oc.."};
    if (has_groups) return (formula){{"ng..", "g..."}, "ng.."};
    return node->op == WK_OP_conv ? (formula){{"nc..", "oc.."}, "no.."} : (formula){{"no..", "oc.."}, "nc.."};
}

/* Channels that belong to groups are cut between groups, evenly. */
static bool convolution_way(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, int parts,
                            wk_way *way) {
    if (!formula_way(node, product_formula(node), side, cut, way)) return false;
    int64_t groups = node->attributes[WK_CONV_GROUPS];
    if (groups == 1 || way->cuts[0].dimension == 0) return true;
    int64_t channels = side_shape(graph, node, side)->sizes[cut.dimension] / groups,
            block = cut.block / channels;
    if (cut.block % channels || groups % (block * parts)) return false;
    for (const int *other = (const int[]){0, 1, WK_RESULT, -1}; *other >= 0; other++)
        way->cuts[*other].block =
            side_shape(graph, node, *other)->sizes[way->cuts[*other].dimension] / groups * block;
    return true;
}

/* Batch entries and heads are independent. Query heads stay with the key head that they share. */
static bool attention_way(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, wk_way *way) {
    int d = cut.dimension;
    if (d > 1) return false;
    int64_t size = side_shape(graph, node, side)->sizes[d];
    for (int i = 0; i <= node->operand_count; i++) {
        int other = i == node->operand_count ? WK_RESULT : i;
        const wk_shape *shape = side_shape(graph, node, other);
        if (shape->rank != 4 || shape->sizes[d] == 1) continue;
        if (cut.block * shape->sizes[d] % size) return false;
        way->cuts[other] = (wk_cut){d, cut.block * shape->sizes[d] / size};
    }
    way->is_partial = !way->cuts[WK_RESULT].block;
    return true;
}

/* Lines are independent. Each batch entry may have taps and weights of its own. */
static bool line_way(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, wk_way *way) {
    if (cut.dimension == node->attributes[0] || (side != 0 && side != WK_RESULT && cut.dimension != 0))
        return false;
    way->cuts[0] = way->cuts[WK_RESULT] = cut;
    for (int i = 1; cut.dimension == 0 && i < node->operand_count; i++)
        if (side_shape(graph, node, i)->sizes[0] > 1) way->cuts[i] = cut;
    return true;
}

static bool view_way(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, int parts,
                     wk_way *way) {
    wk_mapping mapping;
    wk_node_mapping(graph, node, &mapping);
    way->cuts[side] = cut;
    if (side == 0) return wk_cut_to_elements(&mapping, cut, parts, &way->cuts[WK_RESULT]);
    return mapping.map.strides[cut.dimension] == 0 || wk_cut_to_table(&mapping, cut, parts, &way->cuts[0]);
}

/* An update, gather or scatter moves the elements of its source, or result, to or from a table. */
static bool table_way(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, int parts,
                      wk_way *way) {
    bool writes = wk_has_base(node), has_index = node->op != WK_OP_update;
    bool adds = node->op == WK_OP_scatter && node->attributes[0] == 1;
    bool can_be_summed = wk_ops[WK_OP_add].dtypes >> node->dtype & 1 && (adds || !writes);
    int moved = writes ? 1 : WK_RESULT;
    const wk_shape *shape = side_shape(graph, node, moved);
    wk_mapping mapping;
    bool is_mapped = wk_node_mapping(graph, node, &mapping);
    wk_cut of_table = cut, of_elements = cut;
    if (side == 0 || (writes && side == WK_RESULT)) {
        if (!is_mapped || !wk_cut_to_elements(&mapping, cut, parts, &of_elements)) return false;
        way->is_masked = of_elements.dimension == shape->rank;
        way->is_partial = way->is_masked && !writes;
        if (way->is_masked) of_elements = (wk_cut){0};
    } else {
        of_elements.dimension += shape->rank - side_shape(graph, node, side)->rank;
        if (mapping.map.strides[of_elements.dimension] == 0) {
            of_table = (wk_cut){0};
            way->is_partial = writes;
        } else if (!is_mapped || !wk_cut_to_table(&mapping, of_elements, parts, &of_table)) {
            return false;
        }
    }
    way->cuts[0] = way->cuts[WK_RESULT] = of_table;
    way->cuts[moved] = of_elements;
    int index = node->operand_count - 1;
    if (has_index && of_elements.block)
        way->cuts[index] = broadcast_cut(of_elements, shape, side_shape(graph, node, index));
    return can_be_summed || !(way->is_masked || way->is_partial);
}

/* For the kernels that treat each item of a batch alone: which axis of an array counts the items, or -1. The
 * array is an operand or a result of `op`. */
static int batch_axis(wk_op op, int side, const wk_shape *shape) {
    if (op >= WK_OP_cholesky && op <= WK_OP_lu_solve) return 0;
    if (op == WK_OP_ctc) return shape->rank == 3;
    bool is_weight = side == 1 || side == 4;
    return is_weight ? -1 : (int)wk_max(shape->rank - 2, -1);
}

static bool batch_way(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, wk_way *way) {
    const wk_node *kernel = node->op == WK_OP_result ? &graph->nodes[node->operands[0]] : node;
    if (kernel->op < WK_OP_recurrence || kernel->op > WK_OP_lu_solve) return false;
    /* Packed sequences and joined targets have no such axis. */
    bool is_joined = kernel->op == WK_OP_ctc && side_shape(graph, kernel, 1)->rank == 1;
    if (is_joined || side_shape(graph, kernel, 0)->rank != 3) return false;
    if (cut.dimension != batch_axis(kernel->op, side, side_shape(graph, node, side))) return false;
    for (int i = 0; i <= node->operand_count; i++) {
        int each = i == node->operand_count ? WK_RESULT : i;
        int axis = batch_axis(kernel->op, each, side_shape(graph, node, each));
        if (axis >= 0) way->cuts[each] = (wk_cut){axis, cut.block};
    }
    return true;
}

bool wk_way_from(const wk_graph *graph, const wk_node *node, int side, wk_cut cut, int parts, wk_way *way) {
    if (!cut.block || side_shape(graph, node, side)->sizes[cut.dimension] == 1) return false;
    *way = (wk_way){0};
    if (wk_node_class(node) == WK_POINTWISE || wk_node_class(node) == WK_REDUCTION)
        return loop_way(graph, node, side, cut, way);
    if (wk_ops[node->op].flags & WK_ALONG) return line_way(graph, node, side, cut, way);
    if (wk_is_attention(node->op == WK_OP_result ? graph->nodes[node->operands[0]].op : node->op))
        return attention_way(graph, node, side, cut, way);
    switch (node->op) {
    case WK_OP_view: return view_way(graph, node, side, cut, parts, way);
    case WK_OP_update:
    case WK_OP_gather:
    case WK_OP_scatter: return table_way(graph, node, side, cut, parts, way);
    case WK_OP_matmul:
    case WK_OP_wide_matmul: return formula_way(node, product_formula(node), side, cut, way);
    case WK_OP_conv:
    case WK_OP_conv_input_grad:
    case WK_OP_conv_weight_grad: return convolution_way(graph, node, side, cut, parts, way);
    case WK_OP_max_pool:
    case WK_OP_max_pool_index:
    case WK_OP_max_pool_grad:
    case WK_OP_avg_pool:
    case WK_OP_avg_pool_grad: return formula_way(node, (formula){{"nc..", "nc.."}, "nc.."}, side, cut, way);
    case WK_OP_search: return formula_way(node, (formula){{"r.", "rm"}, "rm"}, side, cut, way);
    case WK_OP_bag_sum: return formula_way(node, (formula){{".c", ".", ".", "."}, ".c"}, side, cut, way);
    default: return batch_way(graph, node, side, cut, way);
    }
}

bool wk_choice_admits(const wk_grid *grid, const wk_graph *graph, const wk_node *node,
                      const wk_choice *choice, int axis, const wk_way *way) {
    for (int side = 0; side < WK_SIDES; side++)
        if (!wk_split_admits(grid, &choice->splits[side], axis, way->cuts[side])) return false;
    if (!way->is_masked && !choice->masked) return true;
    /* An index that is masked out still needs an element to point at. */
    wk_split table = choice->splits[0];
    table.cuts[axis] = way->cuts[0];
    return !wk_split_leaves_a_shard_empty(grid, &table, side_shape(graph, node, 0));
}

void wk_choice_add(wk_choice *choice, int axis, const wk_way *way) {
    for (int side = 0; side < WK_SIDES; side++) {
        choice->splits[side].cuts[axis] = way->cuts[side];
        if (way->cuts[side].block) choice->divided |= 1u << axis;
    }
    choice->partial |= (unsigned)way->is_partial << axis;
    choice->masked |= (unsigned)way->is_masked << axis;
}

void wk_choice_follow(const wk_grid *grid, const wk_graph *graph, const wk_node *node, wk_choice *choice,
                      int side, const wk_split *split) {
    for (int axis = 0; axis < grid->axis_count; axis++) {
        wk_way way;
        if (!(choice->divided >> axis & 1) &&
            wk_way_from(graph, node, side, split->cuts[axis], grid->sizes[axis], &way) &&
            wk_choice_admits(grid, graph, node, choice, axis, &way))
            wk_choice_add(choice, axis, &way);
    }
}

bool wk_way_elsewhere(const wk_grid *grid, const wk_graph *graph, const wk_node *node,
                      const wk_choice *choice, int operand, int axis, wk_way *way) {
    const wk_shape *shape = side_shape(graph, node, operand);
    int parts = grid->sizes[axis];
    for (int d = 0; wk_is_heavy(node) && d < shape->rank; d++)
        if (shape->sizes[d] % parts == 0 &&
            wk_way_from(graph, node, operand, (wk_cut){d, shape->sizes[d] / parts}, parts, way) &&
            !way->is_partial && wk_choice_admits(grid, graph, node, choice, axis, way))
            return true;
    return false;
}

/* Activations go before weights: a product's first operand, a table's index or source, a loop's largest. */
void wk_operands_by_precedence(const wk_graph *graph, const wk_node *node, int *operands) {
    bool is_indexed = node->op == WK_OP_gather || node->op == WK_OP_scatter;
    bool by_size = wk_node_class(node) == WK_POINTWISE || wk_node_class(node) == WK_REDUCTION;
    for (int i = 0; i < node->operand_count; i++) {
        int place = i;
        int64_t count = wk_shape_count(side_shape(graph, node, i));
        for (; by_size && place > 0 && wk_shape_count(side_shape(graph, node, operands[place - 1])) < count;
             place--)
            operands[place] = operands[place - 1];
        operands[place] = is_indexed ? (i + 1) % node->operand_count : i;
    }
}

bool wk_is_heavy(const wk_node *node) {
    return wk_node_class(node) == WK_KERNEL && node->op != WK_OP_gather && node->op != WK_OP_scatter &&
           node->op != WK_OP_shard;
}

int64_t wk_multiplies(const wk_graph *graph, const wk_node *node) {
    const wk_family *family = wk_is_heavy(node) ? wk_family_of(&wk_cpu_backend, node->op) : NULL;
    if (!family) return 0;
    wk_kernel kernel = wk_kernel_of(graph, node, NULL);
    return (int64_t)(family->cost(&kernel).flops / 2);
}
