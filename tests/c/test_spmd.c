/* What the partitioner makes of typical programs, and how their runs fail. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include "base/counters.h"
#include "base/error.h"
#include "compiler/cache.h"
#include "made_up_nodes.h"
#include "runtime/pool.h"
#include "sharded_runs.h"
#include <sched.h>

enum { WHOLE = -1, X = 0, Y = 1, MANY_DEVICES = 1024 };

static wk_graph *graph;
static wk_sharding inputs[MOST_ARRAYS], outputs[MOST_ARRAYS];
static float *arrays[MOST_ARRAYS];
static int64_t mesh_sizes[2];
static int in_order[MANY_DEVICES];
static wk_settings settings;

static int device_count(void) { return (int)(mesh_sizes[X] * mesh_sizes[Y]); }

static void finish(void) {
    for (int i = 0; graph && i < graph->input_count; i++) free(arrays[i]);
    wk_graph_free(graph);
    graph = NULL;
}

static void begin(int64_t x, int64_t y) {
    finish();
    graph = wk_graph_new();
    mesh_sizes[X] = x;
    mesh_sizes[Y] = y;
}

/* Of a matrix: the mesh axis of its rows, and that of its columns. */
static wk_sharding split(int rows, int columns) {
    wk_spec spec = {2, {rows != WHOLE, columns != WHOLE}, {{rows}, {columns}}};
    wk_sharding sharding;
    wk_error error;
    CHECK(wk_sharding_get(&(wk_mesh){2, mesh_sizes, in_order}, &spec, &sharding, &error) == WK_OK, "%s",
          error.message);
    return sharding;
}

static wk_id add(wk_op op, const wk_id *operands, int attribute_count, const int64_t *attributes) {
    wk_id id = wk_graph_add(graph, op, wk_ops[op].operand_count, operands, attribute_count, attributes);
    CHECK(id != WK_NO_VALUE, "%s", graph->error.message);
    return id;
}

static wk_id binary(wk_op op, wk_id a, wk_id b) { return add(op, (wk_id[]){a, b}, 0, NULL); }
static wk_id number(wk_dtype dtype, double value) {
    return wk_graph_add_constant(graph, dtype, &(wk_shape){0}, value);
}
static wk_id squashed(wk_id value) { return add(WK_OP_tanh, &value, 0, NULL); }
static wk_id transposed(wk_id value) { return wk_transpose(graph, value, 0, 1); }

static wk_id matrix(int64_t rows, int64_t columns, wk_sharding sharding) {
    inputs[graph->input_count] = sharding;
    float *values = arrays[graph->input_count] = random_floats(rows * columns);
    for (int64_t i = 0; i < rows * columns; i++) values[i] /= 8;
    return wk_input(graph, WK_F32, 2, (int64_t[]){rows, columns});
}

static void give(wk_id value, wk_sharding sharding) {
    outputs[graph->output_count] = sharding;
    wk_output(graph, value);
}

static void overwrite(int input, wk_id value) {
    wk_graph_add_output(graph,
                        &(wk_graph_output){.value = value, .placement = WK_INTO_INPUT, .input = input});
}

static wk_spmd_request request_for(int first, int local_count) {
    return (wk_spmd_request){{device_count(), first, local_count}, NULL, inputs, outputs};
}

static wk_spmd_cost cost_on(int device) {
    wk_spmd_request request = request_for(device, 1);
    wk_program *program;
    wk_error error;
    CHECK(wk_spmd_compile(graph, &request, &settings, &program, &error) == WK_OK, "%s", error.message);
    wk_spmd_cost cost = *wk_spmd_program_cost(program, 0);
    wk_program_free(program);
    return cost;
}

static void check_runs(wk_status expected) {
    CHECK(check_sharded(graph, request_for(0, device_count()), settings, arrays, 1e-5) == expected,
          "in one process");
    CHECK(check_sharded(graph, request_for(0, 1), settings, arrays, 1e-5) == expected, "in many processes");
}

/* `expected` lists the kinds with their numbers, as "all_reduce 1 permute 2 ". */
static void check_collectives(const char *expected) {
    wk_spmd_cost cost = cost_on(0);
    wk_text text = {0};
    wk_text_add(&text, "%s", "");
    for (int kind = 0; kind < WK_COLLECTIVE_COUNT; kind++)
        if (cost.collectives[kind])
            wk_text_add(&text, "%s %d ", wk_collective_names[kind], cost.collectives[kind]);
    CHECK(strcmp(text.data, expected) == 0, "'%s', not '%s'", text.data, expected);
    wk_free(text.data);
    check_runs(WK_OK);
}

static void test_equal_placements_are_one_sharding(void) {
    begin(2, 2);
    wk_sharding by_both, rows = split(X, WHOLE);
    wk_sharding_get(&(wk_mesh){2, mesh_sizes, in_order}, &(wk_spec){2, {2}, {{X, Y}}}, &by_both, NULL);
    begin(4, 1);
    CHECK(by_both == split(X, Y) && by_both != rows && split(Y, WHOLE) == WK_REPLICATED, "numbers differ");
    const wk_tile_assignment *tiling = wk_sharding_tiling(rows);
    CHECK(tiling->replicas == 2 && tiling->tile_of[1] == 0 && tiling->tile_of[2] == 1, "not split by x");
    int64_t starts[2];
    for (int device = 0; device < 4; device++) {
        wk_shape shard = wk_shard_shape(by_both, &(wk_shape){2, {5, 3}}, device, starts);
        CHECK(shard.sizes[0] == "\2\2\1"[device] && starts[0] == "\0\2\4\5"[device], "device %d", device);
    }
}

static void check_refusal(wk_mesh mesh, wk_spec spec, const char *expected) {
    wk_sharding sharding;
    wk_error error = {0};
    CHECK(wk_sharding_get(&mesh, &spec, &sharding, &error) != WK_OK && strstr(error.message, expected), "%s",
          error.message);
}

static void test_mistakes_are_named(void) {
    begin(2, 2);
    wk_spec fine = {1, {1}, {{X}}};
    check_refusal((wk_mesh){2, mesh_sizes, (int[]){0, 1, 1, 3}}, fine, "device 1 is in the mesh twice");
    check_refusal((wk_mesh){2, mesh_sizes, (int[]){0, 1, 2, 4}}, fine, "ids 0 to 3, not 4");
    check_refusal((wk_mesh){2, (int64_t[]){2, 0}, in_order}, fine, "axis 1 has the size 0");
    check_refusal((wk_mesh){2, mesh_sizes, in_order}, (wk_spec){1, {1}, {{2}}}, "names axis 2");
    check_refusal((wk_mesh){2, mesh_sizes, in_order}, (wk_spec){2, {1, 1}, {{Y}, {Y}}}, "axis 1 twice");
    give(matrix(4, 4, split(X, Y)), WK_ANY_SHARDING);
    wk_spmd_request request = {{2, 0, 2}, NULL, inputs, outputs};
    wk_program *program;
    wk_error error;
    CHECK(wk_spmd_compile(graph, &request, &settings, &program, &error) == WK_BAD_ARGUMENT &&
              strstr(error.message, "4 devices, but there are 2"),
          "%s", error.message);
}

static void test_each_change_takes_its_own_collective(void) {
    static const struct {
        int from[2], to[2];
        const char *expected;
    } cases[] = {{{WHOLE, WHOLE}, {X, Y}, ""},
                 {{X, Y}, {WHOLE, WHOLE}, "all_gather 1 "},
                 {{X, WHOLE}, {WHOLE, X}, "all_to_all 1 "},
                 {{X, Y}, {Y, X}, "permute 1 "},
                 {{X, WHOLE}, {Y, WHOLE}, "permute 1 "}};
    for (int i = 0; i < WK_COUNT_OF(cases); i++) {
        begin(2, 2);
        give(matrix(7, 6, split(cases[i].from[0], cases[i].from[1])), split(cases[i].to[0], cases[i].to[1]));
        check_collectives(cases[i].expected);
    }
    begin(4, 1);
    give(binary(WK_OP_matmul, matrix(8, 16, split(WHOLE, X)), matrix(16, 8, split(X, WHOLE))),
         split(X, WHOLE));
    check_collectives("reduce_scatter 1 ");
    CHECK(cost_on(0).bytes[WK_reduce_scatter] == 3 * 2 * 8 * 4, "three blocks of two rows");
}

static void test_a_sharding_fits_whichever_mesh_first_spelled_it(void) {
    begin(2, 3);
    wk_sharding earlier;
    wk_sharding_get(&(wk_mesh){2, mesh_sizes, (int[]){2, 0, 1, 4, 5, 3}}, &(wk_spec){2, {0, 1}, {{0}, {X}}},
                    &earlier, NULL);
    CHECK(earlier == split(WHOLE, X), "not the same placement");
    give(transposed(matrix(4, 5, split(X, WHOLE))), WK_ANY_SHARDING);
    give(binary(WK_OP_add, matrix(6, 4, split(Y, X)), matrix(6, 4, earlier)), WK_ANY_SHARDING);
    check_collectives("");
}

static void test_the_smaller_operand_moves(void) {
    for (int64_t rows = 4; rows <= 256; rows *= 64) {
        begin(4, 1);
        give(binary(WK_OP_matmul, matrix(rows, 8, split(X, WHOLE)), matrix(8, 32, split(WHOLE, X))),
             WK_ANY_SHARDING);
        check_collectives("all_gather 1 ");
        CHECK(cost_on(0).bytes[WK_all_gather] == wk_min(rows, 32) * 8 * 3, "for %d rows", (int)rows);
    }
}

static void build_mlp(int devices, int64_t hidden) {
    begin(devices, 1);
    wk_id x = matrix(64, 12, WK_REPLICATED), up = matrix(hidden, 12, split(X, WHOLE));
    wk_id h = squashed(
        binary(WK_OP_add, binary(WK_OP_matmul, x, transposed(up)), matrix(1, hidden, WK_REPLICATED)));
    wk_id y = binary(WK_OP_matmul, h, transposed(matrix(12, hidden, split(WHOLE, X))));
    give(binary(WK_OP_add, y, matrix(1, 12, WK_REPLICATED)), WK_ANY_SHARDING);
}

static void test_column_then_row_mlp_has_one_all_reduce(void) {
    for (const int *devices = (const int[]){2, 3, 4, 8, 0}; *devices; devices++) {
        build_mlp(*devices, 24);
        check_collectives("all_reduce 1 ");
        for (int device = 0; device < *devices; device++)
            CHECK(cost_on(device).multiplies * *devices == 2 * 64 * 12 * 24, "device %d of %d", device,
                  *devices);
    }
    build_mlp(MANY_DEVICES, 2 * MANY_DEVICES);
    wk_spmd_cost cost = cost_on(MANY_DEVICES - 1);
    CHECK(cost.collectives[WK_all_reduce] == 1 && cost.multiplies == 2 * 64 * 12 * 2, "on many devices");
}

static void test_heads_stay_split_when_merged_with_the_batch(void) {
    enum { BATCH = 3, LENGTH = 5, HEADS = 4, DEPTH = 2 };
    begin(4, 1);
    wk_id x = matrix(BATCH * LENGTH, HEADS * DEPTH, split(WHOLE, X));
    x = wk_transpose(graph, wk_reshape(graph, x, 4, (int64_t[]){BATCH, LENGTH, HEADS, DEPTH}), 1, 2);
    x = wk_reshape(graph, x, 3, (int64_t[]){BATCH * HEADS, LENGTH, DEPTH});
    wk_id y = binary(WK_OP_matmul, squashed(binary(WK_OP_matmul, x, wk_transpose(graph, x, 1, 2))), x);
    y = wk_transpose(graph, wk_reshape(graph, y, 4, (int64_t[]){BATCH, HEADS, LENGTH, DEPTH}), 1, 2);
    give(wk_reshape(graph, y, 2, (int64_t[]){BATCH * LENGTH, HEADS * DEPTH}), split(WHOLE, X));
    check_collectives("");
}

/* Forward, backward and an update of each weight. */
static void build_training_step(int layers, int64_t batch, int64_t width, bool shards_weights) {
    begin(4, 1);
    wk_id weights[MOST_ARRAYS], activations[MOST_ARRAYS], gradients[MOST_ARRAYS];
    for (int i = 0; i < layers; i++)
        weights[i] = matrix(width, width, shards_weights ? split(X, WHOLE) : WK_REPLICATED);
    activations[0] = matrix(batch, width, split(X, WHOLE));
    for (int i = 0; i < layers; i++)
        activations[i + 1] = squashed(binary(WK_OP_matmul, activations[i], transposed(weights[i])));
    wk_id gradient = activations[layers];
    for (int i = layers; i-- > 0;) {
        gradient = binary(WK_OP_mul, gradient, activations[i + 1]);
        gradients[i] = transposed(binary(WK_OP_matmul, transposed(activations[i]), gradient));
        gradient = binary(WK_OP_matmul, gradient, weights[i]);
    }
    for (int i = 0; i < layers; i++) overwrite(i, binary(WK_OP_sub, weights[i], gradients[i]));
}

static void test_small_gradients_share_a_bucket(void) {
    build_training_step(6, 18, 8, false);
    check_collectives("all_reduce 1 ");
}

static void test_sharded_weights_are_whole_only_briefly(void) {
    enum { LAYERS = 40, WIDTH = 96, WEIGHT_BYTES = WIDTH * WIDTH * 4 };
    build_training_step(LAYERS, 4 * WIDTH, WIDTH, false);
    int64_t beside_gradients = cost_on(0).temporary_bytes;
    build_training_step(LAYERS, 4 * WIDTH, WIDTH, true);
    wk_spmd_cost cost = cost_on(0);
    int64_t once = LAYERS * WEIGHT_BYTES * 3 / 4;
    CHECK(cost.bytes[WK_reduce_scatter] == once && !cost.bytes[WK_all_reduce] && !cost.bytes[WK_all_to_all],
          "gradients");
    CHECK(cost.bytes[WK_all_gather] > once * 3 / 2 && cost.bytes[WK_all_gather] <= 2 * once,
          "forward and backward");
    CHECK(cost.temporary_bytes < beside_gradients + LAYERS * WEIGHT_BYTES / 2, "%d bytes",
          (int)cost.temporary_bytes);
    build_training_step(3, 66, 10, true);
    check_runs(WK_OK);
}

static void test_gathers_overlap_with_computing(void) {
    build_training_step(8, 512, 96, true);
    wk_spmd_request request = request_for(0, 1);
    wk_program *program;
    CHECK(wk_spmd_compile(graph, &request, &settings, &program, NULL) == WK_OK, "no program");
    wk_text text = {0};
    wk_spmd_describe(program, &text);
    const char *started = strstr(text.data, "start #2: all_gather"),
               *computed = started ? strstr(started, "compute") : NULL;
    CHECK(computed && strstr(text.data, "wait #0") < started && computed < strstr(text.data, "wait #2"), "%s",
          text.data);
    wk_free(text.data);
    wk_program_free(program);
}

/* A column of row numbers, from an input. */
static wk_id checked_rows(int64_t count, int64_t rows, wk_sharding sharding) {
    wk_id index = matrix(count, 1, sharding);
    for (int64_t i = 0; i < count; i++)
        arrays[graph->input_count - 1][i] = (float)random_between(0, rows - 1);
    index = add(WK_OP_cast, &index, 1, (int64_t[]){WK_I64});
    wk_id holds = binary(WK_OP_and, binary(WK_OP_le, number(WK_I64, 0), index),
                         binary(WK_OP_lt, index, number(WK_I64, (double)rows)));
    return add(WK_OP_require, (wk_id[]){index, holds}, 1, (int64_t[]){5});
}

static wk_id embedding(wk_id table, wk_id rows) {
    int64_t count = graph->nodes[rows].shape.sizes[0], width = graph->nodes[table].shape.sizes[1];
    return add(WK_OP_gather, (wk_id[]){table, binary(WK_OP_mul, rows, number(WK_I64, (double)width))}, 5,
               (int64_t[]){0, count, width, 0, 1});
}

static void test_lookups_leave_large_tables_in_place(void) {
    begin(4, 1);
    give(embedding(matrix(101, 8, split(X, WHOLE)), checked_rows(6, 101, WK_REPLICATED)), WK_ANY_SHARDING);
    check_collectives("all_reduce 1 ");
    begin(4, 1);
    give(embedding(matrix(101, 8, split(WHOLE, X)), checked_rows(6, 101, WK_REPLICATED)), WK_ANY_SHARDING);
    check_collectives("");
    begin(4, 1);
    wk_id scores = matrix(10, 7, split(X, WHOLE)), labels = checked_rows(10, 7, split(X, WHOLE));
    give(add(WK_OP_gather, (wk_id[]){scores, labels}, 5, (int64_t[]){0, 10, 1, 7, 0}), WK_ANY_SHARDING);
    check_collectives("");
}

static void test_draws_are_made_shard_by_shard(void) {
    begin(4, 1);
    wk_id bits = binary(WK_OP_philox, number(WK_I64, 3), add(WK_OP_iota, NULL, 2, (int64_t[]){255, 256}));
    give(wk_graph_add_shard(graph, add(WK_OP_cast, &bits, 1, (int64_t[]){WK_F32}), split(X, WHOLE)),
         WK_ANY_SHARDING);
    check_collectives("");
    CHECK(cost_on(0).temporary_bytes < 255 * 256 * 2, "more than a shard was drawn");
}

static void test_an_op_without_a_way_is_gathered_and_counted(void) {
    begin(4, 1);
    give(add(WK_OP_cumsum, (wk_id[]){matrix(8, 3, split(X, WHOLE))}, 1, (int64_t[]){0}), WK_ANY_SHARDING);
    int64_t before = wk_counter_value(WK_COUNTER_unpartitioned_ops);
    CHECK(cost_on(0).unpartitioned_ops == 1 && wk_counter_value(WK_COUNTER_unpartitioned_ops) == before + 1,
          "not counted");
    check_collectives("all_gather 1 ");
}

/* Overwrites a sharded input and a replicated one, after a lookup. */
static void build_checked_update(void) {
    begin(4, 1);
    wk_id state = matrix(8, 6, split(X, WHOLE)), table = matrix(5, 6, WK_REPLICATED);
    wk_id found = embedding(table, checked_rows(8, 5, split(X, WHOLE)));
    overwrite(0, binary(WK_OP_add, state, number(WK_F32, 1)));
    overwrite(1, binary(WK_OP_add, table, wk_reduce(graph, "sum", found, 0)));
    give(found, WK_REPLICATED);
}

static void test_a_check_on_one_device_stops_all(void) {
    build_checked_update();
    check_runs(WK_OK);
    arrays[2][5] = 9;
    check_runs(WK_BAD_VALUE);
}

/* Writes one row of each head's cache, at a place that the run is given, between two products. */
static void build_decoding_step(float place) {
    enum { HEADS = 4, LENGTH = 512, DEPTH = 8, WIDTH = HEADS * DEPTH };
    begin(4, 1);
    wk_id cache = matrix(HEADS, LENGTH * DEPTH, split(X, WHOLE)), shift = matrix(1, 1, WK_REPLICATED);
    arrays[1][0] = place * DEPTH;
    shift = add(WK_OP_cast, &shift, 1, (int64_t[]){WK_I64});
    wk_id x = binary(WK_OP_matmul, matrix(1, WIDTH, split(WHOLE, X)), matrix(WIDTH, WIDTH, split(X, WHOLE)));
    x = binary(WK_OP_matmul, squashed(x), matrix(WIDTH, WIDTH, split(WHOLE, X)));
    wk_id row = wk_reshape(graph, x, 2, (int64_t[]){HEADS, DEPTH});
    cache = add(WK_OP_scatter, (wk_id[]){cache, row, shift}, 4, (int64_t[]){0, 0, LENGTH * DEPTH, 1});
    overwrite(0, cache);
    wk_id scores = binary(WK_OP_matmul, wk_reshape(graph, cache, 3, (int64_t[]){HEADS, LENGTH, DEPTH}),
                          wk_reshape(graph, row, 3, (int64_t[]){HEADS, DEPTH, 1}));
    give(wk_reduce(graph, "sum", wk_reduce(graph, "amax", scores, 1), 0), WK_REPLICATED);
}

static void test_a_cache_stays_split_and_is_written_in_place(void) {
    build_decoding_step(511);
    check_collectives("all_reduce 2 ");
    wk_spmd_request request = request_for(0, 4);
    wk_program *program;
    CHECK(wk_spmd_compile(graph, &request, &settings, &program, NULL) == WK_OK, "no program");
    int64_t in_place = wk_spmd_program_cost(program, 0)->temporary_bytes;
    CHECK(in_place <= cost_on(0).temporary_bytes - 512 * 8 * 4, "%d bytes", (int)in_place);
    wk_program_free(program);
    build_decoding_step(512);
    check_runs(WK_BAD_VALUE);
}

/* Stands for peers that always answer. */
static wk_status start_alone(void *context, const wk_collective *collective, void **pending,
                             wk_error *error) {
    WK_TRY(fail_if_due(context, error));
    for (int i = 0; collective->kind == WK_all_gather && i < collective->member_count; i++)
        memcpy((char *)collective->receive + block_bytes(collective) * (size_t)i, collective->send,
               block_bytes(collective));
    ((endpoint *)context)->under_way++;
    *pending = collective->receive;
    return WK_OK;
}

static wk_status wait_alone(void *context, void *pending, wk_error *error) {
    /* The host keeps the memory of a run whose wait fails. */
    static void *volatile kept[MOST_ARRAYS];
    static int kept_count;
    ((endpoint *)context)->under_way--;
    wk_status status = fail_if_due(context, error);
    if (status != WK_OK) kept[kept_count++] = pending;
    (void)kept;
    return status;
}

static void check_inputs_are_as_given(const process *self) {
    const wk_signature *signature = wk_program_signature(self->program);
    for (int i = 0; i < signature->input_count; i++)
        each_element(self, &signature->inputs[i], self->inputs[i].data, compare_element,
                     &(comparison){graph, self->program, arrays[i], "input", i, 0});
}

static void test_a_failed_transport_changes_no_input(void) {
    static process alone;
    build_checked_update();
    give(matrix(8, 8, split(X, WHOLE)), WK_REPLICATED);
    start_process(&alone, graph, request_for(0, 1), settings, arrays);
    alone.transport = (wk_transport){start_alone, wait_alone, &alone.endpoint};
    int calls = 0;
    do {
        alone.endpoint.calls_until_failure = ++calls;
        check_inputs_are_as_given(&alone);
        run_process(&alone);
        CHECK(alone.status == WK_OK || strstr(alone.error.message, "the peer is gone"), "%s",
              alone.error.message);
    } while (alone.status != WK_OK);
    CHECK(calls > 6, "only %d calls", calls - 1);
    end_process(&alone);
}

static void test_every_allocation_may_fail(void) {
    static process all;
    build_checked_update();
    wk_spmd_request request = request_for(0, 4);
    for (int64_t allowed = 0;; allowed++) {
        wk_cache_reset(0);
        all = (process){.devices = request.devices};
        wk_fail_allocation_after(allowed);
        all.status = wk_spmd_compile(graph, &request, &settings, &all.program, &all.error);
        if (all.status == WK_OK) {
            give_arguments(&all, arrays);
            run_process(&all);
        }
        bool was_spared = wk_fail_allocation_after(-1);
        CHECK(all.status == WK_OK || (all.status == WK_NO_MEMORY && !was_spared), "%s", all.error.message);
        if (all.status != WK_OK && all.program) check_inputs_are_as_given(&all);
        end_process(&all);
        if (was_spared) break;
    }
}

static void count_cores(void *count) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    *(int *)count = CPU_COUNT(&cores);
}

static void test_devices_run_on_their_nodes(void) {
    make_up_nodes();
    int before, first, second, after;
    count_cores(&before);
    wk_numa_run_on(0, count_cores, &first);
    wk_numa_run_on(1, count_cores, &second);
    build_training_step(2, 8, 256, true);
    wk_settings two_each = settings;
    two_each.target.threads = 8;
    CHECK(check_sharded(graph, request_for(0, 4), two_each, arrays, 1e-5) == WK_OK, "the run failed");
    count_cores(&after);
    CHECK(wk_numa_node_count() == 2 && first == 1 && second == before && after == before,
          "%d, %d, %d of %d cores", first, second, after, before);
    wk_numa_read_nodes(NULL);
}

int main(void) {
    for (int i = 0; i < MANY_DEVICES; i++) in_order[i] = i;
    CHECK(wk_settings_current(2, &settings, NULL) == WK_OK, "no settings");
    test_equal_placements_are_one_sharding();
    test_mistakes_are_named();
    test_each_change_takes_its_own_collective();
    test_a_sharding_fits_whichever_mesh_first_spelled_it();
    test_the_smaller_operand_moves();
    test_column_then_row_mlp_has_one_all_reduce();
    test_heads_stay_split_when_merged_with_the_batch();
    test_small_gradients_share_a_bucket();
    test_sharded_weights_are_whole_only_briefly();
    test_gathers_overlap_with_computing();
    test_lookups_leave_large_tables_in_place();
    test_draws_are_made_shard_by_shard();
    test_an_op_without_a_way_is_gathered_and_counted();
    test_a_check_on_one_device_stops_all();
    test_a_cache_stays_split_and_is_written_in_place();
    test_every_allocation_may_fail();
    test_devices_run_on_their_nodes();
    CHECK(wk_pool_bytes_in_use() == 0, "a run kept its memory");
    test_a_failed_transport_changes_no_input();
    finish();
    wk_cache_reset(0);
    return 0;
}
