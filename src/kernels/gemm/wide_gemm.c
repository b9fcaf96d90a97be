/* A task is a block of the result. For each slice of the inner dimension it packs its columns of `b` once,
 * for the level-2 cache, and its rows of `a` a tile at a time. Slices are summed from zero and added in
 * order. */
#include "kernels/gemm/wide_gemm.h"
#include "base/dtype.h"
#include "base/numbers.h"
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { ROWS = WK_WIDE_TILE_ROWS, SLICE = 256, BLOCK_COLUMNS = 128, BLOCK_ROWS = 96 * ROWS };

typedef struct {
    const wk_gemm *gemm;
    const char *a, *b;
    char *result;
    const wk_workspace *workspace;
    int64_t row_blocks, column_blocks, block_rows;
} product;

/* `count` lines, `gap` elements apart, of `depth` elements that are `step` apart. */
typedef struct {
    const char *first;
    int64_t count, gap, depth, step;
} strip;

/* As [depth][width], padded with zeros. */
INLINE void pack_elements(size_t size, strip from, int64_t width, char *to) {
    if (from.count < width) memset(to, 0, (size_t)(from.depth * width) * size);
    for (int64_t d = 0; d < from.depth;
         d++, from.first += from.step * (int64_t)size, to += (size_t)width * size) {
        _Pragma("GCC unroll 8") for (int64_t i = 0; i < from.count; i++)
            memcpy(to + (size_t)i * size, from.first + i * from.gap * (int64_t)size, size);
    }
}

static void pack(int64_t size, strip from, int64_t width, char *to) {
    if (size == 4)
        pack_elements(4, from, width, to);
    else if (from.count == ROWS && width == ROWS)
        pack_elements(8, (strip){from.first, ROWS, from.gap, from.depth, from.step}, ROWS, to);
    else
        pack_elements(8, from, width, to);
}

/* Panels of `width` columns. Dense rows are read from end to end, which the prefetcher can follow. */
static void pack_panels(int64_t size, strip from, int64_t width, char *to) {
    enum { CHUNK = 32 }; /* divides every tile's row */
    const int64_t bytes = width * size, whole = from.gap == 1 ? from.count / width : 0;
    for (int64_t d = 0; d < from.depth; d++)
        for (int64_t panel = 0; panel < whole; panel++)
            for (int64_t at = 0; at < bytes; at += CHUNK)
                memcpy(to + (panel * from.depth + d) * bytes + at,
                       from.first + d * from.step * size + panel * bytes + at, CHUNK);
    for (int64_t j = whole * width; j < from.count; j += width) {
        strip panel = {from.first + j * from.gap * size, wk_min(width, from.count - j), from.gap, from.depth,
                       from.step};
        pack(size, panel, width, to + j * from.depth * size);
    }
}

/* One row of tiles: `rows` by `columns` of the result. */
static void multiply_tiles(const product *job, const char *a, const char *b, char *result, int64_t rows,
                           int64_t columns, int64_t depth, bool adds) {
    const wk_wide_tile_table *tiles = wk_wide_tiles(job->workspace->target.isa);
    const int64_t size = wk_dtype_size(job->gemm->dtype), width = tiles->tile_bytes / size, n = job->gemm->n;
    for (; columns > 0; columns -= width, b += depth * tiles->tile_bytes, result += tiles->tile_bytes) {
        if (rows == ROWS && columns >= width) {
            for (int i = 0; i < ROWS; i++)
                __builtin_prefetch(result + i * n * size + tiles->tile_bytes - 1, 1);
            tiles->multiply[job->gemm->dtype](depth, a, b, result, n, adds);
            continue;
        }
        _Alignas(64) char edge[ROWS * WK_WIDE_MOST_TILE_BYTES] = {0};
        size_t bytes = (size_t)(wk_min(columns, width) * size);
        for (int64_t i = 0; adds && i < rows; i++)
            memcpy(edge + i * tiles->tile_bytes, result + i * n * size, bytes);
        tiles->multiply[job->gemm->dtype](depth, a, b, edge, width, adds);
        for (int64_t i = 0; i < rows; i++) memcpy(result + i * n * size, edge + i * tiles->tile_bytes, bytes);
    }
}

static void multiply_block(void *context, int64_t task, int worker) {
    const product *job = context;
    const wk_gemm *gemm = job->gemm;
    const int64_t size = wk_dtype_size(gemm->dtype), *as = gemm->a_strides, *bs = gemm->b_strides;
    const int64_t width = wk_wide_tiles(job->workspace->target.isa)->tile_bytes / size;
    const int64_t column = task % job->column_blocks * BLOCK_COLUMNS, block = task / job->column_blocks;
    const int64_t top = block % job->row_blocks * job->block_rows, item = block / job->row_blocks;
    const int64_t columns = wk_min(BLOCK_COLUMNS, gemm->n - column),
                  end = wk_min(top + job->block_rows, gemm->m);
    char *packed_b = wk_worker_scratch(job->workspace, worker);
    char *packed_a = packed_b + wk_min(SLICE, gemm->k) * BLOCK_COLUMNS * size;
    for (int64_t k = 0; k < gemm->k; k += SLICE) {
        const int64_t depth = wk_min(SLICE, gemm->k - k);
        const char *b = job->b + (item * bs[0] + k * bs[1] + column * bs[2]) * size;
        pack_panels(size, (strip){b, columns, bs[2], depth, bs[1]}, width, packed_b);
        for (int64_t i = top; i < end; i += ROWS) {
            const char *a = job->a + (item * as[0] + i * as[1] + k * as[2]) * size;
            const int64_t rows = wk_min(ROWS, end - i);
            pack(size, (strip){a, rows, as[1], depth, as[2]}, ROWS, packed_a);
            multiply_tiles(job, packed_a, packed_b,
                           job->result + ((item * gemm->m + i) * gemm->n + column) * size, rows, columns,
                           depth, k > 0);
        }
    }
}

wk_scratch wk_wide_gemm_scratch(const wk_gemm *gemm) {
    return (wk_scratch){
        .per_worker = (size_t)(wk_min(SLICE, gemm->k) * (BLOCK_COLUMNS + ROWS) * wk_dtype_size(gemm->dtype))};
}

void wk_wide_gemm_run(const wk_gemm *gemm, const void *a, const void *b, void *result,
                      const wk_workspace *workspace) {
    product job = {gemm, a, b, result, workspace, .column_blocks = wk_ceil_div(gemm->n, BLOCK_COLUMNS)};
    int64_t for_threads = wk_ceil_div(workspace->target.threads, gemm->batch * job.column_blocks);
    int64_t parts = wk_max(wk_ceil_div(gemm->m, BLOCK_ROWS), for_threads);
    job.block_rows = wk_round_up(wk_ceil_div(gemm->m, parts), ROWS);
    job.row_blocks = wk_ceil_div(gemm->m, job.block_rows);
    wk_parallel(workspace->team, gemm->batch * job.row_blocks * job.column_blocks, multiply_block, &job);
}
