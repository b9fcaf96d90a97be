#include "runtime/compile.h"
#include "base/error.h"

wk_status wk_program_compile(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                             wk_error *error) {
    (void)graph, (void)settings, (void)program;
    return wk_fail(error, WK_INTERNAL, "the compiler has no back end yet");
}

void wk_program_retain(wk_program *program) { (void)program; }
void wk_program_free(wk_program *program) { (void)program; }
