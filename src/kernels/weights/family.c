/* Quantized weights: making them, products with them, and reading their columns. */
#include "kernels/family.h"
#include "kernels/int8/panels.h"
#include "kernels/weights/weights.h"
#include <inttypes.h>

static wk_weight_type type_of(const wk_node *node) { return wk_weight_type_from(node->attributes); }

static wk_status expect(const wk_typing *typing, int operand, wk_dtype dtype, const wk_shape *shape) {
    const wk_node *given = typing->operands[operand];
    if (given->dtype == dtype && wk_shape_equal(&given->shape, shape)) return WK_OK;
    return wk_fail(typing->error, given->dtype == dtype ? WK_BAD_SHAPE : WK_BAD_DTYPE,
                   "%s: operand %d is %s%s, not %s%s", typing->name, operand, wk_dtype_name(given->dtype),
                   wk_shape_text(&given->shape).text, wk_dtype_name(dtype), wk_shape_text(shape).text);
}

/* Of a weight that is still floats. */
static bool is_unquantized(const wk_node *weight, wk_weight_type type) {
    return wk_dtype_is_float(weight->dtype) && weight->dtype != WK_F64 &&
           (wk_formats[type.format].scaling == WK_BY_COLUMN || wk_has_panels(type.format));
}

static wk_status check_type(const wk_typing *typing) {
    WK_TRY(wk_expect_attributes(typing, WK_WEIGHT_ATTRIBUTES));
    const int64_t *attributes = typing->node->attributes;
    if (attributes[0] < 0 || attributes[0] >= WK_FORMAT_COUNT)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: %" PRId64 " is no format", typing->name,
                       attributes[0]);
    return wk_expect_at_least(typing, "size of a weight", 1, 2, 1);
}

static wk_status infer_filter(const wk_typing *typing, wk_weight_type type) {
    const wk_shape *shape = &typing->operands[1]->shape;
    const wk_weight_type own = wk_filter_type(shape->sizes);
    if (type.format != own.format || type.columns != own.columns || type.channels != own.channels)
        return wk_fail(typing->error, WK_BAD_SHAPE, "quantize: a convolution's weight %s has another type",
                       wk_shape_text(shape).text);
    typing->node->dtype = WK_U8;
    typing->node->shape = (wk_shape){2, {1, wk_weight_bytes(type)}};
    return expect(typing, 0, WK_F32, &(wk_shape){1, {shape->sizes[1]}});
}

static wk_status infer(const wk_typing *typing) {
    WK_TRY(check_type(typing));
    wk_node *node = typing->node;
    const wk_weight_type type = type_of(node);
    const wk_node *weight = typing->operands[1];
    if (node->op == WK_OP_quantize && weight->shape.rank == 4 && is_unquantized(weight, type))
        return infer_filter(typing, type);
    const wk_shape *first = &typing->operands[0]->shape;
    const int64_t batch = weight->shape.rank ? wk_max(weight->shape.sizes[0], 1) : 1;
    if (is_unquantized(weight, type))
        WK_TRY(expect(typing, 1, weight->dtype, &(wk_shape){3, {batch, type.columns, type.channels}}));
    else if (node->op == WK_OP_quantize)
        return wk_fail(typing->error, WK_BAD_DTYPE, "quantize: cannot make %s of %s",
                       wk_formats[type.format].name, wk_dtype_name(weight->dtype));
    else
        WK_TRY(expect(typing, 1, WK_U8, &(wk_shape){2, {batch, wk_weight_bytes(type)}}));
    node->dtype = node->op == WK_OP_quantize ? WK_U8 : WK_F32;
    if (node->op == WK_OP_quantize) {
        node->shape = (wk_shape){2, {batch, wk_weight_bytes(type)}};
        return expect(typing, 0, WK_F32, &(wk_shape){1, {type.channels}});
    }
    if (node->op == WK_OP_dequantize) {
        node->shape = (wk_shape){2, {wk_shape_count(first), type.channels}};
        return expect(typing, 0, WK_I64, &(wk_shape){1, {wk_shape_count(first)}});
    }
    const int64_t rows = first->rank == 3 ? first->sizes[1] : 1;
    const bool is_forward = node->op == WK_OP_quantized_matmul;
    if (!is_forward && wk_has_panels(type.format))
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: %s is only for inference", typing->name,
                       wk_formats[type.format].name);
    node->shape = (wk_shape){3, {batch, rows, is_forward ? type.columns : type.channels}};
    return expect(typing, 0, WK_F32,
                  &(wk_shape){3, {batch, rows, is_forward ? type.channels : type.columns}});
}

static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    kernel->layouts[0] = wk_map_row_major(&kernel->arrays[0]->shape);
    choice->preferred |= 1;
    if (kernel->arrays[1]->dtype == WK_U8) kernel->layouts[1] = wk_map_row_major(&kernel->arrays[1]->shape);
}

static wk_cost cost(const wk_kernel *kernel) {
    const wk_node *node = kernel->node;
    const int64_t results = wk_shape_count(&node->shape);
    const bool multiplies = node->op == WK_OP_quantized_matmul || node->op == WK_OP_quantized_input_grad;
    const double flops = multiplies ? 2 * (double)results * (double)kernel->arrays[0]->shape.sizes[2] : 0;
    return (wk_cost){flops, results >= 32768 || flops >= 65536};
}

static wk_quantizing *plan_quantizing(const wk_kernel *kernel, wk_arena *arena) {
    const int64_t *strides = kernel->layouts[1].strides;
    const wk_node *weight = kernel->arrays[1];
    return WK_KEEP(
        arena, wk_quantizing,
        {type_of(kernel->node), weight->dtype, weight->shape.sizes[0], {strides[0], strides[1], strides[2]}});
}

static bool run_quantize(const void *plan, wk_step_call *call) {
    void *const *at = call->addresses;
    const float *importance = at[0];
    wk_quantizer(call->workspace.target.isa)
        ->quantize(plan, at[1], *importance < 0 ? NULL : importance, at[2], &call->workspace);
    return true;
}

static bool run_pack(const void *plan, wk_step_call *call) {
    wk_quantizer(call->workspace.target.isa)
        ->quantize(plan, call->addresses[0], call->addresses[2], call->addresses[1], &call->workspace);
    return true;
}

static wk_work prepare_pack(const wk_kernel *kernel, wk_arena *arena) {
    if (wk_has_panels(type_of(kernel->node).format)) return wk_prepare_panels(kernel, arena);
    return (wk_work){run_pack, plan_quantizing(kernel, arena), wk_quantizing_scratch(type_of(kernel->node))};
}

static wk_packing packing(const wk_kernel *kernel, wk_target target) {
    (void)target;
    const wk_node *weight = kernel->arrays[1];
    if (weight->dtype == WK_U8 || kernel->node->op == WK_OP_quantize) return (wk_packing){0};
    const wk_weight_type type = type_of(kernel->node);
    return (wk_packing){(size_t)(weight->shape.sizes[0] * wk_weight_bytes(type)), type.format,
                        WK_PACK_REQUIRED};
}

typedef struct {
    wk_weight_type type;
    int64_t count, columns; /* of the index; of the whole batch */
    bool is_packed;
} lookup_plan;

typedef struct {
    const lookup_plan *plan;
    void (*dequantize)(wk_weight_type type, const char *weight, int64_t column, float *result);
    const int64_t *index;
    const char *weight;
    float *result;
} lookup;

static void look_up(void *context, int64_t i, int worker) {
    (void)worker;
    const lookup *job = context;
    const wk_weight_type type = job->plan->type;
    job->dequantize(type, job->weight + job->index[i] / type.columns * wk_weight_bytes(type),
                    job->index[i] % type.columns, job->result + i * type.channels);
}

static bool run_dequantize(const void *plan, wk_step_call *call) {
    const lookup_plan *self = plan;
    void *const *at = call->addresses;
    const wk_isa isa = call->workspace.target.isa;
    lookup job = {self,
                  wk_has_panels(self->type.format) ? wk_panels(isa)->dequantize
                                                   : wk_weight_reader(isa)->dequantize,
                  at[0], at[self->is_packed ? 3 : 1], at[2]};
    for (int64_t i = 0; i < self->count; i++) {
        call->refused = job.index[i];
        if (job.index[i] < 0 || job.index[i] >= self->columns) return false;
    }
    wk_parallel(call->workspace.team, self->count, look_up, &job);
    return true;
}

typedef struct {
    int count;
    wk_quantized_product *products;
    wk_operand_plan *operands;
    int64_t tasks;
} product_plan;

static bool run_products(const void *plan, wk_step_call *call) {
    const product_plan *self = plan;
    wk_kernel_operands operands[WK_MOST_PRODUCTS];
    wk_activation formulas[WK_MOST_PRODUCTS];
    for (int i = 0; i < self->count; i++) {
        operands[i] = wk_bind_operands(&self->operands[i], &call->addresses, &formulas[i]);
        if (operands[i].packed) operands[i].second = operands[i].packed;
    }
    wk_weight_reader(call->workspace.target.isa)
        ->multiply(self->count, self->products, operands, &call->workspace);
    return true;
}

typedef struct {
    wk_quantized_product product;
    bool is_packed;
} gradient_plan;

static bool run_input_grad(const void *plan, wk_step_call *call) {
    const gradient_plan *self = plan;
    void *const *at = call->addresses;
    const wk_kernel_operands operands = {at[0], at[self->is_packed ? 3 : 1], .result = at[2]};
    wk_quantized_input_grad(call->workspace.target.isa)
        ->multiply(&self->product, &operands, &call->workspace);
    return true;
}

static wk_work prepare_input_grad(const wk_kernel *kernel, wk_target target, wk_arena *arena) {
    const int64_t *sizes = kernel->node->shape.sizes;
    const gradient_plan plan = {{type_of(kernel->node), sizes[0], sizes[1], false},
                                kernel->arrays[1]->op == WK_OP_pack};
    return (wk_work){run_input_grad, WK_KEEP(arena, gradient_plan, plan),
                     wk_quantized_input_grad(target.isa)->scratch(&plan.product)};
}

static wk_work prepare(const wk_kernel *kernels, int count, wk_target target, wk_arena *arena) {
    const wk_weight_type type = type_of(kernels->node);
    if (wk_has_panels(type.format) && kernels->node->op != WK_OP_dequantize)
        return kernels->node->op == WK_OP_quantize ? wk_prepare_panels(kernels, arena)
                                                   : wk_gemm_family.prepare(kernels, count, target, arena);
    if (kernels->node->op == WK_OP_quantize)
        return (wk_work){run_quantize, plan_quantizing(kernels, arena), wk_quantizing_scratch(type)};
    if (kernels->node->op == WK_OP_quantized_input_grad) return prepare_input_grad(kernels, target, arena);
    if (kernels->node->op == WK_OP_dequantize) {
        const wk_node *weight = kernels->arrays[1];
        lookup_plan plan = {type, kernels->node->shape.sizes[0], weight->shape.sizes[0] * type.columns,
                            weight->op == WK_OP_pack};
        return (wk_work){run_dequantize, WK_KEEP(arena, lookup_plan, plan), {0}};
    }
    product_plan *plan = WK_NEW(arena, product_plan, 1);
    *plan = (product_plan){count, WK_NEW(arena, wk_quantized_product, count),
                           WK_NEW(arena, wk_operand_plan, count), 0};
    wk_scratch scratch = {0};
    for (int i = 0; i < count; i++) {
        const wk_node *node = kernels[i].node;
        plan->products[i] = (wk_quantized_product){type_of(node), node->shape.sizes[0], node->shape.sizes[1],
                                                   wk_best_byte_dot(target.isa) != WK_NO_BYTE_DOT};
        plan->operands[i] = wk_plan_operands(&kernels[i]);
        scratch = wk_scratch_max(scratch, wk_weight_reader(target.isa)->scratch(&plan->products[i]));
    }
    plan->tasks = wk_weight_reader(target.isa)->count_tasks(count, plan->products, target.threads);
    return (wk_work){run_products, plan, scratch};
}

static int64_t stage_tasks(const wk_work *work) {
    return work->run == run_products ? ((const product_plan *)work->plan)->tasks : 0;
}

/* Projections of one input share a hand-over to the threads. */
static bool fuses_horizontally(const wk_kernel *first, const wk_kernel *second) {
    return first->node->op == WK_OP_quantized_matmul && first->arrays[0] == second->arrays[0] &&
           wk_has_panels(type_of(first->node).format) == wk_has_panels(type_of(second->node).format);
}

const wk_family wk_weights_family = {.accepts = wk_has_weight_type,
                                     .infer = infer,
                                     .choose_layouts = choose_layouts,
                                     .cost = cost,
                                     .prepare = prepare,
                                     .packing = packing,
                                     .prepare_pack = prepare_pack,
                                     .fuses_horizontally = fuses_horizontally,
                                     .stage_tasks = stage_tasks};
