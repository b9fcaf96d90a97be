/* A thread's rounding direction and its treatment of subnormal numbers. The compiler does not know that
 * arithmetic depends on them, so what runs under a changed mode must be a call into another file. */
#ifndef WK_BASE_FLOAT_MODE_H
#define WK_BASE_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

static inline uint64_t wk_float_mode(void) {
    uint64_t mode = 0;
#if defined(__x86_64__)
    mode = __builtin_ia32_stmxcsr() & ~0x3Fu; /* the low bits record exceptions */
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
#endif
    return mode;
}

static inline void wk_set_float_mode(uint64_t mode) {
    if (mode == wk_float_mode()) return;
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr((unsigned)mode);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#endif
}

/* If `flushes`, subnormal operands and results are zero from here on. Returns the mode to go back to. */
static inline uint64_t wk_flush_subnormals(bool flushes) {
    const uint64_t mode = wk_float_mode();
#if defined(__x86_64__)
    const uint64_t bits = 0x8040; /* FTZ and DAZ */
#else
    const uint64_t bits = 1u << 24; /* FZ */
#endif
    if (flushes) wk_set_float_mode(mode | bits);
    return mode;
}

#endif
