/* The passes from graph to graph. Each leaves its argument alone and allocates from `arena`, whose escape is
 * set. None changes a bit of any result, NaN payloads apart. */
#ifndef WK_PASSES_PASSES_H
#define WK_PASSES_PASSES_H

#include "ir/target.h"

/* The optimisations that can be switched off. */
typedef enum {
    WK_PASS_SIMPLIFY,
    WK_PASS_ATTENTION,
    WK_PASS_RECOMPUTE,
    WK_PASS_EPILOGUE,
    WK_PASS_LAYOUT,
    WK_PASS_FUSE,
    WK_PASS_HORIZONTAL_FUSION,
    WK_PASS_IN_PLACE,
    WK_PASS_ROW_TILING,
    WK_PASS_PLAN,
    WK_PASS_CONCATENATIONS,
    WK_PASS_DEPTH_FIRST_TILING,
    WK_PASS_WINOGRAD,
    WK_PASS_LOSS_TILING,
    WK_PASS_COUNT
} wk_pass;

extern const char *const wk_pass_names[WK_PASS_COUNT];

/* Drops the nodes that no output needs; inputs stay. Unlike the others, it works in place. */
wk_graph *wk_drop_dead(wk_graph *graph, wk_arena *arena);
/* Turns each `shard` and `pack` into a copy, in place: one device has nothing to split, and packs are chosen
 * anew. */
wk_graph *wk_ignore_annotations(wk_graph *graph);
/* Replaces work on empty values, and reductions over nothing, so that no later stage meets them. */
wk_graph *wk_remove_degenerate(const wk_graph *graph, wk_arena *arena);
/* Has products and lookups read their weights in the formats that their precisions allow. Unlike the others,
 * it changes results. */
const wk_graph *wk_quantize_weights(const wk_graph *graph, wk_arena *arena);
/* Has products read the bytes that their weights are dequantized from. The graph must be simplified. */
const wk_graph *wk_fuse_dequantizing(const wk_graph *graph, wk_arena *arena);
/* Folds constants, composes views, drops identities and shares equal nodes. */
wk_graph *wk_simplify(const wk_graph *graph, wk_arena *arena);
/* Adds the gradient of a slice, or of indexed rows, to those elements alone. The graph must be simplified. */
const wk_graph *wk_add_slices_in_place(const wk_graph *graph, wk_arena *arena);
/* Splits off what depends only on frozen inputs, if anything does, as `*prelude`. Both graphs take all the
 * inputs, and the one returned then takes the prelude's outputs, which are row-major and frozen. */
const wk_graph *wk_fold_frozen(const wk_graph *graph, const wk_graph **prelude, wk_arena *arena);
/* Makes one op of matmul, softmax and matmul, and lets grouped queries share their keys. */
const wk_graph *wk_find_attention(const wk_graph *graph, const wk_backend *backend, wk_arena *arena);
/* Computes a wide product, the loss over its rows and their gradients one tile of rows at a time. A tile
 * has up to WK_LONGEST_SLICE rows. */
enum { WK_FEWEST_TILED_CLASSES = 4096 };
const wk_graph *wk_tile_losses(const wk_graph *graph, wk_arena *arena);
/* Computes a cheap value again where keeping it for a distant use would cost memory. */
wk_graph *wk_recompute(const wk_graph *graph, wk_arena *arena);

/* Moves element-wise nodes ahead of kernels, where that frees large values. */
wk_graph *wk_hoist_chains(const wk_graph *graph, wk_arena *arena);
/* Moves element-wise ops into the parts of the concatenation before them. */
const wk_graph *wk_sink_concatenations(const wk_graph *graph, wk_arena *arena);
/* Moves element-wise ops into the GEMM or convolution before them. */
wk_graph *wk_attach_epilogues(const wk_graph *graph, wk_arena *arena);
/* Moves every `require` to the front, so that inputs can be overwritten once nothing can fail. */
const wk_graph *wk_hoist_checks(const wk_graph *graph, wk_arena *arena);

/* Not a pass, since it changes results: lets the graph's products lose accuracy, in place. `weights` has a
 * mark (base/dtype.h) for each input: what a product may do with that as its weight, or WK_FULL_PRECISION if
 * it is no weight. Other products get `for_all`. `scratch` has a byte for each node. */
void wk_reduce_precision(wk_graph *graph, const uint8_t *weights, wk_precision for_all, uint8_t *scratch);
/* The flag for how the first product that has the input as its weight reads it; 0 if none has. */
int wk_orientation_of(const wk_graph *graph, wk_id input);

#endif
