/* Checking labels and indices without running a program.
 *
 * Most checks ask whether an operand lies in an interval. An operand that is in memory is simply read. For a
 * pending one, the ranges of what it is computed from often prove the answer. */
#include "base/numbers.h"
#include "ir/ranges.h"
#include "spmd/process.h"
#include "trace/state.h"
#include <string.h>

/* Floats are compared by their bits, which are in order from zero up; negative zero is `ignored`. */
struct wk_interval_check {
    wk_interval_check *next;
    int operand;
    const wk_node *part; /* the view of the operand that is checked; NULL for all of it */
    int64_t tag, lowest, highest, ignored;
    bool ignores;
};

/* Finding the checks in a fragment */

static int64_t bits_of(const wk_node *constant) {
    if (constant->dtype != WK_F32) return constant->attributes[1];
    float number = (float)wk_node_number(constant);
    int32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

/* Whether `condition` says just that `subject` is within bounds, to which it narrows the check's. */
static bool read_bounds(const wk_graph *graph, wk_id condition, wk_id subject, wk_interval_check *check) {
    const wk_node *node = &graph->nodes[condition];
    if (node->op == WK_OP_and)
        return read_bounds(graph, node->operands[0], subject, check) &&
               read_bounds(graph, node->operands[1], subject, check);
    if (node->op != WK_OP_lt && node->op != WK_OP_le) return false;
    bool is_upper = node->operands[0] == subject;
    const wk_node *bound = &graph->nodes[node->operands[is_upper]];
    if (node->operands[!is_upper] != subject || bound->op != WK_OP_constant) return false;
    int64_t bits = bits_of(bound), is_strict = node->op == WK_OP_lt;
    if (bits == INT64_MIN || bits == INT64_MAX || (wk_dtype_is_float(bound->dtype) && bits < 0)) return false;
    if (is_upper) check->highest = wk_min(check->highest, bits - is_strict);
    if (!is_upper) check->lowest = wk_max(check->lowest, bits + is_strict);
    return true;
}

/* The same for `!(subject != ignored)`, which is how a loss exempts a label. */
static bool read_ignored(const wk_graph *graph, wk_id condition, wk_id subject, wk_interval_check *check) {
    if (graph->nodes[condition].op != WK_OP_not) return false;
    const wk_node *node = &graph->nodes[graph->nodes[condition].operands[0]];
    if (node->op != WK_OP_ne || node->operands[0] != subject) return false;
    const wk_node *ignored = &graph->nodes[node->operands[1]];
    if (ignored->op != WK_OP_constant || wk_dtype_is_float(ignored->dtype)) return false;
    check->ignored = ignored->attributes[1];
    return check->ignores = true;
}

/* Whether the node has the elements of an input, or of one view of it, which then become the check's. */
static bool read_source(const wk_graph *graph, wk_id id, wk_interval_check *check) {
    for (; graph->nodes[id].op != WK_OP_input; id = graph->nodes[id].operands[0]) {
        const wk_node *node = &graph->nodes[id];
        if (node->op != WK_OP_view && node->op != WK_OP_cast) return false;
        const wk_node *operand = &graph->nodes[node->operands[0]];
        if (node->op == WK_OP_cast && (node->dtype != WK_I64 || wk_dtype_is_float(operand->dtype)))
            return false;
        if (node->op == WK_OP_cast) continue;
        wk_map map = wk_node_map(node);
        if (wk_shape_count(&node->shape) == wk_shape_count(&operand->shape) &&
            wk_map_is_dense(&node->shape, &map))
            continue;
        if (operand->op != WK_OP_input) return false;
        check->part = node;
    }
    check->operand = id; /* a fragment's inputs come first */
    return true;
}

static bool read_check(const wk_graph *graph, const wk_node *require, wk_interval_check *check) {
    wk_id subject = require->operands[0], condition = require->operands[1];
    const wk_node *node = &graph->nodes[condition];
    *check = (wk_interval_check){.tag = require->attributes[0], .lowest = INT64_MIN, .highest = INT64_MAX};
    if (node->op == WK_OP_or && read_ignored(graph, node->operands[0], subject, check))
        condition = node->operands[1];
    if (!read_source(graph, subject, check) || !read_bounds(graph, condition, subject, check)) return false;
    if (!wk_dtype_is_float(require->dtype)) return true;
    check->ignores = check->lowest == 0;
    check->ignored = require->dtype == WK_F32 ? INT32_MIN : INT64_MIN;
    return check->lowest >= 0 && check->highest < INT64_MAX;
}

bool wk_fragment_find_checks(wk_fragment *fragment) {
    const wk_graph *graph = fragment->graph;
    /* Eager skips some checks where there is nothing to compute, and a program does likewise. */
    bool is_empty = false;
    for (int i = 0; i < graph->output_count; i++)
        is_empty |= wk_shape_count(&graph->nodes[graph->outputs[i].value].shape) == 0;
    wk_interval_check check, **end = &fragment->checks;
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        if (!(wk_ops[node->op].flags & WK_CHECKS)) continue;
        if (is_empty || !read_check(graph, node, &check)) {
            fragment->has_other_checks = true;
            continue;
        }
        *end = WK_NEW(&fragment->arena, wk_interval_check, 1);
        if (!*end) return false;
        **end = check;
        end = &(*end)->next;
    }
    return true;
}

/* Reading memory */

typedef struct {
    const void *data;
    wk_dtype dtype;
    wk_shape shape;
    wk_map map;
} array;

/* False unless the value is ready and whole, or is a view of such a one. */
static bool find_array(const wk_value *value, const wk_node *part, array *found) {
    const wk_record *record = value->record;
    const wk_value *base = record && record->kind == WK_RECORD_VIEW ? record->operands[0] : value;
    if ((record && record->is_claimed) || !base->memory.data || base->sharding != WK_REPLICATED) return false;
    *found = (array){base->memory.data, base->dtype, value->shape, base->layout};
    if (record && !wk_map_compose(&value->shape, &record->map, &base->shape, &base->layout, &found->map))
        return false;
    if (part) {
        wk_map selection = wk_node_map(part), whole = found->map;
        found->shape = part->shape;
        if (!wk_map_compose(&part->shape, &selection, &value->shape, &whole, &found->map)) return false;
    }
    for (int d = 0; d < found->shape.rank; d++)
        if (found->map.strides[d] == 0) found->shape.sizes[d] = wk_min(found->shape.sizes[d], 1);
    return true;
}

static inline int64_t element_at(const void *data, wk_dtype dtype, int64_t at) {
    int64_t wide;
    int32_t narrow;
    switch (wk_dtype_size(dtype)) {
    case 8: return memcpy(&wide, (const int64_t *)data + at, sizeof wide), wide;
    case 4: return memcpy(&narrow, (const int32_t *)data + at, sizeof narrow), narrow;
    case 2: return ((const int16_t *)data)[at];
    default: return dtype == WK_I8 ? ((const int8_t *)data)[at] : ((const uint8_t *)data)[at];
    }
}

static inline void measure_row(const array *row, wk_dtype dtype, int64_t start, const int64_t *ignored,
                               wk_range *range) {
    int last = row->shape.rank - 1;
    int64_t count = last < 0 ? 1 : row->shape.sizes[last], stride = last < 0 ? 0 : row->map.strides[last];
    int64_t lowest = range->lowest, highest = range->highest;
    for (int64_t i = 0; i < count; i++) {
        int64_t element = element_at(row->data, dtype, start + i * stride);
        if (ignored && element == *ignored) continue;
        lowest = wk_min(lowest, element);
        highest = wk_max(highest, element);
    }
    *range = (wk_range){lowest, highest, 1};
}

/* Where the element with that row-major number lies. */
static int64_t position_of(const array *elements, int64_t number) {
    int64_t position = elements->map.offset;
    for (int d = elements->shape.rank; d-- > 0; number /= elements->shape.sizes[d])
        position += number % elements->shape.sizes[d] * elements->map.strides[d];
    return position;
}

static wk_range measure(array elements, const int64_t *ignored) {
    int64_t count = wk_shape_count(&elements.shape);
    wk_map from_start = elements.map;
    from_start.offset = 0;
    if (wk_map_is_dense(&elements.shape, &from_start)) {
        elements.shape = (wk_shape){1, {count}};
        elements.map.strides[0] = 1;
    }
    int64_t length = elements.shape.rank ? elements.shape.sizes[elements.shape.rank - 1] : 1;
    wk_range range = WK_EMPTY_RANGE;
    for (int64_t number = 0; number < count; number += length) {
        int64_t start = position_of(&elements, number);
        if (elements.dtype == WK_I64 && !ignored) {
            measure_row(&elements, WK_I64, start, NULL, &range); /* most indices get a loop of their own */
        } else {
            measure_row(&elements, elements.dtype, start, ignored, &range);
        }
    }
    return range;
}

/* The ranges of values */

static wk_range range_of(wk_value *value, const int64_t *ignored, int *visits);

static wk_range range_of_operand(const wk_range_search *search, wk_id input, const int64_t *ignored) {
    wk_value *value = ((const wk_record *)search->context)->operands[input];
    if (!wk_dtype_is_float(value->dtype)) return range_of(value, ignored, search->visits);
    /* F.pad passes its filler, such as the label to ignore, as a double. */
    double real;
    memcpy(&real, &value->scalar, sizeof real);
    if (value->dtype != WK_F64 || !wk_value_is_number(value) || !(real > INT32_MIN && real < INT32_MAX))
        return WK_ANY_RANGE;
    int64_t number = (int64_t)real;
    return ignored && number == *ignored ? WK_EMPTY_RANGE : (wk_range){number, number, 1};
}

static wk_range range_of_ready(wk_value *value, const int64_t *ignored) {
    array elements;
    if (!find_array(value, NULL, &elements)) return WK_ANY_RANGE;
    if (!value->has_range) value->range = measure(elements, NULL);
    value->has_range = true;
    bool is_at_an_end = ignored && (*ignored == value->range.lowest || *ignored == value->range.highest);
    return is_at_an_end ? measure(elements, ignored) : value->range;
}

static wk_range range_of(wk_value *value, const int64_t *ignored, int *visits) {
    const wk_record *record = value->record;
    array elements;
    if (!record) return range_of_ready(value, ignored);
    if (record->is_claimed || ++*visits > WK_RANGE_VISITS) return WK_ANY_RANGE;
    switch (record->kind) {
    case WK_RECORD_FRAGMENT: {
        const wk_graph *graph = record->fragment->graph;
        return wk_range_find(&(wk_range_search){graph, visits, range_of_operand, record},
                             graph->outputs[value->output].value, ignored);
    }
    case WK_RECORD_ZEROS: return (wk_range){0, 0, 0};
    case WK_RECORD_UPDATE:
        return wk_range_union(range_of(record->operands[0], ignored, visits),
                              range_of(record->operands[1], ignored, visits));
    default:
        /* The range of the whole is remembered, so it serves for a large part. */
        if (find_array(value, NULL, &elements) &&
            4 * wk_shape_count(&elements.shape) < wk_shape_count(&record->operands[0]->shape))
            return measure(elements, ignored);
        return range_of(record->operands[0], ignored, visits);
    }
}

/* Verdicts */

static bool passes(const wk_interval_check *check, wk_range range) {
    return range.lowest >= check->lowest && range.highest <= check->highest;
}

static wk_failure failure_on(const wk_interval_check *check, wk_dtype dtype, int64_t element) {
    if (dtype == WK_F32) {
        float single;
        memcpy(&single, &(int32_t){(int32_t)element}, sizeof single);
        memcpy(&element, &(double){single}, sizeof element);
    }
    return (wk_failure){check->tag, element, wk_dtype_is_float(dtype)};
}

static wk_check_result make_check(const wk_interval_check *check, wk_value *value, wk_failure *failure) {
    const int64_t *ignored = check->ignores ? &check->ignored : NULL;
    if (passes(check, range_of(value, ignored, &(int){0}))) return WK_CHECK_PASSES;
    array elements;
    if (!find_array(value, check->part, &elements)) return WK_CHECK_WAITS;
    if (passes(check, measure(elements, ignored))) return WK_CHECK_PASSES;
    for (int64_t number = 0;; number++) {
        int64_t element = element_at(elements.data, elements.dtype, position_of(&elements, number));
        if (passes(check, (wk_range){element, element, 1}) || (ignored && element == *ignored)) continue;
        *failure = failure_on(check, elements.dtype, element);
        return WK_CHECK_FAILS;
    }
}

wk_check_result wk_check_operands(const wk_fragment *fragment, wk_value *const *operands,
                                  wk_failure *failure) {
    bool waits = fragment->has_other_checks;
    for (const wk_interval_check *check = fragment->checks; check; check = check->next) {
        wk_check_result result = make_check(check, operands[check->operand], failure);
        if (result == WK_CHECK_FAILS) return result;
        waits |= result == WK_CHECK_WAITS;
    }
    return waits ? WK_CHECK_WAITS : WK_CHECK_PASSES;
}

/* Making checks that had to wait */

static bool waits_for_checks(const wk_record *record) {
    return record->may_fail && record->fragment->checks && record->thread == wk_trace_thread();
}

/* Floats are left alone: those that a loss checks are the model's output, so the step would be cut in two. */
static bool need_indices(const wk_record *record) {
    bool needs_any = false;
    for (const wk_interval_check *check = record->fragment->checks; check; check = check->next) {
        wk_value *value = record->operands[check->operand];
        if (wk_dtype_is_float(value->dtype) || make_check(check, value, &(wk_failure){0}) != WK_CHECK_WAITS)
            continue;
        if (value->record) needs_any = value->record->needed = true;
    }
    return needs_any;
}

static bool has_claimed_checks(void) {
    for (const wk_record *record = wk_the_trace.first; record; record = record->later)
        if (record->is_claimed && waits_for_checks(record)) return true;
    return false;
}

static wk_status check_indices(wk_trace_error *error) {
    if (wk_process_devices().count > 1) return WK_OK; /* split indices cannot be read here */
    if (has_claimed_checks()) wk_revoke_claims(false);
    bool needs_any = false;
    for (const wk_record *record = wk_the_trace.first; record; record = record->later)
        if (waits_for_checks(record)) needs_any |= need_indices(record);
    if (needs_any) WK_TRY(wk_run_until(0, error));
    for (wk_record *record = wk_the_trace.first; record; record = record->later) {
        if (!waits_for_checks(record)) continue;
        wk_blame blame = {.culprit = record, .since = record->serial, .thread = record->thread};
        wk_failure failure;
        wk_check_result result = wk_check_operands(record->fragment, record->operands, &failure);
        if (result == WK_CHECK_PASSES && record->live_outputs > 0) record->may_fail = false;
        if (result != WK_CHECK_FAILS) continue;
        if (wk_has_claims(false)) { /* which no work may be dropped beside */
            wk_revoke_claims(false);
            return check_indices(error);
        }
        wk_fail_on_value(&blame.error, &failure, WK_MET_AT_BARRIER);
        wk_drop_work(&blame);
        *error = blame.error;
        return WK_BAD_VALUE;
    }
    return WK_OK;
}

static wk_status run_checks(wk_trace_error *error) {
    /* A program would take every process, and the others may not be making their checks. */
    if (wk_process_devices().local_count < wk_process_devices().count) return WK_OK;
    for (wk_record *record = wk_the_trace.first; record; record = record->later)
        record->needed = record->may_fail && record->thread == wk_trace_thread();
    return wk_run_until(0, error);
}

wk_status wk_trace_make_checks(bool all, wk_trace_error *error) {
    wk_trace_enter();
    wk_status status = wk_hear_of_failure(error);
    if (status == WK_OK) status = all ? run_checks(error) : check_indices(error);
    wk_trace_leave();
    return status;
}
