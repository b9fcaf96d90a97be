/* What PTX's instructions compute, for a whole warp at a time. Arithmetic never keeps a NaN's payload or
 * sign: the result is the NaN that hardware makes from numbers. */
#include <math.h>
#include <string.h>

#include "ptx.h"

#define NAN_16 0x7fffu
#define NAN_32 0x7fffffffu
#define NAN_64 0xfff8000000000000u

static inline float f32(uint64_t bits) {
    return (union {
               uint32_t bits;
               float value;
           }){(uint32_t)bits}
        .value;
}
static inline double f64(uint64_t bits) {
    return (union {
               uint64_t bits;
               double value;
           }){bits}
        .value;
}
static inline uint64_t from_f32(float value) {
    return isnan(value) ? NAN_32
                        : (union {
                              float value;
                              uint32_t bits;
                          }){value}
                              .bits;
}
static inline uint64_t from_f64(double value) {
    return isnan(value) ? NAN_64
                        : (union {
                              double value;
                              uint64_t bits;
                          }){value}
                              .bits;
}

static double f16(uint64_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? (1024 + fraction) * 0x1p-25 * (1 << exponent)
                                 : fraction * 0x1p-24;
    return bits & 0x8000 ? -size : size;
}

static uint64_t from_f16(double value) {
    if (isnan(value)) return NAN_16;
    uint64_t sign = signbit(value) ? 0x8000 : 0;
    double size = fabs(value);
    if (size >= 65520) return sign | 0x7c00;
    int exponent = size < 0x1p-14 ? -14 : ilogb(size);
    /* The leading one, and any carry out of the fraction, add to the exponent's field. */
    return sign | (((exponent + 14) << 10) + (int)rint(ldexp(size, 10 - exponent)));
}

static uint64_t from_float(ptx_type type, double value) {
    return type == F16 ? from_f16(value) : type == F32 ? from_f32((float)value) : from_f64(value);
}

/* Clamps to the type's range. */
static uint64_t float_to_integer(const instruction *in, double whole) {
    int bits = bits_of(in->type);
    uint64_t sign = sign_of(in->type), largest = low_bits(bits) ^ sign;
    if (isnan(whole)) return in->from == F64 || bits == 64 ? (uint64_t)1 << (bits - 1) : 0;
    if (whole >= (double)largest) return largest;
    if (whole <= -(double)sign) return sign;
    return sign ? (uint64_t)(int64_t)whole : (uint64_t)whole;
}

static uint64_t convert(const instruction *in, uint64_t a) {
    if (!is_float(in->from)) {
        a = extend(a & low_bits(bits_of(in->from)), sign_of(in->from));
        if (!is_float(in->type)) return a;
        /* Going through double would round twice. */
        if (in->type == F32) return from_f32(is_signed(in->from) ? (float)(int64_t)a : (float)a);
        return from_float(in->type, is_signed(in->from) ? (double)(int64_t)a : (double)a);
    }
    double value = in->from == F16 ? f16(a) : in->from == F32 ? f32(a) : f64(a);
    switch (in->mode) {
    case RNI: value = rint(value); break;
    case RZI: value = trunc(value); break;
    case RMI: value = floor(value); break;
    case RPI: value = ceil(value); break;
    default: break;
    }
    return is_float(in->type) ? from_float(in->type, value) : float_to_integer(in, value);
}

static uint64_t extract_field(ptx_type type, uint64_t a, int start, int length) {
    if (!length) return 0;
    int bits = bits_of(type), inside = start >= bits ? 0 : length < bits - start ? length : bits - start;
    uint64_t field = inside ? a >> start & low_bits(inside) : 0;
    bool negative = is_signed(type) && a >> (inside ? start + inside - 1 : bits - 1) & 1;
    return negative ? field | ~low_bits(inside) : field;
}

static uint64_t insert_field(uint64_t field, uint64_t into, int start, int length) {
    return start >= 64 ? into : (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start;
}

/* The interpreter has refused a zero divisor in each lane that counts. */
static uint64_t divide(uint64_t a, uint64_t b, uint64_t sign) {
    if (!b) return 0;
    if (!sign) return a / b;
    return extend(b, sign) == UINT64_MAX ? -a
                                         : (uint64_t)((int64_t)extend(a, sign) / (int64_t)extend(b, sign));
}

static inline __int128 widened(uint64_t a, uint64_t sign) { return (__int128)(a ^ sign) - sign; }

#define A sources[0][i]
#define B sources[1][i]
#define C sources[2][i]
#define D sources[3][i]
#define EACH(value)                                                                                          \
    for (int i = 0; i < WARP; i++) out[i] = (value);                                                         \
    break
#define OUTCOME(a, b) ((a) < (b) ? LESS : (a) == (b) ? EQUAL : (a) > (b) ? GREATER : UNORDERED)

/* min and max pass over one NaN, and put -0 below +0. copysign takes the sign from its first source. */
#define DEFINE_FLOAT_OPS(f, suffix, sign)                                                                    \
    static void compute_##f(const instruction *in, const uint64_t *const *sources, uint64_t *restrict out) { \
        switch (in->op) {                                                                                    \
        case ADD: EACH(from_##f(f(A) + f(B)));                                                               \
        case SUB: EACH(from_##f(f(A) - f(B)));                                                               \
        case MUL: EACH(from_##f(f(A) * f(B)));                                                               \
        case DIV: EACH(from_##f(f(A) / f(B)));                                                               \
        case MAD: EACH(from_##f(fma##suffix(f(A), f(B), f(C))));                                             \
        case SQRT: EACH(from_##f(sqrt##suffix(f(A))));                                                       \
        case NEG: EACH(from_##f(-f(A)));                                                                     \
        case ABS: EACH(from_##f(fabs##suffix(f(A))));                                                        \
        case MIN: EACH(from_##f(f(f(A) == f(B) ? A | B : f(A) < f(B) || isnan(f(B)) ? A : B)));              \
        case MAX: EACH(from_##f(f(f(A) == f(B) ? A & B : f(A) > f(B) || isnan(f(B)) ? A : B)));              \
        case COPYSIGN: EACH((A & (sign)) | (B & ~(sign)));                                                   \
        case SETP: EACH((OUTCOME(f(A), f(B)) & in->mode) != 0);                                              \
        default: __builtin_trap();                                                                           \
        }                                                                                                    \
    }
DEFINE_FLOAT_OPS(f32, f, (uint64_t)1 << 31)
DEFINE_FLOAT_OPS(f64, , (uint64_t)1 << 63)

/* Leaves bits above the result's width, which `compute` clears. Flipping the sign bit orders signed values.
 */
static void compute_bits(const instruction *in, const uint64_t *const *sources, uint64_t *restrict out,
                         uint64_t *restrict second) {
    const int bits = bits_of(in->type);
    const uint64_t sign = sign_of(in->type), mask = low_bits(bits);
    switch (in->op) {
    case MOV: EACH(A);
    case PACK: EACH(A | B << bits / 2);
    case UNPACK: EACH((second[i] = A >> bits / 2, A));
    case ADD: EACH(A + B);
    case SUB: EACH(A - B);
    case MUL: EACH(A * B);
    case MUL_HI: EACH((unsigned __int128)widened(A, sign) * widened(B, sign) >> bits);
    case MUL_WIDE: EACH(extend(A, sign) * extend(B, sign));
    case MAD: EACH(A * B + C);
    case MAD_WIDE: EACH(extend(A, sign) * extend(B, sign) + C);
    case DIV: EACH(divide(A, B, sign));
    case REM: EACH(A - divide(A, B, sign) * B);
    case NEG: EACH(-A);
    case ABS: EACH(A & sign ? -A : A);
    case MIN: EACH((A ^ sign) < (B ^ sign) ? A : B);
    case MAX: EACH((A ^ sign) > (B ^ sign) ? A : B);
    case AND: EACH(A & B);
    case OR: EACH(A | B);
    case XOR: EACH(A ^ B);
    case NOT: EACH(~A);
    case SHL: EACH(B < 64 ? A << B : 0);
    case SHR: EACH(widened(A, sign) >> (B < 64 ? B : 64));
    case BFE: EACH(extract_field(in->type, A, B & 255, C & 255));
    case BFI: EACH(insert_field(A, B, C & 255, D & 255));
    case CLZ: EACH(A ? __builtin_clzll(A) - (64 - bits) : bits);
    case SETP: EACH((OUTCOME(A ^ sign, B ^ sign) & in->mode) != 0);
    case SELP: EACH(C ? A : B);
    case CVT: EACH(extend(convert(in, A) & mask, sign));
    case ADD_CARRY:
        for (int i = 0; i < WARP; i++) {
            unsigned __int128 sum = (unsigned __int128)A + B + (in->source_count == 3 ? C : 0);
            out[i] = sum;
            second[i] = sum >> bits;
        }
        break;
    default: __builtin_trap();
    }
}

void compute(const instruction *in, const uint64_t *const *sources, lanes *results) {
    if (!is_float(in->type) || in->op == MOV || in->op == SELP || in->op == CVT) {
        compute_bits(in, sources, results[0], results[1]);
        const uint64_t mask = low_bits(in->result_bits);
        for (int i = 0; i < WARP; i++) results[0][i] &= mask;
    } else {
        (in->type == F32 ? compute_f32 : compute_f64)(in, sources, results[0]);
    }
}

static float flushed(float value) { return fpclassify(value) == FP_SUBNORMAL ? copysignf(0, value) : value; }

uint64_t atomic_result(const instruction *in, uint64_t old, uint64_t b, uint64_t c) {
    uint64_t sign = sign_of(in->type);
    switch (in->mode) {
    case CAS: return old == b ? c : old;
    case MIN: return (old ^ sign) < (b ^ sign) ? old : b;
    case MAX: return (old ^ sign) > (b ^ sign) ? old : b;
    default:
        if (in->type == F32) return from_f32(flushed(flushed(f32(old)) + flushed(f32(b))));
        return in->type == F64 ? from_f64(f64(old) + f64(b)) : old + b;
    }
}
