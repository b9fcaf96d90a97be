/* The products of a sweep, which have the sums of the direct method. A task multiplies all gates of a few
 * units and then finishes them, so threads meet once a stage, and each reads the same part of the weight in
 * every turn.
 *
 * Odd steps take the panels in reverse, to start with those still in L2. With enough sequences, each thread
 * instead runs all steps of its own, and none waits. A weight that was not packed ahead is packed once,
 * unless there are at most three steps. */
#include "kernels/gemm/isa/tiles.h"
#include "kernels/recurrent/isa/sweep.h"
#include <math.h>

enum {
    FEWEST_PACKED_STEPS = 4,        /* with fewer, a weight that was not packed ahead is read as it lies */
    CACHED_FLOATS = L2_FLOATS / 2,  /* of weights, which then stay in L2 from step to step */
    TASK_PRODUCTS = 192 << 10,      /* fewer in a step are not worth another thread */
    WAITING_FLOATS = L2_FLOATS / 8, /* of sums, which wait so that long rows are finished in one pass */
    MOST_TASK_ROWS = 192,           /* their states stay in L2 while the panels pass */
};

/* `strides` are those of a weight with a row for each column of the forward product. */
static wk_product product_of(const wk_recurrence *layer, int64_t gates, int64_t columns, int64_t channels,
                             const int64_t strides[2]) {
    wk_product product = {
        .groups = gates,
        .channels = channels,
        .columns = columns,
        .images = 1,
        .y = wk_pointwise_axis(1),
        .x = wk_pointwise_axis(layer->batch),
        .weight = {.group = columns * strides[0], .column = strides[0], .channel = strides[1]},
    };
    if (layer->is_gradient) {
        product.groups = 1, product.channels = gates * columns, product.columns = channels;
        product.weight.column = strides[1], product.weight.channel = strides[0];
    }
    product.source.pixel = wk_odd_lines(product.channels), product.source.channel = 1;
    product.result.pixel = wk_odd_lines(product.groups * product.columns);
    product.result.group = product.columns;
    return product;
}

typedef struct {
    wk_product products[2]; /* by stage */
    int stages;
    bool packs;
    int64_t row_parts, column_parts;
    wk_scratch scratch;
    /* Where the arrays of a `sweep` lie in the shared scratch, in floats. */
    int64_t starts, states[2], sums, emitted, later, cell, packed[2];
} recurrence_plan;

/* Threads that take whole sequences never wait for each other, but each reads the whole weight. */
static void divide(recurrence_plan *plan, const wk_recurrence *layer, int threads) {
    const int64_t batch = layer->batch;
    int64_t floats = 0;
    for (int i = 0; i < plan->stages; i++) floats += packed_floats(&plan->products[i]);
    /* Up to three rows, the time goes to reading the weight. */
    const double work = (double)floats * (double)wk_max(batch, 3);
    const int64_t most = wk_min(threads, batch / (floats <= CACHED_FLOATS ? TILE_ROWS / 2 : 4 * TILE_ROWS));
    const int64_t sharing = (int64_t)fmin(threads, work / TASK_PRODUCTS);
    const int64_t apart = (int64_t)fmin((double)most, work * (double)layer->steps / TASK_PRODUCTS);
    const int64_t tasks = wk_max(1, wk_max(apart, sharing));
    plan->column_parts =
        apart >= tasks ? 1 : wk_min(tasks, wk_ceil_div(plan->products[RECALL].columns, TILE_COLUMNS));
    plan->row_parts =
        wk_min(batch, wk_round_up(wk_ceil_div(batch, MOST_TASK_ROWS), tasks / plan->column_parts));
}

static int64_t reserve(wk_scratch *scratch, int64_t floats) {
    int64_t first = wk_round_up((int64_t)scratch->shared, WK_LINE_BYTES) / (int64_t)sizeof(float);
    scratch->shared = sizeof(float) * (size_t)(first + floats);
    return first;
}

static recurrence_plan plan_of(const wk_recurrence *layer, int threads) {
    const int64_t batch = layer->batch, units = layer->units, width = layer->width;
    const int64_t gates = wk_gate_count(layer->cell);
    recurrence_plan plan = {.products = {product_of(layer, gates, units, width, layer->weight_strides),
                                         product_of(layer, 1, width, units, (int64_t[]){units, 1})},
                            .stages = 1 + (layer->cell == WK_PROJECTED_LSTM_CELL),
                            .packs = layer->steps >= FEWEST_PACKED_STEPS || layer->is_ragged};
    divide(&plan, layer, threads);
    wk_scratch *scratch = &plan.scratch;
    for (int i = 0; !plan.packs && i < plan.stages; i++)
        *scratch =
            wk_scratch_max(*scratch, WK_PER_ISA(wk_products).needs(&plan.products[i], threads).scratch);
    const wk_product *recall = &plan.products[RECALL], *projection = &plan.products[PROJECTION];
    plan.starts = reserve(scratch, 2 * (layer->steps + 1));
    for (int i = 0; i < 2; i++) plan.states[i] = reserve(scratch, batch * recall->source.pixel);
    plan.sums = reserve(scratch, batch * (layer->is_gradient ? projection : recall)->result.pixel);
    plan.emitted = reserve(scratch, batch * projection->source.pixel);
    plan.later = reserve(scratch, layer->is_gradient * batch * recall->result.pixel);
    plan.cell = reserve(scratch, batch * wk_odd_lines(units));
    for (int i = 0; plan.packs && i < plan.stages; i++)
        plan.packed[i] = reserve(scratch, packed_floats(&plan.products[i]));
    return plan;
}

/* A weight that is packed ahead ends with a line whose first float is zero if all of it is finite. */
static wk_kernel_needs recurrence_needs(const wk_recurrence *layer, int threads) {
    const recurrence_plan plan = plan_of(layer, threads);
    const wk_product *recall = &plan.products[RECALL];
    return (wk_kernel_needs){plan.scratch, sizeof(float) * (size_t)packed_floats(recall) + WK_LINE_BYTES,
                             (uint64_t)recall->groups};
}

static void pack_recurrence(const wk_recurrence *layer, const float *weight, float *packed, wk_team *team) {
    const wk_product recall = plan_of(layer, 1).products[RECALL];
    const int64_t floats = packed_floats(&recall);
    wk_pack_weight(&recall, BY_TAP, weight, packed, team);
    packed[floats] = !wk_weights_are_finite(
        &(tile_job){.panels = packed, .columns = LANES, .taps = 1, .depth = floats / LANES});
}

typedef struct {
    sweep sweep;
    recurrence_plan plan;
    const float *packed[2]; /* NULL where a weight is read as it lies */
    bool starts_from_zero;  /* the first recall is known to give zeros */
    int64_t turn;           /* what the threads work on, if they meet */
    stage stage;
} runner;

static wk_kernel_operands operands_of(const runner *self, int64_t turn, stage which) {
    const sweep *sweep = &self->sweep;
    const bool is_gradient = sweep->layer->is_gradient;
    if (which == RECALL)
        return (wk_kernel_operands){sweep->states[turn % 2].first, sweep->arrays->weight,
                                    self->packed[RECALL],
                                    .result = (is_gradient ? sweep->later : sweep->sums).first};
    return (wk_kernel_operands){sweep->emitted.first, sweep->arrays->projection, self->packed[PROJECTION],
                                .result = (is_gradient ? sweep->sums : sweep->states[(turn + 1) % 2]).first};
}

/* How many sequences a stage multiplies. */
static int64_t product_size(const runner *self, int64_t turn, stage which) {
    if (which == RECALL && turn == 0 && self->starts_from_zero) return 0;
    return turn_size(&self->sweep, turn - (which == RECALL && self->sweep.layer->is_gradient));
}

/* The first slice of one panel. */
static weight_block panel_at(const wk_product *product, int64_t group, int64_t column) {
    return (weight_block){group, 0, slice_channels(product), column,
                          wk_min(TILE_COLUMNS, product->columns - column)};
}

/* What is fetched under the products: the next weights if they do not stay cached, or else the turn's rows.
 */
typedef struct {
    bool fetches_weights;
    const sweep *sweep;          /* NULL if the rows are not worth it */
    int64_t turn, stream, steps; /* the next stream, and the tiles' steps that each may take */
    range sequences;
    prefetcher rows;
} lookahead;

static prefetcher rows_ahead(lookahead *self) {
    while (self->sweep && self->stream < STREAMS && self->rows.runs <= 1 &&
           self->rows.next >= self->rows.end) {
        self->rows = wk_turn_prefetcher(self->sweep, self->turn, self->sequences, self->stream++);
        pace(&self->rows, self->steps);
    }
    return self->rows;
}

/* One panel in all groups and slices. The panel at `next_column`, unless that is negative, is fetched last.
 */
static void multiply_panel(const wk_product *product, const wk_kernel_operands *operands, range rows,
                           int64_t column, int64_t next_column, lookahead *ahead) {
    for (weight_block block = panel_at(product, 0, column), next; block.group < product->groups;
         block = next) {
        next = block;
        next.channel += block.channels;
        next.channels = wk_min(block.channels, product->channels - next.channel);
        if (!next.channels) next = panel_at(product, block.group + 1, column);
        tile_job job = block_job(product, &block, wk_fetch_block(product, BY_TAP, operands, &block, NULL),
                                 operands->result, NULL);
        job.ahead = rows_ahead(ahead);
        if (ahead->fetches_weights && (next.group < product->groups || next_column >= 0)) {
            const weight_block later =
                next.group < product->groups ? next : panel_at(product, 0, next_column);
            job.ahead = wk_block_prefetcher(product, operands, &later);
            pace(&job.ahead, tile_steps(rows.end - rows.first, block.channels * block.columns));
        }
        job.first += rows.first * product->result.pixel;
        row_matrix source = {operands->first + rows.first * product->source.pixel + block.channel,
                             product->source.pixel, product->result.pixel};
        wk_multiply_rows(&job, &source, rows.end - rows.first);
        if (ahead->sweep) ahead->rows = job.ahead;
    }
}

/* Odd turns take the panels in reverse, and so begin with those that are still cached. */
static void run_part(const runner *self, int64_t turn, stage which, range sequences, int64_t column_part) {
    const recurrence_plan *plan = &self->plan;
    const wk_product *product = &plan->products[which];
    const wk_kernel_operands operands = operands_of(self, turn, which);
    const range rows = {sequences.first, wk_min(sequences.end, product_size(self, turn, which))};
    const range columns =
        part_of((division){product->columns, TILE_COLUMNS, plan->column_parts}, column_part);
    const int64_t panels = wk_ceil_div(columns.end - columns.first, TILE_COLUMNS);
    const int64_t stride = turn % 2 ? -TILE_COLUMNS : TILE_COLUMNS;
    const bool stays_cached = packed_floats(product) / plan->column_parts <= CACHED_FLOATS;
    /* Under one tile of rows, prefetches only slow the stream of weights. */
    lookahead ahead = {.fetches_weights = rows.end - rows.first > TILE_ROWS && !stays_cached,
                       .sweep =
                           stays_cached && plan->column_parts == 1 && which == RECALL ? &self->sweep : NULL,
                       .turn = turn,
                       .steps = tile_steps(rows.end - rows.first, packed_floats(product)) / STREAMS,
                       .sequences = sequences};
    const bool fetches_inputs = ahead.fetches_weights && which == RECALL && !self->sweep.layer->is_gradient;
    const int64_t panel_sums = wk_max(sequences.end - sequences.first, 1) * product->groups * TILE_COLUMNS;
    int64_t column = columns.first + turn % 2 * (panels - 1) * TILE_COLUMNS;
    for (int64_t left = panels, first = column, sums = 0; left > 0; left--, column += stride) {
        if (fetches_inputs)
            wk_prefetch_inputs(&self->sweep, turn, rows,
                               (range){column, wk_min(column + TILE_COLUMNS, columns.end)});
        if (operands.packed && rows.end > rows.first)
            multiply_panel(product, &operands, rows, column, left > 1 ? column + stride : -1, &ahead);
        if (left > 1 && (sums += panel_sums) < WAITING_FLOATS) continue;
        const range done = {wk_min(first, column), wk_min(wk_max(first, column) + TILE_COLUMNS, columns.end)};
        wk_finish_stage(&self->sweep, turn, which, sequences, done);
        first = column + stride, sums = 0;
    }
}

static int64_t turn_count(const wk_recurrence *layer) { return layer->steps + layer->is_gradient; }

static void stage_task(void *context, int64_t task, int worker) {
    (void)worker;
    const runner *self = context;
    const recurrence_plan *plan = &self->plan;
    const int64_t size =
        wk_max(turn_size(&self->sweep, self->turn), product_size(self, self->turn, self->stage));
    run_part(self, self->turn, self->stage,
             part_of((division){size, 1, plan->row_parts}, task / plan->column_parts),
             task % plan->column_parts);
}

static void run_stage_by_stage(runner *self, const wk_workspace *workspace) {
    const recurrence_plan *plan = &self->plan;
    for (self->turn = 0; self->turn < turn_count(self->sweep.layer); self->turn++) {
        for (self->stage = RECALL; (int)self->stage < plan->stages; self->stage++) {
            const wk_kernel_operands operands = operands_of(self, self->turn, self->stage);
            if (!operands.packed && product_size(self, self->turn, self->stage))
                WK_PER_ISA(wk_products).run(1, &plan->products[self->stage], &operands, workspace);
            wk_parallel(workspace->team, plan->row_parts * plan->column_parts, stage_task, self);
        }
    }
}

/* The first sequence of a part. The parts have equally many rows, and so the first, whose sequences are the
 * longest, has the fewest sequences. */
static int64_t first_sequence(const runner *self, int64_t part) {
    const wk_recurrence *layer = self->sweep.layer;
    const int64_t *starts = self->sweep.starts, parts = self->plan.row_parts;
    if (!layer->is_ragged || part == parts) return layer->batch * part / parts;
    int64_t sequence = 0, length = layer->steps;
    for (int64_t rows = 0; rows < starts[layer->steps] / parts * part; sequence++, rows += length)
        while (starts[length] - starts[length - 1] <= sequence) length--;
    return sequence;
}

static void all_turns_task(void *context, int64_t task, int worker) {
    (void)worker;
    const runner *self = context;
    const range sequences = {first_sequence(self, task), first_sequence(self, task + 1)};
    for (int64_t turn = 0; turn < turn_count(self->sweep.layer); turn++)
        for (stage which = RECALL; (int)which < self->plan.stages; which++)
            run_part(self, turn, which, sequences, 0);
}

static sweep sweep_in(float *shared, const recurrence_plan *plan, const wk_recurrence *layer,
                      const wk_recurrence_arrays *arrays) {
    const wk_product *recall = &plan->products[RECALL], *projection = &plan->products[PROJECTION];
    return (sweep){
        .layer = layer,
        .arrays = arrays,
        .starts = (int64_t *)(shared + plan->starts),
        .states = {{shared + plan->states[0], recall->source.pixel},
                   {shared + plan->states[1], recall->source.pixel}},
        .sums = {shared + plan->sums, (layer->is_gradient ? projection : recall)->result.pixel},
        .emitted = {shared + plan->emitted, projection->source.pixel},
        .later = {shared + plan->later, recall->result.pixel},
        .cell = {shared + plan->cell, wk_odd_lines(layer->units)},
    };
}

/* Most layers are given no first state. Zeros times finite weights sum to +0. */
static void skip_first_recall_of_zeros(runner *self) {
    const wk_recurrence *layer = self->sweep.layer;
    const wk_recurrence_arrays *arrays = self->sweep.arrays;
    if (layer->is_gradient || !arrays->packed || arrays->packed[packed_floats(&self->plan.products[RECALL])])
        return;
    for (int64_t i = 0; i < layer->batch * layer->width; i++)
        if (arrays->hidden[i] != 0) return;
    memset(self->sweep.sums.first, 0, sizeof(float) * (size_t)(layer->batch * self->sweep.sums.stride));
    self->starts_from_zero = true;
}

static void run_recurrence(const wk_recurrence *layer, const wk_recurrence_arrays *arrays,
                           const wk_workspace *workspace) {
    float *shared = (float *)workspace->shared;
    runner self = {.plan = plan_of(layer, workspace->target.threads), .packed = {arrays->packed}};
    const recurrence_plan *plan = &self.plan;
    self.sweep = sweep_in(shared, plan, layer, arrays);
    for (int i = 0; plan->packs && i < plan->stages; i++) {
        if (self.packed[i]) continue;
        wk_pack_weight(&plan->products[i], BY_TAP, i == RECALL ? arrays->weight : arrays->projection,
                       shared + plan->packed[i], workspace->team);
        self.packed[i] = shared + plan->packed[i];
    }
    wk_start_sweep(&self.sweep);
    skip_first_recall_of_zeros(&self);
    if (plan->packs && plan->column_parts == 1)
        wk_parallel(workspace->team, plan->row_parts, all_turns_task, &self);
    else
        run_stage_by_stage(&self, workspace);
    wk_end_sweep(&self.sweep);
}

const wk_recurrence_kernel WK_PER_ISA(wk_recurrences) = {recurrence_needs, pack_recurrence, run_recurrence};
