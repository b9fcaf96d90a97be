/* Matrix products of float64 and of integers, which wrap. */
#ifndef WK_KERNELS_WIDE_GEMM_H
#define WK_KERNELS_WIDE_GEMM_H

#include "kernels/gemm/gemm.h"

wk_scratch wk_wide_gemm_scratch(const wk_gemm *gemm);
void wk_wide_gemm_run(const wk_gemm *gemm, const void *a, const void *b, void *result,
                      const wk_workspace *workspace);

enum { WK_WIDE_TILE_ROWS = 6, WK_WIDE_MOST_TILE_BYTES = 128 };

/* A tile is WK_WIDE_TILE_ROWS rows of `tile_bytes`. `a` is packed as [k][rows] and `b` as [k][columns]. */
typedef struct {
    int tile_bytes;
    void (*multiply[WK_F64 + 1])(int64_t k, const void *a, const void *b, void *tile, int64_t pitch,
                                 bool adds);
} wk_wide_tile_table;
WK_DECLARE_PER_ISA(wk_wide_tile_table, wk_wide_tiles)

#endif
