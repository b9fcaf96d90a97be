/* Shares a loop among threads, so that neighbours in a warp touch neighbours in memory. */
#include "base/numbers.h"
#include "cuda/kernel.h"

enum { BLOCK = 256, LARGEST_BLOCK = 512 };
/* About what keeps a large GPU's memory busy. A row is split if its kernel has under a quarter of that. */
enum { ENOUGH_BLOCKS = 1024 };
/* In instructions, for all the elements that a thread takes at a time. It bounds the driver's time. */
enum { LONGEST_BODY = 4096 };

static bool is_streamed(const wk_instruction *instruction) {
    return instruction->op == WK_OP_input || instruction->op == WK_OP_update;
}

/* The strides of the largest array, which decide the order of the dimensions. A store wins a tie. */
static const int64_t *leading_strides(const wk_cuda_loop *loop) {
    static const int64_t none[WK_MAX_RANK];
    const int64_t *best = none;
    int64_t most = 0;
    for (const wk_instruction *it = loop->instructions; it < loop->instructions + loop->instruction_count;
         it++) {
        if (!is_streamed(it)) continue;
        const int64_t *strides = loop->accesses[it->access].strides;
        int64_t count = 1;
        for (int d = 0; d < loop->shape.rank; d++) count *= strides[d] ? loop->shape.sizes[d] : 1;
        if (count > most || (count == most && it->op == WK_OP_update)) best = strides, most = count;
    }
    return best;
}

static bool continues(const wk_cuda_loop *loop, const wk_axes *axes, int d) {
    const int last = axes->rank - 1;
    for (int i = 0; last >= 0 && i < loop->access_count; i++) {
        const int64_t *strides = loop->accesses[i].strides;
        if (strides[d] != strides[axes->dimensions[last]] * axes->sizes[last]) return false;
    }
    return last >= 0;
}

static void find_axes(const wk_cuda_loop *loop, wk_geometry *geometry) {
    const int64_t *leading = leading_strides(loop);
    unsigned left = 0;
    for (int d = 0; d < loop->shape.rank; d++) left |= (unsigned)(loop->shape.sizes[d] > 1) << d;
    geometry->kept.count = geometry->reduced.count = 1;
    for (const wk_axes *fastest = NULL; left;) {
        int next = -1;
        for (int d = loop->shape.rank; d-- > 0;) /* As unsigned numbers less one, strides of 0 come last. */
            if (left >> d & 1 &&
                (next < 0 || (uint64_t)wk_abs(leading[d]) - 1 < (uint64_t)wk_abs(leading[next]) - 1))
                next = d;
        left ^= 1u << next;
        wk_axes *axes = loop->reduced >> next & 1 ? &geometry->reduced : &geometry->kept;
        if (!fastest) fastest = axes, geometry->reduces_fastest = axes == &geometry->reduced;
        if (!continues(loop, axes, next)) axes->dimensions[axes->rank] = next, axes->sizes[axes->rank++] = 1;
        axes->sizes[axes->rank - 1] *= loop->shape.sizes[next];
        axes->count *= loop->shape.sizes[next];
        axes->mask |= 1u << next;
        if (axes == fastest && axes->rank == 1) geometry->vector_mask |= 1u << next;
    }
}

/* How many elements a thread may take at a time. */
static int most_elements(const wk_cuda_loop *loop) {
    int64_t length = 0;
    for (const wk_instruction *it = loop->instructions; it < loop->instructions + loop->instruction_count;
         it++) {
        if (it->op == WK_OP_scatter) return 1; /* A warp's atomics should be neighbours. */
        const bool is_costly = wk_ops[it->op].flags & WK_COSTLY;
        length += !is_costly ? 3 : it->dtype == WK_F32 && it->op != WK_OP_pow ? 60 : 200;
    }
    return (int)wk_max(LONGEST_BODY / wk_max(length, 1), 1);
}

/* The narrowest array that is contiguous gets the widest load. */
static int choose_width(const wk_cuda_loop *loop, const wk_axes *axes, int most) {
    int width = 1;
    for (const wk_instruction *it = loop->instructions; it < loop->instructions + loop->instruction_count;
         it++)
        if (axes->rank && is_streamed(it) && loop->accesses[it->access].strides[axes->dimensions[0]] == 1)
            width = (int)wk_max(width, wk_min(WK_CUDA_ALIGNMENT / wk_dtype_size(it->dtype), WK_WIDEST));
    while (width > most || axes->sizes[0] % width) width /= 2;
    return width;
}

/* The least power of two from `number` on, or `most`. */
static int power_of_two(int64_t number, int most) {
    int power = 1;
    while (power < number && power < most) power *= 2;
    return power;
}

static int choose_row_threads(const wk_geometry *geometry, int most_steps) {
    const int64_t length = geometry->reduced.count, rows = geometry->kept.count;
    if (geometry->reduces_fastest)
        return power_of_two(wk_max(wk_ceil_div(length, most_steps), wk_min(length, WK_WARP)), LARGEST_BLOCK);
    const int64_t wanted = wk_ceil_div((int64_t)ENOUGH_BLOCKS * BLOCK, rows);
    return power_of_two(wk_min(wanted, wk_ceil_div(length, most_steps)), BLOCK / power_of_two(rows, WK_WARP));
}

static bool needs_wide_positions(const wk_cuda_loop *loop) {
    enum { LARGEST_NARROW = 1 << 30 };
    bool is_wide = wk_shape_count(&loop->shape) > LARGEST_NARROW;
    for (int i = 0; i < loop->access_count; i++) {
        double reach = 0;
        for (int d = 0; d < loop->shape.rank; d++)
            reach +=
                __builtin_fabs((double)loop->accesses[i].strides[d]) * (double)(loop->shape.sizes[d] - 1);
        is_wide |= reach > LARGEST_NARROW;
    }
    return is_wide;
}

wk_geometry wk_cuda_geometry(const wk_cuda_loop *loop, bool may_split) {
    wk_geometry geometry = {.parts = 1, .is_wide = needs_wide_positions(loop)};
    find_axes(loop, &geometry);
    geometry.rows = geometry.kept.count;
    wk_axes *fastest = geometry.reduces_fastest ? &geometry.reduced : &geometry.kept;
    const int most = most_elements(loop);
    geometry.width = choose_width(loop, fastest, most);
    fastest->sizes[0] /= geometry.width;
    fastest->count /= geometry.width;

    const int64_t length = geometry.reduced.count;
    const int most_steps = (int)wk_min(most / geometry.width, WK_MOST_STEPS);
    geometry.row_threads = choose_row_threads(&geometry, most_steps);
    geometry.block_threads = (int)wk_max(geometry.row_threads, BLOCK);
    geometry.blocks = wk_ceil_div(geometry.kept.count, geometry.block_threads / geometry.row_threads);
    geometry.steps = (int)wk_min(wk_ceil_div(length, geometry.row_threads), most_steps);
    const int64_t rounds = wk_ceil_div(length, (int64_t)geometry.row_threads * geometry.steps);
    geometry.is_resident = rounds == 1;
    if (may_split && 4 * geometry.blocks < ENOUGH_BLOCKS)
        geometry.parts = (int)wk_max(wk_min(ENOUGH_BLOCKS / geometry.blocks, rounds / 2), 1);
    return geometry;
}
