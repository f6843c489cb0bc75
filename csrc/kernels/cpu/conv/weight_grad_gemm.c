/* The product of weight_grad.h, in micro-tiles whose sums stay in registers. */
#include "weight_grad.h"

enum {
    MAX_PAIRS = 4, /* of rows */
    MAX_VECTORS = VEC_BYTES == 64 ? 4 : 3,
    PANEL_ROWS = 24, /* of `a`, which stay in cache while b passes them */
    GROUP_ROWS = 9,  /* with a group in each lane, a micro-tile is one column */
};

/* If the last vector is at most half full, each pair of rows can share one sum for it. */
typedef struct {
    int rows, vectors;
    bool half, group_per_lane;
} micro_tile;

typedef vec accumulators[GROUP_ROWS][MAX_VECTORS];

/* These two take no time from the multiply-adds with AVX-512, where a shuffle would. */
PK_INLINE vec load_half_twice(const real *from) {
#if VEC_AVX512
    return (vec)_mm512_broadcast_f64x4(_mm256_loadu_pd((const double *)from));
#else
    return VEC_SHUFFLE(vec_load(from), vec_load(from), EACH_LANE(LOW_HALF));
#endif
}

PK_INLINE vec half_of_each(vec low, vec high) {
#if VEC_AVX512
    return (vec)_mm512_mask_blend_pd(0xf0, (__m512d)low, (__m512d)high);
#else
    return vec_select(vec_first(LANES / 2), low, high);
#endif
}

PK_INLINE void add_pixel(micro_tile t, accumulators sums, const real *const *a, int64_t at,
                         const real *b, int64_t b_vector) {
    const int whole = t.vectors - t.half;
    vec loaded[MAX_VECTORS], above = {0};
    UNROLLED for (int v = 0; v < whole; v++) loaded[v] = vec_load(b + v * b_vector);
    if (t.half) loaded[whole] = load_half_twice(b + whole * b_vector);
    UNROLLED for (int r = 0; r < t.rows; r++) {
        const vec factor = t.group_per_lane ? vec_load(a[r] + at) : vec_splat(a[r][at]);
        UNROLLED for (int v = 0; v < whole; v++) sums[r][v] =
            vec_fma(factor, loaded[v], sums[r][v]);
        if (t.half && r % 2) {
            const vec both = half_of_each(above, factor);
            sums[r - 1][whole] = vec_fma(both, loaded[whole], sums[r - 1][whole]);
        }
        above = factor;
    }
}

PK_INLINE void microkernel(micro_tile t, const dw_product *p, int64_t row, int64_t column) {
    /* Rows from here on may lie past the last. They then repeat it, and are not stored. */
    const int spare = t.group_per_lane ? 1 : t.rows - 1;
    const real *a[GROUP_ROWS];
    accumulators sums;
    UNROLLED for (int r = 0; r < t.rows; r++) {
        a[r] = p->a + p->a_rows[r < spare ? row + r : imin(row + r, p->rows - 1)];
        __asm__("" : "+r"(a[r])); /* in a register of its own, it needs no addition */
        UNROLLED for (int v = 0; v < t.vectors; v++) sums[r][v] = (vec){0};
    }
    const int64_t a_step = p->a_step.pixel, b_step = p->b_step.pixel, b_vector = p->b_vector;
    const real *first = p->b + column * b_vector;
    for (const dw_segment *s = p->segments; s < p->end; s++) {
        prefetch_turn(p->upcoming, p->pace);
        const real *b = first + s->b;
        int64_t at = s->a, rows = s->rows;
        do {
            int64_t cols = s->cols;
            do {
                add_pixel(t, sums, a, at, b, b_vector);
                at += a_step, b += b_step;
                __asm__("" : "+r"(at), "+r"(b)); /* one index serves all rows */
            } while (--cols);
            __asm__("" ::: "memory"); /* keeps what follows from taking registers in the loop */
            at += s->a_gap, b += s->b_gap;
        } while (--rows);
    }
    __asm__("" ::: "memory");
    real *c = p->c + row * p->c_row + column * LANES;
    const bool accumulate = p->accumulate;
    const int last = t.vectors - 1;
    UNROLLED for (int r = 0; r < t.rows; r++, c += p->c_row) {
        if (r >= spare && row + r >= p->rows) break;
        if (t.half && r % 2)
            sums[r][last] = VEC_SHUFFLE(sums[r - 1][last], sums[r - 1][last], EACH_LANE(HIGH_HALF));
        UNROLLED for (int v = 0; v < t.vectors; v++) {
            real *to = c + v * LANES;
            vec_store(to, (accumulate ? vec_load(to) : (vec){0}) + sums[r][v]);
        }
    }
}

/* One function for each shape, so that the compiler gives its loop all the registers. */
#define DEFINE_TILE(rows, vectors, half)                                                           \
    static void tile_##rows##_##vectors##_##half(const dw_product *p, int64_t row,                 \
                                                 int64_t column) {                                 \
        microkernel((micro_tile){rows, vectors, half, false}, p, row, column);                     \
    }
#define LIST_TILE(rows, vectors, half)                                                             \
    [half][vectors - 1][rows / 2 - 1] = tile_##rows##_##vectors##_##half,
#define UP_TO_4(f, vectors) f(2, vectors, 0) f(4, vectors, 0)
#define UP_TO_6(f, vectors) UP_TO_4(f, vectors) f(6, vectors, 0)
#define UP_TO_8(f, vectors) UP_TO_6(f, vectors) f(8, vectors, 0)
#if VEC_BYTES == 64
#define EACH_TILE(f)                                                                               \
    UP_TO_8(f, 1) UP_TO_8(f, 2) UP_TO_6(f, 3) UP_TO_6(f, 4) f(8, 2, 1) f(6, 3, 1) f(6, 4, 1)
static const int most_pairs[MAX_VECTORS] = {4, 4, 3, 3};
#else
#define EACH_TILE(f) UP_TO_8(f, 1) UP_TO_6(f, 2) UP_TO_4(f, 3)
static const int most_pairs[MAX_VECTORS] = {4, 3, 2};
#endif

EACH_TILE(DEFINE_TILE)
typedef void tile_function(const dw_product *p, int64_t row, int64_t column);
static tile_function *const tiles[2][MAX_VECTORS][MAX_PAIRS] = {EACH_TILE(LIST_TILE)};

static OUT_OF_LINE void multiply_groups(const dw_product *p) {
    for (int64_t column = 0; column < p->vectors; column++)
        for (int64_t row = 0; row < p->rows; row += GROUP_ROWS)
            microkernel((micro_tile){GROUP_ROWS, 1, false, true}, p, row, column);
}

/* The size of the next micro-tile along one axis. Several that are a little smaller than the most
 * beat one that is very small. */
static int64_t next_size(int64_t rest, int64_t most) {
    return rest <= most ? rest : most - (most > 2 && rest < most * (most - 1) && rest % most);
}

static int64_t next_vectors(int64_t rest) {
    return rest <= MAX_VECTORS ? rest : next_size(rest, CONV_NR);
}

/* The vectors of b that one micro-tile reads stay in cache while these rows of `a` pass them. */
static void multiply_rows(const dw_product *p, int64_t begin, int64_t end) {
    for (int64_t column = 0, vectors; column < p->vectors; column += vectors) {
        vectors = next_vectors(p->vectors - column);
        const bool half = p->ends_in_half && column + vectors == p->vectors;
        for (int64_t row = begin, pairs; row < end; row += 2 * pairs) {
            pairs = next_size((end - row + 1) / 2, most_pairs[vectors - 1]);
            tile_function *tile = tiles[half][vectors - 1][pairs - 1];
            (tile ? tile : tiles[false][vectors - 1][pairs - 1])(p, row, column);
        }
    }
}

void conv_dw_gemm(const dw_product *p) {
    if (p->group_per_lane) {
        multiply_groups(p);
        return;
    }
    for (int64_t row = 0, end; row < p->rows; row = end) {
        end = p->rows - row < 2 * PANEL_ROWS ? p->rows : row + PANEL_ROWS;
        multiply_rows(p, row, end);
    }
}

/* A micro-tile needs 8 sums to hide their latency, and a load takes some time of its own. */
double conv_dw_gemm_work(int64_t rows, int64_t vectors, bool ends_in_half) {
    const int64_t nr = next_vectors(vectors), pairs = most_pairs[nr - 1];
    const int64_t across = ceil_div(vectors, nr), down = ceil_div(rows, 2 * pairs);
    rows = round_up(rows, 2);
    const int64_t saved = ends_in_half && tiles[true][nr - 1][pairs - 1] ? rows / 2 : 0;
    return imax(rows * vectors - saved, 8 * down * across) + 0.2 * (rows * across + vectors * down);
}
