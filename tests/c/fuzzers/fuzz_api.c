/* libFuzzer's entry to the C API; `make fuzz-api` builds and runs it. */
#include "api_calls.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    (void)call_the_api(bytes, count);
    return 0;
}
