/* Random graphs with random shardings match the run on one device. An argument sets the number of graphs. */
#include "compiler/cache.h"
#include "ir/attention.h"
#include "passes/passes.h"
#include "random_graphs.h"
#include "sharded_runs.h"

typedef struct {
    int axis_count;
    int64_t sizes[3];
    int devices[MOST_RANKS];
} mesh;

static int device_count;
static mesh usual_mesh;
static bool is_exact;

static mesh random_mesh(void) {
    mesh made = {0};
    for (int left = device_count; left > 1 || made.axis_count == 0;
         left /= (int)made.sizes[made.axis_count++]) {
        int64_t size = made.axis_count == 2 ? left : random_between(1, left);
        while (left % size) size++;
        made.sizes[made.axis_count] = size;
    }
    bool shuffles = one_in(4);
    for (int i = 0; i < device_count; i++) {
        int other = shuffles ? (int)random_between(0, i) : i;
        made.devices[i] = made.devices[other];
        made.devices[other] = i;
    }
    return made;
}

static wk_sharding random_sharding(wk_id value) {
    mesh chosen = one_in(12) ? random_mesh() : usual_mesh;
    wk_spec spec = {.rank = shape_of(value).rank};
    int first = (int)random_between(0, 2);
    for (int i = 0; spec.rank && i < chosen.axis_count; i++) {
        int d = (int)random_between(0, spec.rank - 1);
        if (!one_in(4)) spec.axes[d][spec.axis_counts[d]++] = (first + i) % chosen.axis_count;
    }
    wk_sharding sharding;
    wk_error error;
    CHECK(wk_sharding_get(&(wk_mesh){chosen.axis_count, chosen.sizes, chosen.devices}, &spec, &sharding,
                          &error) == WK_OK,
          "%s", error.message);
    return sharding;
}

static wk_id integer(int64_t value) {
    return wk_graph_add_constant(graph, WK_I64, &(wk_shape){0}, (double)value);
}
static wk_id binary(wk_op op, wk_id a, wk_id b) { return add(op, (wk_id[]){a, b}, 0, NULL); }
static wk_id cast(wk_id value, wk_dtype dtype) { return add(WK_OP_cast, &value, 1, (int64_t[]){dtype}); }

/* Below `size`, and checked as the lowering does it. */
static wk_id checked_index(wk_shape shape, int64_t size) {
    wk_id magnitude = add(WK_OP_abs, (wk_id[]){cast(shaped(shape), WK_I64)}, 0, NULL);
    wk_id index = binary(WK_OP_rem, binary(WK_OP_mul, magnitude, integer(5)), integer(size));
    wk_id holds =
        binary(WK_OP_and, binary(WK_OP_le, integer(0), index), binary(WK_OP_lt, index, integer(size)));
    return add(WK_OP_require, (wk_id[]){index, holds}, 1, (int64_t[]){1});
}

/* As gather, index_select, scatter_add and index_copy do it, along one dimension. */
static wk_id random_lookup(wk_id table) {
    wk_shape shape = shape_of(table);
    if (!shape.rank || !wk_shape_count(&shape)) return table;
    int along = (int)random_between(0, shape.rank - 1);
    wk_map map = wk_map_row_major(&shape);
    int64_t size = shape.sizes[along], stride = map.strides[along], attributes[WK_MAX_ATTRIBUTES] = {0};
    shape.sizes[along] = random_between(1, 8);
    map.strides[along] = 0;
    wk_shape index_shape = shape;
    for (int d = 0, takes_slices = one_in(2); d < shape.rank; d++)
        if (takes_slices && d != along) index_shape.sizes[d] = 1;
    wk_id index = binary(WK_OP_mul, checked_index(index_shape, size), integer(stride));
    size_t bytes = sizeof(int64_t) * (size_t)shape.rank;
    if (one_in(2)) {
        memcpy(attributes + 1, shape.sizes, bytes);
        memcpy(attributes + 1 + shape.rank, map.strides, bytes);
        return add(WK_OP_gather, (wk_id[]){table, index}, 1 + 2 * shape.rank, attributes);
    }
    attributes[0] = random_between(0, 2) > 0;
    memcpy(attributes + 2, map.strides, bytes);
    return bounded(add(WK_OP_scatter, (wk_id[]){table, shaped(shape), index}, 2 + shape.rank, attributes));
}

/* A slice whose offset only the run knows. */
static wk_id random_moving_slice(wk_id table) {
    wk_shape shape = shape_of(table);
    if (!shape.rank || !wk_shape_count(&shape)) return table;
    wk_map map = wk_map_row_major(&shape);
    int along = (int)random_between(0, shape.rank - 1);
    int64_t start = random_between(0, shape.sizes[along] - 1), attributes[WK_MAX_ATTRIBUTES] = {0};
    shape.sizes[along] = random_between(1, shape.sizes[along] - start);
    wk_id shift = cast(scalar((double)(start * map.strides[along])), WK_I64);
    size_t bytes = sizeof(int64_t) * (size_t)shape.rank;
    if (one_in(2)) {
        memcpy(attributes + 2, map.strides, bytes);
        return add(WK_OP_scatter, (wk_id[]){table, shaped(shape), shift}, 2 + shape.rank, attributes);
    }
    memcpy(attributes + 1, shape.sizes, bytes);
    memcpy(attributes + 1 + shape.rank, map.strides, bytes);
    return add(WK_OP_gather, (wk_id[]){table, shift}, 1 + 2 * shape.rank, attributes);
}

/* The same elements, with factors moved between dimensions. */
static wk_id random_reshape(wk_id value) {
    wk_shape shape = {.rank = (int)random_between(1, 4)};
    int64_t left = wk_shape_count(&graph->nodes[value].shape);
    for (int d = 0; d < shape.rank; left /= shape.sizes[d++]) {
        if (left == 0) return value;
        shape.sizes[d] = d == shape.rank - 1 ? left : wk_min(random_between(1, 8), left);
        while (left % shape.sizes[d]) shape.sizes[d]--;
    }
    return wk_add_reshape(graph, value, &shape);
}

static wk_id random_draw(wk_id like) {
    wk_shape shape = shape_of(like);
    wk_id bits = binary(WK_OP_philox, integer(7), add(WK_OP_iota, NULL, shape.rank, shape.sizes));
    return binary(WK_OP_sub, like, cast(binary(WK_OP_and, cast(bits, WK_I64), integer(3)), WK_F32));
}

/* Sums of products share a collective. */
static wk_id random_products(wk_id a) {
    wk_shape shape = shape_of(a), other = shape;
    if (shape.rank != 2 && shape.rank != 3) return a;
    other.sizes[shape.rank - 2] = shape.sizes[shape.rank - 1];
    other.sizes[shape.rank - 1] = random_between(1, 8);
    wk_id sum = binary(WK_OP_matmul, a, shaped(other));
    if (one_in(2))
        sum = binary(one_in(2) ? WK_OP_add : WK_OP_sub, sum,
                     binary(WK_OP_matmul, shaped(shape), shaped(other)));
    return bounded(one_in(2) ? random_view(sum) : sum);
}

static wk_id random_window_op(wk_id image) {
    wk_shape shape = shape_of(image);
    if (shape.rank != 4 || !wk_shape_count(&shape) || wk_shape_count(&shape) > 2000) return image;
    const int64_t *sizes = shape.sizes, groups = one_in(2) ? 1 : sizes[1] % 2 || one_in(2) ? sizes[1] : 2;
    int64_t geometry[] = {1, 1, 1, 0, 1, 1, groups, sizes[2], sizes[3]};
    wk_shape weight = {4, {groups * random_between(1, 4), sizes[1] / groups, 3, 1}};
    wk_shape output = {4, {sizes[0], weight.sizes[0], sizes[2], sizes[3]}};
    const int64_t window[] = {3, 1, 1, 1, 1, 0, 1, 1, sizes[2], sizes[3], 0, 1};
    switch (random_between(0, 5)) {
    case 0: return bounded(add(WK_OP_conv, (wk_id[]){image, shaped(weight)}, 7, geometry));
    case 1:
        return bounded(add(WK_OP_conv_input_grad, (wk_id[]){shaped(output), shaped(weight)}, 9, geometry));
    case 2:
        geometry[WK_CONV_SIZE] = 3, geometry[WK_CONV_SIZE + 1] = 1;
        return bounded(add(WK_OP_conv_weight_grad, (wk_id[]){shaped(output), image}, 9, geometry));
    case 3: return add(WK_OP_max_pool, &image, 10, window);
    case 4:
        return bounded(add(WK_OP_max_pool_grad,
                           (wk_id[]){shaped(shape), add(WK_OP_max_pool_index, &image, 10, window)}, 10,
                           window));
    default: return bounded(add(one_in(2) ? WK_OP_avg_pool : WK_OP_avg_pool_grad, &image, 12, window));
    }
}

static wk_id random_line_op(wk_id a) {
    wk_shape shape = shape_of(a);
    if (!shape.rank || !wk_shape_count(&shape)) return a;
    int64_t axis = random_between(0, shape.rank - 1),
            reduction[] = {random_between(1, (1 << shape.rank) - 1), WK_I64};
    switch (random_between(0, 4)) {
    case 0: return bounded(add(WK_OP_cumsum, &a, 1, &axis));
    case 1: return bounded(cast(add(WK_OP_argsort, &a, 3, (int64_t[]){axis, 0, 1}), WK_F32));
    case 2: {
        wk_op op = one_in(2) ? WK_OP_amin : one_in(2) ? WK_OP_amax : WK_OP_sum;
        return bounded(cast(add(op, (wk_id[]){cast(a, WK_I64)}, 2, reduction), WK_F32));
    }
    case 3: {
        wk_id odd = binary(WK_OP_or, cast(a, WK_I64), integer(1));
        return cast(binary(WK_OP_and, add(WK_OP_prod, &odd, 2, reduction), integer(7)), WK_F32);
    }
    default: {
        wk_shape taps = {3, {axis && one_in(2) ? shape.sizes[0] : 1, 2, 4}};
        return bounded(add(WK_OP_resample, (wk_id[]){a, cast(shaped(taps), WK_I32), shaped(taps)}, 1, &axis));
    }
    }
}

/* Its results are not integers, so nothing may use them. */
static void add_random_attention(void) {
    int64_t batch = random_between(1, 4), key_heads = random_between(1, 4),
            heads = key_heads * random_between(1, 3);
    wk_shape queries = {4, {batch, heads, 4, 2}}, keys = {4, {batch, key_heads, 3, 2}};
    wk_shape mask = {4, {one_in(2) ? batch : 1, one_in(2) ? heads : 1, 4, 3}},
             rows = {4, {batch, heads, 4, 3}};
    wk_id statistics = add(WK_OP_clamp, (wk_id[]){shaped(rows), scalar(4), scalar(5)}, 0, NULL);
    wk_id operands[] = {shaped(queries), shaped(keys),
                        shaped(keys),    bounded(shaped(mask)),
                        scalar(0.01),    add(WK_OP_iota, NULL, 4, (int64_t[]){batch, heads, 1, 1}),
                        shaped(queries), statistics};
    wk_op op = (wk_op)random_between(WK_OP_attention, WK_OP_attention_grad);
    wk_id result = add(op, operands, WK_ATTENTION_ATTRIBUTES, (int64_t[]){WK_MASKED, 3 << 22});
    int64_t wanted = random_between(1, (1 << wk_result_count(op)) - 1);
    for (int64_t i = 0; wanted >> i; i++)
        if (wanted >> i & 1)
            wk_graph_add_output(graph,
                                &(wk_graph_output){.value = i ? add(WK_OP_result, &result, 1, &i) : result});
    is_exact = false;
}

static wk_id unannotated_node(void) {
    switch (random_between(0, 18)) {
    case 0:
    case 1: return random_lookup(pick());
    case 2:
    case 3:
    case 4: return random_reshape(pick());
    case 5: return random_draw(pick());
    case 6: return random_products(pick());
    case 7: return random_window_op(pick());
    case 8: return random_line_op(pick());
    case 9: return random_moving_slice(pick());
    default: return random_node();
    }
}

static wk_id next_node(void) {
    wk_id value = unannotated_node();
    return one_in(4) ? wk_graph_add_shard(graph, value, random_sharding(value)) : value;
}

static void check_random_graph(void) {
    static const int counts[] = {1, 2, 2, 3, 4, 4, 6, 8, 8, 12};
    device_count = counts[random_between(0, WK_COUNT_OF(counts) - 1)];
    usual_mesh = random_mesh();
    is_exact = true;
    build_random_graph(next_node);
    if (one_in(10)) add_random_attention();
    wk_sharding inputs[MOST_PORTS], outputs[MOST_PORTS];
    float *arrays[MOST_PORTS];
    for (int i = 0; i < graph->input_count; i++) {
        inputs[i] = one_in(3) ? WK_REPLICATED : random_sharding(graph->inputs[i]);
        arrays[i] =
            small_integers(sizeof(float) * (size_t)wk_shape_count(&graph->nodes[graph->inputs[i]].shape));
    }
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = one_in(2) ? WK_ANY_SHARDING : random_sharding(graph->outputs[i].value);

    wk_settings settings;
    CHECK(wk_settings_current(1, &settings, NULL) == WK_OK, "no settings");
    if (one_in(4)) settings.disabled_passes = (unsigned)random_between(1, (1 << WK_PASS_COUNT) - 1);
    bool is_one_process = !one_in(3);
    if (is_one_process && one_in(4)) settings.target.threads = (int)random_between(2, 6);
    wk_spmd_request request = {{device_count, 0, is_one_process ? device_count : 1}, NULL, inputs, outputs};
    CHECK(check_sharded(graph, request, settings, arrays, is_exact ? 0 : 1e-4) == WK_OK, "the run failed");
    for (int i = 0; i < graph->input_count; i++) free(arrays[i]);
    wk_graph_free(graph);
}

int main(int argument_count, char **arguments) {
    for (long left = argument_count > 1 ? strtol(arguments[1], NULL, 10) : 500; left > 0; left--)
        check_random_graph();
    wk_cache_reset(0);
    return 0;
}
