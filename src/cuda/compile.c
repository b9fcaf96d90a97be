/* From a graph to launches. The passes up to the buffers are the CPU's. */
#include "compiler/compile.h"
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "compiler/assemble.h"
#include "cuda/kernel.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include <string.h>

/* These serve kernels that are PyTorch's here, or a CPU's caches and threads. */
static const unsigned cpu_passes = 1u << WK_PASS_ATTENTION | 1u << WK_PASS_EPILOGUE |
                                   1u << WK_PASS_LOSS_TILING | 1u << WK_PASS_HORIZONTAL_FUSION |
                                   1u << WK_PASS_DEPTH_FIRST_TILING | 1u << WK_PASS_ROW_TILING |
                                   1u << WK_PASS_PLAN;

bool wk_cuda_has_op(wk_op op) {
    if (wk_ops[op].class == WK_KERNEL) return op == WK_OP_gather || op == WK_OP_scatter;
    return op != WK_OP_lgamma && op != WK_OP_zeta && op != WK_OP_igamma && op != WK_OP_igammac &&
           op != WK_OP_orthogonal;
}

typedef struct {
    const wk_graph *graph;
    wk_cuda_program *program;
    wk_cuda_layout layout;
    const char **texts;
    /* Launches run in turn, so they all have one scratch, after the temporaries. */
    wk_cuda_place scratch;
    size_t scratch_bytes;
} compiler;

static wk_cuda_launch *add_launch(compiler *self, const wk_cuda_loop *loop, const wk_geometry *geometry) {
    wk_cuda_program *program = self->program;
    wk_cuda_launch *launch = &program->launches[program->launch_count];
    self->texts[program->launch_count++] = wk_cuda_render(loop, geometry, launch, &program->arena);
    if (geometry->blocks > INT32_MAX || launch->word_count > WK_MOST_PARAMETER_WORDS)
        wk_arena_escape(loop->arena, &(wk_error){WK_BAD_SHAPE, "a loop is too large for one CUDA kernel"});
    return launch;
}

static wk_cuda_launch *add_whole(compiler *self, const wk_cuda_loop *loop) {
    const wk_geometry geometry = wk_cuda_geometry(loop, false);
    return add_launch(self, loop, &geometry);
}

static void need_scratch(compiler *self, size_t bytes) {
    if (bytes > self->scratch_bytes) self->scratch_bytes = bytes;
}

/* Each part of a row leaves its result in the scratch, unrounded, and a second kernel combines those in
 * order. */
static wk_cuda_launch *add_split(compiler *self, wk_cuda_loop *loop, const wk_geometry *geometry) {
    wk_shape rows = loop->shape;
    for (int d = 0; d < rows.rank; d++)
        if (loop->reduced >> d & 1) rows.sizes[d] = 1;
    const int across = geometry->reduced.dimensions[0];
    wk_cuda_loop second = {rows, loop->reduced, .arena = loop->arena};
    second.shape.sizes[across] = geometry->parts;
    wk_cuda_place partial = self->scratch;
    for (wk_instruction *store = loop->instructions; store < loop->instructions + loop->instruction_count;
         store++) {
        wk_instruction *reduction = &loop->instructions[store->operands[0]];
        if (store->op != WK_OP_update || wk_ops[reduction->op].class != WK_REDUCTION) continue;
        wk_access *access = &loop->accesses[store->access];
        const wk_dtype wide = wk_cuda_accumulator(reduction);
        wk_map map = {0};
        memcpy(map.strides, access->strides, sizeof map.strides);
        map = wk_map_dense_like(&rows, &map);
        map.strides[across] = geometry->rows;

        const int part = wk_cuda_add_access(&second, (wk_instruction){.op = WK_OP_input, .dtype = wide},
                                            map.strides, partial);
        const wk_op op = reduction->op == WK_OP_dot ? WK_OP_sum : reduction->op;
        const int whole = wk_cuda_add(&second, (wk_instruction){op, store->dtype, {part}, 0, 0});
        wk_cuda_add_access(&second, (wk_instruction){WK_OP_update, store->dtype, {whole}, 0, 0},
                           access->strides, loop->places[store->access]);

        reduction->dtype = store->dtype = access->dtype = wide;
        for (int d = 0; d < rows.rank; d++) access->strides[d] = rows.sizes[d] > 1 ? map.strides[d] : 0;
        loop->places[store->access] = partial;
        partial.offset +=
            wk_round_up(geometry->rows * geometry->parts * wk_dtype_size(wide), WK_CUDA_ALIGNMENT);
    }
    need_scratch(self, (size_t)(partial.offset - self->scratch.offset));
    wk_cuda_launch *launch = add_launch(self, loop, geometry);
    add_whole(self, &second);
    return launch;
}

/* Copies the elements of `value` to the buffer of `target`, where they lie alike. */
static void add_copy(compiler *self, wk_id value, wk_id source, wk_id target) {
    const wk_schedule *schedule = self->layout.schedule;
    const wk_node *node = &schedule->graph->nodes[value];
    wk_map map = schedule->layouts[value];
    map.offset = 0;
    if (wk_shape_count(&node->shape) == 0) return;
    wk_cuda_loop loop = {node->shape, .arena = self->layout.arena};
    for (int writes = 0; writes < 2; writes++)
        wk_cuda_add_access(
            &loop, (wk_instruction){.op = writes ? WK_OP_update : WK_OP_input, .dtype = node->dtype},
            map.strides,
            wk_cuda_place_of(&self->layout, &(wk_reference){writes ? target : source, map, writes}));
    add_whole(self, &loop);
}

static void add_tasks(compiler *self, int first, int last) {
    const wk_task *task = &self->layout.schedule->tasks[first];
    const wk_node *node = wk_task_node(self->layout.schedule, first);
    if (task->copies_base) add_copy(self, task->node, task->base, task->node);
    if (!task->is_loop) {
        wk_cuda_loop loops[WK_MOST_INDEXING_LOOPS];
        size_t bytes;
        const int count = wk_cuda_indexing_loops(&self->layout, first, self->scratch, loops, &bytes);
        need_scratch(self, bytes);
        for (int i = 0; i < count; i++) add_whole(self, &loops[i]);
        return;
    }
    wk_cuda_loop loop = wk_cuda_merge(&self->layout, first, last);
    const wk_geometry geometry = wk_cuda_geometry(&loop, first == last);
    wk_cuda_launch *launch =
        (geometry.parts > 1 ? add_split(self, &loop, &geometry) : add_launch(self, &loop, &geometry));
    if (node->op != WK_OP_require) return;
    launch->origin = node->origin;
    launch->tag = node->attributes[0];
    self->program->checked_launches = self->program->launch_count;
}

/* New values of inputs that had to wait among the temporaries. */
static void add_late_copies(compiler *self) {
    const wk_schedule *schedule = self->layout.schedule;
    const wk_graph *graph = schedule->graph;
    for (const wk_graph_output *it = graph->outputs; it < graph->outputs + graph->output_count; it++) {
        const wk_id root = wk_root(graph, it->value);
        if (it->placement == WK_INTO_INPUT && schedule->buffers[root] &&
            schedule->buffers[root]->region == WK_IN_ARENA)
            add_copy(self, it->value, root, graph->inputs[it->input]);
    }
}

static void check_ops(const wk_graph *graph, wk_arena *arena) {
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        if (wk_cuda_has_op(node->op)) continue;
        wk_error error;
        wk_fail(&error, WK_BAD_ARGUMENT, "there is no CUDA kernel for %s", wk_ops[node->op].name);
        wk_arena_escape(arena, &error);
    }
}

static void compile(wk_arena *arena, void *context) {
    compiler *self = context;
    wk_cuda_program *program = self->program;
    program->arena.escape = arena->escape;
    program->arena.error = arena->error;
    wk_settings settings;
    wk_error error;
    if (wk_settings_current(1, &settings, &error) != WK_OK) wk_arena_escape(arena, &error);
    const unsigned disabled = settings.disabled_passes;
    settings.disabled_passes |= cpu_passes;
    wk_schedule *schedule = WK_NEW(arena, wk_schedule, 1);
    wk_backend *backend = WK_KEEP(arena, wk_backend, wk_cpu_backend);
    backend->repeats_broadcast_ops = true;
    wk_graph graph = *self->graph;
    graph.backend = backend;
    wk_build_schedule(schedule, &graph, &settings, arena);
    check_ops(schedule->graph, arena);
    self->layout.schedule = schedule;
    self->layout.arena = arena;
    if (!(disabled >> WK_PASS_ROW_TILING & 1)) wk_cuda_group_rows(schedule, &self->layout);
    wk_seal_groups(schedule);
    const size_t bytes = wk_plan_memory(schedule->temporaries, schedule->temporary_count,
                                        !(disabled >> WK_PASS_PLAN & 1), arena);
    self->scratch =
        (wk_cuda_place){WK_AMONG_TEMPORARIES, 0, wk_round_up((int64_t)bytes, WK_CUDA_ALIGNMENT), true};

    const int most = (1 + WK_MOST_INDEXING_LOOPS) * schedule->task_count + schedule->graph->output_count;
    program->signature = wk_signature_of(schedule->graph, schedule->layouts, &program->arena);
    program->launches = WK_NEW(&program->arena, wk_cuda_launch, most);
    self->texts = WK_NEW(arena, const char *, most);
    for (int t = 0, last; t < schedule->task_count; t = last + 1) {
        last = schedule->tasks[t].group ? schedule->tasks[t].group->last : t;
        add_tasks(self, t, last);
    }
    add_late_copies(self);
    program->temporary_bytes = (size_t)self->scratch.offset + self->scratch_bytes;
    wk_cuda_load(program, self->texts, arena);
    program->arena.escape = NULL;
    program->arena.error = NULL;
}

wk_status wk_cuda_compile(const wk_graph *graph, const wk_cuda_input *inputs, int device,
                          wk_cuda_program **program, wk_error *error) {
    const int64_t start = wk_os_nanoseconds();
    compiler self = {graph, wk_alloc(sizeof **program), .layout.inputs = inputs};
    if (!self.program) return wk_fail(error, WK_NO_MEMORY, "out of memory while compiling");
    self.program->device = device;
    wk_arena arena = {0};
    const wk_status status = wk_arena_try(&arena, compile, &self, error);
    wk_arena_free(&arena);
    if (status != WK_OK) wk_cuda_free(self.program);
    *program = status == WK_OK ? self.program : NULL;
    wk_count(WK_COUNTER_compiles, status == WK_OK);
    wk_count(WK_COUNTER_compile_ns, wk_os_nanoseconds() - start);
    return status;
}

void wk_cuda_free(wk_cuda_program *program) {
    if (program) wk_arena_free(&program->arena);
    wk_free(program);
}

const wk_signature *wk_cuda_signature(const wk_cuda_program *program) { return &program->signature; }

size_t wk_cuda_temporary_bytes(const wk_cuda_program *program) { return program->temporary_bytes; }
