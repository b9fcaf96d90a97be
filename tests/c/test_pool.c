/* Pooling against plain loops that follow PyTorch's rules. Sums go in the same order, so bits must match. */
#include "check.h"
#include "kernels/pool/pool.h"
#include <math.h>

typedef struct {
    float *max, *avg, *max_grad, *avg_grad;
    int32_t *index;
} results;

typedef struct {
    wk_pool pool;
    int64_t in_count, out_count;
    float *input, *gradient;
    int32_t *index; /* for the gradient; some of these lie outside their windows */
    results actual;
} problem;

static results new_results(const problem *test, int fill) {
    size_t in = 4 * (size_t)test->in_count, out = 4 * (size_t)test->out_count;
    results made = {malloc(out), malloc(out), malloc(in), malloc(in), malloc(out)};
    CHECK(made.max && made.avg && made.max_grad && made.avg_grad && made.index, "out of memory");
    memset(made.max_grad, fill, in);
    memset(made.avg_grad, fill, in);
    return made;
}

static void free_results(results made) {
    void *arrays[] = {made.max, made.avg, made.max_grad, made.avg_grad, made.index};
    for (int i = 0; i < WK_COUNT_OF(arrays); i++) free(arrays[i]);
}

/* A window's positions along one axis, without the padding. */
typedef struct {
    int64_t first, end, step, counted;
} extent;

static extent window_extent(const wk_pool *pool, int axis, int64_t output) {
    int64_t first = output * pool->stride[axis] - pool->padding[axis], step = pool->dilation[axis];
    int64_t end = first + (pool->kernel[axis] - 1) * step + 1, size = pool->in_size[axis], counted = 0;
    for (int64_t at = first; at < end; at += step)
        counted += pool->counts_padding ? at < size + pool->padding[axis] : at >= 0 && at < size;
    while (first < 0) first += step;
    return (extent){first, wk_min(end, size), step, counted};
}

static void pool_window(const problem *test, int64_t element, const results *expected) {
    const wk_pool *pool = &test->pool;
    int64_t pixel = element / pool->channels, line = pixel / pool->out_size[1], width = pool->in_size[1];
    int64_t start =
        line / pool->out_size[0] * pool->in_size[0] * width * pool->channels + element % pool->channels;
    extent rows = window_extent(pool, 0, line % pool->out_size[0]);
    extent columns = window_extent(pool, 1, pixel % pool->out_size[1]);
    float divisor = (float)(pool->divisor ? pool->divisor : wk_max(rows.counted * columns.counted, 1));
    float max = -INFINITY, sum = 0;
    int64_t index = rows.first * width + columns.first;
    for (int64_t y = rows.first; y < rows.end; y += rows.step) {
        for (int64_t x = columns.first; x < columns.end; x += columns.step) {
            int64_t position = y * width + x, at = start + position * pool->channels;
            float value = test->input[at];
            if (value > max || isnan(value)) {
                max = value;
                index = position;
            }
            sum += value;
            expected->avg_grad[at] += test->gradient[element] / divisor;
            if (test->index[element] == position) expected->max_grad[at] += test->gradient[element];
        }
    }
    expected->max[element] = max;
    expected->index[element] = (int32_t)index;
    expected->avg[element] = sum / divisor;
}

static results reference(const problem *test) {
    results expected = new_results(test, 0);
    for (int64_t element = 0; element < test->out_count; element++) pool_window(test, element, &expected);
    return expected;
}

static void run_all(const wk_workspace *workspace, void *context) {
    const problem *test = context;
    wk_pool_run((wk_pool_job){&test->pool, WK_POOL_MAX, test->input, NULL, test->actual.max}, workspace);
    wk_pool_run((wk_pool_job){&test->pool, WK_POOL_MAX_INDEX, test->input, NULL, test->actual.index},
                workspace);
    wk_pool_run((wk_pool_job){&test->pool, WK_POOL_AVG, test->input, NULL, test->actual.avg}, workspace);
    wk_pool_run(
        (wk_pool_job){&test->pool, WK_POOL_MAX_GRAD, test->gradient, test->index, test->actual.max_grad},
        workspace);
    wk_pool_run((wk_pool_job){&test->pool, WK_POOL_AVG_GRAD, test->gradient, NULL, test->actual.avg_grad},
                workspace);
}

static void check_floats(const char *name, const float *actual, const float *expected, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        bool same = actual[i] == expected[i] && !signbit(actual[i]) == !signbit(expected[i]);
        CHECK(same || (isnan(actual[i]) && isnan(expected[i])), "%s: element %ld is %g, not %g", name,
              (long)i, actual[i], expected[i]);
    }
}

/* Few distinct values, so that windows are full of ties. */
static void add_special_values(float *values, int64_t count) {
    static const float special[] = {0.0f,      -0.0f,     0.0f,      -0.0f,    1,  -1,
                                    -INFINITY, -INFINITY, -INFINITY, INFINITY, NAN};
    for (int64_t i = 0; i < count; i++) values[i] = special[random_between(0, WK_COUNT_OF(special) - 1)];
}

static void check_pool(wk_pool pool, bool special) {
    problem test = {.pool = pool,
                    .in_count = pool.batch * pool.in_size[0] * pool.in_size[1] * pool.channels,
                    .out_count = pool.batch * pool.out_size[0] * pool.out_size[1] * pool.channels};
    test.input = random_floats(test.in_count);
    test.gradient = random_floats(test.out_count);
    test.index = calloc((size_t)test.out_count, sizeof(int32_t));
    CHECK(test.index, "out of memory");
    if (special) add_special_values(test.input, test.in_count);
    if (special) test.gradient[random_between(0, test.out_count - 1)] = INFINITY;
    results expected = reference(&test);
    for (int64_t i = 0; i < test.out_count; i++)
        test.index[i] = random_between(0, 7) ? expected.index[i] : (int32_t)random_between(-5, 100);
    free_results(expected);
    expected = reference(&test);

    FOR_EACH_ISA(isa) {
        test.actual = new_results(&test, 0xff);
        with_workspace((wk_target){isa, test.in_count > 10000 ? 3 : 1}, (wk_scratch){0}, run_all, &test);
        check_floats("max", test.actual.max, expected.max, test.out_count);
        check_floats("average", test.actual.avg, expected.avg, test.out_count);
        check_floats("max gradient", test.actual.max_grad, expected.max_grad, test.in_count);
        check_floats("average gradient", test.actual.avg_grad, expected.avg_grad, test.in_count);
        CHECK(memcmp(test.actual.index, expected.index, 4 * (size_t)test.out_count) == 0, "indices differ");
        free_results(test.actual);
    }
    free_results(expected);
    free(test.input);
    free(test.gradient);
    free(test.index);
}

static wk_pool random_pool(void) {
    wk_pool pool = {.batch = random_between(1, 2),
                    .channels = random_between(1, random_between(0, 3) ? 12 : 90),
                    .counts_padding = random_between(0, 1),
                    .divisor = random_between(0, 3) ? 0 : random_between(1, 5)};
    bool rounds_up = random_between(0, 1);
    for (int axis = 0; axis < 2; axis++) {
        int64_t kernel = pool.kernel[axis] = random_between(1, 4),
                stride = pool.stride[axis] = random_between(1, 4);
        int64_t padding = pool.padding[axis] = random_between(0, kernel / 2);
        pool.dilation[axis] = random_between(0, 1) ? 1 : random_between(2, 4);
        int64_t least = (kernel - 1) * pool.dilation[axis] + 1 - 2 * padding;
        int64_t size = pool.in_size[axis] = wk_max(random_between(1, 13), least);
        pool.out_size[axis] = (size - least + (rounds_up ? stride - 1 : 0)) / stride + 1;
        if (rounds_up && (pool.out_size[axis] - 1) * stride >= size + padding) pool.out_size[axis]--;
    }
    return pool;
}

int main(void) {
    for (int i = 0; i < 300; i++) check_pool(random_pool(), i % 2);
    check_pool((wk_pool){2, 75, {20, 21}, {10, 11}, {3, 3}, {2, 2}, {1, 1}, {1, 1}, true, 0}, true);
    /* The one window straddles the image and holds none of it. */
    check_pool((wk_pool){1, 3, {1, 1}, {1, 1}, {2, 2}, {1, 1}, {1, 1}, {2, 2}, false, 0}, false);
    return 0;
}
