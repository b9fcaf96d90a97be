/* Writes a model file around a random graph that the IR accepts, however little sense it makes: no front end
 * would give its ops such attributes, or its results such layouts. */
#ifndef WK_TESTS_RANDOM_MODEL_H
#define WK_TESTS_RANDOM_MODEL_H

#include "base/numbers.h"
#include "ir/formats.h"
#include "model/model.h"
#include <stdlib.h>
#include <string.h>

enum { MOST_WORDS = 1 << 15 };

static uint64_t random_state;

static size_t below(size_t end) { return (size_t)((random_state = wk_hash(random_state, 1)) >> 16) % end; }

/* Takes `extra` more bytes than it needs, if there are that many words. */
static inline size_t encode(const int64_t *words, size_t count, size_t extra, uint8_t *code) {
    uint8_t *next = code;
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = (uint64_t)words[i] << 1 ^ (uint64_t)(words[i] >> 63);
        if (extra && bits < 128) extra--, *next++ = (uint8_t)(bits | 128), bits = 0;
        for (; bits >= 128; bits >>= 7) *next++ = (uint8_t)(bits | 128);
        *next++ = (uint8_t)bits;
    }
    return (size_t)(next - code);
}

/* Shapes fit each other often, as they draw on few sizes and ranks. */
typedef struct {
    int64_t sizes[4];
    int rank;
    wk_dtype dtype;
} palette;

static inline int64_t random_size(void) {
    size_t kind = below(100);
    return kind < 3   ? 0
           : kind < 6 ? ((int64_t)1 << below(48)) - (int64_t)below(2)
                      : 1 + (int64_t)below(kind < 70 ? 5 : 70);
}

static inline int64_t random_attribute(const palette *shared) {
    size_t kind = below(40);
    if (kind == 0) return (int64_t)((below(2) ? 1 : UINT64_MAX) * ((uint64_t)1 << below(64)) - below(2));
    if (kind == 1) return INT32_MAX >> below(12);
    return kind < 8    ? shared->sizes[below(4)]
           : kind < 14 ? (int64_t)below(12) - 2
           : kind < 22 ? 0
           : kind < 36 ? 1
                       : 2;
}

static inline wk_id random_operand(wk_graph *graph, const palette *shared, int earlier) {
    if (earlier && below(2)) return earlier - 1 - (int)below((size_t)(below(2) ? earlier : 1));
    wk_shape shape = {.rank = below(6) ? shared->rank : (int)(below(2) * below(5))};
    for (int axis = 0; axis < shape.rank; axis++) shape.sizes[axis] = shared->sizes[below(4)];
    wk_dtype dtype = below(3)   ? shared->dtype
                     : below(3) ? WK_I32 + below(2)
                                : below(2) * below(WK_DTYPE_COUNT);
    if (!below(8)) return wk_graph_add_constant(graph, dtype, &shape, (double)below(2));
    return wk_graph_add_input(graph, dtype, &shape, (int64_t[WK_MAX_RANK]){0});
}

/* Operands that chance would not make fit. A letter is a size, T and Q are 3 and 4 times c, and a digit is
 * itself. Those that end in ' hold i32, in " i64, in + u8, and in - i8. */
static const char *const forms[WK_OP_COUNT][WK_MAX_OPERANDS] = {
    [WK_OP_attention] = {"abcd", "abed", "abef", "a1ce", "", "a111\""},
    [WK_OP_attention_grad] = {"abcd", "a1ed", "a1ef", "1b1e", "", "ab11\"", "abcf", "abc3"},
    [WK_OP_recurrence] = {"eT", "Tc", "bc", "T", "", "d\""},
    [WK_OP_recurrence_grad] = {"ab2", "22", "b2", "", "", "\"", "ab4"},
    [WK_OP_ctc] = {"abc", "bd\"", "b\"", "b\""},
    [WK_OP_cholesky] = {"abb"},
    [WK_OP_lu] = {"abb"},
    [WK_OP_triangular_solve] = {"abb", "abc"},
    [WK_OP_lu_solve] = {"abb", "abc", "ab'"},
    [WK_OP_rnn_tanh] = {"abc", "cc", "bc"},
    [WK_OP_gru] = {"abT", "Tc", "bc", "T"},
    [WK_OP_lstm] = {"abQ", "Qc", "bc", "bc"},
    [WK_OP_lstm_projected] = {"abQ", "Qd", "bd", "bc", "dc"},
    [WK_OP_conv] = {"abcd", "eb33"},
    [WK_OP_wide_matmul] = {"ab+", "bc-"},
    [WK_OP_grouped_matmul] = {"ab", "cbd", "c'"},
    [WK_OP_nms] = {"", "a\"", "a4"},
    [WK_OP_roi_align] = {"abcd", "e\"", "e4"},
    [WK_OP_roi_align_grad] = {"abcd", "a\"", "a4"},
    [WK_OP_fft] = {"2abc"},
    [WK_OP_irfft] = {"2a2"},
    [WK_OP_bag_sum] = {"ab", "c'", "d'", "c"},
    [WK_OP_resample] = {"abc", "1de'", "1de"},
    [WK_OP_spread] = {"abc", "adc'", "adc"},
};

static inline wk_id operand_of_form(wk_graph *graph, const char *form, const int64_t sizes[6]) {
    wk_shape shape = {0};
    for (; *form >= '0'; form++)
        shape.sizes[shape.rank++] = *form >= 'a'   ? sizes[*form - 'a']
                                    : *form <= '9' ? *form - '0'
                                                   : sizes[2] * (3 + (*form == 'Q'));
    const wk_dtype dtypes['0'] = {
        [0] = WK_F32, ['\''] = WK_I32, ['"'] = WK_I64, ['+'] = WK_U8, ['-'] = WK_I8};
    return wk_graph_add_input(graph, dtypes[(int)*form], &shape, (int64_t[WK_MAX_RANK]){0});
}

/* Operands and attributes for the ops on quantized weights, or for a product or a convolution of bytes. */
static inline void fit_quantized(wk_graph *graph, wk_op op, int64_t sizes[6], wk_id *operands,
                                 int64_t *attributes) {
    if (op == WK_OP_matmul || op == WK_OP_conv) {
        operands[0] = operand_of_form(graph, op == WK_OP_conv ? "abcd-" : "abc-", sizes);
        operands[1] = operand_of_form(graph, op == WK_OP_conv ? "eb33-" : "acd-", sizes);
    }
    if (!wk_has_weight_type(op)) return;
    const wk_weight_type type = {(wk_format)below(WK_FORMAT_COUNT), wk_min(sizes[3], 1 << 20),
                                 wk_min(sizes[2] * (below(4) ? 1 : 9), 1 << 20)};
    memcpy(attributes, (int64_t[]){type.format, type.columns, type.channels}, 3 * sizeof *attributes);
    sizes[2] = type.channels, sizes[3] = type.columns, sizes[4] = wk_weight_bytes(type);
    operands[0] = operand_of_form(graph, op == WK_OP_dequantize ? "b\"" : "abc", sizes);
    operands[1] = operand_of_form(graph, below(3) ? "ae+" : "adc", sizes);
}

static inline void add_random_node(wk_graph *graph, palette *shared) {
    wk_op op = below(3) ? below(WK_OP_COUNT) : below(WK_OP_pack);
    for (int tries = 0; tries < 3 && wk_ops[op].class == WK_POINTWISE; tries++) op = below(WK_OP_COUNT);
    int nodes = graph->node_count, inputs = graph->input_count, count = 0;
    for (int attempt = 0; attempt < 200 && op != WK_OP_input && wk_op_is_stored(op); attempt++) {
        if (attempt % 8 == 7)
            shared->rank = 1 + (int)below(4), shared->dtype = below(3) ? WK_F32 : below(WK_DTYPE_COUNT);
        wk_id operands[WK_MAX_OPERANDS];
        int64_t attributes[WK_MAX_ATTRIBUTES];
        int64_t sizes[6];
        for (int i = 0; i < 6; i++) sizes[i] = random_size();
        for (int i = 0; i < wk_ops[op].operand_count; i++)
            operands[i] = forms[op][i] && attempt % 4 == 3 ? operand_of_form(graph, forms[op][i], sizes)
                                                           : random_operand(graph, shared, nodes);
        for (int i = 0; i < WK_MAX_ATTRIBUTES; i++) attributes[i] = random_attribute(shared);
        if (op <= WK_OP_gather) count = (int)below(10);
        if (wk_ops[op].class == WK_REDUCTION) attributes[1] = shared->dtype;
        if (op == WK_OP_cast || wk_ops[op].class == WK_SOURCE) attributes[0] = (int64_t)below(WK_DTYPE_COUNT);
        if (attempt % 4 == 1) fit_quantized(graph, op, sizes, operands, attributes);
        for (int tries = 0; tries < 2; tries++) {
            if (wk_graph_add(graph, op, wk_ops[op].operand_count, operands, count, attributes) >= 0) return;
            const char *wanted = strstr(graph->error.message, ": takes ");
            if (!wanted) break;
            count = (int)wk_min(strtol(wanted + 8, NULL, 10), WK_MAX_ATTRIBUTES);
        }
        graph->node_count = nodes;
        graph->input_count = inputs;
    }
}

static int64_t model_words[MOST_WORDS], *next_word;

#define PUT(...) put_words((int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

static inline void put_words(const int64_t *words, size_t count) {
    for (size_t i = 0; i < count; i++) *next_word++ = words[i];
}

/* The strings are the names of the ops, and then those of the instructions. */
static inline void put_graph(const wk_graph *graph, const wk_id *results, int result_count) {
    int64_t *length = next_word++;
    for (int i = 0; i < graph->input_count; i++) PUT(WK_TAPE_tensor, i, graph->inputs[i], 0);
    for (int i = 0; i < result_count; i++) {
        const wk_shape *shape = &graph->nodes[results[i]].shape;
        wk_map layout = wk_map_row_major(shape), wish = {0};
        for (int axis = 0; axis < shape->rank; axis++)
            wish.strides[axis] = (int64_t)below(2) * (int64_t)below(40);
        if (below(2)) layout = below(2) ? wish : wk_map_dense_like(shape, &wish);
        PUT(WK_TAPE_result, results[i], 0, 0);
        for (int axis = 0; axis < shape->rank; axis++)
            PUT(WK_TAPE_constant, layout.strides[axis], 0, 0, WK_TAPE_result_stride, axis,
                (next_word - length) / 4, 0);
    }
    *length = (next_word - length) / 4;
    PUT(graph->node_count);
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        PUT(node->op, node->operand_count);
        for (int i = 0; i < node->operand_count; i++) PUT(node->operands[i]);
        PUT(node->attribute_count);
        put_words(node->attributes, (size_t)node->attribute_count);
    }
}

/* One segment, of one call. */
static inline void put_description(int inputs, int results) {
    int64_t *length = next_word++;
    PUT(inputs, 1, inputs);
    for (int i = 0; i < inputs; i++) PUT(i);
    PUT(results, -1, 0, 0, -1, -1, -1, below(3) ? 0 : below(WK_PRECISION_COUNT), 1);
    for (int i = 0; i < inputs; i++)
        PUT(below(4) ? 0 : WK_IS_FROZEN, below(3) ? 0 : below(WK_PRECISION_COUNT), 0);
    PUT(1, 0, 0, results, inputs);
    for (int i = 0; i < inputs; i++) PUT(i);
    for (int i = 0; i < results; i++) PUT(inputs + i, !below(3));
    PUT(0, results);
    for (int i = 0; i < results; i++) PUT(inputs + i);
    *length = next_word - length - 1;
}

static inline void put_ports(const wk_graph *graph, const wk_id *ids, int count) {
    PUT(count);
    for (int i = 0; i < count; i++) {
        const wk_node *node = &graph->nodes[ids[i]];
        PUT(0, node->dtype, node->shape.rank);
        for (int axis = 0; axis < node->shape.rank; axis++)
            PUT(0, node->shape.sizes[axis], node->shape.sizes[axis]);
    }
}

static inline size_t put_random_code(void) {
    wk_graph *graph = wk_graph_new();
    palette shared = {{1, random_size(), random_size(), random_size()}, 4, WK_F32};
    for (size_t count = 1 + below(8); count > 0 || !graph->node_count; count -= count > 0)
        add_random_node(graph, &shared);
    wk_id results[4] = {graph->node_count - 1};
    int result_count = 1 + (int)below(4);
    for (int i = 1; i < result_count; i++) results[i] = (wk_id)below((size_t)graph->node_count);
    next_word = model_words;
    PUT(WK_OP_COUNT);
    for (wk_op op = 0; op < WK_OP_COUNT; op++) PUT(wk_op_is_stored(op) ? op : 0);
    PUT(WK_TAPE_COUNT);
    for (int i = 0; i < WK_TAPE_COUNT; i++) PUT(WK_OP_COUNT + i);
    PUT(0, 1, 1, WK_A_LOWERER, 1, 1);
    put_graph(graph, results, result_count);
    PUT(1, 0, 0);
    put_description(graph->input_count, result_count);
    PUT(1, 0, 0, 0, 0);
    put_ports(graph, graph->inputs, graph->input_count);
    put_ports(graph, results, result_count);
    wk_graph_free(graph);
    return (size_t)(next_word - model_words);
}

static inline uint8_t *put_number(uint8_t *next, uint64_t number, size_t size) {
    return (uint8_t *)memcpy(next, &number, size) + size;
}

static inline uint8_t *put_string(uint8_t *next, const char *text) {
    return (uint8_t *)memcpy(put_number(next, strlen(text), 8), text, strlen(text)) + strlen(text);
}

static inline uint8_t *put_key(uint8_t *next, const char *key, uint32_t type, uint64_t value, size_t size) {
    return put_number(put_number(put_string(next, key), type, 4), value, size);
}

/* Gives the size, which is below 64 KiB. The checksum is left to be mended. */
static inline size_t write_random_model(uint8_t *file) {
    enum { U8 = 0, U32 = 4, STRING = 8, ARRAY = 9, U64 = 10 };
    uint8_t *next = put_number(put_number(put_number(file, 0x346554747, 8), 0, 8), 5, 8);
    next = put_key(put_key(next, "general.alignment", U32, 64, 4), "wick.version", U32, WK_FORMAT_VERSION, 4);
    next = put_key(put_key(next, "wick.checksum", U64, 0, 8), "wick.strings", ARRAY, STRING, 4);
    next = put_number(next, WK_OP_COUNT + WK_TAPE_COUNT, 8);
    for (int op = 0; op < WK_OP_COUNT; op++) next = put_string(next, wk_ops[op].name);
    for (int i = 0; i < WK_TAPE_COUNT; i++) next = put_string(next, wk_tape_names[i]);
    next = put_key(next, "wick.code", ARRAY, U8, 4);
    size_t length = encode(model_words, put_random_code(), 0, next + 8);
    next = put_number(next, length, 8) + length;
    while ((next - file) % 64) *next++ = 0;
    return (size_t)(next - file);
}

#endif
