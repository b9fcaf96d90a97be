/* GEMMs on quantized operands. A run's products are summed exactly, as integers, and the runs' sums are
 * scaled and added in order. A task passes some rows over some strips of the weight. */
#include "kernels/gemm/isa/methods.h"
#include "kernels/gemm/isa/quantize.h"
#include "kernels/gemm/isa/tiles.h"

enum {
    MOST_ROWS = VEC_REGISTERS == 32 ? 6
                                    : 2, /* of a tile, which holds each sum as an integer and as a float */
    SOURCE_BYTES = L2_FLOATS,            /* of a task's rows: a quarter of L2 */
    TASK_PRODUCTS = 64 << 10,            /* fewer are not worth another task */
    AHEAD_BYTES = 2048,
};

/* With a dot product of bytes; else with one of 16-bit integers, or none. The build does not assume the
 * instruction. */
#if defined(__AVX512F__) || defined(WK_BUILD_NEON)
#define multiplies_bytes wk_has_byte_dot
#else
#define multiplies_bytes() false
#endif

/* ARM's instruction takes signed weights, so 128 is taken from each, and made up for by the source's total.
 */
#if defined(WK_BUILD_NEON)
#define BYTE_BIAS 128u
#else
#define BYTE_BIAS 0u
#endif

WK_INLINE ivec add_byte_products(ivec sum, uvec weights, ivec source) {
#if defined(__AVX512F__)
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(source));
#elif defined(WK_BUILD_NEON)
    __asm__ volatile(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
                     : "+w"(sum)
                     : "w"(weights ^ BYTE_BIAS * 0x01010101), "w"(source));
#else
    (void)weights, (void)source;
#endif
    return sum;
}

WK_INLINE ivec add_short_products(ivec sum, uvec weights, ivec source) {
#if defined(WK_BUILD_AVX2)
    sum += (ivec)_mm256_madd_epi16((__m256i)weights, (__m256i)source);
    __asm__ volatile("" : "+x"(sum)); /* Left free, GCC adds all products at the end, and they spill. */
#elif defined(__AVX512F__)
    sum += (ivec)_mm512_madd_epi16((__m512i)weights, (__m512i)source);
    __asm__ volatile("" : "+v"(sum));
#else
    sum += (ivec)(weights & 0xffff) * ((ivec)((uvec)source << 16) >> 16) +
           (ivec)(weights >> 16) * (source >> 16);
#endif
    return sum;
}

typedef struct {
    const char *source;
    int64_t runs;
    const float *strip;
    float *sums; /* rows of STRIP_COLUMNS */
} integer_tile;

/* One of the words that a source run holds, times the same channels of the strip. */
WK_INLINE void add_word(bool as_bytes, int bits, int rows, ivec *sums, const source_run *const *sources,
                        const float *integers, int word) {
    const int quad = as_bytes ? word : word / 2,
              shift = (bits == 4 ? quad % 2 * 4 : 0) + (as_bytes ? 0 : word % 2 * 8);
    const uint32_t mask = ((1u << bits) - 1) * (as_bytes ? 0x01010101 : 0x00010001);
    uvec weights[STRIP_VECTORS];
    WK_UNROLL for (int64_t v = 0; v < STRIP_VECTORS; v++) weights[v] =
        (uvec)vec_load(integers + (int64_t)(quad * bits / 8) * STRIP_COLUMNS + v * LANES) >> shift & mask;
    WK_UNROLL for (int i = 0; i < rows * STRIP_VECTORS; i++) {
        ivec source = sources[i / STRIP_VECTORS]->words[word] + (ivec){0};
        sums[i] = as_bytes ? add_byte_products(sums[i], weights[i % STRIP_VECTORS], source)
                           : add_short_products(sums[i], weights[i % STRIP_VECTORS], source);
    }
}

WK_INLINE int multiply_tile(bool as_bytes, int bits, int rows, integer_tile tile) {
    const int64_t run_bytes = source_run_bytes(as_bytes), run_words = strip_run_words(bits);
    const int words = as_bytes ? RUN_WORDS : 2 * RUN_WORDS;
    vec sums[MOST_ROWS * STRIP_VECTORS];
    WK_UNROLL for (int i = 0; i < rows * STRIP_VECTORS; i++) sums[i] =
        vec_splat(((const source_run *)(tile.source + i / STRIP_VECTORS * tile.runs * run_bytes))->common);
    for (int64_t run = 0; run < tile.runs; run++, tile.source += run_bytes, tile.strip += run_words) {
        const source_run *sources[MOST_ROWS];
        ivec exact[MOST_ROWS * STRIP_VECTORS];
        WK_UNROLL for (int r = 0; r < rows; r++) sources[r] =
            (const source_run *)(tile.source + r * tile.runs * run_bytes);
        WK_UNROLL for (int i = 0; i < rows * STRIP_VECTORS; i++) exact[i] =
            sources[i / STRIP_VECTORS]->total * (as_bytes ? (int)BYTE_BIAS : 0) + (ivec){0};
        WK_UNROLL for (int64_t line = 0; line < run_words; line += WK_LINE_FLOATS)
            prefetch_soon((intptr_t)(tile.strip + line) + AHEAD_BYTES);
        WK_UNROLL for (int word = 0; word < words; word++)
            add_word(as_bytes, bits, rows, exact, sources, tile.strip + STRIP_COLUMNS, word);
        WK_UNROLL for (int i = 0; i < rows * STRIP_VECTORS; i++) {
            const source_run *source = sources[i / STRIP_VECTORS];
            uvec grid = (uvec)vec_load(tile.strip + (int64_t)(i % STRIP_VECTORS) * LANES);
            vec scaled = __builtin_convertvector(exact[i], vec) * source->scale;
            sums[i] = vec_fma((vec)(grid << 16), vec_splat(source->sum), sums[i]);
            sums[i] = vec_fma((vec)(grid & 0xffff0000), scaled, sums[i]);
        }
    }
    WK_UNROLL for (int64_t i = 0; i < (int64_t)rows * STRIP_VECTORS; i++)
        vec_store(tile.sums + i * LANES, sums[i]);
    return rows;
}

/* The largest tile that fits. Returns its rows. */
WK_INLINE int multiply_some(bool as_bytes, int bits, int64_t left, integer_tile tile) {
#if VEC_REGISTERS == 32
    if (as_bytes && left >= MOST_ROWS) return multiply_tile(true, bits, MOST_ROWS, tile);
    if (left >= 4) return multiply_tile(as_bytes, bits, 4, tile);
#endif
    return left >= 2 ? multiply_tile(as_bytes, bits, 2, tile) : multiply_tile(as_bytes, bits, 1, tile);
}

static int weight_bits(const wk_product *product) { return product->precision == WK_INT4_WEIGHT ? 4 : 8; }

static __attribute__((noinline)) int multiply(bool as_bytes, int bits, int64_t left, integer_tile tile) {
    if (as_bytes) return bits == 4 ? multiply_some(true, 4, left, tile) : multiply_some(true, 8, left, tile);
    return bits == 4 ? multiply_some(false, 4, left, tile) : multiply_some(false, 8, left, tile);
}

static int64_t run_count(const wk_product *product) { return wk_ceil_div(product->channels, RUN); }
static int64_t strip_count(const wk_product *product) { return wk_ceil_div(product->columns, STRIP_COLUMNS); }

static int64_t strip_words(const wk_product *product) {
    return wk_round_up(run_count(product) * strip_run_words(weight_bits(product)), WK_LINE_FLOATS);
}

static int64_t row_bytes(const wk_product *product) {
    return run_count(product) * source_run_bytes(multiplies_bytes());
}

static int64_t most_task_rows(const wk_product *product) {
    int64_t tiles = wk_max(1, SOURCE_BYTES / row_bytes(product) / MOST_ROWS);
    return wk_min(product->x.result_size, tiles * MOST_ROWS);
}

/* Smaller weights gain nothing, and those that choose among a few things bear errors worst. */
static bool integer_suits(const wk_product *product) {
    return product->precision >= WK_INT8_WEIGHT && product->channels >= RUN && product->columns >= 32;
}

/* A packed weight is its channel runs, as [group][run], and then its strips, as [group][strip]. */
static int64_t survey_floats(const wk_product *product) {
    return packed_groups(product) * run_count(product) * (int64_t)(sizeof(channel_run) / sizeof(float));
}

static wk_scratch integer_scratch(const wk_product *product, int threads) {
    (void)threads;
    return (wk_scratch){sizeof(float) * (size_t)survey_floats(product),
                        (size_t)(4 * strip_words(product) + most_task_rows(product) * row_bytes(product))};
}

static int64_t integer_packed_floats(const wk_product *product) {
    return survey_floats(product) + packed_groups(product) * strip_count(product) * strip_words(product);
}

static const channel_run *channels_of(const wk_product *product, const float *survey, int64_t group) {
    return (const channel_run *)survey + group % packed_groups(product) * run_count(product);
}

static void survey_task(void *context, int64_t index, int worker) {
    (void)worker;
    const weight_packing *job = context;
    const wk_product *product = job->product;
    int64_t channel = index % run_count(product) * RUN;
    weight_block block = {index / run_count(product), channel, wk_min(RUN, product->channels - channel), 0,
                          product->columns};
    typed_matrix from = block_matrix(product, job->weight, &block);
    wk_survey_run((channel_run *)job->packed + index, &from);
}

static void survey(const wk_product *product, const float *weight, float *to, wk_team *team) {
    wk_parallel(team, packed_groups(product) * run_count(product), survey_task,
                &(weight_packing){product, weight, to});
}

static weight_block strip_block(const wk_product *product, int64_t group, int64_t strip) {
    return (weight_block){group, 0, product->channels, strip * STRIP_COLUMNS,
                          wk_min(STRIP_COLUMNS, product->columns - strip * STRIP_COLUMNS)};
}

static void quantize_block(const wk_product *product, const float *weight, const weight_block *block,
                           const float *surveyed, float *to) {
    typed_matrix from = block_matrix(product, weight, block);
    wk_quantize_strip(to, weight_bits(product), &from, channels_of(product, surveyed, block->group));
}

static void pack_task(void *context, int64_t index, int worker) {
    (void)worker;
    const weight_packing *job = context;
    int64_t strips = strip_count(job->product);
    weight_block block = strip_block(job->product, index / strips, index % strips);
    quantize_block(job->product, job->weight, &block, job->packed,
                   job->packed + survey_floats(job->product) + index * strip_words(job->product));
}

static void pack_integers(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    survey(product, weight, packed, team);
    wk_parallel(team, packed_groups(product) * strip_count(product), pack_task,
                &(weight_packing){product, weight, packed});
}

typedef struct {
    const wk_product *products;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t row_parts[WK_MOST_PRODUCTS], column_parts[WK_MOST_PRODUCTS], ends[WK_MOST_PRODUCTS];
    struct {
        _Alignas(WK_LINE_BYTES)
            int64_t rows; /* which its scratch holds: the number of their first task, plus one */
    } workers[WK_MAX_THREADS];
} integer_calls;

static void run_task(void *context, int64_t number, int worker) {
    integer_calls *all = context;
    int64_t index = number;
    int which = find_product(all->ends, &index);
    const wk_product *product = &all->products[which];
    const wk_kernel_operands *operands = &all->operands[which];
    const int64_t down = all->row_parts[which], across = all->column_parts[which], part = index % across;
    const int64_t group = index / across / down, tiles = wk_ceil_div(product->x.result_size, MOST_ROWS);
    const int64_t first = tiles * (index / across % down) / down * MOST_ROWS;
    const int64_t rows =
        wk_min(product->x.result_size, tiles * (index / across % down + 1) / down * MOST_ROWS) - first;
    const bool as_bytes = multiplies_bytes();
    float *buffer = wk_worker_scratch(all->workspace, worker), sums[MOST_ROWS * STRIP_COLUMNS];
    const float *surveyed = operands->packed ? operands->packed : (const float *)all->workspace->shared;
    char *source = (char *)(buffer + strip_words(product));
    if (all->workers[worker].rows != number - part + 1) {
        typed_matrix from = source_rows(product, operands, group, first, rows);
        wk_quantize_rows(source, as_bytes, &from, channels_of(product, surveyed, group));
        all->workers[worker].rows = number - part + 1;
    }
    const int64_t strips = strip_count(product), start = strips * part / across,
                  end = strips * (part + 1) / across;
    for (int64_t strip = start; strip < end; strip++) {
        weight_block block = strip_block(product, group, strip);
        integer_tile tile = {source, run_count(product), buffer, sums};
        if (operands->packed)
            tile.strip = operands->packed + survey_floats(product) +
                         (group % packed_groups(product) * strips + strip) * strip_words(product);
        else
            quantize_block(product, operands->second, &block, surveyed, buffer);
        tile_job job = block_job(product, &block, (block_panels){0}, operands->result, &operands->epilogue);
        for (int64_t row = 0, done; row < rows; row += done, tile.source += done * row_bytes(product)) {
            done = multiply(as_bytes, weight_bits(product), rows - row, tile);
            for (int64_t r = 0; r < done; r++)
                wk_deliver_row(&job, sums + r * STRIP_COLUMNS, (first + row + r) * product->result.pixel, 0);
        }
    }
    float *corner = operands->result + group * product->result.group + first * product->result.pixel;
    wk_activate(&operands->epilogue, corner + start * STRIP_COLUMNS, rows,
                wk_min(product->columns, end * STRIP_COLUMNS) - start * STRIP_COLUMNS, product->result.pixel);
}

static void run_together(int count, const wk_product *products, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    integer_calls all;
    all.products = products, all.operands = operands, all.workspace = workspace;
    int64_t tasks = 0, threads = workspace->target.threads;
    for (int worker = 0; worker < threads; worker++) all.workers[worker].rows = 0;
    for (int i = 0; i < count; i++) {
        const wk_product *product = &products[i];
        int64_t rows = product->x.result_size, most = most_task_rows(product);
        int64_t down = all.row_parts[i] = wk_ceil_div(rows, most);
        int64_t worthwhile = wk_min(rows, most) * product->channels * product->columns / TASK_PRODUCTS;
        int64_t across = wk_min(wk_ceil_div(8 * threads, product->groups * down), worthwhile);
        all.column_parts[i] =
            wk_max(1, wk_min(across > threads ? across / threads * threads : across, strip_count(product)));
        all.ends[i] = tasks += product->groups * down * all.column_parts[i];
    }
    wk_parallel(workspace->team, tasks, run_task, &all);
}

/* A weight that is not packed needs the shared scratch to itself. */
static void run_integers(int count, const wk_product *products, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    for (int first = 0, end; first < count; first = end) {
        if (!operands[first].packed)
            survey(&products[first], operands[first].second, (float *)workspace->shared, workspace->team);
        for (end = first + 1; end < count && operands[end].packed;) end++;
        run_together(end - first, products + first, operands + first, workspace);
    }
}

const product_method wk_integer_method = {integer_suits, integer_packed_floats, pack_integers,
                                          integer_scratch, run_integers};
