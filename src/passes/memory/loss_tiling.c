/* A loss over a large vocabulary starts with a product whose result, the logits, dwarfs all else. What
 * follows treats each row by itself, up to the products of the backward pass. So all of that is repeated for
 * one tile of rows after another, and the logits never exist as a whole unless something else needs them.
 *
 * A tile is one slice of the sum that makes the weight's gradient, which therefore keeps its bits. */
#include "ir/formats.h"
#include "ir/slices.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include <string.h>

enum { FEWEST_LOGITS = 1 << 22, MOST_SKIPPED = 16 };

typedef enum {
    EARLIER,    /* does not depend on the logits */
    LATER,      /* depends on them, and runs after the last tile */
    BORROWED,   /* as EARLIER, but as large as they are, so each tile computes its own part */
    BY_ROW,     /* has an element for each row, or for each row and column */
    TRANSPOSED, /* a view of such a value, for a product */
    PROJECTED,  /* a product with a row for each of theirs */
    TOTAL,      /* a sum over all rows */
} role;

/* Of every `period` rows, `kept` that follow the first `skipped`: what is left of sequences after a shift. */
typedef struct {
    int64_t period, skipped, kept;
} selection;

typedef struct {
    const wk_graph *from;
    wk_id logits, last;
    int64_t all_rows, columns;
    selection shift; /* all zero until one is met */
    role *roles;
    int64_t *rows; /* by node: all of them, or those that the shift keeps */
    wk_rewrite rewrite;
    wk_id *parts, *wholes; /* by node: in the current tile, as a matrix; and from the tiles so far */
    int64_t first, end;    /* the current tile */
} tiler;

static const wk_node *old_node(const tiler *self, wk_id id) { return &self->from->nodes[id]; }

static int64_t last_size(const wk_shape *shape) { return shape->rank ? shape->sizes[shape->rank - 1] : 1; }

/* The shape as a matrix with that many rows, of one column or all. It has none if it is neither. */
static wk_shape as_matrix(const tiler *self, const wk_shape *shape, int64_t rows) {
    const int64_t count = wk_shape_count(shape);
    const bool is_wide = last_size(shape) == self->columns && count / self->columns == rows;
    return (wk_shape){2, {rows, is_wide ? self->columns : count == rows}};
}

static bool is_wide(const tiler *self, wk_id id) {
    return as_matrix(self, &old_node(self, id)->shape, self->rows[id]).sizes[1] > 1;
}

/* From the node's space, as a matrix, to positions in operand `i`. */
static bool map_operand(const tiler *self, const wk_node *node, int i, int64_t rows, wk_map *map) {
    const wk_shape space = wk_node_space(self->from, node), matrix = as_matrix(self, &space, rows);
    const wk_map identity = wk_map_row_major(&matrix);
    if (!matrix.sizes[1]) return false;
    if (node->op != WK_OP_view && (node->op != WK_OP_gather || i))
        return wk_operand_map(self->from, node, i, &matrix, &identity, map);
    const wk_map own = wk_node_map(node);
    return wk_map_compose(&matrix, &identity, &node->shape, &own, map);
}

/* Whether each row of the node reads the same row of its tiled operands, and an even stretch of the others.
 */
static bool reads_by_row(const tiler *self, const wk_node *node, int64_t rows) {
    const wk_shape space = wk_node_space(self->from, node), matrix = as_matrix(self, &space, rows);
    for (int i = 0; i < node->operand_count; i++) {
        const wk_id operand = node->operands[i];
        wk_map map;
        if (!map_operand(self, node, i, rows, &map)) return false;
        if (self->roles[operand] <= BORROWED) continue;
        const wk_map own_row = {0, {is_wide(self, operand) ? self->columns : 1, is_wide(self, operand)}};
        if (self->roles[operand] != BY_ROW || self->rows[operand] != rows ||
            !wk_map_equal(&matrix, &map, &own_row))
            return false;
    }
    return true;
}

/* Whether the map takes `shape` to the rows of the logits that a shift keeps. All shifts must be the same. */
static bool is_shift(tiler *self, const wk_shape *shape, const wk_map *map) {
    const int rank = shape->rank;
    const int64_t columns = self->columns, sequences = rank == 3 ? shape->sizes[0] : 1;
    if (rank < 2 || rank > 3 || last_size(shape) != columns || self->all_rows % sequences) return false;
    const selection found = {self->all_rows / sequences, map->offset / columns, shape->sizes[rank - 2]};
    wk_map expected = wk_map_row_major(shape);
    expected.offset = found.skipped * columns;
    if (rank == 3) expected.strides[0] = found.period * columns;
    if (!wk_map_equal(shape, map, &expected) || found.skipped + found.kept > found.period ||
        found.period - found.kept > wk_min(MOST_SKIPPED, found.kept) ||
        (self->shift.period && memcmp(&self->shift, &found, sizeof found) != 0))
        return false;
    self->shift = found;
    return true;
}

/* How many of the logits' first `count` rows are left in a value that has `rows` in all. */
static int64_t rows_before(const tiler *self, int64_t count, int64_t rows) {
    const selection *shift = &self->shift;
    if (rows == self->all_rows) return count;
    return count / shift->period * shift->kept +
           wk_min(wk_max(count % shift->period - shift->skipped, 0), shift->kept);
}

static role role_of_view(tiler *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    const wk_id source = node->operands[0];
    const wk_map map = wk_node_map(node);
    if (reads_by_row(self, node, self->rows[id])) return BY_ROW;
    if (self->roles[source] != BY_ROW || !is_wide(self, source) || self->rows[id] != self->all_rows)
        return LATER;
    const wk_shape transposed = {2, {self->columns, self->all_rows}};
    if (wk_shape_equal(&node->shape, &transposed) &&
        wk_map_equal(&transposed, &map, &(wk_map){0, {1, self->columns}}))
        return TRANSPOSED;
    if (!is_shift(self, &node->shape, &map)) return LATER;
    self->rows[id] = wk_shape_count(&node->shape) / self->columns;
    return BY_ROW;
}

/* The gradient of a shift. */
static role role_of_update(tiler *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    const wk_id source = node->operands[1];
    const wk_map map = wk_node_map(node);
    self->rows[id] = self->all_rows;
    return old_node(self, node->operands[0])->op == WK_OP_constant && self->roles[source] == BY_ROW &&
                   is_wide(self, id) && is_wide(self, source) && self->rows[source] != self->all_rows &&
                   is_shift(self, &old_node(self, source)->shape, &map)
               ? BY_ROW
               : LATER;
}

/* Others round their operands by the block. */
static bool is_plain_product(const wk_graph *graph, const wk_node *node) {
    return node->op == WK_OP_matmul && node->shape.rank == 2 &&
           wk_dtype_is_float(graph->nodes[node->operands[1]].dtype) &&
           (node->precision == WK_FULL_PRECISION || node->precision == WK_BF16_OPERANDS);
}

/* A batch of one matrix. Its rows are rounded each by itself, or not at all. */
static bool is_quantized_product(const wk_node *node) {
    return (node->op == WK_OP_quantized_matmul || node->op == WK_OP_quantized_input_grad) &&
           node->shape.sizes[0] == 1 && !wk_has_panels((wk_format)node->attributes[0]);
}

static role role_of_product(const tiler *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    const int tiled = self->roles[node->operands[0]] == EARLIER;
    const wk_id operand = node->operands[tiled];
    const bool can_tile = is_quantized_product(node) ? !tiled && self->roles[operand] == BY_ROW
                                                     : is_plain_product(self->from, node);
    if (!can_tile || self->roles[node->operands[1 - tiled]] != EARLIER) return LATER;
    if (self->roles[operand] == TRANSPOSED) return tiled ? LATER : TOTAL;
    if (!is_wide(self, operand) || self->rows[id] != self->all_rows) return LATER;
    return tiled ? TOTAL : PROJECTED;
}

static role role_of_reduction(const tiler *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    const wk_shape space = wk_node_space(self->from, node);
    const int64_t count = wk_shape_count(&node->shape);
    if (as_matrix(self, &space, self->rows[id]).sizes[1] <= 1 || !reads_by_row(self, node, self->rows[id]))
        return LATER;
    if (last_size(&node->shape) == 1) return count == self->rows[id] ? BY_ROW : LATER;
    return count == self->columns && node->op == WK_OP_sum && wk_dtype_is_float(node->dtype) ? TOTAL : LATER;
}

static role find_role(tiler *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    for (int i = 0; i < node->operand_count; i++) {
        const role given = self->roles[node->operands[i]];
        if (given == LATER || given > TRANSPOSED) return LATER;
        if (given != EARLIER) self->rows[id] = self->rows[node->operands[i]];
    }
    if (!self->rows[id]) return EARLIER;
    if (node->op == WK_OP_view) return role_of_view(self, id);
    if (node->op == WK_OP_update) return role_of_update(self, id);
    if (node->op == WK_OP_matmul || is_quantized_product(node)) return role_of_product(self, id);
    if (wk_node_class(node) == WK_REDUCTION) return role_of_reduction(self, id);
    /* Where a gather steps from row to row, its index counts along the row. */
    const bool picks =
        node->op == WK_OP_gather && self->roles[node->operands[0]] == BY_ROW && !is_wide(self, id);
    const bool is_pointwise = wk_node_class(node) == WK_POINTWISE && node->op != WK_OP_require;
    return (picks || is_pointwise) && reads_by_row(self, node, self->rows[id]) ? BY_ROW : LATER;
}

/* The gradient of picking each row's label is such a value. */
static void borrow_operands(tiler *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    for (int i = 0; i < node->operand_count; i++) {
        const wk_id value = node->operands[i];
        const wk_node *operand = old_node(self, value);
        const bool can_repeat = wk_is_reshape(self->from, operand) ||
                                (wk_node_class(operand) == WK_POINTWISE && operand->op != WK_OP_require);
        if (self->roles[value] != EARLIER || !can_repeat ||
            as_matrix(self, &operand->shape, self->rows[id]).sizes[1] <= 1 ||
            !reads_by_row(self, operand, self->rows[id]))
            continue;
        self->roles[value] = BORROWED;
        self->rows[value] = self->rows[id];
    }
}

/* Returns whether the logits' rows are reduced, as a loss's are. */
static bool find_roles(tiler *self) {
    bool reduces = false;
    self->roles[self->logits] = BY_ROW;
    self->rows[self->logits] = self->all_rows;
    for (wk_id id = self->logits + 1; id < self->from->node_count; id++) {
        self->roles[id] = find_role(self, id);
        if (self->roles[id] >= BY_ROW) self->last = id;
        reduces |= self->roles[id] == BY_ROW && wk_node_class(old_node(self, id)) == WK_REDUCTION;
    }
    for (wk_id id = self->last; reduces && id >= 0; id--)
        if (self->roles[id] >= BORROWED && wk_node_class(old_node(self, id)) != WK_KERNEL &&
            old_node(self, id)->op != WK_OP_update)
            borrow_operands(self, id);
    return reduces;
}

static int64_t tile_start(const tiler *self, int64_t rows) { return rows_before(self, self->first, rows); }

static int64_t tile_rows(const tiler *self, int64_t rows) {
    return rows_before(self, self->end, rows) - tile_start(self, rows);
}

static wk_id operand_part(tiler *self, wk_id id, int i) {
    const wk_node *node = old_node(self, id);
    const wk_id operand = node->operands[i];
    const int64_t rows = self->rows[id];
    if (self->roles[operand] != EARLIER && self->rows[operand] == rows) return self->parts[operand];
    const wk_shape space = wk_node_space(self->from, node);
    wk_map map;
    map_operand(self, node, i, rows, &map);
    map.offset += tile_start(self, rows) * map.strides[0];
    const int64_t width = map.strides[1] ? as_matrix(self, &space, rows).sizes[1] : 1;
    const wk_shape shape = {2, {map.strides[0] ? tile_rows(self, rows) : 1, width}};
    return wk_graph_add_view(self->rewrite.to, self->rewrite.renamed[operand], &shape, &map);
}

/* The tile's range of one dimension of a whole matrix. */
static wk_id slice_matrix(tiler *self, wk_id matrix, int dimension) {
    wk_shape shape = old_node(self, matrix)->shape;
    wk_map map = wk_map_row_major(&shape);
    map.offset = self->first * map.strides[dimension];
    shape.sizes[dimension] = self->end - self->first;
    return wk_graph_add_view(self->rewrite.to, self->rewrite.renamed[matrix], &shape, &map);
}

static wk_id add_product(tiler *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    wk_id operands[2];
    for (int i = 0; i < 2; i++) {
        const wk_id operand = node->operands[i];
        operands[i] = self->roles[operand] >= BY_ROW ? self->parts[operand]
                      : self->roles[id] == TOTAL     ? slice_matrix(self, operand, 1 - i)
                      : i                            ? self->rewrite.renamed[operand]
                                                     : slice_matrix(self, operand, 0);
    }
    const wk_id product = wk_graph_add(self->rewrite.to, WK_OP_matmul, 2, operands, 0, NULL);
    self->rewrite.to->nodes[product].precision = node->precision;
    return product;
}

static wk_id add_quantized_product(tiler *self, wk_id id) {
    wk_graph *to = self->rewrite.to;
    const wk_node *node = old_node(self, id);
    const wk_id source = node->operands[0];
    const int64_t rows = self->end - self->first;
    const wk_id operands[] = {
        self->roles[source] == BY_ROW
            ? wk_add_reshape(to, self->parts[source], &(wk_shape){3, {1, rows, self->columns}})
            : slice_matrix(self, source, 1),
        self->rewrite.renamed[node->operands[1]]};
    const wk_id product = wk_graph_add(to, node->op, 2, operands, node->attribute_count, node->attributes);
    return wk_add_reshape(to, product, &(wk_shape){2, {rows, last_size(&node->shape)}});
}

static wk_id with_integer(wk_graph *graph, wk_op op, wk_id value, int64_t number) {
    const wk_id constant = wk_graph_add_filling(graph, WK_OP_constant, WK_I64, &(wk_shape){0}, number);
    return wk_graph_add(graph, op, 2, (wk_id[]){value, constant}, 0, NULL);
}

/* Takes the tile's kept rows out of all of its rows, or with an update puts them back. */
static wk_id add_shift(tiler *self, wk_id id, int64_t kept_rows) {
    wk_graph *to = self->rewrite.to;
    const wk_node *node = old_node(self, id);
    const selection *shift = &self->shift;
    const wk_shape kept = {2, {tile_rows(self, kept_rows), self->columns}},
                   all = {2, {self->end - self->first, self->columns}};
    const wk_id counted = wk_graph_add(to, WK_OP_iota, 0, NULL, 2, (int64_t[]){kept.sizes[0], 1});
    const wk_id row = with_integer(to, WK_OP_add, counted, tile_start(self, kept_rows)),
                sequence = with_integer(to, WK_OP_div, row, shift->kept),
                gaps = with_integer(to, WK_OP_mul, sequence, shift->period - shift->kept),
                spread = wk_graph_add(to, WK_OP_add, 2, (wk_id[]){row, gaps}, 0, NULL),
                in_tile = with_integer(to, WK_OP_add, spread, shift->skipped - self->first),
                index = with_integer(to, WK_OP_mul, in_tile, self->columns);
    const wk_map along_row = {0, {0, 1}};
    if (node->op == WK_OP_view)
        return wk_graph_add_mapped(to, WK_OP_gather, (wk_id[]){self->parts[node->operands[0]], index}, 0,
                                   &kept, &along_row);
    const wk_id base = wk_graph_add_filling(to, WK_OP_constant, node->dtype, &all,
                                            old_node(self, node->operands[0])->attributes[1]);
    return wk_graph_add_mapped(to, WK_OP_scatter, (wk_id[]){base, self->parts[node->operands[1]], index}, 0,
                               &kept, &along_row);
}

static wk_id expanded(tiler *self, wk_id part, const wk_shape *shape) {
    wk_graph *to = self->rewrite.to;
    const wk_map map = wk_map_broadcast(shape, &to->nodes[part].shape);
    return wk_shape_equal(shape, &to->nodes[part].shape) ? part : wk_graph_add_view(to, part, shape, &map);
}

static wk_id add_part(tiler *self, wk_id id) {
    wk_graph *to = self->rewrite.to;
    const wk_node *node = old_node(self, id);
    const int64_t rows = self->rows[id];
    if (node->op == WK_OP_matmul) return add_product(self, id);
    if (is_quantized_product(node)) return add_quantized_product(self, id);
    if (node->op == WK_OP_update) return add_shift(self, id, self->rows[node->operands[1]]);
    if (self->roles[id] == TRANSPOSED)
        return wk_graph_add_view(to, self->parts[node->operands[0]],
                                 &(wk_shape){2, {self->columns, self->end - self->first}},
                                 &(wk_map){0, {1, self->columns}});
    if (node->op == WK_OP_view && self->roles[id] == BY_ROW && self->rows[node->operands[0]] != rows)
        return add_shift(self, id, rows);
    const wk_shape space = wk_node_space(self->from, node),
                   shape = {2, {tile_rows(self, rows), as_matrix(self, &space, rows).sizes[1]}};
    wk_id operands[WK_MAX_OPERANDS] = {0};
    for (int i = 0; i < node->operand_count; i++) operands[i] = operand_part(self, id, i);
    if (node->op == WK_OP_view) return expanded(self, operands[0], &shape);
    if (node->op == WK_OP_gather)
        return wk_graph_add_mapped(to, WK_OP_gather, operands, 0, &shape,
                                   &(wk_map){0, {to->nodes[operands[0]].shape.sizes[1]}});
    if (wk_node_class(node) == WK_POINTWISE)
        return expanded(self,
                        wk_graph_add(to, node->op, node->operand_count, operands, node->attribute_count,
                                     node->attributes),
                        &shape);
    const bool is_total = self->roles[id] == TOTAL;
    return wk_graph_add(to, node->op, node->operand_count, operands, node->attribute_count,
                        (int64_t[]){is_total ? 1 : 2, is_total ? WK_F64 : node->dtype});
}

/* A whole that nothing needs is dropped later. It starts as zeros, since the parts of a concatenation would
 * share one loop, and so wait for each other. */
static wk_id add_to_whole(tiler *self, wk_id id) {
    wk_graph *to = self->rewrite.to;
    const wk_id part = self->parts[id];
    if (self->roles[id] == TOTAL)
        return self->first ? wk_graph_add(to, WK_OP_add, 2, (wk_id[]){self->wholes[id], part}, 0, NULL)
                           : part;
    const wk_shape shape = {2, {self->rows[id], to->nodes[part].shape.sizes[1]}};
    wk_map map = wk_map_row_major(&shape);
    map.offset = tile_start(self, self->rows[id]) * shape.sizes[1];
    const wk_id base =
        self->first ? self->wholes[id] : wk_graph_add_constant(to, to->nodes[part].dtype, &shape, 0);
    return wk_graph_add_update(to, base, part, &map);
}

static bool has_whole(const tiler *self, wk_id id) {
    return self->roles[id] >= BY_ROW && old_node(self, id)->op != WK_OP_view;
}

static void add_tile(tiler *self) {
    wk_graph *to = self->rewrite.to;
    for (wk_id id = 0; id <= self->last; id++) {
        if (self->roles[id] < BORROWED) continue;
        const wk_id first_added = to->node_count;
        to->source = old_node(self, id)->source;
        self->parts[id] = add_part(self, id);
        if (has_whole(self, id)) self->wholes[id] = add_to_whole(self, id);
        for (wk_id added = first_added; added < to->node_count; added++)
            to->nodes[added].origin = old_node(self, id)->origin;
    }
    to->source = 0;
}

static const wk_graph *add_tiles(tiler *self, wk_arena *arena) {
    const wk_graph *from = self->from;
    wk_rewrite *rewrite = &self->rewrite;
    *rewrite = wk_rewrite_start(from, arena);
    self->parts = WK_NEW(arena, wk_id, from->node_count);
    self->wholes = WK_NEW(arena, wk_id, from->node_count);
    for (wk_id id = 0; id <= self->last; id++)
        if (self->roles[id] == EARLIER || self->roles[id] == BORROWED) wk_rewrite_keep(rewrite, id);
    const int64_t length = wk_slice_length(self->all_rows, WK_LONGEST_SLICE);
    for (; self->first < self->all_rows; self->first = self->end) {
        self->end = wk_min(self->first + length, self->all_rows);
        add_tile(self);
    }
    for (wk_id id = self->logits; id < from->node_count; id++) {
        const wk_node *node = &from->nodes[id];
        if (has_whole(self, id))
            rewrite->renamed[id] = wk_add_reshape(
                rewrite->to, wk_add_cast(rewrite->to, self->wholes[id], node->dtype), &node->shape);
        else if (id > self->last || (self->roles[id] != EARLIER && self->roles[id] != BORROWED))
            wk_rewrite_keep(rewrite, id);
    }
    return wk_drop_dead(wk_rewrite_finish(rewrite), arena);
}

static bool may_be_logits(const wk_graph *graph, const wk_node *node) {
    return (is_plain_product(graph, node) || is_quantized_product(node)) &&
           node->shape.sizes[node->shape.rank - 2] > WK_LONGEST_SLICE &&
           last_size(&node->shape) >= WK_FEWEST_TILED_CLASSES &&
           wk_shape_count(&node->shape) >= FEWEST_LOGITS;
}

/* NULL unless the product is followed by a reduction of its rows, and every tile has rows left after a shift.
 */
static const wk_graph *tile_from(const wk_graph *graph, wk_id logits, wk_arena *arena) {
    const wk_shape *shape = &graph->nodes[logits].shape;
    tiler self = {graph,
                  logits,
                  logits,
                  shape->sizes[shape->rank - 2],
                  last_size(shape),
                  .roles = WK_NEW(arena, role, graph->node_count),
                  .rows = WK_NEW(arena, int64_t, graph->node_count)};
    if (!find_roles(&self)) return NULL;
    const int64_t rest = self.all_rows % wk_slice_length(self.all_rows, WK_LONGEST_SLICE);
    return rest && rest <= self.shift.period - self.shift.kept ? NULL : add_tiles(&self, arena);
}

/* A graph may have several losses. The tiles of one have too few rows to be found again. */
const wk_graph *wk_tile_losses(const wk_graph *graph, wk_arena *arena) {
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_graph *tiled = may_be_logits(graph, &graph->nodes[id]) ? tile_from(graph, id, arena) : NULL;
        if (tiled) graph = tiled, id = -1;
    }
    return graph;
}
