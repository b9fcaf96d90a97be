/* Reads any bytes as calls of the C API, good and bad. A graph that is accepted is compiled with and without
 * the passes, and if it is small, both programs run and must agree. */
#ifndef WK_TESTS_API_CALLS_H
#define WK_TESTS_API_CALLS_H

#include "check.h"
#include "compiler/cache.h"
#include "runtime/step.h"
#include "typed_array.h"
#include <inttypes.h>
#include <math.h>

enum { MOST_CALLS = 48, MOST_RUN_ELEMENTS = 1 << 15, MOST_RUN_TERMS = 1 << 21 };

typedef struct {
    const uint8_t *bytes, *end;
    wk_graph *graph;
    wk_id values[MOST_CALLS];
    int value_count;
    bool is_careless; /* a refused call stays refused, and ends the graph */
} caller;

static inline int next_byte(caller *self) { return self->bytes < self->end ? *self->bytes++ : 0; }

static inline int64_t next_size(caller *self) {
    static const int64_t rare[] = {0,         -1,        16,        17,        31,        33,       48,
                                   64,        65,        130,       513,       4097,      1 << 20,  INT32_MAX,
                                   1LL << 31, 1LL << 40, 1LL << 47, 1LL << 62, INT64_MAX, INT64_MIN};
    int byte = next_byte(self);
    return byte < 256 - WK_COUNT_OF(rare) ? 1 + byte % 9 : rare[255 - byte];
}

/* Mostly below `limit`. */
static inline int next_small(caller *self, int limit) {
    int byte = next_byte(self);
    return byte < 250 ? byte % limit : (int[]){-1, 8, 9, 64, INT32_MAX, INT32_MIN}[byte - 250];
}

static inline wk_dtype next_dtype(caller *self) {
    int code = next_small(self, 3 * WK_DTYPE_COUNT);
    return code >= WK_DTYPE_COUNT && code < 3 * WK_DTYPE_COUNT ? WK_F32 : (wk_dtype)code;
}

static inline wk_id next_value(caller *self) {
    int back = next_small(self, self->value_count ? self->value_count : 1);
    return back >= 0 && back < self->value_count ? self->values[self->value_count - 1 - back] : back;
}

static inline const char *next_name(caller *self) {
    int byte = next_byte(self);
    return byte == 255 ? NULL : byte == 254 ? "" : wk_ops[byte % WK_OP_COUNT].name;
}

static inline const wk_node *node_of(const caller *self, wk_id value) {
    static const wk_node none = {.dtype = WK_F32};
    return value >= 0 && value < self->graph->node_count ? &self->graph->nodes[value] : &none;
}

static inline wk_id call_apply(caller *self) {
    const char *name = next_name(self);
    wk_op op = name ? wk_op_named(name) : WK_OP_COUNT;
    int count = op == WK_OP_COUNT || next_byte(self) == 255 ? next_small(self, 4) : wk_ops[op].operand_count;
    wk_id operands[64] = {0};
    for (int i = 0; i < count && i < 4; i++) operands[i] = next_value(self);
    return wk_apply(self->graph, name, count, operands);
}

static inline wk_id call_matmul(caller *self) {
    wk_id left = next_value(self);
    wk_shape shape = node_of(self, left)->shape;
    int last = shape.rank > 1 ? shape.rank - 1 : 1, transposes = next_byte(self) & 1;
    shape.sizes[last - 1] = shape.sizes[last];
    shape.sizes[transposes ? last - 1 : last] = next_size(self);
    wk_id right = wk_input(self->graph, next_dtype(self), shape.rank, shape.sizes);
    if (transposes) right = wk_transpose(self->graph, right, last - 1, last);
    return wk_apply(self->graph, "matmul", 2, (wk_id[]){left, right});
}

static inline wk_id call_conv(caller *self) {
    wk_id image = next_value(self);
    int64_t channels = node_of(self, image)->shape.sizes[1], pairs[6], choice = next_byte(self) % 4;
    int64_t groups = choice < 2 ? 1 : choice == 2 ? channels : next_size(self);
    int64_t sizes[4] = {choice == 2 ? channels : next_size(self), groups > 0 ? channels / groups : 1};
    for (int i = 2; i < 4; i++) sizes[i] = next_byte(self) & 1 ? 3 : next_size(self);
    for (int i = 0; i < 6; i++)
        pairs[i] = next_byte(self) & 3 ? 1 : next_byte(self) & 1 ? next_size(self) : 0;
    wk_id weight = wk_input(self->graph, WK_F32, 4, sizes);
    return wk_conv2d(self->graph, image, weight, pairs, pairs + 2, pairs + 4, groups);
}

static inline wk_id call_reshape(caller *self) {
    wk_id value = next_value(self);
    int64_t sizes[64] = {0}, rest = wk_shape_count(&node_of(self, value)->shape);
    int rank = next_small(self, 6);
    for (int d = 0; d < rank && d < WK_MAX_RANK; d++) {
        int64_t size = next_size(self);
        sizes[d] = d == rank - 1 ? rest : size <= 0 || rest % size == 0 ? size : 1;
        if (sizes[d] > 0) rest /= sizes[d];
    }
    return wk_reshape(self->graph, value, rank, sizes);
}

static inline wk_id call_source(caller *self, bool is_scalar) {
    static const double numbers[] = {0,   1,    -1,   2,      0.5,     -0.0,     3,
                                     255, -129, 1e30, 0x1p63, -0x1p63, INFINITY, NAN};
    wk_dtype dtype = next_dtype(self);
    if (is_scalar) return wk_scalar(self->graph, dtype, numbers[next_byte(self) % WK_COUNT_OF(numbers)]);
    int64_t sizes[64] = {0};
    int rank = next_small(self, 6);
    for (int d = 0; d < rank && d < WK_MAX_RANK; d++) sizes[d] = next_size(self);
    return wk_input(self->graph, dtype, rank, sizes);
}

static inline wk_id call_anything(caller *self) {
    int kind = self->value_count ? next_byte(self) % 12 : 0;
    if (kind < 2) return call_source(self, kind);
    if (kind < 6) return call_apply(self);
    if (kind == 6) return call_matmul(self);
    if (kind == 7) return call_conv(self);
    if (kind == 8) return call_reshape(self);
    wk_id value = next_value(self);
    int first = next_small(self, 4), second = next_small(self, 4);
    if (kind == 9) return wk_transpose(self->graph, value, first, second);
    if (kind == 10)
        return wk_reduce(self->graph, (const char *[]){"sum", "prod", "amax", "amin"}[second & 3], value,
                         first);
    wk_output(self->graph, value);
    return value;
}

static inline bool is_cheap(const wk_graph *graph) {
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        int64_t count = wk_shape_count(&node->shape);
        if (count > MOST_RUN_ELEMENTS) return false;
        if (wk_node_class(node) != WK_KERNEL) continue;
        const wk_shape *weight = &graph->nodes[node->operands[1]].shape;
        if (count * wk_shape_count(weight) / wk_max(node->shape.sizes[1], 1) > MOST_RUN_TERMS) return false;
    }
    return true;
}

/* The order of a float reduction is free, and so is the sign of a NaN. */
static inline bool has_fixed_bits(const wk_graph *graph) {
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->op == WK_OP_copysign ||
            (wk_node_class(node) == WK_REDUCTION && wk_dtype_is_float(node->dtype)))
            return false;
    return true;
}

static inline void *filled_array(const wk_port *port, uint64_t seed) {
    void *array = malloc(port->bytes);
    for (int64_t i = 0; i < wk_shape_count(&port->shape); i++) {
        int number = (int)(wk_hash(seed, (uint64_t)i) >> 40) % 17 - 8;
        int64_t size = wk_dtype_size(port->dtype), bits = port->dtype == WK_BOOL ? number & 1 : number;
        if (wk_dtype_is_float(port->dtype)) bits = half_bits(port->dtype, (float)number / 4);
        memcpy((char *)array + i * size, &bits, (size_t)size);
        if (port->dtype == WK_F32) ((float *)array)[i] = (float)number / 4;
        if (port->dtype == WK_F64) ((double *)array)[i] = number / 4.0;
    }
    return array;
}

/* With one pattern for all NaNs. */
static inline uint64_t bits_at(wk_dtype dtype, const void *array, int64_t index) {
    static const uint64_t infinities[WK_DTYPE_COUNT] = {
        [WK_F16] = 0x7c00, [WK_BF16] = 0x7f80, [WK_F32] = 0x7f800000, [WK_F64] = 0x7ff0000000000000};
    uint64_t bits = 0, size = (uint64_t)wk_dtype_size(dtype), sign = (uint64_t)1 << (8 * size - 1);
    memcpy(&bits, (const char *)array + index * size, size);
    return wk_dtype_is_float(dtype) && (bits & ~sign) > infinities[dtype] ? UINT64_MAX : bits;
}

static inline void run_both(wk_program *const programs[2], bool must_agree) {
    const wk_signature *signature = wk_program_signature(programs[0]);
    void *inputs[2 * MOST_CALLS] = {0}, *outputs[2][MOST_CALLS + 1] = {0};
    wk_error error;
    for (int i = 0; i < signature->input_count; i++)
        inputs[i] = filled_array(&signature->inputs[i], (uint64_t)i);
    for (int p = 0; p < 2; p++) {
        for (int i = 0; i < signature->output_count; i++)
            outputs[p][i] = filled_array(&signature->outputs[i], (uint64_t)p);
        wk_status status = wk_run(programs[p], (const void *const *)inputs, outputs[p], &error);
        CHECK(status == WK_OK, "%s", error.message);
    }
    for (int i = 0; i < signature->output_count; i++) {
        const wk_port *port = &signature->outputs[i];
        for (int64_t e = 0; must_agree && e < wk_shape_count(&port->shape); e++) {
            uint64_t a = bits_at(port->dtype, outputs[0][i], e), b = bits_at(port->dtype, outputs[1][i], e);
            CHECK(a == b, "output %d has %#" PRIx64 ", and %#" PRIx64 " without passes", i, a, b);
        }
        free(outputs[0][i]);
        free(outputs[1][i]);
    }
    for (int i = 0; i < signature->input_count; i++) free(inputs[i]);
}

/* Returns whether a program ran. */
static inline bool call_the_api(const uint8_t *bytes, size_t count) {
    caller self = {.bytes = bytes, .end = bytes + count, .graph = wk_graph_new()};
    int choices = next_byte(&self), threads = next_small(&self, 4);
    wk_isa isa = (wk_isa)(choices % WK_ISA_COUNT);
    self.is_careless = choices >= 240;
    for (int call = 0; call < MOST_CALLS && self.bytes < self.end; call++) {
        wk_id value = call_anything(&self);
        CHECK(value != WK_NO_VALUE || self.graph->error.message[0], "a refusal without a reason");
        if (value != WK_NO_VALUE) self.values[self.value_count++] = value;
        if (!self.is_careless) self.graph->error = (wk_error){0};
    }
    if (self.value_count) wk_output(self.graph, self.values[self.value_count - 1]);

    wk_program *programs[2] = {0};
    for (int p = 0; p < 2; p++) {
        wk_error error = {0};
        wk_settings_override(wk_isa_supported(isa) ? wk_isa_name(isa) : NULL, p ? "all" : NULL, NULL);
        wk_status status = wk_compile(self.graph, p ? 1 : threads, &programs[p], &error);
        CHECK(status != WK_INTERNAL && (status == WK_OK) == (programs[p] != NULL), "%s", error.message);
        CHECK(status == WK_OK || error.message[0], "a refusal without a reason");
    }
    bool runs = programs[0] && programs[1] && threads < 10 && is_cheap(self.graph);
    if (runs) run_both(programs, has_fixed_bits(self.graph));
    for (int p = 0; p < 2; p++) wk_program_free(programs[p]);
    wk_graph_free(self.graph);
    wk_cache_reset(0);
    return runs;
}

#endif
