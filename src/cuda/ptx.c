#include "cuda/ptx.h"
#include "base/memory.h"
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char register_letters[] = {[WK_PREDICATE] = 'p', [WK_BITS32] = 'r', [WK_BITS64] = 'd'};

static void free_text(void *text) {
    wk_free(((wk_text *)text)->data);
    wk_free(text);
}

static _Noreturn void lack_memory(wk_arena *arena) {
    wk_arena_escape(arena, &(wk_error){WK_NO_MEMORY, "out of memory while writing a CUDA kernel"});
}

wk_text *wk_text_in(wk_arena *arena) {
    void **owned = wk_arena_own(arena, free_text);
    if (!(*owned = wk_alloc(sizeof(wk_text)))) lack_memory(arena);
    return *owned;
}

const char *wk_text_of(const wk_text *text, wk_arena *arena) {
    if (text->truncated) lack_memory(arena);
    return text->data ? text->data : "";
}

const char *wk_ptx_type(wk_dtype dtype) {
    static const char *const types[WK_DTYPE_COUNT] = {"u8",  "u8",  "s8",  "s16", "s32",
                                                      "s64", "u16", "u16", "f32", "f64"};
    return types[dtype];
}

wk_term wk_real(wk_dtype dtype, double number) {
    wk_term literal = {.kind = dtype == WK_F64 ? WK_F64_LITERAL : WK_F32_LITERAL};
    if (dtype == WK_F64)
        memcpy(&literal.bits, &number, sizeof number);
    else
        memcpy(&literal.bits, &(float){(float)number}, sizeof(float));
    return literal;
}

wk_term wk_ptx_register(wk_ptx *ptx, wk_term_kind kind) {
    return (wk_term){kind, ptx, (uint64_t)ptx->registers[kind]++};
}

static void add_term(wk_text *text, wk_term term) {
    switch (term.kind) {
    case WK_INTEGER_LITERAL: wk_text_add(text, term.bits < 10 ? "%" PRIu64 : "0x%" PRIx64, term.bits); break;
    case WK_F32_LITERAL: wk_text_add(text, "0f%08" PRIX64, term.bits); break;
    case WK_F64_LITERAL: wk_text_add(text, "0d%016" PRIX64, term.bits); break;
    default: wk_text_add(text, "%%%c%" PRIu64, register_letters[term.kind], term.bits);
    }
}

static void add_instruction(wk_text *text, wk_term result, const char *format, va_list arguments) {
    for (;; format++) {
        const size_t plain = strcspn(format, "=$?#&");
        wk_text_add(text, "%.*s", (int)plain, format);
        format += plain;
        if (!*format) break;
        if (*format == '#') {
            wk_text_add(text, "%s", va_arg(arguments, const char *));
        } else if (*format == '&') {
            wk_text_add(text, "%d", va_arg(arguments, int));
        } else {
            const wk_term term = *format == '=' ? result : va_arg(arguments, wk_term);
            if (*format != '?')
                add_term(text, term);
            else if (term.kind)
                wk_text_add(text, "@%%p%" PRIu64 " ", term.bits);
        }
    }
    wk_text_add(text, ";\n");
}

void wk_ptx_do(wk_ptx *ptx, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_instruction(ptx->body, (wk_term){0}, format, arguments);
    va_end(arguments);
}

wk_term wk_ptx_get(wk_ptx *ptx, wk_term_kind kind, const char *format, ...) {
    const wk_term result = wk_ptx_register(ptx, kind);
    va_list arguments;
    va_start(arguments, format);
    add_instruction(ptx->body, result, format, arguments);
    va_end(arguments);
    return result;
}

wk_ptx_vector wk_ptx_vector_of(const wk_term *registers, int count) {
    wk_ptx_vector vector = {0};
    if (count > 1) (void)snprintf(vector.suffix, sizeof vector.suffix, ".v%c", '0' + count);
    for (int i = 0; i < count; i++) {
        const size_t length = strlen(vector.text);
        (void)snprintf(vector.text + length, sizeof vector.text - length, "%s%%%c%d%s",
                       i           ? ", "
                       : count > 1 ? "{"
                                   : "",
                       register_letters[registers[i].kind], (int)registers[i].bits,
                       i && i == count - 1 ? "}" : "");
    }
    return vector;
}

void wk_ptx_place_label(wk_ptx *ptx, int label) { wk_text_add(ptx->body, "L%d:\n", label); }

int wk_ptx_label(wk_ptx *ptx) {
    wk_ptx_place_label(ptx, ptx->labels);
    return ptx->labels++;
}

wk_term wk_ptx_parameter(wk_ptx *ptx, wk_dtype dtype, uint64_t word) {
    if (ptx->word_count == ptx->word_capacity) {
        ptx->word_capacity = 2 * ptx->word_capacity + 32;
        ptx->words = wk_arena_copy(ptx->arena, ptx->words, sizeof word * (size_t)ptx->word_count,
                                   sizeof word * (size_t)ptx->word_capacity);
    }
    const int offset = (int)sizeof word * ptx->word_count;
    ptx->words[ptx->word_count++] = word;
    const wk_term loaded = wk_ptx_get(ptx, wk_kind_of(dtype == WK_BOOL ? WK_U8 : dtype),
                                      "ld.param.# =, [words+&]", wk_ptx_type(dtype), offset);
    return dtype == WK_BOOL ? wk_ptx_get(ptx, WK_PREDICATE, "setp.ne.b32 =, $, 0", loaded) : loaded;
}

const char *wk_ptx_finish(const wk_ptx *ptx, int block_threads) {
    wk_text *text = wk_text_in(ptx->arena);
    wk_text_add(text, "(.param .align 8 .b8 words[%d]) .maxntid %d, 1, 1 {\n", 8 * ptx->word_count,
                block_threads);
    for (wk_term_kind kind = WK_PREDICATE; kind <= WK_BITS64; kind++)
        if (ptx->registers[kind])
            wk_text_add(text, ".reg .%s %%%c<%d>;\n", wk_bits_type(kind), register_letters[kind],
                        ptx->registers[kind]);
    if (ptx->shared_bytes) wk_text_add(text, ".shared .align 8 .b8 exchange[%d];\n", ptx->shared_bytes);
    wk_text_add(text, "%sret;\n}\n", wk_text_of(ptx->body, ptx->arena));
    return wk_text_of(text, ptx->arena);
}
