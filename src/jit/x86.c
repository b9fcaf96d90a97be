/* The encoders for AVX2 and AVX-512, under the System V calling convention. An instruction has the same
 * opcode behind either prefix. The last vector register is a temporary, as is k1; k2 and k3 mask a tail. */
#include "jit/machine.h"
#include <string.h>

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 };
static const int generals[] = {RDI, RSI, RCX, RDX, RAX, R8, R9, R10, R11, RBX, RBP, R12, R13, R14, R15};
static const int preserved[] = {RBX, RBP, R12, R13, R14, R15};
enum { POINTERS = sizeof generals / sizeof *generals - WK_FIRST_POINTER };
enum { PRESERVED = sizeof preserved / sizeof *preserved, K1 = 1, K2 = 2, K3 = 3 };

/* An opcode is its last byte and these bits: the implied prefix, the escape, and the rest. */
enum {
    P66 = 1 << 8,
    PF3 = 2 << 8,
    PF2 = 3 << 8,
    M0F = 1 << 10,
    M38 = 2 << 10 | P66,
    M3A = 3 << 10 | P66,
    F3_38 = 2 << 10 | PF3,
    EVEX_W = 1 << 12,
    VEX_W = 1 << 13,
    XMM = 1 << 14,     /* 128 bits, whatever the vectors' length */
    PARTIAL = 1 << 15, /* reads or writes less than a vector, so EVEX scales its displacement otherwise */
    PD = P66 | M0F | EVEX_W,
};

enum {
    LOAD = M0F | 0x10,
    STORE = M0F | 0x11,
    LOAD_BYTES = PF2 | M0F | 0x6f,
    MOVE = M0F | 0x28,
    XOR = M0F | 0x57,
    SHUFFLE = M0F | 0xc6,
    EQUAL_INTEGERS = P66 | M0F | 0x76,
    PERMUTE_DOUBLES = M3A | EVEX_W | VEX_W | 0x01,
    WIDEN_BYTES = M38 | PARTIAL | 0x31,
    WIDEN_WORDS = M38 | PARTIAL | 0x33,
    NARROW_TO_BYTES = F3_38 | PARTIAL | 0x31,
    NARROW_TO_WORDS = F3_38 | PARTIAL | 0x33,
    NARROW_LONGS = F3_38 | PARTIAL | 0x35,
    PACK_TO_WORDS = M38 | XMM | 0x2b,
    PACK_TO_BYTES = P66 | M0F | XMM | 0x67,
    STORE_8_BYTES = M0F | XMM | 0x13,
    MASKED_LOAD = M38 | 0x2c,
    MASKED_STORE = M38 | 0x2e,
    MASK_TO_LANES = F3_38 | 0x38,
    BLEND = M3A | 0x4a,
    TERNARY_LOGIC = M3A | 0x25,
};

typedef enum { SPECIAL, UNARY, BINARY, COMPARE, SHIFT, FROM_HIGH, FUSED } form;

typedef struct {
    form form;
    int opcode;
    int immediate; /* if the opcode takes one; for a shift, the opcode's extension */
} encoding;

static const encoding encodings[WK_VECTOR_OP_END] = {
    [WK_V_MOVE] = {UNARY, LOAD, 0},
    [WK_V_SQRT] = {UNARY, M0F | 0x51, 0},
    [WK_V_D_SQRT] = {UNARY, PD | 0x51, 0},
    [WK_V_NEAREST] = {UNARY, M3A | 0x08, 8},
    [WK_V_FLOOR] = {UNARY, M3A | 0x08, 9},
    [WK_V_CEIL] = {UNARY, M3A | 0x08, 10},
    [WK_V_TRUNC] = {UNARY, M3A | 0x08, 11},
    [WK_V_FROM_INTEGER] = {UNARY, M0F | 0x5b, 0},
    [WK_V_TO_INTEGER] = {UNARY, PF3 | M0F | 0x5b, 0},
    [WK_V_FROM_HALF] = {SPECIAL, M38 | 0x13, 0},
    [WK_V_TO_HALF] = {SPECIAL, M3A | 0x1d, 0},
    [WK_V_SHIFT_LEFT] = {SHIFT, P66 | M0F | 0x72, 6},
    [WK_V_SHIFT_RIGHT] = {SHIFT, P66 | M0F | 0x72, 2},
    [WK_V_SHIFT_SIGNED] = {SHIFT, P66 | M0F | 0x72, 4},
    [WK_V_SWAP_4] = {UNARY, M3A | 0x04, 0xb1},
    [WK_V_SWAP_8] = {UNARY, M3A | 0x04, 0x4e},
    [WK_V_SWAP_16] = {UNARY, PERMUTE_DOUBLES, 0x4e},
    [WK_V_SWAP_32] = {SPECIAL, M3A | 0x23, 0x4e},
    [WK_V_D_FROM_LOW] = {UNARY, M0F | PARTIAL | 0x5a, 0},
    [WK_V_D_FROM_HIGH] = {FROM_HIGH, M0F | PARTIAL | 0x5a, 0},
    [WK_V_L_FROM_LOW] = {UNARY, M38 | PARTIAL | 0x25, 0},
    [WK_V_L_FROM_HIGH] = {FROM_HIGH, M38 | PARTIAL | 0x25, 0},
    [WK_V_D_NARROW] = {SPECIAL, PD | 0x5a, 0},
    [WK_V_ADD] = {BINARY, M0F | 0x58, 0},
    [WK_V_SUB] = {BINARY, M0F | 0x5c, 0},
    [WK_V_MUL] = {BINARY, M0F | 0x59, 0},
    [WK_V_DIV] = {BINARY, M0F | 0x5e, 0},
    [WK_V_GREATER] = {BINARY, M0F | 0x5f, 0},
    [WK_V_LESSER] = {BINARY, M0F | 0x5d, 0},
    [WK_V_EQ] = {COMPARE, M0F | 0xc2, 0},
    [WK_V_NE] = {COMPARE, M0F | 0xc2, 4},
    [WK_V_LT] = {COMPARE, M0F | 0xc2, 1},
    [WK_V_LE] = {COMPARE, M0F | 0xc2, 2},
    [WK_V_AND] = {BINARY, M0F | 0x54, 0},
    [WK_V_OR] = {BINARY, M0F | 0x56, 0},
    [WK_V_XOR] = {BINARY, XOR, 0},
    [WK_V_I_ADD] = {BINARY, P66 | M0F | 0xfe, 0},
    [WK_V_I_SUB] = {BINARY, P66 | M0F | 0xfa, 0},
    [WK_V_I_MUL] = {BINARY, M38 | 0x40, 0},
    [WK_V_I_MAX] = {BINARY, M38 | 0x3d, 0},
    [WK_V_I_MIN] = {BINARY, M38 | 0x39, 0},
    [WK_V_I_MIN_UNSIGNED] = {BINARY, M38 | 0x3b, 0},
    [WK_V_I_EQ] = {COMPARE, EQUAL_INTEGERS, 0},
    [WK_V_I_GT] = {COMPARE, P66 | M0F | 0x66, 0},
    [WK_V_D_ADD] = {BINARY, PD | 0x58, 0},
    [WK_V_D_SUB] = {BINARY, PD | 0x5c, 0},
    [WK_V_D_MUL] = {BINARY, PD | 0x59, 0},
    [WK_V_D_DIV] = {BINARY, PD | 0x5e, 0},
    [WK_V_D_EQ] = {COMPARE, PD | 0xc2, 0},
    [WK_V_D_NE] = {COMPARE, PD | 0xc2, 4},
    [WK_V_D_LT] = {COMPARE, PD | 0xc2, 1},
    [WK_V_D_LE] = {COMPARE, PD | 0xc2, 2},
    [WK_V_L_ADD] = {BINARY, PD | 0xd4, 0},
    [WK_V_L_SUB] = {BINARY, PD | 0xfb, 0},
    [WK_V_L_EQ] = {COMPARE, M38 | EVEX_W | 0x29, 0},
    [WK_V_L_GT] = {COMPARE, M38 | EVEX_W | 0x37, 0},
    [WK_V_FMA] = {FUSED, M38 | 0x98, 0},
    [WK_V_D_FMA] = {FUSED, M38 | EVEX_W | VEX_W | 0x98, 0},
    [WK_V_GATHER] = {SPECIAL, M38 | PARTIAL | 0x92, 0},
};

/* By the size of an element. */
static const int loads[] = {[1] = WIDEN_BYTES, [2] = WIDEN_WORDS, [4] = LOAD, [8] = LOAD | PD};
static const int stores[] = {[1] = NARROW_TO_BYTES, [2] = NARROW_TO_WORDS, [4] = STORE, [8] = STORE | PD};
static const int broadcasts[] = {
    [1] = M38 | 0x78, [2] = M38 | 0x79, [4] = M38 | 0x58, [8] = M38 | EVEX_W | 0x59};
static const int first_stores[] = {
    [1] = M3A | 0x14, [2] = M3A | 0x15, [4] = STORE | PF3, [8] = STORE | PF2 | EVEX_W};

typedef struct {
    uint8_t *next;
    bool evex;
    int temporary;
    wk_memory_operand address; /* in the machine's registers; what the operand WK_UNUSED stands for */
    int mask;                  /* EVEX's field for the next instruction */
    bool zeroes;
} writer;

static void byte(writer *w, int value) { *w->next++ = (uint8_t)value; }

static void word(writer *w, int32_t value) {
    for (int shift = 0; shift < 32; shift += 8) byte(w, (int)((uint32_t)value >> shift));
}

static int bit(int value, int position) { return value > 0 ? value >> position & 1 : 0; }

/* A short displacement counts in `unit`s; 0 if it cannot be used. */
static void operands(writer *w, int reg, int last, int unit) {
    wk_memory_operand at = w->address;
    if (last != WK_UNUSED) {
        byte(w, 0xc0 | (reg & 7) << 3 | (last & 7));
        return;
    }
    bool indexed = at.index != WK_UNUSED, extended = indexed || (at.base & 7) == RSP;
    bool absent = !at.offset && (at.base & 7) != RBP;
    bool is_short = !at.offset || (unit && at.offset % unit == 0 && at.offset / unit <= INT8_MAX);
    byte(w, (absent ? 0 : is_short ? 0x40 : 0x80) | (reg & 7) << 3 | (extended ? RSP : at.base & 7));
    if (extended)
        byte(w, (indexed ? __builtin_ctz((unsigned)at.scale) << 6 | (at.index & 7) << 3 : RSP << 3) |
                    (at.base & 7));
    if (!is_short)
        word(w, at.offset);
    else if (!absent)
        byte(w, at.offset ? at.offset / unit : 0);
}

/* The bits R, X and B, which extend the registers' numbers. */
static int extensions(const writer *w, int reg, int last) {
    return bit(reg, 3) << 2 | (last == WK_UNUSED ? bit(w->address.index, 3) << 1 | bit(w->address.base, 3)
                                                 : bit(last, 4) << 1 | bit(last, 3));
}

static void vex_prefix(writer *w, int opcode, int extension, int middle) {
    int escape = opcode >> 10 & 3, end = (~middle & 15) << 3 | (opcode & XMM ? 0 : 4) | (opcode >> 8 & 3);
    if (escape == 1 && !(extension & 3) && !(opcode & VEX_W)) {
        byte(w, 0xc5), byte(w, (~extension & 4) << 5 | end);
        return;
    }
    byte(w, 0xc4), byte(w, (~extension & 7) << 5 | escape), byte(w, (opcode & VEX_W ? 0x80 : 0) | end);
}

static void vex(writer *w, int opcode, int reg, int middle, int last) {
    vex_prefix(w, opcode, extensions(w, reg, last), middle);
    byte(w, opcode);
    operands(w, reg, last, 1);
}

static void evex(writer *w, int opcode, int reg, int middle, int last) {
    byte(w, 0x62);
    byte(w, (~extensions(w, reg, last) & 7) << 5 | !bit(reg, 4) << 4 | (opcode >> 10 & 3));
    byte(w, (opcode & EVEX_W ? 0x80 : 0) | (~middle & 15) << 3 | 4 | (opcode >> 8 & 3));
    byte(w, w->zeroes << 7 | (opcode & XMM ? 0 : 0x40) | !bit(middle, 4) << 3 | w->mask);
    byte(w, opcode);
    operands(w, reg, last, opcode & (PARTIAL | XMM) ? 0 : 64);
}

/* `middle` is 0 for an instruction that has no such operand. */
static void vector(writer *w, int opcode, int reg, int middle, int last, int immediate) {
    (w->evex ? evex : vex)(w, opcode, reg, middle, last);
    int escape = opcode >> 10 & 3, code = opcode & 0xff;
    if (escape == 3 || (escape == 1 && (code == 0x72 || code == 0xc2 || code == 0xc6))) byte(w, immediate);
}

static void move(writer *w, int to, int from) { vector(w, from == WK_UNUSED ? LOAD : MOVE, to, 0, from, 0); }

/* Returns where the source's high half then lies. */
static int high_half(writer *w, int source) {
    if (source == WK_UNUSED) {
        w->address.offset += w->evex ? 32 : 16;
        return WK_UNUSED;
    }
    vector(w, M3A | (w->evex ? 0x1b : 0x19), source, 0, w->temporary, 1);
    return w->temporary;
}

/* Into the temporary. */
static void pack_words(writer *w, int source) {
    if (w->evex)
        vector(w, NARROW_TO_WORDS, source, 0, w->temporary, 0);
    else
        vector(w, PACK_TO_WORDS, w->temporary, source, high_half(w, source), 0);
}

static void narrow(writer *w, wk_machine_op op, int result, int low, int high) {
    if (op == WK_V_D_NARROW) {
        vector(w, encodings[op].opcode, w->temporary, 0, high, 0);
        vector(w, encodings[op].opcode, result, 0, low, 0);
    } else if (w->evex) {
        vector(w, NARROW_LONGS, high, 0, w->temporary, 0);
        vector(w, NARROW_LONGS, low, 0, result, 0);
    } else {
        vector(w, SHUFFLE, result, low, high, 0x88);
        vector(w, PERMUTE_DOUBLES, result, 0, result, 0xd8);
        return;
    }
    vector(w, M3A | (w->evex ? 0x1a : 0x18), result, result, w->temporary, 1);
}

/* The opcode is that of the order 132; those of 213 and 231 follow. */
static void fused(writer *w, int opcode, int result, int a, int b, int c) {
    if (result == a || result == b) {
        int other = result == a ? b : a;
        vector(w, other == WK_UNUSED ? opcode : opcode + 0x10, result, other == WK_UNUSED ? c : other,
               other == WK_UNUSED ? other : c, 0);
        return;
    }
    if (result != c) move(w, result, c);
    vector(w, opcode + 0x20, result, a, b, 0);
}

static void select_lanes(writer *w, int result, int mask, int yes, int no) {
    if (!w->evex) {
        vector(w, BLEND, result, no, yes, mask << 4);
    } else if (result == yes) {
        vector(w, TERNARY_LOGIC, result, mask, no, 0xe2);
    } else if (result == mask) {
        vector(w, TERNARY_LOGIC, result, no, yes, 0xac);
    } else {
        if (result != no) move(w, result, no);
        vector(w, TERNARY_LOGIC, result, mask, yes, 0xb8);
    }
}

static void gather(writer *w, int result, int indices) {
    enum { SET_MASK = M0F | 0x46 };
    vector(w, XOR, result, result, result, 0);
    if (w->evex)
        vex(w, SET_MASK, K1, 0, 0);
    else
        vector(w, EQUAL_INTEGERS, w->temporary, w->temporary, w->temporary, 0);
    w->address.index = indices;
    w->address.scale = 4;
    w->mask = K1;
    vector(w, encodings[WK_V_GATHER].opcode, result, w->evex ? indices & 16 : w->temporary, WK_UNUSED, 0);
}

static void transfer(writer *w, const wk_machine_instruction *in) {
    bool reads = in->op == WK_V_LOAD;
    int reg = reads ? in->result : in->sources[0];
    if (in->lanes != WK_ALL_LANES && !w->evex) {
        wk_memory_operand elements = w->address;
        w->address = (wk_memory_operand){generals[WK_FRAME], WK_UNUSED, 1, in->immediate};
        move(w, w->temporary, WK_UNUSED);
        w->address = elements;
        vector(w, reads ? MASKED_LOAD : MASKED_STORE, reg, w->temporary, WK_UNUSED, 0);
    } else if (in->lanes != WK_ALL_LANES && reads && in->size < 4) {
        /* Not every emulator keeps a widening load from faulting under its mask. */
        w->mask = K2, w->zeroes = true;
        vector(w, LOAD_BYTES | (in->size == 2 ? EVEX_W : 0), reg, 0, WK_UNUSED, 0);
        w->mask = 0, w->zeroes = false;
        vector(w, loads[in->size], reg, 0, reg, 0);
    } else if (reads || w->evex || in->size >= 4) {
        w->mask = in->lanes == WK_ALL_LANES ? 0 : in->lanes == WK_TAIL_LANES ? K2 : K3;
        w->zeroes = reads && w->mask;
        vector(w, (reads ? loads : stores)[in->size], reg, 0, WK_UNUSED, 0);
    } else {
        pack_words(w, reg);
        if (in->size == 1) vector(w, PACK_TO_BYTES, w->temporary, w->temporary, w->temporary, 0);
        vector(w, in->size == 1 ? STORE_8_BYTES : STORE | XMM, w->temporary, 0, WK_UNUSED, 0);
    }
}

static void encode_special(writer *w, const wk_machine_instruction *in) {
    encoding e = encodings[in->op];
    int result = in->result, a = in->sources[0], b = in->sources[1];
    switch (in->op) {
    case WK_V_FROM_HALF: pack_words(w, a), vector(w, e.opcode, result, 0, w->temporary, 0); break;
    case WK_V_TO_HALF:
        vector(w, e.opcode, a, 0, w->temporary, 0);
        vector(w, WIDEN_WORDS, result, 0, w->temporary, 0);
        break;
    case WK_V_LOAD_HALVES: vector(w, encodings[WK_V_FROM_HALF].opcode, result, 0, WK_UNUSED, 0); break;
    case WK_V_STORE_HALVES: vector(w, encodings[WK_V_TO_HALF].opcode, a, 0, WK_UNUSED, 0); break;
    case WK_V_SWAP_32: vector(w, e.opcode, result, a, a, e.immediate); break;
    case WK_V_D_NARROW:
    case WK_V_L_NARROW: narrow(w, in->op, result, a, b); break;
    case WK_V_SELECT: select_lanes(w, result, a, b, in->sources[2]); break;
    case WK_V_GATHER: gather(w, result, a); break;
    case WK_V_BROADCAST: vector(w, broadcasts[in->size] | PARTIAL, result, 0, WK_UNUSED, 0); break;
    case WK_V_STORE_FIRST: vector(w, first_stores[in->size] | XMM, a, 0, WK_UNUSED, 0); break;
    default: transfer(w, in);
    }
}

static void encode_vector(writer *w, const wk_machine_instruction *in) {
    encoding e = encodings[in->op];
    int result = in->result, a = in->sources[0], b = in->sources[1];
    switch (e.form) {
    case UNARY: vector(w, e.opcode, result, 0, a, e.immediate); break;
    case BINARY: vector(w, e.opcode, result, a, b, 0); break;
    case COMPARE:
        vector(w, e.opcode, w->evex ? K1 : result, a, b, e.immediate);
        if (w->evex) vector(w, MASK_TO_LANES | (e.opcode & EVEX_W), result, 0, K1, 0);
        break;
    case SHIFT: vector(w, e.opcode, e.immediate, result, a, in->immediate); break;
    case FROM_HIGH: vector(w, e.opcode, result, 0, high_half(w, a), 0); break;
    case FUSED: fused(w, e.opcode, result, a, b, in->sources[2]); break;
    case SPECIAL: encode_special(w, in); break;
    }
}

static void general(writer *w, int opcode, int reg, int last) {
    byte(w, 0x48 | extensions(w, reg, last));
    byte(w, opcode);
    operands(w, reg, last, 1);
}

static void push_or_pop(writer *w, int opcode, int reg) {
    if (reg >= R8) byte(w, 0x41);
    byte(w, opcode | (reg & 7));
}

static void encode_general(writer *w, const wk_machine_instruction *in) {
    enum {
        PUSH = 0x50,
        POP = 0x58,
        READ = 0x8b,
        WRITE = 0x89,
        ADD = 0x03,
        SUB = 0x2b,
        WITH_IMMEDIATE = 0x81
    };
    enum { ADD_EXTENSION = 0, COMPARE_EXTENSION = 7, IF_LESS = 0x8c, UNLESS_LESS = 0x8d };
    enum { READ_MASK = M0F | XMM | 0x90 };
    static const uint8_t branch_target[] = {0xf3, 0x0f, 0x1e, 0xfa}, zero_upper[] = {0xc5, 0xf8, 0x77};
    const uint8_t *start = w->next;
    int result = generals[in->result], source = generals[in->sources[0]];
    switch (in->op) {
    case WK_G_ENTER:
        w->next = (uint8_t *)memcpy(w->next, branch_target, sizeof branch_target) + sizeof branch_target;
        for (int i = 0; i < PRESERVED; i++) push_or_pop(w, PUSH, preserved[i]);
        break;
    case WK_G_LEAVE:
        w->next = (uint8_t *)memcpy(w->next, zero_upper, sizeof zero_upper) + sizeof zero_upper;
        for (int i = PRESERVED; i-- > 0;) push_or_pop(w, POP, preserved[i]);
        byte(w, 0xc3);
        break;
    case WK_G_LOAD: general(w, READ, result, WK_UNUSED); break;
    case WK_G_STORE: general(w, WRITE, source, WK_UNUSED); break;
    case WK_G_CLEAR: general(w, SUB, result, result); break;
    case WK_G_ADD: general(w, ADD, result, source); break;
    case WK_G_INCREASE: general(w, WITH_IMMEDIATE, ADD_EXTENSION, result), word(w, in->immediate); break;
    case WK_G_SET_MASKS:
        for (int k = K2; w->evex && k <= K3; k++, w->address.offset += 2) vex(w, READ_MASK, k, 0, WK_UNUSED);
        break;
    default:
        general(w, WITH_IMMEDIATE, COMPARE_EXTENSION, source), word(w, in->immediate);
        byte(w, 0x0f), byte(w, in->op == WK_G_IF_BELOW ? IF_LESS : UNLESS_LESS);
        word(w, in->address.offset - (int32_t)(w->next + 4 - start));
    }
}

static uint8_t *encode(writer w, const wk_machine_instruction *in) {
    w.address = in->address;
    w.address.base = generals[in->address.base];
    if (in->address.index != WK_UNUSED) w.address.index = generals[in->address.index];
    (in->op < WK_VECTOR_OP_END ? encode_vector : encode_general)(&w, in);
    return w.next;
}

static wk_freedom freedom(wk_machine_op op) {
    static const unsigned in_memory[] = {
        [UNARY] = 1, [BINARY] = 2, [COMPARE] = 2, [FROM_HIGH] = 1, [FUSED] = 6};
    return (wk_freedom){op == WK_V_SELECT ? 2 : in_memory[encodings[op].form], op == WK_V_GATHER ? 0 : 7};
}

static uint8_t *encode_avx2(uint8_t *to, const wk_machine_instruction *in) {
    return encode((writer){.next = to, .temporary = 15}, in);
}

static uint8_t *encode_avx512(uint8_t *to, const wk_machine_instruction *in) {
    return encode((writer){.next = to, .evex = true, .temporary = 31}, in);
}

const wk_encoder wk_avx2_encoder = {32, 15, POINTERS, 4, freedom, encode_avx2, true};
const wk_encoder wk_avx512_encoder = {64, 31, POINTERS, 1 + 2 + 4 + 8, freedom, encode_avx512, false};
