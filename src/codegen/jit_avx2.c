/* Encodes a chain for AVX2, under the System V calling convention.
 *
 * rdi holds the places, rsi the end and rdx the block's offset in bytes; rax and rcx point to a link's tiles.
 * ymm0 to ymm11 are the carry, ymm12 and ymm13 a link's scalars, and the last two are temporaries. */
#include "base/memory.h"
#include "codegen/jit.h"

enum { VECTOR_BYTES = 32, WIDTH = WK_JIT_BLOCK * 4 / VECTOR_BYTES, MOST_LINK_BYTES = 128 + 96 * WIDTH };
enum { FIRST_SCALAR = WIDTH, SPARE = 14, LOADED = 15 };
enum { RAX = 0, RDX = 2, RDI = 7 };

/* An opcode, with 0x100 set for those behind the prefix 66 0F 38 rather than 0F. */
typedef enum {
    LOAD = 0x10,
    STORE = 0x11,
    SQRT = 0x51,
    AND = 0x54,
    AND_NOT = 0x55,
    OR = 0x56,
    XOR = 0x57,
    ADD = 0x58,
    MUL = 0x59,
    SUB = 0x5c,
    MIN = 0x5d,
    DIV = 0x5e,
    MAX = 0x5f,
    COMPARE = 0xc2,
    BROADCAST = 0x118,
    FMA_213 = 0x1a8,
    FMA_231 = 0x1b8,
} opcode;

typedef enum { EQUAL = 0, LESS = 1, AT_MOST = 2, UNEQUAL = 4 } predicate;

/* A vector register, or the memory at a general register plus a displacement. */
typedef struct {
    int number;
    bool in_memory;
    int displacement;
} operand;

typedef struct {
    uint8_t *next;
} encoder;

static operand ymm(int number) { return (operand){.number = number}; }
static void byte(encoder *self, int value) { *self->next++ = (uint8_t)value; }

static void word(encoder *self, int32_t value) {
    for (int shift = 0; shift < 32; shift += 8) byte(self, (int)((uint32_t)value >> shift));
}

static void mod_rm(encoder *self, int reg, operand last) {
    byte(self, (last.in_memory ? 0x80 : 0xc0) | (reg & 7) << 3 | (last.number & 7));
    if (last.in_memory) word(self, last.displacement);
}

/* `middle` is 0 for an instruction that has no such operand. */
static void vex(encoder *self, opcode code, int reg, int middle, operand last) {
    bool extended = code & 0x100;
    byte(self, 0xc4);
    byte(self, (reg < 8) << 7 | 0x40 | (last.number < 8) << 5 | (extended ? 2 : 1));
    byte(self, (15 - middle) << 3 | 4 | extended);
    byte(self, (int)code);
    mod_rm(self, reg, last);
}

static int in_register(encoder *self, operand value) {
    if (value.in_memory) vex(self, LOAD, LOADED, 0, value);
    return value.in_memory ? LOADED : value.number;
}

static operand binary(encoder *self, opcode code, int result, operand a, operand b) {
    vex(self, code, result, in_register(self, a), b);
    return ymm(result);
}

static operand compare(encoder *self, predicate test, int result, operand a, operand b) {
    binary(self, COMPARE, result, a, b);
    byte(self, (int)test);
    return ymm(result);
}

/* Points the general register to a place: to a scalar, or to the block's part of a tile. */
static operand point(encoder *self, int general, int place, bool is_tile) {
    byte(self, 0x48), byte(self, 0x8b), mod_rm(self, general, (operand){RDI, true, 8 * place});
    if (is_tile) byte(self, 0x48), byte(self, 0x01), mod_rm(self, RDX, (operand){.number = general});
    return (operand){general, true, 0};
}

static operand vector_of(operand first, int index) {
    if (first.in_memory) first.displacement = index * VECTOR_BYTES;
    return first;
}

/* As apply in isa/chain.c. One of the operands is the carry, `to`. False if the op has no encoding. */
static bool encode_op(encoder *self, int op, int to, operand x, operand y, operand z) {
    operand spare;
    switch (op) {
    case WK_OP_sqrt: vex(self, SQRT, to, 0, x); break;
    case WK_OP_add: binary(self, ADD, to, x, y); break;
    case WK_OP_sub: binary(self, SUB, to, x, y); break;
    case WK_OP_mul: binary(self, MUL, to, x, y); break;
    case WK_OP_div: binary(self, DIV, to, x, y); break;
    case WK_OP_and: binary(self, AND, to, x, y); break;
    case WK_OP_or: binary(self, OR, to, x, y); break;
    case WK_OP_xor: binary(self, XOR, to, x, y); break;
    case WK_OP_eq: compare(self, EQUAL, to, x, y); break;
    case WK_OP_ne: compare(self, UNEQUAL, to, x, y); break;
    case WK_OP_lt: compare(self, LESS, to, x, y); break;
    case WK_OP_le: compare(self, AT_MOST, to, x, y); break;
    case WK_OP_mul_add: binary(self, ADD, to, binary(self, MUL, SPARE, x, y), z); break;
    case WK_OP_mul_sub: binary(self, SUB, to, binary(self, MUL, SPARE, x, y), z); break;
    case WK_OP_at_least: binary(self, MAX, to, y, x); break;
    case WK_OP_clamp: binary(self, MIN, to, z, binary(self, MAX, SPARE, y, x)); break;
    case WK_OP_outside:
        spare = compare(self, AT_MOST, SPARE, x, y);
        binary(self, OR, to, spare, compare(self, AT_MOST, to, z, x));
        break;
    case WK_OP_within:
        spare = compare(self, AT_MOST, SPARE, y, x);
        binary(self, AND, to, spare, compare(self, AT_MOST, to, x, z));
        break;
    case WK_OP_select:
        spare = binary(self, AND, SPARE, x, y);
        binary(self, OR, to, spare, binary(self, AND_NOT, to, x, z));
        break;
    case WK_OP_fma:
        if (!z.in_memory && z.number == to)
            binary(self, FMA_231, to, x, y);
        else
            binary(self, FMA_213, to, y, z);
        break;
    default: return false;
    }
    return true;
}

static int operand_count(int op) {
    return op < WK_OP_COUNT ? wk_ops[op].operand_count : op == WK_OP_at_least ? 2 : 3;
}

static bool encode_link_op(encoder *self, const wk_link *link) {
    int op = link->code / WK_LINK_CODE(1, 0, 0), form = link->code % WK_LINK_CODE(1, 0, 0);
    int carried = form / WK_LINK_CODE(0, 1, 0), scalars = form % WK_LINK_CODE(0, 1, 0);
    bool squares = op == WK_OP_mul && carried == WK_BOTH_CARRIED;
    operand others[2] = {{0}};
    for (int i = 0; !squares && i < operand_count(op) - 1; i++) {
        bool is_scalar = scalars >> i & 1;
        others[i] = point(self, RAX + i, link->operands[i], !is_scalar);
        if (is_scalar) vex(self, BROADCAST, FIRST_SCALAR + i, 0, others[i]);
        if (is_scalar) others[i] = ymm(FIRST_SCALAR + i);
    }
    for (int v = 0; v < WIDTH; v++) {
        operand all[3];
        for (int i = 0; i < 3; i++)
            all[i] = squares || i == carried ? ymm(v) : vector_of(others[i - (i > carried)], v);
        if (!encode_op(self, op, v, all[0], all[1], all[2])) return false;
    }
    return true;
}

static void move_carry(encoder *self, opcode code, int place) {
    operand first = point(self, RAX, place, code != BROADCAST);
    for (int v = 0; v < WIDTH; v++) vex(self, code, v, 0, vector_of(first, code == BROADCAST ? 0 : v));
}

static void bytes(encoder *self, const uint8_t *values, size_t count) {
    for (size_t i = 0; i < count; i++) byte(self, values[i]);
}

/* Returns the code's length, or 0 if a link has no encoding. */
static size_t encode_chain(const wk_link *links, int count, uint8_t *draft) {
    static const uint8_t prologue[] = {0xf3, 0x0f, 0x1e, 0xfa, /* endbr64 */
                                       0x48, 0xc1, 0xe6, 0x02, /* shl rsi, 2 */
                                       0x31, 0xd2},            /* xor edx, edx */
        advance[] = {0x48, 0x81, 0xc2},                        /* add rdx, ... */
        repeat[] = {0x48, 0x39, 0xf2, 0x0f, 0x82},             /* cmp rdx, rsi; jb ... */
        epilogue[] = {0xc5, 0xf8, 0x77, 0xc3};                 /* vzeroupper; ret */
    encoder self = {draft};
    bytes(&self, prologue, sizeof prologue);
    const uint8_t *top = self.next;
    for (const wk_link *link = links; link < links + count; link++) {
        if (link->flags & (WK_LINK_LOADS | WK_LINK_SPLATS))
            move_carry(&self, link->flags & WK_LINK_LOADS ? LOAD : BROADCAST, link->source);
        if (!encode_link_op(&self, link)) return 0;
        if (link->flags & WK_LINK_STORES) move_carry(&self, STORE, link->destination);
    }
    bytes(&self, advance, sizeof advance);
    word(&self, WIDTH * VECTOR_BYTES);
    bytes(&self, repeat, sizeof repeat);
    word(&self, (int32_t)(top - (self.next + 4)));
    bytes(&self, epilogue, sizeof epilogue);
    return (size_t)(self.next - draft);
}

wk_native_chain *wk_jit_avx2(const wk_link *links) {
    int count = wk_chain_length(links);
    uint8_t *draft = wk_alloc((size_t)(count + 1) * MOST_LINK_BYTES);
    size_t length = draft ? encode_chain(links, count, draft) : 0;
    void *code = length ? wk_intern_code(draft, length) : NULL;
    wk_free(draft);
    return (wk_native_chain *)code;
}
