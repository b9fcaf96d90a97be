#include "kernels/isa/blocks.h"
#include "kernels/isa/methods.h"

static bool is_one_tile(const wk_product *product) {
    return product->images * product->y.result_size * product->x.result_size <= TILE_ROWS;
}

/* Beyond one tile of rows, a packed weight is faster than one read in place. The bits are the same. */
static const product_method *choose_method(const wk_product *product, bool is_packed) {
#ifdef HAS_PAIR_PRODUCTS
    if (wk_pair_method.suits(product)) return &wk_pair_method;
#endif
    if ((!is_packed || is_one_tile(product)) && wk_skinny_method.suits(product)) return &wk_skinny_method;
    return wk_winograd_method.suits(product) ? &wk_winograd_method : &wk_direct_method;
}

static wk_kernel_needs product_needs(const wk_product *product, int threads) {
    const product_method *method = choose_method(product, true);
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
    wk_scratch scratch = method->scratch(product, threads);
    if (choose_method(product, false) != method) {
        size_t in_place = wk_skinny_method.scratch(product, threads).per_worker;
        if (in_place > scratch.per_worker) scratch.per_worker = in_place;
    }
    return (wk_kernel_needs){scratch, packed_bytes, format};
}

static void pack_product(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    wk_pack_weight(product, choose_method(product, true)->order, weight, packed, team);
}

static void run_products(int count, const wk_product *products, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    for (int first = 0, alike; first < count; first += alike) {
        const product_method *method = choose_method(&products[first], operands[first].packed);
        for (alike = 1; first + alike < count &&
                        choose_method(&products[first + alike], operands[first + alike].packed) == method;)
            alike++;
        method->run(alike, products + first, operands + first, workspace);
    }
}

const wk_product_kernel WK_PER_ISA(wk_products) = {product_needs, pack_product, run_products};
