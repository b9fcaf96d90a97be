#include "kernels/isa/windows.h"

/* A tap that some phase uses, and how far from a cell's own source pixel it reads. */
typedef struct {
    int64_t tap, y, x, offset;
} phase_tap;

typedef struct {
    pixel_tile *tiles;
    int64_t count;
    tile_tap *free_taps;
    phase_tap *phase_taps;
} listing;

/* The source as the windows see it: the tensor itself, or a padded band of one image. */
typedef struct {
    const float *pixels, *zeros;
    int64_t image_stride;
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
    source_view view = {.pixels = band, .y = *y, .x = *x};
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

static int64_t find_phase_taps(const source_view *view, int64_t pixel_stride, int64_t phase_y,
                               int64_t phase_x, phase_tap *taps) {
    int64_t count = 0;
    for (int64_t i = 0; i < view->y.taps; i++) {
        int64_t y = phase_y + view->y.origin + i * view->y.dilation;
        if (y % view->y.result_step) continue;
        for (int64_t j = 0; j < view->x.taps; j++) {
            int64_t x = phase_x + view->x.origin + j * view->x.dilation;
            if (x % view->x.result_step) continue;
            phase_tap *tap = &taps[count++];
            *tap = (phase_tap){i * view->x.taps + j, y / view->y.result_step, x / view->x.result_step, 0};
            tap->offset = (tap->y * view->x.source_size + tap->x) * pixel_stride;
        }
    }
    return count;
}

/* How many of the first `cells` cells have a pixel in a phase whose pixels are `height` by `width` an image.
 */
static int64_t pixels_before(const wk_product *product, int64_t cells, int64_t height, int64_t width) {
    int64_t across = axis_cells(&product->x), down = axis_cells(&product->y), line = cells / across;
    int64_t y = line % down;
    return (line / down * height + y) * width + (y < height ? wk_min(cells % across, width) : 0);
}

static void list_phase(const wk_product *product, const source_view *source, int64_t phase_y, int64_t phase_x,
                       int64_t first, int64_t cells, listing *list) {
    const source_view view = *source;
    int64_t height = wk_ceil_div(view.y.result_size - phase_y, view.y.result_step);
    int64_t width = wk_ceil_div(view.x.result_size - phase_x, view.x.result_step);
    int64_t pixel = pixels_before(product, first, height, width);
    int64_t end = pixels_before(product, first + cells, height, width);
    int64_t x = pixel % width, y = pixel / width % height, image = pixel / width / height;
    int64_t source_stride = product->source.pixel, result_stride = product->result.pixel;
    const phase_tap *used = list->phase_taps;
    int64_t tap_count = find_phase_taps(source, source_stride, phase_y, phase_x, list->phase_taps);
    while (pixel < end) {
        pixel_tile *tile = &list->tiles[list->count++];
        tile_tap *taps = list->free_taps;
        list->free_taps += tap_count;
        int rows = next_tile_rows(end - pixel);
        tile->rows = rows;
        tile->tap_count = tap_count;
        tile->taps = taps;
        for (int64_t t = 0; t < tap_count; t++) taps[t].tap = used[t].tap;
        for (int r = 0; r < rows; r++, pixel++) {
            int64_t line = image * view.y.result_size + y * view.y.result_step + phase_y;
            tile->offsets[r] = (line * view.x.result_size + x * view.x.result_step + phase_x) * result_stride;
            int64_t from_y = y * view.y.source_step, from_x = x * view.x.source_step;
            int64_t centre =
                image * view.image_stride + (from_y * view.x.source_size + from_x) * source_stride;
            for (int64_t t = 0; t < tap_count; t++) {
                bool inside = !view.zeros || ((uint64_t)(from_y + used[t].y) < (uint64_t)view.y.source_size &&
                                              (uint64_t)(from_x + used[t].x) < (uint64_t)view.x.source_size);
                taps[t].rows[r] = inside ? view.pixels + (centre + used[t].offset) : view.zeros;
            }
            if (++x < width) continue;
            x = 0;
            if (++y == height) y = 0, image++;
        }
    }
}

tile_list wk_list_windows(const wk_product *product, const float *source, const float *zeros, int64_t first,
                          int64_t cells, char *scratch) {
    const wk_product_axis *y = &product->y, *x = &product->x;
    scratch_layout at = lay_out(product, cells);
    listing list = {(pixel_tile *)scratch, 0, (tile_tap *)(scratch + at.taps),
                    (phase_tap *)(scratch + at.phase_taps)};
    source_view view = {source, zeros, y->source_size * x->source_size * product->source.pixel, *y, *x};
    if (product->few_channels) view = copy_band(product, source, first, cells, (float *)(scratch + at.band));
    for (int64_t phase_y = 0; phase_y < wk_min(y->result_step, y->result_size); phase_y++) {
        for (int64_t phase_x = 0; phase_x < wk_min(x->result_step, x->result_size); phase_x++)
            list_phase(product, &view, phase_y, phase_x, first, cells, &list);
    }
    return (tile_list){list.tiles, list.count};
}
