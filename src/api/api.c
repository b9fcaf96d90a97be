/* The public C API of wick.h, over the graph IR and the runtime. */
#include "base/error.h"
#include "base/memory.h"
#include "base/quota.h"
#include "ir/target.h"
#include "runtime/program.h"
#include <math.h>

typedef struct {
    wk_graph graph;
    wk_arena arena;
} owning_graph;

wk_graph *wk_graph_new(void) {
    owning_graph *owner = wk_alloc(sizeof *owner);
    if (!owner) return NULL;
    owner->graph = (wk_graph){.arena = &owner->arena, .backend = &wk_cpu_backend};
    return &owner->graph;
}

void wk_graph_free(wk_graph *graph) {
    if (!graph) return;
    wk_arena_free(graph->arena);
    wk_free(graph);
}

static bool is_usable(const wk_graph *graph) { return graph && graph->error.status == WK_OK; }

static bool expect(wk_graph *graph, bool holds, wk_status status, const char *call, const char *problem) {
    if (!is_usable(graph)) return false;
    if (!holds) wk_fail(&graph->error, status, "%s: %s", call, problem);
    return holds;
}

static const wk_node *find(wk_graph *graph, wk_id value, const char *call) {
    bool exists = graph && value >= 0 && value < graph->node_count;
    return expect(graph, exists, WK_BAD_ARGUMENT, call, "that is no value of this graph")
               ? &graph->nodes[value]
               : NULL;
}

static bool has_axis(wk_graph *graph, const wk_node *node, int axis, const char *call) {
    return expect(graph, node && axis >= 0 && axis < node->shape.rank, WK_BAD_SHAPE, call,
                  "the value has no such axis");
}

static bool read_shape(wk_graph *graph, int rank, const int64_t *sizes, const char *call, wk_shape *shape) {
    if (!expect(graph, rank >= 0 && rank <= WK_MAX_RANK, WK_BAD_SHAPE, call, "the rank must be 0 to 8") ||
        !expect(graph, sizes || !rank, WK_BAD_ARGUMENT, call, "the sizes are NULL"))
        return false;
    *shape = (wk_shape){.rank = rank};
    for (int64_t d = 0, count = 1; d < rank; d++) {
        shape->sizes[d] = sizes[d];
        if (!expect(graph, sizes[d] >= 0, WK_BAD_SHAPE, call, "a size is negative") ||
            !expect(graph, !__builtin_mul_overflow(count, sizes[d] ? sizes[d] : 1, &count), WK_BAD_SHAPE,
                    call, "there are too many elements"))
            return false;
    }
    return true;
}

wk_id wk_input(wk_graph *graph, wk_dtype dtype, int rank, const int64_t *sizes) {
    wk_shape shape;
    if (!read_shape(graph, rank, sizes, "wk_input", &shape)) return WK_NO_VALUE;
    wk_map layout = wk_map_row_major(&shape);
    return wk_graph_add_input(graph, dtype, &shape, layout.strides);
}

static bool can_hold(wk_dtype dtype, double value) {
    if (wk_dtype_is_float(dtype)) return true;
    double end = dtype == WK_BOOL ? 2 : dtype == WK_U8 ? 256 : ldexp(1, 8 * wk_dtype_size(dtype) - 1);
    return value == trunc(value) && value < end && value >= (dtype <= WK_U8 ? 0 : -end);
}

wk_id wk_scalar(wk_graph *graph, wk_dtype dtype, double value) {
    if (!expect(graph, (unsigned)dtype < WK_DTYPE_COUNT, WK_BAD_DTYPE, "wk_scalar", "that is no dtype") ||
        !expect(graph, can_hold(dtype, value), WK_BAD_ARGUMENT, "wk_scalar",
                "the dtype cannot hold the value"))
        return WK_NO_VALUE;
    return wk_graph_add_constant(graph, dtype, &(wk_shape){0}, value);
}

/* The op of that name and class, among those that need no attribute from the caller. */
static wk_op find_op(wk_graph *graph, const char *name, wk_op_class class, const char *call) {
    if (!expect(graph, name, WK_BAD_ARGUMENT, call, "the op's name is NULL")) return WK_OP_COUNT;
    wk_op op = wk_op_named(name);
    bool is_private =
        op == WK_OP_COUNT || op == WK_OP_cast || op == WK_OP_require || op == WK_OP_philox || op == WK_OP_dot;
    if (!is_private && (op == WK_OP_matmul ? WK_POINTWISE : wk_ops[op].class) == class) return op;
    wk_fail(&graph->error, WK_BAD_ARGUMENT, "%s: takes no op '%s'", call, name);
    return WK_OP_COUNT;
}

wk_id wk_apply(wk_graph *graph, const char *op, int operand_count, const wk_id *operands) {
    wk_op found = find_op(graph, op, WK_POINTWISE, "wk_apply");
    if (!expect(graph, operands, WK_BAD_ARGUMENT, "wk_apply", "the operands are NULL")) return WK_NO_VALUE;
    return wk_graph_add(graph, found, operand_count, operands, 0, NULL);
}

wk_id wk_reduce(wk_graph *graph, const char *op, wk_id value, int axis) {
    wk_op found = find_op(graph, op, WK_REDUCTION, "wk_reduce");
    const wk_node *node = find(graph, value, "wk_reduce");
    if (!node || !has_axis(graph, node, axis, "wk_reduce")) return WK_NO_VALUE;
    return wk_graph_add(graph, found, 1, &value, 2, (int64_t[]){(int64_t)1 << axis, node->dtype});
}

wk_id wk_reshape(wk_graph *graph, wk_id value, int rank, const int64_t *sizes) {
    const wk_node *node = find(graph, value, "wk_reshape");
    wk_shape shape;
    if (!node || !read_shape(graph, rank, sizes, "wk_reshape", &shape)) return WK_NO_VALUE;
    if (wk_shape_count(&shape) != wk_shape_count(&node->shape)) {
        wk_fail(&graph->error, WK_BAD_SHAPE, "wk_reshape: %s and %s differ in their number of elements",
                wk_shape_text(&node->shape).text, wk_shape_text(&shape).text);
        return WK_NO_VALUE;
    }
    wk_map map = wk_map_row_major(&shape);
    return wk_graph_add_view(graph, value, &shape, &map);
}

wk_id wk_transpose(wk_graph *graph, wk_id value, int first_axis, int second_axis) {
    const wk_node *node = find(graph, value, "wk_transpose");
    if (!node || !has_axis(graph, node, first_axis, "wk_transpose") ||
        !has_axis(graph, node, second_axis, "wk_transpose"))
        return WK_NO_VALUE;
    wk_shape shape = node->shape;
    wk_map row_major = wk_map_row_major(&shape), map = row_major;
    shape.sizes[first_axis] = node->shape.sizes[second_axis];
    shape.sizes[second_axis] = node->shape.sizes[first_axis];
    map.strides[first_axis] = row_major.strides[second_axis];
    map.strides[second_axis] = row_major.strides[first_axis];
    return wk_graph_add_view(graph, value, &shape, &map);
}

wk_id wk_conv2d(wk_graph *graph, wk_id input, wk_id weight, const int64_t stride[2], const int64_t padding[2],
                const int64_t dilation[2], int64_t groups) {
    if (!expect(graph, stride && padding && dilation, WK_BAD_ARGUMENT, "wk_conv2d", "a pair is NULL"))
        return WK_NO_VALUE;
    int64_t geometry[WK_CONV_SIZE] = {stride[0],   stride[1],   padding[0], padding[1],
                                      dilation[0], dilation[1], groups};
    return wk_graph_add(graph, WK_OP_conv, 2, (wk_id[]){input, weight}, WK_CONV_SIZE, geometry);
}

void wk_output(wk_graph *graph, wk_id value) {
    const wk_node *node = find(graph, value, "wk_output");
    if (node)
        wk_graph_add_output(graph,
                            &(wk_graph_output){value, WK_GIVEN_LAYOUT, -1, wk_map_row_major(&node->shape)});
}

wk_status wk_compile(const wk_graph *graph, int threads, wk_program **program, wk_error *error) {
    if (!program) return wk_fail(error, WK_BAD_ARGUMENT, "wk_compile: there is no place for the program");
    *program = NULL;
    if (!graph) return wk_fail(error, WK_NO_MEMORY, "wk_compile: the graph is NULL, as when memory ran out");
    if (!is_usable(graph)) return wk_fail(error, graph->error.status, "%s", graph->error.message);
    if (threads < 0)
        return wk_fail(error, WK_BAD_ARGUMENT, "wk_compile: %d is no number of threads", threads);
    wk_settings settings;
    WK_TRY(wk_settings_current(threads ? threads : wk_default_thread_count(), &settings, error));
    return wk_program_get(graph, &settings, program, error);
}

static wk_status check_arrays(const char *role, const void *const *arrays, const wk_port *ports, int count,
                              wk_error *error) {
    for (int i = 0; i < count; i++)
        if (!arrays || (!arrays[i] && ports[i].bytes))
            return wk_fail(error, WK_BAD_ARGUMENT, "wk_run: %s %d is NULL", role, i);
    return WK_OK;
}

wk_status wk_run(wk_program *program, const void *const *inputs, void *const *outputs, wk_error *error) {
    if (!program) return wk_fail(error, WK_BAD_ARGUMENT, "wk_run: the program is NULL");
    const wk_signature *signature = wk_program_signature(program);
    WK_TRY(check_arrays("input", inputs, signature->inputs, signature->input_count, error));
    WK_TRY(check_arrays("output", (const void *const *)outputs, signature->outputs, signature->output_count,
                        error));
    wk_argument *arguments = wk_alloc(sizeof *arguments * (size_t)signature->input_count);
    if (!arguments) return wk_fail(error, WK_NO_MEMORY, "wk_run: out of memory");
    for (int i = 0; i < signature->input_count; i++) arguments[i].data = (void *)inputs[i];
    wk_status status = wk_program_execute(program, arguments, outputs, NULL, error);
    wk_free(arguments);
    return status;
}
