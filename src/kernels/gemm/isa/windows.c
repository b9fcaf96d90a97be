#include "kernels/gemm/isa/windows.h"

/* A tap that some phase uses, and how far from a cell's own source pixel it reads. */
typedef struct {
    int64_t tap, y, x, offset;
} phase_tap;

/* The source as the windows see it: the tensor itself, or a padded band of one image. */
typedef struct {
    const float *pixels;
    const float *zeros;                                 /* NULL if no window reaches outside */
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
    int64_t band = 0;
    if (product->few_channels) {
        int64_t width = has_long_lines(product) ? cells : product->x.result_size;
        int64_t lines =
            has_long_lines(product) ? 1 : wk_min(product->y.result_size, wk_ceil_div(cells - 1, width) + 1);
        band = axis_reach(&product->y, lines) * axis_reach(&product->x, width) * product->channels;
    }
    scratch_layout at = {.taps = product_phases(product) * tiles * (int64_t)sizeof(pixel_tile)};
    at.phase_taps =
        at.taps + (tiles + 1) * taps * (int64_t)sizeof(tile_tap); /* each tap belongs to one phase */
    at.band = at.phase_taps + taps * (int64_t)sizeof(phase_tap);
    at.total = wk_round_up(at.band + band * (int64_t)sizeof(float), WK_LINE_BYTES);
    return at;
}

int64_t wk_window_bytes(const wk_product *product, int64_t cells) { return lay_out(product, cells).total; }

/* `channels` must be a constant. */
WK_INLINE void interleave_fixed(float *to, const float *from, int64_t pixels, int64_t channels,
                                int64_t plane) {
    int64_t x = 0;
    for (; x + LANES <= pixels; x += LANES) {
        WK_UNROLL for (int64_t v = 0; v < channels; v++) {
            ivec element = vec_lane_numbers() + (int32_t)(v * LANES);
            vec mixed = vec_zero();
            WK_UNROLL for (int32_t channel = 0; channel < channels; channel++) mixed = vec_select(
                element % (int32_t)channels == channel,
                vec_shuffle(vec_load(from + channel * plane + x), element / (int32_t)channels), mixed);
            vec_store(to + x * channels + v * LANES, mixed);
        }
    }
    for (; x < pixels; x++) {
        WK_UNROLL for (int64_t channel = 0; channel < channels; channel++) to[x * channels + channel] =
            from[channel * plane + x];
    }
}

static void interleave(float *to, const float *from, int64_t pixels, int64_t channels, int64_t plane) {
    WK_UNROLL for (int64_t constant = 1; constant <= 4; constant++) {
        if (channels == constant) interleave_fixed(to, from, pixels, constant, plane);
    }
}

/* Copies `width` pixels of one row from `left` on, channels last, with zeros for those outside the image. */
static void copy_row(const wk_product *product, const float *image, int64_t row, int64_t left, int64_t width,
                     float *to) {
    int64_t channels = product->channels, height = product->y.source_size, stride = product->x.source_size;
    int64_t first = wk_max(0, left), pixels = wk_min(stride, left + width) - first, filled = 0;
    if (row >= 0 && row < height && pixels > 0) {
        float *inside = to + (first - left) * channels;
        memset(to, 0, sizeof(float) * (size_t)(inside - to));
        if (product->planar)
            interleave(inside, image + row * stride + first, pixels, channels, height * stride);
        else
            memcpy(inside, image + (row * stride + first) * channels,
                   sizeof(float) * (size_t)(pixels * channels));
        filled = first - left + pixels;
    }
    memset(to + filled * channels, 0, sizeof(float) * (size_t)((width - filled) * channels));
}

/* Narrows an axis to what `count` results read, from result `first` on. Returns where that starts in the
 * source. */
static int64_t narrow_axis(wk_product_axis *axis, int64_t first, int64_t count) {
    int64_t start = first * axis->source_step + axis->origin;
    axis->source_size = axis_reach(axis, count);
    axis->origin -= start;
    return start;
}

/* Copies what the cells read, with its padding, and turns the view to the copy. */
static void copy_band(const wk_product *product, source_view *view, int64_t first, int64_t cells,
                      float *band) {
    int64_t width = view->x.result_size, line = first / width;
    const float *image = view->pixels + line / view->y.result_size * view->image_stride;
    int64_t top = narrow_axis(&view->y, line % view->y.result_size, (first + cells - 1) / width - line + 1);
    int64_t left = has_long_lines(product) ? narrow_axis(&view->x, first % width, cells)
                                           : narrow_axis(&view->x, 0, width);
    for (int64_t row = 0; row < view->y.source_size; row++)
        copy_row(product, image, top + row, left, view->x.source_size,
                 band + row * view->x.source_size * product->channels);
    view->x.taps /= merged_taps(product);
    view->pixels = band;
    view->zeros = NULL;
    view->image_stride = 0;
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

/* Fills `count` rows of a tile, from `row` on, with cells that lie side by side. Returns whether all that
 * they read is inside the source. */
WK_INLINE bool list_run(const source_view *view, const phase *at, cell first, int row, int count,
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
    return inside;
}

/* Repeats a whole tile that lies inside the source, for as long as its line and `left` pixels allow. `next`
 * is the cell after it. Returns how many pixels that adds. */
static int64_t repeat_tile(const source_view *view, const phase *at, cell next, int64_t left,
                           tile_list *list) {
    const int64_t step = view->x.source_step, uneven = (int64_t)(TILE_ROWS - 1) * (TILE_ROWS - 1);
    const int64_t results = TILE_ROWS * view->x.result_step * view->result_stride,
                  sources = TILE_ROWS * step * view->source_stride;
    pixel_tile tile = list->tiles[list->count - 1];
    int64_t x = next.x;
    for (; x + TILE_ROWS < at->width && left - (x - next.x) > uneven; x += TILE_ROWS) {
        if (view->zeros && (x + TILE_ROWS - 1) * step + at->right >= view->x.source_size) break;
        WK_UNROLL for (int r = 0; r < TILE_ROWS; r++) tile.offsets[r] += results;
        tile.shift += sources;
        list->tiles[list->count++] = tile;
    }
    return x - next.x;
}

/* Moves the taps that read only padding to the end. The others keep their order, and so their sum. */
static void set_idle_taps_aside(pixel_tile *tile, const float *zeros) {
    int64_t busy = 0;
    for (int64_t t = 0; t < tile->tap_count; t++) {
        int row = 0;
        while (row < tile->rows && tile->taps[t].rows[row] == zeros) row++;
        if (row == tile->rows) continue;
        if (busy < t) {
            const tile_tap idle = tile->taps[busy];
            tile->taps[busy] = tile->taps[t];
            tile->taps[t] = idle;
        }
        busy++;
    }
    tile->idle_taps = tile->tap_count - busy;
}

static void list_phase(source_view view, phase at, int64_t first, int64_t cells, tile_list *list) {
    int64_t pixel = pixels_before(&view, &at, first), end = pixels_before(&view, &at, first + cells);
    cell next = {pixel / at.width / at.height, pixel / at.width % at.height, pixel % at.width};
    while (pixel < end) {
        pixel_tile *tile = &list->tiles[list->count++];
        tile->rows = next_tile_rows(end - pixel);
        tile->tap_count = at.tap_count;
        tile->taps = list->spare;
        tile->shift = tile->idle_taps = 0;
        bool is_plain = false;
        for (int row = 0, count; row < tile->rows; row += count) {
            count = (int)wk_min(tile->rows - row, at.width - next.x);
            const bool is_inside = list_run(&view, &at, next, row, count, tile->offsets, tile->taps);
            list->is_padded |= !is_inside;
            is_plain = is_inside && count == TILE_ROWS;
            next.x += count;
            if (next.x == at.width) next.x = 0, next.y++;
            if (next.y == at.height) next.y = 0, next.image++;
        }
        if (!is_plain && view.zeros) set_idle_taps_aside(tile, view.zeros);
        list->idle_taps += tile->idle_taps;
        list->spare += at.tap_count;
        pixel += tile->rows;
        const int64_t repeated = is_plain && next.x ? repeat_tile(&view, &at, next, end - pixel, list) : 0;
        pixel += repeated, next.x += repeated;
    }
}

tile_list wk_list_windows(const wk_product *product, const float *source, const float *zeros, int64_t first,
                          int64_t cells, char *scratch) {
    const wk_product_axis *y = &product->y, *x = &product->x;
    scratch_layout at = lay_out(product, cells);
    tile_list list = {(pixel_tile *)scratch, .spare = (tile_tap *)(scratch + at.taps)};
    source_view view = {source,
                        zeros,
                        y->source_size * x->source_size * product->source.pixel,
                        product->source.pixel,
                        product->result.pixel,
                        *y,
                        *x};
    if (product->few_channels) copy_band(product, &view, first, cells, (float *)(scratch + at.band));
    for (int64_t phase_y = 0; phase_y < wk_min(y->result_step, y->result_size); phase_y++) {
        for (int64_t phase_x = 0; phase_x < wk_min(x->result_step, x->result_size); phase_x++)
            list_phase(view, find_phase(&view, phase_y, phase_x, (phase_tap *)(scratch + at.phase_taps)),
                       first, cells, &list);
    }
    return list;
}
