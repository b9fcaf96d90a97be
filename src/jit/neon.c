/* The encoder for AArch64. It leaves alone v8 to v15, which a function must preserve. v31 is a temporary, and
 * x17 holds addresses that no instruction can form. */
#include "jit/machine.h"

enum { REGISTERS = 23, POINTERS = 17 - WK_FIRST_POINTER, TEMPORARY = 31, ADDRESS = 17 };

/* Instructions with their register fields 0. */
#define DOUBLES 0x00400000u
#define FCMEQ 0x4e20e400u
#define FCMGE 0x6e20e400u
#define FCMGT 0x6ea0e400u
#define ORR 0x4ea01c00u
#define NOT 0x6e205800u
#define BSL 0x6e601c00u
#define BIT 0x6ea01c00u
#define BIF 0x6ee01c00u
#define WIDEN_BYTES 0x2f08a400u
#define WIDEN_WORDS 0x2f10a400u
#define NARROW_TO_BYTES 0x0e212800u
#define NARROW_TO_WORDS 0x0e612800u
#define HIGH_HALF 0x40000000u
#define DUPLICATE 0x4e000400u
#define READ_LANE 0x0e043c00u
#define LOAD_LANE 0x0d408000u
#define READS 0x00400000u
#define ADD_REGISTER 0x8b000000u
#define ADD_IMMEDIATE 0x91000000u
#define SUB_IMMEDIATE 0xd1000000u
#define SHIFTED_BY_12 0x00400000u
#define STORE_GENERAL 0xf9000000u

typedef enum { SPECIAL, UNARY, BINARY, REVERSED, NEGATED, TWICE, LEFT, RIGHT, FUSED } form;

typedef struct {
    form form;
    uint32_t bits;
} encoding;

static const encoding encodings[WK_VECTOR_OP_END] = {
    [WK_V_MOVE] = {TWICE, ORR},
    [WK_V_SQRT] = {UNARY, 0x6ea1f800},
    [WK_V_D_SQRT] = {UNARY, 0x6ea1f800 | DOUBLES},
    [WK_V_NEAREST] = {UNARY, 0x4e218800},
    [WK_V_FLOOR] = {UNARY, 0x4e219800},
    [WK_V_CEIL] = {UNARY, 0x4ea18800},
    [WK_V_TRUNC] = {UNARY, 0x4ea19800},
    [WK_V_FROM_INTEGER] = {UNARY, 0x4e21d800},
    [WK_V_TO_INTEGER] = {UNARY, 0x4ea1b800},
    [WK_V_FROM_HALF] = {SPECIAL, 0x0e217800},
    [WK_V_TO_HALF] = {SPECIAL, 0x0e216800},
    [WK_V_SHIFT_LEFT] = {LEFT, 0x4f005400},
    [WK_V_SHIFT_RIGHT] = {RIGHT, 0x6f000400},
    [WK_V_SHIFT_SIGNED] = {RIGHT, 0x4f000400},
    [WK_V_SWAP_4] = {UNARY, 0x4ea00800},
    [WK_V_SWAP_8] = {TWICE, 0x6e004000},
    [WK_V_D_FROM_LOW] = {UNARY, 0x0e617800},
    [WK_V_D_FROM_HIGH] = {UNARY, 0x0e617800 | HIGH_HALF},
    [WK_V_L_FROM_LOW] = {UNARY, 0x0f20a400},
    [WK_V_L_FROM_HIGH] = {UNARY, 0x0f20a400 | HIGH_HALF},
    [WK_V_D_NARROW] = {SPECIAL, 0x0e616800},
    [WK_V_L_NARROW] = {BINARY, 0x4e801800},
    [WK_V_ADD] = {BINARY, 0x4e20d400},
    [WK_V_SUB] = {BINARY, 0x4ea0d400},
    [WK_V_MUL] = {BINARY, 0x6e20dc00},
    [WK_V_DIV] = {BINARY, 0x6e20fc00},
    [WK_V_EQ] = {BINARY, FCMEQ},
    [WK_V_NE] = {NEGATED, FCMEQ},
    [WK_V_LT] = {REVERSED, FCMGT},
    [WK_V_LE] = {REVERSED, FCMGE},
    [WK_V_AND] = {BINARY, 0x4e201c00},
    [WK_V_OR] = {BINARY, ORR},
    [WK_V_XOR] = {BINARY, 0x6e201c00},
    [WK_V_I_ADD] = {BINARY, 0x4ea08400},
    [WK_V_I_SUB] = {BINARY, 0x6ea08400},
    [WK_V_I_MUL] = {BINARY, 0x4ea09c00},
    [WK_V_I_MAX] = {BINARY, 0x4ea06400},
    [WK_V_I_MIN] = {BINARY, 0x4ea06c00},
    [WK_V_I_MIN_UNSIGNED] = {BINARY, 0x6ea06c00},
    [WK_V_I_EQ] = {BINARY, 0x6ea08c00},
    [WK_V_I_GT] = {BINARY, 0x4ea03400},
    [WK_V_D_ADD] = {BINARY, 0x4e20d400 | DOUBLES},
    [WK_V_D_SUB] = {BINARY, 0x4ea0d400 | DOUBLES},
    [WK_V_D_MUL] = {BINARY, 0x6e20dc00 | DOUBLES},
    [WK_V_D_DIV] = {BINARY, 0x6e20fc00 | DOUBLES},
    [WK_V_D_EQ] = {BINARY, FCMEQ | DOUBLES},
    [WK_V_D_NE] = {NEGATED, FCMEQ | DOUBLES},
    [WK_V_D_LT] = {REVERSED, FCMGT | DOUBLES},
    [WK_V_D_LE] = {REVERSED, FCMGE | DOUBLES},
    [WK_V_L_ADD] = {BINARY, 0x4ea08400 | DOUBLES},
    [WK_V_L_SUB] = {BINARY, 0x6ea08400 | DOUBLES},
    [WK_V_L_EQ] = {BINARY, 0x6ea08c00 | DOUBLES},
    [WK_V_L_GT] = {BINARY, 0x4ea03400 | DOUBLES},
    [WK_V_FMA] = {FUSED, 0x4e20cc00},
    [WK_V_D_FMA] = {FUSED, 0x4e20cc00 | DOUBLES},
};

/* By the bytes that they store. */
static const uint32_t stores[] = {
    [1] = 0x3d000000, [2] = 0x7d000000, [4] = 0xbd000000, [8] = 0xfd000000, [16] = 0x3d800000};

static void put(uint8_t **next, uint32_t bits, int result, int first, int second) {
    bits |= (uint32_t)result | (uint32_t)first << 5 | (uint32_t)second << 16;
    for (int shift = 0; shift < 32; shift += 8) *(*next)++ = (uint8_t)(bits >> shift);
}

static void access(uint8_t **next, uint32_t bits, int bytes, int reg, wk_memory_operand at) {
    if (at.index != WK_UNUSED) {
        put(next, ADD_REGISTER | (uint32_t)__builtin_ctz((unsigned)at.scale) << 10, ADDRESS, at.base,
            at.index);
        at.base = ADDRESS;
    }
    if (at.offset / bytes >= 4096) {
        put(next, ADD_IMMEDIATE | SHIFTED_BY_12 | (uint32_t)at.offset / 4096 << 10, ADDRESS, at.base, 0);
        at = (wk_memory_operand){.base = ADDRESS, .offset = at.offset % 4096};
    }
    put(next, bits | (uint32_t)(at.offset / bytes) << 10, reg, at.base, 0);
}

static void move(uint8_t **next, int to, int from) {
    if (to != from) put(next, ORR, to, from, from);
}

static void select_lanes(uint8_t **next, int result, int mask, int yes, int no) {
    if (result == yes) {
        put(next, BIF, result, no, mask);
    } else if (result == no) {
        put(next, BIT, result, yes, mask);
    } else {
        move(next, result, mask);
        put(next, BSL, result, yes, no);
    }
}

/* fmax and fmin treat NaNs and zeros otherwise. */
static void extreme(uint8_t **next, bool highest, int result, int a, int b) {
    int mask = result == a || result == b ? TEMPORARY : result;
    put(next, FCMGT, mask, highest ? a : b, highest ? b : a);
    select_lanes(next, result, mask, a, b);
}

static void load(uint8_t **next, int result, int size, wk_memory_operand at) {
    int bytes = size < 4 ? 4 * size : 16;
    access(next, stores[bytes] | READS, bytes, result, at);
    if (size == 1) put(next, WIDEN_BYTES, result, result, 0);
    if (size < 4) put(next, WIDEN_WORDS, result, result, 0);
}

static void store(uint8_t **next, int source, int size, wk_memory_operand at) {
    int bytes = size < 4 ? 4 * size : 16;
    if (size < 4) put(next, NARROW_TO_WORDS, TEMPORARY, source, 0);
    if (size == 1) put(next, NARROW_TO_BYTES, TEMPORARY, TEMPORARY, 0);
    access(next, stores[bytes], bytes, size < 4 ? TEMPORARY : source, at);
}

static void gather(uint8_t **next, int result, int indices, int table) {
    for (uint32_t lane = 0; lane < 4; lane++) {
        put(next, READ_LANE | lane << 19, ADDRESS, indices, 0);
        put(next, ADD_REGISTER | 2 << 10, ADDRESS, table, ADDRESS);
        put(next, LOAD_LANE | lane / 2 << 30 | lane % 2 << 12, result, ADDRESS, 0);
    }
}

static int vector_register(int number) { return number < 8 ? number : number + 8; }

static void encode_special(uint8_t **next, const wk_machine_instruction *in, int result, int a, int b,
                           int c) {
    uint32_t bits = encodings[in->op].bits;
    switch (in->op) {
    case WK_V_FROM_HALF: put(next, NARROW_TO_WORDS, result, a, 0), put(next, bits, result, result, 0); break;
    case WK_V_TO_HALF: put(next, bits, result, a, 0), put(next, WIDEN_WORDS, result, result, 0); break;
    case WK_V_D_NARROW: put(next, bits, result, a, 0), put(next, bits | HIGH_HALF, result, b, 0); break;
    case WK_V_GREATER:
    case WK_V_LESSER: extreme(next, in->op == WK_V_GREATER, result, a, b); break;
    case WK_V_SELECT: select_lanes(next, result, a, b, c); break;
    case WK_V_LOAD: load(next, result, in->size, in->address); break;
    case WK_V_STORE: store(next, a, in->size, in->address); break;
    case WK_V_GATHER: gather(next, result, a, in->address.base); break;
    case WK_V_BROADCAST:
        access(next, stores[in->size] | READS, in->size, result, in->address);
        put(next, DUPLICATE, result, result, in->size);
        break;
    default: access(next, stores[in->size], in->size, a, in->address);
    }
}

static void encode_vector(uint8_t **next, const wk_machine_instruction *in) {
    uint32_t bits = encodings[in->op].bits;
    int result = vector_register(in->result), a = vector_register(in->sources[0]),
        b = vector_register(in->sources[1]), c = vector_register(in->sources[2]);
    switch (encodings[in->op].form) {
    case UNARY: put(next, bits, result, a, 0); break;
    case BINARY: put(next, bits, result, a, b); break;
    case REVERSED: put(next, bits, result, b, a); break;
    case NEGATED: put(next, bits, result, a, b), put(next, NOT, result, result, 0); break;
    case TWICE: put(next, bits, result, a, a); break;
    case LEFT: put(next, bits, result, a, 32 + in->immediate); break;
    case RIGHT: put(next, bits, result, a, 64 - in->immediate); break;
    case FUSED: move(next, result, c), put(next, bits, result, a, b); break;
    case SPECIAL: encode_special(next, in, result, a, b, c); break;
    }
}

static void encode_general(uint8_t **next, const wk_machine_instruction *in) {
    const uint32_t branch_target = 0xd503245f, leave = 0xd65f03c0, clear = 0xd2800000, compare = 0xf100001f,
                   branch = 0x54000000;
    enum { IF_LESS = 0xb, UNLESS_LESS = 0xa };
    uint32_t magnitude = (uint32_t)(in->immediate < 0 ? -in->immediate : in->immediate) << 10;
    switch (in->op) {
    case WK_G_ENTER: put(next, branch_target, 0, 0, 0); break;
    case WK_G_LEAVE: put(next, leave, 0, 0, 0); break;
    case WK_G_LOAD: access(next, STORE_GENERAL | READS, 8, in->result, in->address); break;
    case WK_G_STORE: access(next, STORE_GENERAL, 8, in->sources[0], in->address); break;
    case WK_G_CLEAR: put(next, clear, in->result, 0, 0); break;
    case WK_G_ADD: put(next, ADD_REGISTER, in->result, in->result, in->sources[0]); break;
    case WK_G_INCREASE:
        put(next, (in->immediate < 0 ? SUB_IMMEDIATE : ADD_IMMEDIATE) | magnitude, in->result, in->result, 0);
        break;
    case WK_G_SET_MASKS: break;
    default:
        put(next, compare | magnitude, 0, in->sources[0], 0);
        put(next, branch | ((uint32_t)(in->address.offset / 4 - 1) & 0x7ffff) << 5,
            in->op == WK_G_IF_BELOW ? IF_LESS : UNLESS_LESS, 0, 0);
    }
}

static uint8_t *encode(uint8_t *to, const wk_machine_instruction *in) {
    (in->op < WK_VECTOR_OP_END ? encode_vector : encode_general)(&to, in);
    return to;
}

static wk_freedom freedom(wk_machine_op op) {
    return (wk_freedom){0, encodings[op].form == FUSED ? 4 : op == WK_V_D_NARROW ? 1 : 7};
}

const wk_encoder wk_neon_encoder = {16, REGISTERS, POINTERS, 0, freedom, encode, false};
