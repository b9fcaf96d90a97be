/* Kernels cut their work in other ways for many threads. That changes no bit, and weights follow their
 * readers.
 */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include "base/team/rehearsal.h"
#include "base/text.h"
#include "compiled.h"
#include "made_up_nodes.h"

enum { MOST_INPUTS = 3, MOST_MOVES = 16 };

typedef struct {
    const char *start;
    size_t bytes;
    int node;
} move;

static move moves[MOST_MOVES];
static int move_count;

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
void __wrap_wk_numa_move(void *block, size_t bytes, int node) {
    if (move_count < MOST_MOVES) moves[move_count] = (move){block, bytes, node};
    move_count++;
}

typedef struct {
    int count;
    wk_argument inputs[MOST_INPUTS];
    wk_handle handles[MOST_INPUTS];
} arguments;

static void draw(arguments *self, const wk_program *program) {
    const wk_signature *ports = wk_program_signature(program);
    *self = (arguments){.count = ports->input_count};
    for (int i = 0; i < self->count; i++)
        self->inputs[i] =
            (wk_argument){random_floats((int64_t)ports->inputs[i].bytes / 4), &self->handles[i]};
}

static void release(arguments *self) {
    for (int i = 0; i < self->count; i++) wk_handle_clear(&self->handles[i]), free(self->inputs[i].data);
}

static float *result_of(wk_program *program, const arguments *given) {
    float *result = random_floats((int64_t)wk_program_signature(program)->outputs->bytes / 4);
    CHECK(wk_program_execute(program, given->inputs, (void *[]){result}, NULL, NULL) == WK_OK, "it failed");
    return result;
}

/* A zero in the weight sends one panel of Winograd's method to the direct one. */
static void check_bits(const char *text, wk_isa isa) {
    wk_program *alone = compiled(text, isa, 1);
    arguments given;
    draw(&given, alone);
    *(float *)given.inputs[1].data = 0;
    float *expected = result_of(alone, &given);
    for (const int *threads = (const int[]){6, 20, 64, 0}; *threads; threads++) {
        wk_program *program = compiled(text, isa, *threads);
        /* So many real threads would take long to get their turns. */
        wk_rehearse(*threads > 20 ? &(wk_rehearsal){0} : NULL);
        float *result = result_of(program, &given);
        wk_rehearse(NULL);
        CHECK(!memcmp(result, expected, wk_program_signature(alone)->outputs->bytes),
              "other bits on %d threads of %s:\n%s", *threads, wk_isa_name(isa), text);
        free(result);
        wk_program_free(program);
    }
    free(expected);
    release(&given);
    wk_program_free(alone);
}

static void test_convolutions(wk_isa isa) {
    /* Channels in and out, the image's side, the window's, the stride and the groups. */
    static const int layers[][6] = {
        {96, 72, 14, 3, 1, 1},    {80, 128, 7, 3, 1, 1},     {32, 40, 15, 3, 2, 1},
        {600, 150, 5, 1, 1, 1},   {24, 100, 19, 1, 1, 1},    {3, 32, 40, 3, 2, 1},
        {592, 592, 7, 3, 1, 592}, {160, 160, 14, 5, 2, 160}, {208, 208, 15, 3, 3, 208}};
    for (int i = 0; i < WK_COUNT_OF(layers); i++) {
        const int *layer = layers[i], padding = layer[3] / 2;
        wk_text text = {0};
        wk_text_add(&text, "%%x: f32[1,%d,%d,%d] = input\n", layer[0], layer[2], layer[2]);
        wk_text_add(&text, "%%w: f32[%d,%d,%d,%d] = input%s\n", layer[1], layer[0] / layer[5], layer[3],
                    layer[3], i % 2 ? "" : ".frozen");
        wk_text_add(&text, "%%y = conv %%x %%w %d,%d,%d,%d,1,1,%d\n%%y = tanh %%y\noutput %%y\n", layer[4],
                    layer[4], padding, padding, layer[5]);
        check_bits(text.data, isa);
        wk_free(text.data);
    }
}

#define LINEAR(rows, promise)                                                                                \
    "%x: f32[" #rows ",640] = input\n"                                                                       \
    "%w: f32[640,512] = input" promise " @[1,640]\n"                                                         \
    "%y = matmul %x %w\n"                                                                                    \
    "output %y\n"

static const char normalized[] = "%x: f32[50,700] = input\n"
                                 "%scale: f32[50,700] = input\n"
                                 "%total = sum %x over [1]\n"
                                 "%y = sub %x %total\n"
                                 "%y = mul %y %scale\n"
                                 "%peak = amax %y over [1]\n"
                                 "%y = div %y %peak\n"
                                 "output %y\n";

/* The first half of each of the weight's slices goes to the first node, in the first runs only. */
static void check_moves(const char *text, wk_isa isa, int slices) {
    wk_program *program = compiled(text, isa, 8);
    arguments given;
    draw(&given, program);
    move_count = 0;
    free(result_of(program, &given));
    CHECK(move_count == 2 * slices, "%d moves", move_count);
    for (int i = 0; i < move_count; i++) {
        const double share = (double)moves[i].bytes * move_count / (4 * 640 * 512);
        CHECK(moves[i].node == i % 2 && share > 0.85 && share < 1.15, "move %d is wrong", i);
        CHECK(!i || moves[i].start == moves[i - 1].start + moves[i - 1].bytes, "move %d leaves a gap", i);
    }
    CHECK(slices > 1 || moves[0].start == given.inputs[1].data, "something else has moved");
    for (int run = 0; run < 4; run++) move_count = 0, free(result_of(program, &given));
    CHECK(move_count == 0, "weights go on moving");
    release(&given);

    /* As the layers of a decoder do, another weight takes the same program. Its pack comes late. */
    draw(&given, program);
    given.handles[1].deferred_runs = 10;
    for (int run = 0; run < 20; run++) free(result_of(program, &given));
    CHECK(move_count == 4 * 2 * slices, "%d moves of a later weight", move_count);
    release(&given);
    wk_program_free(program);
}

int main(void) {
    wk_isa best = WK_PORTABLE;
    FOR_EACH_ISA(isa) {
        test_convolutions(best = isa);
        check_bits(LINEAR(1, ""), isa);
        check_bits(LINEAR(29, ".frozen"), isa);
        check_bits(normalized, isa);
    }
    make_up_nodes();
    check_moves(LINEAR(1, ".frozen"), best, 1);
    check_moves(LINEAR(29, ".frozen"), best, 2);
    return 0;
}
