/* The ways to add a step's products to a tile's sums. All give the same integers. The build assumes none of
 * the optional instructions, so they are written as assembly. */
#ifndef WK_KERNELS_INT8_DOT_PRODUCTS_H
#define WK_KERNELS_INT8_DOT_PRODUCTS_H

#include "kernels/int8/isa/lanes.h"

typedef enum {
    BY_SHORTS, /* any bytes, widened to 16 bits */
    BY_QUADS,  /* x86: sums of four products in 16 bits, which needs weights that were quantized for it */
    BY_DOT,
    BY_MATRIX,
} multiplier;

enum { MOST_VECTORS = VEC_REGISTERS / 8, WORD_ROW = 4 * PANEL_COLUMNS };

WK_INLINE uvec load_words(const void *from) { return (uvec)vec_load(from); }

WK_INLINE uvec splat_word(const uint8_t *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (uvec){0};
}

/* Byte `which` of each lane, with its sign. */
WK_INLINE uvec signed_byte(uvec words, int which) { return (uvec)((ivec)(words << (24 - 8 * which)) >> 24); }

WK_INLINE uvec add_by_shorts(uvec sum, uvec source, uvec weights) {
#if defined(X86_VECTOR)
    const x86_integers words = (x86_integers)weights;
    sum += (uvec)X86_VECTOR(madd_epi16, (x86_integers)(source & 0x00ff00ff),
                            X86_VECTOR(srai_epi16, X86_VECTOR(slli_epi16, words, 8), 8));
    sum += (uvec)X86_VECTOR(madd_epi16, X86_VECTOR(srli_epi16, (x86_integers)source, 8),
                            X86_VECTOR(srai_epi16, words, 8));
    __asm__ volatile("" : "+v"(sum)); /* Left free, GCC adds all products at the end, and they spill. */
#elif defined(WK_BUILD_NEON)
    int16x8_t first = vmull_s8(vget_low_s8((int8x16_t)source), vget_low_s8((int8x16_t)weights)),
              second = vmull_high_s8((int8x16_t)source, (int8x16_t)weights);
    sum += (uvec)vpaddq_s32(vpaddlq_s16(first), vpaddlq_s16(second));
#else
    for (int i = 0; i < 4; i++) sum += (source >> 8 * i & 255) * signed_byte(weights, i);
#endif
    return sum;
}

WK_INLINE uvec add_by_dot(uvec sum, uvec source, uvec weights) {
#if defined(__AVX512F__)
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(source), "v"(weights));
#elif defined(WK_BUILD_AVX2)
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(source), "x"(weights));
#elif defined(WK_BUILD_NEON)
    __asm__ volatile(".arch armv8.2-a+dotprod+i8mm\n\tsdot %0.4s, %1.16b, %2.16b"
                     : "+w"(sum)
                     : "w"(source), "w"(weights));
#else
    sum = add_by_shorts(sum, source, weights);
#endif
    return sum;
}

/* `panels` has the step's first words for each panel, and `at` is added to each source. */
typedef struct {
    int rows, vectors;
    uvec *sums;
    const uint8_t *const *sources;
    int64_t at;
    const char *const *panels;
} byte_step;

WK_INLINE const unaligned_vec *weight_words(byte_step step, int64_t v, int64_t word) {
    return (const unaligned_vec *)(step.panels[v * LANES / PANEL_COLUMNS] + v * LANES % PANEL_COLUMNS * 4 +
                                   word * WORD_ROW);
}

#if defined(X86_VECTOR)
/* With 16 registers, the weights are best read by the products themselves. */
#if VEC_REGISTERS == 32
#define WEIGHT_PLACE "v"
#else
#define WEIGHT_PLACE "m"
#endif

/* The work on three sums is interleaved, so that few instructions wait in the schedulers. In this order AMD's
 * cores keep their multipliers busiest. */
WK_INLINE void step_by_quads(byte_step step) {
    const uvec ones = (uvec){0} + 0x00010001;
    const int count = step.rows * step.vectors;
    uvec low = {0}, high = {0}, quads = {0}, widened = {0};
    WK_UNROLL for (int i = 0; i < count + 2; i++) {
        const int v = i % step.vectors;
        uvec first = {0}, second;
        if (i >= 2) __asm__ volatile("vpaddd %1, %0, %0" : "+v"(step.sums[i - 2]) : "v"(widened));
        if (i < count) {
            if (v == 0) low = splat_word(step.sources[i / step.vectors] + step.at);
            __asm__ volatile("vpmaddubsw %2, %1, %0"
                             : "=v"(first)
                             : "v"(low), WEIGHT_PLACE(*weight_words(step, v, 0)));
        }
        if (i >= 1 && i <= count)
            __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(widened) : "v"(quads), "v"(ones));
        if (i < count) {
            if (v == 0) high = splat_word(step.sources[i / step.vectors] + step.at + 4);
            __asm__ volatile("vpmaddubsw %2, %1, %0"
                             : "=v"(second)
                             : "v"(high), WEIGHT_PLACE(*weight_words(step, v, 1)));
            __asm__ volatile("vpaddw %2, %1, %0" : "=v"(quads) : "v"(first), "v"(second));
        }
    }
}
#endif

#if defined(WK_BUILD_NEON)
/* An instruction multiplies two rows by two columns, and leaves their sums as a square. */
WK_INLINE void step_by_matrix(byte_step step) {
    WK_UNROLL for (int v = 0; v < step.vectors; v++) {
        uvec first = (uvec)*weight_words(step, v, 0), second = (uvec)*weight_words(step, v, 1);
        uvec columns[2] = {vzip1q_u32(first, second), vzip2q_u32(first, second)};
        WK_UNROLL for (int r = 0; r < step.rows; r++) {
            uint8x16_t rows =
                vcombine_u8(vld1_u8(step.sources[r & ~1] + step.at), vld1_u8(step.sources[r | 1] + step.at));
            __asm__(".arch armv8.2-a+dotprod+i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
                    : "+w"(step.sums[r * step.vectors + v])
                    : "w"(rows), "w"(columns[r % 2]));
        }
    }
}
#endif

/* Turns the sums of two rows into squares, or back. */
WK_INLINE void exchange_squares(multiplier how, int rows, int vectors, uvec *sums) {
    if (how != BY_MATRIX) return;
    WK_UNROLL for (int i = 0; i < rows / 2 * vectors; i++) {
        uvec *upper = &sums[i / vectors * 2 * vectors + i % vectors], *lower = upper + vectors, old = *upper;
        *upper = (uvec){old[0], old[1], (*lower)[0], (*lower)[1]};
        *lower = (uvec){old[2], old[3], (*lower)[2], (*lower)[3]};
    }
}

WK_INLINE void add_step(multiplier how, byte_step step) {
#if defined(X86_VECTOR)
    if (how == BY_QUADS) step_by_quads(step);
#elif defined(WK_BUILD_NEON)
    if (how == BY_MATRIX) step_by_matrix(step);
#endif
    if (how != BY_DOT && how != BY_SHORTS) return;
    WK_UNROLL for (int64_t word = 0; word < STEP / 4; word++) {
        uvec weights[MOST_VECTORS];
        WK_UNROLL for (int v = 0; v < step.vectors; v++) weights[v] = (uvec)*weight_words(step, v, word);
        WK_UNROLL for (int r = 0; r < step.rows; r++) {
            uvec source = splat_word(step.sources[r] + step.at + 4 * word),
                 *sums = &step.sums[(int64_t)r * step.vectors];
            WK_UNROLL for (int v = 0; v < step.vectors; v++) sums[v] =
                how == BY_DOT ? add_by_dot(sums[v], source, weights[v])
                              : add_by_shorts(sums[v], source, weights[v]);
        }
    }
}

#endif
