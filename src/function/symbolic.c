#include "function/symbolic.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include <math.h>
#include <stdatomic.h>
#include <string.h>

const char *const wk_tape_names[WK_TAPE_COUNT] = {
#define INSTRUCTION(name, fields) #name,
#include "function/symbolic.def"
#undef INSTRUCTION
};

static const char *const tape_fields[WK_TAPE_COUNT] = {
#define INSTRUCTION(name, fields) fields,
#include "function/symbolic.def"
#undef INSTRUCTION
};

struct wk_symbolic_graph {
    atomic_int references;
    wk_graph *graph;
    wk_extras extras;
    int64_t operand_count, result_count;
    int length;
    wk_tape_instruction tape[];
};

static bool check_field(wk_symbolic_graph *self, int position, char kind, int64_t field) {
    int64_t end = WK_MAX_NODES;
    switch (kind) {
    case '-': return true;
    case 'r': end = position; break;
    case 'n': end = self->graph->node_count; break;
    case 'x': end = WK_MAX_RANK; break;
    case 't': end = WK_MAX_ATTRIBUTES; break;
    case 'd': end = WK_DTYPE_COUNT; break;
    case 'e': end = self->extras.count; break;
    default: self->operand_count = wk_max(self->operand_count, wk_min(field, end) + 1);
    }
    return field >= 0 && field < end;
}

static wk_status check_tape(wk_symbolic_graph *self, wk_error *error) {
    for (int i = 0; i < self->length; i++) {
        const wk_tape_instruction *next = &self->tape[i];
        const char *kinds = next->op >= 0 && next->op < WK_TAPE_COUNT ? tape_fields[next->op] : NULL;
        if (!kinds || !check_field(self, i, kinds[0], next->a) || !check_field(self, i, kinds[1], next->b) ||
            !check_field(self, i, kinds[2], next->c) ||
            (next->op == WK_TAPE_extra && (uint64_t)next->c > 2) ||
            (next->op == WK_TAPE_result_stride && self->result_count == 0))
            return wk_fail(error, WK_BAD_ARGUMENT, "instruction %d of a symbolic graph is invalid", i);
        self->result_count +=
            next->op == WK_TAPE_result || next->op == WK_TAPE_result_number || next->op == WK_TAPE_no_result;
    }
    return WK_OK;
}

wk_status wk_symbolic_new(const wk_graph *graph, const wk_tape_instruction *tape, int length,
                          const wk_extras *extras, wk_symbolic_graph **result, wk_error *error) {
    wk_symbolic_graph *self = wk_alloc(sizeof *self + sizeof *tape * (size_t)length);
    if (!self) return wk_fail(error, WK_NO_MEMORY, "out of memory while keeping a lowered call");
    *self =
        (wk_symbolic_graph){.references = 1, .graph = wk_graph_new(), .extras = *extras, .length = length};
    memcpy(self->tape, tape, sizeof *tape * (size_t)length);
    for (int i = 0; i < extras->count; i++) extras->retain(extras->objects[i]);
    bool is_copied = self->graph != NULL;
    for (wk_id id = 0; is_copied && id < graph->node_count; id++)
        is_copied = wk_graph_import_from(self->graph, graph, id, NULL) != WK_NO_VALUE;
    wk_status status = is_copied ? check_tape(self, error)
                                 : wk_fail(error, WK_NO_MEMORY, "out of memory while keeping a lowered call");
    if (status != WK_OK) wk_symbolic_release(self);
    *result = status == WK_OK ? self : NULL;
    return status;
}

void wk_symbolic_retain(wk_symbolic_graph *symbolic) { symbolic->references++; }

void wk_symbolic_release(wk_symbolic_graph *symbolic) {
    if (!symbolic || --symbolic->references > 0) return;
    for (int i = 0; i < symbolic->extras.count; i++) symbolic->extras.release(symbolic->extras.objects[i]);
    wk_graph_free(symbolic->graph);
    wk_free(symbolic);
}

/* Running a tape. Each function answers whether the graph still serves the call. */

typedef struct {
    const wk_symbolic_graph *symbolic;
    wk_assembly *assembly;
    const wk_terms *call;
    wk_segment_term *next_result;
    wk_number *registers;
    wk_id *renamed;
    /* The nodes before `next` have been added. `attributes` are its own, with those that the tape has set. */
    wk_id next;
    int64_t attributes[WK_MAX_ATTRIBUTES];
} machine;

static void load(machine *self, wk_id id) {
    const wk_graph *graph = self->symbolic->graph;
    self->next = id;
    for (int i = 0; id < graph->node_count && i < graph->nodes[id].attribute_count; i++)
        self->attributes[i] = graph->nodes[id].attributes[i];
}

static bool add_next(machine *self) {
    const wk_node *node = &self->symbolic->graph->nodes[self->next];
    wk_graph *graph = self->assembly->graph;
    wk_id operands[WK_MAX_OPERANDS];
    for (int i = 0; i < node->operand_count; i++) operands[i] = self->renamed[node->operands[i]];
    wk_id id =
        wk_graph_add(graph, node->op, node->operand_count, operands, node->attribute_count, self->attributes);
    if (id != WK_NO_VALUE) graph->nodes[id].precision = node->precision;
    self->renamed[self->next] = id;
    return id != WK_NO_VALUE;
}

static bool add_nodes_before(machine *self, int64_t end) {
    for (; self->next < end; load(self, self->next + 1))
        if (self->symbolic->graph->nodes[self->next].op != WK_OP_input && !add_next(self)) return false;
    return true;
}

/* The assembly's node for one of the symbolic graph's, or NULL. */
static const wk_node *added(machine *self, int64_t id) {
    if (!add_nodes_before(self, id + 1) || self->renamed[id] == WK_NO_VALUE) return NULL;
    return &self->assembly->graph->nodes[self->renamed[id]];
}

static bool bind(machine *self, const wk_segment_term *operand, int64_t input, bool is_number) {
    if (operand->id == WK_NO_VALUE || operand->is_number != is_number) return false;
    const wk_node *given = &self->assembly->graph->nodes[operand->id];
    const wk_node *expected = &self->symbolic->graph->nodes[input];
    self->renamed[input] = operand->id;
    return given->dtype == expected->dtype && given->shape.rank == expected->shape.rank;
}

static bool add_extra(machine *self, const wk_tape_instruction *extra) {
    wk_assembly *assembly = self->assembly;
    wk_id own = WK_NO_VALUE, *id = extra->c ? &assembly->shared_extras[extra->c - 1] : &own;
    if (*id == WK_NO_VALUE) {
        if (!add_nodes_before(self, extra->a) || self->next != extra->a ||
            self->symbolic->graph->nodes[extra->a].op != WK_OP_input ||
            assembly->extra_count == assembly->extra_capacity || !add_next(self))
            return false;
        assembly->extras[assembly->extra_count++] = self->symbolic->extras.objects[extra->b];
        *id = self->renamed[extra->a];
    }
    self->renamed[extra->a] = *id;
    return true;
}

static bool compute_real(wk_tape_op op, double a, double b, wk_number *result) {
    switch (op) {
    case WK_TAPE_add: result->real = a + b; return true;
    case WK_TAPE_sub: result->real = a - b; return true;
    case WK_TAPE_mul: result->real = a * b; return true;
    case WK_TAPE_div: result->real = a / b; return b != 0;
    case WK_TAPE_lt: result->integer = a < b; return true;
    case WK_TAPE_le: result->integer = a <= b; return true;
    case WK_TAPE_eq: result->integer = a == b; return true;
    default: return false;
    }
}

static bool compute_integer(wk_tape_op op, int64_t a, int64_t b, int64_t *result) {
    switch (op) {
    case WK_TAPE_add: return !__builtin_add_overflow(a, b, result);
    case WK_TAPE_sub: return !__builtin_sub_overflow(a, b, result);
    case WK_TAPE_mul: return !__builtin_mul_overflow(a, b, result);
    case WK_TAPE_lt: *result = a < b; return true;
    case WK_TAPE_le: *result = a <= b; return true;
    case WK_TAPE_eq: *result = a == b; return true;
    case WK_TAPE_min: *result = wk_min(a, b); return true;
    case WK_TAPE_max: *result = wk_max(a, b); return true;
    default: break;
    }
    if (b == 0 || a == INT64_MIN) return false;
    bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
    *result = op == WK_TAPE_div ? a / b - rounds_up : a % b + rounds_up * b;
    return true;
}

static void narrow_limits(wk_number_range *limits, double low, double high) {
    limits->low = limits->is_bounded ? fmax(limits->low, low) : low;
    limits->high = limits->is_bounded ? fmin(limits->high, high) : high;
    limits->is_bounded = true;
}

static bool run_on_operand(machine *self, const wk_tape_instruction *next, wk_number *result) {
    wk_segment_term *operand = self->call->operands[next->a];
    if (next->op == WK_TAPE_tensor) return bind(self, operand, next->b, false);
    if (next->op == WK_TAPE_stride) {
        result->integer = operand->strides[next->b];
        return !operand->is_number;
    }
    if (!operand->is_number) return false;
    *result = operand->number;
    if (next->op == WK_TAPE_number) return operand->id == WK_NO_VALUE && operand->dtype == next->b;
    if (next->op == WK_TAPE_variable) return bind(self, operand, next->b, true);
    if (!add_nodes_before(self, self->symbolic->graph->node_count)) return false;
    if (next->op == WK_TAPE_fix)
        operand->limits.is_fixed = true;
    else
        narrow_limits(&operand->limits, self->registers[next->b].real, self->registers[next->c].real);
    return true;
}

static bool run(machine *self, const wk_tape_instruction *next, wk_number *result) {
    const char *kinds = tape_fields[next->op];
    if (kinds[0] == 'o') return run_on_operand(self, next, result);
    wk_number a = kinds[0] == 'r' ? self->registers[next->a] : (wk_number){next->a};
    wk_number b = kinds[1] == 'r' ? self->registers[next->b] : (wk_number){next->b};
    switch ((wk_tape_op)next->op) {
    case WK_TAPE_extra: return add_extra(self, next);
    case WK_TAPE_constant: *result = a; return true;
    case WK_TAPE_size: {
        const wk_node *node = added(self, next->a);
        result->integer = node ? node->shape.sizes[next->b] : 0;
        return node != NULL;
    }
    case WK_TAPE_random_count: result->integer = self->assembly->random_count; return true;
    case WK_TAPE_real: result->real = (double)a.integer; return true;
    case WK_TAPE_single: result->real = (float)a.real; return true;
    case WK_TAPE_pow: return isfinite(result->real = pow(a.real, b.real));
    case WK_TAPE_sqrt: return isfinite(result->real = sqrt(a.real));
    case WK_TAPE_floor:
        result->integer = fabs(a.real) < 0x1p63 ? (int64_t)floor(a.real) : 0;
        return fabs(a.real) < 0x1p63;
    case WK_TAPE_guard: return a.integer == b.integer;
    case WK_TAPE_set:
    case WK_TAPE_increase:
        if (!add_nodes_before(self, next->a) || self->next != next->a) return false;
        return compute_integer(WK_TAPE_add, next->op == WK_TAPE_set ? 0 : self->attributes[next->b],
                               self->registers[next->c].integer, &self->attributes[next->b]);
    case WK_TAPE_result:
        if (!added(self, next->a)) return false;
        *self->next_result++ = (wk_segment_term){.id = self->renamed[next->a]};
        return true;
    case WK_TAPE_result_stride:
        self->next_result[-1].strides[next->a] = b.integer;
        return !self->next_result[-1].is_number;
    case WK_TAPE_result_number:
        *self->next_result++ = (wk_segment_term){WK_NO_VALUE, true, .dtype = (wk_dtype)next->b, .number = a};
        return true;
    case WK_TAPE_no_result: *self->next_result++ = (wk_segment_term){.id = WK_NO_VALUE}; return true;
    case WK_TAPE_randomize:
        return compute_integer(WK_TAPE_add, self->assembly->random_count, a.integer,
                               &self->assembly->random_count);
    default:
        return next->c ? compute_real((wk_tape_op)next->op, a.real, b.real, result)
                       : compute_integer((wk_tape_op)next->op, a.integer, b.integer, &result->integer);
    }
}

static bool run_tape(machine *self) {
    const wk_symbolic_graph *symbolic = self->symbolic;
    for (wk_id id = 0; id < symbolic->graph->node_count; id++) self->renamed[id] = WK_NO_VALUE;
    load(self, 0);
    for (int i = 0; i < symbolic->length; i++)
        if (!run(self, &symbolic->tape[i], &self->registers[i])) return false;
    return add_nodes_before(self, symbolic->graph->node_count);
}

wk_status wk_symbolic_apply(const wk_symbolic_graph *symbolic, wk_assembly *assembly, const wk_terms *call) {
    if (symbolic->operand_count > call->operand_count || symbolic->result_count != call->result_count)
        return WK_BAD_SHAPE;
    wk_number *room =
        wk_alloc_array((size_t)symbolic->length + (size_t)symbolic->graph->node_count, sizeof *room);
    if (!room) return WK_NO_MEMORY;
    wk_graph *graph = assembly->graph;
    const wk_assembly before = *assembly;
    int node_count = graph->node_count, input_count = graph->input_count;
    graph->error.status = WK_OK;
    machine self = {symbolic,      assembly, call,
                    call->results, room,     .renamed = (wk_id *)(room + symbolic->length)};
    bool serves = run_tape(&self);
    wk_free(room);
    if (serves) {
        for (int i = before.extra_count; i < assembly->extra_count; i++)
            symbolic->extras.retain(assembly->extras[i]);
        return WK_OK;
    }
    *assembly = before;
    graph->node_count = node_count;
    graph->input_count = input_count;
    return graph->error.status == WK_NO_MEMORY ? WK_NO_MEMORY : WK_BAD_SHAPE;
}
