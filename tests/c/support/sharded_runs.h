/* Runs a float32 graph on several devices, in one process or in one each, and compares it with the run on
 * one. */
#ifndef WK_TESTS_SHARDED_RUNS_H
#define WK_TESTS_SHARDED_RUNS_H

#include "graph_reference.h"
#include "ir/print.h"
#include "mock_transport.h"

enum { MOST_ARRAYS = 128 };

/* A program and its arguments. */
typedef struct {
    wk_program *program;
    wk_devices devices;
    endpoint endpoint;
    wk_transport transport;
    wk_argument inputs[MOST_ARRAYS];
    void *outputs[MOST_ARRAYS];
    wk_status status;
    wk_fault fault;
    wk_error error;
} process;

/* Calls `visit` with each element of a port that the process holds, and its position in the whole. */
static inline void each_element(const process *self, const wk_port *port, void *block,
                                void (*visit)(float *element, int64_t position, void *context),
                                void *context) {
    for (int local = 0; local < (port->sharding ? self->devices.local_count : 1); local++) {
        int device = self->devices.first + local;
        int64_t starts[WK_MAX_RANK];
        wk_port shard = wk_shard_port(port, device);
        wk_map corner = wk_map_row_major(&port->shape);
        wk_shard_shape(port->sharding, &port->shape, device, starts);
        for (int d = 0; d < port->shape.rank; d++) corner.offset += starts[d] * corner.strides[d];
        float *data = (float *)((char *)block +
                                wk_shard_pitch(port->sharding, port->dtype, &port->shape) * (size_t)local);
        for (int64_t i = 0; i < wk_shape_count(&shard.shape); i++)
            visit(data + locate(&shard.shape, &shard.layout, i), locate(&shard.shape, &corner, i), context);
    }
}

static inline void store_element(float *element, int64_t position, void *values) {
    *element = ((const float *)values)[position];
}
static inline void load_element(float *element, int64_t position, void *values) {
    ((float *)values)[position] = *element;
}

static inline void *block_of_nans(size_t bytes) {
    void *block = malloc(bytes ? bytes : 1);
    CHECK(block, "out of memory");
    return memset(block, 0xff, bytes);
}

/* `values` holds each input in row-major order. */
static inline void give_arguments(process *self, float *const *values) {
    const wk_signature *signature = wk_program_signature(self->program);
    for (int i = 0; i < signature->input_count; i++) {
        self->inputs[i].data = block_of_nans(signature->inputs[i].bytes);
        each_element(self, &signature->inputs[i], self->inputs[i].data, store_element, values[i]);
    }
    for (int i = 0; i < signature->output_count; i++)
        self->outputs[i] = block_of_nans(signature->outputs[i].bytes);
}

static inline void *run_process(void *context) {
    process *self = context;
    self->status = wk_program_execute(self->program, self->inputs, self->outputs, &self->fault, &self->error);
    CHECK(self->endpoint.under_way == 0, "a collective was never waited for");
    return NULL;
}

static inline void end_process(process *self) {
    for (int i = 0; i < MOST_ARRAYS; i++) {
        free(self->inputs[i].data);
        free(self->outputs[i]);
    }
    wk_program_free(self->program);
}

typedef struct {
    const wk_graph *graph;
    const wk_program *program;
    const float *expected;
    const char *port;
    int number;
    double tolerance;
} comparison;

static inline void compare_element(float *element, int64_t position, void *context) {
    const comparison *self = context;
    float expected = self->expected[position];
    if (*element == expected || fabsf(*element - expected) <= self->tolerance * (1 + fabsf(expected))) return;
    wk_text text = {0};
    wk_print_graph(&text, self->graph);
    wk_spmd_describe(self->program, &text);
    CHECK(false, "element %d of %s %d is %g, not %g:\n%s", (int)position, self->port, self->number, *element,
          expected, text.data);
}

static inline void compare_port(const process *self, const process *oracle, int number, bool is_input,
                                comparison how) {
    const wk_signature *ours = wk_program_signature(self->program),
                       *theirs = wk_program_signature(oracle->program);
    const wk_port *port = is_input ? &theirs->inputs[number] : &theirs->outputs[number];
    float *expected = block_of_nans(sizeof(float) * (size_t)wk_shape_count(&port->shape));
    each_element(oracle, port, is_input ? oracle->inputs[number].data : oracle->outputs[number], load_element,
                 expected);
    how.expected = expected;
    how.port = is_input ? "input" : "output";
    how.number = number;
    each_element(self, is_input ? &ours->inputs[number] : &ours->outputs[number],
                 is_input ? self->inputs[number].data : self->outputs[number], compare_element, &how);
    free(expected);
}

static inline void compare_processes(const wk_graph *graph, const process *self, const process *oracle,
                                     double tolerance) {
    comparison how = {.graph = graph, .program = self->program, .tolerance = tolerance};
    CHECK(self->status == oracle->status, "status %d, not %d: %s", self->status, oracle->status,
          self->error.message);
    CHECK(self->status == WK_OK ||
              (self->fault.node == oracle->fault.node && self->fault.tag == oracle->fault.tag &&
               (self->fault.tag < 0 || self->fault.value == oracle->fault.value)),
          "%s, not %s", self->error.message, oracle->error.message);
    for (int i = 0; i < graph->input_count; i++) compare_port(self, oracle, i, true, how);
    for (int i = 0; self->status == WK_OK && i < graph->output_count; i++)
        if (graph->outputs[i].placement != WK_INTO_INPUT) compare_port(self, oracle, i, false, how);
}

static inline void start_process(process *self, const wk_graph *graph, wk_spmd_request request,
                                 wk_settings settings, float *const *values) {
    *self = (process){.devices = request.devices,
                      .endpoint = {.rank = request.devices.first},
                      .transport = {mock_start, mock_wait, &self->endpoint}};
    request.transport = &self->transport;
    CHECK(wk_spmd_compile(graph, &request, &settings, &self->program, &self->error) == WK_OK, "%s",
          self->error.message);
    give_arguments(self, values);
}

/* One process for each device if the request's `local_count` is 1. Returns the status that all agreed on. */
static inline wk_status check_sharded(const wk_graph *graph, wk_spmd_request request, wk_settings settings,
                                      float *const *values, double tolerance) {
    static process oracle, processes[MOST_RANKS];
    oracle = (process){.devices = {1, 0, 1}};
    CHECK(wk_program_get(graph, &settings, &oracle.program, &oracle.error) == WK_OK, "%s",
          oracle.error.message);
    give_arguments(&oracle, values);
    run_process(&oracle);

    int count = request.devices.count / request.devices.local_count;
    pthread_t threads[MOST_RANKS];
    for (int rank = 0; rank < count; rank++) {
        request.devices.first = rank;
        start_process(&processes[rank], graph, request, settings, values);
        CHECK(wk_spmd_fingerprint(processes[rank].program) == wk_spmd_fingerprint(processes[0].program),
              "rank %d differs", rank);
    }
    open_network();
    for (int rank = 1; rank < count; rank++)
        CHECK(pthread_create(&threads[rank], NULL, run_process, &processes[rank]) == 0, "no thread");
    run_process(&processes[0]);
    for (int rank = 1; rank < count; rank++) pthread_join(threads[rank], NULL);
    close_network();
    for (int rank = 0; rank < count; rank++) {
        compare_processes(graph, &processes[rank], &oracle, tolerance);
        end_process(&processes[rank]);
    }
    end_process(&oracle);
    return oracle.status;
}

#endif
