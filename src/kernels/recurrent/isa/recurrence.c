/* Each step is a product of the hidden state and the weight, with a group for each gate, and has the sums of
 * the direct method. A task multiplies all gates of a few units and then applies the cell to them, so threads
 * meet once a step, and each reads the same part of the weight in every step. */
#include "kernels/gemm/isa/direct_plan.h"
#include "kernels/gemm/isa/tiles.h"
#include "kernels/recurrent/isa/cells.h"

enum {
    FEWEST_PACKED_STEPS = 4,       /* with fewer, a weight that was not packed ahead is read as it lies */
    CACHED_FLOATS = L2_FLOATS / 2, /* of weights, which then stay in L2 from step to step */
    TASK_PRODUCTS = 192 << 10,     /* fewer in a step are not worth another thread */
    MOST_TASK_ROWS = 192,          /* their states stay in L2 while the panels pass */
};

static wk_product product_of(int64_t rows, int64_t groups, int64_t columns, int64_t channels,
                             const int64_t weight_strides[2], int64_t result_stride) {
    return (wk_product){
        .groups = groups,
        .channels = channels,
        .columns = columns,
        .images = 1,
        .y = wk_pointwise_axis(1),
        .x = wk_pointwise_axis(rows),
        .source = {.pixel = channels, .channel = 1},
        .weight = {.group = columns * weight_strides[0],
                   .column = weight_strides[0],
                   .channel = weight_strides[1]},
        .result = {.group = columns, .pixel = result_stride},
    };
}

typedef struct {
    wk_product recall, projection; /* the second has no columns if the layer has none */
    division rows;
    int64_t column_parts;
    wk_scratch scratch;
    /* Where the arrays of a `sweep` lie in the shared scratch, in floats. */
    int64_t recalled, cell, emitted, states, packed, packed_projection;
} recurrence_plan;

/* Threads that take whole rows never wait for each other, but each reads the whole weight. */
static void divide(recurrence_plan *plan, int64_t batch, int threads) {
    const int64_t floats = packed_floats(&plan->recall) + packed_floats(&plan->projection);
    /* Up to three rows, the time goes to reading the weight. */
    const double worth = (double)floats * (double)wk_max(batch, 3) / TASK_PRODUCTS;
    const int64_t tasks = worth < threads ? wk_max(1, (int64_t)worth) : threads;
    const bool by_rows = batch >= tasks * (floats <= CACHED_FLOATS ? TILE_ROWS / 2 : 4 * TILE_ROWS);
    plan->column_parts = by_rows ? 1 : wk_min(tasks, wk_ceil_div(plan->recall.columns, TILE_COLUMNS));
    const int64_t parts = wk_round_up(wk_ceil_div(batch, MOST_TASK_ROWS), tasks / plan->column_parts);
    plan->rows = (division){batch, 1, wk_min(batch, parts)};
}

static int64_t reserve(wk_scratch *scratch, int64_t floats) {
    int64_t first = wk_round_up((int64_t)scratch->shared, WK_LINE_BYTES) / (int64_t)sizeof(float);
    scratch->shared = sizeof(float) * (size_t)(first + floats);
    return first;
}

static recurrence_plan plan_of(const wk_recurrence *layer, int threads) {
    const int64_t batch = layer->batch, units = layer->units, width = layer->width;
    const int64_t gates = wk_gate_count(layer->cell);
    const bool projects = layer->cell == WK_PROJECTED_LSTM_CELL, packs = layer->steps >= FEWEST_PACKED_STEPS;
    recurrence_plan plan = {
        .recall = product_of(batch, gates, units, width, layer->weight_strides, wk_odd_lines(gates * units)),
        .projection = product_of(batch, 1, projects * width, units, (int64_t[]){units, 1}, width)};
    divide(&plan, batch, threads);
    const wk_product *products[] = {&plan.recall, &plan.projection};
    for (int i = 0; !packs && i <= projects; i++)
        plan.scratch =
            wk_scratch_max(plan.scratch, WK_PER_ISA(wk_products).needs(products[i], threads).scratch);
    plan.recalled = reserve(&plan.scratch, batch * plan.recall.result.pixel);
    plan.cell = reserve(&plan.scratch, wk_is_lstm(layer->cell) * batch * units);
    plan.emitted = reserve(&plan.scratch, projects * batch * units);
    plan.states = reserve(&plan.scratch, 2 * batch * width);
    plan.packed_projection = reserve(&plan.scratch, packs * packed_floats(&plan.projection));
    plan.packed = reserve(&plan.scratch, packs * packed_floats(&plan.recall));
    return plan;
}

static wk_kernel_needs recurrence_needs(const wk_recurrence *layer, int threads) {
    const recurrence_plan plan = plan_of(layer, threads);
    return (wk_kernel_needs){plan.scratch, sizeof(float) * (size_t)packed_floats(&plan.recall),
                             (uint64_t)plan.recall.groups};
}

static void pack_recurrence(const wk_recurrence *layer, const float *weight, float *packed, wk_team *team) {
    const recurrence_plan plan = plan_of(layer, 1);
    wk_pack_weight(&plan.recall, BY_TAP, weight, packed, team);
}

typedef struct {
    const wk_recurrence *layer;
    const wk_recurrence_arrays *arrays;
    recurrence_plan plan;
    float *recalled;                         /* the weight times the hidden state */
    float *cell, *emitted;                   /* an LSTM's cell, and its output before a projection */
    float *states;                           /* the last two hidden states, if the outputs are not wanted */
    const float *packed, *packed_projection; /* NULL where a weight is read as it lies */
    int64_t step;
} sweep;

static float *state_after(const sweep *self, int64_t step) {
    const int64_t count = self->layer->batch * self->layer->width;
    return self->arrays->outputs ? self->arrays->outputs + step * count : self->states + step % 2 * count;
}

static wk_kernel_operands recall_operands(const sweep *self, int64_t step) {
    return (wk_kernel_operands){.first = step ? state_after(self, step - 1) : self->arrays->hidden,
                                .second = self->arrays->weight,
                                .packed = self->packed,
                                .result = self->recalled};
}

static wk_kernel_operands projection_operands(const sweep *self, int64_t step) {
    return (wk_kernel_operands){.first = self->emitted,
                                .second = self->arrays->projection,
                                .packed = self->packed_projection,
                                .result = state_after(self, step)};
}

static void apply_cells(const sweep *self, int64_t step, range rows, range units) {
    const wk_recurrence *layer = self->layer;
    const wk_recurrence_arrays *arrays = self->arrays;
    const float *state = !wk_is_lstm(layer->cell) ? recall_operands(self, step).first
                         : step                   ? self->cell
                                                  : arrays->cell;
    float *output = self->plan.projection.columns ? self->emitted : state_after(self, step);
    for (int64_t row = rows.first; row < rows.end; row++) {
        const int64_t at = row * layer->units;
        cell_row cells = {arrays->inputs + step * layer->input_strides[0] + row * layer->input_strides[1],
                          self->recalled + row * self->plan.recall.result.pixel,
                          arrays->bias,
                          state + at,
                          wk_is_lstm(layer->cell) ? self->cell + at : NULL,
                          output + at,
                          layer->units};
        apply_cell(layer->cell, cells, units.first, units.end);
    }
}

/* The first slice of one panel. */
static weight_block panel_at(const wk_product *product, int64_t group, int64_t column) {
    return (weight_block){group, 0, slice_channels(product), column,
                          wk_min(TILE_COLUMNS, product->columns - column)};
}

/* One panel in all groups and slices. The panel at `next_column`, unless that is negative, is fetched last.
 */
static void multiply_panel(const wk_product *product, const wk_kernel_operands *operands, range rows,
                           int64_t column, int64_t next_column, bool prefetches) {
    for (weight_block block = panel_at(product, 0, column), next; block.group < product->groups;
         block = next) {
        next = block;
        next.channel += block.channels;
        next.channels = wk_min(block.channels, product->channels - next.channel);
        if (!next.channels) next = panel_at(product, block.group + 1, column);
        tile_job job = block_job(product, &block, wk_fetch_block(product, BY_TAP, operands, &block, NULL),
                                 operands->result, NULL);
        if (prefetches && (next.group < product->groups || next_column >= 0)) {
            weight_block ahead = next.group < product->groups ? next : panel_at(product, 0, next_column);
            job.ahead = wk_block_prefetcher(product, operands, &ahead);
            pace(&job.ahead, tile_steps(rows.end - rows.first, block.channels * block.columns));
        }
        job.first += rows.first * product->result.pixel;
        row_matrix matrix = spaced_rows(operands->first + rows.first * product->channels + block.channel,
                                        product->channels, product->result.pixel);
        wk_multiply_rows(&job, &matrix, rows.end - rows.first);
    }
}

/* One task of a step, or of its projection. Odd steps take the panels in reverse, and so begin with those
 * that are still cached. */
static void run_part(const sweep *self, int64_t step, int64_t task, bool projects) {
    const recurrence_plan *plan = &self->plan;
    const wk_product *product = projects ? &plan->projection : &plan->recall;
    const wk_kernel_operands operands =
        projects ? projection_operands(self, step) : recall_operands(self, step);
    const range rows = part_of(plan->rows, task / plan->column_parts);
    const range columns =
        part_of((division){product->columns, TILE_COLUMNS, plan->column_parts}, task % plan->column_parts);
    const int64_t panels = wk_ceil_div(columns.end - columns.first, TILE_COLUMNS);
    const int64_t stride = step % 2 ? -TILE_COLUMNS : TILE_COLUMNS;
    /* Under one tile of rows, prefetches only slow the stream of weights. */
    const bool prefetches =
        rows.end - rows.first > TILE_ROWS && packed_floats(product) / plan->column_parts > CACHED_FLOATS;
    int64_t column = columns.first + step % 2 * (panels - 1) * TILE_COLUMNS;
    for (int64_t left = panels; left > 0; left--, column += stride) {
        if (operands.packed)
            multiply_panel(product, &operands, rows, column, left > 1 ? column + stride : -1, prefetches);
        if (!projects)
            apply_cells(self, step, rows, (range){column, wk_min(column + TILE_COLUMNS, columns.end)});
    }
}

static void recall_task(void *context, int64_t task, int worker) {
    (void)worker;
    const sweep *self = context;
    run_part(self, self->step, task, false);
}

static void projection_task(void *context, int64_t task, int worker) {
    (void)worker;
    const sweep *self = context;
    run_part(self, self->step, task, true);
}

static void all_steps_task(void *context, int64_t task, int worker) {
    (void)worker;
    const sweep *self = context;
    for (int64_t step = 0; step < self->layer->steps; step++) {
        run_part(self, step, task, false);
        if (self->plan.projection.columns) run_part(self, step, task, true);
    }
}

static void multiply_unpacked(const wk_product *product, wk_kernel_operands operands,
                              const wk_workspace *workspace) {
    WK_PER_ISA(wk_products).run(1, product, &operands, workspace);
}

static void run_step_by_step(sweep *self, const wk_workspace *workspace) {
    const recurrence_plan *plan = &self->plan;
    const int64_t tasks = plan->rows.parts * plan->column_parts;
    for (self->step = 0; self->step < self->layer->steps; self->step++) {
        if (!self->packed) multiply_unpacked(&plan->recall, recall_operands(self, self->step), workspace);
        wk_parallel(workspace->team, tasks, recall_task, self);
        if (self->packed_projection)
            wk_parallel(workspace->team, tasks, projection_task, self);
        else if (plan->projection.columns)
            multiply_unpacked(&plan->projection, projection_operands(self, self->step), workspace);
    }
}

static void run_recurrence(const wk_recurrence *layer, const wk_recurrence_arrays *arrays,
                           const wk_workspace *workspace) {
    const recurrence_plan plan = plan_of(layer, workspace->target.threads);
    float *shared = (float *)workspace->shared;
    sweep self = {layer,
                  arrays,
                  plan,
                  .recalled = shared + plan.recalled,
                  .cell = arrays->last_cell ? arrays->last_cell : shared + plan.cell,
                  .emitted = shared + plan.emitted,
                  .states = shared + plan.states,
                  .packed = arrays->packed};
    if (layer->steps >= FEWEST_PACKED_STEPS && !self.packed) {
        wk_pack_weight(&plan.recall, BY_TAP, arrays->weight, shared + plan.packed, workspace->team);
        self.packed = shared + plan.packed;
    }
    if (layer->steps >= FEWEST_PACKED_STEPS && plan.projection.columns) {
        wk_pack_weight(&plan.projection, BY_TAP, arrays->projection, shared + plan.packed_projection,
                       workspace->team);
        self.packed_projection = shared + plan.packed_projection;
    }
    if (layer->steps >= FEWEST_PACKED_STEPS && plan.column_parts == 1)
        wk_parallel(workspace->team, plan.rows.parts, all_steps_task, &self);
    else
        run_step_by_step(&self, workspace);
}

const wk_recurrence_kernel WK_PER_ISA(wk_recurrences) = {recurrence_needs, pack_recurrence, run_recurrence};
