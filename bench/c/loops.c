/* Times typical fused loops: `loops [threads [part of a name]]`. */
#include "base/os.h"
#include "loop_builder.h"
#include <math.h>

#define NANOSECONDS_PER_CASE 20000000

static loop_builder builder;
static int64_t bytes_moved;

typedef struct {
    const char *name;
    void (*build)(int variant);
    wk_shape shape;
    int variant;
} benchmark;

/* A dense array over the dimensions in `mask`, of positive floats if it holds floats. */
static void *new_array(wk_dtype dtype, unsigned mask, int64_t strides[WK_MAX_RANK]) {
    int64_t count = 1;
    for (int d = builder.loop.shape.rank; d-- > 0;) {
        strides[d] = mask >> d & 1 ? count : 0;
        count *= mask >> d & 1 ? builder.loop.shape.sizes[d] : 1;
    }
    bytes_moved += count * wk_dtype_size(dtype);
    void *memory = wk_alloc_aligned((size_t)(count * wk_dtype_size(dtype)));
    CHECK(memory, "out of memory");
    memset(memory, 0x3f, (size_t)(count * wk_dtype_size(dtype)));
    return memory;
}

static int load_as(wk_dtype dtype, unsigned mask) {
    int64_t strides[WK_MAX_RANK] = {0};
    return add_load(&builder, dtype, new_array(dtype, mask, strides), strides);
}

static void write_out(wk_op op, wk_dtype dtype, int x, int y) {
    int64_t strides[WK_MAX_RANK] = {0};
    add_write(&builder, op, dtype, x, y,
              new_array(dtype, op == WK_OP_update ? ~0u : ~builder.loop.reduced, strides), strides);
}

static int load(unsigned mask) { return load_as(WK_F32, mask); }
static int number(double value) { return add_real(&builder, WK_F32, value); }
static int unary(wk_op op, int x) { return add_op(&builder, op, WK_F32, x, 0, 0); }
static int binary(wk_op op, int x, int y) { return add_op(&builder, op, WK_F32, x, y, 0); }
static int ternary(wk_op op, int x, int y, int z) { return add_op(&builder, op, WK_F32, x, y, z); }
static void store(int value) { write_out(WK_OP_update, builder.instructions[value].dtype, value, 0); }

static void overwrite(int value, int old) {
    bytes_moved += wk_shape_count(&builder.loop.shape) * (int64_t)sizeof(float);
    add_overwrite(&builder, value, old);
}

/* Fifty ops; a `mask` of 0 makes the other operands scalars. */
static void chain(int mask) {
    int a = load((unsigned)mask), b = load((unsigned)mask), low = number(0), high = number(INFINITY),
        x = load(~0u);
    for (int i = 0; i < 50; i++)
        x = i % 5 == 4  ? ternary(WK_OP_clamp, x, low, high)
            : i % 5 % 2 ? binary(WK_OP_add, x, b)
                        : binary(WK_OP_mul, x, a);
    store(x);
}

static void affine_chain(int pairs) {
    int x = load(~0u);
    for (int i = 0; i < pairs; i++) x = binary(WK_OP_add, binary(WK_OP_mul, x, load(0)), load(0));
    store(x);
}

static void single(int op) {
    int x = load(~0u);
    store(binary((wk_op)op, x, wk_ops[op].operand_count > 1 ? load(~0u) : 0));
}

static void cast_to(int dtype) { store(add_op(&builder, WK_OP_cast, (wk_dtype)dtype, load(~0u), 0, 0)); }
static void cast_from(int dtype) { store(unary(WK_OP_cast, load_as((wk_dtype)dtype, ~0u))); }

/* The gradient has its last two dimensions swapped in memory if `swapped`. */
static int gradient(int swapped) {
    int value = load(~0u), last = builder.loop.shape.rank - 1;
    int64_t *strides = builder.accesses[builder.instructions[value].access].strides;
    if (swapped) {
        strides[last] = builder.loop.shape.sizes[last - 1];
        strides[last - 1] = 1;
    }
    return value;
}

static void transpose(int swapped) { store(gradient(swapped)); }

static void momentum(int swapped) {
    int step = gradient(swapped), weight = load(~0u), velocity = load(~0u), rate = load(0);
    int faster = binary(WK_OP_add, binary(WK_OP_mul, velocity, number(0.9)), step);
    overwrite(faster, velocity);
    overwrite(ternary(WK_OP_fma, faster, rate, weight), weight);
}

static void adam(int swapped) {
    int step = gradient(swapped), weight = load(~0u), mean = load(~0u), square = load(~0u), rate = load(0);
    int new_mean = ternary(WK_OP_fma, binary(WK_OP_sub, step, mean), number(0.1), mean);
    int new_square = ternary(WK_OP_fma, binary(WK_OP_mul, step, number(0.001)), step,
                             binary(WK_OP_mul, square, number(0.999)));
    int scale = binary(WK_OP_add, binary(WK_OP_div, unary(WK_OP_sqrt, new_square), load(0)), number(1e-8));
    overwrite(ternary(WK_OP_fma, binary(WK_OP_div, new_mean, scale), rate, weight), weight);
    overwrite(new_mean, mean);
    overwrite(new_square, square);
}

/* `channels` is the mask of the dimensions that per-channel values vary along. */
static void normalize(int channels) {
    int x = load(~0u), scale = load((unsigned)channels), shift = load((unsigned)channels);
    store(ternary(WK_OP_clamp, ternary(WK_OP_fma, x, scale, shift), number(0), number(INFINITY)));
}

static void layer_norm(int rows) {
    int x = load(~0u), centred = binary(WK_OP_sub, x, load((unsigned)rows));
    int unit = binary(WK_OP_mul, centred, load((unsigned)rows)), scale = load(~(unsigned)rows);
    store(ternary(WK_OP_fma, unit, scale, load(~(unsigned)rows)));
}

static void statistics(int channels) {
    builder.loop.reduced = ~(unsigned)channels;
    int x = load(~0u);
    write_out(WK_OP_sum, WK_F64, x, 0);
    write_out(WK_OP_dot, WK_F64, x, x);
}

/* The backward pass of batch norm and ReLU6: the masked gradient in place, and its two sums. */
static void gradient_sums(int channels) {
    builder.loop.reduced = ~(unsigned)channels;
    int x = load(~0u), scale = load((unsigned)channels), shift = load((unsigned)channels), step = load(~0u);
    int y = ternary(WK_OP_fma, x, scale, shift), zero = number(0);
    int below = add_op(&builder, WK_OP_le, WK_BOOL, y, zero, 0),
        above = add_op(&builder, WK_OP_le, WK_BOOL, number(6), y, 0);
    int masked = ternary(WK_OP_select, add_op(&builder, WK_OP_or, WK_BOOL, below, above, 0), zero, step);
    overwrite(masked, step);
    write_out(WK_OP_sum, WK_F64, masked, 0);
    write_out(WK_OP_dot, WK_F64, masked, x);
}

static void input_gradient(int channels) {
    int step = load(~0u), a = load((unsigned)channels), b = load((unsigned)channels),
        c = load((unsigned)channels);
    int partial = ternary(WK_OP_fma, step, a, b),
        centred = binary(WK_OP_sub, load(~0u), load((unsigned)channels));
    overwrite(ternary(WK_OP_fma, centred, c, partial), step);
}

static void row_reduction(int op) {
    builder.loop.reduced = 2;
    write_out((wk_op)op, WK_F32, load(~0u), 0);
}

/* The two costly loops of the benchmark's gated softmax. */
static void gated_sum(int unused) {
    (void)unused;
    builder.loop.reduced = 2;
    int x = load(~0u), y = load(~0u),
        activated = unary(WK_OP_gelu, binary(WK_OP_add, binary(WK_OP_mul, x, y), number(0.5)));
    int z = binary(WK_OP_mul, activated, unary(WK_OP_sigmoid, y));
    store(z);
    write_out(WK_OP_sum, WK_F64, z, 0);
}

static void softmax_weights(int unused) {
    (void)unused;
    builder.loop.reduced = 2;
    int x = load(~0u), weights = unary(WK_OP_exp, binary(WK_OP_sub, x, load(1)));
    overwrite(weights, x);
    write_out(WK_OP_sum, WK_F32, weights, 0);
}

static void dropout(int unused) {
    (void)unused;
    int access = add_access(&builder, WK_I64, NULL, (int64_t[WK_MAX_RANK]){1});
    int position = add_instruction(&builder, (wk_instruction){WK_OP_iota, WK_I64, {0}, access, 0});
    int counter = add_op(&builder, WK_OP_add, WK_I64, position, load_as(WK_I64, 0), 0);
    int word = unary(WK_OP_cast, add_op(&builder, WK_OP_philox, WK_I32, load_as(WK_I64, 0), counter, 0));
    int kept = add_op(&builder, WK_OP_lt, WK_BOOL, word, number(1e9), 0);
    store(ternary(WK_OP_select, kept, load(~0u), number(0)));
}

static const benchmark benchmarks[] = {
    {"add", single, {1, {1}}, WK_OP_add},
    {"add", single, {1, {64}}, WK_OP_add},
    {"add", single, {1, {1000}}, WK_OP_add},
    {"add", single, {1, {1 << 20}}, WK_OP_add},
    {"chain of mul and add", affine_chain, {1, {1 << 20}}, 25},
    {"chain of scalars", chain, {1, {1 << 20}}, 0},
    {"chain of tensors", chain, {1, {1 << 20}}, 1},
    {"momentum", momentum, {1, {256}}, false},
    {"momentum", momentum, {3, {512, 512, 9}}, false},
    {"momentum, transposed", momentum, {3, {512, 512, 9}}, true},
    {"adam", adam, {3, {512, 512, 9}}, false},
    {"bn apply", normalize, {2, {12544, 64}}, 2},
    {"bn apply", normalize, {2, {784, 576}}, 2},
    {"bn apply", normalize, {2, {196, 960}}, 2},
    {"bn apply", normalize, {2, {200704, 96}}, 2},
    {"bn apply", normalize, {3, {4, 960, 49}}, 2},
    {"bn statistics", statistics, {2, {12544, 64}}, 2},
    {"bn statistics", statistics, {2, {784, 576}}, 2},
    {"bn statistics", statistics, {2, {196, 960}}, 2},
    {"bn statistics", statistics, {2, {200704, 96}}, 2},
    {"bn statistics", statistics, {3, {4, 960, 49}}, 2},
    {"bn gradient sums", gradient_sums, {2, {12544, 64}}, 2},
    {"bn gradient sums", gradient_sums, {2, {784, 576}}, 2},
    {"bn gradient sums", gradient_sums, {2, {196, 960}}, 2},
    {"bn gradient sums", gradient_sums, {2, {200704, 96}}, 2},
    {"bn gradient sums", gradient_sums, {3, {4, 960, 49}}, 2},
    {"bn input gradient", input_gradient, {2, {12544, 64}}, 2},
    {"bn input gradient", input_gradient, {2, {784, 576}}, 2},
    {"bn input gradient", input_gradient, {2, {196, 960}}, 2},
    {"bn input gradient", input_gradient, {2, {200704, 96}}, 2},
    {"bn input gradient", input_gradient, {3, {4, 960, 49}}, 2},
    {"transpose", transpose, {3, {4, 50176, 3}}, true},
    {"transpose", transpose, {3, {4, 3, 50176}}, true},
    {"transpose", transpose, {3, {4, 3136, 64}}, true},
    {"transpose", transpose, {3, {4, 512, 49}}, true},
    {"transpose", transpose, {3, {256, 9, 256}}, true},
    {"transpose", transpose, {2, {1024, 1024}}, true},
    {"layer norm", layer_norm, {2, {1024, 128}}, 1},
    {"layer norm", layer_norm, {2, {170, 768}}, 1},
    {"group norm apply", normalize, {4, {2, 3136, 32, 4}}, 5},
    {"group norm statistics", statistics, {4, {2, 3136, 32, 4}}, 5},
    {"group norm apply", normalize, {4, {2, 3136, 8, 4}}, 5},
    {"row sum", row_reduction, {2, {256, 768}}, WK_OP_sum},
    {"row sum", row_reduction, {2, {20000, 10}}, WK_OP_sum},
    {"row amax", row_reduction, {2, {1536, 128}}, WK_OP_amax},
    {"dropout", dropout, {1, {1 << 16}}, 0},
    {"cast to bf16", cast_to, {1, {1 << 16}}, WK_BF16},
    {"cast to f16", cast_to, {1, {1 << 16}}, WK_F16},
    {"cast to i32", cast_to, {1, {1 << 16}}, WK_I32},
    {"cast to bool", cast_to, {1, {1 << 16}}, WK_BOOL},
    {"cast to f64", cast_to, {1, {1 << 16}}, WK_F64},
    {"cast from bf16", cast_from, {1, {1 << 16}}, WK_BF16},
    {"cast from f16", cast_from, {1, {1 << 16}}, WK_F16},
    {"cast from bool", cast_from, {1, {1 << 16}}, WK_BOOL},
    {"math gated sum", gated_sum, {2, {16, 1024}}, 0},
    {"math softmax weights", softmax_weights, {2, {16, 1024}}, 0},
    {"math exp", single, {1, {1 << 16}}, WK_OP_exp},
    {"math log", single, {1, {1 << 16}}, WK_OP_log},
    {"math sin", single, {1, {1 << 16}}, WK_OP_sin},
    {"math erf", single, {1, {1 << 16}}, WK_OP_erf},
    {"math tanh", single, {1, {1 << 16}}, WK_OP_tanh},
    {"math silu", single, {1, {1 << 16}}, WK_OP_silu},
    {"math gelu", single, {1, {1 << 16}}, WK_OP_gelu},
    {"math pow", single, {1, {1 << 16}}, WK_OP_pow},
};

typedef struct {
    loop_outcome outcome;
    double best_nanoseconds;
} timing;

static void time_plan(const wk_workspace *workspace, void *context) {
    timing *result = context;
    int64_t repeats = wk_ceil_div(10000, wk_shape_count(&builder.loop.shape) + 100);
    int64_t start = wk_os_nanoseconds(), end = start + NANOSECONDS_PER_CASE;
    for (int round = 0; round < 4 || start < end; round++) {
        for (int64_t i = 0; i < repeats; i++) run_plan(workspace, &result->outcome);
        int64_t now = wk_os_nanoseconds();
        result->best_nanoseconds = fmin(result->best_nanoseconds, (double)(now - start) / (double)repeats);
        start = now;
    }
}

static void run_benchmark(const benchmark *test, wk_target target) {
    start_loop(&builder, test->shape, 0);
    bytes_moved = 0;
    test->build(test->variant);
    wk_arena arena = {0};
    int64_t start = wk_os_nanoseconds();
    timing result = {
        {wk_loop_plan(&builder.loop, target, wk_jit(target.isa), &arena), .addresses = builder.addresses},
        INFINITY};
    double planning = (double)(wk_os_nanoseconds() - start);
    with_workspace(target, wk_loop_scratch(result.outcome.plan), time_plan, &result);
    double time = result.best_nanoseconds;
    printf("%-21s %-16s %9.3f %10.3f %6.1f %7.1f\n", test->name, wk_shape_text(&test->shape).text, time / 1e3,
           time / (double)wk_shape_count(&test->shape), (double)bytes_moved / time, planning / 1e3);
    wk_arena_free(&arena);
    for (int i = 0; i < builder.loop.access_count; i++) {
        if (builder.accesses[i].overwrites == WK_NO_ACCESS) wk_free(builder.addresses[i]);
    }
}

int main(int argument_count, char **arguments) {
    wk_target target = {.threads = argument_count > 1 ? (int)strtol(arguments[1], NULL, 10) : 1};
    wk_error error;
    CHECK(wk_isa_choose(NULL, &target.isa, &error) == WK_OK, "%s", error.message);
    CHECK(target.threads >= 1 && target.threads <= WK_MAX_THREADS, "usage: loops [threads [part of a name]]");
    printf("%-38s %9s %10s %6s %7s\n", wk_isa_name(target.isa), "us", "ns/element", "GB/s", "plan us");
    for (int i = 0; i < WK_COUNT_OF(benchmarks); i++) {
        if (argument_count < 3 || strstr(benchmarks[i].name, arguments[2]))
            run_benchmark(&benchmarks[i], target);
    }
    return 0;
}
