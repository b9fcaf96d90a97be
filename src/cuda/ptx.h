/* Writing the text of one PTX kernel. Numbers that may differ between its launches are parameters. */
#ifndef WK_CUDA_PTX_H
#define WK_CUDA_PTX_H

#include "base/arena.h"
#include "base/dtype.h"
#include "base/text.h"

/* Registers are untyped. A bool is a predicate, a narrow integer is extended to 32 bits, and a 16-bit float
 * is the low half of 32. */
typedef enum {
    WK_NO_TERM,
    WK_PREDICATE,
    WK_BITS32,
    WK_BITS64,
    WK_INTEGER_LITERAL,
    WK_F32_LITERAL,
    WK_F64_LITERAL
} wk_term_kind;

typedef struct wk_ptx wk_ptx;

/* An operand. All zero is none, which as a guard lets every thread pass. */
typedef struct {
    wk_term_kind kind;
    wk_ptx *ptx;   /* of a register */
    uint64_t bits; /* a register's number, or a literal */
} wk_term;

struct wk_ptx {
    wk_arena *arena; /* its escape is set */
    wk_text *body;
    int registers[WK_BITS64 + 1], labels, shared_bytes;
    uint64_t *words; /* the parameters */
    int word_count, word_capacity;
};

/* A text that dies with the arena. */
wk_text *wk_text_in(wk_arena *arena);
/* Its characters; takes the arena's escape if memory ran out for some. */
const char *wk_text_of(const wk_text *text, wk_arena *arena);

wk_term wk_ptx_register(wk_ptx *ptx, wk_term_kind kind);
/* Adds an instruction. In `format`, $ takes a term, ? a guard, # a string and & an int. */
void wk_ptx_do(wk_ptx *ptx, const char *format, ...);
/* The same with = for a new register, which it returns. */
wk_term wk_ptx_get(wk_ptx *ptx, wk_term_kind kind, const char *format, ...);
/* One, two or four registers as one operand. */
typedef struct {
    char suffix[4], text[64];
} wk_ptx_vector;
wk_ptx_vector wk_ptx_vector_of(const wk_term *registers, int count);
/* A label here, or one for later. An instruction names it as L&. */
int wk_ptx_label(wk_ptx *ptx);
static inline int wk_ptx_reserve_label(wk_ptx *ptx) { return ptx->labels++; }
void wk_ptx_place_label(wk_ptx *ptx, int label);

/* Adds a word to the parameters, and loads its low bytes. */
wk_term wk_ptx_parameter(wk_ptx *ptx, wk_dtype dtype, uint64_t word);
/* All of the kernel after its name. */
const char *wk_ptx_finish(const wk_ptx *ptx, int block_threads);

static inline wk_term wk_integer(int64_t number) {
    return (wk_term){WK_INTEGER_LITERAL, NULL, (uint64_t)number};
}
wk_term wk_real(wk_dtype dtype, double number);

/* Of the register that holds the dtype. */
static inline wk_term_kind wk_kind_of(wk_dtype dtype) {
    return dtype == WK_BOOL ? WK_PREDICATE : wk_dtype_size(dtype) == 8 ? WK_BITS64 : WK_BITS32;
}
/* The type for instructions that only move such a register. */
static inline const char *wk_bits_type(wk_term_kind kind) {
    return kind == WK_PREDICATE ? "pred" : kind == WK_BITS64 ? "b64" : "b32";
}
/* The type for loads and stores, and for arithmetic on those dtypes that have any. */
const char *wk_ptx_type(wk_dtype dtype);

#endif
