/* The implicit GEMM of conv.h, in micro-tiles whose sums stay in registers. */
#include "conv.h"

enum {
    SHORT_NR = VEC_BYTES == 64 ? 4 : 3, /* the vectors of a micro-tile of up to 4 rows */
    /* A micro-tile of three vectors may be this tall, which takes the fewest masks for its sums. */
    TALL_MR = 8,
    /* With a group in each lane, rows share nothing, so a micro-tile is one long row. */
    GROUP_VECTORS = 9,
    /* The terms between two turns of the prefetcher. The last run is longer, so none is short. */
    TURN_TERMS = 1024 / VEC_BYTES,
    LAST_TURN_TERMS = 27 * TURN_TERMS / 16,
};

typedef struct {
    int rows, vectors;
    bool group_per_lane, masked;
} micro_tile;

PK_INLINE vec element(micro_tile t, const real *at) {
    return t.group_per_lane ? vec_load(at) : vec_splat(*at);
}

/* In a register of its own, a pointer needs no addition before an indexed load. */
PK_INLINE const void *in_register(const void *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

PK_INLINE vec load_masked(const real *from, const uint16_t *mask) {
#if VEC_AVX512
    __mmask16 bits;
    __asm__("kmovw %1, %0" : "=k"(bits) : "m"(*mask)); /* and never by way of a general register */
    return conv_load_lanes(from, 1, bits);
#else
    return conv_load_lanes(from, 1, *mask);
#endif
}

/* Computes the micro-tile at (row, column), of which `count` vectors are wanted. */
PK_INLINE void microkernel(micro_tile t, const conv_product *p, int64_t row, int64_t column,
                           int count) {
    const conv_column *columns = p->columns + column;
    const uint16_t *masks = t.masked ? in_register(p->masks + column) : NULL;
    const real *a[TALL_MR], *b[GROUP_VECTORS];
    vec sums[TALL_MR][GROUP_VECTORS];
    UNROLLED for (int v = 0; v < t.vectors; v++) {
        b[v] = t.masked && v ? b[0] + v * LANES : in_register(p->b + columns[v < count ? v : 0].b);
    }
    UNROLLED for (int r = 0; r < t.rows; r++) {
        a[r] = in_register(p->a + (row + r) * p->a_row);
        UNROLLED for (int v = 0; v < t.vectors; v++) sums[r][v] = (vec){0};
    }
    for (const conv_term *term = p->terms; term < p->terms + p->depth;) {
        const conv_term *end = p->terms + p->depth;
        if (end - term > LAST_TURN_TERMS) end = term + TURN_TERMS;
        prefetch_turn(p->upcoming, p->pace);
        do {
            vec loaded[GROUP_VECTORS];
            if (t.masked) prefetch_to_read(b[0] + term->ahead);
            UNROLLED for (int v = 0; v < t.vectors; v++) {
                loaded[v] = t.masked ? load_masked(b[v] + term->b, masks + term->mask + v)
                                     : vec_load(b[v] + term->b);
            }
            UNROLLED for (int r = 0; r < t.rows; r++) {
                const vec factor = element(t, a[r] + term->a);
                UNROLLED for (int v = 0; v < t.vectors; v++) {
                    sums[r][v] = vec_fma(factor, loaded[v], sums[r][v]);
                }
            }
        } while (++term < end);
    }
    __asm__("" ::: "memory"); /* keeps what follows from taking registers in the loop */
    conv_target to[GROUP_VECTORS];
    UNROLLED for (int v = 0; v < t.vectors; v++) {
        const int64_t at = t.group_per_lane ? columns[v < count ? v : 0].c : columns->c + v * LANES;
        to[v] = (conv_target){p->c + at, p->c_row};
        if (!t.group_per_lane && p->targets) to[v] = p->targets[column + v];
        to[v].c += row * to[v].c_row;
    }
    const bool accumulate = p->accumulate;
    UNROLLED for (int r = 0; r < t.rows; r++) {
        const vec bias =
            p->bias ? element(t, p->bias + (row + r) * (t.group_per_lane ? LANES : 1)) : (vec){0};
        UNROLLED for (int v = 0; v < t.vectors; v++) {
            if (v >= count) break;
            vec_store(to[v].c, (accumulate ? vec_load(to[v].c) : bias) + sums[r][v]);
            to[v].c += to[v].c_row;
        }
    }
}

/* One function for each shape, so that the compiler gives its loop all the registers. */
#define DEFINE_TILE(rows, vectors, masked)                                                         \
    static void tile_##rows##_##vectors##_##masked(const conv_product *p, int64_t row,             \
                                                   int64_t column) {                               \
        microkernel((micro_tile){rows, vectors, false, masked}, p, row, column, vectors);          \
    }
#define LIST_TILE(rows, vectors, masked)                                                           \
    [masked][rows - 1][vectors - 1] = tile_##rows##_##vectors##_##masked,
#define EACH_SHORT(f, ...) f(1, __VA_ARGS__) f(2, __VA_ARGS__) f(4, __VA_ARGS__)
#define EACH_HEIGHT(f, ...) EACH_SHORT(f, __VA_ARGS__) f(5, __VA_ARGS__) f(6, __VA_ARGS__)
#if VEC_BYTES == 64
#define EACH_WIDE(f, masked) EACH_HEIGHT(f, 3, masked) EACH_HEIGHT(f, 4, masked)
#else
#define EACH_WIDE(f, masked) EACH_SHORT(f, 3, masked)
#endif
#define EACH_SHAPE(f, masked)                                                                      \
    EACH_HEIGHT(f, 1, masked) EACH_HEIGHT(f, 2, masked) EACH_WIDE(f, masked)
#if CONV_CAN_MASK
#define EACH_TILE(f) EACH_SHAPE(f, 0) EACH_SHAPE(f, 1) f(8, 3, 1)
#else
#define EACH_TILE(f) EACH_SHAPE(f, 0)
#endif

EACH_TILE(DEFINE_TILE)
static void (*const tiles[][TALL_MR][SHORT_NR])(const conv_product *, int64_t,
                                                int64_t) = {EACH_TILE(LIST_TILE)};

/* The vectors of b that one micro-tile reads stay in cache while the rows of `a` pass them. */
PK_INLINE void multiply_rows(const conv_product *p, int64_t begin, int64_t end, int64_t column,
                             int mr, int nr) {
    for (int64_t vectors; begin < end && column < p->vectors; column += vectors) {
        /* Several tiles that are a little narrower beat one that is very narrow. */
        const int64_t rest = p->vectors - column;
        vectors = rest <= nr ? rest : nr - (nr > 2 && rest % nr);
        for (int64_t row = begin, rows; row < end; row += rows) {
            rows = end - row == 3 ? 2 : imin(end - row, mr);
            tiles[CONV_CAN_MASK && p->masks][rows - 1][vectors - 1](p, row, column);
        }
    }
}

static void multiply_channels(const conv_product *p) {
    int64_t column = 0;
    if (CONV_CAN_MASK && p->masks && p->rows % TALL_MR == 0) {
        /* What remains is one or two micro-tiles of four vectors, or none. */
        for (; column + 3 + p->vectors % 3 * 4 <= p->vectors; column += 3)
            for (int64_t row = 0; row < p->rows; row += TALL_MR)
                tiles[CONV_CAN_MASK][TALL_MR - 1][2](p, row, column);
    }
    /* The tall micro-tiles have 6 rows, but the last has 5 if that leaves an even number. */
    const int64_t five = p->rows % 2 && p->rows >= 5 ? 5 : 0;
    int64_t tall = (p->rows - five) / CONV_MR * CONV_MR + five;
    if (tall >= CONV_MR && p->rows - tall == 2) tall -= CONV_MR; /* 4 and 4 beat 6 and 2 */
    multiply_rows(p, 0, tall, column, CONV_MR, CONV_NR);
    multiply_rows(p, tall, p->rows, column, 4, SHORT_NR);
}

static OUT_OF_LINE void multiply_groups(const conv_product *p) {
    const micro_tile t = {1, GROUP_VECTORS, true, false};
    for (int64_t row = 0; row < p->rows; row++) {
        int64_t column = 0;
        for (; column + GROUP_VECTORS <= p->vectors; column += GROUP_VECTORS)
            microkernel(t, p, row, column, GROUP_VECTORS);
        if (column < p->vectors) microkernel(t, p, row, column, (int)(p->vectors - column));
    }
}

void conv_gemm(conv_product p) {
    int64_t left = p.depth;
    const int64_t block = pk_conv_block(left);
    const int64_t sums =
        p.group_per_lane ? GROUP_VECTORS : imin(p.rows, CONV_MR) * imin(p.vectors, CONV_NR);
    p.pace = prefetch_pace(p.upcoming, sums * (block > LAST_TURN_TERMS ? TURN_TERMS : block));
    do {
        p.depth = imin(block, left);
        (p.group_per_lane ? multiply_groups : multiply_channels)(&p);
        p.accumulate = true;
        p.terms += p.depth;
    } while ((left -= p.depth) > 0);
}
