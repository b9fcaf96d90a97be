/* Making and reading the quantized weights of ir/formats.h. The bits of a result do not depend on the
 * threads, nor on which dot product the processor has. */
#ifndef WK_KERNELS_WEIGHTS_H
#define WK_KERNELS_WEIGHTS_H

#include "ir/formats.h"
#include "kernels/kernel.h"

/* Float32, float16 or bfloat16 weights, to be quantized to a format that is scaled by column. */
typedef struct {
    wk_weight_type type;
    wk_dtype dtype;
    int64_t batch;
    int64_t strides[3]; /* of the batch, the columns and the channels */
} wk_quantizing;

/* result[batch][rows][columns] = source[batch][rows][channels] x weight[batch], all dense. */
typedef struct {
    wk_weight_type type;
    int64_t batch, rows;
    bool has_byte_dot; /* the instruction set's dot product of bytes may be used */
} wk_quantized_product;

typedef struct {
    /* `importance` has the mean square of each channel's inputs, or is NULL. */
    void (*quantize)(const wk_quantizing *plan, const void *weight, const float *importance, char *result,
                     const wk_workspace *workspace);
} wk_quantizer_kernel;

typedef struct {
    wk_scratch (*scratch)(const wk_quantized_product *product);
    /* Of the one job that `multiply` is. */
    int64_t (*count_tasks)(int count, const wk_quantized_product *products, int threads);
    /* As wk_gemm_run. The weights are the `second` operands. */
    void (*multiply)(int count, const wk_quantized_product *products, const wk_kernel_operands *operands,
                     const wk_workspace *workspace);
    /* Writes the channels of one column. */
    void (*dequantize)(wk_weight_type type, const char *weight, int64_t column, float *result);
} wk_weight_reader_kernel;

/* result[batch][rows][channels] = source[batch][rows][columns] x the transposes, without an epilogue. */
typedef struct {
    wk_scratch (*scratch)(const wk_quantized_product *product);
    void (*multiply)(const wk_quantized_product *product, const wk_kernel_operands *operands,
                     const wk_workspace *workspace);
} wk_input_grad_kernel;

WK_DECLARE_PER_ISA(wk_input_grad_kernel, wk_quantized_input_grad)
WK_DECLARE_PER_ISA(wk_quantizer_kernel, wk_quantizer)
WK_DECLARE_PER_ISA(wk_weight_reader_kernel, wk_weight_reader)

/* Each worker holds a strip as floats. */
static inline wk_scratch wk_quantizing_scratch(wk_weight_type type) {
    return (wk_scratch){0, sizeof(float) * (size_t)(wk_run_count(type) * WK_RUN * WK_STRIP_COLUMNS)};
}

#endif
