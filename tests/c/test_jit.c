/* The machine code of chains against their interpreter, for every form of link that has an encoding. */
#include "check.h"
#include "codegen/jit.h"
#include <math.h>

enum { COUNT = 2 * WK_JIT_BLOCK, INPUTS = 4, PLACES = INPUTS + 2, MOST_LINKS = 12 };

/* An op, the operands that may be the carry, and the patterns of scalars that it has, as bit masks. */
typedef struct {
    int op;
    unsigned carried, scalars;
} forms;

static const forms arithmetic[] = {{WK_OP_sqrt, 1, 1},     {WK_OP_add, 1, 3},      {WK_OP_mul, 1, 3},
                                   {WK_OP_mul, 4, 1},      {WK_OP_sub, 3, 3},      {WK_OP_div, 3, 3},
                                   {WK_OP_mul_add, 1, 15}, {WK_OP_mul_sub, 1, 15}, {WK_OP_at_least, 1, 2},
                                   {WK_OP_clamp, 7, 15},   {WK_OP_fma, 5, 15}};
/* These would show a NaN's payload, which is not defined, so they are tested alone. */
static const forms bitwise[] = {
    {WK_OP_and, 1, 3}, {WK_OP_or, 1, 3}, {WK_OP_xor, 1, 3},     {WK_OP_eq, 1, 3},     {WK_OP_ne, 1, 3},
    {WK_OP_lt, 3, 3},  {WK_OP_le, 3, 3}, {WK_OP_outside, 1, 8}, {WK_OP_within, 1, 8}, {WK_OP_select, 7, 15}};

static int random_bit(unsigned mask) {
    for (;;) {
        int bit = (int)random_between(0, 3);
        if (mask >> bit & 1) return bit;
    }
}

static int random_input(void) { return (int)random_between(0, INPUTS - 1); }

static wk_link random_link(const forms *kind, bool starts, bool stores) {
    unsigned start = random_between(0, 3) ? WK_LINK_LOADS : WK_LINK_SPLATS;
    return (wk_link){WK_LINK_CODE(kind->op, random_bit(kind->carried), random_bit(kind->scalars)),
                     (starts ? start : 0) | (stores ? WK_LINK_STORES : 0),
                     {random_input(), random_input()},
                     random_input(),
                     (int)random_between(INPUTS - 1, PLACES - 1)};
}

static void check_chain(wk_link *links, int count) {
    static const float special[] = {0.0f, -0.0f, 1, INFINITY, -INFINITY, NAN, 1e-40f};
    static float tiles[2][PLACES][COUNT + 1];
    char *places[2][PLACES];
    links[count - 1].flags |= WK_LINK_STORES | WK_LINK_ENDS;
    for (int place = 0; place < PLACES; place++) {
        for (int i = 0; i <= COUNT; i++)
            tiles[0][place][i] = tiles[1][place][i] =
                random_between(0, 9) ? (float)random_between(-9, 9) / 7
                                     : special[random_between(0, WK_COUNT_OF(special) - 1)];
        for (int side = 0; side < 2; side++) places[side][place] = (char *)tiles[side][place];
    }
    wk_native_chain *native = wk_jit_avx2(links);
    CHECK(native && native == wk_jit_avx2(links), "no code, or a second copy");
    native(places[0], COUNT);
    wk_chains(WK_AVX2)->run(links, places[1], 0, COUNT);
    for (int place = 0; place < PLACES; place++) {
        for (int i = 0; i <= COUNT; i++) {
            float got = tiles[0][place][i], expected = tiles[1][place][i];
            CHECK(isnan(got) ? isnan(expected) : got == expected && signbit(got) == signbit(expected),
                  "%g, not %g, from %d links that start with code %d", got, expected, count, links[0].code);
        }
    }
}

int main(void) {
    if (!wk_isa_supported(WK_AVX2)) return 0;
    wk_link links[MOST_LINKS];
    for (int round = 0; round < 400; round++) {
        links[0] = random_link(&bitwise[round % WK_COUNT_OF(bitwise)], true, true);
        check_chain(links, 1);
        int count = round % 2 ? 1 : (int)random_between(2, MOST_LINKS);
        for (int i = 0; i < count; i++) {
            bool starts = i == 0 || (links[i - 1].flags & WK_LINK_STORES && random_between(0, 1));
            links[i] = random_link(&arithmetic[random_between(0, WK_COUNT_OF(arithmetic) - 1)], starts,
                                   !random_between(0, 2));
        }
        check_chain(links, count);
    }
    links[0] = (wk_link){.code = WK_LINK_CODE(WK_OP_maximum, 0, 0),
                         .flags = WK_LINK_LOADS | WK_LINK_STORES | WK_LINK_ENDS};
    CHECK(!wk_jit_avx2(links), "code for an op without an encoding");
    return 0;
}
