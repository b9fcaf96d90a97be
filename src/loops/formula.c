/* A formula is planned as a short loop in place. If that is one routine, a kernel's rows go straight to its
 * code. Otherwise they pass through buffers of the loop's size. */
#include "loops/formula.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "loops/tiled.h"
#include <assert.h>
#include <string.h>

enum {
    PIECE = 256,
    MOST_ARRAYS = WK_MAX_OPERANDS,
    SCRATCH_BYTES = (WK_MOST_TERMS + 2 * MOST_ARRAYS) * PIECE * 4
};

/* The loop's accesses are the result, the operands, and the result again. */
typedef struct {
    const wk_tiled_loop *loop;
    const wk_tile_routine *routine; /* or NULL */
    int operand_count;
    unsigned scalars; /* by access */
} formula_plan;

/* Where an access has the element that belongs to `value` of the result. */
static float *element_for(const wk_activation *self, int access, float *value) {
    const formula_plan *plan = self->plan;
    if (access == 0 || access > plan->operand_count) return value;
    const float *result = self->addresses[plan->operand_count];
    return (float *)self->addresses[access - 1] + (plan->scalars >> access & 1 ? 0 : value - result);
}

static void run_routine(const wk_activation *self, float *values, int64_t rows, int64_t columns,
                        int64_t pitch) {
    const formula_plan *plan = self->plan;
    const wk_tiled_loop *loop = plan->loop;
    const wk_tile_routine *routine = plan->routine;
    if (rows < 1) return;
    wk_frame frame;
    frame.rows = pitch == columns ? 1 : rows;
    frame.columns = pitch == columns ? rows * columns : columns;
    for (int i = 0; i < routine->source.port_count; i++) {
        const wk_tile_port *port = &routine->ports[i];
        frame.ports[i].address = port->kind == WK_PORT_ACCESS
                                     ? (char *)element_for(self, port->index, values)
                                     : loop->code.constants[port->index - loop->access_count];
        frame.ports[i].pitch = pitch * (int64_t)sizeof(float);
    }
    loop->generator->run(routine->code, &frame);
}

typedef struct {
    float *values;
    int64_t columns, pitch;
} matrix;

/* Copies `count` elements, from the one numbered `first` on, between an access and its buffer. */
static void copy_piece(const wk_activation *self, int access, matrix at, int64_t first, int64_t count,
                       float *buffer, bool reads) {
    for (int64_t row = first / at.columns, column = first % at.columns; count > 0; row++, column = 0) {
        int64_t run = wk_min(count, at.columns - column);
        float *own = element_for(self, access, at.values + row * at.pitch + column);
        memcpy(reads ? buffer : own, reads ? own : buffer, sizeof(float) * (size_t)run);
        buffer += run;
        count -= run;
    }
}

static void run_in_pieces(const wk_activation *self, float *values, int64_t rows, int64_t columns,
                          int64_t pitch) {
    const formula_plan *plan = self->plan;
    _Alignas(WK_ALIGNMENT) char scratch[SCRATCH_BYTES];
    float buffers[MOST_ARRAYS][PIECE];
    void *addresses[MOST_ARRAYS + 1];
    for (int i = 0; i <= plan->operand_count; i++)
        addresses[i] =
            plan->scalars >> i & 1 ? self->addresses[i - 1] : memset(buffers[i], 0, sizeof buffers[i]);
    addresses[plan->operand_count + 1] = buffers[0];
    wk_workspace alone = {{plan->loop->isa, 1}, .workers = scratch};
    matrix at = {values, columns, pitch};
    for (int64_t first = 0; first < rows * columns; first += PIECE) {
        int64_t count = wk_min(PIECE, rows * columns - first);
        for (int i = 0; i <= plan->operand_count; i++)
            if (!(plan->scalars >> i & 1)) copy_piece(self, i, at, first, count, buffers[i], true);
        wk_loop_run(plan->loop, addresses, &alone, NULL);
        copy_piece(self, 0, at, first, count, buffers[0], false);
    }
}

wk_activation wk_plan_formula(const wk_formula *formula, wk_isa isa, const wk_code_generator *generator,
                              wk_arena *arena) {
    formula_plan *plan = WK_NEW(arena, formula_plan, 1);
    wk_instruction instructions[WK_MOST_TERMS + 1];
    wk_access accesses[MOST_ARRAYS + 1];
    wk_loop loop = {{1, {PIECE}},
                    .instruction_count = formula->term_count + 1,
                    .accesses = accesses,
                    .instructions = instructions};
    for (int i = 0; i < formula->term_count; i++) {
        const wk_term *term = &formula->terms[i];
        instructions[i] = (wk_instruction){term->op, term->dtype, .access = WK_NO_ACCESS, term->immediate};
        memcpy(instructions[i].operands, term->operands, sizeof term->operands);
        if (term->op != WK_OP_input) continue;
        plan->scalars |= (unsigned)term->immediate << loop.access_count;
        accesses[loop.access_count] = (wk_access){WK_F32, {!term->immediate}, WK_NO_ACCESS};
        instructions[i].access = loop.access_count++;
    }
    accesses[loop.access_count] = (wk_access){WK_F32, {1}, 0};
    instructions[formula->term_count] =
        (wk_instruction){WK_OP_update, WK_F32, {formula->term_count - 1}, loop.access_count++, 0};
    plan->loop = wk_loop_plan(&loop, (wk_target){isa, 1}, generator, arena);
    plan->operand_count = formula->operand_count;
    assert(plan->loop->scratch.per_worker <= SCRATCH_BYTES);
    const wk_tile_code *code = &plan->loop->code;
    if (code->phase_starts[WK_PHASE_COUNT] == 1 && code->steps[0].kind == WK_STEP_ROUTINE &&
        !code->binding_count)
        plan->routine = code->steps[0].routine;
    return (wk_activation){plan->routine ? run_routine : run_in_pieces, plan, NULL};
}
