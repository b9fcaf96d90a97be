/* Random graphs against the reference, with random sets of passes. An argument sets the number of graphs. */
#include "compiler/cache.h"
#include "graph_reference.h"
#include "ir/print.h"
#include "passes/passes.h"
#include "random_graphs.h"
#include "runtime/program.h"

static void check_port(const wk_port *port, const float *array, const double *expected,
                       unsigned disabled_passes) {
    for (int64_t i = 0; i < wk_shape_count(&port->shape); i++) {
        float got = array[locate(&port->shape, &port->layout, i)];
        wk_text text = {0};
        if (got != expected[i]) wk_print_graph(&text, graph);
        CHECK(got == expected[i], "element %d is %g, not %g, without passes %#x:\n%s", (int)i, got,
              expected[i], disabled_passes, text.data);
    }
}

static void check_graph(wk_settings settings) {
    wk_program *program;
    wk_error error;
    CHECK(wk_program_get(graph, &settings, &program, &error) == WK_OK, "%s", error.message);
    const wk_signature *signature = wk_program_signature(program);
    float *inputs[MOST_PORTS] = {0};
    wk_argument arguments[MOST_PORTS] = {0};
    void *outputs[MOST_PORTS] = {0};
    for (int i = 0; i < signature->input_count; i++)
        arguments[i].data = inputs[i] = small_integers(signature->inputs[i].bytes);
    for (int i = 0; i < signature->output_count; i++)
        outputs[i] = small_integers(signature->outputs[i].bytes);
    wk_arena arena = {0};
    double **expected = evaluate(graph, inputs, &arena);
    CHECK(wk_program_execute(program, arguments, outputs, NULL, &error) == WK_OK, "%s", error.message);

    bool written[MOST_PORTS] = {0};
    for (int i = 0; i < signature->output_count; i++) {
        const wk_port *port = &signature->outputs[i];
        if (port->input >= 0) written[port->input] = true;
        check_port(port, port->input >= 0 ? inputs[port->input] : outputs[i],
                   expected[graph->outputs[i].value], settings.disabled_passes);
        free(outputs[i]);
    }
    for (int i = 0; i < signature->input_count; i++) {
        if (!written[i])
            check_port(&signature->inputs[i], inputs[i], expected[graph->inputs[i]],
                       settings.disabled_passes);
        free(inputs[i]);
    }
    wk_arena_free(&arena);
    wk_program_free(program);
}

int main(int argument_count, char **arguments) {
    for (long left = argument_count > 1 ? strtol(arguments[1], NULL, 10) : 600; left > 0; left--) {
        build_random_graph(random_node);
        FOR_EACH_ISA(isa) {
            wk_target target = {isa, (int)random_between(1, 3)};
            check_graph((wk_settings){.target = target});
            check_graph((wk_settings){target, (unsigned)random_between(1, (1 << WK_PASS_COUNT) - 1), true});
        }
        wk_graph_free(graph);
    }
    wk_cache_reset(0);
    return 0;
}
