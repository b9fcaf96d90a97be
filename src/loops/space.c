/* Sorts the dimensions into memory order, merges those it can, and picks a tile of rows and columns. If an
 * array is contiguous along another dimension, that one becomes the rows, and the tile is transposed in
 * registers. */
#include "loops/space.h"

#include "base/numbers.h"

/* Rows this long repay a tile of their own if that spares copying them together, and twice as long if it
 * spares repeating a scalar along them. */
#define LONG_ROW 256
/* A tile this small costs more to start than to run. */
#define TINY_TILE 64
/* Fewer layers than this gain too little. */
#define FEWEST_LAYERS 4
/* A transposing tile uses whole cache lines in both directions. */
#define LINE 16

/* How much each access's order in memory counts. A scattered write costs more than a scattered read; the
 * result of a reduction and an iota cost nothing in any order. */
static int *weigh_accesses(const wk_loop *loop, wk_arena *arena) {
    int *weights = WK_NEW(arena, int, loop->access_count);
    for (int i = 0; i < loop->instruction_count; i++) {
        const wk_instruction *instruction = &loop->instructions[i];
        if (instruction->op == WK_OP_input) weights[instruction->access] = 2;
        if (instruction->op == WK_OP_update) weights[instruction->access] = 3;
    }
    return weights;
}

/* Positive if dimension `a` should vary faster than `b`, negative if slower, 0 if no array cares. */
static int preference(const wk_loop *loop, const int *weights, int a, int b) {
    int votes = 0;
    for (int i = 0; i < loop->access_count; i++) {
        if (!weights[i]) continue;
        int64_t first = wk_abs(loop->accesses[i].strides[a]), second = wk_abs(loop->accesses[i].strides[b]);
        if (first && second && first != second) votes += first < second ? weights[i] : -weights[i];
    }
    return votes;
}

/* The dimensions above size 1, fastest first; row-major where nothing decides. Returns how many. */
static int sort_dimensions(const wk_loop *loop, const int *weights, int order[WK_MAX_RANK]) {
    int count = 0;
    for (int dimension = loop->shape.rank; dimension-- > 0;) {
        if (loop->shape.sizes[dimension] == 1) continue;
        int position = count;
        for (int other = count; other-- > 0;) {
            int votes = preference(loop, weights, dimension, order[other]);
            if (votes < 0) break;
            if (votes > 0) position = other;
        }
        for (int i = count++; i > position; i--) order[i] = order[i - 1];
        order[position] = dimension;
    }
    return count;
}

/* Whether the loop's `dimension` goes on where the space's last one ends. An iota's strides may wrap. */
static bool continues(const wk_space *space, const wk_loop *loop, int dimension, bool reduced) {
    int last = space->rank - 1;
    if (last < 0 || (space->reduced >> last & 1) != reduced) return false;
    for (int i = 0; i < loop->access_count; i++) {
        uint64_t end = (uint64_t)space->strides[i][last] * (uint64_t)space->sizes[last];
        if (end != (uint64_t)loop->accesses[i].strides[dimension]) return false;
    }
    return true;
}

static bool has_reduction(const wk_loop *loop) {
    for (int i = 0; i < loop->instruction_count; i++) {
        if (wk_ops[loop->instructions[i].op].class == WK_REDUCTION) return true;
    }
    return false;
}

static void append_dimension(wk_space *space, const wk_loop *loop, int dimension) {
    bool reduced = loop->reduced >> dimension & 1 && has_reduction(loop);
    if (continues(space, loop, dimension, reduced)) {
        space->sizes[space->rank - 1] *= loop->shape.sizes[dimension];
        return;
    }
    for (int i = 0; i < loop->access_count; i++)
        space->strides[i][space->rank] = loop->accesses[i].strides[dimension];
    space->reduced |= (unsigned)reduced << space->rank;
    space->sizes[space->rank++] = loop->shape.sizes[dimension];
}

static void exchange(int64_t *values, int a, int b) {
    int64_t kept = values[a];
    values[a] = values[b];
    values[b] = kept;
}

static void exchange_dimensions(wk_space *space, int access_count, int a, int b) {
    exchange(space->sizes, a, b);
    for (int i = 0; i < access_count; i++) exchange(space->strides[i], a, b);
    if ((space->reduced >> a ^ space->reduced >> b) & 1) space->reduced ^= 1u << a | 1u << b;
}

/* The dimension in which the largest array that is strided along the rows is contiguous, or 0. */
static int transposed_dimension(const wk_space *space, int access_count, const int *weights) {
    int best = 0;
    int64_t largest = 0;
    for (int i = 0; i < access_count; i++) {
        if (!weights[i] || wk_abs(space->strides[i][0]) <= 1) continue;
        int64_t elements = 1;
        for (int d = 0; d < space->rank; d++) elements *= space->strides[i][d] ? space->sizes[d] : 1;
        for (int d = 1; d < space->rank; d++) {
            if (space->strides[i][d] != 1 || elements <= largest) continue;
            best = d;
            largest = elements;
        }
    }
    return best;
}

static void make_rows(wk_space *space, int access_count, int dimension) {
    for (; dimension > 1; dimension--) exchange_dimensions(space, access_count, dimension, dimension - 1);
}

/* Folds cannot reduce a tile's rows and keep both its columns and its layers. */
static bool allows_layers(const wk_space *space) {
    return (space->reduced & (WK_COLUMNS | WK_ROWS | WK_LAYERS)) != WK_ROWS;
}

static void choose_rows(wk_space *space, int access_count, const int *weights) {
    int rows = transposed_dimension(space, access_count, weights);
    space->transposes = rows > 0;
    make_rows(space, access_count, rows);
    const int64_t *sizes = space->sizes;
    if (!allows_layers(space) && sizes[0] * sizes[1] < TINY_TILE && sizes[2] > sizes[1])
        make_rows(space, access_count, 2);
}

static bool prefers_single_rows(const int64_t *strides, int64_t columns) {
    if (!strides[1]) return false;
    if (!strides[0]) return columns >= 2 * LONG_ROW && columns % WK_GRANULE == 0;
    return strides[0] == 1 && strides[1] != columns && columns >= LONG_ROW;
}

wk_space wk_space_of(const wk_loop *loop, wk_arena *arena) {
    wk_space space = {.strides = wk_arena_alloc(arena, sizeof *space.strides * (size_t)loop->access_count)};
    const int *weights = weigh_accesses(loop, arena);
    int order[WK_MAX_RANK], count = sort_dimensions(loop, weights, order);
    for (int i = 0; i < count; i++) append_dimension(&space, loop, order[i]);
    while (space.rank < 3) space.sizes[space.rank++] = 1;
    choose_rows(&space, loop->access_count, weights);
    for (int i = 0; i < loop->access_count; i++)
        space.single_rows |= weights[i] && prefers_single_rows(space.strides[i], space.sizes[0]);
    return space;
}

/* At most about `target` of `size`, in multiples of `multiple`, so that the last piece is not much smaller.
 */
static int64_t even_piece(int64_t size, int64_t target, int64_t multiple) {
    int64_t pieces = wk_ceil_div(size, wk_max(target, multiple));
    return wk_min(size, wk_round_up(wk_ceil_div(size, pieces), multiple));
}

/* The fewest rows whose elements are a multiple of `block`. */
static int64_t rows_to_fill(int64_t columns, int64_t block) {
    int64_t rows = 1;
    while (rows * columns % block) rows++;
    return rows;
}

/* How many of `count` runs of `length` elements go into a tile. */
static int64_t runs_in_tile(int64_t count, int64_t length, int64_t target, int64_t block) {
    int64_t multiple = rows_to_fill(length, block);
    if (multiple * length > target) multiple = rows_to_fill(length, WK_GRANULE);
    if (multiple * length > 2 * target) multiple = 1;
    return even_piece(count, target / length, multiple);
}

static wk_tile transposing_tile(int64_t rows, int64_t columns, int64_t target) {
    if (columns * wk_min(rows, LINE) > 2 * target)
        columns = even_piece(columns, target / wk_min(rows, 2 * LINE), LINE);
    return (wk_tile){1, even_piece(rows, target / columns, LINE), columns};
}

wk_tile wk_space_tile(const wk_space *space, int64_t target, int64_t block, bool in_place) {
    int64_t columns = space->sizes[0], rows = space->sizes[1];
    if (rows > 1 && FEWEST_LAYERS * rows * columns <= target && allows_layers(space))
        return (wk_tile){runs_in_tile(space->sizes[2], rows * columns, target, block), rows, columns};
    if (space->transposes) return transposing_tile(rows, columns, target);
    if (2 * columns > target || (space->single_rows && !in_place))
        return (wk_tile){1, 1, even_piece(columns, target, block)};
    return (wk_tile){1, runs_in_tile(rows, columns, target, block), columns};
}

int wk_space_advancing(const wk_space *space, wk_tile tile) {
    return tile.columns < space->sizes[0] ? 0 : tile.rows < space->sizes[1] ? 1 : 2;
}

unsigned wk_space_varies(const wk_space *space, int access) {
    unsigned varies = 0;
    for (int d = 0; d < space->rank; d++) varies |= (unsigned)(space->strides[access][d] != 0) << d;
    return varies;
}

bool wk_space_is_dense(const wk_space *space, int access, wk_tile tile) {
    const int64_t *strides = space->strides[access];
    if (strides[0] != 1 || (tile.layers > 1 && strides[2] != tile.rows * tile.columns)) return false;
    return tile.rows == 1 || (tile.columns == space->sizes[0] && strides[1] == tile.columns);
}
