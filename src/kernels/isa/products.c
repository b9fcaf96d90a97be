#include "kernels/isa/blocks.h"
#include "kernels/isa/methods.h"

static const product_method *choose_method(const wk_product *product) {
#ifdef HAS_PAIR_PRODUCTS
    if (wk_pair_method.suits(product)) return &wk_pair_method;
#endif
    if (wk_skinny_method.suits(product)) return &wk_skinny_method;
    return wk_winograd_method.suits(product) ? &wk_winograd_method : &wk_direct_method;
}

static wk_kernel_needs product_needs(const wk_product *product, int threads) {
    const product_method *method = choose_method(product);
    const int64_t layout[] = {LANES,
                              method->order,
                              product->x.dilation < 0,
                              TILE_VECTORS,
                              packed_groups(product),
                              product->channels,
                              product->columns,
                              product->y.taps,
                              product->x.taps};
    uint64_t format = 0;
    for (int i = 0; i < WK_COUNT_OF(layout); i++) format = wk_hash(format, (uint64_t)layout[i]);

    /* Halves would double in size. */
    bool packs = method != &wk_skinny_method && !product->half;
    size_t packed_bytes = packs ? sizeof(float) * (size_t)packed_floats(product) : 0;
    return (wk_kernel_needs){method->scratch(product, threads), packed_bytes, format};
}

static void pack_product(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    wk_pack_weight(product, choose_method(product)->order, weight, packed, team);
}

static void run_products(int count, const wk_product *products, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    for (int first = 0, alike; first < count; first += alike) {
        const product_method *method = choose_method(&products[first]);
        for (alike = 1; first + alike < count && choose_method(&products[first + alike]) == method;) alike++;
        method->run(alike, products + first, operands + first, workspace);
    }
}

const wk_product_kernel WK_PER_ISA(wk_products) = {product_needs, pack_product, run_products};
