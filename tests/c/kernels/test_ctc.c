/* The CTC kernel against a sum over all paths, and with lengths and labels of any value. */
#include "kernels/ctc/ctc.h"
#include "runtime/program.h"
#include "shape_rules.h"
#include <math.h>

enum { STEPS = 7, BATCH = 3, CLASSES = 3, LONGEST = 5, CELLS = STEPS * BATCH * CLASSES };

typedef struct {
    wk_ctc ctc;
    wk_ctc_arrays arrays;
} problem;

static void run(const wk_workspace *workspace, void *context) {
    const problem *test = context;
    wk_ctc_kernels(workspace->target.isa)->run(&test->ctc, &test->arrays, workspace);
}

/* `path` has a digit for each step. 0 unless it spells the target. */
static double probability_of(const problem *test, int64_t sequence, int64_t path) {
    const int64_t *target = test->arrays.labels + sequence * LONGEST;
    const int64_t length = test->arrays.target_lengths[sequence];
    int64_t spelled = 0, before = -1;
    double score = 0;
    for (int64_t step = 0; step < test->arrays.input_lengths[sequence]; step++, path /= CLASSES) {
        const int64_t class = path % CLASSES;
        score += ((const float *)test->arrays.scores)[(step * BATCH + sequence) * CLASSES + class];
        if (class != before && class != test->ctc.blank) {
            if (spelled == length || target[spelled] != class) return 0;
            spelled++;
        }
        before = class;
    }
    return spelled == length ? exp(score) : 0;
}

static void check_sequence(const problem *test, int64_t sequence) {
    const int64_t steps = test->arrays.input_lengths[sequence];
    double total = 0, shares[STEPS][CLASSES] = {0};
    for (int64_t path = 0; path < (int64_t)pow(CLASSES, (double)steps); path++) {
        const double probability = probability_of(test, sequence, path);
        total += probability;
        for (int64_t step = 0, rest = path; step < steps; step++, rest /= CLASSES)
            shares[step][rest % CLASSES] += probability;
    }
    const float loss = ((float *)test->arrays.losses)[sequence], *actual = test->arrays.shares;
    CHECK(total ? fabs(loss + log(total)) < 1e-5 : loss == INFINITY, "the loss is %g, not %g", loss,
          -log(total));
    for (int64_t step = 0; step < STEPS; step++)
        for (int64_t class = 0; class < CLASSES; class++)
            CHECK(fabs(actual[(step * BATCH + sequence) * CLASSES + class] -
                       (total ? shares[step][class] / total : 0)) < 1e-6,
                  "a share in step %d", (int)step);
}

static void check_batch(wk_isa isa, bool is_wild) {
    const int64_t blank = random_between(0, CLASSES - 1), wild[] = {INT64_MIN, -1, STEPS + 1, INT64_MAX};
    int64_t *numbers = malloc(sizeof *numbers * BATCH * (2 + LONGEST)), *lengths = numbers + BATCH;
    int64_t *labels = lengths + BATCH;
    for (int i = 0; i < BATCH; i++)
        numbers[i] = random_between(0, STEPS), lengths[i] = random_between(0, LONGEST);
    for (int i = 0; i < BATCH * LONGEST; i++) labels[i] = (blank + random_between(1, CLASSES - 1)) % CLASSES;
    for (int i = 0; is_wild && i < 3; i++) numbers[random_between(0, 3 * BATCH)] = wild[random_between(0, 3)];
    problem test = {
        {WK_F32,
         STEPS,
         BATCH,
         CLASSES,
         blank,
         (int64_t)BATCH * LONGEST,
         LONGEST,
         is_wild && random_between(0, 1) ? 0 : LONGEST,
         {(int64_t)BATCH * CLASSES, CLASSES, 1}},
        {random_floats(CELLS), labels, numbers, lengths, random_floats(BATCH), random_floats(CELLS)}};
    with_workspace((wk_target){isa, 2}, wk_ctc_kernels(isa)->scratch(&test.ctc), run, &test);
    for (int i = 0; !is_wild && i < BATCH; i++) check_sequence(&test, i);
    free(numbers), free((void *)test.arrays.scores), free(test.arrays.losses), free(test.arrays.shares);
}

int main(void) {
    check_shape_rule(&(valid_node){WK_OP_ctc,
                                   {{3, {7, 2, 5}}, {2, {2, 3}}, {1, {2}}, {1, {2}}},
                                   {1, {2}},
                                   {0, WK_I64, WK_I64, WK_I64},
                                   .free_axes = {5, 2},
                                   .attribute_count = 1,
                                   .ends = {5},
                                   .shorter = 1u << 1});
    FOR_EACH_ISA(isa) {
        for (int i = 0; i < 100; i++) check_batch(isa, i % 2);
    }
    return 0;
}
