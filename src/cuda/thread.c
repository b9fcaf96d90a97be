#include "cuda/thread.h"
#include "cuda/ops.h"
#include <string.h>

wk_term wk_both(wk_term first, wk_term second) {
    if (!first.kind || !second.kind) return first.kind ? first : second;
    return wk_ptx_get(first.ptx, WK_PREDICATE, "and.pred =, $, $", first, second);
}

static int bits_below(int power_of_two) { return __builtin_ctz((unsigned)power_of_two); }

unsigned wk_row_bits(const wk_geometry *geometry) {
    const unsigned bits = (unsigned)geometry->row_threads - 1;
    return geometry->reduces_fastest ? bits
                                     : bits << bits_below(geometry->block_threads / geometry->row_threads);
}

static wk_term parameter(const wk_thread *thread, int64_t number) {
    return wk_ptx_parameter(thread->ptx, thread->index, (uint64_t)number);
}

static wk_term multiply_add(const wk_thread *thread, wk_term x, wk_term y, wk_term addend) {
    return wk_ptx_get(thread->ptx, wk_kind_of(thread->index), "mad.lo.# =, $, $, $",
                      wk_ptx_type(thread->index), x, y, addend.kind ? addend : wk_integer(0));
}

static wk_term is_below(const wk_thread *thread, wk_term x, wk_term end) {
    return wk_ptx_get(thread->ptx, WK_PREDICATE, "setp.lt.# =, $, $", wk_ptx_type(thread->index), x, end);
}

static wk_term special(const wk_thread *thread, const char *name) {
    return wk_ptx_cast(wk_ptx_get(thread->ptx, WK_BITS32, "mov.u32 =, %#", name), WK_I32, thread->index);
}

/* Granlund and Montgomery's division by an invariant, for dividends below 2^31. */
static void find_divisors(const wk_thread *thread, const wk_axes *axes, wk_divisor *divisors) {
    for (int a = 0; a + 1 < axes->rank; a++) {
        const uint64_t size = (uint64_t)axes->sizes[a];
        divisors[a].negated = parameter(thread, -(int64_t)size);
        if (thread->index == WK_I64) continue;
        const int shift = size == 1 ? 0 : 64 - __builtin_clzll(size - 1);
        divisors[a].multiplier =
            parameter(thread, (int64_t)((((UINT64_C(1) << shift) - size) << 32) / size + 1));
        divisors[a].shift = parameter(thread, shift);
    }
}

static wk_term quotient(wk_ptx *ptx, wk_term x, const wk_divisor *divisor) {
    if (x.kind == WK_BITS64)
        return wk_ptx_get(ptx, x.kind, "div.u64 =, $, $", x,
                          wk_ptx_get(ptx, x.kind, "neg.s64 =, $", divisor->negated));
    const wk_term high = wk_ptx_get(ptx, x.kind, "mul.hi.u32 =, $, $", x, divisor->multiplier);
    return wk_ptx_get(ptx, x.kind, "shr.u32 =, $, $", wk_ptx_get(ptx, x.kind, "add.u32 =, $, $", high, x),
                      divisor->shift);
}

static void locate(const wk_thread *thread, const wk_axes *axes, const wk_divisor *divisors, wk_term index,
                   wk_point *point) {
    for (int a = 0; a < axes->rank; a++) {
        wk_term coordinate = index;
        if (a + 1 < axes->rank) {
            index = quotient(thread->ptx, index, &divisors[a]);
            coordinate = multiply_add(thread, index, divisors[a].negated, coordinate);
        }
        if (a == 0 && axes->mask & thread->geometry->vector_mask && thread->geometry->width > 1)
            coordinate = multiply_add(thread, coordinate, wk_integer(thread->geometry->width), (wk_term){0});
        point->coordinates[a] = coordinate;
    }
}

/* The number that these neighbouring bits of the thread's make. */
static wk_term field(const wk_thread *thread, unsigned bits) {
    const wk_term number = wk_ptx_get(thread->ptx, WK_BITS32, "bfe.u32 =, $, &, &", thread->number,
                                      bits ? __builtin_ctz(bits) : 0, __builtin_popcount(bits));
    return wk_ptx_cast(number, WK_I32, thread->index);
}

wk_thread wk_thread_start(wk_ptx *ptx, const wk_cuda_loop *loop, const wk_geometry *geometry) {
    wk_thread thread = {ptx,
                        loop,
                        geometry,
                        geometry->is_wide ? WK_I64 : WK_I32,
                        .number = wk_ptx_get(ptx, WK_BITS32, "mov.u32 =, %tid.x"),
                        .cursors = WK_NEW(ptx->arena, wk_cursor, loop->access_count),
                        .patches = WK_NEW(ptx->arena, wk_cuda_patch, loop->access_count + 1)};
    for (int i = 0; i < loop->access_count; i++) {
        int like = 0;
        while (memcmp(loop->accesses[like].strides, loop->accesses[i].strides,
                      sizeof loop->accesses->strides) != 0)
            like++;
        thread.cursors[i].like = &thread.cursors[like];
    }
    const unsigned row_bits = wk_row_bits(geometry);
    const wk_term row = multiply_add(&thread, special(&thread, "ctaid.x"),
                                     wk_integer(geometry->block_threads / geometry->row_threads),
                                     field(&thread, ((unsigned)geometry->block_threads - 1) ^ row_bits));
    const wk_term is_row = is_below(&thread, row, parameter(&thread, geometry->kept.count));
    /* Threads that share rows all have to reach the shuffles and barriers. */
    if (row_bits)
        thread.row.is_valid = is_row;
    else
        wk_ptx_do(ptx, "@!$ ret", is_row);
    find_divisors(&thread, &geometry->kept, thread.divisors);
    locate(&thread, &geometry->kept, thread.divisors, row, &thread.row);
    thread.steps[0].is_valid = thread.row.is_valid;
    if (!geometry->reduced.rank) return thread;
    thread.place_in_row = field(&thread, row_bits);
    thread.length = parameter(&thread, geometry->reduced.count);
    find_divisors(&thread, &geometry->reduced, thread.divisors);
    return thread;
}

void wk_thread_begin_pass(wk_thread *thread) {
    const wk_geometry *geometry = thread->geometry;
    if (!geometry->reduced.rank || (geometry->is_resident && thread->position.kind)) return;
    const wk_term round = wk_integer((int64_t)geometry->row_threads * geometry->steps);
    thread->position = multiply_add(thread, special(thread, "ctaid.y"), round, thread->place_in_row);
    if (!geometry->is_resident) thread->round_label = wk_ptx_label(thread->ptx);
    for (int step = 0; step < geometry->steps; step++) {
        const wk_term index =
            wk_ptx_apply(WK_OP_add, thread->index,
                         (wk_term[]){thread->position, wk_integer((int64_t)step * geometry->row_threads)});
        thread->steps[step].is_valid = wk_both(is_below(thread, index, thread->length), thread->row.is_valid);
        locate(thread, &geometry->reduced, thread->divisors, index, &thread->steps[step]);
    }
    for (int i = 0; i < thread->loop->access_count; i++)
        memset(thread->cursors[i].offsets, 0, sizeof thread->cursors[i].offsets);
}

void wk_thread_end_pass(wk_thread *thread) {
    const wk_geometry *geometry = thread->geometry;
    if (geometry->is_resident) return;
    const wk_term stride =
        parameter(thread, (int64_t)geometry->row_threads * geometry->steps * geometry->parts);
    wk_ptx_do(thread->ptx, "add.# $, $, $", wk_ptx_type(thread->index), thread->position, thread->position,
              stride);
    wk_ptx_do(thread->ptx, "?bra L&", is_below(thread, thread->position, thread->length),
              thread->round_label);
}

wk_term wk_thread_patched(wk_thread *thread, wk_dtype dtype, wk_cuda_place place) {
    thread->patches[thread->patch_count++] = (wk_cuda_patch){thread->ptx->word_count, place};
    return wk_ptx_parameter(thread->ptx, dtype, 0);
}

static wk_term stride_along(const wk_thread *thread, int access, int dimension) {
    wk_term *known = &thread->cursors[access].like->strides[dimension];
    const int64_t stride = thread->loop->accesses[access].strides[dimension];
    if (!known->kind) *known = stride == 1 ? wk_integer(1) : parameter(thread, stride);
    return *known;
}

static wk_term advance(const wk_thread *thread, int access, const wk_axes *axes, const wk_point *point,
                       wk_term offset) {
    for (int a = 0; a < axes->rank; a++)
        if (thread->loop->accesses[access].strides[axes->dimensions[a]])
            offset = multiply_add(thread, point->coordinates[a],
                                  stride_along(thread, access, axes->dimensions[a]), offset);
    return offset;
}

wk_term wk_thread_index(wk_thread *thread, int access, int step, int lane) {
    const wk_geometry *geometry = thread->geometry;
    wk_cursor *cursor = thread->cursors[access].like;
    if (!cursor->row_offset.kind)
        cursor->row_offset = advance(thread, access, &geometry->kept, &thread->row, (wk_term){0});
    if (!cursor->row_offset.kind)
        cursor->row_offset =
            wk_ptx_get(thread->ptx, wk_kind_of(thread->index), "mov.# =, 0", wk_ptx_type(thread->index));
    wk_term *offset = &cursor->offsets[step];
    if (!offset->kind)
        *offset = advance(thread, access, &geometry->reduced, &thread->steps[step], cursor->row_offset);
    if (!lane) return *offset;
    const wk_axes *fastest = geometry->reduces_fastest ? &geometry->reduced : &geometry->kept;
    return multiply_add(thread, stride_along(thread, access, fastest->dimensions[0]), wk_integer(lane),
                        *offset);
}

wk_term wk_thread_address(wk_thread *thread, int access, wk_term position) {
    wk_term *base = &thread->cursors[access].base;
    if (!base->kind)
        *base = wk_ptx_get(thread->ptx, WK_BITS64, "cvta.to.global.u64 =, $",
                           wk_thread_patched(thread, WK_I64, thread->loop->places[access]));
    return wk_ptx_get(thread->ptx, WK_BITS64, "mad.# =, $, &, $",
                      position.kind == WK_BITS64 ? "lo.s64" : "wide.s32", position,
                      wk_dtype_size(thread->loop->accesses[access].dtype), *base);
}
