#include "passes/schedule.h"

wk_conv wk_task_conv(const wk_graph *graph, const wk_task *task) {
    const wk_node *node = &graph->nodes[task->node];
    int result = node->operand_count;
    int input = node->op == WK_OP_conv ? 0 : node->op == WK_OP_conv_input_grad ? result : 1;
    int weight = node->op == WK_OP_conv_weight_grad ? result : 1,
        output = node->op == WK_OP_conv ? result : 0;
    const wk_shape *shapes[WK_MAX_OPERANDS + 1] = {&graph->nodes[node->operands[0]].shape,
                                                   &graph->nodes[node->operands[1]].shape};
    shapes[result] = &node->shape;
    wk_conv conv = {.batch = shapes[input]->sizes[0],
                    .groups = node->attributes[WK_CONV_GROUPS],
                    .in_channels = shapes[input]->sizes[1],
                    .out_channels = shapes[output]->sizes[1],
                    .precision = node->precision};
    for (int axis = 0; axis < 2; axis++) {
        conv.in_size[axis] = shapes[input]->sizes[2 + axis];
        conv.out_size[axis] = shapes[output]->sizes[2 + axis];
        conv.kernel[axis] = shapes[weight]->sizes[2 + axis];
        conv.stride[axis] = node->attributes[WK_CONV_STRIDE + axis];
        conv.padding[axis] = node->attributes[WK_CONV_PADDING + axis];
        conv.dilation[axis] = node->attributes[WK_CONV_DILATION + axis];
    }
    for (int d = 0; d < 4; d++) conv.weight_strides[d] = task->references[weight].map.strides[d];
    wk_map channels_last = wk_map_channels_last(shapes[input]);
    channels_last.offset = task->references[input].map.offset;
    conv.planar_input = !wk_map_equal(shapes[input], &task->references[input].map, &channels_last);
    return conv;
}
