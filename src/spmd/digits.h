/* A sharding as the partitioner needs it. Devices stand in some order, and a device's place in that order is
 * a number whose digits are the mesh's coordinates. */
#ifndef WK_SPMD_DIGITS_H
#define WK_SPMD_DIGITS_H

#include "spmd/sharding.h"

/* Equal orders are the same object. */
typedef struct wk_lineup {
    const struct wk_lineup *next;
    int count;
    const int *devices, *places; /* each is the other's inverse */
} wk_lineup;

/* place / weight % size, which chooses among `size` parts of a dimension. */
typedef struct {
    int dimension, weight, size;
} wk_digit;

/* By dimension, and within one the slowest first. */
typedef struct {
    const wk_lineup *order;
    int rank, count;
    wk_digit digits[WK_MAX_AXES];
} wk_digits;

wk_status wk_sharding_of_digits(const wk_digits *digits, wk_sharding *sharding, wk_error *error);
/* One way to spell a sharding other than WK_REPLICATED: the first that was used. */
const wk_digits *wk_sharding_digits(wk_sharding sharding);
/* The same in every process, which a sharding's number is not. */
uint64_t wk_sharding_hash(wk_sharding sharding);

#endif
