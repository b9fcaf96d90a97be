#include "ir/print.h"
#include "base/numbers.h"
#include "ir/formats.h"
#include "ir/formula.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const wk_epilogue_names[] = {"bias", "scale_shift", "residual", "clamp"};
const char *const wk_precision_names[] = {
    "", "bf16", "int8", "int4", "w8a8", "int8_transposed", "int4_transposed"};
const char *const wk_promise_names[] = {"", "unchanged", "frozen"};
const char *const wk_combination_names[] = {"", "accumulate", "multiply", "maximum", "minimum"};

/* As "@offset+[strides]". */
static void print_map(wk_text *text, int rank, const wk_map *map) {
    wk_shape strides = {.rank = rank};
    for (int d = 0; d < rank; d++) strides.sizes[d] = map->strides[d];
    wk_text_add(text, " @");
    if (map->offset) wk_text_add(text, "%" PRId64 "+", map->offset);
    wk_text_add(text, "%s", wk_shape_text(&strides).text);
}

/* With all the digits that it takes to read the same number back. */
static void print_number(wk_text *text, wk_dtype dtype, int64_t bits) {
    if (!wk_dtype_is_float(dtype)) {
        wk_text_add(text, " %" PRId64, bits);
        return;
    }
    double value;
    memcpy(&value, &bits, sizeof value);
    char brief[32];
    (void)snprintf(brief, sizeof brief, "%.9g", value);
    wk_text_add(text, " %.*g", strtod(brief, NULL) == value ? 9 : 17, value);
}

static void print_attributes(wk_text *text, const wk_graph *graph, const wk_node *node) {
    wk_op op = node->op;
    if (op == WK_OP_input || op == WK_OP_view || op == WK_OP_gather || op == WK_OP_update ||
        op == WK_OP_scatter) {
        bool writes = op == WK_OP_update || op == WK_OP_scatter;
        wk_map map = wk_node_map(node);
        print_map(text, (writes ? &graph->nodes[node->operands[1]] : node)->shape.rank, &map);
        if (op == WK_OP_scatter && node->attributes[0])
            wk_text_add(text, " %s", wk_combination_names[node->attributes[0]]);
    } else if (op == WK_OP_constant) {
        print_number(text, node->dtype, node->attributes[1]);
    } else if (wk_node_class(node) == WK_REDUCTION) {
        wk_shape axes = {0};
        for (int d = 0; d < node->shape.rank; d++)
            if (node->attributes[0] >> d & 1) axes.sizes[axes.rank++] = d;
        wk_text_add(text, " over %s", wk_shape_text(&axes).text);
    } else if (wk_has_weight_type(op)) {
        wk_weight_type type = wk_weight_type_from(node->attributes);
        wk_text_add(text, " %s[%" PRId64 ",%" PRId64 "]", wk_formats[type.format].name, type.columns,
                    type.channels);
    } else if (wk_node_class(node) == WK_KERNEL || op == WK_OP_require) {
        for (int i = 0; i < node->attribute_count; i++)
            wk_text_add(text, "%s%" PRId64, i ? "," : " ", node->attributes[i]);
    }
}

void wk_print_op(wk_text *text, const wk_node *node) {
    wk_text_add(text, "%s%s%s", wk_ops[node->op].name, node->precision || node->promise ? "." : "",
                node->promise ? wk_promise_names[node->promise] : wk_precision_names[node->precision]);
    for (int i = 0; i < WK_COUNT_OF(wk_epilogue_names); i++)
        if (node->epilogue >> i & 1) wk_text_add(text, "+%s", wk_epilogue_names[i]);
    for (int i = 0; node->formula && i < node->formula->term_count; i++) {
        const wk_op_info *term = &wk_ops[node->formula->terms[i].op];
        if (term->class == WK_POINTWISE) wk_text_add(text, "+%s", term->name);
    }
}

void wk_print_node(wk_text *text, const wk_graph *graph, wk_id id) {
    const wk_node *node = &graph->nodes[id];
    wk_text_add(text, "%%%d: %s%s = ", id, wk_dtype_name(node->dtype), wk_shape_text(&node->shape).text);
    wk_print_op(text, node);
    for (int i = 0; i < node->operand_count; i++) wk_text_add(text, " %%%d", node->operands[i]);
    print_attributes(text, graph, node);
}

static void print_formula(wk_text *text, const wk_formula *formula) {
    for (int t = 0; formula && t < formula->term_count; t++) {
        const wk_term *term = &formula->terms[t];
        wk_text_add(text, "    $%d: %s = %s", t, wk_dtype_name(term->dtype), wk_ops[term->op].name);
        for (int i = 0; i < wk_ops[term->op].operand_count; i++) wk_text_add(text, " $%d", term->operands[i]);
        if (term->op == WK_OP_constant) print_number(text, term->dtype, term->immediate);
        wk_text_add(text, term->op == WK_OP_input && term->immediate ? " scalar\n" : "\n");
    }
}

void wk_print_graph(wk_text *text, const wk_graph *graph) {
    for (wk_id id = 0; id < graph->node_count; id++) {
        wk_print_node(text, graph, id);
        wk_text_add(text, "\n");
        print_formula(text, graph->nodes[id].formula);
    }
    for (int i = 0; i < graph->output_count; i++) {
        const wk_graph_output *output = &graph->outputs[i];
        wk_text_add(text, "output %%%d", output->value);
        if (output->placement == WK_INTO_INPUT) wk_text_add(text, " into %%%d", graph->inputs[output->input]);
        if (output->placement == WK_GIVEN_LAYOUT)
            print_map(text, graph->nodes[output->value].shape.rank, &output->layout);
        wk_text_add(text, "\n");
    }
}
