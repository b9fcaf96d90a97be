/* The set of free ranges, against a map of pages. */
#include "check.h"
#include "runtime/extents.h"

enum { PAGE = 64, PAGES = 3000, BLOCKS = 400 };

static _Alignas(PAGE) char memory[PAGES][PAGE];
static bool is_taken[PAGES];
static size_t released_ranges, released_bytes;

static int lowest_fit(int count) {
    for (int page = 0, run = 0; page < PAGES; page++)
        if ((run = is_taken[page] ? 0 : run + 1) == count) return page + 1 - count;
    return -1;
}

static void count_released(void *start, size_t bytes) {
    memset(start, 1, bytes);
    released_ranges++;
    released_bytes += bytes;
}

static void test_cutting_touches_only_the_end(void) {
    static const char untouched[PAGES - 1][PAGE];
    wk_extent *set = NULL;
    wk_extents_add(&set, memory, sizeof memory);
    for (size_t pages = 1; pages < PAGES; pages *= 2)
        wk_extents_add(&set, wk_extents_cut(&set, pages * PAGE), pages * PAGE);
    CHECK(!memcmp(memory, untouched, sizeof untouched), "a free page was written");
}

int main(void) {
    test_cutting_touches_only_the_end();
    wk_extent *set = NULL;
    int starts[BLOCKS] = {0}, counts[BLOCKS] = {0};
    wk_extents_add(&set, memory, sizeof memory);
    for (int round = 0; round < 20000; round++) {
        int i = (int)random_between(0, BLOCKS - 1);
        if (counts[i]) wk_extents_add(&set, memory[starts[i]], (size_t)counts[i] * PAGE);
        memset(is_taken + starts[i], false, (size_t)counts[i]);
        int count = (int)random_between(1, 15), expected = lowest_fit(count);
        char *block = wk_extents_cut(&set, (size_t)count * PAGE);
        CHECK(block == (expected < 0 ? NULL : memory[expected]), "round %d missed the lowest range", round);
        starts[i] = block ? expected : 0;
        counts[i] = block ? count : 0;
        memset(is_taken + starts[i], true, (size_t)counts[i]);
        if (block) memset(block, 1, (size_t)count * PAGE);
    }
    for (int i = 0; i < BLOCKS; i++)
        if (counts[i]) wk_extents_add(&set, memory[starts[i]], (size_t)counts[i] * PAGE);
    wk_extents_release(&set, count_released);
    CHECK(!set && released_ranges == 1 && released_bytes == sizeof memory, "%zu ranges remain",
          released_ranges);
    return 0;
}
