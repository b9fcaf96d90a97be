/* A program's description, for profiles, and its steps' labels. */
#include "base/memory.h"
#include "base/numbers.h"
#include "compiler/assemble.h"
#include "ir/formats.h"
#include "ir/print.h"
#include <inttypes.h>
#include <string.h>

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
    const wk_node *reach = task->references[i].writes ? value : node;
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
        if (reference->value != WK_NO_VALUE && reference->writes == writes &&
            graph->nodes[reference->value].op != WK_OP_pack)
            wk_text_add(text, "%s[%d, %" PRId64 "]", listed++ ? ", " : "", reference->value,
                        bytes_touched(graph, task, i));
    }
    wk_text_add(text, "]");
}

/* Of a product's weight; NULL for floats, and for other nodes. */
static const char *format_of(const wk_graph *graph, const wk_node *node) {
    if (node->op == WK_OP_quantized_matmul || node->op == WK_OP_quantized_input_grad)
        return wk_formats[node->attributes[0]].name;
    if (node->op != WK_OP_conv && node->op != WK_OP_matmul && node->op != WK_OP_wide_matmul) return NULL;
    const wk_dtype weight = graph->nodes[node->operands[1]].dtype;
    if (weight == WK_U8 || node->precision == WK_INT8_OPERANDS) return wk_formats[WK_FORMAT_w8a8].name;
    return weight == WK_I8 ? wk_formats[WK_FORMAT_int8].name : NULL;
}

bool wk_has_int8_layers(const wk_graph *graph) {
    for (wk_id id = 0; id < graph->node_count; id++) {
        const char *format = format_of(graph, &graph->nodes[id]);
        if (format && !strcmp(format, wk_formats[WK_FORMAT_w8a8].name)) return true;
    }
    return false;
}

static void add_task(wk_text *text, const wk_schedule *schedule, int t) {
    const wk_graph *graph = schedule->graph;
    const wk_task *task = &schedule->tasks[t];
    const wk_node *node = &graph->nodes[task->node];
    wk_text_add(text, "{\"name\": \"");
    double flops = task->is_loop ? name_loop(text, &task->loop) : 0;
    if (!task->is_loop) {
        wk_kernel kernel = wk_task_kernel(schedule, t);
        flops = wk_task_family(schedule, t)->cost(&kernel).flops;
        wk_print_op(text, node);
        for (int i = 0; i < wk_min(wk_ops[node->op].operand_count, 2); i++)
            wk_text_add(text, " %s", wk_shape_text(&graph->nodes[node->operands[i]].shape).text);
    }
    wk_text_add(text, "\", \"source\": %d, \"flops\": %.0f", node->source, flops);
    bool is_packed = false;
    for (int i = 0; i < task->reference_count; i++)
        is_packed |= task->references[i].value != WK_NO_VALUE &&
                     graph->nodes[task->references[i].value].op == WK_OP_pack;
    wk_text_add(text, ", \"packed\": %s", is_packed ? "true" : "false");
    const char *format = task->is_loop ? NULL : format_of(graph, node);
    if (format) wk_text_add(text, ", \"format\": \"%s\"", format);
    wk_text_add(text, ", \"shape\": \"%s\"", wk_shape_text(&node->shape).text);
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
        add_task(&text, schedule, t);
    }
    wk_text_add(&text, "], \"steps\": [");
    for (int i = 0, listed = 0; i < program->step_count; i++) {
        const wk_step *step = &program->steps[i];
        if (step->kind != WK_PACKS)
            wk_text_add(&text, "%s[%d, %d, %d]", listed++ ? ", " : "", step->first_task, step->last_task,
                        step->kind == WK_COPIES);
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

void wk_print_task(wk_text *text, const wk_schedule *schedule, const wk_task *task) {
    if (!task->is_loop) {
        wk_print_node(text, schedule->graph, task->node);
        return;
    }
    wk_text_add(text, "loop %s:", wk_shape_text(&task->loop.shape).text);
    for (int i = 0; i < task->loop.instruction_count; i++) {
        const wk_instruction *instruction = &task->loop.instructions[i];
        wk_op op = instruction->op;
        wk_text_add(text, " %s", op == WK_OP_input ? "load" : op == WK_OP_update ? "store" : wk_ops[op].name);
        if (instruction->access == WK_NO_ACCESS || op == WK_OP_iota) continue;
        bool in_place = task->accesses[instruction->access].overwrites != WK_NO_ACCESS;
        wk_text_add(text, "(%%%d%s)", task->references[instruction->access].value,
                    in_place ? " in place" : "");
    }
}

const char *wk_label(wk_program *program, const wk_schedule *schedule, const wk_task *first,
                     const wk_task *last) {
    enum { MOST = 400 };
    char *line = WK_NEW(&program->arena, char, MOST + 1);
    wk_text text = {0};
    for (const wk_task *task = first; task <= last; task++) {
        if (task > first) wk_text_add(&text, "; ");
        wk_print_task(&text, schedule, task);
    }
    if (text.data) strncpy(line, text.data, MOST);
    wk_free(text.data);
    return line;
}
