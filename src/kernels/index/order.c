/* Each line becomes a list of items in a worker's scratch, with keys whose unsigned order is the wanted one.
 *
 * NaN is largest, and the zeros are equal. A stable sort is a radix sort on the bytes that vary, or counts
 * for short lines. Other sorts of up to 2,048 elements try that first, and keep its result if there is no
 * tie. Scratch is 16 bytes an element, or 32 for a sort. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "kernels/index/along.h"
#include "kernels/index/ranking.h"
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* PyTorch takes the top k with a heap if a line has this many elements for each. */
enum { LENGTH_FOR_HEAP = 64, BATCH = 256, GROUP = 16, LONGEST_WITHOUT_TIES = 2048 };

typedef struct {
    const wk_along *along;
    const wk_order *order;
    const char *operand;
    int64_t *positions;
    const wk_workspace *workspace;
} ordering;

INLINE uint64_t float_key(uint64_t bits, uint64_t sign, uint64_t infinity) {
    uint64_t magnitude = bits & (sign - 1), negates = -(uint64_t)(bits >= sign);
    return magnitude > infinity ? sign + infinity + 1 : sign + ((magnitude ^ negates) - negates);
}

INLINE uint64_t key_of(wk_dtype dtype, const char *element) {
    uint32_t narrow;
    uint64_t wide;
    if (wk_dtype_size(dtype) == 4) {
        memcpy(&narrow, element, sizeof narrow);
        return dtype == WK_I32 ? narrow ^ 0x80000000u : float_key(narrow, 0x80000000u, 0x7f800000u);
    }
    memcpy(&wide, element, sizeof wide);
    const uint64_t sign = UINT64_C(1) << 63;
    return dtype == WK_I64 ? wide ^ sign : float_key(wide, sign, UINT64_C(0x7ff) << 52);
}

static bool is_nan(wk_dtype dtype, uint64_t ascending_key) {
    return dtype == WK_F32 ? ascending_key > 0xff800000u
                           : dtype == WK_F64 && ascending_key > UINT64_C(0xfff) << 52;
}

/* Loads those of `count` elements whose keys are at most `bound`, and returns how many they are. */
INLINE int64_t load_as(wk_dtype dtype, const ordering *job, const char *line, int64_t first, int64_t count,
                       uint64_t bound, wk_ranked *items) {
    const int64_t step = job->along->inner * wk_dtype_size(dtype);
    const uint64_t flips = -(uint64_t)job->order->descends;
    wk_ranked *next = items;
    for (int64_t i = first; i < first + count; i++) {
        uint64_t key = key_of(dtype, line + i * step) ^ flips;
        if (key <= bound) *next++ = (wk_ranked){key, i};
    }
    return next - items;
}

static int64_t load_below(const ordering *job, const char *line, int64_t first, int64_t count, uint64_t bound,
                          wk_ranked *items) {
    switch (job->along->dtype) {
    case WK_F32: return load_as(WK_F32, job, line, first, count, bound, items);
    case WK_F64: return load_as(WK_F64, job, line, first, count, bound, items);
    case WK_I32: return load_as(WK_I32, job, line, first, count, bound, items);
    default: return load_as(WK_I64, job, line, first, count, bound, items);
    }
}

static void load(const ordering *job, const char *line, int64_t count, wk_ranked *items) {
    load_below(job, line, 0, count, UINT64_MAX, items);
}

static bool uses_heap(const wk_along *along, const wk_order *order) {
    return order->kind == WK_ORDER_TOP && along->result_length * LENGTH_FOR_HEAP <= along->length;
}

/* Skips whole groups of dense floats of which none comes before `bound`, as nearly all of a long line's are.
 */
static int64_t skip_floats(const float *line, int64_t first, int64_t length, float bound, bool descends) {
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    typedef uint64_t halves __attribute__((vector_size(16)));
    const float sign = descends ? -1 : 1;
    for (bound *= sign; first + GROUP <= length; first += GROUP) {
        halves stay = {UINT64_MAX, UINT64_MAX};
        _Pragma("GCC unroll 4") for (int i = 0; i < GROUP; i += 4) stay &=
            (halves)(*(const quad *)(line + first + i) * sign >= bound);
        if (~(stay[0] & stay[1])) break;
    }
    return first;
}

static const wk_ranked *top_by_heap(const ordering *job, const char *line, wk_ranked *heap) {
    const int64_t size = job->along->result_length, length = job->along->length;
    const bool skips = job->along->dtype == WK_F32 && job->along->inner == 1;
    const float *floats = (const float *)line;
    load(job, line, size, heap);
    wk_heap_make(heap, size);
    for (int64_t first = size, count; first < length; first += count) {
        if (skips) first = skip_floats(floats, first, length, floats[heap[0].position], job->order->descends);
        count = wk_min(wk_min(first, skips ? GROUP : BATCH), length - first);
        wk_heap_offer(heap, size, heap + size, load_below(job, line, first, count, heap[0].key, heap + size));
    }
    wk_heap_sort(heap, size);
    return heap;
}

/* Without ties every method agrees, and the stable one is the quickest. Long lines nearly always have ties.
 */
static const wk_ranked *sorted(const ordering *job, const char *line, wk_ranked *items) {
    const int64_t length = job->along->length;
    if (job->order->is_stable || length <= LONGEST_WITHOUT_TIES) {
        const wk_ranked *result = wk_sort_stably(items, items + length, length);
        bool has_ties = false;
        for (int64_t i = 1; !job->order->is_stable && i < length; i++)
            has_ties |= result[i].key == result[i - 1].key;
        if (!has_ties) return result;
        load(job, line, length, items);
    }
    wk_sort_quickly(items, length);
    return items;
}

/* The lower median, where equal elements rank by position; but the first NaN, unless NaNs are skipped. */
static const wk_ranked *median(const ordering *job, const char *line, wk_ranked *items) {
    int64_t length = job->along->length, numbers = 0;
    for (int64_t i = 0; i < length; i++) {
        if (!is_nan(job->along->dtype, items[i].key))
            numbers++;
        else if (!job->order->skips_nans)
            return &items[i];
    }
    int64_t rank = ((numbers ? numbers : length) - 1) / 2, equals_before = 0;
    wk_select_rank(items, length, rank);
    const uint64_t key = items[rank].key;
    bool is_tied = false;
    for (int64_t i = 0; i < rank; i++) equals_before += items[i].key == key;
    for (int64_t i = rank + 1; i < length; i++) is_tied |= items[i].key == key;
    if (!is_tied && !equals_before) return &items[rank];
    load(job, line, length, items);
    while (items->key != key || equals_before-- > 0) items++;
    return items;
}

/* The last item of the first longest run. No NaN equals another. */
static const wk_ranked *mode(wk_dtype dtype, wk_ranked *items, int64_t length) {
    wk_sort_quickly(items, length);
    int64_t best = 0, longest = 1, run = 1;
    for (int64_t i = 1; i < length && !is_nan(dtype, items[i].key); i++) {
        run = items[i].key == items[i - 1].key ? run + 1 : 1;
        if (run > longest) best = i, longest = run;
    }
    return &items[best];
}

static const wk_ranked *chosen_items(const ordering *job, const char *line, wk_ranked *items) {
    const int64_t length = job->along->length, last = job->along->result_length - 1;
    if (uses_heap(job->along, job->order)) return top_by_heap(job, line, items);
    load(job, line, length, items);
    switch (job->order->kind) {
    case WK_ORDER_SORT: return sorted(job, line, items);
    case WK_ORDER_TOP:
        wk_select_rank(items, length, last);
        if (job->order->sorts) wk_sort_quickly(items, last);
        return items;
    case WK_ORDER_KTH: wk_quickselect(items, length, job->order->rank); return &items[job->order->rank];
    case WK_ORDER_MEDIAN: return median(job, line, items);
    default: return mode(job->along->dtype, items, length);
    }
}

static void order_lines(const void *context, int64_t first, int64_t end, int worker) {
    const ordering *job = context;
    const int64_t inner = job->along->inner, count = job->along->result_length;
    for (int64_t line = first; line < end; line++) {
        int64_t outer = line / inner, column = line % inner;
        int64_t start = (outer * job->along->length * inner + column) * wk_dtype_size(job->along->dtype);
        const wk_ranked *items =
            chosen_items(job, job->operand + start, wk_worker_scratch(job->workspace, worker));
        int64_t *positions = job->positions + outer * count * inner + column;
        for (int64_t i = 0; i < count; i++) positions[i * inner] = items[i].position;
    }
}

static bool is_one_line(const wk_along *along) { return along->outer == 1 && along->inner == 1; }

wk_scratch wk_order_scratch(const wk_along *along, const wk_order *order) {
    int64_t items = uses_heap(along, order)        ? along->result_length + BATCH
                    : order->kind == WK_ORDER_SORT ? 2 * along->length
                                                   : along->length;
    size_t bytes = sizeof(wk_ranked) * (size_t)items;
    return is_one_line(along) ? (wk_scratch){.shared = bytes} : (wk_scratch){.per_worker = bytes};
}

void wk_find_order(const wk_along *along, const wk_order *order, const void *operand, int64_t *positions,
                   const wk_workspace *workspace) {
    wk_workspace alone = {.target = workspace->target, .workers = workspace->shared};
    ordering job = {along, order, operand, positions, is_one_line(along) ? &alone : workspace};
    wk_share_units(job.workspace, along->outer * along->inner, along->length, order_lines, &job);
}
