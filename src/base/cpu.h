/* Which instruction set the kernels use, and how code built once per instruction set is found. */
#ifndef WK_BASE_CPU_H
#define WK_BASE_CPU_H

#include "wick.h"
#include <stdbool.h>

typedef enum { WK_PORTABLE, WK_AVX2, WK_AVX512, WK_NEON, WK_ISA_COUNT } wk_isa;

/* What a program is planned for. */
typedef struct {
    wk_isa isa;
    int threads;
} wk_target;

const char *wk_isa_name(wk_isa isa);
bool wk_isa_supported(wk_isa isa);
/* Whether AVX-512 or NEON comes with its dot product of bfloat16 pairs. */
bool wk_has_bfloat16_dot(void);
/* Whether it has AMX for bfloat16 and bytes, with eight tiles of 16 rows by 64 bytes. */
bool wk_has_amx(void);
/* What an instruction set may have beyond its base, to multiply bytes. Each includes the one before. */
typedef enum {
    WK_NO_BYTE_DOT,
    WK_BYTE_DOT,   /* AVX-VNNI, AVX512-VNNI, or ARM's dot product */
    WK_BYTE_MATRIX /* ARM's i8mm */
} wk_byte_dot;

wk_byte_dot wk_best_byte_dot(wk_isa isa);
/* For tests: from now on, wk_best_byte_dot gives at most this. It changes no result. */
void wk_limit_byte_dot(wk_byte_dot most);
/* The size of a core's second-level cache, or a likely one. It may affect speed, and no result. */
int64_t wk_level2_bytes(void);
/* The instruction set called `name`; for NULL the one that WICK_ISA names, or else the machine's best. */
wk_status wk_isa_choose(const char *name, wk_isa *isa, wk_error *error);

/* A file in an isa/ folder defines `const type WK_PER_ISA(name) = {...}`. Its header says
 * WK_DECLARE_PER_ISA(type, name), which gives callers `const type *name(wk_isa)`. */
#define WK_PASTE_(a, b) a##_##b
#define WK_PASTE(a, b) WK_PASTE_(a, b)
#define WK_PER_ISA(name) WK_PASTE(name, WK_ISA_SUFFIX)

#if defined(__x86_64__)
#define WK_PICK_ISA(name, isa)                                                                               \
    ((isa) == WK_AVX512 ? &name##_avx512 : (isa) == WK_AVX2 ? &name##_avx2 : &name##_portable)
#elif defined(__aarch64__)
#define WK_PICK_ISA(name, isa) ((isa) == WK_NEON ? &name##_neon : &name##_portable)
#else
#define WK_PICK_ISA(name, isa) ((void)(isa), &name##_portable)
#endif

#define WK_DECLARE_PER_ISA(type, name)                                                                       \
    extern const type name##_portable, name##_avx2, name##_avx512, name##_neon;                              \
    static inline const type *name(wk_isa isa) { return WK_PICK_ISA(name, isa); }

#endif
