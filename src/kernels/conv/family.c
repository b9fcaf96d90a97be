/* Convolutions and their gradients. */
#include "kernels/family.h"
#include "base/numbers.h"
#include "kernels/conv/depth_first.h"
#include "kernels/int8/panels.h"

_Static_assert((int)WK_MOST_KERNELS_A_STEP <= (int)WK_LONGEST_CHAIN, "a step is one chain");

static bool accepts(wk_op op) { return op >= WK_OP_conv && op <= WK_OP_conv_weight_grad; }

static wk_status convolved_shape(const wk_typing *typing, const wk_shape *input, const wk_shape *weight,
                                 wk_shape *output) {
    const int64_t *geometry = typing->node->attributes, groups = geometry[WK_CONV_GROUPS];
    if (input->sizes[1] % groups || input->sizes[1] / groups != weight->sizes[1] || weight->sizes[0] % groups)
        return wk_mismatch(typing, input, weight, "disagree on the channels of a group");
    *output = (wk_shape){4, {input->sizes[0], weight->sizes[0]}};
    for (int axis = 0; axis < 2; axis++) {
        int64_t window = (weight->sizes[2 + axis] - 1) * geometry[WK_CONV_DILATION + axis] + 1;
        int64_t padded = input->sizes[2 + axis] + 2 * geometry[WK_CONV_PADDING + axis];
        if (window < 1 || window > padded)
            return wk_mismatch(typing, input, weight, "leave no place for a window");
        output->sizes[2 + axis] = (padded - window) / geometry[WK_CONV_STRIDE + axis] + 1;
    }
    return WK_OK;
}

/* A kernel for bytes copies its input with the padding. */
static double padded_elements(const wk_shape *input, const int64_t *geometry) {
    double count = (double)input->sizes[0] * (double)input->sizes[1];
    for (int axis = 0; axis < 2; axis++)
        count *= (double)(input->sizes[2 + axis] + 2 * geometry[WK_CONV_PADDING + axis]);
    return count;
}

static wk_status expect_geometry(const wk_typing *typing) {
    WK_TRY(wk_expect_at_least(typing, "stride", WK_CONV_STRIDE, 2, 1));
    WK_TRY(wk_expect_at_least(typing, "padding", WK_CONV_PADDING, 2, 0));
    WK_TRY(wk_expect_at_least(typing, "dilation", WK_CONV_DILATION, 2, 1));
    return wk_expect_at_least(typing, "number of groups", WK_CONV_GROUPS, 1, 1);
}

/* Also where its bytes stand for it. */
static wk_shape weight_shape(const wk_node *node, const wk_node *weight) {
    if (weight->dtype != WK_U8) return weight->shape;
    const int64_t *sizes = &node->attributes[WK_CONV_SIZE];
    return (wk_shape){4, {sizes[0], sizes[1], sizes[2], sizes[3]}};
}

static wk_status infer_quantized(const wk_typing *typing) {
    wk_node *node = typing->node;
    const wk_shape *input = &typing->operands[0]->shape, *bytes = &typing->operands[1]->shape;
    WK_TRY(wk_expect_attributes(typing, WK_CONV_SIZE + 4));
    WK_TRY(expect_geometry(typing));
    WK_TRY(wk_expect_at_least(typing, "size of a weight", WK_CONV_SIZE, 4, 1));
    const wk_shape weight = weight_shape(node, typing->operands[1]);
    if (typing->operands[0]->dtype != WK_F32 || input->rank != 4 ||
        wk_max(input->sizes[2], input->sizes[3]) > WK_MAX_EXTENT)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "conv: a quantized weight takes f32 images");
    double elements = 1;
    for (int d = 0; d < 4; d++) elements *= (double)weight.sizes[d];
    if (elements > 0x1p48 || !wk_filter_has_type(weight.sizes, node->attributes) ||
        !wk_shape_equal(bytes, &(wk_shape){2, {1, wk_weight_bytes(wk_filter_type(weight.sizes))}}))
        return wk_mismatch(typing, bytes, &weight, "are not a quantized weight and its shape");
    node->dtype = WK_F32;
    return convolved_shape(typing, input, &weight, &node->shape);
}

static wk_status infer(const wk_typing *typing) {
    wk_node *node = typing->node;
    if (node->op == WK_OP_conv && typing->operands[1]->dtype == WK_U8) return infer_quantized(typing);
    const bool takes_bytes = node->op == WK_OP_conv && wk_takes_bytes(typing->operands[1]);
    WK_TRY(takes_bytes ? wk_infer_bytes(typing, WK_CONV_SIZE) : wk_unify_dtypes(typing, 0, 0));
    WK_TRY(wk_expect_attributes(typing, WK_CONV_SIZE + (node->op == WK_OP_conv ? takes_bytes : 2)));
    WK_TRY(wk_expect_images(typing));
    WK_TRY(expect_geometry(typing));
    const wk_shape *first = &typing->operands[0]->shape, *second = &typing->operands[1]->shape;
    if (takes_bytes && padded_elements(first, node->attributes) > 0x1p48)
        return wk_mismatch(typing, first, second, "take too much memory with their padding");
    if (node->op == WK_OP_conv) return convolved_shape(typing, first, second, &node->shape);

    WK_TRY(wk_expect_at_least(typing, "size", WK_CONV_SIZE, 2, 0));
    const int64_t *size = &node->attributes[WK_CONV_SIZE], groups = node->attributes[WK_CONV_GROUPS];
    wk_shape output = {0};
    if (node->op == WK_OP_conv_input_grad) {
        node->shape = (wk_shape){4, {first->sizes[0], 0, size[0], size[1]}};
        if (__builtin_mul_overflow(second->sizes[1], groups, &node->shape.sizes[1]))
            return wk_mismatch(typing, first, second, "have too many channels");
        WK_TRY(convolved_shape(typing, &node->shape, second, &output));
    } else {
        node->shape = (wk_shape){4, {first->sizes[1], second->sizes[1] / groups, size[0], size[1]}};
        WK_TRY(convolved_shape(typing, second, &node->shape, &output));
    }
    if (wk_shape_equal(&output, first)) return WK_OK;
    return wk_mismatch(typing, first, &output, "differ: the gradient must have the output's shape");
}

/* Which of the kernel's arrays these are in the forward convolution. */
typedef struct {
    int input, weight, output;
} forward_arrays;

static forward_arrays arrays_of(const wk_node *node) {
    int result = node->operand_count;
    if (node->op == WK_OP_conv) return (forward_arrays){0, 1, result};
    return node->op == WK_OP_conv_input_grad ? (forward_arrays){result, 1, 0}
                                             : (forward_arrays){1, result, 0};
}

static wk_conv conv_of(const wk_kernel *kernel) {
    const int64_t *attributes = kernel->node->attributes;
    forward_arrays at = arrays_of(kernel->node);
    const wk_shape *input = &kernel->arrays[at.input]->shape, *output = &kernel->arrays[at.output]->shape;
    const wk_shape weight = weight_shape(kernel->node, kernel->arrays[at.weight]);
    const bool is_quantized = kernel->arrays[1]->dtype == WK_U8;
    wk_conv conv = {.batch = input->sizes[0],
                    .groups = attributes[WK_CONV_GROUPS],
                    .in_channels = input->sizes[1],
                    .out_channels = output->sizes[1],
                    .planar_input = kernel->node->op != WK_OP_conv_input_grad &&
                                    !wk_lies_as(kernel, at.input, wk_map_channels_last(input)),
                    .bytes = wk_bytes_of(kernel),
                    .precision = is_quantized ? WK_INT8_OPERANDS : kernel->node->precision,
                    .avoids_winograd = kernel->avoids_winograd,
                    .computes = (wk_conv_result)(kernel->node->op - WK_OP_conv)};
    for (int axis = 0; axis < 2; axis++) {
        conv.in_size[axis] = input->sizes[2 + axis];
        conv.out_size[axis] = output->sizes[2 + axis];
        conv.kernel[axis] = weight.sizes[2 + axis];
        conv.stride[axis] = attributes[WK_CONV_STRIDE + axis];
        conv.padding[axis] = attributes[WK_CONV_PADDING + axis];
        conv.dilation[axis] = attributes[WK_CONV_DILATION + axis];
    }
    for (int d = 0; d < 4; d++) conv.weight_strides[d] = kernel->layouts[at.weight].strides[d];
    return conv;
}

static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    const wk_node *node = kernel->node;
    forward_arrays at = arrays_of(node);
    const wk_shape *input = &kernel->arrays[at.input]->shape;
    wk_map planar = wk_map_row_major(input);
    wk_conv channels = {.groups = node->attributes[WK_CONV_GROUPS], .in_channels = input->sizes[1]};
    bool reads_planar = node->op != WK_OP_conv_input_grad && wk_conv_reads_planar(&channels);
    bool stays_planar = reads_planar && wk_lies_as(kernel, at.input, planar);
    wk_prefer_channels_last(kernel, choice, at.input);
    if (reads_planar) choice->preferred &= ~(1u << at.input); /* loops over so few channels are slow */
    wk_prefer_channels_last(kernel, choice, at.output);
    if (kernel->arrays[1]->dtype == WK_U8) kernel->layouts[1] = wk_map_row_major(&kernel->arrays[1]->shape);
    if (stays_planar) kernel->layouts[at.input] = planar;
    if (node->op == WK_OP_conv_weight_grad && choice->wish) kernel->layouts[at.weight] = *choice->wish;
}

static wk_cost cost(const wk_kernel *kernel) {
    forward_arrays at = arrays_of(kernel->node);
    const wk_shape shape = weight_shape(kernel->node, kernel->arrays[at.weight]);
    const int64_t *weight = shape.sizes;
    return wk_cost_of(kernel, 2 * (double)wk_shape_count(&kernel->arrays[at.output]->shape) *
                                  (double)(weight[1] * weight[2] * weight[3]));
}

typedef struct {
    wk_operand_plan operands[WK_LONGEST_CHAIN];
    wk_conv_chain chain;
} chain_plan;

static wk_conv_chain chain_of(const wk_kernel *kernels, int count) {
    wk_conv_chain chain = {.count = count};
    for (int i = 0; i < count; i++) chain.stages[i] = conv_of(&kernels[i]);
    return chain;
}

static bool tiles_depth_first(const wk_kernel *kernels, int count, wk_target target) {
    const wk_kernel *before = &kernels[count - 2];
    for (int i = 2; i < before->node->operand_count; i++)
        if (before->arrays[i]->shape.rank > 1) return false; /* an epilogue that reads an image */
    if (before->node->op != WK_OP_conv) return false;
    wk_conv_chain chain = chain_of(kernels, count);
    return wk_chain_gains(&chain, target);
}

static bool run(const void *plan, wk_step_call *call) {
    const chain_plan *self = plan;
    const wk_conv *first = self->chain.stages;
    wk_kernel_operands operands[WK_LONGEST_CHAIN];
    wk_activation formulas[WK_LONGEST_CHAIN];
    for (int i = 0; i < self->chain.count; i++)
        operands[i] = wk_bind_operands(&self->operands[i], &call->addresses, &formulas[i]);
    if (self->chain.count == 1)
        wk_conv_kernel_for(first)->run(first, operands, &call->workspace);
    else
        wk_chain_run(&self->chain, operands, &call->workspace);
    return true;
}

static wk_work prepare(const wk_kernel *kernels, int count, wk_target target, wk_arena *arena) {
    chain_plan *plan = WK_KEEP(arena, chain_plan, {.chain = chain_of(kernels, count)});
    wk_conv *first = plan->chain.stages;
    for (int i = 0; i < count; i++) plan->operands[i] = wk_plan_operands(&kernels[i]);
    if (count > 1) return (wk_work){run, plan, wk_chain_plan(&plan->chain, target)};
    first->grid = wk_conv_grid(first, target);
    return (wk_work){run, plan, wk_conv_kernel_for(first)->needs(first, target).scratch};
}

static int64_t stage_tasks(const wk_work *work) {
    return ((const chain_plan *)work->plan)->chain.stages->grid.tasks;
}

/* Among the rows of all images: where the window of a result's row starts, and so many rows further. */
static int64_t source_row(const wk_conv *conv, int64_t row, int64_t further) {
    const int64_t within = row % conv->out_size[0] * conv->stride[0] - conv->padding[0] + further;
    return row / conv->out_size[0] * conv->in_size[0] + wk_max(0, wk_min(within, conv->in_size[0]));
}

static void bound_task(const wk_work *work, int64_t task, wk_interval *bytes) {
    const chain_plan *self = work->plan;
    const wk_conv *conv = self->chain.stages;
    const wk_task_grid *grid = &conv->grid;
    if (!grid->row_cells || conv->computes != WK_CONV_OUTPUT) return;
    const int64_t part = (grid->by_columns ? task : task / grid->column_parts) % grid->cell_parts,
                  units = wk_ceil_div(grid->cells, grid->cell_unit),
                  first = units * part / grid->cell_parts * grid->cell_unit / grid->row_cells,
                  end = wk_min(grid->cells, units * (part + 1) / grid->cell_parts * grid->cell_unit),
                  last = (end - 1) / grid->row_cells;
    const int64_t result_row = 4 * conv->out_size[1] * conv->out_channels,
                  row = 4 * conv->in_size[1] * conv->in_channels,
                  window = (conv->kernel[0] - 1) * conv->dilation[0] + 1;
    const wk_interval result = {first * result_row, (last + 1) * result_row};
    bytes[self->operands->operand_count] = result;
    if (self->operands->parts & WK_WITH_RESIDUAL) bytes[wk_residual_operand(self->operands)] = result;
    if (!conv->planar_input)
        bytes[0] = (wk_interval){source_row(conv, first, 0) * row, source_row(conv, last, window) * row};
}

static wk_packing packing(const wk_kernel *kernel, wk_target target) {
    const wk_node *weight = kernel->arrays[1];
    if (kernel->node->op == WK_OP_conv_weight_grad || weight->dtype == WK_U8) return (wk_packing){0};
    if (kernel->node->precision == WK_INT8_OPERANDS)
        return (wk_packing){(size_t)wk_weight_bytes(wk_filter_type(weight->shape.sizes)), WK_FORMAT_w8a8,
                            WK_PACK_REQUIRED};
    wk_conv conv = conv_of(kernel);
    wk_kernel_needs needs = wk_conv_kernel_for(&conv)->needs(&conv, target);
    return (wk_packing){needs.packed_bytes, wk_hash(needs.packed_format, (uint64_t)conv.groups), false};
}

static bool run_pack(const void *conv, wk_step_call *call) {
    wk_conv_kernel_for(conv)->pack(conv, call->addresses[0], call->addresses[1], &call->workspace);
    return true;
}

static wk_work prepare_pack(const wk_kernel *kernel, wk_arena *arena) {
    if (kernel->node->precision == WK_INT8_OPERANDS) return wk_prepare_panels(kernel, arena);
    return (wk_work){run_pack, WK_KEEP(arena, wk_conv, conv_of(kernel)), {0}};
}

const wk_family wk_conv_family = {.accepts = accepts,
                                  .infer = infer,
                                  .choose_layouts = choose_layouts,
                                  .cost = cost,
                                  .prepare = prepare,
                                  .packing = packing,
                                  .prepare_pack = prepare_pack,
                                  .packs_losslessly = wk_packs_exact_floats,
                                  .tiles_depth_first = tiles_depth_first,
                                  .stage_tasks = stage_tasks,
                                  .bound_task = bound_task};
