/* Times the kernels that mostly move memory: pooling, gather and scatter. Usage: bench_moves [THREADS].
 * Rates count each operand and result once. */
#include "base/os.h"
#include "check.h"
#include "kernels/index/indexing.h"
#include "kernels/pool/pool.h"

enum { RUNS = 15, FLOATS = 8 << 20, ROWS = 8192 };

typedef struct {
    float *large, *small;
    int32_t *maxima;
    int64_t *index;
} arrays;

#define REPORT(title, name, floats, call)                                                                    \
    do {                                                                                                     \
        int64_t best = INT64_MAX;                                                                            \
        for (int run = 0; run < RUNS; run++) {                                                               \
            int64_t start = wk_os_nanoseconds();                                                             \
            call;                                                                                            \
            best = wk_min(best, wk_os_nanoseconds() - start);                                                \
        }                                                                                                    \
        printf("%-28s %-18s %8.1f us %6.1f GB/s\n", title, name, (double)best * 1e-3,                        \
               4.0 * (double)(floats) / (double)best);                                                       \
    } while (0)

static void time_pool(const wk_workspace *workspace, const arrays *data, int64_t batch, int64_t size,
                      int64_t channels, int64_t kernel, int64_t stride) {
    const int64_t padding = (kernel - 1) / 2, out = (size + 2 * padding - kernel) / stride + 1;
    const wk_pool pool = {batch,
                          channels,
                          {size, size},
                          {out, out},
                          {kernel, kernel},
                          {stride, stride},
                          {padding, padding},
                          {1, 1},
                          true,
                          0};
    const int64_t outputs = batch * out * out * channels, floats = batch * size * size * channels + outputs;
    char title[80];
    snprintf(title, sizeof title, "%ldx%ldx%ldx%ld, %ld by %ld", (long)batch, (long)size, (long)size,
             (long)channels, (long)kernel, (long)stride);
    REPORT(title, "max", floats,
           wk_pool_run((wk_pool_job){&pool, WK_POOL_MAX, data->large, NULL, data->small}, workspace));
    REPORT(title, "max index", floats,
           wk_pool_run((wk_pool_job){&pool, WK_POOL_MAX_INDEX, data->large, NULL, data->maxima}, workspace));
    REPORT(title, "max gradient", floats + outputs,
           wk_pool_run((wk_pool_job){&pool, WK_POOL_MAX_GRAD, data->small, data->maxima, data->large},
                       workspace));
    REPORT(title, "average", floats,
           wk_pool_run((wk_pool_job){&pool, WK_POOL_AVG, data->large, NULL, data->small}, workspace));
    REPORT(title, "average gradient", floats,
           wk_pool_run((wk_pool_job){&pool, WK_POOL_AVG_GRAD, data->small, NULL, data->large}, workspace));
}

static void time_rows(const wk_workspace *workspace, const arrays *data, int64_t count, int64_t width) {
    wk_indexing rows = {WK_F32, {2, {count, width}}, {0, {0, 1}}, {width, 1},
                        {1, 0}, ROWS * width,        WK_REPLACE,  0};
    for (int64_t i = 0; i < count; i++) data->index[i] = random_between(0, ROWS - 1) * width;
    char title[80];
    snprintf(title, sizeof title, "%ld rows of %ld", (long)count, (long)width);
    REPORT(title, "gather", 2 * count * width,
           wk_gather(&rows, data->large, data->index, data->small, workspace));
    REPORT(title, "scatter", 2 * count * width,
           wk_scatter(&rows, data->large, data->index, data->small, workspace));
    rows.combination = WK_ADD_TO;
    REPORT(title, "scatter and add", 3 * count * width,
           wk_scatter(&rows, data->large, data->index, data->small, workspace));
}

static void time_all(const wk_workspace *workspace, void *context) {
    time_pool(workspace, context, 4, 112, 64, 3, 2);
    time_pool(workspace, context, 1, 56, 256, 2, 2);
    time_pool(workspace, context, 1, 35, 288, 3, 1);
    time_pool(workspace, context, 64, 28, 6, 2, 2);
    time_rows(workspace, context, 1024, 768);
    time_rows(workspace, context, 65536, 8);
    time_rows(workspace, context, 65536, 1);
}

int main(int count, char **arguments) {
    wk_target target = {
        .threads = count > 1 ? (int)wk_max(1, wk_min(WK_MAX_THREADS, strtol(arguments[1], NULL, 10))) : 1};
    wk_error error;
    CHECK(wk_isa_choose(NULL, &target.isa, &error) == WK_OK, "%s", error.message);
    const size_t bytes = sizeof(float) * FLOATS;
    arrays data = {wk_os_map(bytes), wk_os_map(bytes), wk_os_map(bytes), wk_os_map(bytes)};
    CHECK(data.large && data.small && data.maxima && data.index, "out of memory");
    for (int64_t i = 0; i < FLOATS; i++) data.large[i] = (float)(random_word() % 1000);
    with_workspace(target, (wk_scratch){0}, time_all, &data);
    return 0;
}
