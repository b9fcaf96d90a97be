/* Sums up to 32 rows of a product in tiles, and leaves the sums in memory.
 *
 * The depth comes as runs, and each run is cut into steps of 64 bytes. A step's rows are gathered from
 * wherever they lie, so that windows need no other code, and a short step is padded with zeros. All tiles
 * have the full size: four hold 32 by 32 sums, and two each operand. */
#ifndef WK_KERNELS_AMX_UNIT_H
#define WK_KERNELS_AMX_UNIT_H

#include "kernels/amx/isa/amx.h"
#include "kernels/amx/isa/instructions.h"

enum { AMX_ROWS = 2 * AMX_STRIP, AMX_STEP_BYTES = 4 * AMX_STRIP, AMX_HELD_STEPS = 12 /* fill half of L1 */ };

/* Sixteen columns of the right factor, with a word for each in a row. Only `bytes` of a row may be read. */
typedef struct {
    const char *first;
    int64_t pitch, bytes;
} amx_strip;

typedef struct {
    tile_configuration found;
    char left[AMX_HELD_STEPS][AMX_ROWS][AMX_STEP_BYTES];
    float sums[AMX_ROWS][AMX_PITCH];
    /* The caller sets these before the first run. */
    int64_t rows, strip_count;
    amx_strip strips[AMX_COLUMNS / AMX_STRIP];
    prefetcher ahead;
    /* The rest is the unit's. */
    bool of_bytes, has_sums;
    int step_count;
    struct {
        int64_t row, bytes; /* its first in the strips, and its depth */
    } steps[AMX_HELD_STEPS];
} amx_unit;

#define wk_amx_open WK_PER_ISA(wk_amx_open)
#define wk_amx_add_run WK_PER_ISA(wk_amx_add_run)
#define wk_amx_end_sums WK_PER_ISA(wk_amx_end_sums)
#define wk_amx_close WK_PER_ISA(wk_amx_close)
#define wk_amx_passes_check WK_PER_ISA(wk_amx_passes_check)

/* Takes over the thread's tiles. Operands are pairs of bfloat16, or unsigned and signed bytes. */
void wk_amx_open(amx_unit *unit, bool of_bytes);
/* Adds the products of `bytes` bytes of each source, from `offset` on, and the strips from `row` on. */
void wk_amx_add_run(amx_unit *unit, const void *const *sources, int64_t offset, int64_t row, int64_t bytes);
/* Fills `sums`. The next run starts from zero. */
void wk_amx_end_sums(amx_unit *unit);
void wk_amx_close(const amx_unit *unit);

/* Whether a product of each kind agrees with the vector kernel's. */
bool wk_amx_passes_check(void);

#endif
