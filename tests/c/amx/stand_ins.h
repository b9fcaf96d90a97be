/* AMX's instructions in plain C, as Intel's manual describes them. Where the processor would fault, the test
 * fails. A program that is linked with them has AMX on every processor, and fails unless it has multiplied.
 */
#ifndef WK_TESTS_AMX_STAND_INS_H
#define WK_TESTS_AMX_STAND_INS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

void ldtilecfg(const void *operand);
void sttilecfg(void *to);
void tilerelease(void);
void tilezero(int tile);
void tileloadd(int tile, const void *from, int64_t stride);
void tilestored(void *to, int64_t stride, int tile);
void tdpbf16ps(int sums, int left, int right);
void tdpbusd(int sums, int left, int right);
void tdpbssd(int sums, int left, int right);

#if defined(WK_BUILD_NEON) /* whose source bytes are signed */
#define tdpbusd tdpbssd
#endif

/* What a test may set and read. */
typedef struct {
    bool lacks_amx, refuses_permission;
    bool spoils_pairs, spoils_bytes; /* one sum of each such product is wrong */
    atomic_bool is_permitted;
    atomic_long requests, products;
} emulated_machine;

extern emulated_machine machine;

#endif
