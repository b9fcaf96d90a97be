/* The float32 functions keep the errors that docs/numerics.md states, and their special values. */
#include "loop_builder.h"
#include "loop_reference.h"
#include <fenv.h>
#include <float.h>

#define BATCH 16381

typedef struct {
    wk_op op;
    double ulps;
    double floor;     /* an error below this counts as none */
    bool of_argument; /* the unit is the ulp of the argument, where that is larger than the result */
} bound;

static const bound bounds[] = {
    {WK_OP_floor, .ulps = 0},
    {WK_OP_ceil, .ulps = 0},
    {WK_OP_trunc, .ulps = 0},
    {WK_OP_round, .ulps = 0},
    {WK_OP_sqrt, .ulps = 0.5},
    {WK_OP_exp, .ulps = 1.2},
    {WK_OP_expm1, .ulps = 2},
    {WK_OP_log, .ulps = 1},
    {WK_OP_log1p, .ulps = 1.5},
    {WK_OP_sin, .ulps = 1.7},
    {WK_OP_cos, .ulps = 1.7},
    {WK_OP_erf, .ulps = 1.5},
    {WK_OP_erfc, .ulps = 5},
    {WK_OP_exp2, .ulps = 1.3},
    {WK_OP_log2, .ulps = 2},
    {WK_OP_log10, .ulps = 2.5},
    {WK_OP_atan2, .ulps = 2.5},
    {WK_OP_rem, .ulps = 0},
    {WK_OP_tanh, .ulps = 2.7},
    {WK_OP_pow, .ulps = 0.6},
    {WK_OP_sigmoid, 2.7, .floor = 1e-38},
    {WK_OP_silu, 3.5, .floor = 1e-36},
    {WK_OP_gelu, 2, .of_argument = true},
    {WK_OP_gelu_tanh, 2.5, .of_argument = true},
    {WK_OP_hardswish, 2.5, .floor = 0},
};

static const float special[] = {
    0,       0x1p-149f,  1e-40f,  FLT_MIN,    1e-20f,    0x1p-25f,  0.25f,    0.49999997f, 0.5f, 0.99999994f,
    1,       1.0000001f, 1.5f,    1.5707964f, 2,         2.5f,      3,        3.1415927f,  4,    6,
    10,      20,         87.4f,   88,         88.72283f, 88.72284f, 103.9f,   104,         128,  131071.99f,
    0x1p17f, 8388607.5f, 0x1p23f, 16777215,   1e22f,     1e37f,     INFINITY, NAN};

static float first[BATCH], second[BATCH], results[BATCH];
static loop_builder builder;

static void evaluate(wk_op op, wk_isa isa, wk_dtype dtype) {
    const int64_t dense[] = {1};
    start_loop(&builder, (wk_shape){1, {BATCH}}, 0);
    int x = add_op(&builder, WK_OP_cast, dtype, add_load(&builder, WK_F32, first, dense), 0, 0);
    int y = add_op(&builder, WK_OP_cast, dtype, add_load(&builder, WK_F32, second, dense), 0, 0);
    add_store(&builder, add_op(&builder, WK_OP_cast, WK_F32, add_op(&builder, op, dtype, x, y, 0), 0, 0),
              results, dense);
    run_loop(&builder, (wk_target){isa, 1});
}

static double ulp_of(double value) {
    return ldexp(1, (int)wk_max(value == 0 ? -126 : ilogb(value), -126) - 23);
}

static double error_in_ulps(const bound *limit, float x, float actual, double exact) {
    bool wrong_sign = !signbit(actual) != !signbit(exact);
    if (isnan(exact) || isnan(actual)) return isnan(exact) && isnan(actual) ? 0 : INFINITY;
    if (wrong_sign || isinf((float)exact) || exact == 0)
        return !wrong_sign && actual == (float)exact ? 0 : INFINITY;
    if (fabs(actual - exact) <= limit->floor) return 0;
    return fabs(actual - exact) / ulp_of(limit->of_argument ? fmax(fabs(exact), fabsf(x)) : exact);
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float signed_special(int index) { return index & 1 ? -special[index / 2] : special[index / 2]; }

/* Any bits at all, or a magnitude from 2^-7 to 2^9, where the functions have their features. */
static float random_argument(void) {
    uint32_t bits = (uint32_t)(random_word() >> 32);
    return float_of(random_word() % 4 ? (bits & 0x87ffffff) + (120u << 23) : bits);
}

/* The first batch starts with all pairs of special values. Exponents keep most powers in range. */
static void choose_arguments(int batch) {
    int count = 2 * WK_COUNT_OF(special);
    for (int i = 0; i < BATCH; i++) {
        bool is_special = batch == 0 && i < count * count;
        first[i] = is_special ? signed_special(i % count) : random_argument();
        float exponent = (float)random_between(-1100000, 950000) / 1e4f / logf(fabsf(first[i]));
        second[i] = is_special ? signed_special(i / count) : i % 2 ? roundf(exponent) : exponent;
    }
}

static double check_batch(const bound *limit, wk_isa isa, wk_dtype dtype, const double *exact) {
    evaluate(limit->op, isa, dtype);
    double worst = 0;
    for (int i = 0; i < BATCH; i++) {
        if (limit->op == WK_OP_hardswish && first[i] > FLT_MAX / 6)
            continue; /* overflows, as PyTorch's does */
        double error = error_in_ulps(limit, first[i], results[i], exact[i]);
        CHECK(error <= (dtype == WK_F64 ? 0.501 : limit->ulps),
              "%s(%a, %a) in %s on %s is %a, not %a: %g ulps", wk_ops[limit->op].name, first[i], second[i],
              wk_dtype_name(dtype), wk_isa_name(isa), results[i], exact[i], error);
        worst = fmax(worst, error);
    }
    return worst;
}

/* The C library's result or a neighbour, over the whole range; powers of small integers are exact. */
static void check_float64_powers(wk_isa isa) {
    static double bases[BATCH], exponents[BATCH], powers[BATCH];
    for (int i = 0; i < BATCH; i++) {
        const double fraction = (double)(random_word() >> 11) * 0x1p-53;
        bases[i] = i % 3 ? ldexp(1 + fraction,
                                 (int)(i % 3 == 1 ? random_between(-1074, 1023) : random_between(-1, 0)))
                         : 1 + ldexp(fraction - 0.5, (int)random_between(-52, 0));
        exponents[i] = (double)random_between(-7600000, 7200000) / 1e4 / log(bases[i]);
        if (i % 5 == 0) bases[i] = -bases[i], exponents[i] = i % 2 ? round(exponents[i]) : exponents[i];
        if (i % 7 == 0)
            bases[i] = (double)random_between(-40, 40), exponents[i] = (double)random_between(0, 9);
    }
    const int64_t dense[] = {1};
    start_loop(&builder, (wk_shape){1, {BATCH}}, 0);
    int x = add_load(&builder, WK_F64, bases, dense), y = add_load(&builder, WK_F64, exponents, dense);
    add_store(&builder, add_op(&builder, WK_OP_pow, WK_F64, x, y, 0), powers, dense);
    run_loop(&builder, (wk_target){isa, 1});
    for (int i = 0; i < BATCH; i++) {
        const double wanted = pow(bases[i], exponents[i]);
        const bool is_exact = i % 7 == 0 || !isnormal(wanted);
        CHECK(isnan(wanted) ? isnan(powers[i])
                            : (is_exact ? powers[i] : nextafter(powers[i], wanted)) == wanted,
              "pow(%a, %a) on %s is %a, not %a", bases[i], exponents[i], wk_isa_name(isa), powers[i], wanted);
    }
}

/* An underflow costs some processors a hundred cycles. The portable multiply-add cannot avoid it. */
static void check_tiny_arguments_underflow_nowhere(wk_op op, wk_isa isa, wk_dtype dtype) {
    enum { COUNT = 256 };
    static float narrow[COUNT];
    static double wide[COUNT], wide_results[COUNT];
    for (int i = 0; i < COUNT; i++) {
        narrow[i] = ldexpf(i % 2 ? 1.3f : -1.7f, -120 * i / COUNT);
        wide[i] = ldexp(i % 2 ? 1.3 : -1.7, -1000 * i / COUNT);
    }
    const int64_t dense[] = {1};
    start_loop(&builder, (wk_shape){1, {COUNT}}, 0);
    int x = add_load(&builder, dtype, dtype == WK_F32 ? (void *)narrow : wide, dense);
    add_store(&builder, add_op(&builder, op, dtype, x, add_real(&builder, dtype, 0.75), 0), wide_results,
              dense);
    feclearexcept(FE_UNDERFLOW);
    run_loop(&builder, (wk_target){isa, 1});
    CHECK(!fetestexcept(FE_UNDERFLOW), "%s underflows in %s on %s", wk_ops[op].name, wk_dtype_name(dtype),
          wk_isa_name(isa));
}

/* With an argument, runs that many batches and prints the worst errors. */
int main(int argument_count, char **arguments) {
    int batches = argument_count > 1 ? (int)strtol(arguments[1], NULL, 10) : 3;
    static double exact[BATCH], worst[WK_COUNT_OF(bounds)];
    for (int batch = 0; batch < batches; batch++) {
        choose_arguments(batch);
        for (int k = 0; k < WK_COUNT_OF(bounds); k++) {
            wk_op op = bounds[k].op;
            for (int i = 0; i < BATCH; i++) exact[i] = reference_real(op, first[i], second[i], 0);
            FOR_EACH_ISA(isa) {
                worst[k] = fmax(worst[k], check_batch(&bounds[k], isa, WK_F32, exact));
                if (batch == 0) check_batch(&bounds[k], isa, WK_F64, exact);
                for (wk_dtype dtype = WK_F32; batch == 0 && isa != WK_PORTABLE && dtype <= WK_F64; dtype++)
                    check_tiny_arguments_underflow_nowhere(op, isa, dtype);
            }
        }
    }
    FOR_EACH_ISA(isa) check_float64_powers(isa);
    for (int k = 0; argument_count > 1 && k < WK_COUNT_OF(bounds); k++)
        printf("%-10s %.3f\n", wk_ops[bounds[k].op].name, worst[k]);
    return 0;
}
