/* Convolutions whose groups are no wider than a vector. A vector of a source pixel then holds all the
 * channels that the same vector of a result needs. Lane l is multiplied, where it lies, by its weight for
 * result lane l ^ turn, for each turn below the group's size; each turn's sums are put in order once, after
 * all taps. */
#include "kernels/gemm/isa/direct_plan.h"
#include "kernels/gemm/isa/methods.h"
#include "kernels/vec/finish.h"

enum { TURNS = TILE_VECTORS, TASK_FMAS = 16 << 10, TASK_TAPS = 256 * TILE_ROWS };

static bool groups_suit(const wk_product *product) {
    int64_t size = product->channels;
    return product->epilogue_group && product->groups > 1 && size == product->columns && size >= TURNS &&
           LANES % size == 0 && size * product->groups >= LANES;
}

static int64_t all_channels(const wk_product *product) { return product->groups * product->channels; }
static int64_t vector_count(const wk_product *product) { return wk_ceil_div(all_channels(product), LANES); }

/* The last vector overlaps the one before it, so none needs a mask. */
static int64_t first_channel(const wk_product *product, int64_t vector) {
    return wk_min(vector * LANES, all_channels(product) - LANES);
}

/* A packed weight is [vector][turn / TURNS][tap][turn % TURNS][lane]. */
static int64_t vector_floats(const wk_product *product) {
    return product->channels * wk_product_taps(product) * LANES;
}
static int64_t grouped_floats(const wk_product *product) {
    return vector_count(product) * vector_floats(product);
}

static void pack_task(void *context, int64_t vector, int worker) {
    (void)worker;
    const weight_packing *job = context;
    const wk_product *product = job->product;
    const int64_t size = product->channels, taps = wk_product_taps(product),
                  group = first_channel(product, vector) / size;
    const int shift = __builtin_ctzll((unsigned long long)size);
    for (int64_t turn = 0; turn < size; turn++) {
        int64_t offsets[LANES];
        for (int64_t lane = 0; lane < LANES; lane++)
            offsets[lane] = (group + (lane >> shift)) * product->weight.group +
                            (lane & (size - 1)) * product->weight.channel +
                            ((lane ^ turn) & (size - 1)) * product->weight.column;
        float *to = job->packed + vector * vector_floats(product) +
                    (turn / TURNS * taps * TURNS + turn % TURNS) * LANES;
        for (int64_t y = 0; y < product->y.taps; y++) {
            for (int64_t x = 0; x < product->x.taps; x++, to += TILE_COLUMNS) {
                const float *from = job->weight + y * product->weight.y + x * product->weight.x;
                WK_UNROLL for (int lane = 0; lane < LANES; lane++) to[lane] = from[offsets[lane]];
            }
        }
    }
}

static void pack_groups(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    wk_parallel(team, vector_count(product), pack_task, &(weight_packing){product, weight, packed});
}

WK_INLINE vec turned(vec lanes, int turn) { return vec_shuffle(lanes, vec_lane_numbers() ^ turn); }

/* Adds TURNS turns, from `turn` on, to the totals. */
WK_INLINE void add_turns(vec totals[TILE_ROWS], const pixel_tile *tile, int64_t channel, const float *panel,
                         int turn) {
    vec sums[TILE_ROWS * TURNS];
    WK_UNROLL for (int i = 0; i < TILE_ROWS * TURNS; i++) sums[i] = vec_zero();
    for (const tile_tap *tap = tile->taps; tap < tile->taps + tile->tap_count; tap++) {
        vec weights[TURNS];
        WK_UNROLL for (int64_t t = 0; t < TURNS; t++) weights[t] =
            vec_load(panel + tap->tap * TILE_COLUMNS + t * LANES);
        WK_UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            vec source = vec_load(tap->rows[r] + (channel + tile->shift));
            WK_UNROLL for (int t = 0; t < TURNS; t++) accumulate(&sums[r * TURNS + t], source, weights[t]);
        }
    }
    WK_UNROLL for (int64_t r = 0; r < TILE_ROWS; r++) {
        vec sum = sums[r * TURNS];
        WK_UNROLL for (int t = 1; t < TURNS; t++) sum += turned(sums[r * TURNS + t], t);
        totals[r] = turn ? totals[r] + turned(sum, turn) : sum;
    }
}

/* A short tile repeats its first pixel. */
static void fill_up(pixel_tile *tile) {
    for (int r = tile->rows; r < TILE_ROWS; r++) {
        tile->offsets[r] = tile->offsets[0];
        for (int64_t t = 0; t < tile->tap_count; t++) tile->taps[t].rows[r] = tile->taps[t].rows[0];
    }
}

typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    const float *packed;
    division cells, vectors;
} groups_call;

static groups_call plan_call(const wk_product *product, int threads) {
    int64_t cells = product_cells(product), vectors = vector_count(product);
    int64_t most = wk_max(TILE_ROWS, TASK_TAPS / wk_max(wk_product_taps(product), product_phases(product)));
    int64_t tasks = wk_min(4 * (int64_t)threads, cells * grouped_floats(product) / LANES / TASK_FMAS);
    groups_call call = {product, .cells = {cells, TILE_ROWS, 1}, .vectors = {vectors, 1, 1}};
    int64_t parts = wk_max(wk_ceil_div(cells, most), wk_min(tasks, cells / TILE_ROWS / 4));
    call.cells.parts =
        wk_min(parts > threads ? wk_round_up(parts, threads) : parts, division_units(call.cells));
    /* The two vectors that overlap stay in one task. */
    call.vectors.parts = wk_max(1, wk_min(tasks / call.cells.parts, vectors / 2));
    return call;
}

static int64_t zero_floats(const wk_product *product) {
    return wk_round_up(all_channels(product), WK_LINE_FLOATS);
}

static wk_scratch groups_scratch(const wk_product *product, int threads) {
    return (wk_scratch){sizeof(float) * (size_t)(zero_floats(product) + grouped_floats(product)),
                        (size_t)wk_window_bytes(product, largest_part(plan_call(product, threads).cells))};
}

static void multiply_tile(const groups_call *call, const tile_job *job, range vectors, pixel_tile *tile) {
    const wk_product *product = call->product;
    const int64_t taps = wk_product_taps(product);
    const float *panel = job->panels;
    fill_up(tile);
    for (int64_t vector = vectors.first; vector < vectors.end; vector++) {
        const int64_t channel = first_channel(product, vector);
        const sum_places at = {TILE_ROWS, 1, LANES, channel, channel, .offsets = tile->offsets};
        vec totals[TILE_ROWS];
        add_turns(totals, tile, channel, panel, 0);
        panel += taps * TILE_COLUMNS;
        for (int turn = TURNS; turn < product->channels; turn += TURNS, panel += taps * TILE_COLUMNS)
            add_turns(totals, tile, channel, panel, turn);
        finish_sums(totals, job->epilogue, at);
        store_elements(totals, job->result, at);
    }
    wk_activate_tile(job, tile);
}

static bool are_finite(const float *weights, int64_t vectors) {
    return wk_weights_are_finite(
        &(tile_job){.panels = weights, .columns = LANES, .taps = 1, .depth = vectors});
}

static void run_task(void *context, int64_t index, int worker) {
    const groups_call *call = context;
    const wk_product *product = call->product;
    const wk_kernel_operands *operands = call->operands;
    const range cells = part_of(call->cells, index / call->vectors.parts),
                vectors = part_of(call->vectors, index % call->vectors.parts);
    const int64_t first = vectors.first * LANES;
    const tile_job job = {.panels = call->packed + vectors.first * vector_floats(product),
                          .result = operands->result,
                          .first = first,
                          .epilogue = &operands->epilogue,
                          .columns = wk_min(all_channels(product), vectors.end * LANES) - first};
    const float *zeros = (const float *)call->workspace->shared;
    tile_list list = wk_list_windows(product, operands->first, zeros, cells.first, cells.end - cells.first,
                                     wk_worker_scratch(call->workspace, worker));
    const bool splits =
        list.is_padded && skips_padding(product) &&
        !are_finite(job.panels, (vectors.end - vectors.first) * vector_floats(product) / LANES);
    for (pixel_tile *tile = list.tiles; tile < list.tiles + list.count; tile++) {
        for (int row = 0; row < (splits ? tile->rows : 1); row++) {
            pixel_tile part = splits ? unpadded_row(tile, row, zeros, list.spare) : *tile;
            multiply_tile(call, &job, vectors, &part);
        }
    }
}

static void run_groups(int count, const wk_product *product, const wk_kernel_operands *operands,
                       const wk_workspace *workspace) {
    (void)count; /* only GEMMs come together */
    groups_call call = plan_call(product, workspace->target.threads);
    float *zeros = memset(workspace->shared, 0, sizeof(float) * (size_t)zero_floats(product));
    call.operands = operands, call.workspace = workspace;
    call.packed = operands->packed ? operands->packed : zeros + zero_floats(product);
    if (!operands->packed)
        pack_groups(product, operands->second, zeros + zero_floats(product), workspace->team);
    wk_parallel(workspace->team, call.cells.parts * call.vectors.parts, run_task, &call);
}

const product_method wk_groups_method = {groups_suit, grouped_floats, pack_groups, groups_scratch,
                                         run_groups};
