/* Random graphs on the GPU against the reference, with random sets of passes. The argument is their number.
 */
#include "random_graphs.h"
#include "cuda/cuda.h"
#include "cuda/driver.h"
#include "graph_reference.h"
#include <dlfcn.h>

static int (*allocate)(char **, size_t), (*release)(char *), (*upload)(char *, const void *, size_t),
    (*download)(void *, char *, size_t);

static void open_driver(void) {
    wk_error error;
    CHECK(wk_cuda_enter(0, &error) == WK_OK, "%s", error.message);
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    *(void **)&allocate = dlsym(library, "cuMemAlloc_v2");
    *(void **)&release = dlsym(library, "cuMemFree_v2");
    *(void **)&upload = dlsym(library, "cuMemcpyHtoD_v2");
    *(void **)&download = dlsym(library, "cuMemcpyDtoH_v2");
}

/* An array in both memories. On the GPU it starts `shift` bytes into its allocation. */
typedef struct {
    float *on_host;
    char *allocation;
    size_t bytes, shift;
} array;

static void *share(array *self, size_t bytes, size_t shift) {
    *self = (array){small_integers(bytes), NULL, bytes, shift};
    if (!bytes) return NULL;
    CHECK(!allocate(&self->allocation, bytes + shift) &&
              !upload(self->allocation + shift, self->on_host, bytes),
          "no memory");
    return self->allocation + shift;
}

static const float *fetched(const array *self) {
    const char *(*failure)(void);
    *(void **)&failure = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "mock_last_failure");
    wk_text text = {0};
    const int result = self->bytes ? download(self->on_host, self->allocation + self->shift, self->bytes) : 0;
    if (result) wk_print_graph(&text, graph);
    CHECK(!result, "error %d: %s\n%s", result, failure ? failure() : "", text.data);
    return self->on_host;
}

static void drop(const array *self) {
    free(self->on_host);
    if (self->allocation) release(self->allocation);
}

static bool is_written(int input) { return input < graph->written_count && graph->is_written[input]; }

static void check_graph(void) {
    wk_cuda_input kinds[MOST_PORTS];
    for (int i = 0; i < graph->input_count; i++) {
        const bool is_scalar = graph->nodes[graph->inputs[i]].shape.rank == 0 && !is_written(i);
        kinds[i] = is_scalar && one_in(2) ? WK_ON_HOST : one_in(6) ? WK_ON_GPU : WK_ALIGNED_ON_GPU;
    }
    wk_cuda_program *program;
    wk_error error;
    CHECK(wk_cuda_compile(graph, kinds, 0, &program, &error) == WK_OK, "%s", error.message);
    const wk_signature *ports = wk_cuda_signature(program);
    array inputs[MOST_PORTS], outputs[MOST_PORTS], temporaries;
    float *values[MOST_PORTS];
    void *sources[MOST_PORTS], *targets[MOST_PORTS];
    for (int i = 0; i < ports->input_count; i++) {
        sources[i] = share(&inputs[i], ports->inputs[i].bytes, kinds[i] == WK_ON_GPU ? sizeof(float) : 0);
        values[i] = inputs[i].on_host;
        if (kinds[i] == WK_ON_HOST) sources[i] = values[i];
    }
    for (int i = 0; i < ports->output_count; i++) targets[i] = share(&outputs[i], ports->outputs[i].bytes, 0);
    wk_arena arena = {0};
    double **expected = evaluate(graph, values, &arena);
    const wk_cuda_call call = {NULL, sources, targets,
                               share(&temporaries, wk_cuda_temporary_bytes(program), 0), NULL};
    wk_fault fault;
    CHECK(wk_cuda_run(program, &call, &fault, &error) == WK_OK, "%s", error.message);

    for (int i = 0; i < ports->output_count; i++) {
        const wk_port *port = &ports->outputs[i];
        check_port(graph, port, fetched(port->input >= 0 ? &inputs[port->input] : &outputs[i]),
                   expected[graph->outputs[i].value], 0);
        drop(&outputs[i]);
    }
    for (int i = 0; i < ports->input_count; i++) {
        if (!is_written(i))
            check_port(graph, &ports->inputs[i], fetched(&inputs[i]), expected[graph->inputs[i]], 0);
        drop(&inputs[i]);
    }
    drop(&temporaries);
    wk_arena_free(&arena);
    wk_cuda_free(program);
}

/* A reduction and a use of its result, as in a softmax. */
static wk_id normalised(wk_id x) {
    const wk_shape shape = shape_of(x);
    const int64_t reduction[] = {
        shape.rank && one_in(2) ? 1 << (shape.rank - 1) : random_between(0, (1 << shape.rank) - 1), WK_F32};
    const wk_id statistic =
        bounded(add(one_in(2) && wk_shape_count(&shape) ? WK_OP_amax : WK_OP_sum, &x, 2, reduction));
    values[value_count++] = statistic;
    return bounded(add(WK_OP_sub, (wk_id[]){x, statistic}, 0, NULL));
}

/* Large enough for several warps to a row, several rounds, or several blocks. */
static wk_id large_input(void) {
    static const int64_t sizes[] = {1, 3, 8, 33, 128, 300, 1024, 4100, 20000};
    wk_shape shape;
    do {
        shape.rank = (int)random_between(1, 3);
        for (int d = 0; d < shape.rank; d++)
            shape.sizes[d] = sizes[random_between(0, WK_COUNT_OF(sizes) - 1)];
    } while (wk_shape_count(&shape) > 70000);
    return shaped(shape);
}

static wk_id node_without_products(void) {
    if (one_in(4)) return normalised(one_in(12) ? large_input() : pick());
    for (;;) {
        const wk_id first = graph->node_count, value = random_node();
        bool is_taken = true;
        for (wk_id id = first; id < graph->node_count; id++) is_taken &= wk_cuda_has_op(graph->nodes[id].op);
        if (is_taken) return value;
    }
}

int main(int argument_count, char **arguments) {
    static const char *const disabled[] = {"",          "", "", "fuse", "in_place", "layout", "simplify,plan",
                                           "row_tiling"};
    open_driver();
    for (long left = argument_count > 1 ? strtol(arguments[1], NULL, 10) : 300; left > 0; left--) {
        build_random_graph(node_without_products);
        CHECK(wk_settings_override(NULL, disabled[random_between(0, WK_COUNT_OF(disabled) - 1)], NULL) ==
                  WK_OK,
              "a pass");
        check_graph();
        wk_graph_free(graph);
    }
    return 0;
}
