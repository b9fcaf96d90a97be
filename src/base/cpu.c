#include "base/cpu.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/os.h"
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

const char *wk_isa_name(wk_isa isa) {
    static const char *const names[WK_ISA_COUNT] = {"portable", "avx2", "avx512", "neon"};
    return names[isa];
}

bool wk_isa_supported(wk_isa isa) {
#if defined(__x86_64__)
    /* Every processor with AVX2 and FMA has F16C too. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (isa == WK_AVX2) return avx2;
#ifdef WK_EMULATE_AVX512
    if (isa == WK_AVX512) return true;
#else
    if (isa == WK_AVX512)
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#endif
#elif defined(__aarch64__)
    if (isa == WK_NEON) return true;
#endif
    return isa == WK_PORTABLE;
}

bool wk_has_bfloat16_dot(void) {
#if defined(WK_EMULATE_AVX512)
    return true;
#elif defined(__x86_64__)
    return __builtin_cpu_supports("avx512bf16");
#else
    return wk_os_reports_bfloat16();
#endif
}

static bool has_byte_dot(void) {
#if defined(WK_EMULATE_AVX512)
    return true;
#elif defined(__x86_64__)
    return __builtin_cpu_supports("avx512vnni");
#else
    return wk_os_reports_byte_dot();
#endif
}

bool wk_has_amx(void) {
#if defined(__x86_64__)
    enum { BF16 = 1 << 22, TILE = 1 << 24, INT8 = 1 << 25, TILE_STATE = 3 << 17 };
    unsigned a, b, c, d;
    if (!wk_isa_supported(WK_AVX512) || !wk_has_bfloat16_dot() || !__get_cpuid_count(7, 0, &a, &b, &c, &d) ||
        ~d & (BF16 | TILE | INT8))
        return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if (~a & TILE_STATE || !__get_cpuid_count(0x1d, 1, &a, &b, &c, &d)) return false;
    return b >> 16 >= 8 && (b & 0xffff) >= 64 && (c & 0xffff) >= 16; /* of palette 1 */
#else
    return false;
#endif
}

static wk_byte_dot find_byte_dot(wk_isa isa) {
#if defined(__x86_64__)
    unsigned a, b, c, d; /* Compilers have known the name of AVX-VNNI only lately. */
    if (isa == WK_AVX2)
        return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4 ? WK_BYTE_DOT : WK_NO_BYTE_DOT;
#endif
    if (isa == WK_PORTABLE || !has_byte_dot()) return WK_NO_BYTE_DOT;
    return wk_os_reports_byte_matrix() ? WK_BYTE_MATRIX : WK_BYTE_DOT;
}

static _Atomic int byte_dot_limit = WK_BYTE_MATRIX;

wk_byte_dot wk_best_byte_dot(wk_isa isa) {
    static _Atomic int known[WK_ISA_COUNT]; /* plus one */
    if (!known[isa]) known[isa] = (int)find_byte_dot(isa) + 1;
    return (wk_byte_dot)wk_min(known[isa] - 1, byte_dot_limit);
}

void wk_limit_byte_dot(wk_byte_dot most) { byte_dot_limit = (int)most; }

int64_t wk_level2_bytes(void) {
    static _Atomic int64_t known;
    if (!known) {
        int64_t reported = wk_os_level2_bytes();
        known = reported > 0 ? wk_min(wk_max(reported, 256 << 10), 2 << 20) : 1 << 20;
    }
    return known;
}

wk_status wk_isa_choose(const char *name, wk_isa *isa, wk_error *error) {
    if (!name) name = getenv("WICK_ISA");
    bool wants_best = !name || !*name;
    for (int candidate = WK_ISA_COUNT; candidate-- > 0;) {
        *isa = (wk_isa)candidate;
        if (wants_best ? !wk_isa_supported(*isa) : strcmp(name, wk_isa_name(*isa)) != 0) continue;
        if (wk_isa_supported(*isa)) return WK_OK;
        return wk_fail(error, WK_BAD_ARGUMENT, "WICK_ISA: this processor has no %s", name);
    }
    return wk_fail(error, WK_BAD_ARGUMENT, "WICK_ISA: '%s' is none of portable, avx2, avx512 and neon", name);
}
