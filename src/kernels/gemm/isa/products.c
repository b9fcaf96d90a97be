#include "kernels/amx/isa/amx.h"
#include "kernels/gemm/isa/methods.h"
#include "kernels/gemm/isa/pairs.h"

static bool multiplies_pairs(void) {
#ifdef HAS_PAIR_PRODUCTS
    if (wk_has_bfloat16_dot()) return true;
#endif
    return wk_amx();
}

/* With few rows, memory sets the pace. All groups count, since strides decide whether they are stacked. */
static bool gains_from_pairs(const wk_product *product) {
    bool is_allowed = product->precision == WK_BF16_OPERANDS && product->channels >= 16 &&
                      wk_product_taps(product) <= MOST_PAIRED_TAPS;
    return (is_allowed || (product->half == WK_BF16 && product->half_source)) &&
           product->groups * wk_product_rows(product) > 2 * (int64_t)TILE_ROWS && multiplies_pairs();
}

/* Beyond one tile of rows, a packed weight is faster than one read in place. The bits are the same. */
static const product_method *choose_method(wk_product *product, bool is_packed) {
    product->pairs = false;
    if (wk_byte_method.suits(product)) return &wk_byte_method;
    if (wk_groups_method.suits(product)) return &wk_groups_method;
    product->pairs = gains_from_pairs(product);
    if (!product->pairs && !is_packed && wk_tiny_method.suits(product)) return &wk_tiny_method;
    if (!product->pairs && (!is_packed || wk_product_rows(product) <= TILE_ROWS) &&
        wk_skinny_method.suits(product))
        return &wk_skinny_method;
    if (!product->pairs && !is_packed && wk_swapped_method.suits(product)) return &wk_swapped_method;
    if (wk_transposing_method.suits(product)) return &wk_transposing_method;
    if ((product->pairs && wk_amx()) || !wk_winograd_method.suits(product)) return &wk_direct_method;
    product->pairs = false;
    return &wk_winograd_method;
}

static wk_kernel_needs product_needs(const wk_product *given, int threads) {
    wk_product product = *given;
    const product_method *in_place = choose_method(&product, false), *method = choose_method(&product, true);
    const int64_t layout[] = {LANES,
                              product.pairs,
                              method == &wk_byte_method ? 1 + (product.x.dilation == 1) : 0,
                              method == &wk_winograd_method,
                              method == &wk_groups_method,
                              product.x.dilation < 0,
                              TILE_VECTORS,
                              packed_groups(&product),
                              product.channels,
                              product.columns,
                              product.y.taps,
                              product.x.taps};
    wk_kernel_needs needs = {method->scratch(&product, threads), 0, 0};
    for (int i = 0; i < WK_COUNT_OF(layout); i++)
        needs.packed_format = wk_hash(needs.packed_format, (uint64_t)layout[i]);
    if (method->packed_floats) needs.packed_bytes = sizeof(float) * (size_t)method->packed_floats(&product);
    if (in_place != method)
        needs.scratch = wk_scratch_max(needs.scratch, in_place->scratch(&product, threads));
    return needs;
}

static void pack_product(const wk_product *given, const float *weight, float *packed, wk_team *team) {
    wk_product product = *given;
    choose_method(&product, true)->pack(&product, weight, packed, team);
}

/* Only a run knows whether a weight is packed, so the method must not depend on that. */
static int64_t plan_products(int count, wk_product *products, int threads) {
    bool are_direct = true, are_skinny = true;
    int64_t tasks = 0;
    for (wk_product *product = products; product < products + count; product++) {
        const product_method *in_place = choose_method(product, false),
                             *method = choose_method(product, true);
        if (method == &wk_direct_method) product->grid = wk_direct_grid(product, threads);
        are_direct &= in_place == method && product->grid.tasks;
        are_skinny &= in_place == method && method == &wk_skinny_method;
        tasks += product->grid.tasks;
    }
    return are_skinny ? wk_skinny_tasks(count, products, threads) : are_direct ? tasks : 0;
}

static void run_products(int count, const wk_product *given, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    wk_product products[WK_MOST_PRODUCTS];
    const product_method *methods[WK_MOST_PRODUCTS];
    for (int i = 0; i < count; i++) {
        products[i] = given[i];
        methods[i] = choose_method(&products[i], operands[i].packed);
    }
    for (int first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && methods[end] == methods[first];) end++;
        methods[first]->run(end - first, products + first, operands + first, workspace);
    }
}

/* The skinny and tiny methods have the bits of the direct one. */
static const product_method *arithmetic_of(wk_product *product) {
    const product_method *method = choose_method(product, true);
    return method == &wk_skinny_method || method == &wk_tiny_method ? &wk_direct_method : method;
}

/* Winograd's patches depend on where the rows start, and windows of bytes on their whole image. */
static bool can_be_cut(const wk_product *given) {
    wk_product whole = *given, part = *given;
    const product_method *method = arithmetic_of(&whole);
    if (method == &wk_byte_method) return wk_product_is_pointwise(&whole);
    part.images = 1;
    for (; method != &wk_winograd_method && part.y.result_size > 0; part.y.result_size--) {
        if (arithmetic_of(&part) != method || part.pairs != whole.pairs) return false;
        part.y.source_size = wk_max(part.y.source_size - part.y.source_step, 1);
    }
    return method != &wk_winograd_method;
}

const wk_product_kernel WK_PER_ISA(wk_products) = {product_needs, pack_product, plan_products, run_products,
                                                   can_be_cut};
