#include "compiler/compile.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "compiler/assemble.h"
#include "ir/typing.h"
#include "passes/passes.h"
#include "runtime/debug.h"

enum { LARGE_COMPILE_BYTES = 32 << 20 };

wk_graph *wk_graph_in(wk_arena *arena) {
    return wk_graph_like(&(wk_graph){.backend = &wk_cpu_backend}, arena);
}

/* For WICK_DEBUG=ir, which also finds the pass that leaves a graph ill-typed. */
static const wk_graph *shown(const char *stage, const wk_graph *graph) {
    if (!wk_debugs("ir")) return graph;
    wk_debug_graph(stage, graph);
    wk_error error;
    if (wk_verify(graph, &error) == WK_OK) return graph;
    error.status = WK_INTERNAL;
    wk_arena_escape(graph->arena, &error);
}

typedef struct {
    const wk_schedule *schedule;
    wk_arena *arena;
    const struct wk_chunk *start;
} pipeline;

/* Frees the earlier graphs and the passes' tables, if they are large. Attributes and formulas are not. */
static const wk_graph *after(const pipeline *self, const char *stage, const wk_graph *graph) {
    const wk_graph *prelude = self->schedule->prelude ? self->schedule->prelude : graph;
    const void *kept[] = {graph->nodes,   graph->inputs,   graph->outputs,   graph->is_written,
                          prelude->nodes, prelude->inputs, prelude->outputs, self->schedule->layouts};
    wk_arena_free_large(self->arena, self->start, kept, WK_COUNT_OF(kept));
    return shown(stage, graph);
}

void wk_build_schedule(wk_schedule *schedule, const wk_graph *graph, const wk_settings *settings,
                       wk_arena *arena) {
    bool on[WK_PASS_COUNT];
    for (int pass = 0; pass < WK_PASS_COUNT; pass++) on[pass] = !(settings->disabled_passes >> pass & 1);
    *schedule = (wk_schedule){
        .backend = graph->backend, .target = settings->target, .avoids_winograd = !on[WK_PASS_WINOGRAD]};
    const pipeline self = {schedule, arena, arena->chunks};

    graph = after(&self, "lowering",
                  wk_drop_dead(wk_ignore_annotations(wk_remove_degenerate(graph, arena)), arena));
    graph = wk_quantize_weights(graph, arena);
    if (on[WK_PASS_SIMPLIFY])
        graph = after(&self, "simplify", wk_fuse_dequantizing(wk_simplify(graph, arena), arena));
    graph = wk_fold_frozen(graph, &schedule->prelude, arena);
    if (schedule->prelude) shown("freeze", graph);
    if (on[WK_PASS_ATTENTION])
        graph = after(&self, "attention", wk_find_attention(graph, schedule->backend, arena));
    if (on[WK_PASS_LOSS_TILING]) graph = after(&self, "loss_tiling", wk_tile_losses(graph, arena));
    if (on[WK_PASS_SIMPLIFY]) graph = after(&self, "slice_sums", wk_add_slices_in_place(graph, arena));
    if (on[WK_PASS_RECOMPUTE]) graph = after(&self, "hoisting", wk_hoist_chains(graph, arena));
    if (on[WK_PASS_RECOMPUTE]) graph = after(&self, "recompute", wk_recompute(graph, arena));
    if (on[WK_PASS_CONCATENATIONS])
        graph = after(&self, "concatenations", wk_sink_concatenations(graph, arena));
    if (on[WK_PASS_EPILOGUE]) graph = after(&self, "epilogue", wk_attach_epilogues(graph, arena));
    wk_choose_layouts(schedule, wk_hoist_checks(graph, arena), on[WK_PASS_LAYOUT], arena);
    wk_pack_weights(schedule, arena);
    after(&self, "layout", schedule->graph);
    wk_build_tasks(schedule, wk_fuse(schedule, on[WK_PASS_FUSE], arena), arena);
    if (on[WK_PASS_HORIZONTAL_FUSION]) wk_fuse_horizontally(schedule, arena);
    if (on[WK_PASS_DEPTH_FIRST_TILING]) wk_tile_depth_first(schedule, arena);
    wk_assign_buffers(schedule, on[WK_PASS_IN_PLACE], arena);
    if (on[WK_PASS_ROW_TILING]) wk_tile_rows(schedule, arena);
    if (on[WK_PASS_HORIZONTAL_FUSION]) wk_join_loops(schedule, arena);
    wk_seal_groups(schedule);
    if (on[WK_PASS_PLAN]) wk_lend_outputs(schedule, arena);
}

typedef struct {
    const wk_graph *graph;
    const wk_settings *settings;
    wk_program *program;
} request;

static void compile(wk_arena *arena, void *context) {
    const request *self = context;
    wk_arena *lasting = &self->program->arena;
    lasting->escape = arena->escape;
    lasting->error = arena->error;
    wk_schedule schedule;
    wk_build_schedule(&schedule, self->graph, self->settings, arena);
    wk_assemble(self->program, &schedule, !(self->settings->disabled_passes >> WK_PASS_PLAN & 1), arena);
    if (schedule.prelude) wk_attach_prelude(self->program, schedule.prelude, self->settings, arena);
    if (self->settings->describes || wk_has_int8_layers(schedule.graph))
        self->program->description = wk_describe(self->program, &schedule);
    lasting->escape = NULL;
    lasting->error = NULL;
}

wk_status wk_program_compile(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                             wk_error *error) {
    request wanted = {graph, settings, wk_alloc(sizeof(wk_program))};
    if (!wanted.program) return wk_fail(error, WK_NO_MEMORY, "out of memory while compiling");
    atomic_init(&wanted.program->references, 1);
    wanted.program->target = settings->target;
    wk_arena arena = {0};
    wk_status status = wk_arena_try(&arena, compile, &wanted, error);
    const bool was_large = wk_arena_bytes(&arena) > LARGE_COMPILE_BYTES;
    wk_arena_free(&arena);
    if (was_large) wk_os_trim_heap();
    if (status != WK_OK) wk_program_free(wanted.program);
    *program = status == WK_OK ? wanted.program : NULL;
    return status;
}

const wk_signature *wk_program_signature(const wk_program *program) { return &program->signature; }

size_t wk_program_bytes(const wk_program *program) {
    return program->subprogram_bytes + wk_arena_bytes(&program->arena);
}

void wk_program_retain(wk_program *program) { program->references++; }

void wk_program_free(wk_program *program) {
    if (!program || --program->references > 0) return;
    if (program->free_subprograms) program->free_subprograms(program);
    wk_arena_free(&program->arena);
    wk_free(program);
}
