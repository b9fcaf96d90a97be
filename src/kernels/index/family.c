/* Gather and scatter, searches, bags, and the kernels along an axis. */
#include "kernels/family.h"
#include "base/numbers.h"
#include "kernels/index/along.h"
#include "kernels/index/indexing.h"
#include "kernels/index/resample.h"
#include <inttypes.h>

static bool is_indexing(wk_op op) { return op == WK_OP_gather || op == WK_OP_scatter; }

static bool accepts(wk_op op) { return is_indexing(op) || (op >= WK_OP_search && op <= WK_OP_window_argmax); }

static wk_status refuse(const wk_typing *typing, int operand, const char *problem) {
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s %s", typing->name,
                   wk_shape_text(&typing->operands[operand]->shape).text, problem);
}

static int attribute_count(wk_op op) {
    switch (op) {
    case WK_OP_argtopk: return 4;
    case WK_OP_argsort: return 3;
    case WK_OP_argkth:
    case WK_OP_argmedian:
    case WK_OP_spread: return 2;
    default: return 1;
    }
}

static wk_status infer_order(const wk_typing *typing, int64_t *length) {
    wk_node *node = typing->node;
    node->dtype = WK_I64;
    if (node->op == WK_OP_argsort) return WK_OK;
    int64_t wanted = node->op == WK_OP_argtopk || node->op == WK_OP_argkth ? node->attributes[1] : 1;
    if (wanted < (node->op != WK_OP_argtopk) || wanted > *length)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: a line of %" PRId64 " has no element %" PRId64,
                       typing->name, *length, wanted);
    *length = node->op == WK_OP_argtopk ? wanted : 1;
    return WK_OK;
}

static wk_status infer_resampling(const wk_typing *typing, int64_t *length) {
    wk_node *node = typing->node;
    const wk_shape *taps = &typing->operands[1]->shape;
    if (taps->rank != 3) return refuse(typing, 1, "is no table of taps, [groups,taps,windows]");
    if (taps->sizes[0] != 1 && (node->attributes[0] == 0 || taps->sizes[0] != node->shape.sizes[0]))
        return refuse(typing, 1, "has neither one group nor one for each item of the batch");
    if (node->operand_count == 3 && !wk_shape_equal(taps, &typing->operands[2]->shape))
        return refuse(typing, 2, "is not one weight for each tap");
    if (node->op == WK_OP_spread && taps->sizes[2] != *length)
        return refuse(typing, 1, "has not one window for each element");
    if ((node->op == WK_OP_spread ? node->attributes[1] : *length) > INT32_MAX)
        return refuse(typing, 0, "has a longer axis than a tap can name");
    *length = node->op == WK_OP_spread ? node->attributes[1] : taps->sizes[2];
    if (node->op == WK_OP_window_argmax) node->dtype = WK_I32;
    return WK_OK;
}

static wk_status infer_along(const wk_typing *typing) {
    wk_node *node = typing->node;
    WK_TRY(wk_expect_attributes(typing, attribute_count(node->op)));
    node->shape = typing->operands[0]->shape;
    if (node->attributes[0] < 0 || node->attributes[0] >= node->shape.rank)
        return refuse(typing, 0, "lacks the axis");
    int64_t *length = &node->shape.sizes[node->attributes[0]];
    if (node->op >= WK_OP_resample) return infer_resampling(typing, length);
    if (node->op >= WK_OP_argsort) return infer_order(typing, length);
    if (node->op >= WK_OP_cumargmax) node->dtype = WK_I64;
    return WK_OK;
}

static wk_status infer_search(const wk_typing *typing) {
    const wk_shape *boundaries = &typing->operands[0]->shape, *values = &typing->operands[1]->shape;
    WK_TRY(wk_expect_attributes(typing, 1));
    if (boundaries->rank != 2) return refuse(typing, 0, "is no matrix");
    if (values->rank != 2 || values->sizes[0] != boundaries->sizes[0])
        return refuse(typing, 1, "is not one row of values for each row of boundaries");
    typing->node->dtype = WK_I64;
    typing->node->shape = *values;
    return WK_OK;
}

static wk_status infer_nonzero(const wk_typing *typing) {
    const wk_node *mask = typing->operands[0];
    WK_TRY(wk_expect_attributes(typing, 1));
    if (mask->dtype != WK_BOOL || mask->shape.rank != 1 || mask->shape.sizes[0] == 0)
        return refuse(typing, 0, "is no list of one bool or more");
    typing->node->dtype = WK_I64;
    typing->node->shape = (wk_shape){1, {typing->node->attributes[0]}};
    return WK_OK;
}

static wk_status infer_bags(const wk_typing *typing) {
    const wk_shape *table = &typing->operands[0]->shape, *taps = &typing->operands[1]->shape,
                   *offsets = &typing->operands[2]->shape;
    WK_TRY(wk_expect_attributes(typing, 0));
    if (table->rank != 2) return refuse(typing, 0, "is no matrix");
    if (taps->rank != 1 || !wk_shape_equal(taps, &typing->operands[3]->shape))
        return refuse(typing, 1, "is no list with one weight for each entry");
    if (offsets->rank != 1 || offsets->sizes[0] < 1) return refuse(typing, 2, "is no list of offsets");
    typing->node->shape = (wk_shape){2, {offsets->sizes[0] - 1, table->sizes[1]}};
    return WK_OK;
}

static wk_status infer(const wk_typing *typing) {
    wk_op op = typing->node->op;
    if (is_indexing(op)) return wk_infer_indexing(typing);
    if (op == WK_OP_nonzero) return infer_nonzero(typing);
    /* Taps are the second operand, and a bag's offsets the third. */
    WK_TRY(wk_unify_dtypes(typing, op == WK_OP_search ? 0 : op == WK_OP_bag_sum ? 6 : 2, WK_I32));
    if (op == WK_OP_search) return infer_search(typing);
    return op == WK_OP_bag_sum ? infer_bags(typing) : infer_along(typing);
}

/* Many taps over [batch, channels, pixels]: two transpositions cost less than gathering each channel's. */
static bool wants_channels_innermost(const wk_kernel *kernel) {
    enum { FEWEST_CHANNELS = 8, FEWEST_TAPS = 4 };
    const wk_node *node = kernel->node;
    return (node->op == WK_OP_resample || node->op == WK_OP_spread) && node->shape.rank == 3 &&
           node->attributes[0] == 2 && node->shape.sizes[1] >= FEWEST_CHANNELS &&
           kernel->arrays[1]->shape.sizes[1] >= FEWEST_TAPS;
}

/* Lines may lie in any dense order, which the result keeps; but groups of taps need the batch outermost.
 * Turning a scan's operand around serves its values and its positions at once, and turning that of a resize
 * costs less than turning its larger result. */
static bool order_lines(wk_kernel *kernel, const wk_layout_choice *choice) {
    const wk_node *node = kernel->node;
    const wk_shape *shape = &kernel->arrays[0]->shape;
    wk_map *layout = &kernel->layouts[0];
    if (!(wk_ops[node->op].flags & WK_ALONG) || shape->sizes[node->attributes[0]] == 1) return false;
    const int64_t axis = node->attributes[0];
    if (node->op <= WK_OP_cumargmin && choice->wish)
        *layout = *choice->wish;
    else if (choice->wish && node->shape.sizes[axis] > shape->sizes[axis] && choice->wish->strides[axis] > 1)
        *layout = wk_map_dense_like(shape, choice->wish);
    else if (choice->optimises && wants_channels_innermost(kernel))
        *layout = (wk_map){0, {shape->sizes[1] * shape->sizes[2], 1, shape->sizes[1]}};
    bool has_groups = node->operand_count > 1 && kernel->arrays[1]->shape.sizes[0] > 1;
    if (!wk_map_is_dense(shape, layout) ||
        (has_groups && layout->strides[0] * shape->sizes[0] != wk_shape_count(shape)))
        return false;
    kernel->layouts[node->operand_count] = wk_map_dense_like(&node->shape, layout);
    return true;
}

/* A table is row-major. The index and source of a scatter or gather are walked along rows, where a copy is
 * cheaper than a cache line an element. */
static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    for (int i = order_lines(kernel, choice); i < kernel->node->operand_count; i++) {
        const wk_shape *shape = &kernel->arrays[i]->shape;
        int last = shape->rank - 1;
        bool has_scattered_rows = last > 0 && shape->sizes[last] > 1 && kernel->layouts[i].strides[last] > 1;
        if (i == 0 || !is_indexing(kernel->node->op) || has_scattered_rows)
            kernel->layouts[i] = wk_map_row_major(shape);
    }
}

/* Most of a table is left alone. */
static wk_cost cost(const wk_kernel *kernel) {
    wk_op op = kernel->node->op;
    int64_t tables = (is_indexing(op) + (op == WK_OP_scatter)) * wk_shape_count(&kernel->arrays[0]->shape);
    return (wk_cost){0, wk_kernel_elements(kernel) - tables >= WK_FEWEST_PARALLEL_ELEMENTS};
}

/* Front ends check indices with `require`, which names the cause. These two only keep memory safe. */
static bool run_gather(const void *plan, wk_step_call *call) {
    return wk_gather(plan, call->addresses[0], call->addresses[1], call->addresses[2], &call->workspace);
}

static bool run_scatter(const void *plan, wk_step_call *call) {
    return wk_scatter(plan, call->addresses[3], call->addresses[2], call->addresses[1], &call->workspace);
}

/* The n of a `require` of 0 <= index < n just before the scatter, or else 0. */
static int64_t checked_limit(const wk_kernel *scatter) {
    enum { FURTHEST = 16 };
    const wk_id index = scatter->node->operands[2];
    const wk_node *nodes = scatter->arrays[2] - index;
    for (int64_t id = scatter->node - nodes, first = wk_max(index, id - FURTHEST); id-- > first;) {
        const wk_node *check = &nodes[id];
        if (check->op != WK_OP_require || nodes[check->operands[1]].op != WK_OP_and) continue;
        const wk_id *tests = nodes[check->operands[1]].operands, checked = check->operands[0];
        const wk_node *from = &nodes[tests[0]], *below = &nodes[tests[1]];
        if ((id != index && checked != index) || from->op != WK_OP_le || below->op != WK_OP_lt) continue;
        const wk_node *zero = &nodes[from->operands[0]], *limit = &nodes[below->operands[1]];
        if (from->operands[1] == checked && below->operands[0] == checked && zero->op == WK_OP_constant &&
            zero->attributes[1] == 0 && limit->op == WK_OP_constant)
            return limit->attributes[1];
    }
    return 0;
}

static wk_work prepare_indexing(const wk_kernel *kernel, wk_arena *arena) {
    const wk_node *node = kernel->node;
    int values = node->op == WK_OP_gather ? node->operand_count : 1, index = node->operand_count - 1;
    const wk_shape *positions = &kernel->arrays[index]->shape;
    wk_indexing *indexing = WK_NEW(arena, wk_indexing, 1);
    *indexing = (wk_indexing){.dtype = node->dtype,
                              .shape = kernel->arrays[values]->shape,
                              .table_map = wk_node_map(node),
                              .table_count = wk_shape_count(&kernel->arrays[0]->shape),
                              .combination = node->op == WK_OP_scatter ? node->attributes[0] : WK_REPLACE};
    if (node->op == WK_OP_scatter) indexing->index_limit = checked_limit(kernel);
    for (int d = 0; d < indexing->shape.rank; d++) {
        int own = d - (indexing->shape.rank - positions->rank);
        indexing->value_strides[d] = kernel->layouts[values].strides[d];
        if (own >= 0 && positions->sizes[own] != 1)
            indexing->index_strides[d] = kernel->layouts[index].strides[own];
    }
    return (wk_work){node->op == WK_OP_gather ? run_gather : run_scatter, indexing, {0}};
}

typedef struct {
    wk_op op;
    wk_resampling lines; /* most ops use only its `along` */
    wk_order order;
    bool searches_right;
} line_plan;

static bool run_lines(const void *plan, wk_step_call *call) {
    const line_plan *self = plan;
    const wk_along *along = &self->lines.along;
    const wk_workspace *workspace = &call->workspace;
    void *const *at = call->addresses;
    int count = wk_ops[self->op].operand_count;
    if (self->op == WK_OP_search)
        wk_search(along, self->searches_right, at[0], at[1], at[2], workspace);
    else if (self->op == WK_OP_nonzero)
        wk_find_hits(along, at[0], at[1]);
    else if (self->op == WK_OP_bag_sum)
        wk_sum_bags(&self->lines, &(wk_resample_arrays){at[0], at[3], at[1], at[2], at[4]}, workspace);
    else if (self->op >= WK_OP_resample)
        wk_resample(&self->lines,
                    &(wk_resample_arrays){at[0], count == 3 ? at[2] : NULL, at[1], NULL, at[count]},
                    workspace);
    else if (self->op >= WK_OP_argsort)
        wk_find_order(along, &self->order, at[0], at[1], workspace);
    else
        wk_scan(along, (wk_scan_kind)(self->op - WK_OP_cumsum), at[0], at[1], workspace);
    return true;
}

/* The operand and the result are dense, with their dimensions in one order. */
static wk_along lines_of(const wk_kernel *kernel) {
    const wk_node *node = kernel->node, *operand = kernel->arrays[0];
    int64_t axis = node->attributes[0];
    wk_along along = {operand->dtype, 1, operand->shape.sizes[axis], 1, node->shape.sizes[axis]};
    if (along.length > 1)
        along.inner = kernel->layouts[0].strides[axis];
    else if (along.result_length > 1)
        along.inner = kernel->layouts[node->operand_count].strides[axis];
    along.outer = wk_shape_count(&operand->shape) / (along.length * along.inner);
    return along;
}

static wk_order order_of(const wk_node *node) {
    wk_order order = {.kind = (wk_order_kind)(node->op - WK_OP_argsort)};
    const int64_t *options = node->attributes + 1;
    if (node->op == WK_OP_argsort) order.descends = options[0], order.is_stable = options[1];
    if (node->op == WK_OP_argtopk) order.descends = options[1], order.sorts = options[2];
    if (node->op == WK_OP_argkth) order.rank = options[0] - 1;
    if (node->op == WK_OP_argmedian) order.skips_nans = options[0];
    return order;
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count, (void)target;
    const wk_node *node = kernel->node, *first = kernel->arrays[0];
    if (is_indexing(node->op)) return prepare_indexing(kernel, arena);
    const int64_t *sizes = first->shape.sizes, *second = kernel->arrays[1]->shape.sizes;
    line_plan *plan = WK_NEW(arena, line_plan, 1);
    wk_work work = {run_lines, plan, {0}};
    plan->op = node->op;
    if (node->op == WK_OP_search) {
        plan->lines.along = (wk_along){first->dtype, sizes[0], sizes[1], 1, second[1]};
        plan->searches_right = node->attributes[0];
    } else if (node->op == WK_OP_nonzero) {
        plan->lines.along = (wk_along){first->dtype, 1, sizes[0], 1, node->shape.sizes[0]};
    } else if (node->op == WK_OP_bag_sum) {
        wk_along along = {node->dtype, 1, sizes[0], sizes[1], node->shape.sizes[0]};
        plan->lines = (wk_resampling){along, WK_RESAMPLE_SUM, 1, second[0]};
    } else if (node->op >= WK_OP_resample) {
        wk_resample_kind kind = (wk_resample_kind)(node->op - WK_OP_resample);
        plan->lines = (wk_resampling){lines_of(kernel), kind, second[0], second[1]};
    } else {
        plan->lines.along = lines_of(kernel);
        if (node->op < WK_OP_argsort) return work;
        plan->order = order_of(node);
        work.scratch = wk_order_scratch(&plan->lines.along, &plan->order);
    }
    return work;
}

const wk_family wk_index_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
