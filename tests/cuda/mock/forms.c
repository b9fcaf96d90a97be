/* The subset of PTX's instructions that the interpreter runs. Arithmetic on floats must name its rounding,
 * since ptxas may otherwise fuse a multiply and an add. */
#include <stdio.h>
#include <string.h>

#include "ptx.h"

#define T(type) (1u << (type))
enum {
    SIGNED = T(S16) | T(S32) | T(S64),
    UNSIGNED = T(U16) | T(U32) | T(U64),
    INTEGERS = SIGNED | UNSIGNED,
    WORDS = T(S32) | T(S64) | T(U32) | T(U64),
    NARROW = INTEGERS & ~(T(S64) | T(U64)),
    BITS = T(B16) | T(B32) | T(B64),
    WORD_BITS = T(B32) | T(B64),
    FLOATS = T(F32) | T(F64),
    NUMBERS = INTEGERS | FLOATS,
    STORED = NUMBERS | BITS | T(B8) | T(U8) | T(S8),
    CONVERTED = NUMBERS | T(U8) | T(S8) | T(F16),
    SUMMED = T(U32) | T(S32) | T(U64) | FLOATS,
};

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
static const form forms[] = {
    {"mov", "t=t", NUMBERS | BITS | T(PRED), MOV},
    {"cvta.to.global", "t=t", T(U64), MOV},
    {"add", "t=tt", INTEGERS, ADD},
    {"sub", "t=tt", INTEGERS, SUB},
    {"mul.lo", "t=tt", INTEGERS, MUL},
    {"mul.hi", "t=tt", INTEGERS, MUL_HI},
    {"mul.wide", "w=tt", NARROW, MUL_WIDE},
    {"mad.lo", "t=ttt", INTEGERS, MAD},
    {"mad.wide", "w=ttw", NARROW, MAD_WIDE},
    {"div", "t=tt", INTEGERS, DIV},
    {"rem", "t=tt", INTEGERS, REM},
    {"add.cc", "tc=tt", WORDS, ADD_CARRY},
    {"addc", "t=ttc", WORDS, ADD_CARRY},
    {"addc.cc", "tc=ttc", WORDS, ADD_CARRY},
    {"neg", "t=t", SIGNED | FLOATS, NEG},
    {"abs", "t=t", SIGNED | FLOATS, ABS},
    {"min", "t=tt", NUMBERS, MIN},
    {"max", "t=tt", NUMBERS, MAX},
    {"add.rn", "t=tt", FLOATS, ADD},
    {"sub.rn", "t=tt", FLOATS, SUB},
    {"mul.rn", "t=tt", FLOATS, MUL},
    {"div.rn", "t=tt", FLOATS, DIV},
    {"fma.rn", "t=ttt", FLOATS, MAD},
    {"sqrt.rn", "t=t", FLOATS, SQRT},
    {"copysign", "t=tt", FLOATS, COPYSIGN},
    {"and", "t=tt", BITS | T(PRED), AND},
    {"or", "t=tt", BITS | T(PRED), OR},
    {"xor", "t=tt", BITS | T(PRED), XOR},
    {"not", "t=t", BITS | T(PRED), NOT},
    {"shl", "t=tu", BITS, SHL},
    {"shr", "t=tu", BITS | INTEGERS, SHR},
    {"bfe", "t=tuu", WORDS, BFE},
    {"bfi", "t=ttuu", WORD_BITS, BFI},
    {"clz", "u=t", WORD_BITS, CLZ},
    {"selp", "t=ttp", NUMBERS | BITS, SELP},
    {"setp.eq", "p=tt", NUMBERS | BITS, SETP, EQUAL},
    {"setp.ne", "p=tt", NUMBERS | BITS, SETP, LESS | GREATER},
    {"setp.lt", "p=tt", NUMBERS, SETP, LESS},
    {"setp.le", "p=tt", NUMBERS, SETP, LESS | EQUAL},
    {"setp.gt", "p=tt", NUMBERS, SETP, GREATER},
    {"setp.ge", "p=tt", NUMBERS, SETP, GREATER | EQUAL},
    {"setp.lo", "p=tt", UNSIGNED, SETP, LESS},
    {"setp.ls", "p=tt", UNSIGNED, SETP, LESS | EQUAL},
    {"setp.hi", "p=tt", UNSIGNED, SETP, GREATER},
    {"setp.hs", "p=tt", UNSIGNED, SETP, GREATER | EQUAL},
    {"setp.equ", "p=tt", FLOATS, SETP, UNORDERED | EQUAL},
    {"setp.neu", "p=tt", FLOATS, SETP, UNORDERED | LESS | GREATER},
    {"setp.ltu", "p=tt", FLOATS, SETP, UNORDERED | LESS},
    {"setp.leu", "p=tt", FLOATS, SETP, UNORDERED | LESS | EQUAL},
    {"setp.gtu", "p=tt", FLOATS, SETP, UNORDERED | GREATER},
    {"setp.geu", "p=tt", FLOATS, SETP, UNORDERED | GREATER | EQUAL},
    {"setp.num", "p=tt", FLOATS, SETP, LESS | EQUAL | GREATER},
    {"setp.nan", "p=tt", FLOATS, SETP, UNORDERED},
    {"cvt", "r=f", CONVERTED, CVT, EXACT},
    {"cvt.rn", "r=f", CONVERTED, CVT, RN},
    {"cvt.rni", "r=f", CONVERTED, CVT, RNI},
    {"cvt.rzi", "r=f", CONVERTED, CVT, RZI},
    {"cvt.rmi", "r=f", CONVERTED, CVT, RMI},
    {"cvt.rpi", "r=f", CONVERTED, CVT, RPI},
    {"ld.param", "r=a", STORED, LOAD, PLAIN, PARAM},
    {"ld.shared", "r=a", STORED, LOAD, PLAIN, SHARED},
    {"ld.global", "r=a", STORED, LOAD, PLAIN},
    {"ld.global.nc", "r=a", STORED, LOAD, NON_COHERENT},
    {"ld.volatile.global", "r=a", STORED, LOAD, VOLATILE},
    {"st.shared", "=ar", STORED, STORE, PLAIN, SHARED},
    {"st.global", "=ar", STORED, STORE},
    {"st.volatile.global", "=ar", STORED, STORE},
    {"atom.global.cas", "t=att", WORD_BITS, ATOMIC, CAS},
    {"atom.global.add", "t=at", SUMMED, ATOMIC, ADD},
    {"atom.global.min", "t=at", WORDS, ATOMIC, MIN},
    {"atom.global.max", "t=at", WORDS, ATOMIC, MAX},
    {"red.global.add", "=at", SUMMED, ATOMIC, ADD},
    {"red.global.min", "=at", WORDS, ATOMIC, MIN},
    {"red.global.max", "=at", WORDS, ATOMIC, MAX},
    {"shfl.sync.bfly", "t=tuuu", T(B32), SHUFFLE},
    {"bar.sync", "=u", 0, BARRIER},
    {"bra", "=l", 0, BRANCH},
    {"ret", "=", 0, RETURN},
    {"trap", "=", 0, TRAP},
};
static const form pack = {"mov", "t=h", WORD_BITS, PACK}, unpack = {"mov", "h=t", WORD_BITS, UNPACK};

static bool cut_suffix(char *name, const char *suffix) {
    char *dot = strrchr(name, '.');
    if (!dot || strcmp(dot + 1, suffix) != 0) return false;
    *dot = 0;
    return true;
}

static ptx_type cut_type(char *name) {
    ptx_type type = PRED;
    while (type < TYPES && !cut_suffix(name, type_names[type])) type++;
    return type;
}

/* A conversion names a rounding exactly when the ISA asks for one. */
static bool rounds_as_it_must(const instruction *in) {
    if (!is_float(in->from)) return in->mode == (is_float(in->type) ? RN : EXACT);
    if (!is_float(in->type) || in->type == in->from) return in->mode >= RNI;
    return in->mode == (in->type < in->from ? RN : EXACT);
}

const char *const type_names[TYPES] = {"pred", "b8", "b16", "b32", "b64", "u8",  "u16", "u32",
                                       "u64",  "s8", "s16", "s32", "s64", "f16", "f32", "f64"};

const form *decode(const char *name, bool braces_first, bool braces_later, instruction *in) {
    char stem[64];
    snprintf(stem, sizeof stem, "%s", name);
    in->type = in->from = cut_type(stem);
    if (!strncmp(stem, "cvt.", 4)) in->type = cut_type(stem);
    in->vector = cut_suffix(stem, "v2") ? 2 : cut_suffix(stem, "v4") ? 4 : 1;

    const form *found = forms;
    while (strcmp(found->name, stem) != 0)
        if (++found == forms + COUNT(forms)) return NULL;
    if (found == forms) found = braces_first ? &unpack : braces_later ? &pack : found;
    in->op = found->op;
    in->mode = found->mode;
    in->space = found->space;

    if (!found->types) return in->type == TYPES && in->vector == 1 ? found : NULL;
    if (!(found->types & T(in->type)) || !(found->types & T(in->from))) return NULL;
    if (in->vector > 1 && ((in->op != LOAD && in->op != STORE) || in->vector * bits_of(in->type) > 128))
        return NULL;
    return in->op != CVT || rounds_as_it_must(in) ? found : NULL;
}
