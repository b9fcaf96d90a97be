/* Compiles a graph of about that many ops, and prints the seconds and the bytes that this took.
 * Usage: long_graph OPS
 *
 * The graph is like a training step's: its second half reads the first half's values in reverse, so that a
 * share of all buffers is alive at once. The widths vary, so that neighbouring layers are not alike. */
#include "base/os.h"
#include "wick.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OPS_IN_A_LAYER = 16, ROWS = 32 };

typedef struct {
    wk_id input, weight, output;
} layer;

static wk_id apply(wk_graph *graph, const char *op, wk_id a, wk_id b) {
    return wk_apply(graph, op, b == WK_NO_VALUE ? 1 : 2, (const wk_id[]){a, b});
}

static int64_t width(long depth) { return 64 + 8 * (depth * depth % 61); }

static wk_id centred(wk_graph *graph, wk_id x) {
    return apply(graph, "sub", x, wk_reduce(graph, "amax", x, 1));
}

static void build(wk_graph *graph, layer *layers, long count) {
    wk_id x = wk_input(graph, WK_F32, 2, (const int64_t[]){ROWS, width(0)});
    for (long i = 0; i < count; i++) {
        wk_id weight = wk_input(graph, WK_F32, 2, (const int64_t[]){width(i), width(i + 1)});
        wk_id bias = wk_input(graph, WK_F32, 1, (const int64_t[]){width(i + 1)});
        layers[i] = (layer){x, weight, WK_NO_VALUE};
        x = centred(graph, apply(graph, "add", apply(graph, "matmul", x, weight), bias));
        layers[i].output = x = apply(graph, "tanh", x, WK_NO_VALUE);
    }
    for (const layer *at = layers + count; at-- > layers;) {
        x = centred(graph, apply(graph, "sub", x,
                                 apply(graph, "mul", x, apply(graph, "mul", at->output, at->output))));
        wk_id gradient = apply(graph, "matmul", wk_transpose(graph, at->input, 0, 1), x);
        wk_output(graph, apply(graph, "sub", at->weight,
                               apply(graph, "mul", gradient, wk_scalar(graph, WK_F32, 0.5))));
        x = apply(graph, "matmul", x, wk_transpose(graph, at->weight, 0, 1));
    }
    wk_output(graph, x);
}

/* Of this program alone: the resident peak of getrusage would include its parent's. */
static long peak_bytes(void) {
    char line[256];
    long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", 6) == 0) kibibytes = strtol(line + 6, NULL, 10);
    if (status) (void)fclose(status);
    return 1024 * kibibytes;
}

int main(int count, char **arguments) {
    long depth = count == 2 ? strtol(arguments[1], NULL, 10) / OPS_IN_A_LAYER : 0;
    layer *layers = depth > 0 ? calloc((size_t)depth, sizeof *layers) : NULL;
    if (!layers) {
        (void)fprintf(stderr, "usage: long_graph OPS\n");
        return 2;
    }
    long bytes_before = peak_bytes();
    int64_t start = wk_os_nanoseconds();
    wk_graph *graph = wk_graph_new();
    build(graph, layers, depth);
    wk_program *program;
    wk_error error;
    if (wk_compile(graph, 0, &program, &error) != WK_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    printf("%g %ld\n", (double)(wk_os_nanoseconds() - start) / 1e9, peak_bytes() - bytes_before);
    return 0;
}
