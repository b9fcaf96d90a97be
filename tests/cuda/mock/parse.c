/* Parses the text of a PTX module into kernels. An error jumps back to parse_module. */
#include <ctype.h>
#include <errno.h>
#include <search.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ptx.h"

enum { NAME_BYTES = 256, MAX_SHARED_BYTES = 48 << 10 };

typedef struct {
    enum { REGISTER, FAMILY, CONSTANT, VARIABLE, LABEL } kind;
    int bits;
    state_space space;
    int64_t value; /* An operand, a family's size, an address, or a label's position. */
    char name[];
} symbol;

typedef struct {
    const char *rest;
    char token[NAME_BYTES];
    int line, version, status;
    void *module_names, *kernel_names;
    module *module;
    kernel *kernel;
    jmp_buf failed;
} parser;

static _Noreturn void reject(parser *p, const char *problem, const char *what) {
    fail(p->status, "line %d: %s: '%s'", p->line, problem, what);
    longjmp(p->failed, 1);
}

static bool in_word(char c) { return c && (isalnum((unsigned char)c) || strchr("_.%$", c)); }

static void advance(parser *p) {
    for (;; p->rest++) {
        if (p->rest[0] == '/' && p->rest[1] == '/') p->rest += strcspn(p->rest, "\n");
        if (!isspace((unsigned char)*p->rest)) break;
        p->line += *p->rest == '\n';
    }
    int length = *p->rest != 0;
    while (in_word(*p->rest) && in_word(p->rest[length])) length++;
    if (length >= NAME_BYTES) reject(p, "a name is too long after", p->token);
    memcpy(p->token, p->rest, length);
    p->token[length] = 0;
    p->rest += length;
}

static bool at(const parser *p, const char *token) { return !strcmp(p->token, token); }

static bool accept(parser *p, const char *token) {
    if (!at(p, token)) return false;
    advance(p);
    return true;
}

static void expect(parser *p, const char *token) {
    if (!accept(p, token)) reject(p, "expected", token);
}

static uint64_t digits(parser *p, int skip, int base) {
    char *end;
    errno = 0;
    uint64_t value = strtoull(p->token + skip, &end, base);
    if (errno || !isdigit((unsigned char)*p->token) || (*end && strcmp(end, "U") != 0))
        reject(p, "not an integer", p->token);
    advance(p);
    return value;
}

static uint64_t integer(parser *p) { return accept(p, "-") ? -digits(p, 0, 0) : digits(p, 0, 0); }

static ptx_type type_name(parser *p) {
    for (ptx_type type = PRED; type < TYPES; type++) {
        if (*p->token != '.' || strcmp(p->token + 1, type_names[type]) != 0) continue;
        advance(p);
        return type;
    }
    reject(p, "not a type", p->token);
}

/* The trees' keys are the names inside symbols. */
static int compare_names(const void *a, const void *b) { return strcmp(a, b); }
static symbol *named(void *name) { return (symbol *)((char *)name - offsetof(symbol, name)); }
static void free_symbol(void *name) { free(named(name)); }

static symbol *look_up(parser *p, const char *name) {
    void **found = tfind(name, &p->kernel_names, compare_names);
    if (!found) found = tfind(name, &p->module_names, compare_names);
    return found ? named(*found) : NULL;
}

static symbol *define(parser *p, const char *name, symbol meaning) {
    if (look_up(p, name)) reject(p, "defined twice", name);
    symbol *entry = zeroed(sizeof *entry + strlen(name) + 1);
    *entry = meaning;
    memcpy(entry->name, name, strlen(name) + 1);
    tsearch(entry->name, p->kernel ? &p->kernel_names : &p->module_names, compare_names);
    return entry;
}

/* Makes room for one more item. The capacity is the next power of two. */
static void *grown(void *items, int count, size_t size) {
    if (count & (count - 1)) return items;
    void *larger = zeroed((count ? 2 * (size_t)count : 1) * size);
    if (count) memcpy(larger, items, count * size);
    free(items);
    return larger;
}

static int constant(parser *p, uint64_t value) {
    char name[20];
    snprintf(name, sizeof name, "#%llx", (unsigned long long)value);
    const symbol *known = look_up(p, name);
    if (known) return known->value;
    kernel *k = p->kernel;
    k->constants = grown(k->constants, k->constant_count, sizeof(lanes));
    for (int lane = 0; lane < WARP; lane++) k->constants[k->constant_count][lane] = value;
    return define(p, name, (symbol){CONSTANT, .value = ~k->constant_count++})->value;
}

/* Reads the name of a register or a variable. A member of a family such as %r<9> gets its place now. */
static const symbol *name_in_use(parser *p) {
    const symbol *found = look_up(p, p->token);
    if (!found) {
        int stem = strlen(p->token);
        while (stem && isdigit((unsigned char)p->token[stem - 1])) stem--;
        char name[NAME_BYTES + 1];
        snprintf(name, sizeof name, "%.*s<", stem, p->token);
        const symbol *family = look_up(p, name);
        if (!family || !p->token[stem] || strtoll(p->token + stem, NULL, 10) >= family->value)
            reject(p, "not declared", p->token);
        found = define(p, p->token, (symbol){REGISTER, family->bits, .value = p->kernel->register_count++});
    }
    advance(p);
    return found;
}

static const symbol *register_of(parser *p, int bits, bool or_wider) {
    const symbol *found = name_in_use(p);
    if (found->kind != REGISTER || found->bits < bits || (found->bits > bits && !or_wider))
        reject(p, "not a register of the right width", found->name);
    return found;
}

static int immediate(parser *p, ptx_type type) {
    int letter = *p->token == '0' ? tolower((unsigned char)p->token[1]) : 0;
    int float_bits = letter == 'f' ? 32 : letter == 'd' ? 64 : 0;
    if (!float_bits && !is_float(type)) {
        uint64_t value = integer(p);
        return constant(p, type == PRED ? value != 0 : value & low_bits(bits_of(type)));
    }
    if (float_bits != bits_of(type) || (int)strlen(p->token) != 2 + float_bits / 4 ||
        (type >= U8 && !is_float(type)))
        reject(p, "an immediate of the wrong type", p->token);
    return constant(p, digits(p, 2, 16));
}

static int source(parser *p, const instruction *in, ptx_type type, bool or_wider) {
    if (isdigit((unsigned char)*p->token) || at(p, "-")) return immediate(p, type);
    const symbol *known = look_up(p, p->token);
    if (known && known->kind == VARIABLE && in->op == MOV && type != PRED && !is_float(type) &&
        bits_of(type) >= (known->space == GLOBAL ? 64 : 32))
        return constant(p, name_in_use(p)->value);
    if (known && known->kind == REGISTER && known->value < CARRY && in->op != MOV && in->op != CVT)
        reject(p, "only mov and cvt read a special register", p->token);
    return register_of(p, bits_of(type), or_wider)->value;
}

static int result(parser *p, instruction *in, ptx_type type, bool or_wider) {
    if (accept(p, "_")) return SINK;
    const symbol *found = register_of(p, bits_of(type), or_wider);
    if (found->value < FIRST_REGISTER) reject(p, "read-only", found->name);
    if (in->result_bits && in->result_bits != found->bits) reject(p, "a vector of mixed widths", found->name);
    in->result_bits = found->bits;
    return found->value;
}

static int address(parser *p, instruction *in) {
    expect(p, "[");
    const symbol *base = name_in_use(p);
    bool fits = base->kind == VARIABLE
                    ? base->space == in->space
                    : base->kind == REGISTER && base->bits >= (in->space == GLOBAL ? 64 : 32);
    if (!fits) reject(p, "not an address in this state space", base->name);
    if (accept(p, "+")) in->offset = integer(p);
    if (in->offset != (int32_t)in->offset) reject(p, "an offset of more than 32 bits from", base->name);
    expect(p, "]");
    return base->kind == VARIABLE ? constant(p, base->value) : base->value;
}

static symbol *label(parser *p, const char *name) {
    symbol *found = look_up(p, name);
    if (found && found->kind != LABEL) reject(p, "not a label", name);
    return found ? found : define(p, name, (symbol){LABEL, .value = -1});
}

static ptx_type operand_type(const instruction *in, char letter) {
    switch (letter) {
    case 'p': return PRED;
    case 'u': return U32;
    case 'w': return in->type + 1;
    case 'h': return in->type - 1;
    case 'f': return in->from;
    default: return in->type;
    }
}

static void operand(parser *p, instruction *in, char letter, bool is_result) {
    if (letter == 'l') {
        in->offset = (intptr_t)label(p, p->token); /* Until the kernel's end. */
        advance(p);
        return;
    }
    int count = letter == 'h' ? 2 : letter == 'r' ? in->vector : 1;
    ptx_type type = operand_type(in, letter);
    bool or_wider = letter == 'r' || letter == 'f';
    if (count > 1) expect(p, "{");
    for (int i = 0; i < count; i++) {
        if (i) expect(p, ",");
        int found = letter == 'c'   ? CARRY
                    : letter == 'a' ? address(p, in)
                    : is_result     ? result(p, in, type, or_wider)
                                    : source(p, in, type, or_wider);
        if (is_result) in->results[in->result_count++] = found;
        if (!is_result) in->sources[in->source_count++] = found;
    }
    if (count > 1) expect(p, "}");
}

static void append(kernel *k, instruction in) {
    k->code = grown(k->code, k->length, sizeof in);
    k->code[k->length++] = in;
    k->has_barrier |= in.op == BARRIER;
}

static void parse_instruction(parser *p) {
    instruction in = {.line = p->line, .guard = UNGUARDED};
    if (accept(p, "@")) {
        in.negated = accept(p, "!");
        in.guard = register_of(p, 1, false)->value;
    }
    bool braces_first = p->rest[strspn(p->rest, " \t")] == '{';
    const form *shape = decode(p->token, braces_first, p->rest[strcspn(p->rest, "{;")] == '{', &in);
    if (!shape) reject(p, "not an instruction that the mock knows", p->token);
    advance(p);
    bool is_result = true;
    for (const char *letter = shape->operands; *letter; letter++) {
        is_result &= *letter != '=';
        if (*letter == '=') continue;
        if (*letter != 'c' && in.result_count + in.source_count) expect(p, ",");
        operand(p, &in, *letter, is_result);
    }
    if (in.op == BARRIER && in.sources[0] != constant(p, 0)) reject(p, "only barrier 0 exists", "bar.sync");
    expect(p, ";");
    append(p->kernel, in);
}

static void parse_registers(parser *p) {
    int bits = bits_of(type_name(p));
    do {
        char name[NAME_BYTES + 1];
        snprintf(name, sizeof name, "%s%s", p->token, *p->rest == '<' ? "<" : "");
        advance(p);
        if (accept(p, "<")) {
            define(p, name, (symbol){FAMILY, bits, .value = integer(p)});
            expect(p, ">");
        } else {
            define(p, name, (symbol){REGISTER, bits, .value = p->kernel->register_count++});
        }
    } while (accept(p, ","));
    expect(p, ";");
}

static uint64_t define_array(parser *p, uint64_t size, size_t item) {
    module *m = p->module;
    allocation *array = allocate(m->owner, size, false);
    if (!array) reject(p, "an array is too large, before", p->token);
    array->of_module = true;
    m->arrays = grown(m->arrays, m->array_count, sizeof(allocation *));
    m->arrays[m->array_count++] = array;
    memset(array->bytes, 0, size);
    if (!accept(p, "=")) return array->address;
    expect(p, "{");
    for (size_t filled = 0; !filled || accept(p, ","); filled += item) {
        if (filled == size) reject(p, "more values than the array holds", p->token);
        uint64_t value = integer(p);
        memcpy(array->bytes + filled, &value, item);
    }
    expect(p, "}");
    return array->address;
}

static void parse_variable(parser *p, state_space space) {
    uint64_t align = accept(p, ".align") ? integer(p) : 0, count = 1;
    uint64_t item = (bits_of(type_name(p)) + 7) / 8;
    symbol *entry = define(p, p->token, (symbol){VARIABLE, .space = space});
    advance(p);
    if (accept(p, "[")) {
        count = integer(p);
        expect(p, "]");
    }
    if (!align) align = item;
    if (!count || count > INT32_MAX || align > 256 || align & (align - 1))
        reject(p, "a bad size or alignment", entry->name);
    if (space == GLOBAL) {
        entry->value = define_array(p, count * item, item);
        return;
    }
    kernel *k = p->kernel;
    uint64_t offset = (k->bytes[space] + align - 1) & -align;
    uint64_t limit = space == SHARED ? MAX_SHARED_BYTES : p->version >= 81 ? 32764 : 4096;
    if (offset + count * item > limit || k->variable_count == MAX_VARIABLES)
        reject(p, space == SHARED ? "too much shared memory" : "too much parameter space", entry->name);
    entry->value = ((k->variable_count + 1) << WINDOW_BITS) + align;
    k->variables[k->variable_count++] = (variable){space, entry->value, count * item, offset};
    k->bytes[space] = offset + count * item;
}

static void parse_statement(parser *p) {
    if (accept(p, ".reg")) {
        parse_registers(p);
    } else if (accept(p, ".shared")) {
        parse_variable(p, SHARED);
        expect(p, ";");
    } else if (*p->rest == ':') {
        symbol *target = label(p, p->token);
        if (target->value >= 0) reject(p, "defined twice", p->token);
        target->value = p->kernel->length;
        advance(p);
        advance(p);
    } else {
        parse_instruction(p);
    }
}

static void resolve_labels(parser *p) {
    for (instruction *in = p->kernel->code; in < p->kernel->code + p->kernel->length; in++) {
        if (in->op != BRANCH) continue;
        const symbol *target = (const symbol *)(intptr_t)in->offset;
        in->offset = target->value;
        if (target->value >= 0) continue;
        p->line = in->line;
        reject(p, "no such label", target->name);
    }
}

static void parse_kernel(parser *p) {
    define(p, p->token, (symbol){.kind = CONSTANT});
    kernel *k = p->kernel = zeroed(sizeof *k);
    *k = (kernel){p->module->kernels, p->module, strdup(p->token), .register_count = FIRST_REGISTER,
                  .max_threads = MAX_THREADS};
    p->module->kernels = k;
    advance(p);
    expect(p, "(");
    for (bool more = !at(p, ")"); more; more = accept(p, ",")) {
        expect(p, ".param");
        parse_variable(p, PARAM);
    }
    expect(p, ")");
    if (accept(p, ".maxntid"))
        for (k->max_threads = integer(p); accept(p, ",");) k->max_threads *= integer(p);
    expect(p, "{");
    while (!at(p, "}")) parse_statement(p);
    append(k, (instruction){RETURN, .line = p->line, .guard = UNGUARDED});
    resolve_labels(p);
    advance(p);
    tdestroy(p->kernel_names, free_symbol);
    p->kernel_names = p->kernel = NULL;
}

static void parse_header(parser *p) {
    expect(p, ".version");
    const char *text = p->token;
    if (strlen(text) != 3 || text[1] != '.') reject(p, "not a version", text);
    p->version = 10 * (text[0] - '0') + text[2] - '0';
    if (p->version > 90) p->status = UNSUPPORTED_PTX_VERSION;
    if (p->version > 90 || p->version < 70) reject(p, "an unsupported version", text);
    advance(p);
    expect(p, ".target");
    if (strncmp(text, "sm_", 3) != 0 || strtol(text + 3, NULL, 10) > CAPABILITY)
        reject(p, "not a target of this device", text);
    advance(p);
    expect(p, ".address_size");
    expect(p, "64");
}

static bool parsed(parser *p) {
    if (setjmp(p->failed)) return false;
    static const char *const special[] = {"%tid.x",   "%ntid.x",   "%ctaid.x",
                                          "%ctaid.y", "%nctaid.x", "%nctaid.y"};
    for (int i = 0; i < COUNT(special); i++) define(p, special[i], (symbol){REGISTER, 32, .value = i});
    advance(p);
    parse_header(p);
    while (*p->token) {
        if (accept(p, ".global")) {
            parse_variable(p, GLOBAL);
            expect(p, ";");
        } else {
            expect(p, ".visible");
            expect(p, ".entry");
            parse_kernel(p);
        }
    }
    return true;
}

int parse_module(const char *text, module *out) {
    parser p = {.rest = text, .line = 1, .status = INVALID_PTX, .module = out};
    for (const char *c = text; *c; c++) /* ptxas refuses these even in a comment. */
        if ((unsigned char)*c > 127) return fail(INVALID_PTX, "byte %td is not ASCII", c - text);
    bool good = parsed(&p);
    tdestroy(p.kernel_names, free_symbol);
    tdestroy(p.module_names, free_symbol);
    return good ? SUCCESS : p.status;
}
