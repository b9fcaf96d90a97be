/* What a loaded model's functions call between their programs. Each function here leaves the results that it
 * has made, also on failure, in places that were NULL. */
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "function/iteration.h"
#include "model/host.h"
#include <string.h>

wk_object wk_builtins[WK_BUILTIN_COUNT] = {
    {WK_A_BUILTIN, .builtin = WK_NOTHING},    {WK_A_BUILTIN, .builtin = WK_ITEM},
    {WK_A_BUILTIN, .builtin = WK_SEED},       {WK_A_BUILTIN, .builtin = WK_COND},
    {WK_A_BUILTIN, .builtin = WK_WHILE_LOOP}, {WK_A_BUILTIN, .builtin = WK_SCAN},
    {WK_A_BUILTIN, .builtin = WK_CALL},       {WK_A_BUILTIN, .builtin = WK_GROUPED},
};

static bool call_body(const wk_object *body, wk_object *const *inputs, int count, wk_object **outputs,
                      int output_count) {
    if (body->kind != WK_A_FUNCTION || wk_function_input_count(body->function) != count ||
        wk_function_output_count(body->function) != output_count)
        return wk_host_refuse("control flow has a body that does not fit");
    /* A body is no argument, so calls nest no deeper than the file's functions do. */
    for (int i = 0; i < count; i++)
        if (inputs[i]->kind > WK_A_NUMBER) return wk_host_refuse("a body's input is no array or number");
    if (!wk_host_call_function(body->function, inputs, outputs)) return false;
    for (int i = 0; i < output_count; i++)
        if (outputs[i]->kind > WK_A_NUMBER) return wk_host_refuse("a body's result is no array or number");
    return true;
}

/* Of a number, or of an array of one bool, i64 or f64. */
static bool read_scalar(const wk_object *object, wk_number *number) {
    if (object->kind == WK_A_NUMBER) return *number = object->number, true;
    if (object->kind != WK_AN_ARRAY || wk_shape_count(&object->shape) != 1)
        return wk_host_refuse("an array is no scalar");
    number->integer = 0;
    memcpy(number, object->data, (size_t)wk_dtype_size(object->dtype));
    return true;
}

static bool call_loop_body(void *body, void *const *inputs, int count, void **outputs, int output_count) {
    return call_body(body, (wk_object *const *)inputs, count, (wk_object **)outputs, output_count);
}

static bool is_true(void *object, bool *truth) {
    wk_number number;
    if (!read_scalar(object, &number)) return false;
    *truth = number.integer != 0;
    return true;
}

static void *copy_of_row(void *pointer, int64_t row) {
    const wk_object *array = pointer;
    wk_shape shape = {.rank = array->shape.rank - 1};
    memcpy(shape.sizes, array->shape.sizes + 1, sizeof *shape.sizes * (size_t)shape.rank);
    wk_object form = wk_dense_array(array->dtype, &shape, NULL),
              *copy = wk_new_array(form, wk_array_bytes(&form));
    if (copy && copy->pool_bytes)
        memcpy(copy->data, (char *)array->data + (size_t)row * copy->pool_bytes, copy->pool_bytes);
    return copy;
}

static bool stack(void **place, int64_t rows, int64_t row, void *pointer) {
    wk_object **whole = (wk_object **)place;
    const wk_object *part = pointer;
    if (!wk_is_dense_array(part) || part->shape.rank == WK_MAX_RANK)
        return wk_host_refuse("a scan's result cannot be stacked");
    wk_shape shape = {part->shape.rank + 1, {rows}};
    memcpy(shape.sizes + 1, part->shape.sizes, sizeof *shape.sizes * (size_t)part->shape.rank);
    int64_t count = rows;
    for (int axis = 1; axis < shape.rank; axis++)
        if (__builtin_mul_overflow(count, wk_max(shape.sizes[axis], 1), &count) || count >> 48)
            return wk_host_no_memory();
    size_t bytes = wk_array_bytes(part);
    if (!*whole && !(*whole = wk_new_array(wk_dense_array(part->dtype, &shape, NULL), bytes * (size_t)rows)))
        return false;
    if ((*whole)->dtype != part->dtype || !wk_shape_equal(&(*whole)->shape, &shape))
        return wk_host_refuse("a scan's results differ in shape");
    if (bytes) memcpy((char *)(*whole)->data + (size_t)row * bytes, part->data, bytes);
    return true;
}

/* The arrays to scan follow the carried values, in `given` as among the loop's inputs. */
static bool scan(wk_iteration *self, int64_t carried, int64_t scanned, wk_object *const *given) {
    if (carried < 0 || carried > self->output_count || scanned < 1 || scanned > self->input_count - carried)
        return wk_host_refuse("a scan's counts do not fit");
    for (int64_t i = carried; i < carried + scanned; i++)
        if (!wk_is_dense_array(given[i]) || given[i]->shape.rank == 0 ||
            given[i]->shape.sizes[0] != given[carried]->shape.sizes[0])
            return wk_host_refuse("a scan's arrays do not fit");
    int64_t rows = given[carried]->shape.sizes[0];
    if (rows == 0) return wk_host_fail(WK_BAD_SHAPE, "a scan or a map has no rows");
    self->carried = (int)carried;
    return wk_scan_rows(self, (void *const *)given + carried, (int)scanned, rows);
}

/* while_loop(condition, body, inputs...) or scan(body, carried count, scanned count, inputs...) */
static bool run_loop(wk_builtin builtin, wk_object *const *arguments, int count, void **results,
                     int result_count) {
    static const wk_iteration_host host = {wk_object_release, call_loop_body, is_true, copy_of_row, stack};
    const bool is_scan = builtin == WK_SCAN;
    const int first = 2 + is_scan, inputs = count - first, total = inputs + result_count + 1;
    if (!is_scan && result_count > inputs) return wk_host_refuse("a loop carries more than it takes");
    void **room = (void **)wk_alloc_array((size_t)total, sizeof *room);
    if (!room) return wk_host_no_memory();
    wk_iteration self = {&host,  arguments[!is_scan], room,        results, room + inputs,
                         inputs, result_count,        result_count};
    for (int i = 0; i < inputs; i++) wk_object_retain(room[i] = arguments[first + i]);
    wk_number carried, scanned;
    bool has_run = is_scan ? read_scalar(arguments[1], &carried) && read_scalar(arguments[2], &scanned) &&
                                 scan(&self, carried.integer, scanned.integer, arguments + first)
                           : wk_repeat(&self, arguments[0], false);
    for (int i = 0; i < total; i++) wk_object_release(room[i]);
    wk_free((void *)room);
    return has_run;
}

/* Puts body(those rows, weight) into the same rows of `*whole`, which the first call makes. */
static bool apply_to_rows(const wk_object *body, const wk_object *input, int64_t first, int64_t end,
                          wk_object *weight, wk_object **whole) {
    size_t size = (size_t)wk_dtype_size(input->dtype);
    wk_object rows = wk_dense_array(input->dtype, &(wk_shape){2, {end - first, input->shape.sizes[1]}},
                                    (char *)input->data + size * (size_t)(first * input->shape.sizes[1]));
    wk_object *part = NULL;
    if (!call_body(body, (wk_object *[]){&rows, weight}, 2, &part, 1)) return wk_object_release(part), false;
    wk_shape shape = {2, {input->shape.sizes[0], part->shape.sizes[1]}};
    int64_t count;
    bool fits = wk_is_dense_array(part) && part->shape.rank == 2 && part->shape.sizes[0] == end - first &&
                !__builtin_mul_overflow(shape.sizes[0], shape.sizes[1], &count) && !(count >> 48) &&
                (!*whole || ((*whole)->dtype == part->dtype && wk_shape_equal(&(*whole)->shape, &shape)));
    size_t row_bytes = (size_t)wk_dtype_size(part->dtype) * (size_t)shape.sizes[1];
    if (fits && !*whole)
        *whole = wk_new_array(wk_dense_array(part->dtype, &shape, NULL), row_bytes * (size_t)shape.sizes[0]);
    if (fits && *whole)
        memcpy((char *)(*whole)->data + row_bytes * (size_t)first, part->data, wk_array_bytes(part));
    wk_object_release(part);
    return fits ? *whole != NULL : wk_host_refuse("a group's result does not fit");
}

/* grouped(body, rows, the i32 end of each group, a weight for each group...), as for a mixture of experts. */
static bool run_groups(wk_object *const *arguments, int groups, wk_object **result) {
    const wk_object *input = arguments[1], *ends = arguments[2];
    if (!wk_is_dense_array(input) || input->shape.rank != 2 || !wk_is_dense_array(ends) ||
        ends->dtype != WK_I32 || wk_shape_count(&ends->shape) != groups)
        return wk_host_refuse("groups do not fit their rows");
    int64_t first = 0;
    for (int group = 0; group < groups; group++) {
        int64_t end = wk_min(((const int32_t *)ends->data)[group], input->shape.sizes[0]);
        if (end <= first) continue;
        if (!apply_to_rows(arguments[0], input, first, end, arguments[3 + group], result)) return false;
        first = end;
    }
    return (first && first == input->shape.sizes[0]) || wk_host_refuse("groups leave rows out");
}

bool wk_call_builtin(void *pointer, void *const *given, int count, void **results, int result_count) {
    static _Atomic uint64_t seeds;
    const wk_object *callee = pointer;
    wk_object *const *arguments = (wk_object *const *)given;
    wk_builtin builtin = callee->kind == WK_A_BUILTIN ? callee->builtin : WK_NOTHING;
    wk_number number;
    if (builtin == WK_SEED && result_count == -1) {
        number.integer = (int64_t)wk_hash((uint64_t)wk_os_nanoseconds(), ++seeds);
        wk_object *seed = *results =
            wk_new_array(wk_dense_array(WK_I64, &(wk_shape){0}, NULL), sizeof number);
        return seed && memcpy(seed->data, &number, sizeof number);
    }
    if (builtin == WK_ITEM && count == 1 && result_count == -1)
        return read_scalar(arguments[0], &number) && (*results = wk_new_number(arguments[0]->dtype, number));
    if (builtin == WK_COND && count >= 3 && result_count >= 0)
        return read_scalar(arguments[0], &number) &&
               call_body(arguments[number.integer ? 1 : 2], arguments + 3, count - 3, (wk_object **)results,
                         result_count);
    if (builtin == WK_CALL && count >= 1 && result_count >= 0)
        return arguments[0]->kind == WK_A_CALLBACK
                   ? arguments[0]->callback(arguments[0]->context, arguments + 1, count - 1,
                                            (wk_object **)results, result_count)
                   : call_body(arguments[0], arguments + 1, count - 1, (wk_object **)results, result_count);
    if (builtin == WK_GROUPED && count > 3 && result_count == 1)
        return run_groups(arguments, count - 3, (wk_object **)results);
    if ((builtin == WK_WHILE_LOOP || builtin == WK_SCAN) && count >= 3 && result_count >= 0)
        return run_loop(builtin, arguments, count, results, result_count);
    if (builtin == WK_NOTHING && count == 2 && result_count == 0) /* as a segment's copier */
        return wk_host_fail(WK_BAD_ARGUMENT, "an input lies in the state that the call writes; pass a copy");
    return wk_host_refuse("a call has no callee, or other arguments than its callee takes");
}
