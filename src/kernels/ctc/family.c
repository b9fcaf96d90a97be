/* The loss of connectionist temporal classification. */
#include "kernels/family.h"
#include "base/numbers.h"
#include "kernels/ctc/ctc.h"

enum { SCORES, LABELS, INPUT_LENGTHS, TARGET_LENGTHS, LOSSES, SHARES };

/* Of steps times labels, which the scratch grows with. */
#define MOST_CELLS 0x1p44

static bool accepts(wk_op op) { return op == WK_OP_ctc; }

/* A target with more labels than there are steps has no alignment. */
static int64_t longest_target(const wk_shape *scores, const wk_shape *labels) {
    return wk_min(scores->sizes[0], labels->sizes[labels->rank - 1]);
}

static wk_status infer(const wk_typing *typing) {
    const wk_shape *scores = &typing->operands[SCORES]->shape, *labels = &typing->operands[LABELS]->shape;
    WK_TRY(wk_unify_dtypes(typing, ~(1u << SCORES), WK_I64));
    WK_TRY(wk_expect_attributes(typing, 1));
    if (scores->rank != 3 ||
        !(labels->rank == 1 || (labels->rank == 2 && labels->sizes[0] == scores->sizes[1])))
        return wk_mismatch(typing, scores, labels, "are not [T,B,C], and [B,S] or [S]");
    if (!wk_shape_count(scores) || !wk_shape_count(labels) ||
        (double)scores->sizes[0] * (double)longest_target(scores, labels) > MOST_CELLS)
        return wk_mismatch(typing, scores, labels, "are empty or too large");
    WK_TRY(wk_expect_below(typing, "blank", 0, scores->sizes[2]));
    const wk_shape sequences = {1, {scores->sizes[1]}};
    WK_TRY(wk_expect_shape(typing, INPUT_LENGTHS, sequences));
    WK_TRY(wk_expect_shape(typing, TARGET_LENGTHS, sequences));
    typing->node->shape = typing->result ? *scores : sequences;
    return WK_OK;
}

static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    (void)choice;
    for (int i = LABELS; i < LOSSES; i++) kernel->layouts[i] = wk_map_row_major(&kernel->arrays[i]->shape);
}

static wk_cost cost(const wk_kernel *kernel) {
    return (wk_cost){0,
                     kernel->arrays[SCORES]->shape.sizes[0] * kernel->arrays[SCORES]->shape.sizes[1] >= 256};
}

typedef struct {
    wk_ctc ctc;
    bool wants_losses, wants_shares;
} ctc_plan;

static bool run(const void *plan, wk_step_call *call) {
    const ctc_plan *self = plan;
    void *const *at = call->addresses;
    const wk_ctc_arrays arrays = {.scores = at[SCORES],
                                  .labels = at[LABELS],
                                  .input_lengths = at[INPUT_LENGTHS],
                                  .target_lengths = at[TARGET_LENGTHS],
                                  .losses = self->wants_losses ? at[LOSSES] : NULL,
                                  .shares = self->wants_shares ? at[SHARES] : NULL};
    wk_ctc_kernels(call->workspace.target.isa)->run(&self->ctc, &arrays, &call->workspace);
    return true;
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const wk_shape *scores = &kernel->arrays[SCORES]->shape, *labels = &kernel->arrays[LABELS]->shape;
    const int64_t *strides = kernel->layouts[SCORES].strides;
    ctc_plan *plan = WK_NEW(arena, ctc_plan, 1);
    *plan = (ctc_plan){{.dtype = kernel->node->dtype,
                        .steps = scores->sizes[0],
                        .batch = scores->sizes[1],
                        .classes = scores->sizes[2],
                        .blank = kernel->node->attributes[0],
                        .labels = wk_shape_count(labels),
                        .longest = longest_target(scores, labels),
                        .target_stride = labels->rank == 2 ? labels->sizes[1] : 0,
                        .strides = {strides[0], strides[1], strides[2]}},
                       .wants_losses = kernel->arrays[LOSSES] != NULL,
                       .wants_shares = kernel->arrays[SHARES] != NULL};
    return (wk_work){run, plan, wk_ctc_kernels(target.isa)->scratch(&plan->ctc)};
}

const wk_family wk_ctc_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
