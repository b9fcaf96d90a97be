/* Machine code against the tile interpreter, bit for bit, and the store that keeps it. */
#include "base/counters.h"
#include "loops/tiled.h"
#include "random_loop.h"
#include "settings_check.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static int routines_in(const wk_tiled_loop *plan) {
    int count = 0;
    for (int i = 0; i < plan->code.phase_starts[WK_PHASE_COUNT]; i++)
        count += plan->code.steps[i].kind == WK_STEP_ROUTINE;
    return count;
}

static int count_routines(wk_isa isa) {
    wk_arena arena = {0};
    int count = routines_in(wk_loop_plan(&builder.loop, (wk_target){isa, 1}, wk_jit(isa), &arena));
    wk_arena_free(&arena);
    return count;
}

static loop_outcome run_under(const char *setting, wk_isa isa) {
    setenv("WICK_JIT", setting, 1);
    reset_arrays();
    return run_loop(&builder, (wk_target){isa, 1});
}

/* Runs the builder's loop both ways, and releases it. Returns whether it has machine code. */
static bool compare_executors(const char *name, int number, wk_isa isa) {
    static char *expected[MOST_INSTRUCTIONS];
    loop_outcome interpreted = run_under("0", isa);
    CHECK(count_routines(isa) == 0, "machine code under WICK_JIT=0");
    for (int i = 0; i < builder.loop.access_count; i++)
        expected[i] = arrays[i].memory ? memcpy(malloc(bytes_of(i)), arrays[i].memory, bytes_of(i)) : NULL;
    loop_outcome native = run_under("1", isa);
    CHECK(native.passed == interpreted.passed && native.fault.instruction == interpreted.fault.instruction,
          "%s %d on %s: another check fails", name, number, wk_isa_name(isa));
    for (int i = 0; i < builder.loop.access_count; i++) {
        wk_dtype dtype = builder.accesses[i].dtype;
        for (int later = i; later < builder.loop.access_count; later++)
            if (builder.accesses[later].overwrites == i) dtype = builder.accesses[later].dtype;
        bool differs = expected[i] && memcmp(expected[i], arrays[i].memory, bytes_of(i)) != 0;
        for (int64_t at = 0; differs && at < arrays[i].count; at++) { /* only in the payloads of NaNs, then */
            scalar got = read_element(dtype, arrays[i].memory, at),
                   wanted = read_element(dtype, expected[i], at);
            CHECK(same_scalar(dtype, got, wanted), "%s %d on %s, %s: %llx, not %llx, at %lld of access %d",
                  name, number, wk_isa_name(isa), wk_shape_text(shape()).text, (long long)got.integer,
                  (long long)wanted.integer, (long long)at, i);
        }
        free(expected[i]);
    }
    bool is_native = count_routines(isa) > 0;
    release_arrays();
    return is_native;
}

static void test_random_loops(wk_isa isa, int count) {
    int native = 0;
    allows_inexact = true;
    for (int number = 0; number < count; number++) {
        build_random_loop(number % 40 ? 3000 : 60000, number % 40 == 0   ? 6
                                                      : number % 20 == 1 ? 150
                                                      : number % 2       ? 30
                                                                         : 6);
        native += compare_executors("loop", number, isa);
    }
    /* About a quarter have. */
    CHECK(5 * native > count, "only %d of %d loops have machine code", native, count);
}

static int load_of(wk_dtype dtype, wk_map map) {
    return add_load(&builder, dtype, new_array(dtype, &map), map.strides);
}

static void write_to(wk_op op, wk_dtype dtype, int x, int y, wk_map map) {
    add_write(&builder, op, dtype, x, y, new_array(dtype, &map), map.strides);
}

/* Any bits, and numbers over the range in which the functions have their cases. */
static int load_hard_cases(wk_dtype dtype, wk_map map) {
    int load = load_of(dtype, map);
    const array *values = &arrays[builder.instructions[load].access];
    for (int64_t i = 0; dtype == WK_F32 && i < values->count; i++) {
        float number = one_in(2) ? (float)random_between(-220, 220) / 2
                                 : (float)random_between(-1100000, 1100000) / 9973;
        uint32_t bits = (uint32_t)random_word();
        if (one_in(2)) memcpy(values->initial + 4 * i, one_in(2) ? (void *)&bits : (void *)&number, 4);
    }
    return load;
}

static void start_op(wk_op op, wk_dtype dtype, wk_dtype result, int64_t count) {
    wk_map dense = {.strides = {1}};
    int operands[3] = {0};
    start_loop(&builder, (wk_shape){1, {count}}, 0);
    for (int i = 0; i < wk_ops[op].operand_count; i++)
        operands[i] = load_hard_cases(op == WK_OP_select && i == 0 ? WK_BOOL : dtype, dense);
    write_to(WK_OP_update, result, add_op(&builder, op, result, operands[0], operands[1], operands[2]), 0,
             dense);
}

static void test_each_op(wk_isa isa) {
    for (wk_op op = 0; op < WK_OP_COUNT; op++) {
        for (wk_dtype dtype = 0; wk_ops[op].class == WK_POINTWISE && dtype < WK_DTYPE_COUNT; dtype++) {
            int type = dtype == WK_BOOL ? WK_MASK : (int)dtype;
            if (!(wk_ops[op].dtypes >> dtype & 1) ||
                !wk_jit(isa)->has(&(wk_statement){.op = (int16_t)op, (int16_t)type, (int16_t)type}) ||
                op == WK_OP_copy)
                continue;
            start_op(op, dtype, wk_ops[op].flags & WK_COMPARES ? WK_BOOL : dtype, random_between(4000, 4016));
            /* A lone op on bools is faster on their bytes, in the interpreter. */
            CHECK(compare_executors(wk_ops[op].name, (int)dtype, isa) || dtype == WK_BOOL,
                  "%s has no machine code", wk_ops[op].name);
        }
    }
    for (int pair = 0; pair < WK_DTYPE_COUNT * WK_DTYPE_COUNT; pair++) {
        start_op(WK_OP_cast, (wk_dtype)(pair / WK_DTYPE_COUNT), (wk_dtype)(pair % WK_DTYPE_COUNT),
                 random_between(500, 516));
        compare_executors("cast", pair, isa);
    }
}

/* Norms in short: scalars by row and by column, gaps between the rows, and four totals from one pass. */
static void start_statistics(int64_t rows, int64_t columns, unsigned reduced) {
    wk_map by_row = {.strides = {1, 0}}, by_column = {.strides = {0, 1}},
           totals = reduced == 2 ? by_row : by_column;
    start_loop(&builder, (wk_shape){2, {rows, columns}}, reduced);
    int x = load_of(WK_F32, (wk_map){.strides = {columns + 3, 1}}), shift = load_of(WK_F32, by_row),
        scale = load_of(WK_F32, by_column);
    int y = add_op(&builder, WK_OP_fma, WK_F32, x, scale, shift);
    write_to(WK_OP_update, WK_F32, y, 0, (wk_map){.strides = {columns, 1}});
    write_to(WK_OP_sum, WK_F64, y, 0, totals);
    write_to(WK_OP_dot, WK_F64, y, x, totals);
    write_to(WK_OP_amax, WK_F32, add_op(&builder, WK_OP_mul, WK_F32, y, add_real(&builder, WK_F32, 0), 0), 0,
             totals);
    write_to(WK_OP_amin, WK_F32, y, 0, totals);
}

static void test_rows_of_every_length(wk_isa isa) {
    for (int columns = 16; columns < 300; columns += columns < 84 ? 1 : 27) {
        start_statistics(9, columns, 1 + columns / 17 % 2);
        CHECK(count_routines(isa) == 1, "rows of %d take several routines", columns);
        compare_executors("rows of", columns, isa);
    }
}

/* All values are alive at once, in more arrays than there are registers. */
static void test_spills(wk_isa isa) {
    enum { VALUES = 40 };
    wk_map rows = {.strides = {140, 1}};
    int values[VALUES];
    start_loop(&builder, (wk_shape){2, {3, 133}}, 0);
    for (int i = 0; i < VALUES; i++)
        values[i] = add_op(&builder, WK_OP_tanh, WK_F32, load_of(WK_F32, rows), 0, 0);
    for (int i = VALUES; i-- > 0;)
        write_to(
            WK_OP_update, WK_F32,
            add_op(&builder, WK_OP_fma, WK_F32, values[i], values[(7 * i) % VALUES], values[VALUES - 1 - i]),
            0, rows);
    CHECK(compare_executors("spills", VALUES, isa), "no machine code");
}

static void test_other_sizes_share_code(wk_isa isa) {
    wk_code_store_clear();
    CHECK(wk_code_bytes() == 0, "code outlives its plans and the store");
    int64_t before = wk_counter_value(WK_COUNTER_jit_routines);
    for (int rows = 2; rows < 40; rows += 5) {
        start_statistics(rows, 700 + rows, 2);
        CHECK(count_routines(isa) == 1, "no machine code");
        release_arrays();
    }
    CHECK(wk_counter_value(WK_COUNTER_jit_routines) == before + 1, "each size has its own code");
}

/* One of 2^16 different loops. */
static void start_numbered_chain(int number, float *from, float *to) {
    start_loop(&builder, (wk_shape){1, {128}}, 0);
    int x = add_load(&builder, WK_F32, from, (int64_t[]){1});
    for (int bit = 0; bit < 16; bit++)
        x = add_op(&builder, number >> bit & 1 ? WK_OP_neg : WK_OP_abs, WK_F32, x, 0, 0);
    add_store(&builder, x, to, (int64_t[]){1});
}

static void check_no_page_is_writable_and_executable(void) {
    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (maps && fgets(line, sizeof line, maps)) CHECK(!strstr(line, " rwx"), "%s", line);
    if (maps) fclose(maps);
}

static void test_the_store_is_bounded(wk_isa isa) {
    float from[128] = {[127] = 2}, to[128];
    wk_arena kept = {0};
    start_numbered_chain(1 << 15, from, to);
    loop_outcome first = {wk_loop_plan(&builder.loop, (wk_target){isa, 1}, wk_jit(isa), &kept),
                          .addresses = builder.addresses};
    for (int number = 0; number < (int)(WK_CODE_LIMIT / 3 / 4096); number++) {
        start_numbered_chain(number, from, to);
        CHECK(count_routines(isa) == 1, "chain %d has no code", number);
    }
    CHECK(wk_code_bytes() < WK_CODE_LIMIT / 4 + WK_CODE_LIMIT / 64, "%zu bytes of code", wk_code_bytes());
    check_no_page_is_writable_and_executable();
    with_workspace((wk_target){isa, 1}, wk_loop_scratch(first.plan), run_plan, &first);
    CHECK(to[127] == -2, "a plan lost its code");
    wk_arena_free(&kept);
}

/* As a hardened service is refused it. This lasts for the process; an emulator may have no such filters. */
static void test_without_executable_memory(wk_isa isa) {
    struct sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 3),
                                   BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
                                   BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){WK_COUNT_OF(filter), filter})) {
        puts("skipped: executable memory cannot be refused here");
        return;
    }
    wk_code_store_clear();
    start_statistics(9, 100, 2);
    CHECK(!compare_executors("refused", 0, isa) && wk_code_bytes() == 0, "there is machine code");
}

/* A first argument multiplies the number of random loops; a second picks one instruction set, and only its
 * comparisons. */
int main(int argument_count, char **arguments) {
    wk_isa best = WK_PORTABLE;
    check_mistyped_switch("WICK_JIT");
    FOR_EACH_ISA(isa) {
        if (!wk_jit(isa) || (argument_count > 2 && strcmp(arguments[2], wk_isa_name(isa)) != 0)) continue;
        test_each_op(isa);
        test_rows_of_every_length(isa);
        test_spills(isa);
        test_random_loops(isa, 400 * (argument_count > 1 ? (int)strtol(arguments[1], NULL, 10) : 1));
        test_other_sizes_share_code(isa);
        printf("%s agrees\n", wk_isa_name(best = isa));
    }
    if (best == WK_PORTABLE || argument_count > 2) return best == WK_PORTABLE && argument_count > 2;
    test_the_store_is_bounded(best);
    test_without_executable_memory(best);
    return 0;
}
