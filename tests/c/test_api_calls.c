/* Seeded random calls of the C API, as libFuzzer makes them at length. An argument sets their number. */
#include "api_calls.h"

int main(int argument_count, char **arguments) {
    long count = argument_count > 1 ? strtol(arguments[1], NULL, 10) : 1500, runs = 0;
    for (long left = count; left > 0; left--) {
        uint8_t bytes[200];
        for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)(random_word() >> 40);
        runs += call_the_api(bytes, (size_t)random_between(0, sizeof bytes));
    }
    CHECK(runs > count / 4, "only %ld of %ld programs ran", runs, count);
    return 0;
}
