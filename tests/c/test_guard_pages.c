/* The guard pages under every other test do catch a step past either end, by a loop too. */
#include "loop_builder.h"
#include <signal.h>
#include <sys/wait.h>

enum { COUNT = 1001 };

static void exit_as_caught(int number) { _exit(number); }

/* Negates COUNT floats, which start this far into their guarded arrays. Returns the signal that ended it, or
 * 0. */
static int negate_at(wk_isa isa, bool at_start, int read_shift, int write_shift) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        static loop_builder builder;
        signal(SIGSEGV, exit_as_caught);
        float *from = guarded_block(COUNT * sizeof(float), at_start),
              *to = guarded_block(COUNT * sizeof(float), at_start);
        start_loop(&builder, (wk_shape){1, {COUNT}}, 0);
        int x = add_load(&builder, WK_F32, from + read_shift, (int64_t[]){1});
        add_store(&builder, add_op(&builder, WK_OP_neg, WK_F32, x, 0, 0), to + write_shift, (int64_t[]){1});
        run_loop(&builder, (wk_target){isa, 1});
        _exit(0);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status), "the child was lost");
    return WEXITSTATUS(status);
}

int main(void) {
    FOR_EACH_ISA(isa) {
        for (int beyond = -1; beyond <= 1; beyond += 2) {
            CHECK(negate_at(isa, beyond < 0, 0, 0) == 0, "a loop on %s left its arrays", wk_isa_name(isa));
            CHECK(negate_at(isa, beyond < 0, beyond, 0) == SIGSEGV, "a stray read went unseen");
            CHECK(negate_at(isa, beyond < 0, 0, beyond) == SIGSEGV, "a stray write went unseen");
        }
    }
    return 0;
}
