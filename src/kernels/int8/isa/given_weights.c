/* Moves a weight that came as bytes into panels. */
#include "kernels/int8/isa/dot_products.h"

typedef struct {
    const wk_product *product;
    const int8_t *weight;
    char *to;
    int64_t first, end;
} given_job;

/* As many of a whole panel's channels as fill squares of words. Returns their number. */
static int64_t move_squares(panel *to, const int8_t *from, int64_t channels, int64_t stride) {
    const int64_t count = channels / (4 * LANES) * (4 * LANES);
    for (int64_t column = 0; column < PANEL_COLUMNS; column += LANES) {
        uvec totals = {0};
        for (int64_t k = 0; k < count; k += 4 * LANES) {
            vec words[LANES];
            WK_UNROLL for (int i = 0; i < LANES; i++)
                memcpy(&words[i], from + (column + i) * stride + k, sizeof(vec));
            vec_transpose(words);
            WK_UNROLL for (int i = 0; i < LANES; i++) {
                memcpy(to->integers[k / 4 + i][column], &words[i], sizeof(vec));
                totals = add_by_shorts(totals, (uvec){0} + 0x01010101, (uvec)words[i]);
            }
        }
        memcpy(to->totals + column, &totals, sizeof totals);
    }
    return count;
}

static void panel_task(void *context, int64_t index, int worker) {
    (void)worker;
    const given_job *job = context;
    const wk_product *product = job->product;
    const int64_t first = job->first + index * PANEL_COLUMNS,
                  columns = wk_min(PANEL_COLUMNS, job->end - first);
    const int64_t taps = wk_product_taps(product), channels = product->channels;
    const int8_t *weight = job->weight + first * product->weight.column;
    panel *to = memset(job->to + index * panel_bytes(product), 0, sizeof *to);
    for (int i = 0; i < PANEL_COLUMNS; i++) to->scales[i] = 1;
    const bool is_dense = taps == 1 && product->weight.channel == 1 && columns == PANEL_COLUMNS;
    const int64_t done = is_dense ? move_squares(to, weight, channels, product->weight.column) : 0;
    memset(to->integers[done / 4], 0, (size_t)((depth_of(product) - done) * PANEL_COLUMNS));
    for (int64_t tap = 0; tap < taps; tap++) {
        const int8_t *from =
            weight + tap / product->x.taps * product->weight.y + tap % product->x.taps * product->weight.x;
        const uint64_t start = (uint64_t)tap_start(product, tap);
        for (int64_t column = 0; column < columns; column++) {
            uint32_t total = (uint32_t)to->totals[column];
            for (int64_t k = done; k < channels; k++) {
                const int8_t integer = from[k * product->weight.channel + column * product->weight.column];
                to->integers[(start + (uint64_t)k) / 4][column][(start + (uint64_t)k) % 4] = integer;
                total += (uint32_t)(int32_t)integer;
            }
            to->totals[column] = (int32_t)total;
        }
    }
}

void wk_fill_panels(char *to, const wk_product *product, const void *weight, int64_t first, int64_t end,
                    wk_team *team) {
    wk_parallel(team, wk_ceil_div(end - first, PANEL_COLUMNS), panel_task,
                &(given_job){product, weight, to, first, end});
}
