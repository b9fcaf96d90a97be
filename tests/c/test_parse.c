/* The IR's text parses back to the graph that it was printed from, and bad text is refused by its line. */
#include "compiler/compile.h"
#include "ir/formula.h"
#include "ir/parse.h"
#include "ir/print.h"
#include "ir/typing.h"
#include "random_graphs.h"

static bool are_same_formulas(const wk_formula *a, const wk_formula *b) {
    if (!a || !b) return a == b;
    bool same = a->term_count == b->term_count && a->operand_count == b->operand_count;
    for (int t = 0; same && t < a->term_count; t++) {
        const wk_term *x = &a->terms[t], *y = &b->terms[t];
        same = x->op == y->op && x->dtype == y->dtype && x->immediate == y->immediate &&
               !memcmp(x->operands, y->operands, sizeof x->operands);
    }
    return same;
}

static bool are_same_nodes(const wk_node *a, const wk_node *b) {
    bool same = a->op == b->op && a->dtype == b->dtype && wk_shape_equal(&a->shape, &b->shape) &&
                a->operand_count == b->operand_count && a->attribute_count == b->attribute_count &&
                a->epilogue == b->epilogue && a->precision == b->precision;
    for (int i = 0; same && i < a->operand_count; i++) same = a->operands[i] == b->operands[i];
    for (int i = 0; same && i < a->attribute_count; i++) same = a->attributes[i] == b->attributes[i];
    return same && are_same_formulas(a->formula, b->formula);
}

/* Returns the text, for wk_free. */
static char *check_round_trip(const wk_graph *original) {
    wk_text text = {0}, again = {0};
    wk_graph *parsed = wk_graph_new();
    wk_error error;
    wk_print_graph(&text, original);
    CHECK(wk_parse_graph(text.data, parsed, &error) == WK_OK, "%s in\n%s", error.message, text.data);
    wk_print_graph(&again, parsed);
    CHECK(!strcmp(text.data, again.data), "got\n%sinstead of\n%s", again.data, text.data);
    for (wk_id id = 0; id < original->node_count; id++)
        CHECK(are_same_nodes(&original->nodes[id], &parsed->nodes[id]), "%%%d differs in\n%s", id, text.data);
    wk_graph_free(parsed);
    wk_free(again.data);
    return text.data;
}

static void check_after_the_passes(wk_arena *arena, void *formula_count) {
    wk_schedule schedule = {0};
    wk_build_schedule(&schedule, graph, &(wk_settings){.target.threads = 1}, arena);
    char *text = check_round_trip(schedule.graph);
    *(int *)formula_count += strstr(text, "$0") != NULL;
    wk_free(text);
}

/* Whatever a changed character leaves is refused, or is a valid graph. */
static void check_damaged(char *text) {
    static const char signs[] = "%$@[]+-.,:=#\n 0123456789fx";
    for (int tries = 0; tries < 20; tries++) {
        char *place = &text[random_between(0, (int64_t)strlen(text) - 1)], before = *place;
        *place = signs[random_between(0, sizeof signs - 1)];
        wk_graph *parsed = wk_graph_new();
        wk_error error;
        if (wk_parse_graph(text, parsed, &error) == WK_OK)
            CHECK(wk_verify(parsed, &error) == WK_OK, "%s in\n%s", error.message, text);
        else
            CHECK(!strncmp(error.message, "line ", 5), "%s", error.message);
        wk_graph_free(parsed);
        *place = before;
    }
}

static void test_random_graphs_parse_back(void) {
    int formula_count = 0;
    for (int left = 500; left > 0; left--) {
        build_random_graph(random_node);
        char *text = check_round_trip(graph);
        check_damaged(text);
        wk_free(text);
        wk_arena arena = {0};
        wk_error error;
        CHECK(wk_arena_try(&arena, check_after_the_passes, &formula_count, &error) == WK_OK, "%s",
              error.message);
        wk_arena_free(&arena);
        wk_graph_free(graph);
    }
    CHECK(formula_count > 0, "no graph had a formula");
}

static void test_what_random_graphs_lack_prints_as_it_was_written(void) {
    const char *written = "%0: f32[2,2] = input @[1,2]\n"
                          "%1: f32[] = constant 0.89999997615814209\n"
                          "%2: f64[] = constant -0\n"
                          "%3: bf16[2] = constant -inf\n"
                          "%4: f32[] = constant nan\n"
                          "%5: i64[] = constant -9223372036854775808\n"
                          "%6: f32[2,2] = scatter %0 %1 %5 @1+[] maximum\n"
                          "%7: f64[1,1] = dot %0 %6 over [0,1]\n"
                          "%8: i64[2,1] = argtopk %0 1,1,1,0\n"
                          "%9: f32[2,2] = matmul.int8+clamp %0 %0 %1\n"
                          "    $0: f32 = input\n"
                          "    $1: f32 = input scalar\n"
                          "    $2: f32 = constant 0.1\n"
                          "    $3: f32 = clamp $0 $1 $2\n"
                          "output %9 into %0\n";
    wk_error error;
    graph = wk_graph_new();
    CHECK(wk_parse_graph(written, graph, &error) == WK_OK, "%s", error.message);
    char *text = check_round_trip(graph);
    CHECK(!strcmp(text, written), "got\n%s", text);
    wk_free(text);
    wk_graph_free(graph);
}

static void test_an_error_names_its_line_and_cause(void) {
    static const char *const cases[][2] = {
        {"%y = exp %z", "line 4: %z is not defined"},
        {"%y = expo %x", "line 4: expected an op at 'expo %x'"},
        {"%y = add %x\n", "line 4: add: takes 2 operands, not 1"},
        {"%y: f32[3] = exp %x", "line 4: exp: gives f32[2], not f32[3]"},
        {"%y = view %x", "line 4: view: needs a type"},
        {"%y: f32[2] = view %x @[1,1]", "line 4: 1 dimensions have 2 strides"},
        {"%y: f32[] = constant\n1", "line 4: expected a number at the end"},
        {"%y: f32[99999999999999999999] = input",
         "line 4: expected an integer of 64 bits at '99999999999999999999] = '"},
        {"%y = sum %x over [64]", "line 4: sum: [2] lacks one of the axes"},
        {"%y = exp %x\n$0: f32 = input", "line 4: exp: takes no epilogue"},
        {"%y = exp %x\n$0: f32 = neg $0", "line 5: operand 0 is no earlier term"},
        {"%y = exp %x\noutput %x into %y", "line 5: output: can go only into an input"},
        {"output %x %x", "line 4: expected the end of the line at '%x'"},
        {"y = exp %x", "line 4: expected a node or an output at 'y = exp %x'"},
    };
    for (int i = 0; i < WK_COUNT_OF(cases); i++) {
        wk_text text = {0};
        wk_error error = {0};
        wk_text_add(&text, "# a comment\n%%x: f32[2] = input # another\n\n%s", cases[i][0]);
        graph = wk_graph_new();
        CHECK(wk_parse_graph(text.data, graph, &error) != WK_OK && !strcmp(error.message, cases[i][1]),
              "got '%s' instead of '%s'", error.message, cases[i][1]);
        wk_graph_free(graph);
        wk_free(text.data);
    }
}

int main(void) {
    test_random_graphs_parse_back();
    test_what_random_graphs_lack_prints_as_it_was_written();
    test_an_error_names_its_line_and_cause();
    return 0;
}
