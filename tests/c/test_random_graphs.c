/* Random graphs against the reference, with random sets of passes. An argument sets the number of graphs. */
#include "compiler/cache.h"
#include "compiler/compile.h"
#include "graph_reference.h"
#include "ir/typing.h"
#include "passes/passes.h"
#include "random_graphs.h"
#include "runtime/program.h"

static void verify_passes(wk_arena *arena, void *settings) {
    wk_schedule schedule;
    wk_error error;
    wk_build_schedule(&schedule, graph, settings, arena);
    CHECK(wk_verify(schedule.graph, &error) == WK_OK, "%s", error.message);
}

static void check_graph(wk_settings settings) {
    wk_program *program;
    wk_error error;
    wk_handle handles[MOST_PORTS] = {0};
    for (int i = 0; i < graph->input_count; i++) {
        bool is_written = i < graph->written_count && graph->is_written[i];
        graph->nodes[graph->inputs[i]].promise =
            is_written ? WK_MAY_CHANGE : (wk_promise)random_between(0, WK_FROZEN);
    }
    CHECK(wk_program_get(graph, &settings, &program, &error) == WK_OK, "%s", error.message);
    const wk_signature *signature = wk_program_signature(program);
    float *inputs[MOST_PORTS] = {0};
    wk_argument arguments[MOST_PORTS] = {0};
    void *outputs[MOST_PORTS] = {0};
    for (int i = 0; i < signature->input_count; i++)
        arguments[i] = (wk_argument){inputs[i] = small_integers(signature->inputs[i].bytes), &handles[i]};
    for (int i = 0; i < signature->output_count; i++)
        outputs[i] = small_integers(signature->outputs[i].bytes);
    wk_arena arena = {0};
    CHECK(wk_arena_try(&arena, verify_passes, &settings, &error) == WK_OK, "%s", error.message);
    double **expected = evaluate(graph, inputs, &arena);
    CHECK(wk_program_execute(program, arguments, outputs, NULL, &error) == WK_OK, "%s", error.message);

    bool written[MOST_PORTS] = {0};
    for (int i = 0; i < signature->output_count; i++) {
        const wk_port *port = &signature->outputs[i];
        if (port->input >= 0) written[port->input] = true;
        check_port(graph, port, port->input >= 0 ? inputs[port->input] : outputs[i],
                   expected[graph->outputs[i].value], settings.disabled_passes);
        free(outputs[i]);
    }
    for (int i = 0; i < signature->input_count; i++) {
        if (!written[i])
            check_port(graph, &signature->inputs[i], inputs[i], expected[graph->inputs[i]],
                       settings.disabled_passes);
        free(inputs[i]);
    }
    wk_arena_free(&arena);
    for (int i = 0; i < MOST_PORTS; i++) wk_handle_clear(&handles[i]);
    wk_program_free(program);
}

int main(int argument_count, char **arguments) {
    for (long left = argument_count > 1 ? strtol(arguments[1], NULL, 10) : 600; left > 0; left--) {
        build_random_graph(random_node);
        FOR_EACH_ISA(isa) {
            wk_target target = {isa, (int[]){1, 2, 3, 6}[random_between(0, 3)]};
            check_graph((wk_settings){.target = target});
            check_graph((wk_settings){target, (unsigned)random_between(1, (1 << WK_PASS_COUNT) - 1), true});
        }
        wk_graph_free(graph);
    }
    wk_cache_reset(0);
    return 0;
}
