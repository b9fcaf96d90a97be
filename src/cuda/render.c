/* Writes a loop as a kernel. A reduction whose operand needs another's result takes a later pass over the
 * row. If the row is resident, each pass finds the earlier ones' values in registers; else it computes them
 * again. Nothing is stored before the last pass has loaded, so a store may overwrite what the loop reads. */
#include "base/numbers.h"
#include "cuda/ops.h"
#include "cuda/thread.h"
#include <math.h>
#include <string.h>

typedef struct {
    unsigned varies; /* the dimensions along which it does */
    int pass;        /* the first in which it can be known */
    wk_term terms[WK_MOST_STEPS][WK_WIDEST];
} value;

typedef struct {
    wk_ptx *ptx;
    wk_thread thread;
    const wk_cuda_loop *loop;
    const wk_geometry *geometry;
    value *values;
    wk_term finding;
    int exchanges;
} renderer;

static bool is_reduction(const wk_instruction *instruction) {
    return wk_ops[instruction->op].class == WK_REDUCTION;
}

static bool has_effect(const wk_instruction *instruction) {
    return instruction->op == WK_OP_update || instruction->op == WK_OP_scatter ||
           instruction->op == WK_OP_require;
}

static bool varies_in_row(const renderer *self, int i) {
    return self->values[i].varies & self->geometry->reduced.mask;
}

static int lanes_of(const renderer *self, int i) {
    return self->values[i].varies & self->geometry->vector_mask ? self->geometry->width : 1;
}

static wk_term guard_of(const renderer *self, int i, int step) {
    return (varies_in_row(self, i) ? &self->thread.steps[step] : &self->thread.row)->is_valid;
}

/* Returns the last pass. */
static int analyse(renderer *self) {
    int last = -1;
    for (int i = 0; i < self->loop->instruction_count; i++) {
        const wk_instruction *instruction = &self->loop->instructions[i];
        value *own = &self->values[i];
        if (instruction->access != WK_NO_ACCESS)
            own->varies = wk_cuda_moves_along(self->loop, instruction->access);
        for (int j = 0; j < wk_cuda_operand_count(instruction->op); j++) {
            own->varies |= self->values[instruction->operands[j]].varies;
            own->pass = (int)wk_max(own->pass, self->values[instruction->operands[j]].pass);
        }
        if (is_reduction(instruction) || (has_effect(instruction) && varies_in_row(self, i)))
            last = (int)wk_max(last, own->pass);
        if (is_reduction(instruction)) own->varies &= ~self->geometry->reduced.mask, own->pass++;
    }
    return last;
}

static wk_term constant(const renderer *self, const wk_instruction *instruction) {
    const wk_dtype dtype = instruction->dtype;
    if (!wk_dtype_is_float(dtype) || dtype == WK_F64)
        return wk_ptx_parameter(self->ptx, dtype, (uint64_t)instruction->immediate);
    double number;
    memcpy(&number, &instruction->immediate, sizeof number);
    return wk_ptx_cast(wk_ptx_parameter(self->ptx, WK_F32, wk_real(WK_F32, number).bits), WK_F32, dtype);
}

static void count_up(renderer *self, int i, int step) {
    const wk_instruction *iota = &self->loop->instructions[i];
    const wk_term start = wk_ptx_parameter(self->ptx, WK_I64, (uint64_t)iota->immediate);
    for (int lane = 0; lane < lanes_of(self, i); lane++) {
        const wk_term offset = wk_thread_index(&self->thread, iota->access, step, lane);
        self->values[i].terms[step][lane] = wk_ptx_apply(
            WK_OP_add, WK_I64, (wk_term[]){start, wk_ptx_cast(offset, self->thread.index, WK_I64)});
    }
}

static void report(renderer *self, wk_dtype dtype, wk_term x, wk_term is_fine, wk_term guard) {
    wk_ptx *ptx = self->ptx;
    if (!self->finding.kind)
        self->finding = wk_thread_patched(&self->thread, WK_I64, (wk_cuda_place){.region = WK_IN_REPORT});
    const wk_term fails = wk_both(wk_ptx_get(ptx, WK_PREDICATE, "not.pred =, $", is_fine), guard);
    const wk_term address = wk_ptx_get(ptx, WK_BITS64, "cvta.to.global.u64 =, $", self->finding);
    wk_ptx_do(ptx, "?trap",
              wk_both(fails, wk_ptx_get(ptx, WK_PREDICATE, "setp.eq.b64 =, $, 0", self->finding)));
    wk_ptx_do(ptx, "?st.global.b64 [$], $", fails, address,
              wk_ptx_cast(x, dtype, wk_dtype_is_float(dtype) ? WK_F64 : WK_I64));
    wk_ptx_do(ptx, "?st.global.b64 [$+8], $", fails, address, wk_ptx_get(ptx, WK_BITS64, "mov.b64 =, 1"));
}

/* The recursion is as deep as a loop is long, which the passes bound. */
static wk_term term_of(renderer *self, int i, int step, int lane) {
    const wk_instruction *instruction = &self->loop->instructions[i];
    if (!varies_in_row(self, i)) step = 0;
    wk_term *known = &self->values[i].terms[step][lane % lanes_of(self, i)], operands[3] = {0};
    if (known->kind) return *known;
    wk_dtype dtype = instruction->dtype;
    for (int j = 0; j < wk_cuda_operand_count(instruction->op); j++) {
        operands[j] = term_of(self, instruction->operands[j], step, lane);
        dtype = self->loop->instructions[instruction->operands[j]].dtype;
    }
    switch (instruction->op) {
    case WK_OP_input:
        wk_thread_load(&self->thread, instruction->access, step, guard_of(self, i, step),
                       self->values[i].terms[step]);
        return *known;
    case WK_OP_iota: count_up(self, i, step); return *known;
    case WK_OP_constant: return *known = constant(self, instruction);
    case WK_OP_cast: return *known = wk_ptx_cast(operands[0], dtype, instruction->dtype);
    case WK_OP_gather:
        return *known = wk_thread_gather(&self->thread, instruction, guard_of(self, i, step), operands[0]);
    case WK_OP_scatter: wk_thread_scatter(&self->thread, instruction, operands); return *known = operands[0];
    case WK_OP_require:
        report(self, instruction->dtype, operands[0], operands[1], guard_of(self, i, step));
        return *known = operands[0];
    case WK_OP_update: return *known = operands[0];
    default: return *known = wk_ptx_apply(instruction->op, dtype, operands);
    }
}

/* Whether a thread could store a row's result over what another of that row has yet to load. */
static bool overwrites_a_load(const renderer *self, const wk_instruction *store) {
    const wk_cuda_place *written = &self->loop->places[store->access];
    for (int i = 0; i < self->loop->instruction_count; i++) {
        if (self->loop->instructions[i].op != WK_OP_input) continue;
        const wk_cuda_place *read = &self->loop->places[self->loop->instructions[i].access];
        if (read->region == written->region && read->port == written->port && read->offset == written->offset)
            return true;
    }
    return false;
}

/* Those for each element, or those for each row. All their values come first. */
static void take_effects(renderer *self, bool in_row) {
    const wk_instruction *instructions = self->loop->instructions;
    const int steps = in_row ? self->geometry->steps : 1, count = self->loop->instruction_count;
    bool must_wait = false;
    for (int i = 0; i < count; i++) {
        if (!has_effect(&instructions[i]) || varies_in_row(self, i) != in_row) continue;
        for (int step = 0; step < steps; step++)
            for (int lane = 0; lane < lanes_of(self, i); lane++) term_of(self, i, step, lane);
        must_wait |= instructions[i].op == WK_OP_update && overwrites_a_load(self, &instructions[i]);
    }
    wk_term is_first = {0};
    if (!in_row && self->geometry->row_threads > 1) {
        if (must_wait) wk_ptx_do(self->ptx, "bar.sync 0");
        is_first =
            wk_ptx_apply(WK_OP_eq, self->thread.index, (wk_term[]){self->thread.place_in_row, wk_integer(0)});
    }
    for (int i = 0; i < count; i++)
        for (int step = 0;
             instructions[i].op == WK_OP_update && varies_in_row(self, i) == in_row && step < steps; step++)
            wk_thread_store(&self->thread, instructions[i].access, step,
                            wk_both(guard_of(self, i, step), is_first), self->values[i].terms[step]);
}

/* Reductions. One's terms are its accumulators until its pass ends. */

static wk_term combine(const wk_instruction *reduction, wk_term x, wk_term y) {
    const wk_op op = reduction->op == WK_OP_amax   ? WK_OP_maximum
                     : reduction->op == WK_OP_amin ? WK_OP_minimum
                     : reduction->op == WK_OP_prod ? WK_OP_mul
                                                   : WK_OP_add;
    return wk_ptx_apply(op, wk_cuda_accumulator(reduction), (wk_term[]){x, y});
}

static void start_reduction(renderer *self, int i) {
    const wk_instruction *reduction = &self->loop->instructions[i];
    const wk_dtype dtype = wk_cuda_accumulator(reduction);
    const int64_t highest = dtype == WK_I32 ? INT32_MAX : INT64_MAX;
    const int sign = (reduction->op == WK_OP_amin) - (reduction->op == WK_OP_amax),
              unit = reduction->op == WK_OP_prod;
    const wk_term identity = wk_dtype_is_float(dtype) ? wk_real(dtype, sign ? sign * (double)INFINITY : unit)
                                                      : wk_integer(sign > 0 ? highest
                                                                   : sign   ? -highest - 1
                                                                            : unit);
    for (int lane = 0; lane < lanes_of(self, i); lane++)
        self->values[i].terms[0][lane] =
            wk_ptx_get(self->ptx, wk_kind_of(dtype), "mov.# =, $", wk_ptx_type(dtype), identity);
}

static void accumulate(renderer *self, int i) {
    const wk_instruction *reduction = &self->loop->instructions[i];
    const wk_dtype dtype = wk_cuda_accumulator(reduction),
                   source = self->loop->instructions[reduction->operands[0]].dtype;
    const int run = self->geometry->reduces_fastest ? self->geometry->width : 1;
    for (int step = 0; step < self->geometry->steps; step++) {
        for (int lane = 0; lane < lanes_of(self, i); lane++) {
            const wk_term accumulator = self->values[i].terms[0][lane];
            wk_term total = accumulator;
            for (int next = lane; next < lane + run; next++) {
                wk_term operands[] = {{0}, {0}, total};
                for (int j = 0; j < wk_cuda_operand_count(reduction->op); j++)
                    operands[j] =
                        wk_ptx_cast(term_of(self, reduction->operands[j], step, next), source, dtype);
                total = reduction->op == WK_OP_dot ? wk_ptx_apply(WK_OP_fma, dtype, operands)
                                                   : combine(reduction, total, operands[0]);
            }
            wk_ptx_do(self->ptx, "?mov.# $, $", self->thread.steps[step].is_valid, wk_bits_type(total.kind),
                      accumulator, total);
        }
    }
}

static wk_term from_other_lane(wk_term x, int distance) {
    static const char shuffle[] = "shfl.sync.bfly.b32 =, $, &, 31, 0xffffffff";
    if (x.kind == WK_BITS32) return wk_ptx_get(x.ptx, x.kind, shuffle, x, distance);
    const wk_term high = wk_ptx_register(x.ptx, WK_BITS32),
                  low = wk_ptx_get(x.ptx, WK_BITS32, "mov.b64 {=, $}, $", high, x);
    const wk_term other_low = from_other_lane(low, distance);
    return wk_ptx_get(x.ptx, x.kind, "mov.b64 =, {$, $}", other_low, from_other_lane(high, distance));
}

/* Two halves of the shared memory take turns, so that one barrier serves each exchange. */
static wk_term across_warps(renderer *self, const wk_instruction *reduction, wk_term x, unsigned bits) {
    wk_ptx *ptx = self->ptx;
    const char *type = wk_bits_type(x.kind);
    const int half = 8 * self->geometry->block_threads, start = self->exchanges++ % 2 * half;
    ptx->shared_bytes = 2 * half;
    const wk_term memory = wk_ptx_get(ptx, WK_BITS32, "mov.u32 =, exchange");
    const wk_term first =
        wk_ptx_get(ptx, WK_BITS32, "and.b32 =, $, $", self->thread.number, wk_integer(~bits));
    const wk_term own = wk_ptx_get(ptx, WK_BITS32, "mad.lo.u32 =, $, 8, $", self->thread.number, memory);
    const wk_term others = wk_ptx_get(ptx, WK_BITS32, "mad.lo.u32 =, $, 8, $", first, memory);
    wk_ptx_do(ptx, "st.shared.# [$+&], $", type, own, start, x);
    wk_ptx_do(ptx, "bar.sync 0");
    for (unsigned thread = 0; thread <= bits; thread += bits & -bits) {
        const wk_term part =
            wk_ptx_get(ptx, x.kind, "ld.shared.# =, [$+&]", type, others, start + 8 * (int)thread);
        x = thread ? combine(reduction, x, part) : part;
    }
    return x;
}

/* All of a row's threads get the same bits. */
static void finish_reduction(renderer *self, int i) {
    const wk_instruction *reduction = &self->loop->instructions[i];
    const unsigned bits = wk_row_bits(self->geometry), between_warps = bits & -(unsigned)WK_WARP;
    for (int lane = 0; lane < lanes_of(self, i); lane++) {
        wk_term *x = &self->values[i].terms[0][lane];
        for (int distance = 1; distance < WK_WARP; distance *= 2)
            if (bits & (unsigned)distance) *x = combine(reduction, *x, from_other_lane(*x, distance));
        if (between_warps) *x = across_warps(self, reduction, *x, between_warps);
        *x = wk_ptx_cast(*x, wk_cuda_accumulator(reduction), reduction->dtype);
    }
}

static void for_reductions(renderer *self, int pass, void (*action)(renderer *, int)) {
    for (int i = 0; i < self->loop->instruction_count; i++)
        if (is_reduction(&self->loop->instructions[i]) && self->values[i].pass == pass + 1) action(self, i);
}

const char *wk_cuda_render(const wk_cuda_loop *loop, const wk_geometry *geometry, wk_cuda_launch *launch,
                           wk_arena *lasting) {
    wk_ptx ptx = {.arena = loop->arena, .body = wk_text_in(loop->arena)};
    renderer self = {&ptx, wk_thread_start(&ptx, loop, geometry), loop, geometry,
                     .values = WK_NEW(loop->arena, value, loop->instruction_count)};
    for (int pass = 0, last = analyse(&self); pass <= last; pass++) {
        for_reductions(&self, pass, start_reduction);
        wk_thread_begin_pass(&self.thread);
        for (int i = 0; !geometry->is_resident && i < loop->instruction_count; i++)
            if (varies_in_row(&self, i)) memset(self.values[i].terms, 0, sizeof self.values[i].terms);
        for_reductions(&self, pass, accumulate);
        if (pass == last) take_effects(&self, true);
        wk_thread_end_pass(&self.thread);
        for_reductions(&self, pass, finish_reduction);
    }
    take_effects(&self, false);
    const size_t words = sizeof *ptx.words * (size_t)ptx.word_count,
                 patches = sizeof *self.thread.patches * (size_t)self.thread.patch_count;
    *launch = (wk_cuda_launch){.blocks = (unsigned)geometry->blocks,
                               .parts = (unsigned)geometry->parts,
                               .block_threads = (unsigned)geometry->block_threads,
                               .word_count = ptx.word_count,
                               .patch_count = self.thread.patch_count,
                               .words = wk_arena_copy(lasting, ptx.words, words, words),
                               .patches = wk_arena_copy(lasting, self.thread.patches, patches, patches)};
    return wk_ptx_finish(&ptx, geometry->block_threads);
}
