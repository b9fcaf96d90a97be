/* The forward-backward algorithm, on logarithms in float64. A target of n labels has 2 n + 1 states: the
 * labels, and a blank around each. A task is one sequence, and a vector holds neighbouring states. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "kernels/ctc/ctc.h"
#include "kernels/math/dvec_math.h"
#include <math.h>

/* States that no path is in lie on both sides of a row, so that a vector can be read two states off. */
enum { MARGIN = WIDE_LANES };
/* A worker's scratch has these rows, and then one for each step. */
enum { EMITTED, SKIPS, BEHIND, AHEAD, SPARE_ROWS };

static int64_t row_pitch(int64_t labels) { return wk_round_up(2 * labels + 1, WIDE_LANES) + 2 * MARGIN; }

static wk_scratch ctc_scratch(const wk_ctc *ctc) {
    return (wk_scratch){sizeof(int64_t) * (size_t)ctc->batch,
                        sizeof(double) * (size_t)((SPARE_ROWS + ctc->steps) * row_pitch(ctc->longest))};
}

typedef struct {
    const wk_ctc *ctc;
    const wk_ctc_arrays *arrays;
    const wk_workspace *workspace;
    const int64_t *starts; /* of each target among the labels */
} ctc_run;

typedef struct {
    const wk_ctc *ctc;
    const wk_ctc_arrays *arrays;
    const int64_t *labels;
    int64_t sequence, steps, states, pitch;
    double *rows;
} lattice;

static double *row_of(const lattice *self, int64_t row) { return self->rows + row * self->pitch + MARGIN; }

static void clear(const lattice *self, double *row) {
    for (int64_t state = -MARGIN; state < self->pitch - MARGIN; state += WIDE_LANES)
        dvec_store(row + state, dvec_splat(-INFINITY));
}

static int64_t class_of(const lattice *self, int64_t state) {
    return state % 2 ? self->labels[state / 2] : self->ctc->blank;
}

static void store(wk_dtype dtype, void *array, int64_t at, double value) {
    if (dtype == WK_F32)
        ((float *)array)[at] = (float)value;
    else
        ((double *)array)[at] = value;
}

static double load(wk_dtype dtype, const void *array, int64_t at) {
    return dtype == WK_F32 ? ((const float *)array)[at] : ((const double *)array)[at];
}

/* Each state's score in one step. */
static const double *emitted(const lattice *self, int64_t step) {
    const wk_ctc *ctc = self->ctc;
    const int64_t first = step * ctc->strides[0] + self->sequence * ctc->strides[1];
    double *row = row_of(self, EMITTED);
    for (int64_t state = 0; state < self->states; state++)
        row[state] = load(ctc->dtype, self->arrays->scores, first + class_of(self, state) * ctc->strides[2]);
    return row;
}

/* The logarithm of a sum of three exponentials. That of the largest is 1 once it is taken out. */
WK_INLINE dvec log_sum(dvec a, dvec b, dvec c) {
    const dvec high = dvec_select(a > b, a, b), low = dvec_select(a > b, b, a);
    const dvec peak = dvec_select(c > high, c, high), middle = dvec_select(c > high, high, c);
    const dvec shift = dvec_keep(peak != -INFINITY, peak);
    return peak + dvec_log(1 + dvec_exp(low - shift) + dvec_exp(middle - shift));
}

/* What reaches a vector of states from `row`, which is the step before (`way` is -1) or after (1). */
WK_INLINE dvec arriving(const lattice *self, const double *row, int64_t state, int64_t way) {
    const dvec skips = dvec_load(row_of(self, SKIPS) + state + way + 1);
    const dvec far = dvec_select(skips == 0, dvec_load(row + state + 2 * way), dvec_splat(-INFINITY));
    return log_sum(dvec_load(row + state), dvec_load(row + state + way), far);
}

/* The logarithm of the target's probability. */
static double walk_forward(const lattice *self) {
    double *before = row_of(self, BEHIND), *skips = row_of(self, SKIPS);
    for (int row = 0; row < SPARE_ROWS; row++) clear(self, row_of(self, row));
    for (int64_t state = 3; state < self->states; state += 2)
        if (class_of(self, state) != class_of(self, state - 2)) skips[state] = 0;
    before[0] = 0;
    for (int64_t step = 0; step < self->steps; step++) {
        const double *scores = emitted(self, step);
        double *row = row_of(self, SPARE_ROWS + step);
        clear(self, row);
        for (int64_t state = 0; state < self->states; state += WIDE_LANES)
            dvec_store(row + state, arriving(self, before, state, -1) + dvec_load(scores + state));
        before = row;
    }
    const double *end = before + self->states;
    return log_sum(dvec_splat(end[-1]), dvec_splat(end[-2]), dvec_splat(-INFINITY))[0];
}

static int64_t first_share(const lattice *self, int64_t step) {
    return (step * self->ctc->batch + self->sequence) * self->ctc->classes;
}

static void walk_backward(const lattice *self, double total) {
    const wk_ctc *ctc = self->ctc;
    double *after = row_of(self, AHEAD);
    after[self->states - 1] = 0;
    for (int64_t step = self->steps; step-- > 0;) {
        const double *scores = emitted(self, step);
        double *shares = row_of(self, SPARE_ROWS + step), blanks = 0;
        for (int64_t state = 0; state < self->states; state += WIDE_LANES) {
            const dvec rest = arriving(self, after, state, 1);
            dvec_store(shares + state, dvec_exp(dvec_load(shares + state) + rest - total));
            dvec_store(after + state, rest + dvec_load(scores + state));
        }
        for (int64_t state = 0; state < self->states; state += 2) blanks += shares[state];
        store(ctc->dtype, self->arrays->shares, first_share(self, step) + ctc->blank, blanks);
        for (int64_t state = 1; state < self->states; state += 2) {
            const int64_t at = first_share(self, step) + class_of(self, state);
            store(ctc->dtype, self->arrays->shares, at,
                  load(ctc->dtype, self->arrays->shares, at) + shares[state]);
        }
    }
}

static bool is_possible(const ctc_run *run, int64_t sequence) {
    const wk_ctc *ctc = run->ctc;
    const int64_t steps = run->arrays->input_lengths[sequence],
                  length = run->arrays->target_lengths[sequence];
    const int64_t start = run->starts[sequence];
    if (steps < 0 || steps > ctc->steps || length < 0 || length > wk_min(ctc->longest, ctc->labels - start))
        return false;
    for (const int64_t *label = run->arrays->labels + start; label < run->arrays->labels + start + length;
         label++)
        if (*label < 0 || *label >= ctc->classes) return false;
    return true;
}

static void align_sequence(void *context, int64_t sequence, int worker) {
    const ctc_run *run = context;
    const wk_ctc *ctc = run->ctc;
    const wk_ctc_arrays *arrays = run->arrays;
    lattice self = {ctc,
                    arrays,
                    arrays->labels + run->starts[sequence],
                    sequence,
                    .steps = arrays->input_lengths[sequence],
                    .rows = wk_worker_scratch(run->workspace, worker)};
    const int64_t size = wk_dtype_size(ctc->dtype);
    for (int64_t step = 0; arrays->shares && step < ctc->steps; step++)
        memset((char *)arrays->shares + first_share(&self, step) * size, 0, (size_t)(ctc->classes * size));
    double total = -INFINITY;
    if (is_possible(run, sequence)) {
        self.states = 2 * arrays->target_lengths[sequence] + 1;
        self.pitch = row_pitch(arrays->target_lengths[sequence]);
        total = walk_forward(&self);
    }
    if (arrays->losses) store(ctc->dtype, arrays->losses, sequence, 0 - total);
    if (arrays->shares && isfinite(total)) walk_backward(&self, total);
}

static void run_ctc(const wk_ctc *ctc, const wk_ctc_arrays *arrays, const wk_workspace *workspace) {
    int64_t *starts = (int64_t *)workspace->shared;
    for (int64_t sequence = 0, start = 0; sequence < ctc->batch; sequence++) {
        starts[sequence] = start;
        const int64_t length = ctc->target_stride ? ctc->target_stride : arrays->target_lengths[sequence];
        start += wk_min(wk_max(length, 0), ctc->labels - start);
    }
    wk_parallel(workspace->team, ctc->batch, align_sequence, &(ctc_run){ctc, arrays, workspace, starts});
}

const wk_ctc_kernel WK_PER_ISA(wk_ctc_kernels) = {ctc_scratch, run_ctc};
