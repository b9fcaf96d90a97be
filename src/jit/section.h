/* The stages between a routine's statements and its code. A routine has several sections of straight-line
 * vector code: lower.c writes each in SSA, registers.c unrolls it and picks registers, and generate.c puts
 * the loops around them. */
#ifndef WK_JIT_SECTION_H
#define WK_JIT_SECTION_H

#include "jit/machine.h"
#include "loops/routine.h"

typedef enum {
    WK_AT_ENTRY,  /* spreads the fixed scalars over vectors of the frame */
    WK_AT_ROW,    /* the same for a row's scalars, and clears its totals */
    WK_AT_VECTOR, /* a whole vector of each port */
    WK_AT_TAIL,   /* what is left of a row */
    WK_AT_ROW_END,
    WK_SECTION_COUNT
} wk_section_kind;

typedef struct {
    enum { WK_NOWHERE, WK_IN_POOL, WK_IN_FRAME, WK_AT_PORT, WK_AT_COLUMN } region;
    int port, size; /* of the port's elements */
    int offset;
} wk_home;

/* With the op WK_V_NONE, a value that is already there: at its home, or in its register. */
typedef struct {
    wk_machine_op op;
    int sources[3];
    int immediate;
    wk_home home; /* or what the op loads or stores */
    wk_lanes lanes;
    int fixed; /* the register of a row's total, or WK_UNUSED */
} wk_vector;

typedef struct {
    int count, capacity;
    wk_vector *values;
} wk_section;

typedef struct {
    const wk_routine_source *source;
    const wk_encoder *encoder;
    wk_arena *arena;
    wk_section sections[WK_SECTION_COUNT], *current;
    int fixed_registers, registers; /* the first ones hold the rows' totals */
    int frame_end;                  /* the offset of the frame's first free vector */
    wk_home *stand_ins; /* by port: its scalar as a vector, or its tail where no mask can reach that */
    int *pointers;      /* by port: its general register, or WK_TEMPORARY */
    int pool_count;
    uint64_t *pool; /* each constant's pattern, which fills a vector */
    int code_bytes, code_capacity;
    uint8_t *code;
} wk_draft;

/* Writing the current section. A value is its index there. */
int wk_vector_add(wk_draft *draft, wk_vector value);
int wk_vector_op(wk_draft *draft, wk_machine_op op, int a, int b, int c);
int wk_vector_shift(wk_draft *draft, wk_machine_op op, int value, int count);
int wk_vector_pattern(wk_draft *draft, uint64_t pattern);
int wk_vector_bits(wk_draft *draft, uint32_t bits);
int wk_vector_real(wk_draft *draft, float number);

/* The elements of a vector. Those of 64 bits take two values; the others, the first. */
typedef struct {
    int parts[2];
} wk_elements;

bool wk_has_pointwise(const wk_statement *statement);
wk_elements wk_lower_pointwise(wk_draft *draft, const wk_statement *statement, const wk_elements *operands);
/* The ops of kernels/math/float_ops.h. */
bool wk_is_float_op(int op);
int wk_lower_float_op(wk_draft *draft, int op, int first, int second, int third);

bool wk_can_lower(const wk_statement *statement);
void wk_lower(wk_draft *draft);

/* Appends the instruction's code, and returns where it starts. */
int wk_emit(wk_draft *draft, wk_machine_instruction instruction);
/* Reaches the home, with an instruction if its port's pointer has no register. */
wk_memory_operand wk_emit_address(wk_draft *draft, wk_home home);
/* The most registers that one copy of the section's computed values needs. */
int wk_section_pressure(const wk_draft *draft, const wk_section *section);
/* Interleaves the copies, which take consecutive vectors. Escapes if the frame overflows. */
void wk_emit_section(wk_draft *draft, const wk_section *section, int copies);

/* Fills in the draft's code and pool, given its source, encoder and arena. */
void wk_generate(wk_draft *draft);

/* Under WICK_DEBUG=perf, names the code by its ops in the file that Linux's perf reads. */
void wk_name_code(const void *code, size_t bytes, const wk_routine_source *source);

int wk_vector_sources(wk_machine_op op);
int wk_port_offset(int port);
/* Takes vectors of the frame, and returns their offset. */
int wk_frame_reserve(wk_draft *draft, int vectors);

static inline int wk_draft_lanes(const wk_draft *draft) { return draft->encoder->vector_bytes / 4; }

#endif
