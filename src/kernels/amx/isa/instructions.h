/* AMX's instructions, by their mnemonics and with their operands in the order of Intel's manual. The build
 * does not assume them, so they are written as assembly. A tile is named by a literal number.
 *
 * Tests compile this folder again, over stand-ins in plain C, for every instruction set whose panels are
 * whole tiles wide. Elsewhere HAS_AMX is undefined, and the folder is empty. */
#ifndef WK_KERNELS_AMX_INSTRUCTIONS_H
#define WK_KERNELS_AMX_INSTRUCTIONS_H

#include <stdint.h>

#if defined(WK_AMX_STAND_INS) && !defined(WK_BUILD_PORTABLE)
#define HAS_AMX
#include "stand_ins.h"
#elif defined(__AVX512F__)
#define HAS_AMX
#define ldtilecfg(from) __asm__ volatile("ldtilecfg (%0)" : : "r"(from) : "memory")
#define sttilecfg(to) __asm__ volatile("sttilecfg (%0)" : : "r"(to) : "memory")
#define tilerelease() __asm__ volatile("tilerelease")
#define tilezero(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define tileloadd(tile, from, stride)                                                                        \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((int64_t)(stride)) : "memory")
#define tilestored(to, stride, tile)                                                                         \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"((int64_t)(stride)) : "memory")
#define tdpbf16ps(sums, left, right)                                                                         \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)
#define tdpbusd(sums, left, right)                                                                           \
    __asm__ volatile("tdpbusd %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)
#endif

/* The memory operand of ldtilecfg and sttilecfg. Palette 0 is the state without tiles. */
typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_configuration;

#endif
