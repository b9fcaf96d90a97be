/* Float32 ops after an epilogue become its formula, which runs on results that are still cached. A formula
 * has up to 24 terms. It can read scalars and, from 16,384 elements on, an earlier kernel's result, so
 * silu(gate(x)) * up(x) is two GEMMs and no loop. */
#include "passes/formulas.h"
#include "base/numbers.h"
#include "passes/rewrite.h"

/* The ops of one formula stand close together: this many nodes may lie between two. */
enum { LONGEST_GAP = 8 };
/* A smaller result leaves an operand to a loop, which then costs less than waiting for the kernel that makes
 * it. */
enum { SMALLEST_WITH_ARRAYS = 16384 };

enum { NO_TERM = -1 };

static int term_of(const wk_found_formula *found, wk_id id) {
    for (int i = 0; i < found->formula.term_count; i++)
        if (found->nodes[i] == id) return i;
    return NO_TERM;
}

static int add_term(wk_found_formula *found, wk_id id, wk_term term) {
    if (found->formula.term_count == WK_MOST_TERMS) return NO_TERM;
    found->nodes[found->formula.term_count] = id;
    found->formula.terms[found->formula.term_count] = term;
    return found->formula.term_count++;
}

/* Any other array might have been computed in the loop that reads it. */
static bool is_kernel_result(const wk_formula_search *search, wk_id id) {
    const wk_graph *graph = search->graph;
    while (!search->claimed[id] && wk_is_reshape(graph, &graph->nodes[id])) id = graph->nodes[id].operands[0];
    return search->claimed[id] || wk_ops[graph->nodes[id].op].flags & WK_TAKES_EPILOGUE;
}

static int add_operand(const wk_formula_search *search, wk_found_formula *found, wk_id id,
                       const wk_shape *shape) {
    const wk_node *node = &search->graph->nodes[id],
                  *root = &search->graph->nodes[wk_root(search->graph, id)];
    if (term_of(found, id) != NO_TERM) return term_of(found, id);
    if (node->dtype != WK_F32) return NO_TERM;
    if (root->op == WK_OP_constant)
        return add_term(found, id, (wk_term){WK_OP_constant, WK_F32, {0}, root->attributes[1]});
    bool is_scalar = wk_shape_count(&node->shape) == 1;
    /* Of two kernels whose results meet, the later one gets the op. */
    bool is_array = wk_shape_equal(&node->shape, shape) && wk_shape_count(shape) >= SMALLEST_WITH_ARRAYS &&
                    id < found->nodes[0] && is_kernel_result(search, id);
    found->formula.operand_count++;
    return is_scalar || is_array ? add_term(found, id, (wk_term){WK_OP_input, WK_F32, {0}, is_scalar})
                                 : NO_TERM;
}

static bool add_op(const wk_formula_search *search, wk_found_formula *found, wk_id id) {
    const wk_node *node = &search->graph->nodes[id];
    const wk_shape *shape = &search->graph->nodes[found->nodes[0]].shape;
    if (search->claimed[id] || wk_node_class(node) != WK_POINTWISE || wk_ops[node->op].flags & WK_CHECKS ||
        node->op == WK_OP_copy || !wk_shape_equal(&node->shape, shape) ||
        (node->dtype != WK_F32 && node->dtype != WK_BOOL))
        return false;
    wk_term term = {node->op, node->dtype, {0}, 0};
    for (int i = 0; i < node->operand_count; i++) {
        term.operands[i] = add_operand(search, found, node->operands[i], shape);
        if (term.operands[i] == NO_TERM) return false;
    }
    return add_term(found, id, term) != NO_TERM;
}

static bool is_own_value(const wk_found_formula *found, int term) {
    return term == 0 || (term > 0 && wk_ops[found->formula.terms[term].op].class == WK_POINTWISE);
}

bool wk_find_formula(const wk_formula_search *search, wk_id start, int room, wk_found_formula *found) {
    const wk_graph *graph = search->graph;
    wk_formula *formula = &found->formula;
    *formula = (wk_formula){0};
    add_term(found, start, (wk_term){WK_OP_input, WK_F32, {0}, false});
    int open_uses = search->uses[start], terms = 1, operands = 0; /* of the last formula that was whole */
    for (wk_id id = search->first_user[start], last = id;
         id && id < wk_min(graph->node_count, last + LONGEST_GAP); id++) {
        const wk_node *node = &graph->nodes[id];
        int uses = 0;
        for (int i = 0; i < node->operand_count; i++)
            uses += is_own_value(found, term_of(found, node->operands[i]));
        if (!uses) continue;
        if (!add_op(search, found, id) || formula->operand_count > room) break;
        open_uses -= uses;
        if (!open_uses && node->dtype == WK_F32)
            terms = formula->term_count, operands = formula->operand_count;
        open_uses += search->uses[id];
        last = id;
    }
    formula->term_count = terms;
    formula->operand_count = operands;
    for (int i = 1; i < terms; i++) search->claimed[found->nodes[i]] |= is_own_value(found, i);
    return terms > 1;
}
