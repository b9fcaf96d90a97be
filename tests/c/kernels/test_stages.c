/* A program's shares may run in any order that their waits allow, and its bits stay the same. */
#include "base/error.h"
#include "base/team/rehearsal.h"
#include "base/text.h"
#include "check.h"
#include "compiled.h"

enum { NETWORKS = 12, LAYERS = 26, MOST_INPUTS = 2 * LAYERS + 1, MOST_THREADS = 64 };

static struct {
    enum { AS_THE_TEAM_DOES, WORST_ALLOWED, WITHOUT_WAITS } order;
    int stages, overtakings, rotations;
    int interrupts_after; /* so many stages, if it is not 0 */
    atomic_uint interrupts;
} plan;

typedef struct {
    wk_task_function *run;
    void *context;
    int share;
} one_share;

static void run_one_share(void *context, int64_t index, int worker) {
    const one_share *self = context;
    if (worker == self->share) self->run(self->context, index, worker);
}

static bool may_start(const wk_stage *stages, const int *reached, int share) {
    const wk_wait *waits = stages[reached[share]].waits[share];
    for (int i = 0; plan.order != WITHOUT_WAITS && i < WK_MOST_WAITS && waits[i].back; i++)
        for (int other = waits[i].first; other <= waits[i].last; other++)
            if (reached[other] <= reached[share] - waits[i].back) return false;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void __real_wk_parallel_stages(wk_team *, const wk_stage *, int, wk_task_function *, void *);

/* In a rehearsal: the shares get random ranks, and the highest that may go on always does. */
void __wrap_wk_parallel_stages(wk_team *team, const wk_stage *stages, int count, wk_task_function *run,
                               void *context) {
    if (plan.order == AS_THE_TEAM_DOES) {
        __real_wk_parallel_stages(team, stages, count, run, context);
        return;
    }
    const int threads = wk_team_threads(team);
    int reached[MOST_THREADS] = {0};
    uint64_t ranks[MOST_THREADS];
    for (int share = 0; share < threads; share++) ranks[share] = random_word();
    for (int left = threads * count; left > 0; left--) {
        int best = -1, slowest = count;
        for (int share = 0; share < threads; share++) {
            slowest = (int)wk_min(slowest, reached[share]);
            if (reached[share] < count && may_start(stages, reached, share) &&
                (best < 0 || ranks[share] > ranks[best]))
                best = share;
        }
        CHECK(best >= 0, "all shares wait");
        const wk_stage *stage = &stages[reached[best]++];
        const wk_interval tasks = wk_tasks_of_share(stage, threads, best);
        plan.overtakings += tasks.first < tasks.end && stage > stages + slowest;
        plan.rotations += stage->rotation > 0;
        if (!best && ++plan.stages == plan.interrupts_after) plan.interrupts++;
        __real_wk_parallel_stages(team, stage, 1, run_one_share, &(one_share){run, context, best});
    }
}
/* NOLINTEND(bugprone-reserved-identifier) */

typedef struct {
    int channels, side;
} image;

/* Value i is the result of layer i. Each layer reads a recent value, so there are branches, and all that
 * none reads are outputs. */
static char *random_network(void) {
    static const int widths[] = {16, 24, 48, 96};
    image values[LAYERS + 1] = {{random_word() % 2 ? 3 : 16, (int)random_between(9, 30)}};
    bool is_read[LAYERS + 1] = {0};
    const int batch = (int)random_between(1, 2);
    wk_text text = {0};
    wk_text_add(&text, "%%v0: f32[%d,%d,%d,%d] = input\n", batch, values->channels, values->side,
                values->side);
    for (int i = 1; i <= LAYERS; i++) {
        const int from = random_word() % 4 ? i - 1 : (int)random_between(wk_max(i - 16, 0), i - 1);
        const image in = values[from];
        const bool is_depthwise = random_word() % 3 == 0;
        const int window = is_depthwise ? 3 + 2 * (random_word() % 4 == 0) : random_word() % 4 ? 1 : 3;
        const int stride = in.side > 8 && random_word() % 8 == 0 ? 2 : 1,
                  dilation = 1 + (random_word() % 6 == 0);
        const int padding = window / 2 * dilation, groups = is_depthwise ? in.channels : 1;
        const image out = values[i] =
            (image){is_depthwise ? in.channels : widths[random_word() % 4], (in.side - 1) / stride + 1};
        is_read[from] = true;
        wk_text_add(&text, "%%w: f32[%d,%d,%d,%d] = input%s\n", out.channels, in.channels / groups, window,
                    window, random_word() % 4 ? ".frozen" : "");
        wk_text_add(&text, "%%v%d = conv %%v%d %%w %d,%d,%d,%d,%d,%d,%d\n", i, from, stride, stride, padding,
                    padding, dilation, dilation, groups);
        for (int other = i - 1; other > 0; other--) {
            if (memcmp(&values[other], &out, sizeof out) != 0 || random_word() % 3) continue;
            wk_text_add(&text, "%%v%d = add %%v%d %%v%d\n", i, i, other);
            is_read[other] = true;
            break;
        }
        if (random_word() % 6 == 0)
            wk_text_add(&text, "%%peak = amax %%v%d over [%s]\n%%v%d = sub %%v%d %%peak\n", i,
                        random_word() % 2 ? "1" : "2,3", i, i);
        if (random_word() % 2) wk_text_add(&text, "%%v%d = tanh %%v%d\n", i, i);
    }
    for (int i = 1; i <= LAYERS; i++)
        if (!is_read[i]) wk_text_add(&text, "output %%v%d\n", i);
    return text.data;
}

/* As a decoder's layers are: products of one row, with steps of one task between them. */
static char *narrow_network(int rows) {
    wk_text text = {0};
    wk_text_add(&text, "%%x: f32[%d,384] = input\n", rows);
    for (int layer = 0; layer < 4; layer++)
        wk_text_add(&text, "%s",
                    "%gate: f32[384,512] = input.frozen @[1,384]\n"
                    "%up: f32[384,512] = input.frozen @[1,384]\n"
                    "%down: f32[512,384] = input.frozen @[1,512]\n"
                    "%peak = amax %x over [1]\n"
                    "%normal = div %x %peak\n"
                    "%gate = matmul %normal %gate\n"
                    "%gate = tanh %gate\n"
                    "%up = matmul %normal %up\n"
                    "%both = mul %gate %up\n"
                    "%down = matmul %both %down\n"
                    "%x = add %x %down\n");
    wk_text_add(&text, "output %%x\n");
    return text.data;
}

/* Of all outputs' bits; 0 if the run was interrupted. */
static uint64_t hash_of_run(wk_program *program, const wk_argument *inputs) {
    const wk_signature *ports = wk_program_signature(program);
    void *outputs[LAYERS];
    for (int i = 0; i < ports->output_count; i++)
        outputs[i] = random_floats((int64_t)ports->outputs[i].bytes / 4);
    wk_rehearse(plan.order == AS_THE_TEAM_DOES ? NULL : &(wk_rehearsal){0});
    const wk_status status = wk_program_execute(program, inputs, outputs, NULL, NULL);
    wk_rehearse(NULL);
    CHECK(status == WK_OK || status == WK_INTERRUPTED, "it failed");
    uint64_t hash = 0;
    for (int i = 0; i < ports->output_count; i++) {
        for (size_t j = 0; j < ports->outputs[i].bytes / 4; j++)
            hash = wk_hash(hash, ((uint32_t *)outputs[i])[j]);
        free(outputs[i]);
    }
    return status == WK_OK ? hash : 0;
}

/* Two sets of inputs take turns, so that nothing which is left in the arena is right. Returns whether a run
 * that does not wait goes wrong. */
static bool check_network(char *text, wk_isa isa, int threads) {
    wk_program *alone = compiled(text, isa, 1), *program = compiled(text, isa, threads);
    const wk_signature *ports = wk_program_signature(alone);
    wk_handle handles[MOST_INPUTS] = {0};
    wk_argument inputs[2][MOST_INPUTS] = {0};
    for (int i = 0; i < ports->input_count; i++) {
        const int64_t count = (int64_t)ports->inputs[i].bytes / 4;
        float *values = random_floats(count);
        for (int64_t j = 0; i && j < count; j++) values[j] /= 4;
        inputs[0][i] = inputs[1][i] = (wk_argument){values, i ? &handles[i] : NULL};
        if (!i) inputs[1][i].data = random_floats(count);
    }
    plan.order = AS_THE_TEAM_DOES;
    const uint64_t expected[] = {hash_of_run(alone, inputs[0]), hash_of_run(alone, inputs[1])};
    for (int i = 0; i < ports->input_count; i++)
        wk_handle_clear(&handles[i]); /* so that packs come between */
    for (int run = 0; run < 8; run++) {
        plan.order = run < 6 || threads > 20 ? WORST_ALLOWED : AS_THE_TEAM_DOES;
        plan.stages = 0;
        CHECK(hash_of_run(program, inputs[run % 2]) == expected[run % 2],
              "other bits in run %d on %d threads:\n%s", run, threads, text);
    }

    plan.order = WITHOUT_WAITS, plan.stages = 0;
    const bool needs_waits = hash_of_run(program, inputs[0]) != expected[0];

    plan.order = WORST_ALLOWED, plan.interrupts_after = (plan.stages + 1) / 2, plan.stages = 0;
    wk_heed_interrupts(&plan.interrupts);
    CHECK(hash_of_run(program, inputs[1]) == (plan.interrupts_after ? 0 : expected[1]),
          "it was not interrupted");
    wk_heed_interrupts(NULL);
    plan.interrupts_after = 0;

    /* The program must not go on with the packs that it has found so far. */
    wk_argument unpacked[MOST_INPUTS] = {inputs[0][0]};
    for (int i = 1; i < ports->input_count; i++) {
        float *weight = unpacked[i].data = inputs[0][i].data;
        for (size_t j = 0; j < ports->inputs[i].bytes / 4; j++) weight[j] /= 2;
        wk_handle_clear(&handles[i]);
    }
    CHECK(hash_of_run(program, inputs[0]) == hash_of_run(alone, unpacked), "it keeps old weights");

    for (int i = 0; i < ports->input_count; i++) wk_handle_clear(&handles[i]), free(inputs[0][i].data);
    free(inputs[1][0].data);
    wk_program_free(alone), wk_program_free(program);
    wk_free(text);
    return needs_waits;
}

/* An argument asks for that many networks. */
int main(int count, char **arguments) {
    static const int threads[] = {2, 5, 16, 64};
    const int networks = count > 1 ? (int)strtol(arguments[1], NULL, 10) : NETWORKS;
    wk_isa best = WK_PORTABLE;
    FOR_EACH_ISA(isa) best = isa;
    int needing_waits = 0;
    for (int i = 0; i < networks; i++) needing_waits += check_network(random_network(), best, threads[i % 4]);
    CHECK(needing_waits >= networks * 3 / 4, "only %d networks need their waits", needing_waits);
    CHECK(plan.overtakings > 100 && plan.rotations, "no share overtakes, or no branch runs beside another");
    for (int i = 0; i < 4; i++)
        CHECK(check_network(narrow_network(i % 2 ? 1 : 20), best, threads[i]), "no wait is needed");
    return 0;
}
