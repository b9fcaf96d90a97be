/* Float32 pooling in two dimensions and its gradients, with PyTorch's results. No dimension is empty. */
#ifndef WK_KERNELS_POOL_H
#define WK_KERNELS_POOL_H

#include "base/team.h"

/* The forward pooling, also where a gradient is computed. Images are dense [N][H][W][C]; pairs are
 * {height, width}. The last window may reach past the padding, as with ceil_mode. */
typedef struct {
    int64_t batch, channels;
    int64_t in_size[2], out_size[2], kernel[2], stride[2], padding[2], dilation[2];
    bool counts_padding; /* averages: as count_include_pad */
    int64_t divisor;     /* averages: replaces the count, unless 0 */
} wk_pool;

void wk_max_pool(const wk_pool *pool, const float *input, float *output, const wk_workspace *workspace);
/* h * W + w of each window's maximum. */
void wk_max_pool_index(const wk_pool *pool, const float *input, int32_t *index,
                       const wk_workspace *workspace);
/* An index outside its window adds to nothing. */
void wk_max_pool_grad(const wk_pool *pool, const float *output_grad, const int32_t *index, float *input_grad,
                      const wk_workspace *workspace);
void wk_avg_pool(const wk_pool *pool, const float *input, float *output, const wk_workspace *workspace);
void wk_avg_pool_grad(const wk_pool *pool, const float *output_grad, float *input_grad,
                      const wk_workspace *workspace);

#endif
