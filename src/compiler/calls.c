/* How each kind of task becomes a call. A kernel's places are its operands and then its result. */
#include "base/numbers.h"
#include "jit/jit.h"
#include "passes/rewrite.h"
#include "runtime/step.h"

static bool run_loop(const wk_step *step, const wk_call *call) {
    wk_loop_fault fault;
    if (wk_loop_run(step->loop, call->addresses, &call->workspace, &fault)) return true;
    *call->fault = (wk_fault){step->node.origin, step->tag, fault.value};
    return false;
}

void wk_prepare_loop(wk_step *step, const wk_loop *loop, wk_target target, wk_arena *arena) {
    step->run = run_loop;
    step->loop = wk_loop_plan(loop, target, wk_jit(target.isa), arena);
    step->needs.scratch = wk_loop_scratch(step->loop);
}

/* The result points to `formula`. */
static wk_kernel_operands operands_of(const wk_step *step, const wk_call *call, wk_formula_call *formula) {
    const wk_node *node = &step->node;
    void *const *next = call->addresses + 2;
    wk_epilogue epilogue = {.clamps = node->epilogue & WK_WITH_CLAMP};
    if (node->epilogue & WK_WITH_BIAS) epilogue.bias = *next++;
    if (node->epilogue & WK_WITH_SCALE_SHIFT) epilogue.scale = *next++, epilogue.shift = *next++;
    if (node->epilogue & WK_WITH_RESIDUAL) epilogue.residual = *next++;
    if (epilogue.clamps) {
        epilogue.low = step->is_constant_bound[0] ? step->bounds[0] : *(const float *)next[0];
        epilogue.high = step->is_constant_bound[1] ? step->bounds[1] : *(const float *)next[1];
    }
    if (step->formula) {
        *formula =
            wk_formula_bind(step->formula, call->addresses + wk_epilogue_operand(node, WK_EPILOGUE_END));
        epilogue.activation = &formula->activation;
    }
    return (wk_kernel_operands){call->addresses[0], call->addresses[1], call->packed,
                                call->addresses[node->operand_count], epilogue};
}

_Static_assert((int)WK_LARGEST_BUNDLE <= (int)WK_MOST_PRODUCTS, "a bundle is one call");

static bool run_gemm(const wk_step *step, const wk_call *call) {
    wk_gemm gemms[WK_LARGEST_BUNDLE];
    wk_kernel_operands operands[WK_LARGEST_BUNDLE];
    wk_formula_call formulas[WK_LARGEST_BUNDLE];
    for (int i = 0; i <= step->companions; i++) {
        gemms[i] = step[i].gemm;
        operands[i] = operands_of(&step[i], &call[i], &formulas[i]);
    }
    wk_gemm_run_together(1 + step->companions, gemms, operands, &call->workspace);
    return true;
}

static void pack_gemm(const wk_step *step, const wk_call *call, float *packed) {
    wk_gemm_pack(&step->gemm, call->addresses[1], packed, &call->workspace);
}

static bool run_conv(const wk_step *step, const wk_call *call) {
    wk_formula_call formula;
    wk_kernel_operands operands = operands_of(step, call, &formula);
    step->conv_kernel->run(&step->conv, &operands, &call->workspace);
    return true;
}

static bool run_cascade(const wk_step *step, const wk_call *call) {
    wk_kernel_operands operands[WK_LARGEST_BUNDLE];
    wk_formula_call formulas[WK_LARGEST_BUNDLE];
    for (int i = 0; i <= step->companions; i++) operands[i] = operands_of(&step[i], &call[i], &formulas[i]);
    wk_cascade_run(step->cascade, operands, &call->workspace);
    return true;
}

void wk_prepare_cascade(wk_step *first, wk_target target, wk_arena *arena) {
    wk_cascade *cascade = WK_NEW(arena, wk_cascade, 1);
    for (; cascade->count <= first->companions; cascade->count++) {
        cascade->stages[cascade->count] = first[cascade->count].conv;
        first[cascade->count].needs.scratch = (wk_scratch){0};
    }
    first->needs.scratch = wk_cascade_plan(cascade, target);
    first->cascade = cascade;
    first->run = run_cascade;
}

static void pack_conv(const wk_step *step, const wk_call *call, float *packed) {
    step->conv_kernel->pack(&step->conv, call->addresses[1], packed, &call->workspace);
}

static bool run_pool(const wk_step *step, const wk_call *call) {
    void *const *at = call->addresses;
    switch (step->node.op) {
    case WK_OP_max_pool: wk_max_pool(&step->pool, at[0], at[1], &call->workspace); break;
    case WK_OP_max_pool_index: wk_max_pool_index(&step->pool, at[0], at[1], &call->workspace); break;
    case WK_OP_max_pool_grad: wk_max_pool_grad(&step->pool, at[0], at[1], at[2], &call->workspace); break;
    case WK_OP_avg_pool: wk_avg_pool(&step->pool, at[0], at[1], &call->workspace); break;
    default: wk_avg_pool_grad(&step->pool, at[0], at[1], &call->workspace); break;
    }
    return true;
}

/* Front ends check indices with `require`, which names the cause. This check only keeps memory safe. */
static bool run_indexing(const wk_step *step, const wk_call *call) {
    void *const *at = call->addresses;
    const int64_t *index = at[step->node.operand_count - 1];
    bool is_in_bounds = step->node.op == WK_OP_gather
                            ? wk_gather(&step->indexing, at[0], index, at[2], &call->workspace)
                            : wk_scatter(&step->indexing, at[3], index, at[1], &call->workspace);
    if (!is_in_bounds) *call->fault = (wk_fault){step->node.origin, -1, 0};
    return is_in_bounds;
}

/* A kernel's operands and then its result. */
typedef struct {
    const wk_node *node;
    const wk_shape *shapes[WK_MAX_OPERANDS + 1];
    const wk_reference *references;
} arrays;

static void prepare_gemm(wk_step *step, const wk_graph *graph, const arrays *all, wk_target target) {
    const int64_t *a = all->shapes[0]->sizes, *b = all->shapes[1]->sizes;
    int rank = all->node->shape.rank;
    step->gemm =
        (wk_gemm){.batch = rank == 3 ? a[0] : 1, .m = a[rank - 2], .n = b[rank - 1], .k = a[rank - 1]};
    for (int d = 0; d < rank; d++) {
        step->gemm.a_strides[3 - rank + d] = all->references[0].map.strides[d];
        step->gemm.b_strides[3 - rank + d] = all->references[1].map.strides[d];
    }
    wk_dtype weight = graph->nodes[all->node->operands[1]].dtype;
    if (weight != WK_F32) step->gemm.half = weight;
    step->gemm.half_a = graph->nodes[all->node->operands[0]].dtype != WK_F32;
    step->gemm.precision = all->node->precision;
    step->needs = wk_gemm_needs(&step->gemm, target);
    step->run = run_gemm;
    step->pack = pack_gemm;
}

static void prepare_conv(wk_step *step, const wk_graph *graph, const wk_task *task, wk_target target) {
    static const wk_conv_kernel *const kernels[][2] = {{&wk_conv_forward, &wk_depthwise_forward},
                                                       {&wk_conv_input_grad, &wk_depthwise_input_grad},
                                                       {&wk_conv_weight_grad, &wk_depthwise_weight_grad}};
    const wk_node *node = &graph->nodes[task->node];
    wk_conv *conv = &step->conv;
    *conv = wk_task_conv(graph, task);
    step->conv_kernel = kernels[node->op - WK_OP_conv][wk_conv_is_depthwise(conv)];
    step->needs = step->conv_kernel->needs(conv, target);
    step->run = run_conv;
    step->pack = pack_conv;
}

static void prepare_pool(wk_step *step, const arrays *all) {
    const wk_node *node = all->node;
    bool is_gradient = node->op == WK_OP_max_pool_grad || node->op == WK_OP_avg_pool_grad;
    const wk_shape *input = is_gradient ? &node->shape : all->shapes[0],
                   *output = is_gradient ? all->shapes[0] : &node->shape;
    wk_pool *pool = &step->pool;
    *pool = (wk_pool){.batch = input->sizes[0], .channels = input->sizes[1]};
    for (int axis = 0; axis < 2; axis++) {
        pool->in_size[axis] = input->sizes[2 + axis];
        pool->out_size[axis] = output->sizes[2 + axis];
        pool->kernel[axis] = node->attributes[WK_POOL_KERNEL + axis];
        pool->stride[axis] = node->attributes[WK_POOL_STRIDE + axis];
        pool->padding[axis] = node->attributes[WK_POOL_PADDING + axis];
        pool->dilation[axis] = node->attributes[WK_POOL_DILATION + axis];
    }
    if (node->attribute_count > WK_POOL_DIVISOR) {
        pool->counts_padding = node->attributes[WK_POOL_COUNTS_PADDING];
        pool->divisor = node->attributes[WK_POOL_DIVISOR];
    }
    step->run = run_pool;
}

static void prepare_indexing(wk_step *step, const arrays *all) {
    const wk_node *node = all->node;
    int values = node->op == WK_OP_gather ? node->operand_count : 1, index = node->operand_count - 1;
    wk_indexing *indexing = &step->indexing;
    *indexing = (wk_indexing){.dtype = node->dtype,
                              .shape = *all->shapes[values],
                              .table_map = wk_node_map(node),
                              .table_count = wk_shape_count(all->shapes[0]),
                              .combination = node->op == WK_OP_scatter ? node->attributes[0] : WK_REPLACE};
    for (int d = 0; d < indexing->shape.rank; d++) {
        int own = d - (indexing->shape.rank - all->shapes[index]->rank);
        indexing->value_strides[d] = all->references[values].map.strides[d];
        if (own >= 0 && all->shapes[index]->sizes[own] != 1)
            indexing->index_strides[d] = all->references[index].map.strides[own];
    }
    step->run = run_indexing;
}

static uint64_t pack_key(const wk_step *step, const arrays *all, wk_target target) {
    uint64_t key = wk_hash(wk_hash(wk_hash(0, all->node->op), target.isa), step->needs.packed_format);
    for (int d = 0; d < all->shapes[1]->rank; d++)
        key = wk_hash(wk_hash(key, (uint64_t)all->shapes[1]->sizes[d]),
                      (uint64_t)all->references[1].map.strides[d]);
    bool is_conv = all->node->op != WK_OP_matmul;
    return wk_hash(wk_hash(key, step->needs.packed_bytes), is_conv ? (uint64_t)step->conv.groups : 0);
}

void wk_prepare_kernel(wk_step *step, const wk_schedule *schedule, const wk_task *task, wk_target target) {
    const wk_graph *graph = schedule->graph;
    const wk_node *node = &graph->nodes[task->node];
    if (wk_ops[node->op].flags & WK_PLAIN) {
        wk_prepare_plain_kernel(step, graph, task);
        return;
    }
    arrays all = {.node = node, .references = task->references};
    for (int i = 0; i <= WK_MAX_OPERANDS; i++)
        all.shapes[i] = i < node->operand_count ? &graph->nodes[node->operands[i]].shape : &node->shape;
    switch (node->op) {
    case WK_OP_matmul: prepare_gemm(step, graph, &all, target); break;
    case WK_OP_attention:
    case WK_OP_attention_totals:
    case WK_OP_attention_query_grad:
    case WK_OP_attention_key_grad:
    case WK_OP_attention_value_grad: wk_prepare_attention(step, graph, task, target); break;
    case WK_OP_conv:
    case WK_OP_conv_input_grad:
    case WK_OP_conv_weight_grad: prepare_conv(step, graph, task, target); break;
    case WK_OP_gather:
    case WK_OP_scatter: prepare_indexing(step, &all); break;
    default: prepare_pool(step, &all); break;
    }
    if (step->needs.packed_bytes && graph->nodes[task->references[1].value].op == WK_OP_input)
        step->pack_key = pack_key(step, &all, target);
    else
        step->pack = NULL;
    for (int i = 0; node->epilogue & WK_WITH_CLAMP && i < 2; i++) {
        const wk_node *bound =
            &graph->nodes[wk_root(graph, node->operands[wk_epilogue_operand(node, WK_WITH_CLAMP) + i])];
        step->is_constant_bound[i] = bound->op == WK_OP_constant;
        if (step->is_constant_bound[i]) step->bounds[i] = (float)wk_node_number(bound);
    }
}
