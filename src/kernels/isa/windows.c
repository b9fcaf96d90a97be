#include "kernels/isa/windows.h"

/* A tap that some phase uses, and how far from a cell's own source pixel it reads. */
typedef struct {
    int64_t tap, y, x, offset;
} phase_tap;

typedef struct {
    pixel_tile *tiles;
    int64_t count;
    tile_tap *free_taps;
} listing;

/* The source as the windows see it: the tensor itself, or a padded band of one image. */
typedef struct {
    const float *pixels, *zeros;
    int64_t image_stride, source_stride, result_stride; /* the last two: of a pixel */
    wk_product_axis y, x;
} source_view;

static int64_t axis_reach(const wk_product_axis *axis, int64_t results) {
    return (results - 1) * axis->source_step + (axis->taps - 1) * axis->dilation + 1;
}

typedef struct {
    int64_t taps, phase_taps, band, total;
} scratch_layout;

static scratch_layout lay_out(const wk_product *product, int64_t cells) {
    int64_t tiles = wk_ceil_div(cells, TILE_ROWS), taps = wk_product_taps(product) / merged_taps(product);
    int64_t phases = product->y.result_step * product->x.result_step, band = 0;
    if (product->few_channels) {
        int64_t width = product->x.result_size;
        int64_t rows = wk_min(product->y.result_size, wk_ceil_div(cells - 1, width) + 1);
        band = axis_reach(&product->y, rows) * axis_reach(&product->x, width) * product->channels + LANES;
    }
    scratch_layout at = {.taps = phases * tiles * (int64_t)sizeof(pixel_tile)};
    at.phase_taps = at.taps + tiles * taps * (int64_t)sizeof(tile_tap); /* each tap belongs to one phase */
    at.band = at.phase_taps + taps * (int64_t)sizeof(phase_tap);
    at.total = wk_round_up(at.band + band * (int64_t)sizeof(float), LINE_BYTES);
    return at;
}

int64_t wk_window_bytes(const wk_product *product, int64_t cells) { return lay_out(product, cells).total; }

/* May write up to a vector past its last pixel. */
static void interleave(float *to, const float *from, int64_t pixels, int64_t channels, int64_t plane) {
    int64_t x = 0;
    for (; x + LANES <= pixels; x += LANES) {
        vec square[LANES];
        WK_UNROLL for (int i = 0; i < LANES; i++) square[i] =
            i < 4 && i < channels ? vec_load(from + i * plane + x) : vec_zero();
        vec_transpose(square);
        WK_UNROLL for (int i = 0; i < LANES; i++) vec_store(to + (x + i) * channels, square[i]);
    }
    for (; x < pixels; x++) {
        for (int64_t channel = 0; channel < channels; channel++)
            to[x * channels + channel] = from[channel * plane + x];
    }
}

/* Copies the rows that the cells read, channels last and with the padding written out. */
static source_view copy_band(const wk_product *product, const float *source, int64_t first, int64_t cells,
                             float *band) {
    const wk_product_axis *y = &product->y, *x = &product->x;
    int64_t channels = product->channels, plane = y->source_size * x->source_size;
    int64_t line = first / x->result_size, lines = (first + cells - 1) / x->result_size - line + 1;
    int64_t top = line % y->result_size * y->source_step + y->origin;
    source_view view = {
        .pixels = band, .source_stride = channels, .result_stride = product->result.pixel, .y = *y, .x = *x};
    view.y.source_size = axis_reach(y, lines);
    view.y.origin = y->origin - top;
    view.x.source_size = axis_reach(x, x->result_size);
    view.x.origin = 0;
    view.x.taps /= merged_taps(product);

    int64_t width = view.x.source_size, left = wk_min(-x->origin, width);
    int64_t pixels = wk_min(x->source_size, width - left);
    source += line / y->result_size * plane * channels;
    for (int64_t row = top; row < top + view.y.source_size; row++, band += width * channels) {
        int64_t filled = 0;
        if (row >= 0 && row < y->source_size) {
            memset(band, 0, sizeof(float) * (size_t)(left * channels));
            if (product->planar)
                interleave(band + left * channels, source + row * x->source_size, pixels, channels, plane);
            else
                memcpy(band + left * channels, source + row * x->source_size * channels,
                       sizeof(float) * (size_t)(pixels * channels));
            filled = left + pixels;
        }
        memset(band + filled * channels, 0, sizeof(float) * (size_t)((width - filled) * channels));
    }
    return view;
}

/* The pixels that lie at one place in their cells. */
typedef struct {
    int64_t y, x;          /* the place */
    int64_t height, width; /* how many an image has */
    int64_t tap_count;
    const phase_tap *taps;
    int64_t top, bottom, left, right; /* bounds on the taps' y and x */
} phase;

static phase find_phase(const source_view *view, int64_t phase_y, int64_t phase_x, phase_tap *taps) {
    phase found = {phase_y, phase_x, wk_ceil_div(view->y.result_size - phase_y, view->y.result_step),
                   wk_ceil_div(view->x.result_size - phase_x, view->x.result_step), .taps = taps};
    for (int64_t i = 0; i < view->y.taps; i++) {
        for (int64_t j = 0; j < view->x.taps; j++) {
            int64_t y = phase_y + view->y.origin + i * view->y.dilation,
                    x = phase_x + view->x.origin + j * view->x.dilation;
            if (y % view->y.result_step || x % view->x.result_step) continue;
            y /= view->y.result_step, x /= view->x.result_step;
            taps[found.tap_count++] =
                (phase_tap){i * view->x.taps + j, y, x, (y * view->x.source_size + x) * view->source_stride};
            found.top = wk_min(found.top, y), found.bottom = wk_max(found.bottom, y);
            found.left = wk_min(found.left, x), found.right = wk_max(found.right, x);
        }
    }
    return found;
}

/* How many of the first `cells` cells have a pixel in the phase. */
static int64_t pixels_before(const source_view *view, const phase *at, int64_t cells) {
    int64_t across = axis_cells(&view->x), down = axis_cells(&view->y), line = cells / across,
            y = line % down;
    return (line / down * at->height + y) * at->width +
           (y < at->height ? wk_min(cells % across, at->width) : 0);
}

typedef struct {
    int64_t image, y, x;
} cell;

/* Fills `count` rows of a tile, from `row` on, with cells that lie side by side. */
WK_INLINE void list_run(const source_view *view, const phase *at, cell first, int row, int count,
                        int64_t *offsets, tile_tap *taps) {
    int64_t line = first.image * view->y.result_size + first.y * view->y.result_step + at->y;
    int64_t result =
        (line * view->x.result_size + first.x * view->x.result_step + at->x) * view->result_stride;
    int64_t y = first.y * view->y.source_step, x = first.x * view->x.source_step, step = view->x.source_step;
    int64_t own = first.image * view->image_stride + (y * view->x.source_size + x) * view->source_stride;
    bool inside =
        !view->zeros || (y + at->top >= 0 && y + at->bottom < view->y.source_size && x + at->left >= 0 &&
                         x + (count - 1) * step + at->right < view->x.source_size);
    for (int r = 0; r < count; r++) offsets[row + r] = result + r * view->x.result_step * view->result_stride;
    for (int64_t t = 0; t < at->tap_count; t++) {
        phase_tap tap = at->taps[t];
        const float **rows = taps[t].rows + row;
        int64_t offset = own + tap.offset, stride = step * view->source_stride;
        taps[t].tap = tap.tap;
        if (inside && count == TILE_ROWS) {
            WK_UNROLL for (int r = 0; r < TILE_ROWS; r++) rows[r] = view->pixels + offset + r * stride;
            continue;
        }
        uint64_t width =
            (uint64_t)(y + tap.y) < (uint64_t)view->y.source_size ? (uint64_t)view->x.source_size : 0;
        for (int r = 0; r < count; r++, offset += stride)
            rows[r] =
                inside || (uint64_t)(x + r * step + tap.x) < width ? view->pixels + offset : view->zeros;
    }
}

static void list_phase(source_view view, phase at, int64_t first, int64_t cells, listing *list) {
    int64_t pixel = pixels_before(&view, &at, first), end = pixels_before(&view, &at, first + cells);
    cell next = {pixel / at.width / at.height, pixel / at.width % at.height, pixel % at.width};
    while (pixel < end) {
        pixel_tile *tile = &list->tiles[list->count++];
        tile->rows = next_tile_rows(end - pixel);
        tile->tap_count = at.tap_count;
        tile->taps = list->free_taps;
        for (int row = 0, count; row < tile->rows; row += count) {
            count = (int)wk_min(tile->rows - row, at.width - next.x);
            list_run(&view, &at, next, row, count, tile->offsets, list->free_taps);
            next.x += count;
            if (next.x == at.width) next.x = 0, next.y++;
            if (next.y == at.height) next.y = 0, next.image++;
        }
        list->free_taps += at.tap_count;
        pixel += tile->rows;
    }
}

tile_list wk_list_windows(const wk_product *product, const float *source, const float *zeros, int64_t first,
                          int64_t cells, char *scratch) {
    const wk_product_axis *y = &product->y, *x = &product->x;
    scratch_layout at = lay_out(product, cells);
    listing list = {(pixel_tile *)scratch, 0, (tile_tap *)(scratch + at.taps)};
    source_view view = {source,
                        zeros,
                        y->source_size * x->source_size * product->source.pixel,
                        product->source.pixel,
                        product->result.pixel,
                        *y,
                        *x};
    if (product->few_channels) view = copy_band(product, source, first, cells, (float *)(scratch + at.band));
    for (int64_t phase_y = 0; phase_y < wk_min(y->result_step, y->result_size); phase_y++) {
        for (int64_t phase_x = 0; phase_x < wk_min(x->result_step, x->result_size); phase_x++)
            list_phase(view, find_phase(&view, phase_y, phase_x, (phase_tap *)(scratch + at.phase_taps)),
                       first, cells, &list);
    }
    return (tile_list){list.tiles, list.count};
}
