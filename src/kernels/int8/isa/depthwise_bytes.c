/* Depthwise convolution in bytes. A lane is a channel, and each channel of an image has a grid of its own.
 *
 * A source pixel becomes a word with its byte and those of the next three pixels, so that one step takes
 * eight taps of a window's row. A task is one panel in a band of rows, and keeps only the lines that a window
 * spans.
 */
#include "kernels/int8/isa/depthwise_bytes.h"
#include "kernels/int8/isa/dot_products.h"
#include "kernels/int8/isa/grids.h"
#include "kernels/vec/finish.h"

/* Portable C is slow with any tile, so it has a small one. */
#if defined(WK_BUILD_PORTABLE)
enum { TILE = 2 };
#else
enum { TILE = 7 };
#endif
enum { STEP_BYTES = STEP * PANEL_COLUMNS };

typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t bands, panels;
} depthwise_call;

/* The lines that two bands share are quantized twice, so a band is no lower than a window. */
static int64_t count_bands(const wk_product *product, int threads) {
    const int64_t most = product->y.result_size / product->y.taps;
    return wk_max(1, wk_min(most, wk_ceil_div(threads, product->images)));
}

/* In vectors, as far as whole tiles and steps reach. */
static int64_t line_words(const wk_product *product) {
    return wk_round_up(product->x.result_size, TILE) + wk_round_up(product->x.taps, STEP);
}

wk_scratch wk_depthwise_bytes_scratch(const wk_product *product, int threads) {
    const int64_t tasks = product->images * count_bands(product, threads) * (product->groups / PANEL_COLUMNS);
    return (wk_scratch){(size_t)tasks * sizeof(extremes),
                        (size_t)(product->y.taps * (line_words(product) + 1)) * sizeof(uvec)};
}

static void range_task(void *context, int64_t index, int worker) {
    (void)worker;
    const depthwise_call *call = context;
    const wk_product *product = call->product;
    const int64_t channels = product->groups, channel = index % call->panels * PANEL_COLUMNS;
    const int64_t part = index / call->panels, area = product->y.source_size * product->x.source_size;
    const float *from = call->operands->first + area * part / call->bands * channels + channel;
    extremes found = no_extremes();
    for (int64_t left = area * (part + 1) / call->bands - area * part / call->bands; left > 0;
         left--, from += channels) {
        WK_UNROLL for (int64_t v = 0; v < CHUNK_VECTORS; v++) include(&found, v, vec_load(from + v * LANES));
    }
    ((extremes *)call->workspace->shared)[index] = found;
}

/* One vector of channels in one image. */
typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    int64_t image, channel;
    grid_lanes grids;
    const char *panel;    /* as if the vector started it */
    uvec *lines;          /* line y lies at y modulo the window's height */
    const uvec *paddings; /* what each row of taps makes of a line of zeros */
} plane;

#define WORD_BIAS (SOURCE_BIAS * 0x01010101u)

WK_INLINE uvec zero_words(const plane *at) { return ((uvec)at->grids.shift & 255) * 0x01010101; }

static void quantize_line(const plane *at, int64_t y) {
    const wk_product *product = at->product;
    const int64_t channels = product->groups, count = line_words(product),
                  left = wk_min(-product->x.origin, count);
    const int64_t end = wk_min(left + product->x.source_size, count);
    const float *from = at->operands->first + at->channel +
                        (at->image * product->y.source_size + y) * product->x.source_size * channels;
    const vec inverse = at->grids.inverse, shift = at->grids.shift;
    uvec *to = at->lines + y % product->y.taps * count, word = zero_words(at);
    /* Word x ends with pixel x, so a window starts at word 3. */
    int64_t x = 0;
    for (; x < left; x++) to[x] = word ^ WORD_BIAS;
    for (; x < end; x++, from += channels) {
        prefetch_address((intptr_t)from + WK_LINE_BYTES); /* the next panel's */
        word = word >> 8 | (uvec)(vec_load(from) * inverse + shift) << 24;
        to[x] = word ^ WORD_BIAS;
    }
    for (; x < count; x++) word = word >> 8 | (uvec)shift << 24, to[x] = word ^ WORD_BIAS;
}

WK_INLINE uvec add_eight(multiplier how, uvec sum, uvec first, uvec second, const char *weights) {
    const uvec low = load_words(weights), high = load_words(weights + WORD_ROW);
#if defined(X86_VECTOR)
    if (how == BY_QUADS) {
        const x86_integers quads =
            X86_VECTOR(add_epi16, X86_VECTOR(maddubs_epi16, (x86_integers)first, (x86_integers)low),
                       X86_VECTOR(maddubs_epi16, (x86_integers)second, (x86_integers)high));
        sum += (uvec)X86_VECTOR(madd_epi16, quads, X86_VECTOR(set1_epi16, 1));
        __asm__ volatile("" : "+v"(sum));
        return sum;
    }
#endif
    if (how == BY_DOT) return add_by_dot(add_by_dot(sum, first, low), second, high);
    return add_by_shorts(add_by_shorts(sum, first, low), second, high);
}

#if defined(X86_VECTOR)
#define WITHOUT_DOT BY_QUADS
#else
#define WITHOUT_DOT BY_SHORTS
#endif

WK_INLINE void add_taps(multiplier how, uvec sums[TILE], const uvec *words, const char *weights,
                        int64_t steps) {
    do {
        WK_UNROLL for (int t = 0; t < TILE; t++) sums[t] =
            add_eight(how, sums[t], words[t], words[t + 4], weights);
        words += STEP, weights += STEP_BYTES;
    } while (--steps);
}

static void convolve_row(const plane *at, int64_t y, bool has_dot) {
#if defined(WK_BUILD_PORTABLE)
    has_dot = false;
#endif
    const wk_product *product = at->product;
    const int64_t height = product->y.taps, width = product->x.result_size, channels = product->groups;
    const int64_t top = y + product->y.origin, first = wk_max(-top, 0),
                  end = wk_min(height, product->y.source_size - top);
    const int64_t count = line_words(product), steps = wk_ceil_div(product->x.taps, STEP);
    const uvec *const lines = at->lines, *const start = lines + (top + first) % height * count;
    const char *const taps = at->panel + offsetof(panel, integers) + first * steps * STEP_BYTES;
    const wk_epilogue epilogue = at->operands->epilogue;
    const vec scale = at->grids.scale, scales = vec_load((const float *)at->panel);
    float *const result = at->operands->result;
    uvec padding = {0};
    for (int64_t row = first; row < end; row++) padding -= at->paddings[row];
    int64_t element = (at->image * product->y.result_size + y) * width * channels + at->channel;
    for (int64_t x = 0; x < width; x += TILE, element += TILE * channels) {
        uvec sums[TILE];
        WK_UNROLL for (int t = 0; t < TILE; t++) sums[t] = padding;
        const uvec *line = start;
        const char *weights = taps;
        for (int64_t row = first; row < end; row++) {
            if (has_dot)
                add_taps(BY_DOT, sums, line + x + 3, weights, steps);
            else
                add_taps(WITHOUT_DOT, sums, line + x + 3, weights, steps);
            weights += steps * STEP_BYTES;
            line = line + count == lines + height * count ? lines : line + count;
        }
        vec values[TILE];
        int64_t offsets[TILE];
        WK_UNROLL for (int t = 0; t < TILE; t++) {
            values[t] = __builtin_convertvector((ivec)sums[t], vec) * scale * scales;
            offsets[t] = wk_min(t, width - 1 - x) * channels;
        }
        finish_sums(values, &epilogue,
                    (sum_places){TILE, 1, LANES, at->channel, element, .offsets = offsets});
        /* Pixels past the row's end share its last place, and are stored first. */
        WK_UNROLL for (int t = TILE; t-- > 0;) {
            prefetch_to_write((intptr_t)(result + element + offsets[t]) + WK_LINE_BYTES);
            vec_store(result + element + offsets[t], values[t]);
        }
    }
}

static void sum_paddings(uvec *paddings, const plane *at) {
    const uvec zeros = zero_words(at) ^ WORD_BIAS;
    const char *weights = at->panel + offsetof(panel, integers);
    for (int64_t row = 0; row < at->product->y.taps; row++) {
        paddings[row] = (uvec){0};
        for (int64_t tap = 0; tap < at->product->x.taps; tap += STEP, weights += STEP_BYTES)
            paddings[row] = add_eight(WITHOUT_DOT, paddings[row], zeros, zeros, weights);
    }
}

static void convolve_task(void *context, int64_t index, int worker) {
    const depthwise_call *call = context;
    const wk_product *product = call->product;
    const wk_kernel_operands *operands = call->operands;
    if (call->bands == 1) range_task(context, index, worker);
    const int64_t strip = index % call->panels, band = index / call->panels % call->bands,
                  image = index / call->panels / call->bands;
    const int64_t height = product->y.result_size, first = height * band / call->bands,
                  end = height * (band + 1) / call->bands;
    const int64_t channel = strip * PANEL_COLUMNS;
    const wk_weight_type type =
        wk_filter_type((int64_t[]){product->groups, 1, product->y.taps, product->x.taps});
    const char *panel =
        (const char *)(operands->packed ? operands->packed : operands->second) + wk_strip_offset(type, strip);
    const bool has_dot = wk_best_byte_dot(call->workspace->target.isa) != WK_NO_BYTE_DOT;
    uvec *paddings = wk_worker_scratch(call->workspace, worker);
    for (int64_t v = 0; v < CHUNK_VECTORS; v++) {
        extremes range = no_extremes();
        for (int64_t i = 0; i < call->bands; i++) {
            const extremes *found =
                (const extremes *)call->workspace->shared + (image * call->bands + i) * call->panels + strip;
            include(&range, 0, (vec)found->high[v]), include(&range, 0, (vec)found->low[v]);
        }
        const plane at = {product,
                          operands,
                          image,
                          channel + v * LANES,
                          fit_grids((vec)range.high[0], (vec)(range.low[0] & INT32_MAX)),
                          panel + 4 * v * LANES,
                          paddings + product->y.taps,
                          paddings};
        sum_paddings(paddings, &at);
        for (int64_t y = first, line = wk_max(first + product->y.origin, 0); y < end; y++) {
            for (; line < wk_min(y + product->y.origin + product->y.taps, product->y.source_size); line++)
                quantize_line(&at, line);
            convolve_row(&at, y, has_dot);
        }
    }
    const int64_t width = product->x.result_size;
    wk_activate(&operands->epilogue,
                operands->result + (image * height + first) * width * product->groups + channel,
                (end - first) * width, PANEL_COLUMNS, product->groups);
}

void wk_depthwise_bytes(const wk_product *product, const wk_kernel_operands *operands,
                        const wk_workspace *workspace) {
    depthwise_call call = {product, operands, workspace, count_bands(product, workspace->target.threads),
                           product->groups / PANEL_COLUMNS};
    const int64_t tasks = product->images * call.bands * call.panels;
    if (call.bands > 1) wk_parallel(workspace->team, tasks, range_task, &call);
    wk_parallel(workspace->team, tasks, convolve_task, &call);
}
