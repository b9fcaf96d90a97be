#include "runtime/describe.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "ir/attention.h"
#include "ir/print.h"
#include "passes/rewrite.h"
#include <inttypes.h>
#include <string.h>

static double count_of(const wk_node *node) { return (double)wk_shape_count(&node->shape); }

static double last_size(const wk_node *node) { return (double)node->shape.sizes[node->shape.rank - 1]; }

/* What the plain algorithm takes, so Winograd can exceed the peak. Kernels that only move or compare have
 * none. */
static double kernel_flops(const wk_graph *graph, const wk_node *node) {
    const wk_node *a = &graph->nodes[node->operands[0]], *b = &graph->nodes[node->operands[1]];
    if (wk_is_attention(node->op) && node->op != WK_OP_attention_totals) {
        double scores = count_of(a) / last_size(a) * (double)b->shape.sizes[2];
        if (node->attributes[WK_ATTENTION_FLAGS] & WK_CAUSAL) scores /= 2;
        return 2 * scores * (last_size(a) + last_size(&graph->nodes[node->operands[2]]));
    }
    switch (node->op) {
    case WK_OP_matmul:
    case WK_OP_wide_matmul: return 2 * count_of(node) * last_size(a);
    case WK_OP_conv: return 2 * count_of(node) * count_of(b) / (double)b->shape.sizes[0];
    case WK_OP_conv_input_grad: return 2 * count_of(a) * count_of(b) / (double)b->shape.sizes[0];
    case WK_OP_conv_weight_grad: return 2 * count_of(a) * count_of(node) / (double)node->shape.sizes[0];
    default: return 0;
    }
}

static bool computes(wk_op op) {
    return wk_ops[op].class == WK_POINTWISE || wk_ops[op].class == WK_REDUCTION;
}

/* Writes the loop's name, and returns its operations: one for each op and element. */
static double name_loop(wk_text *text, const wk_loop *loop) {
    enum { MOST_NAMED = 10 };
    int ops = 0;
    wk_text_add(text, "loop %s", wk_shape_text(&loop->shape).text);
    for (int i = 0; i < loop->instruction_count; i++) {
        wk_op op = loop->instructions[i].op;
        if (computes(op) && ++ops <= MOST_NAMED) wk_text_add(text, " %s", wk_ops[op].name);
    }
    if (ops > MOST_NAMED) wk_text_add(text, " and %d more", ops - MOST_NAMED);
    if (ops == 0) wk_text_add(text, " copy");
    return ops * (double)wk_shape_count(&loop->shape);
}

static int64_t bytes_touched(const wk_graph *graph, const wk_task *task, int i) {
    const wk_node *node = &graph->nodes[task->node], *value = &graph->nodes[task->references[i].value];
    const wk_node *reach = node;
    if (!task->is_loop && node->op == WK_OP_scatter)
        reach = &graph->nodes[node->operands[1]];
    else if (!task->is_loop && node->op != WK_OP_gather && i < node->operand_count)
        reach = &graph->nodes[node->operands[i]];
    int64_t visits = wk_shape_count(task->is_loop ? &task->loop.shape : &reach->shape);
    return wk_min(visits, wk_shape_count(&value->shape)) * wk_dtype_size(value->dtype);
}

static void add_references(wk_text *text, const wk_graph *graph, const wk_task *task, bool writes) {
    wk_text_add(text, ", \"%s\": [", writes ? "writes" : "reads");
    for (int i = 0, listed = 0; i < task->reference_count; i++) {
        const wk_reference *reference = &task->references[i];
        if (reference->value != WK_NO_VALUE && reference->writes == writes)
            wk_text_add(text, "%s[%d, %" PRId64 "]", listed++ ? ", " : "", reference->value,
                        bytes_touched(graph, task, i));
    }
    wk_text_add(text, "]");
}

static void add_task(wk_text *text, const wk_graph *graph, const wk_task *task) {
    const wk_node *node = &graph->nodes[task->node];
    wk_text_add(text, "{\"name\": \"");
    double flops = task->is_loop ? name_loop(text, &task->loop) : kernel_flops(graph, node);
    if (!task->is_loop) {
        wk_print_op(text, node);
        for (int i = 0; i < wk_min(wk_ops[node->op].operand_count, 2); i++)
            wk_text_add(text, " %s", wk_shape_text(&graph->nodes[node->operands[i]].shape).text);
    }
    wk_text_add(text, "\", \"source\": %d, \"flops\": %.0f", node->source, flops);
    add_references(text, graph, task, false);
    add_references(text, graph, task, true);
    wk_text_add(text, "}");
}

const char *wk_describe(wk_program *program, const wk_schedule *schedule) {
    wk_text text = {0};
    void **owned = wk_arena_own(&program->arena, wk_free);
    wk_text_add(&text, "{\"tasks\": [");
    for (int t = 0; t < schedule->task_count; t++) {
        if (t) wk_text_add(&text, ", ");
        add_task(&text, schedule->graph, &schedule->tasks[t]);
    }
    wk_text_add(&text, "], \"steps\": [");
    for (int i = 0; i < program->step_count; i += 1 + program->steps[i].companions) {
        const wk_step *step = &program->steps[i];
        const wk_band *band = step->is_copy ? NULL : schedule->tasks[step->task].band;
        wk_text_add(&text, "%s[%d, %d, %d]", i ? ", " : "", step->task,
                    band ? band->last : step->task + step->companions, step->is_copy);
    }
    wk_text_add(&text, "], \"buffers\": [");
    for (int i = 0; i < schedule->temporary_count; i++) {
        const wk_buffer *buffer = schedule->temporaries[i];
        wk_text_add(&text, "%s[%zu, %zu, %d, %d]", i ? ", " : "", buffer->offset, buffer->bytes,
                    buffer->first, buffer->last);
    }
    wk_text_add(&text, "]}");
    *owned = text.data;
    if (text.truncated)
        wk_arena_escape(&program->arena, &(wk_error){WK_NO_MEMORY, "out of memory while compiling"});
    return text.data;
}
