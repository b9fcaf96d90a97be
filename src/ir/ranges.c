#include "ir/ranges.h"
#include "base/numbers.h"

/* Arithmetic is followed only within these bounds, where it cannot wrap. */
#define LIMIT ((int64_t)1 << 61)

/* That the element of a bool which stands at the same place is true, or is false. */
typedef struct {
    wk_id condition; /* or WK_NO_VALUE */
    bool holds;
    const int64_t *ignored; /* unless NULL: also that the element itself is not this number */
} fact;

static const fact no_fact = {WK_NO_VALUE, false, NULL};

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static bool is_bounded(wk_range range) {
    return range.lowest > -LIMIT && range.lowest <= range.highest && range.highest < LIMIT;
}

wk_range wk_range_union(wk_range a, wk_range b) {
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
    if (comparison->operands[!is_left] != id || other->op != WK_OP_constant) return WK_ANY_RANGE;
    int64_t bound = other->attributes[1], is_strict = (comparison->op == WK_OP_lt) == holds;
    if (bound <= -LIMIT || bound >= LIMIT) return WK_ANY_RANGE;
    return is_left == holds ? (wk_range){INT64_MIN, bound - is_strict, 1}
                            : (wk_range){bound + is_strict, INT64_MAX, 1};
}

/* The bounds on `id` that follow from `premise`, where `known` holds too. */
static wk_range implied(const wk_range_search *self, fact premise, fact known, wk_id id) {
    if (premise.condition == WK_NO_VALUE || ++*self->visits > WK_RANGE_VISITS) return WK_ANY_RANGE;
    if (premise.condition == known.condition && premise.holds != known.holds) return WK_EMPTY_RANGE;
    const wk_node *node = &self->graph->nodes[premise.condition];
    switch (node->op) {
    case WK_OP_lt:
    case WK_OP_le: return compared(self->graph, node, premise.holds, id);
    case WK_OP_not: return implied(self, (fact){node->operands[0], !premise.holds, NULL}, known, id);
    case WK_OP_and:
    case WK_OP_or: {
        wk_range a = implied(self, (fact){node->operands[0], premise.holds, NULL}, known, id);
        wk_range b = implied(self, (fact){node->operands[1], premise.holds, NULL}, known, id);
        return (node->op == WK_OP_and) == premise.holds ? narrowed(a, b) : wk_range_union(a, b);
    }
    default: return WK_ANY_RANGE;
    }
}

static wk_range sum(wk_range a, wk_range b) {
    if (!is_bounded(a) || !is_bounded(b)) return WK_ANY_RANGE;
    return (wk_range){a.lowest + b.lowest, a.highest + b.highest, common_divisor(a.multiple, b.multiple)};
}

static wk_range product(wk_range a, wk_range b) {
    wk_range result;
    if (!is_bounded(a) || !is_bounded(b) || a.lowest < 0 || b.lowest < 0 ||
        __builtin_mul_overflow(a.highest, b.highest, &result.highest) ||
        __builtin_mul_overflow(a.multiple, b.multiple, &result.multiple))
        return WK_ANY_RANGE;
    result.lowest = a.lowest * b.lowest;
    return result;
}

static wk_range negated(wk_range a) {
    return is_bounded(a) ? (wk_range){-a.highest, -a.lowest, a.multiple} : WK_ANY_RANGE;
}

static wk_range larger(wk_range a, wk_range b) {
    return (wk_range){wk_max(a.lowest, b.lowest), wk_max(a.highest, b.highest), 1};
}

static wk_range smaller(wk_range a, wk_range b) {
    return (wk_range){wk_min(a.lowest, b.lowest), wk_min(a.highest, b.highest), 1};
}

static wk_range up_to(int64_t count) { return (wk_range){0, count - 1, 1}; }

static wk_range range_where(const wk_range_search *self, wk_id id, fact known);

/* For ops that compute their elements. */
static wk_range calculated(const wk_range_search *self, const wk_node *node, fact known) {
    const wk_id *operands = node->operands;
    const wk_shape *shape = &self->graph->nodes[operands[0]].shape;
    wk_range of[3];
    switch (node->op) {
    case WK_OP_argsort:
    case WK_OP_argtopk: return up_to(shape->sizes[node->attributes[0]]);
    case WK_OP_max_pool_index: return up_to(shape->sizes[2] * shape->sizes[3]);
    case WK_OP_cumsum:
        return product(range_where(self, operands[0], no_fact),
                       (wk_range){1, shape->sizes[node->attributes[0]], 1});
    case WK_OP_add:
    case WK_OP_sub:
    case WK_OP_mul:
    case WK_OP_maximum:
    case WK_OP_minimum:
    case WK_OP_clamp: break;
    default: return WK_ANY_RANGE;
    }
    for (int i = 0; i < WK_COUNT_OF(of); i++)
        of[i] = i < node->operand_count ? range_where(self, operands[i], known) : WK_ANY_RANGE;
    switch (node->op) {
    case WK_OP_add: return sum(of[0], of[1]);
    case WK_OP_sub: return sum(of[0], negated(of[1]));
    case WK_OP_mul: return product(of[0], of[1]);
    case WK_OP_maximum: return larger(of[0], of[1]);
    case WK_OP_minimum: return smaller(of[0], of[1]);
    default: return smaller(larger(of[0], of[1]), of[2]);
    }
}

/* Most ops that yield indices only pass elements on. */
static wk_range computed(const wk_range_search *self, wk_id id, fact known) {
    const wk_node *node = &self->graph->nodes[id];
    const wk_id *operands = node->operands;
    fact elsewhere = {WK_NO_VALUE, false, known.ignored};
    switch (node->op) {
    case WK_OP_input: return self->of_input ? self->of_input(self, id, known.ignored) : WK_ANY_RANGE;
    case WK_OP_constant: {
        int64_t value = node->attributes[1];
        if (known.ignored && value == *known.ignored) return WK_EMPTY_RANGE;
        return value <= -LIMIT ? WK_ANY_RANGE : (wk_range){value, value, wk_abs(value)};
    }
    case WK_OP_iota: return up_to(wk_shape_count(&node->shape));
    case WK_OP_undefined: return WK_EMPTY_RANGE;
    case WK_OP_view:
    case WK_OP_gather:
    case WK_OP_amax:
    case WK_OP_amin: return range_where(self, operands[0], elsewhere);
    case WK_OP_update:
        return wk_range_union(range_where(self, operands[0], elsewhere),
                              range_where(self, operands[1], elsewhere));
    case WK_OP_cast: /* only the widest type is sure to leave the ignored number as it is */
        if (node->dtype != WK_I64) known.ignored = NULL;
        if (self->graph->nodes[operands[0]].op == WK_OP_input && node->dtype != WK_BOOL)
            return computed(self, operands[0], known);
        return range_where(self, operands[0], known);
    case WK_OP_copy:
    case WK_OP_shard: return range_where(self, operands[0], known);
    case WK_OP_select:
        return wk_range_union(range_where(self, operands[1], (fact){operands[0], true, known.ignored}),
                              range_where(self, operands[2], (fact){operands[0], false, known.ignored}));
    case WK_OP_require: {
        wk_range checked = implied(self, (fact){operands[1], true, NULL}, known, operands[0]);
        return narrowed(range_where(self, operands[0], known), checked);
    }
    default: return calculated(self, node, (fact){known.condition, known.holds, NULL});
    }
}

/* A result beyond the type has wrapped. */
static wk_range within_type(wk_range range, wk_dtype dtype) {
    int64_t highest = dtype == WK_BOOL ? 1 : INT64_MAX >> (64 - 8 * wk_dtype_size(dtype) - (dtype == WK_U8));
    wk_range all = {dtype == WK_BOOL || dtype == WK_U8 ? 0 : -highest - 1, highest, 1};
    return range.lowest >= all.lowest && range.highest <= all.highest ? range : all;
}

static wk_range range_where(const wk_range_search *self, wk_id id, fact known) {
    wk_dtype dtype = self->graph->nodes[id].dtype;
    if (++*self->visits > WK_RANGE_VISITS || wk_dtype_is_float(dtype)) return WK_ANY_RANGE;
    wk_range bounds = implied(self, known, no_fact, id);
    return narrowed(within_type(computed(self, id, known), dtype), bounds);
}

wk_range wk_range_find(const wk_range_search *search, wk_id id, const int64_t *ignored) {
    return range_where(search, id, (fact){WK_NO_VALUE, false, ignored});
}

wk_range wk_range_of(const wk_graph *graph, wk_id id) {
    return wk_range_find(&(wk_range_search){.graph = graph, .visits = &(int){0}}, id, NULL);
}
