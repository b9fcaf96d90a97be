/* From a loop's instructions to nodes: picks each op's primitive, and finds how often it has to run. */
#include "loops/tiled.h"
#include <math.h>
#include <string.h>

enum { SIMPLE_COST = 1, MEMORY_COST = 3, PLAIN_COST = 4, MATH_COST = 16, LIBM_COST = 256 };

typedef struct {
    const wk_tiling *tiling;
    wk_tile_body body;
    int *values; /* for each instruction, its node */
} translator;

static int held_as(wk_dtype dtype) { return dtype == WK_BOOL ? WK_MASK : (int)dtype; }
static wk_move *move_of(const translator *t, int size) { return wk_moves(t->tiling->isa)->of_size[size]; }

static wk_phase phase_of(const wk_tiling *tiling, const wk_tile_node *node) {
    if (!wk_node_has_value(node)) return WK_PHASE_TILE;
    unsigned within_tile =
        WK_COLUMNS | (tiling->tile.rows > 1 ? WK_ROWS : 0) | (tiling->tile.layers > 1 ? WK_LAYERS : 0);
    if (!(node->varies & within_tile)) return node->varies ? WK_PHASE_SCALAR : WK_PHASE_UNIFORM;
    int advancing = wk_space_advancing(tiling->space, tiling->tile);
    bool repeats = advancing == 1 || (advancing == 2 && tiling->tile.layers < tiling->space->sizes[2]);
    return repeats && !(node->varies >> advancing & 1) ? WK_PHASE_PLANE : WK_PHASE_TILE;
}

static int add(translator *t, wk_tile_node node) {
    for (int i = 0; i < node.operand_count; i++) {
        const wk_tile_node *operand = &t->body.nodes[node.step.operands[i]];
        node.varies |= operand->varies;
        node.step.scalars |= (unsigned)wk_phase_is_scalar(operand->phase) << i;
    }
    node.phase = phase_of(t->tiling, &node);
    t->body.nodes[t->body.node_count] = node;
    return t->body.node_count++;
}

/* A tile of its own with the value's elements. */
static int add_copy(translator *t, int value) {
    int size = t->body.nodes[value].step.size;
    wk_tile_step step = {WK_STEP_COPY, .operands = {value}, .size = size, .move = move_of(t, size)};
    return add(t, (wk_tile_node){step, .operand_count = 1, PLAIN_COST, .varies = WK_COLUMNS});
}

static int as_tile(translator *t, int value) {
    return wk_phase_is_scalar(t->body.nodes[value].phase) ? add_copy(t, value) : value;
}

/* One op between widenings and a cast back to their type, or a comparison's to bool, needs none of the three.
 * WK_NONE otherwise. */
static int add_narrow_op(translator *t, const wk_tile_node *wide, int result_type) {
    if (wide->step.kind != WK_STEP_POINTWISE) return WK_NONE;
    const bool compares = wk_ops[wide->op].flags & WK_COMPARES;
    const int type =
        compares && result_type == WK_BOOL ? t->body.nodes[wide->step.operands[0]].type : result_type;
    if (type == WK_MASK || (compares && result_type != WK_BOOL)) return WK_NONE;
    wk_tile_step step = {WK_STEP_POINTWISE, .size = wk_type_size(type)};
    step.pointwise = wk_narrow_arithmetic(t->tiling->isa)->of[wide->op][type];
    for (int i = 0; step.pointwise && i < 2; i++) {
        const wk_tile_node *cast = &t->body.nodes[wide->step.operands[i % wide->operand_count]];
        if (cast->step.kind != WK_STEP_POINTWISE || cast->op != WK_OP_cast || cast->type != type)
            return WK_NONE;
        step.operands[i] = cast->step.operands[0];
    }
    if (!step.pointwise) return WK_NONE;
    return add(t, (wk_tile_node){step, wide->op, 2, SIMPLE_COST, .type = type, .result_type = result_type});
}

static int add_direct_cast(translator *t, int value, int from, int to) {
    if (from == to) return value;
    int narrow = from == WK_I32 || from == WK_MASK ? add_narrow_op(t, &t->body.nodes[value], to) : WK_NONE;
    if (narrow != WK_NONE) return narrow;
    wk_tile_step step = {WK_STEP_POINTWISE, .operands = {value}, .size = wk_type_size(to)};
    step.pointwise = wk_casts(t->tiling->isa)->of[from][to];
    return add(t, (wk_tile_node){step, WK_OP_cast, 1, PLAIN_COST, .type = from, .result_type = to});
}

/* The type that a cast to or from `type` goes through, as in PyTorch. */
static int widened(int type) {
    if (type == WK_F16 || type == WK_BF16) return WK_F32;
    return type == WK_U8 || type == WK_I8 || type == WK_I16 ? WK_I32 : type;
}

static int add_cast(translator *t, int value, int from, int to) {
    if (from == to) return value;
    value = add_direct_cast(t, value, from, widened(from));
    int middle = from == WK_F64 && to == WK_U8 ? WK_I64 : widened(from);
    value = add_direct_cast(t, value, widened(from), middle);
    value = add_direct_cast(t, value, middle, widened(to));
    return add_direct_cast(t, value, widened(to), to);
}

/* The bits of an immediate as an element of a type that is not a 16-bit float. */
static uint64_t element_bits(int type, int64_t immediate) {
    if (type == WK_MASK) return immediate ? UINT32_MAX : 0;
    if (type != WK_F32) return (uint64_t)immediate;
    double wide;
    memcpy(&wide, &immediate, sizeof wide);
    float narrow = (float)wide;
    uint32_t bits;
    memcpy(&bits, &narrow, sizeof bits);
    return bits;
}

static int add_constant(translator *t, const wk_instruction *instruction) {
    int type = held_as(instruction->dtype);
    int source = wk_dtype_is_float(instruction->dtype) ? widened(type) : type;
    wk_tile_step step = {WK_STEP_CONSTANT, .size = wk_type_size(source),
                         .immediate = element_bits(source, instruction->immediate)};
    return add_direct_cast(t, add(t, (wk_tile_node){.step = step}), source, type);
}

static int add_source(translator *t, wk_tile_step step) {
    unsigned varies = wk_space_varies(t->tiling->space, step.access);
    return add(t, (wk_tile_node){step, .cost = MEMORY_COST, varies});
}

static int add_load(translator *t, int access) {
    wk_dtype dtype = t->tiling->loop->accesses[access].dtype;
    int size = wk_dtype_size(dtype), *load = &t->body.loads[access];
    if (*load == WK_NONE)
        *load = add_source(
            t, (wk_tile_step){WK_STEP_LOAD, .access = access, .size = size, .move = move_of(t, size)});
    return add_direct_cast(t, *load, dtype, held_as(dtype));
}

static bool is_overwritten(const wk_loop *loop, int access) {
    for (int i = 0; i < loop->instruction_count; i++) {
        const wk_instruction *store = &loop->instructions[i];
        if (store->op == WK_OP_update && loop->accesses[store->access].overwrites == access) return true;
    }
    return false;
}

/* The value, or a copy of it that stays valid while stores run. */
static int add_lasting(translator *t, int value) {
    const wk_tile_step *step = &t->body.nodes[value].step;
    return step->kind == WK_STEP_LOAD && is_overwritten(t->tiling->loop, step->access) ? add_copy(t, value)
                                                                                       : value;
}

/* The node with the bytes that a store writes. */
static int add_stored_value(translator *t, const wk_instruction *store) {
    const wk_loop *loop = t->tiling->loop;
    const wk_instruction *source = &loop->instructions[store->operands[0]];
    int value = source->op == WK_OP_input ? t->body.loads[source->access]
                                          : add_direct_cast(t, t->values[store->operands[0]],
                                                            held_as(source->dtype), source->dtype);
    return add_lasting(t, value);
}

static void add_store(translator *t, int access, int value) {
    wk_tile_step step = {WK_STEP_STORE, .operands = {value}, .access = access};
    step.size = t->body.nodes[value].step.size;
    step.move = move_of(t, step.size);
    add(t, (wk_tile_node){step, .operand_count = 1, .cost = MEMORY_COST});
}

static int cost_of(wk_op op, int type, bool is_vectorised) {
    if (type == WK_F32 && (op == WK_OP_div || op == WK_OP_sqrt)) return 2 * PLAIN_COST;
    if (wk_ops[op].flags & WK_COSTLY) return is_vectorised ? MATH_COST : LIBM_COST;
    return (type == WK_F32 && op != WK_OP_hardswish) || type == WK_MASK ? SIMPLE_COST : PLAIN_COST;
}

static int add_pointwise(translator *t, const wk_instruction *instruction) {
    wk_op op = instruction->op;
    wk_tile_step step = {WK_STEP_POINTWISE, .size = wk_type_size(held_as(instruction->dtype))};
    wk_tile_node node = {step, op, .operand_count = wk_ops[op].operand_count};
    int last = instruction->operands[node.operand_count - 1];
    int type = held_as(t->tiling->loop->instructions[last].dtype);
    node.type = type;
    node.result_type = held_as(instruction->dtype);
    bool reversed = type == WK_MASK && (op == WK_OP_lt || op == WK_OP_le); /* true is -1 */
    for (int i = 0; i < node.operand_count; i++)
        node.step.operands[i ^ reversed] = t->values[instruction->operands[i]];

    wk_isa isa = t->tiling->isa;
    wk_pointwise *vectorised = op == WK_OP_philox ? wk_generators(isa)->philox
                               : type == WK_F32   ? wk_math(isa)->of[op]
                                                  : NULL;
    node.step.pointwise =
        vectorised ? vectorised : wk_arithmetic(isa)->of[op][type == WK_MASK ? WK_I32 : type];
    node.cost = cost_of(op, type, vectorised);
    return add(t, node);
}

static int add_gather(translator *t, const wk_instruction *gather) {
    int last = add_constant(t, &(wk_instruction){.dtype = WK_I32, .immediate = gather->immediate});
    wk_tile_step step = {WK_STEP_GATHER, .operands = {t->values[gather->operands[0]], last},
                         .access = gather->access, .size = wk_dtype_size(gather->dtype)};
    int raw = add(t, (wk_tile_node){step, .operand_count = 2, .cost = MATH_COST});
    return add_direct_cast(t, raw, gather->dtype, held_as(gather->dtype));
}

static int add_require(translator *t, int index) {
    const wk_instruction *instruction = &t->tiling->loop->instructions[index];
    int value = t->values[instruction->operands[0]], ok = as_tile(t, t->values[instruction->operands[1]]);
    wk_tile_step step = {WK_STEP_REQUIRE, .operands = {value, ok}, .check = {index, instruction->dtype}};
    add(t, (wk_tile_node){step, .operand_count = 2, .cost = PLAIN_COST});
    return value;
}

static uint64_t identity_of(wk_op op, wk_dtype dtype) {
    if (wk_dtype_is_float(dtype)) {
        double value = op == WK_OP_amax   ? -INFINITY
                       : op == WK_OP_amin ? INFINITY
                                          : (double)(op == WK_OP_prod);
        int64_t bits;
        memcpy(&bits, &value, sizeof bits);
        return element_bits(dtype, bits);
    }
    uint64_t lowest = (uint64_t)1 << (8 * wk_dtype_size(dtype) - 1);
    return op == WK_OP_amax ? lowest : op == WK_OP_amin ? lowest - 1 : op == WK_OP_prod;
}

static wk_tile_reduction describe_reduction(const translator *t, const wk_instruction *instruction) {
    wk_op op = instruction->op;
    wk_dtype operand = t->tiling->loop->instructions[instruction->operands[0]].dtype,
             result = instruction->dtype;
    if (operand == WK_BOOL) { /* true is -1 */
        op = op == WK_OP_amax ? WK_OP_amin : WK_OP_amax;
        operand = WK_I32;
    }
    wk_dtype total = op == WK_OP_amax || op == WK_OP_amin ? operand
                     : wk_dtype_is_float(operand)         ? WK_F64
                                                          : WK_I64;
    const wk_fold_table *folds = wk_reductions(t->tiling->isa);
    return (wk_tile_reduction){
        .access = instruction->access,
        .total_size = wk_dtype_size(total),
        .result_size = wk_dtype_size(result),
        .identity = identity_of(op, total),
        .folds = folds->of[WK_FOLD_OF(op)][operand],
        .merges = folds->of[WK_FOLD_OF(op == WK_OP_dot ? WK_OP_sum : op)][total],
        .finish = wk_casts(t->tiling->isa)->of[result == WK_BOOL ? WK_MASK : total][result],
        .fill = move_of(t, wk_dtype_size(total)),
        .store = move_of(t, wk_dtype_size(result)),
    };
}

static bool is_float32_fold(const translator *t, const wk_tile_node *node, wk_op op) {
    return node->step.kind == WK_STEP_REDUCE && node->op == op &&
           t->body.nodes[node->step.operands[0]].step.size == sizeof(float) &&
           wk_dtype_is_float(
               t->tiling->loop->accesses[t->body.reductions[node->step.reductions[0]].access].dtype);
}

/* Makes one node of a sum and a dot that share an operand, in place of the later; returns whether it could.
 */
static bool pair_folds(translator *t, wk_tile_node *earlier, wk_tile_node *later) {
    const wk_tile_node *sum = later->op == WK_OP_sum ? later : earlier, *dot = sum == later ? earlier : later;
    if (!is_float32_fold(t, sum, WK_OP_sum) || !is_float32_fold(t, dot, WK_OP_dot)) return false;
    int shared = sum->step.operands[0], other = dot->step.operands[dot->step.operands[0] == shared];
    if (dot->step.operands[0] != shared && dot->step.operands[1] != shared) return false;
    later->step = (wk_tile_step){WK_STEP_SUM_AND_DOT, .operands = {shared, other},
                                 .reductions = {sum->step.reductions[0], dot->step.reductions[0]}};
    later->operand_count = 2;
    later->cost += earlier->cost;
    *earlier = (wk_tile_node){.step.kind = WK_STEP_CONSTANT}; /* a value that nothing uses */
    return true;
}

/* Has a sum of long rows read their bfloat16 itself, which spares it a tile of floats. */
static void skip_widening(const translator *t, wk_tile_node *sum, wk_tile_reduction *reduction) {
    enum { SHORTEST_ROW = 256 };
    const wk_tile_node *cast = &t->body.nodes[sum->step.operands[0]];
    if (sum->op != WK_OP_sum || !wk_accumulates_rows(t->tiling, sum->op) ||
        t->tiling->tile.columns < SHORTEST_ROW || cast->step.kind != WK_STEP_POINTWISE ||
        cast->op != WK_OP_cast || cast->type != WK_BF16)
        return;
    const wk_tile_step *load = &t->body.nodes[cast->step.operands[0]].step;
    if (load->kind != WK_STEP_LOAD || is_overwritten(t->tiling->loop, load->access)) return;
    sum->step.operands[0] = cast->step.operands[0];
    reduction->folds.each_row = wk_reductions(t->tiling->isa)->sum_each_bfloat16_row;
}

static void add_reduction(translator *t, const wk_instruction *instruction) {
    wk_tile_step step = {WK_STEP_REDUCE, .reductions = {t->body.reduction_count}};
    wk_tile_node node = {step, instruction->op, wk_ops[instruction->op].operand_count, .cost = PLAIN_COST};
    for (int i = 0; i < node.operand_count; i++)
        node.step.operands[i] = as_tile(t, t->values[instruction->operands[i]]);
    node.type = node.result_type = t->tiling->loop->instructions[instruction->operands[0]].dtype;
    t->body.reductions[t->body.reduction_count] = describe_reduction(t, instruction);
    skip_widening(t, &node, &t->body.reductions[t->body.reduction_count++]);
    int added = add(t, node);
    for (int earlier = added; earlier-- > 0;) {
        if (pair_folds(t, &t->body.nodes[earlier], &t->body.nodes[added])) break;
    }
}

static bool overwrites(const wk_loop *loop, const wk_instruction *instruction) {
    return instruction->op == WK_OP_update && loop->accesses[instruction->access].overwrites != WK_NO_ACCESS;
}

/* Returns the node of the instruction's value; for a store, of what it stores. */
static int translate(translator *t, int index) {
    const wk_loop *loop = t->tiling->loop;
    const wk_instruction *instruction = &loop->instructions[index];
    int first = instruction->operands[0];
    switch (instruction->op) {
    case WK_OP_input: return add_load(t, instruction->access);
    case WK_OP_constant: return add_constant(t, instruction);
    case WK_OP_iota: {
        wk_tile_step step = {WK_STEP_IOTA, .access = instruction->access, .size = sizeof(int64_t)};
        step.immediate = (uint64_t)instruction->immediate;
        return add_source(t, step);
    }
    case WK_OP_update: {
        int value = add_stored_value(t, instruction);
        if (!overwrites(loop, instruction)) add_store(t, instruction->access, value);
        return value;
    }
    case WK_OP_gather: return add_gather(t, instruction);
    case WK_OP_copy: return t->values[first];
    case WK_OP_cast:
        return add_cast(t, t->values[first], held_as(loop->instructions[first].dtype),
                        held_as(instruction->dtype));
    case WK_OP_require: return add_require(t, index);
    default:
        if (wk_ops[instruction->op].class == WK_POINTWISE) return add_pointwise(t, instruction);
        if (!wk_accumulates_rows(t->tiling, instruction->op)) add_reduction(t, instruction);
        return WK_NONE;
    }
}

/* A cast may go through two other types, and an effect may need copies of its operands. */
static int most_nodes(wk_op op) {
    if (wk_ops[op].class == WK_SOURCE) return 2;
    if (op == WK_OP_dot) return 5;
    return wk_ops[op].class == WK_POINTWISE && op != WK_OP_cast && op != WK_OP_require ? 1 : 3;
}

wk_tile_body wk_tile_translate(const wk_tiling *tiling) {
    const wk_loop *loop = tiling->loop;
    int count = loop->instruction_count, nodes = 0, reductions = 0;
    for (int i = 0; i < count; i++) {
        nodes += most_nodes(loop->instructions[i].op);
        reductions += wk_ops[loop->instructions[i].op].class == WK_REDUCTION;
    }
    translator t = {.tiling = tiling, .values = WK_NEW(tiling->arena, int, count)};
    t.body.nodes = WK_NEW(tiling->arena, wk_tile_node, nodes);
    t.body.reductions = WK_NEW(tiling->arena, wk_tile_reduction, reductions);
    t.body.loads = WK_NEW(tiling->arena, int, loop->access_count);
    for (int i = 0; i < loop->access_count; i++) t.body.loads[i] = WK_NONE;

    for (int i = 0; i < count; i++) t.values[i] = translate(&t, i);
    /* Stores over an input wait until nothing needs its old values. Sums of rows come last, where they cut no
     * routine in two. */
    for (const wk_instruction *sum = loop->instructions; sum < loop->instructions + count; sum++) {
        for (int i = 0; wk_accumulates_rows(tiling, sum->op) && i < wk_ops[sum->op].operand_count; i++)
            t.values[sum->operands[i]] = add_lasting(&t, t.values[sum->operands[i]]);
    }
    for (int i = 0; i < count; i++) {
        if (overwrites(loop, &loop->instructions[i]))
            add_store(&t, loop->instructions[i].access, t.values[i]);
    }
    for (int i = 0; i < count; i++)
        if (wk_accumulates_rows(tiling, loop->instructions[i].op)) add_reduction(&t, &loop->instructions[i]);
    return t.body;
}
