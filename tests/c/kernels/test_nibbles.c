/* Products with int4 weights in each of the packings that PyTorch has. */
#include "base/numbers.h"
#include "kernels/affine/affine.h"
#include "product_check.h"

typedef struct {
    wk_affine_product product;
    const float *grid;
} nibble_problem;

static wk_kernel_needs nibble_needs(const void *problem, wk_target target) {
    return (wk_kernel_needs){.scratch = wk_affine(target.isa)->scratch(problem)};
}

static void run_nibbles(const void *problem, const wk_kernel_operands *operands,
                        const wk_workspace *workspace) {
    const nibble_problem *self = problem;
    const wk_affine_operands arrays = {
        operands->first, (const int8_t *)operands->second, {self->grid, self->grid + 1}, operands->result};
    wk_affine(workspace->target.isa)->multiply(&self->product, &arrays, workspace);
}

static int nibble_at(const wk_affine_product *product, const uint8_t *bytes, int64_t column,
                     int64_t channel) {
    const int64_t own = column % product->block, first = column - own,
                  half = wk_min(product->block, product->columns - first) / 2;
    const uint8_t *row = bytes + first / 2 * product->channels + channel * half;
    if (product->is_split && 2 * half == product->block) return row[own % half] >> own / half * 4 & 15;
    return row[own / 2] >> own % 2 * 4 & 15;
}

static void check_nibbles(int64_t rows, int64_t columns, int64_t groups, int64_t block, bool is_split) {
    const int64_t group = 32, channels = groups * group;
    float *source = random_floats(rows * channels), *grid = random_floats(2 * groups * columns);
    uint8_t *bytes = malloc((size_t)(columns * channels / 2));
    for (int64_t i = 0; i < columns * channels / 2; i++) bytes[i] = (uint8_t)random_between(0, 255);
    const nibble_problem problem = {
        {rows, columns, channels, group, {{2, 2 * columns}, {2, 2 * columns}}, block, is_split}, grid};
    const product_case test = {&problem,
                               nibble_needs,
                               NULL,
                               run_nibbles,
                               {.first = source, .second = (const float *)bytes},
                               rows * columns,
                               columns,
                               .name = "nibbles"};
    FOR_EACH_ISA(isa) {
        float *result = run_case(test, (wk_target){isa, (int)random_between(1, 3)}, false);
        for (int64_t i = 0; i < test.count; i++) {
            double sum = 0;
            for (int64_t k = 0; k < channels; k++) {
                const float *pair = grid + 2 * (k / group * columns + i % columns);
                sum += source[i / columns * channels + k] *
                       ((nibble_at(&problem.product, bytes, i % columns, k) - 8.0) * pair[0] + pair[1]);
            }
            CHECK(fabs(result[i] - sum) < 1e-3, "%s, blocks of %ld: element %ld is %g, not %g",
                  wk_isa_name(isa), (long)block, (long)i, result[i], sum);
        }
        free(result);
    }
    free(source), free(grid), free(bytes);
}

int main(void) {
    for (int64_t block = 16; block <= 64; block *= 2) {
        for (int i = 0; i < 8; i++)
            check_nibbles(random_between(1, i / 4 ? 3 : 14), 16 * random_between(1, 11), i % 4 ? 2 : 19,
                          block, i % 2 && block > 16);
    }
    return 0;
}
