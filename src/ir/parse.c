#include "ir/parse.h"
#include "base/error.h"
#include "base/numbers.h"
#include "ir/formats.h"
#include "ir/formula.h"
#include "ir/print.h"
#include "ir/typing.h"
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *start;
    int length;
} word;

typedef struct {
    const char *next;
    int line;
    wk_graph *graph;
    word *names; /* by node */
    wk_error error;
} parser;

typedef struct {
    bool is_given;
    wk_dtype dtype;
    wk_shape shape;
} value_type;

/* Within the line. */
static char peek(parser *self) {
    self->next += strspn(self->next, " \t\r");
    if (*self->next == '#') self->next += strcspn(self->next, "\n");
    return *self->next;
}

static bool take(parser *self, char sign) {
    bool is_next = peek(self) == sign;
    self->next += is_next;
    return is_next;
}

static wk_status expected(parser *self, const char *what) {
    peek(self);
    int length = (int)wk_min((int64_t)strcspn(self->next, "\n"), 24);
    if (!length) return wk_fail(&self->error, WK_BAD_ARGUMENT, "expected %s at the end", what);
    return wk_fail(&self->error, WK_BAD_ARGUMENT, "expected %s at '%.*s'", what, length, self->next);
}

static wk_status expect(parser *self, char sign) {
    return take(self, sign) ? WK_OK : expected(self, (char[]){'\'', sign, '\'', 0});
}

static word read_word(parser *self) {
    peek(self);
    word found = {self->next, 0};
    for (; isalnum((unsigned char)*self->next) || *self->next == '_'; self->next++) found.length++;
    return found;
}

static bool are_equal(word a, word b) {
    return a.length == b.length && memcmp(a.start, b.start, (size_t)a.length) == 0;
}

static bool take_word(parser *self, const char *text) {
    word found = read_word(self);
    if (found.length && are_equal(found, (word){text, (int)strlen(text)})) return true;
    self->next = found.start;
    return false;
}

/* The place of the next word among `words`, or `count`. */
static int take_one_of(parser *self, const char *const *words, int count) {
    int i = 0;
    while (i < count && !take_word(self, words[i])) i++;
    return i;
}

static bool is_at_integer(parser *self) { return peek(self) == '-' || isdigit((unsigned char)*self->next); }

static wk_status read_integer(parser *self, int64_t *value) {
    if (!is_at_integer(self)) return expected(self, "an integer");
    char *end;
    errno = 0;
    *value = strtoll(self->next, &end, 10);
    if (errno || end == self->next) return expected(self, "an integer of 64 bits");
    self->next = end;
    return WK_OK;
}

/* Integers between commas, or none. */
static wk_status read_integers(parser *self, int64_t *values, int most, int *count) {
    *count = 0;
    for (bool has_more = is_at_integer(self); has_more; has_more = take(self, ',')) {
        if (*count == most)
            return wk_fail(&self->error, WK_BAD_ARGUMENT, "a list holds at most %d here", most);
        WK_TRY(read_integer(self, &values[(*count)++]));
    }
    return WK_OK;
}

static wk_status read_list(parser *self, wk_shape *list) {
    WK_TRY(expect(self, '['));
    WK_TRY(read_integers(self, list->sizes, WK_MAX_RANK, &list->rank));
    return expect(self, ']');
}

static wk_status read_map(parser *self, int rank, wk_map *map) {
    WK_TRY(expect(self, '@'));
    *map = (wk_map){0};
    if (is_at_integer(self)) {
        WK_TRY(read_integer(self, &map->offset));
        WK_TRY(expect(self, '+'));
    }
    wk_shape strides = {0};
    WK_TRY(read_list(self, &strides));
    memcpy(map->strides, strides.sizes, sizeof map->strides);
    if (strides.rank == rank) return WK_OK;
    return wk_fail(&self->error, WK_BAD_SHAPE, "%d dimensions have %d strides", rank, strides.rank);
}

static wk_status read_dtype(parser *self, wk_dtype *dtype) {
    for (*dtype = 0; *dtype < WK_DTYPE_COUNT; ++*dtype)
        if (take_word(self, wk_dtype_name(*dtype))) return WK_OK;
    return expected(self, "a dtype");
}

/* A constant's attribute. */
static wk_status read_number(parser *self, wk_dtype dtype, int64_t *bits) {
    if (!wk_dtype_is_float(dtype)) return read_integer(self, bits);
    if (isspace((unsigned char)peek(self))) return expected(self, "a number");
    char *end;
    double value = strtod(self->next, &end);
    if (end == self->next) return expected(self, "a number");
    self->next = end;
    memcpy(bits, &value, sizeof value);
    return WK_OK;
}

static wk_status read_op(parser *self, wk_op *op) {
    for (*op = 0; *op < WK_OP_COUNT; ++*op)
        if (take_word(self, wk_ops[*op].name)) return WK_OK;
    return expected(self, "an op");
}

static wk_status read_value(parser *self, wk_id *id) {
    WK_TRY(expect(self, '%'));
    word name = read_word(self);
    for (*id = self->graph->node_count; (*id)-- > 0;)
        if (are_equal(self->names[*id], name)) return WK_OK;
    return wk_fail(&self->error, WK_BAD_ARGUMENT, "%%%.*s is not defined", name.length, name.start);
}

/* The ops after the epilogue's parts only sum up the formula, whose terms follow. */
static wk_status read_suffixes(parser *self, wk_node *node) {
    if (node->op == WK_OP_input && take(self, '.')) {
        node->promise = (wk_promise)take_one_of(self, wk_promise_names, WK_COUNT_OF(wk_promise_names));
        if (node->promise > WK_FROZEN) return expected(self, "a promise");
    } else if (take(self, '.')) {
        node->precision = (wk_precision)take_one_of(self, wk_precision_names, WK_PRECISION_COUNT);
        if (node->precision == WK_PRECISION_COUNT) return expected(self, "a precision");
    }
    while (take(self, '+')) {
        int part = take_one_of(self, wk_epilogue_names, WK_COUNT_OF(wk_epilogue_names));
        if (part < WK_COUNT_OF(wk_epilogue_names))
            node->epilogue |= 1u << part;
        else
            WK_TRY(read_op(self, &(wk_op){0}));
    }
    return WK_OK;
}

static void append(wk_node *node, int64_t *attributes, const int64_t *values, int count) {
    for (int i = 0; i < count; i++) attributes[node->attribute_count++] = values[i];
}

/* Of an input, view or gather. */
static wk_status read_strided(parser *self, wk_node *node, const value_type *type, int64_t *attributes) {
    const wk_shape *shape = &type->shape;
    wk_map map = {0};
    if (peek(self) == '@') {
        WK_TRY(read_map(self, shape->rank, &map));
    } else {
        /* Wraps where the shape is too large, which the verifier then refuses. */
        uint64_t stride = 1;
        for (int d = shape->rank; d-- > 0; stride *= (uint64_t)wk_max(shape->sizes[d], 1))
            map.strides[d] = (int64_t)stride;
    }
    bool is_input = node->op == WK_OP_input;
    if (is_input && map.offset) return wk_fail(&self->error, WK_BAD_ARGUMENT, "input: takes no offset");
    attributes[node->attribute_count++] = is_input ? type->dtype : map.offset;
    append(node, attributes, shape->sizes, shape->rank);
    append(node, attributes, map.strides, shape->rank);
    return WK_OK;
}

static wk_status read_write(parser *self, wk_node *node, int64_t *attributes) {
    if (node->operand_count < 2) return expected(self, "an operand");
    int rank = self->graph->nodes[node->operands[1]].shape.rank, count = WK_COUNT_OF(wk_combination_names);
    wk_map map;
    WK_TRY(read_map(self, rank, &map));
    if (node->op == WK_OP_scatter)
        attributes[node->attribute_count++] = take_one_of(self, wk_combination_names, count) % count;
    append(node, attributes, &map.offset, 1);
    append(node, attributes, map.strides, rank);
    return WK_OK;
}

static wk_status read_reduction(parser *self, wk_node *node, const value_type *type, int64_t *attributes) {
    if (!node->operand_count) return expected(self, "an operand");
    if (!take_word(self, "over")) return expected(self, "'over'");
    wk_shape axes;
    WK_TRY(read_list(self, &axes));
    for (int i = 0; i < axes.rank; i++)
        attributes[0] |= 1 << ((uint64_t)axes.sizes[i] < WK_MAX_RANK ? axes.sizes[i] : WK_MAX_RANK);
    attributes[1] = type->is_given ? type->dtype : self->graph->nodes[node->operands[0]].dtype;
    node->attribute_count = 2;
    return WK_OK;
}

static wk_status read_weight_type(parser *self, wk_node *node, int64_t *attributes) {
    int format = 0;
    while (format < WK_FORMAT_COUNT && !take_word(self, wk_formats[format].name)) format++;
    if (format == WK_FORMAT_COUNT) return expected(self, "a format");
    wk_shape sizes;
    WK_TRY(read_list(self, &sizes));
    attributes[node->attribute_count++] = format;
    append(node, attributes, sizes.sizes, sizes.rank);
    return WK_OK;
}

static wk_status read_attributes(parser *self, wk_node *node, const value_type *type, int64_t *attributes) {
    wk_op op = node->op;
    if (op == WK_OP_update || op == WK_OP_scatter) return read_write(self, node, attributes);
    if (wk_node_class(node) == WK_REDUCTION) return read_reduction(self, node, type, attributes);
    if (wk_has_weight_type(op)) return read_weight_type(self, node, attributes);
    bool is_strided = op == WK_OP_input || op == WK_OP_view || op == WK_OP_gather;
    if (!is_strided && wk_node_class(node) != WK_SOURCE && op != WK_OP_cast)
        return read_integers(self, attributes, WK_MAX_ATTRIBUTES, &node->attribute_count);
    if (!type->is_given) return wk_fail(&self->error, WK_BAD_ARGUMENT, "%s: needs a type", wk_ops[op].name);
    if (is_strided) return read_strided(self, node, type, attributes);
    if (op != WK_OP_iota) attributes[node->attribute_count++] = type->dtype;
    if (op == WK_OP_constant) WK_TRY(read_number(self, type->dtype, &attributes[node->attribute_count++]));
    if (op != WK_OP_cast) append(node, attributes, type->shape.sizes, type->shape.rank);
    return WK_OK;
}

static wk_status end_line(parser *self) {
    if (peek(self) && !take(self, '\n')) return expected(self, "the end of the line");
    self->line++;
    return WK_OK;
}

static wk_status read_term(parser *self, wk_formula *formula) {
    int64_t number;
    WK_TRY(read_integer(self, &number));
    if (number != formula->term_count || number == WK_MOST_TERMS)
        return wk_fail(&self->error, WK_BAD_ARGUMENT, "terms are numbered from 0 to %d", WK_MOST_TERMS - 1);
    wk_term *term = &formula->terms[formula->term_count];
    WK_TRY(expect(self, ':'));
    WK_TRY(read_dtype(self, &term->dtype));
    WK_TRY(expect(self, '='));
    WK_TRY(read_op(self, &term->op));
    if (term->op == WK_OP_constant) {
        WK_TRY(read_number(self, term->dtype, &term->immediate));
    } else if (term->op == WK_OP_input) {
        term->immediate = take_word(self, "scalar");
        formula->operand_count += formula->term_count > 0;
    } else if (wk_ops[term->op].class != WK_POINTWISE) {
        return wk_fail(&self->error, WK_BAD_ARGUMENT, "%s: is not element-wise", wk_ops[term->op].name);
    }
    for (int i = 0; i < wk_ops[term->op].operand_count; i++) {
        WK_TRY(expect(self, '$'));
        WK_TRY(read_integer(self, &number));
        if (number < 0 || number >= formula->term_count)
            return wk_fail(&self->error, WK_BAD_ARGUMENT, "operand %d is no earlier term", i);
        term->operands[i] = (int)number;
    }
    formula->term_count++;
    return end_line(self);
}

static wk_status out_of_memory(parser *self) {
    return wk_fail(&self->error, WK_NO_MEMORY, "out of memory while parsing a graph");
}

static wk_status read_formula(parser *self, wk_node *node) {
    if (peek(self) != '$') return WK_OK;
    wk_formula *formula = WK_NEW(self->graph->arena, wk_formula, 1);
    if (!formula) return out_of_memory(self);
    node->formula = formula;
    while (take(self, '$')) WK_TRY(read_term(self, formula));
    /* "+clamp" also sums up a term, and then has no operands. */
    if (node->operand_count == wk_epilogue_operand(node, WK_WITH_CLAMP) + formula->operand_count)
        node->epilogue &= ~(unsigned)WK_WITH_CLAMP;
    return WK_OK;
}

static wk_status check_node(parser *self, wk_node *node, const value_type *type) {
    const char *name = wk_ops[node->op].name;
    if ((node->epilogue || node->formula) && !(wk_ops[node->op].flags & WK_TAKES_EPILOGUE))
        return wk_fail(&self->error, WK_BAD_ARGUMENT, "%s: takes no epilogue", name);
    WK_TRY(wk_infer(self->graph, node, &self->error));
    if (!type->is_given || (type->dtype == node->dtype && wk_shape_equal(&type->shape, &node->shape)))
        return WK_OK;
    return wk_fail(&self->error, WK_BAD_SHAPE, "%s: gives %s%s, not %s%s", name, wk_dtype_name(node->dtype),
                   wk_shape_text(&node->shape).text, wk_dtype_name(type->dtype),
                   wk_shape_text(&type->shape).text);
}

static wk_status graph_error(parser *self) {
    self->error = self->graph->error;
    return self->error.status;
}

static wk_status read_node(parser *self) {
    word name = read_word(self);
    if (!name.length) return expected(self, "a name");
    value_type type = {.is_given = take(self, ':')};
    if (type.is_given) {
        WK_TRY(read_dtype(self, &type.dtype));
        WK_TRY(read_list(self, &type.shape));
    }
    int64_t attributes[WK_MAX_ATTRIBUTES] = {0};
    wk_node node = {.attributes = attributes, .origin = self->graph->node_count};
    WK_TRY(expect(self, '='));
    WK_TRY(read_op(self, &node.op));
    WK_TRY(read_suffixes(self, &node));
    while (peek(self) == '%' && node.operand_count < WK_MAX_OPERANDS)
        WK_TRY(read_value(self, &node.operands[node.operand_count++]));
    WK_TRY(read_attributes(self, &node, &type, attributes));
    int first_line = self->line;
    WK_TRY(end_line(self));
    WK_TRY(read_formula(self, &node));

    int next_line = self->line;
    self->line = first_line;
    WK_TRY(check_node(self, &node, &type));
    if (wk_graph_import(self->graph, &node, NULL) == WK_NO_VALUE) return graph_error(self);
    self->names[node.origin] = name;
    self->line = next_line;
    return WK_OK;
}

static wk_status read_output(parser *self) {
    wk_graph *graph = self->graph;
    wk_graph_output output = {0};
    WK_TRY(read_value(self, &output.value));
    if (take_word(self, "into")) {
        wk_id input;
        WK_TRY(read_value(self, &input));
        if (graph->nodes[input].op != WK_OP_input)
            return wk_fail(&self->error, WK_BAD_ARGUMENT, "output: can go only into an input");
        output.placement = WK_INTO_INPUT;
        while (graph->inputs[output.input] != input) output.input++;
    } else if (peek(self) == '@') {
        output.placement = WK_GIVEN_LAYOUT;
        WK_TRY(read_map(self, graph->nodes[output.value].shape.rank, &output.layout));
    }
    return wk_graph_add_output(graph, &output) == WK_OK ? end_line(self) : graph_error(self);
}

static wk_status read_lines(parser *self) {
    size_t lines = 1;
    for (const char *at = self->next; *at; at++) lines += *at == '\n';
    self->names = WK_NEW(self->graph->arena, word, lines);
    if (!self->names) return out_of_memory(self);
    while (peek(self)) {
        if (take(self, '%'))
            WK_TRY(read_node(self));
        else if (take_word(self, "output"))
            WK_TRY(read_output(self));
        else
            WK_TRY(peek(self) == '\n' ? end_line(self) : expected(self, "a node or an output"));
    }
    return WK_OK;
}

wk_status wk_parse_graph(const char *text, wk_graph *graph, wk_error *error) {
    parser self = {.next = text, .line = 1, .graph = graph};
    wk_status status = read_lines(&self);
    return status == WK_OK ? WK_OK : wk_fail(error, status, "line %d: %s", self.line, self.error.message);
}
