/* The routines of resample.h for one element type; included once for each. The includer defines ELEMENT,
 * ARITHMETIC (the type that is added in, which wraps), LANE_INTEGER, LOWEST and NAMED. */

#define WIDTH ((int)(4 * LANES / sizeof(ELEMENT)))
#define lanes NAMED(lanes)
#define sums NAMED(sums)
#define flags NAMED(flags)
#define positions NAMED(positions)
#define windows_state NAMED(windows_state)

typedef ELEMENT lanes __attribute__((vector_size(4 * LANES), aligned(sizeof(ELEMENT)), may_alias));
typedef ARITHMETIC sums __attribute__((vector_size(4 * LANES), aligned(sizeof(ELEMENT)), may_alias));
typedef LANE_INTEGER flags __attribute__((vector_size(4 * LANES)));
typedef int32_t positions __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

/* One window for each lane: its sum or maximum so far, and where that is. */
typedef struct {
    lanes value;
    flags at;
} windows_state;

WK_INLINE windows_state NAMED(start)(wk_resample_kind kind) {
    return (windows_state){(lanes){0} + (ELEMENT)(kind == WK_RESAMPLE_SUM ? 0 : LOWEST), (flags){0} - 1};
}

/* Takes in one tap, in the lanes that are `valid`. */
WK_INLINE void NAMED(meet)(wk_resample_kind kind, windows_state *state, lanes x, sums weight, flags tap,
                           flags valid) {
    if (kind == WK_RESAMPLE_SUM) {
        state->value = (lanes)((sums)state->value + (sums)((flags)((sums)x * weight) & valid));
        return;
    }
    flags wins = (x > state->value) | ~(x >= LOWEST); /* or is NaN */
    wins = (kind == WK_RESAMPLE_ARGMAX ? wins | (state->at < 0) : wins) & valid;
    state->value = (lanes)((wins & (flags)x) | (~wins & (flags)state->value));
    state->at = (wins & tap) | (~wins & state->at);
}

WK_INLINE lanes NAMED(load)(const ELEMENT *from, int count) {
    if (count == WIDTH) return *(const lanes *)from;
    return (lanes)vec_load_first((const float *)from, count * (LANES / WIDTH));
}

WK_INLINE void NAMED(store)(ELEMENT *to, lanes value, int count) {
    if (count == WIDTH)
        *(lanes *)to = value;
    else
        vec_store_first((float *)to, (vec)value, count * (LANES / WIDTH));
}

WK_INLINE void NAMED(finish)(wk_resample_kind kind, const windows_state *state, void *to, int64_t at,
                             int count) {
    if (kind != WK_RESAMPLE_ARGMAX)
        NAMED(store)((ELEMENT *)to + at, state->value, count);
    else if (count == WIDTH)
        *(positions *)((int32_t *)to + at) = __builtin_convertvector(state->at, positions);
    else
        for (int i = 0; i < count; i++) ((int32_t *)to)[at + i] = (int32_t)state->at[i];
}

/* `vectors` vectors of `count` columns each. */
WK_INLINE void NAMED(read_block)(wk_resample_kind kind, const wk_windows *window, const ELEMENT *from,
                                 void *to, int64_t pitch, int64_t column, int vectors, int count) {
    windows_state states[MOST_VECTORS];
    WK_UNROLL for (int v = 0; v < vectors; v++) states[v] = NAMED(start)(kind);
    for (int64_t t = 0; t < window->count; t++) {
        int32_t tap = window->taps[t * window->step];
        if (tap < 0 || tap >= window->limit) continue;
        ARITHMETIC weight =
            kind == WK_RESAMPLE_SUM ? ((const ARITHMETIC *)window->weights)[t * window->step] : 0;
        if (kind == WK_RESAMPLE_MAX && t == 0) { /* all that resizing to the nearest needs */
            WK_UNROLL for (int v = 0; v < vectors; v++) states[v].value =
                NAMED(load)(from + tap * pitch + column + v * WIDTH, count);
            continue;
        }
        WK_UNROLL for (int v = 0; v < vectors; v++)
            NAMED(meet)(kind, &states[v], NAMED(load)(from + tap * pitch + column + v * WIDTH, count),
                        weight - (sums){0}, (flags){0} + tap, (flags){0} - 1);
    }
    WK_UNROLL for (int v = 0; v < vectors; v++)
        NAMED(finish)(kind, &states[v], to, column + v * WIDTH, count);
}

WK_INLINE void NAMED(read_row)(wk_resample_kind kind, const wk_windows *window, const ELEMENT *from, void *to,
                               wk_columns columns) {
    int64_t column = 0;
    for (; kind == WK_RESAMPLE_SUM && column + MOST_VECTORS * WIDTH <= columns.width;
         column += MOST_VECTORS * WIDTH)
        NAMED(read_block)(kind, window, from, to, columns.pitch, column, MOST_VECTORS, WIDTH);
    for (; column + 4 * WIDTH <= columns.width; column += 4 * WIDTH)
        NAMED(read_block)(kind, window, from, to, columns.pitch, column, 4, WIDTH);
    for (; column + 2 * WIDTH <= columns.width; column += 2 * WIDTH)
        NAMED(read_block)(kind, window, from, to, columns.pitch, column, 2, WIDTH);
    for (; column + WIDTH <= columns.width; column += WIDTH)
        NAMED(read_block)(kind, window, from, to, columns.pitch, column, 1, WIDTH);
    if (column < columns.width)
        NAMED(read_block)(kind, window, from, to, columns.pitch, column, 1, (int)(columns.width - column));
}

WK_INLINE void NAMED(read_columns)(wk_resample_kind kind, wk_windows window, const ELEMENT *from, char *to,
                                   wk_columns columns) {
    const int64_t size = kind == WK_RESAMPLE_ARGMAX ? sizeof(int32_t) : sizeof(ELEMENT);
    for (int64_t i = 0; i < columns.windows; i++, window.taps++, to += columns.pitch * size) {
        NAMED(read_row)(kind, &window, from, to, columns);
        if (kind == WK_RESAMPLE_SUM) window.weights = (const ELEMENT *)window.weights + 1;
    }
}

/* A vector of `count` neighbouring windows. */
WK_INLINE void NAMED(read_windows)(wk_resample_kind kind, const wk_windows *windows, const ELEMENT *from,
                                   void *to, int64_t first, int count) {
    windows_state state = NAMED(start)(kind);
    for (int64_t t = 0, at = first; t < windows->count; t++, at += windows->step) {
        positions taps = {0};
        if (count == WIDTH)
            taps = *(const positions *)(windows->taps + at);
        else
            for (int i = 0; i < count; i++) taps[i] = windows->taps[at + i];
        positions valid = (taps >= 0) & (taps < (int32_t)windows->limit);
        lanes x, weight = {0};
        if (WIDTH == LANES) {
            ivec safe;
            taps &= valid;
            memcpy(&safe, &taps, sizeof taps);
            x = (lanes)gather_floats((const float *)from, safe);
        } else {
            WK_UNROLL for (int i = 0; i < WIDTH; i++) x[i] = from[taps[i] & valid[i]];
        }
        if (kind == WK_RESAMPLE_SUM) weight = NAMED(load)((const ELEMENT *)windows->weights + at, count);
        NAMED(meet)(kind, &state, x, (sums)weight, __builtin_convertvector(taps, flags),
                    __builtin_convertvector(valid, flags));
    }
    NAMED(finish)(kind, &state, to, first, count);
}

WK_INLINE void NAMED(read_line)(wk_resample_kind kind, const wk_windows *windows, const ELEMENT *from,
                                void *to, int64_t count) {
    int64_t first = 0;
    for (; first + WIDTH <= count; first += WIDTH) NAMED(read_windows)(kind, windows, from, to, first, WIDTH);
    if (first < count) NAMED(read_windows)(kind, windows, from, to, first, (int)(count - first));
}

READERS(sum, WK_RESAMPLE_SUM)
READERS(max, WK_RESAMPLE_MAX)
READERS(argmax, WK_RESAMPLE_ARGMAX)

static void NAMED(spread_columns)(const wk_windows *window, const void *from, void *to, wk_columns columns) {
    const ELEMENT *row = from;
    for (int64_t i = 0; i < columns.windows; i++, row += columns.pitch)
        for (int64_t t = 0; t < window->count; t++) {
            int32_t tap = window->taps[i + t * window->step];
            if (tap < 0 || tap >= window->limit) continue;
            ARITHMETIC weight = ((const ARITHMETIC *)window->weights)[i + t * window->step];
            ARITHMETIC *totals = (ARITHMETIC *)to + tap * columns.pitch;
            int64_t column = 0;
            for (; column + WIDTH <= columns.width; column += WIDTH)
                *(sums *)(totals + column) += *(const sums *)(row + column) * weight;
            for (; column < columns.width; column++) totals[column] += (ARITHMETIC)row[column] * weight;
        }
}

/* In the order of spread_columns, so that the layout changes no bits. */
static void NAMED(spread_line)(const wk_windows *windows, const void *from, void *to, int64_t count) {
    const ARITHMETIC *line = from, *weights = windows->weights;
    const int64_t step = windows->step, end = windows->count * step;
    const uint32_t limit = (uint32_t)windows->limit;
    for (int64_t i = 0; i < count; i++)
        for (int64_t at = i; at < end; at += step)
            if ((uint32_t)windows->taps[at] < limit)
                ((ARITHMETIC *)to)[windows->taps[at]] += line[i] * weights[at];
}

#undef WIDTH
#undef lanes
#undef sums
#undef flags
#undef positions
#undef windows_state
#undef ELEMENT
#undef ARITHMETIC
#undef LANE_INTEGER
#undef LOWEST
#undef NAMED
