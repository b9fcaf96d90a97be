#include "spmd/partitioner/ranges.h"
#include "base/numbers.h"

/* Arithmetic is followed only within these bounds, where it cannot wrap. */
#define LIMIT ((int64_t)1 << 61)
enum { MOST_VISITS = 256 };

static const wk_range anything = {INT64_MIN, INT64_MAX, 1}, nothing = {INT64_MAX, INT64_MIN, 0};

/* That the element of a bool which stands at the same place is true, or is false. */
typedef struct {
    wk_id condition; /* or WK_NO_VALUE */
    bool holds;
} fact;

static const fact no_fact = {WK_NO_VALUE, false};

typedef struct {
    const wk_graph *graph;
    int visits;
} search;

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static bool is_bounded(wk_range range) {
    return range.lowest > -LIMIT && range.lowest <= range.highest && range.highest < LIMIT;
}

static wk_range either(wk_range a, wk_range b) {
    return (wk_range){wk_min(a.lowest, b.lowest), wk_max(a.highest, b.highest),
                      common_divisor(a.multiple, b.multiple)};
}

static wk_range narrowed(wk_range range, wk_range bounds) {
    return (wk_range){wk_max(range.lowest, bounds.lowest), wk_min(range.highest, bounds.highest),
                      range.multiple};
}

static wk_range compared(const wk_graph *graph, const wk_node *comparison, bool holds, wk_id id) {
    bool is_left = comparison->operands[0] == id;
    const wk_node *other = &graph->nodes[comparison->operands[is_left]];
    if (comparison->operands[!is_left] != id || other->op != WK_OP_constant) return anything;
    int64_t bound = other->attributes[1], is_strict = (comparison->op == WK_OP_lt) == holds;
    if (bound <= -LIMIT || bound >= LIMIT) return anything;
    return is_left == holds ? (wk_range){INT64_MIN, bound - is_strict, 1}
                            : (wk_range){bound + is_strict, INT64_MAX, 1};
}

/* The bounds on `id` that follow from `premise`, where `known` holds too. */
static wk_range implied(search *self, fact premise, fact known, wk_id id) {
    if (premise.condition == WK_NO_VALUE || ++self->visits > MOST_VISITS) return anything;
    if (premise.condition == known.condition && premise.holds != known.holds) return nothing;
    const wk_node *node = &self->graph->nodes[premise.condition];
    switch (node->op) {
    case WK_OP_lt:
    case WK_OP_le: return compared(self->graph, node, premise.holds, id);
    case WK_OP_not: return implied(self, (fact){node->operands[0], !premise.holds}, known, id);
    case WK_OP_and:
    case WK_OP_or: {
        wk_range a = implied(self, (fact){node->operands[0], premise.holds}, known, id);
        wk_range b = implied(self, (fact){node->operands[1], premise.holds}, known, id);
        return (node->op == WK_OP_and) == premise.holds ? narrowed(a, b) : either(a, b);
    }
    default: return anything;
    }
}

static wk_range sum(wk_range a, wk_range b) {
    if (!is_bounded(a) || !is_bounded(b)) return anything;
    return (wk_range){a.lowest + b.lowest, a.highest + b.highest, common_divisor(a.multiple, b.multiple)};
}

static wk_range product(wk_range a, wk_range b) {
    wk_range result;
    if (!is_bounded(a) || !is_bounded(b) || a.lowest < 0 || b.lowest < 0 ||
        __builtin_mul_overflow(a.highest, b.highest, &result.highest) ||
        __builtin_mul_overflow(a.multiple, b.multiple, &result.multiple))
        return anything;
    result.lowest = a.lowest * b.lowest;
    return result;
}

static wk_range clamped(wk_range low, wk_range high) {
    return (wk_range){wk_min(low.lowest, high.lowest), high.highest, 1};
}

static wk_range range_where(search *self, wk_id id, fact known);

static wk_range computed(search *self, const wk_node *node, fact known) {
    const wk_id *operands = node->operands;
    switch (node->op) {
    case WK_OP_constant: {
        int64_t value = node->attributes[1];
        return value <= -LIMIT ? anything : (wk_range){value, value, wk_abs(value)};
    }
    case WK_OP_iota: return (wk_range){0, wk_shape_count(&node->shape) - 1, 1};
    case WK_OP_view: return range_where(self, operands[0], no_fact);
    case WK_OP_copy:
    case WK_OP_shard: return range_where(self, operands[0], known);
    case WK_OP_add: return sum(range_where(self, operands[0], known), range_where(self, operands[1], known));
    case WK_OP_mul:
        return product(range_where(self, operands[0], known), range_where(self, operands[1], known));
    case WK_OP_clamp:
        return clamped(range_where(self, operands[1], known), range_where(self, operands[2], known));
    case WK_OP_select:
        return either(range_where(self, operands[1], (fact){operands[0], true}),
                      range_where(self, operands[2], (fact){operands[0], false}));
    case WK_OP_require: {
        wk_range checked = implied(self, (fact){operands[1], true}, known, operands[0]);
        return narrowed(range_where(self, operands[0], known), checked);
    }
    default: return anything;
    }
}

static wk_range range_where(search *self, wk_id id, fact known) {
    if (++self->visits > MOST_VISITS) return anything;
    wk_range bounds = implied(self, known, no_fact, id);
    return narrowed(computed(self, &self->graph->nodes[id], known), bounds);
}

wk_range wk_range_of(const wk_graph *graph, wk_id id) {
    return range_where(&(search){graph, 0}, id, no_fact);
}
