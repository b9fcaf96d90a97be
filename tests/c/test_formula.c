/* Formulas on parts of a kernel's result, against the same ops as a loop: with machine code, without it, and
 * with an op that only the interpreter has. */
#include "loop_builder.h"
#include "loops/formula.h"

typedef struct {
    int64_t rows, columns, pitch;
} part;

/* x < 0 ? op(x) : x * 0.5, times an array, plus a scalar. */
static wk_formula gated(wk_op op) {
    const int64_t half = 0x3fe0000000000000;
    return (wk_formula){11,
                        2,
                        {{WK_OP_input, WK_F32, {0}, false},
                         {op, WK_F32, {0}, 0},
                         {WK_OP_constant, WK_F32, {0}, 0},
                         {WK_OP_lt, WK_BOOL, {0, 2}, 0},
                         {WK_OP_constant, WK_F32, {0}, half},
                         {WK_OP_mul, WK_F32, {0, 4}, 0},
                         {WK_OP_select, WK_F32, {3, 1, 5}, 0},
                         {WK_OP_input, WK_F32, {0}, false},
                         {WK_OP_mul, WK_F32, {6, 7}, 0},
                         {WK_OP_input, WK_F32, {0}, true},
                         {WK_OP_add, WK_F32, {8, 9}, 0}}};
}

static void run_as_loop(const wk_formula *formula, wk_isa isa, part at, float *const *inputs) {
    static loop_builder builder;
    start_loop(&builder, (wk_shape){2, {at.rows, at.columns}}, 0);
    for (const wk_term *term = formula->terms; term < formula->terms + formula->term_count; term++) {
        const int *of = term->operands;
        if (term->op == WK_OP_input)
            add_load(&builder, WK_F32, *inputs++,
                     term->immediate ? (int64_t[]){0, 0} : (int64_t[]){at.pitch, 1});
        else
            add_instruction(&builder,
                            (wk_instruction){
                                term->op, term->dtype, {of[0], of[1], of[2]}, WK_NO_ACCESS, term->immediate});
    }
    add_overwrite(&builder, formula->term_count - 1, 0);
    run_loop(&builder, (wk_target){isa, 1});
}

static void check_part(const wk_formula *formula, wk_activation plan, wk_isa isa, part at) {
    int64_t start = random_between(0, 9), count = start + (at.rows - 1) * at.pitch + at.columns;
    size_t bytes = sizeof(float) * (size_t)count;
    float *result = random_floats(count), *expected = memcpy(malloc(bytes), result, bytes),
          *gate = random_floats(count), *shift = random_floats(1);
    plan.addresses = (void *[]){gate, shift, result};
    wk_activate(&(wk_epilogue){.activation = &plan}, result + start, at.rows, at.columns, at.pitch);
    run_as_loop(formula, isa, at, (float *[]){expected + start, gate + start, shift});
    CHECK(memcmp(result, expected, bytes) == 0, "%s on %s, %d rows of %d", wk_ops[formula->terms[1].op].name,
          wk_isa_name(isa), (int)at.rows, (int)at.columns);
    free(result), free(expected), free(gate), free(shift);
}

int main(void) {
    static const wk_op ops[] = {WK_OP_gelu, WK_OP_silu, WK_OP_sin};
    FOR_EACH_ISA(isa) {
        for (int round = 0; round < 2 * WK_COUNT_OF(ops); round++) {
            setenv("WICK_JIT", round % 2 ? "1" : "0", 1);
            wk_arena arena = {0};
            wk_formula formula = gated(ops[round / 2]);
            wk_activation plan = wk_plan_formula(&formula, isa, wk_jit(isa), &arena);
            for (int64_t columns = 1; columns < 600; columns += columns < 20 ? 1 : 53)
                check_part(&formula, plan, isa,
                           (part){random_between(1, 7), columns, columns + random_between(0, 2)});
            wk_arena_free(&arena);
        }
    }
    return 0;
}
