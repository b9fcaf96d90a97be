/* Products of bytes: those that come so, and floats that may be quantized. A task is some rows by some
 * stripes of columns. If it has all the columns, it quantizes its own rows, and their bytes never leave its
 * cache. Otherwise the threads first quantize the source together. */
#include "kernels/gemm/isa/methods.h"
#include "kernels/int8/isa/byte_tiles.h"
#include "kernels/int8/isa/depthwise_bytes.h"

enum {
    STRIPE_COLUMNS = 64,
    SMALL_WEIGHT_BYTES = L2_FLOATS / 2, /* it stays cached, so that a few rows at a time are enough */
    SMALL_WEIGHT_ROWS = 48,
    FEWEST_OWN_ROWS = 56, /* fewer would not hide the time that a weight takes to arrive */
    SOURCE_BYTES = L2_FLOATS,
    TASK_PRODUCTS = 1 << 20, /* fewer are not worth another task */
    SLAB_BYTES = 1 << 20,    /* so much of a weight that is not packed ahead is packed at a time */
};

static bool suits(const wk_product *product) {
    bool is_forward = product->x.dilation > 0;
    return product->bytes.source || (product->precision == WK_INT8_OPERANDS && is_forward);
}

static int64_t panels_bytes(const wk_product *product, int64_t columns) {
    return wk_ceil_div(columns, PANEL_COLUMNS) * panel_bytes(product);
}

static int64_t slab_columns(const wk_product *product) {
    int64_t stripes = wk_max(1, SLAB_BYTES / panels_bytes(product, STRIPE_COLUMNS));
    return wk_min(product->columns, stripes * STRIPE_COLUMNS);
}

/* A weight that is quantized here is never packed: it has its panels already. */
static int64_t byte_packed_floats(const wk_product *product) {
    if (!product->bytes.source) return 0;
    return packed_groups(product) * panels_bytes(product, product->columns) / (int64_t)sizeof(float);
}

static void pack(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    for (int64_t group = 0; group < packed_groups(product); group++)
        wk_fill_panels((char *)packed + group * panels_bytes(product, product->columns), product,
                       (const char *)weight + group * product->weight.group, 0, product->columns, team);
}

/* The offsets are in the scratch: a worker's if tasks quantize their own rows, and else the shared one. */
typedef struct {
    int64_t row_parts, image_parts;
    bool owns_rows;
    size_t bytes, grids, ranges, buffer, slab;
    wk_scratch scratch;
} byte_plan;

static byte_plan make_plan(const wk_product *product, int threads) {
    const int64_t rows = wk_product_rows(product), depth = depth_of(product);
    const bool is_small = panels_bytes(product, product->columns) <= SMALL_WEIGHT_BYTES;
    int64_t most = is_small ? SMALL_WEIGHT_ROWS : wk_min(MOST_TASK_ROWS, SOURCE_BYTES / product->channels);
    most = wk_max(most / ROW_MULTIPLE, 1) * ROW_MULTIPLE;
    byte_plan plan = {.row_parts = wk_ceil_div(rows, most)};
    const bool splits_rows =
        threads == 1 || rows >= (int64_t)threads * (is_small ? ROW_MULTIPLE : FEWEST_OWN_ROWS);
    if (splits_rows) plan.row_parts = wk_round_up(plan.row_parts, threads);
    const int64_t stripes = wk_ceil_div(product->columns, STRIPE_COLUMNS);
    if (!splits_rows && rows * depth * product->columns >= TASK_PRODUCTS)
        plan.row_parts =
            wk_max(plan.row_parts, wk_min(wk_ceil_div(2 * (int64_t)threads, stripes), rows / ROW_MULTIPLE));
    plan.owns_rows = splits_rows && reads_rows(product);

    size_t *used = plan.owns_rows ? &plan.scratch.per_worker : &plan.scratch.shared;
    if (reads_rows(product)) {
        const int64_t held = plan.owns_rows ? wk_min(rows, most) : rows;
        plan.bytes = wk_reserve(used, held * row_pitch(product));
        plan.grids = wk_reserve(used, held * (int64_t)sizeof(source_grid));
    } else {
        plan.image_parts = wk_min(wk_ceil_div(threads, product->images), product->y.source_size);
        plan.bytes = wk_reserve(used, product->images * padded_size(&product->y) * line_pitch(product));
        plan.grids = wk_reserve(used, product->images * (int64_t)sizeof(source_grid));
        plan.ranges = wk_reserve(used, product->images * plan.image_parts * (int64_t)sizeof(source_range));
    }
    plan.buffer = wk_reserve(&plan.scratch.per_worker, 4 * source_buffer_floats(product));
    if (product->bytes.source)
        plan.slab = wk_reserve(&plan.scratch.shared, panels_bytes(product, slab_columns(product)));
    return plan;
}

static wk_scratch scratch(const wk_product *product, int threads) {
    if (is_quantized_depthwise(product)) return wk_depthwise_bytes_scratch(product, threads);
    return make_plan(product, threads).scratch;
}

/* Ranges of columns that read one source. Their stripes are numbered on from one to the next, up to `ends`.
 */
typedef struct {
    group_source source;
    byte_plan plan;
    const wk_workspace *workspace;
    int count;
    column_range ranges[WK_MOST_PRODUCTS];
    int64_t ends[WK_MOST_PRODUCTS], column_parts;
} byte_call;

static float *buffer_of(const byte_call *call, int worker) {
    return (float *)((char *)wk_worker_scratch(call->workspace, worker) + call->plan.buffer);
}

static void rows_task(void *context, int64_t index, int worker) {
    const byte_call *call = context;
    const wk_product *product = call->source.product;
    char *shared = call->workspace->shared;
    const int64_t first = index * LANES;
    wk_rows_to_bytes((uint8_t *)shared + call->plan.bytes + first * row_pitch(product),
                     (source_grid *)(shared + call->plan.grids) + first, &call->source, first,
                     wk_min(LANES, wk_product_rows(product) - first), buffer_of(call, worker));
}

static void range_task(void *context, int64_t index, int worker) {
    const byte_call *call = context;
    const int64_t parts = call->plan.image_parts, part = index % parts,
                  lines = call->source.product->y.source_size;
    ((source_range *)(call->workspace->shared + call->plan.ranges))[index] =
        wk_range_of_lines(&call->source, index / parts, lines * part / parts, lines * (part + 1) / parts,
                          buffer_of(call, worker));
}

static void lines_task(void *context, int64_t index, int worker) {
    const byte_call *call = context;
    const wk_product *product = call->source.product;
    const int64_t parts = call->plan.image_parts, image = index / parts, part = index % parts,
                  lines = padded_size(&product->y);
    if (parts == 1) range_task(context, index, worker);
    char *shared = call->workspace->shared;
    const source_range *found = (const source_range *)(shared + call->plan.ranges) + image * parts;
    source_range range = {0};
    for (int64_t i = 0; i < parts; i++)
        range = (source_range){(int32_t)wk_max(range.high, found[i].high),
                               (int32_t)wk_max(range.low, found[i].low)};
    source_grid grid = wk_lines_to_bytes(
        (uint8_t *)shared + call->plan.bytes + image * lines * line_pitch(product), &call->source, range,
        image, lines * part / parts, lines * (part + 1) / parts, buffer_of(call, worker));
    if (part == 0) ((source_grid *)(shared + call->plan.grids))[image] = grid;
}

static void quantize_together(byte_call *call) {
    const wk_product *product = call->source.product;
    wk_team *team = call->workspace->team;
    if (reads_rows(product)) {
        if (!call->plan.owns_rows)
            wk_parallel(team, wk_ceil_div(wk_product_rows(product), LANES), rows_task, call);
        return;
    }
    if (call->plan.image_parts > 1)
        wk_parallel(team, product->images * call->plan.image_parts, range_task, call);
    wk_parallel(team, product->images * call->plan.image_parts, lines_task, call);
}

static void list_windows(row_list *list, const wk_product *product, const uint8_t *bytes,
                         const source_grid *grids, int64_t first) {
    const wk_product_axis *down = &product->y, *across = &product->x;
    const int64_t pitch = line_pitch(product), lines = padded_size(down), line = first / across->result_size;
    int64_t image = line / down->result_size, y = line % down->result_size, x = first % across->result_size;
    for (int64_t r = 0; r < list->count; r++) {
        list->sources[r] = bytes + (image * lines + y * down->source_step) * pitch +
                           x * across->source_step * product->channels;
        list->grids[r] = &grids[image];
        if (++x == across->result_size) x = 0, y++;
        if (y == down->result_size) y = 0, image++;
    }
}

/* All but the offsets. */
static void list_sources(row_list *list, const byte_call *call, int64_t first, int worker) {
    const wk_product *product = call->source.product;
    const bool owns_rows = call->plan.owns_rows;
    char *memory = owns_rows ? wk_worker_scratch(call->workspace, worker) : call->workspace->shared;
    uint8_t *bytes = (uint8_t *)memory + call->plan.bytes;
    source_grid *grids = (source_grid *)(memory + call->plan.grids);
    if (owns_rows) wk_rows_to_bytes(bytes, grids, &call->source, first, list->count, buffer_of(call, worker));
    if (reads_rows(product)) {
        for (int64_t r = 0, at = owns_rows ? 0 : first, pitch = row_pitch(product); r < list->count;
             r++, at++) {
            list->sources[r] = bytes + at * pitch, list->grids[r] = &grids[at];
        }
    } else {
        list_windows(list, product, bytes, grids, first);
    }
    for (int64_t r = list->count; r % ROW_MULTIPLE; r++)
        list->sources[r] = list->sources[r - 1], list->grids[r] = list->grids[r - 1];
    int32_t points = 0, outliers = 0;
    for (int64_t r = 0; r < wk_round_up(list->count, ROW_MULTIPLE); r++) {
        const source_grid *grid = list->grids[r];
        list->scales[r] = grid->scale, list->shifts[r] = -(uint32_t)grid->zero_point;
        points |= grid->zero_point, outliers |= grid->outlier_count;
    }
    list->has_shifts = points != 0, list->has_outliers = outliers != 0;
}

static void multiply_task(void *context, int64_t index, int worker) {
    const byte_call *call = context;
    /* Few large parts must be even, while many small ones should hold whole tiles. */
    const int64_t rows = wk_product_rows(call->source.product);
    const int64_t unit = call->plan.row_parts > 2 * call->workspace->target.threads ? ROW_MULTIPLE : 2;
    const int64_t units = wk_ceil_div(rows, unit);
    const int64_t down = index / call->column_parts, across = index % call->column_parts;
    const int64_t first = units * down / call->plan.row_parts * unit;
    row_list list;
    list.count = wk_min(rows, units * (down + 1) / call->plan.row_parts * unit) - first;
    if (list.count <= 0) return;
    list_sources(&list, call, first, worker);
    const int64_t stripes = call->ends[call->count - 1];
    for (int64_t at = stripes * across / call->column_parts,
                 end = stripes * (across + 1) / call->column_parts;
         at < end;) {
        int64_t stripe = at;
        const int which = find_product(call->ends, &stripe);
        const int64_t count = wk_min(end, call->ends[which]) - at;
        column_range range = call->ranges[which];
        range.panels += panels_bytes(range.product, stripe * STRIPE_COLUMNS);
        range.first += stripe * STRIPE_COLUMNS;
        range.end = wk_min(range.end, range.first + count * STRIPE_COLUMNS);
        for (int64_t r = 0; r < wk_round_up(list.count, ROW_MULTIPLE); r++)
            list.offsets[r] = (first + wk_min(r, list.count - 1)) * range.product->result.pixel;
        wk_multiply_bytes(&list, &range, call->workspace->target.isa);
        at += count;
    }
}

static void add_range(byte_call *call, column_range range) {
    int64_t before = call->count ? call->ends[call->count - 1] : 0;
    call->ends[call->count] = before + wk_ceil_div(range.end - range.first, STRIPE_COLUMNS);
    call->ranges[call->count++] = range;
}

static void multiply(byte_call *call) {
    const wk_product *product = call->source.product;
    const int64_t stripes = call->ends[call->count - 1], down = call->plan.row_parts;
    const int64_t threads = call->workspace->target.threads;
    /* With few rows, the weight's bytes take the time. */
    const int64_t worthwhile = wk_max(wk_product_rows(product) / down, 16) * depth_of(product) * stripes *
                               STRIPE_COLUMNS / TASK_PRODUCTS;
    const int64_t wanted = call->plan.owns_rows || threads == 1 ? 1 : wk_ceil_div(8 * threads, down);
    call->column_parts = wk_max(1, wk_min(stripes, wk_min(wanted, worthwhile)));
    wk_parallel(call->workspace->team, down * call->column_parts, multiply_task, call);
    call->count = 0;
}

static bool has_panels(const wk_product *product, const wk_kernel_operands *operands) {
    return operands->packed || !product->bytes.source;
}

/* Each of a GEMM's groups is a weight, while a convolution's share one survey. */
static column_range packed_range(const wk_product *product, const wk_kernel_operands *operands,
                                 int64_t group) {
    const char *weight = (const char *)(operands->packed ? operands->packed : operands->second);
    const int64_t bytes = panels_bytes(product, product->columns), before = survey_bytes(product);
    column_range range = {product, operands, group, 0, product->columns, NULL, NULL};
    if (product->bytes.source) {
        range.panels = weight + group % packed_groups(product) * bytes;
        return range;
    }
    range.panels = weight + before + group * (product->is_gemm ? before + bytes : bytes);
    const channel_survey *survey =
        (const channel_survey *)(product->is_gemm ? range.panels - before : weight);
    if (survey->is_used && reads_rows(product)) range.survey = survey;
    return range;
}

static void multiply_slabs(byte_call *call, const wk_kernel_operands *operands, int64_t group) {
    const wk_product *product = call->source.product;
    const char *weight = (const char *)operands->second + group * product->weight.group;
    char *panels = call->workspace->shared + call->plan.slab;
    quantize_together(call);
    for (int64_t first = 0, end; first < product->columns; first = end) {
        end = wk_min(product->columns, first + slab_columns(product));
        wk_fill_panels(panels, product, weight, first, end, call->workspace->team);
        add_range(call, (column_range){product, operands, group, first, end, panels, NULL});
        multiply(call);
    }
}

/* Whether the product has the same source bytes as another for which this holds. */
static bool can_share(const wk_product *product, const wk_kernel_operands *operands, const wk_product *other,
                      const wk_kernel_operands *others) {
    return has_panels(product, operands) && !packed_range(product, operands, 0).survey &&
           product->groups == 1 && operands->first == others->first && product->channels == other->channels &&
           wk_product_rows(product) == wk_product_rows(other) &&
           !memcmp(&product->source, &other->source, sizeof product->source) &&
           product->bytes.source == other->bytes.source &&
           product->bytes.zero_point == other->bytes.zero_point;
}

static void run_group(int count, const wk_product *products, const wk_kernel_operands *operands,
                      int64_t group, const wk_workspace *workspace) {
    const int64_t size = products->bytes.source ? 1 : (int64_t)sizeof(float);
    byte_call call = {{products, (const char *)operands->first + group * products->source.group * size, NULL},
                      make_plan(products, workspace->target.threads),
                      .workspace = workspace};
    if (!has_panels(products, operands)) {
        multiply_slabs(&call, operands, group);
        return;
    }
    for (int i = 0; i < count; i++) add_range(&call, packed_range(&products[i], &operands[i], group));
    call.source.survey = call.ranges[0].survey;
    quantize_together(&call);
    multiply(&call);
}

static void run(int count, const wk_product *products, const wk_kernel_operands *operands,
                const wk_workspace *workspace) {
    if (is_quantized_depthwise(products)) {
        wk_depthwise_bytes(products, operands, workspace);
        return;
    }
    for (int first = 0, end; first < count; first = end) {
        for (end = first;
             end < count && can_share(&products[end], &operands[end], &products[first], &operands[first]);)
            end++;
        end = (int)wk_max(end, first + 1);
        for (int64_t group = 0; group < products[first].groups; group++)
            run_group(end - first, products + first, operands + first, group, workspace);
    }
}

const product_method wk_byte_method = {suits, byte_packed_floats, pack, scratch, run};
