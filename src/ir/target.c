#include "ir/target.h"

const wk_family *wk_family_of(const wk_backend *backend, wk_op op) {
    const wk_family *const *family = backend->families;
    while (*family && !(*family)->accepts(op)) family++;
    return *family;
}

wk_kernel wk_kernel_of(const wk_graph *graph, const wk_node *node, const wk_map *layouts) {
    wk_kernel kernel = {.node = node};
    for (int i = 0; i < node->operand_count; i++) {
        kernel.arrays[i] = &graph->nodes[node->operands[i]];
        if (layouts) kernel.layouts[i] = layouts[node->operands[i]];
    }
    kernel.arrays[node->operand_count] = node;
    return kernel;
}

int64_t wk_kernel_elements(const wk_kernel *kernel) {
    int64_t elements = 0;
    for (int i = 0; i < WK_MAX_OPERANDS + WK_MAX_RESULTS; i++)
        if (kernel->arrays[i]) elements += wk_shape_count(&kernel->arrays[i]->shape);
    return elements;
}
