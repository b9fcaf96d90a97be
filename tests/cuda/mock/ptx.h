/* The decoded form of a PTX module, between the parser and the interpreter. */
#ifndef MOCK_PTX_H
#define MOCK_PTX_H

#include "mock.h"

typedef enum { PRED, B8, B16, B32, B64, U8, U16, U32, U64, S8, S16, S32, S64, F16, F32, F64, TYPES } ptx_type;

extern const char *const type_names[TYPES];

static inline int bits_of(ptx_type type) {
    return type == PRED ? 1 : type >= F16 ? 16 << (type - F16) : 8 << (type - B8) % 4;
}
static inline bool is_float(ptx_type type) { return type >= F16; }
static inline bool is_signed(ptx_type type) { return type >= S8 && type <= S64; }
static inline uint64_t low_bits(int count) { return count >= 64 ? UINT64_MAX : ((uint64_t)1 << count) - 1; }
/* The sign bit of a signed integer, else 0. */
static inline uint64_t sign_of(ptx_type type) { return (uint64_t)is_signed(type) << (bits_of(type) - 1); }
static inline uint64_t extend(uint64_t value, uint64_t sign) { return (value ^ sign) - sign; }

/* clang-format off */
typedef enum {
    MOV, PACK, UNPACK, ADD, SUB, MUL, MUL_HI, MUL_WIDE, MAD, MAD_WIDE, DIV, REM, NEG, ABS, MIN, MAX, ADD_CARRY,
    SQRT, COPYSIGN, AND, OR, XOR, NOT, SHL, SHR, BFE, BFI, CLZ, SETP, SELP, CVT, CAS,
    LOAD, STORE, ATOMIC, SHUFFLE, BARRIER, BRANCH, RETURN, TRAP,
} opcode;
/* clang-format on */

/* An instruction's `mode`: for SETP, the outcomes that give true; for CVT, the rounding; for LOAD, the kind
 * of read; for ATOMIC, the opcode that it applies. */
enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
enum { EXACT, RN, RNI, RZI, RMI, RPI };
enum { PLAIN, NON_COHERENT, VOLATILE };

typedef enum { GLOBAL, SHARED, PARAM } state_space;

/* Operands of its results, then '=', then of its sources:
 *   t  the instruction's type      w  twice as wide         h  two halves in braces
 *   r  that type or wider          f  the source type or wider; with .v2 or .v4, r is several in braces
 *   p  a predicate                 u  32 bits               c  the carry flag, which is not written out
 *   a  an address                  l  a label */
typedef struct {
    const char *name, *operands;
    unsigned types;
    opcode op;
    int mode;
    state_space space;
} form;

/* An operand is the index of a register, or ~index of a constant. These registers come first. */
enum { TID_X, NTID_X, CTAID_X, CTAID_Y, NCTAID_X, NCTAID_Y, CARRY, SINK, FIRST_REGISTER };
enum { WARP = 32, MAX_THREADS = 1024, UNGUARDED = -1 };
/* A register of each thread of a warp, zero-extended. */
typedef uint64_t lanes[WARP];

typedef struct {
    opcode op;
    ptx_type type, from;
    state_space space;
    int mode, vector, line;
    int guard;
    bool negated;
    int result_count, source_count, results[4], sources[5];
    int result_bits;
    int64_t offset; /* From an address; or a branch's target. */
} instruction;

/* Fills in what an opcode such as "ld.global.v2.b32" says. NULL if it is not in the subset. */
const form *decode(const char *name, bool braces_first, bool braces_later, instruction *in);

/* A parameter or a shared array. Variable i is at (i + 1) << WINDOW_BITS plus its alignment, so that it has
 * no neighbours and no more alignment than it asks for. */
enum { WINDOW_BITS = 20, MAX_VARIABLES = 64 };
typedef struct {
    state_space space;
    uint32_t address, size, offset;
} variable;

typedef struct kernel {
    struct kernel *next;
    struct module *module;
    char *name;
    instruction *code;
    lanes *constants;
    int length, constant_count, register_count, variable_count;
    variable variables[MAX_VARIABLES];
    uint32_t bytes[PARAM + 1]; /* Of each state space. */
    uint64_t max_threads;
    bool has_barrier;
} kernel;

typedef struct module {
    context *owner;
    kernel *kernels;
    allocation **arrays;
    int array_count;
    bool unloaded;
} module;

/* After a failure too, `out` holds all that must be freed. */
int parse_module(const char *text, module *out);

/* Computes an instruction that touches only registers, in all lanes. */
void compute(const instruction *in, const uint64_t *const *sources, lanes *results);
uint64_t atomic_result(const instruction *in, uint64_t old, uint64_t b, uint64_t c);

typedef struct {
    work head;
    const kernel *kernel;
    unsigned grid[2], threads;
    char parameters[];
} launch;
int execute(const launch *job, context *owner);

/* races.c */

/* Each stretch of a block between barriers takes a new range of stamps, and a thread's stamp is the start of
 * that range plus its index. 0 is no access. */
typedef struct {
    uint32_t launch;         /* Its number. */
    uint32_t block, stretch; /* Their first stamps. */
    uint32_t threads;
} stamps;

typedef struct history {
    uint32_t launch, read, written;
    bool non_coherent, atomic, split;
} history;
static inline size_t history_bytes(size_t size) { return (size + 3) / 4 * 4 * sizeof(history); }

typedef struct {
    char *bytes;
    size_t size;
    history *history;
    bool on_host;
} region;

/* Records one thread's access, and returns what is wrong with it, or NULL. `stored` is a store's bytes. */
const char *record_access(const stamps *now, int thread, const instruction *in, const region *memory,
                          size_t offset, size_t size, const char *stored);

#endif
