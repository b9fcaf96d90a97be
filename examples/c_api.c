/* Builds, compiles and runs relu(x w + bias) without Python.
 *
 *     cc c_api.c -lwick -lm -lpthread -ldl
 */
#include <stdio.h>
#include <wick.h>

int main(void) {
    wk_graph *graph = wk_graph_new();
    wk_id x = wk_input(graph, WK_F32, 2, (int64_t[]){2, 3});
    wk_id w = wk_input(graph, WK_F32, 2, (int64_t[]){3, 2});
    wk_id bias = wk_input(graph, WK_F32, 1, (int64_t[]){2});
    wk_id product = wk_apply(graph, "matmul", 2, (wk_id[]){x, w});
    wk_id sum = wk_apply(graph, "add", 2, (wk_id[]){product, bias});
    wk_output(graph, wk_apply(graph, "maximum", 2, (wk_id[]){sum, wk_scalar(graph, WK_F32, 0)}));

    const float x_data[] = {1, 2, 3, 4, 5, 6}, w_data[] = {1, -1, 0, 2, 1, -3}, bias_data[] = {0.5f, 7};
    float result[4] = {0};
    wk_program *program;
    wk_error error;
    wk_status status = wk_compile(graph, 0, &program, &error);
    if (status == WK_OK)
        status = wk_run(program, (const void *[]){x_data, w_data, bias_data}, (void *[]){result}, &error);
    wk_program_free(program);
    wk_graph_free(graph);
    if (status != WK_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    printf("%g %g\n%g %g\n", result[0], result[1], result[2], result[3]);
    return result[0] == 4.5f && result[1] == 1 && result[2] == 10.5f && result[3] == 0 ? 0 : 1;
}
