/* Each run of 32 channels is summed exactly, as bytes, and the scaled sums are added in order. Sources are
 * rounded so that no pair of products overflows 16 bits. One row reads several strips side by side; many rows
 * unpack each strip once for all. */
#include "kernels/weights/isa/integer_tiles.h"
#include "kernels/vec/prefetch.h"
#include "kernels/weights/isa/byte_products.h"

/* All are constants. */
typedef struct {
    wk_format format;
    bool has_dot, is_unpacked;
    int rows, strips;
} tile_form;

typedef struct {
    const char *block, *run;
    const unpacked_run *unpacked;
} weight_run;

/* `which` is 0 for the scale, or 1 for that of the second half or for the minimum. */
WK_INLINE vec factor_of(tile_form form, weight_run at, int which, int v) {
    if (form.is_unpacked) return at.unpacked->scales[which][v];
    if (which && wk_formats[form.format].scaling == WK_WITH_MINIMUM)
        return -load_minimum(at.block, at.run, v);
    return load_scale(form.format, at.block, at.run, which, v);
}

/* Adds the products of the quads that share a scale: all of a run's, or one half's. */
WK_INLINE void add_quads(tile_form form, int half, weight_run at, const source_run *source, vec *sums) {
    const int bits = wk_formats[form.format].bits, count = form.rows * STRIP_VECTORS;
    const int quads = wk_formats[form.format].scaling == WK_BY_HALF_RUN ? QUADS / 2 : QUADS;
    byte_sum exact[MOST_SUMS];
    WK_UNROLL for (int i = 0; i < count; i++) exact[i] = (byte_sum){0};
    WK_UNROLL for (int step = 0; step < quads; step++) {
        /* Two quads that share a line follow each other. */
        const int quad = quads == QUADS && bits < 8 ? step / 2 + step % 2 * 4 : half * quads + step;
        uvec weights[STRIP_VECTORS];
        WK_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) weights[v] =
            form.is_unpacked ? at.unpacked->quads[quad][v] : load_quad(form.format, at.run, quad, v);
        WK_UNROLL for (int i = 0; i < count; i++) {
            add_byte_products(form.has_dot, bits, &exact[i], weights[i % STRIP_VECTORS],
                              &source[i / STRIP_VECTORS].quads[quad]);
            if ((step + 1) % quads_in_shorts(bits) == 0) carry_shorts(form.has_dot, &exact[i]);
        }
    }
    WK_UNROLL for (int i = 0; i < count; i++) {
        const source_run *row = &source[i / STRIP_VECTORS];
        const int v = i % STRIP_VECTORS;
        vec scaled = vec_fma(__builtin_convertvector(exact[i].integers, vec), vec_splat(row->scale),
                             vec_splat(row->offsets[half]));
        sums[i] = vec_fma(scaled, factor_of(form, at, half, v), sums[i]);
        if (wk_formats[form.format].scaling == WK_WITH_MINIMUM)
            sums[i] = vec_fma(factor_of(form, at, 1, v), vec_splat(row->sum), sums[i]);
    }
}

WK_INLINE int multiply_tile(tile_form form, integer_tile *tile) {
    const source_run *source = tile->source;
    const unpacked_run *unpacked = tile->unpacked;
    const int64_t runs = tile->runs, pitch = tile->pitch, apart = tile->apart, pace = tile->pace;
    const int64_t lines = wk_ceil_div(wk_strip_run_bytes(form.format), WK_LINE_BYTES);
    const int count = form.rows * form.strips * STRIP_VECTORS;
    intptr_t ahead = tile->ahead;
    vec sums[MOST_SUMS];
    WK_UNROLL for (int i = 0; i < count; i++) sums[i] = vec_zero();
    for (strip_cursor at = first_run(form.format, tile->strip); at.index < runs; next_run(form.format, &at)) {
        WK_UNROLL for (int64_t s = 0; s < form.strips; s++) {
            const weight_run run = {at.block + s * apart, at.run + s * apart,
                                    form.is_unpacked ? unpacked++ : NULL};
            WK_UNROLL for (int64_t line = 0; line < lines; line++) {
                if (form.rows == 1) prefetch_soon((intptr_t)run.run + line * WK_LINE_BYTES + AHEAD_BYTES);
                /* Of many rows, each tile has a small share to fetch. */
                if (form.rows > 1 && (line % 4 == 0 || !form.is_unpacked))
                    prefetch_address(ahead + line * pace);
            }
            add_quads(form, 0, run, source, sums + s * STRIP_VECTORS);
            if (wk_formats[form.format].scaling == WK_BY_HALF_RUN)
                add_quads(form, 1, run, source, sums + s * STRIP_VECTORS);
        }
        source += pitch, ahead += lines * pace;
    }
    WK_UNROLL for (int i = 0; i < count; i++) tile->sums[i] = sums[i];
    tile->ahead = ahead;
    return form.rows;
}

WK_INLINE int multiply_some(wk_format format, bool has_dot, int64_t rows, integer_tile *tile) {
#ifndef WK_BUILD_PORTABLE
    if (tile->apart) return multiply_tile((tile_form){format, has_dot, false, 1, STREAMS}, tile);
    if (rows >= MOST_ROWS && (tile->unpacked || !is_packed(format)))
        return multiply_tile((tile_form){format, has_dot, is_packed(format), MOST_ROWS, 1}, tile);
    if (PACKED_ROWS > 4 && has_dot && rows >= PACKED_ROWS)
        return multiply_tile((tile_form){format, true, false, PACKED_ROWS, 1}, tile);
    if (rows >= 4) return multiply_tile((tile_form){format, has_dot, false, 4, 1}, tile);
    if (rows >= 2) return multiply_tile((tile_form){format, has_dot, false, 2, 1}, tile);
#else
    (void)rows;
#endif
    return multiply_tile((tile_form){format, has_dot, false, 1, 1}, tile);
}

WK_INLINE void unpack(wk_format format, const char *strip, int64_t runs, unpacked_run *to) {
    const tile_form form = {.format = format};
    for (strip_cursor at = first_run(format, strip); at.index < runs; next_run(format, &at), to++) {
        WK_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            WK_UNROLL for (int quad = 0; quad < QUADS; quad++) to->quads[quad][v] =
                load_quad(format, at.run, quad, v);
            WK_UNROLL for (int which = 0; which <= wk_has_short_blocks(format); which++)
                to->scales[which][v] = factor_of(form, (weight_run){at.block, at.run, NULL}, which, v);
        }
    }
}

#ifdef WK_BUILD_PORTABLE
enum { MAY_HAVE_DOT = false };
#else
enum { MAY_HAVE_DOT = true };
#endif

#define FORMAT(name, ...)                                                                                    \
    static int multiply_##name(int64_t rows, integer_tile *tile) {                                           \
        if (wk_has_panels(WK_FORMAT_##name)) return 0; /* Those have their own kernels. */                   \
        return MAY_HAVE_DOT && tile->has_dot ? multiply_some(WK_FORMAT_##name, true, rows, tile)             \
                                             : multiply_some(WK_FORMAT_##name, false, rows, tile);           \
    }                                                                                                        \
    static void unpack_##name(const char *strip, int64_t runs, unpacked_run *to) {                           \
        if (!wk_has_panels(WK_FORMAT_##name)) unpack(WK_FORMAT_##name, strip, runs, to);                     \
    }
#include "ir/formats.def"
#undef FORMAT

const tile_kernel wk_integer_tiles[WK_FORMAT_COUNT] = {
#define FORMAT(name, ...) {multiply_##name, unpack_##name},
#include "ir/formats.def"
#undef FORMAT
};
