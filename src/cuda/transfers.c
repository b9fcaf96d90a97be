/* Loads, stores and atomics. A vector moves in pieces of up to 16 bytes where its addresses allow that. */
#include "base/numbers.h"
#include "cuda/ops.h"
#include "cuda/thread.h"
#include "kernels/index/indexing.h"

/* How a vector of one access is cut. */
typedef struct {
    int lanes, size;
    bool is_contiguous;
    int piece;           /* elements that one instruction moves */
    int registers, each; /* that they take, and how many are in each */
    const char *type;
} cut;

static bool starts_at_multiples(const wk_thread *thread, int access, int bytes) {
    const wk_cuda_place *place = &thread->loop->places[access];
    const wk_access *array = &thread->loop->accesses[access];
    bool is_aligned = place->is_aligned && place->offset % bytes == 0;
    for (int d = 0; d < thread->loop->shape.rank; d++)
        is_aligned &= thread->geometry->vector_mask >> d & 1 ||
                      array->strides[d] * wk_dtype_size(array->dtype) % bytes == 0;
    return is_aligned;
}

static cut cut_of(const wk_thread *thread, int access) {
    const wk_geometry *geometry = thread->geometry;
    const wk_access *array = &thread->loop->accesses[access];
    const int fastest = (geometry->reduces_fastest ? &geometry->reduced : &geometry->kept)->dimensions[0];
    const int size = wk_dtype_size(array->dtype);
    const int lanes = wk_cuda_moves_along(thread->loop, access) & geometry->vector_mask ? geometry->width : 1;
    const bool is_contiguous = array->strides[fastest] == 1;
    int piece = is_contiguous ? (int)wk_min(lanes, WK_CUDA_ALIGNMENT / size) : 1;
    while (piece > 1 && !starts_at_multiples(thread, access, piece * size)) piece /= 2;
    const int each = (int)wk_min(piece, wk_max(4 / size, 1));
    const char *type = each == 1 ? wk_ptx_type(array->dtype) : each * size == 2 ? "u16" : "b32";
    return (cut){lanes, size, is_contiguous, piece, piece / each, each, type};
}

static void load_registers(wk_ptx *ptx, const cut *how, wk_term guard, wk_term address, int offset,
                           wk_term *registers) {
    const wk_term_kind kind = how->size == 8 ? WK_BITS64 : WK_BITS32;
    for (int i = 0; i < how->registers; i++)
        registers[i] =
            guard.kind ? wk_ptx_get(ptx, kind, "mov.# =, 0", wk_bits_type(kind)) : wk_ptx_register(ptx, kind);
    const wk_ptx_vector vector = wk_ptx_vector_of(registers, how->registers);
    wk_ptx_do(ptx, "?ld.global#.# #, [$+&]", guard, vector.suffix, how->type, vector.text, address, offset);
}

static wk_term from_memory(wk_term x, wk_dtype dtype) {
    return dtype == WK_BOOL ? wk_ptx_cast(x, WK_U8, dtype) : x;
}
static wk_term for_memory(wk_term x, wk_dtype dtype) {
    return dtype == WK_BOOL ? wk_ptx_cast(x, dtype, WK_I32) : x;
}

/* Its value, if the access is to an input on the host. */
static wk_term from_host(wk_thread *thread, int access) {
    if (thread->loop->places[access].region != WK_IN_HOST_INPUT) return (wk_term){0};
    wk_term *value = &thread->cursors[access].base;
    if (!value->kind)
        *value =
            wk_thread_patched(thread, thread->loop->accesses[access].dtype, thread->loop->places[access]);
    return *value;
}

void wk_thread_load(wk_thread *thread, int access, int step, wk_term guard, wk_term *lanes) {
    if ((*lanes = from_host(thread, access)).kind) return;
    const wk_dtype dtype = thread->loop->accesses[access].dtype;
    const cut how = cut_of(thread, access);
    const int bits = 8 * how.size;
    wk_term address = {0}, registers[4];
    for (int first = 0; first < how.lanes; first += how.piece) {
        if (!first || !how.is_contiguous)
            address = wk_thread_address(thread, access, wk_thread_index(thread, access, step, first));
        load_registers(thread->ptx, &how, guard, address, how.is_contiguous ? first * how.size : 0,
                       registers);
        for (int i = 0; i < how.piece; i++) {
            wk_term element = registers[i / how.each];
            if (how.each > 1)
                element = wk_ptx_get(thread->ptx, WK_BITS32, "bfe.#32 =, $, &, &",
                                     dtype == WK_I8 || dtype == WK_I16 ? "s" : "u", element,
                                     i % how.each * bits, bits);
            lanes[first + i] = from_memory(element, dtype);
        }
    }
}

void wk_thread_store(wk_thread *thread, int access, int step, wk_term guard, const wk_term *lanes) {
    const wk_geometry *geometry = thread->geometry;
    const cut how = cut_of(thread, access);
    const int bits = 8 * how.size;
    wk_term address = {0}, registers[4], part = {0};
    if (geometry->parts > 1 && !(wk_cuda_moves_along(thread->loop, access) & geometry->reduced.mask))
        part = wk_ptx_get(thread->ptx, WK_BITS64, "mul.wide.u32 =, $, $",
                          wk_ptx_get(thread->ptx, WK_BITS32, "mov.u32 =, %ctaid.y"),
                          wk_ptx_parameter(thread->ptx, WK_I32, (uint64_t)(geometry->rows * how.size)));
    for (int first = 0; first < how.lanes; first += how.piece) {
        if (!first || !how.is_contiguous) {
            address = wk_thread_address(thread, access, wk_thread_index(thread, access, step, first));
            if (part.kind) address = wk_ptx_apply(WK_OP_add, WK_I64, (wk_term[]){address, part});
        }
        for (int i = 0; i < how.piece; i++) {
            const wk_term element = for_memory(lanes[first + i], thread->loop->accesses[access].dtype);
            wk_term *packed = &registers[i / how.each];
            *packed = i % how.each == 0 ? element
                                        : wk_ptx_get(thread->ptx, WK_BITS32, "bfi.b32 =, $, $, &, &", element,
                                                     *packed, i % how.each * bits, bits);
        }
        const wk_ptx_vector vector = wk_ptx_vector_of(registers, how.registers);
        wk_ptx_do(thread->ptx, "?st.global#.# [$+&], #", guard, vector.suffix, how.type, address,
                  how.is_contiguous ? first * how.size : 0, vector.text);
    }
}

wk_term wk_thread_gather(wk_thread *thread, const wk_instruction *gather, wk_term guard, wk_term position) {
    wk_term element = from_host(thread, gather->access);
    if (element.kind) return element;
    const bool is_wide = position.kind == WK_BITS64;
    wk_term *last = &thread->cursors[gather->access].last;
    if (!last->kind)
        *last = wk_ptx_parameter(thread->ptx, is_wide ? WK_I64 : WK_I32, (uint64_t)gather->immediate);
    position =
        wk_ptx_get(thread->ptx, position.kind, "min.# =, $, $", is_wide ? "u64" : "u32", position, *last);
    const cut how = cut_of(thread, gather->access);
    load_registers(thread->ptx, &how, guard, wk_thread_address(thread, gather->access, position), 0,
                   &element);
    return from_memory(element, gather->dtype);
}

static void compare_and_swap(wk_op op, wk_dtype dtype, wk_term condition, wk_term address, wk_term value) {
    wk_ptx *ptx = value.ptx;
    const char *bits = wk_bits_type(value.kind);
    const int done = wk_ptx_reserve_label(ptx);
    wk_ptx_do(ptx, "@!$ bra L&", condition, done);
    const wk_term entry = wk_ptx_get(ptx, value.kind, "ld.volatile.global.# =, [$]", bits, address);
    const int again = wk_ptx_label(ptx);
    const wk_term found = wk_ptx_get(ptx, value.kind, "atom.global.cas.# =, [$], $, $", bits, address, entry,
                                     wk_ptx_apply(op, dtype, (wk_term[]){entry, value}));
    const wk_term has_lost = wk_ptx_get(ptx, WK_PREDICATE, "setp.ne.# =, $, $", bits, found, entry);
    wk_ptx_do(ptx, "mov.# $, $", bits, entry, found);
    wk_ptx_do(ptx, "?bra L&", has_lost, again);
    wk_ptx_place_label(ptx, done);
}

void wk_thread_scatter(wk_thread *thread, const wk_instruction *scatter, const wk_term *operands) {
    const wk_dtype dtype = scatter->dtype;
    const wk_combination combination = (wk_combination)scatter->immediate;
    const wk_term value = operands[0], address = wk_thread_address(thread, scatter->access, operands[1]);
    const bool is_float = wk_dtype_is_float(dtype), is_larger = combination == WK_KEEP_LARGER;
    const char *type = wk_ptx_type(dtype);
    if (combination == WK_REPLACE || dtype == WK_BOOL) {
        const wk_term condition = combination == WK_REPLACE ? operands[2] : wk_both(operands[2], value);
        wk_ptx_do(thread->ptx, "?st.global.# [$], $", condition, type, address, for_memory(value, dtype));
    } else if (combination == WK_MULTIPLY_BY || (is_float && combination != WK_ADD_TO)) {
        const wk_op op = combination == WK_MULTIPLY_BY ? WK_OP_mul
                         : is_larger                   ? WK_OP_maximum
                                                       : WK_OP_minimum;
        compare_and_swap(op, dtype, operands[2], address, value);
    } else {
        const bool adds = combination == WK_ADD_TO;
        wk_ptx_do(thread->ptx, "?red.global.#.# [$], $", operands[2],
                  adds        ? "add"
                  : is_larger ? "max"
                              : "min",
                  adds && dtype == WK_I64 ? "u64" : type, address, value);
    }
}
