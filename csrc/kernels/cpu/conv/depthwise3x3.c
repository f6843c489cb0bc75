/* y or dx by strips. A block is a few small planes, or a band of a large one, and stays in L1 while
 * its strips are walked. The rows of the source slide through a window of registers. */
#include "depthwise3x3.h"

enum { BLOCK_BYTES = 16 << 10, MIN_BAND_STEPS = 8 };

typedef struct {
    const conv_problem *p;
    pk_conv_tiling blocks; /* its images are planes or pairs of them, and its rows are steps */
    uintptr_t source_pace, result_pace;
} strips_job;

typedef struct {
    vec weight[TAPS], bias;
    vec window[SIZE][SIZE];
} registers;

PK_INLINE vec splat_pair(strip_kind k, real first, real second) {
#define HALVES(i) (i) + (i) / HALF *LANES
    return k.paired ? VEC_SHUFFLE(vec_splat(first), vec_splat(second), EACH_LANE(HALVES))
                    : vec_splat(first);
}

/* Moves the window down by one row, so that `row` becomes its last. */
PK_INLINE void slide(strip_kind k, registers *r, const strip *s, const real *plane, int64_t other,
                     int64_t row) {
    UNROLLED for (int a = 1; a < strip_reach(k); a++) {
        UNROLLED for (int b = 0; b < SIZE; b++) r->window[a - 1][b] = r->window[a][b];
    }
    strip_read(k, r->window[strip_reach(k) - 1], s, plane, other, row);
}

/* The results of the phase in row `down` and column `across`. */
PK_INLINE vec phase_sum(strip_kind k, const registers *r, int down, int across) {
    const int phases = strip_phases(k), odd = k.odd_padding, last = strip_reach(k) - 1 - odd;
    vec sum = {0};
    UNROLLED for (int a = (down + odd) % phases; a < SIZE; a += phases) {
        UNROLLED for (int b = (across + odd) % phases; b < SIZE; b += phases) {
            const int row = k.backward ? last + (down + odd - a) / phases : a;
            const int col = k.backward ? last + (across + odd - b) / phases : b;
            sum = vec_fma(r->weight[a * SIZE + b], r->window[row][col], sum);
        }
    }
    return r->bias + sum;
}

PK_INLINE void store_lanes(real *to, vec v, int count) {
#if VEC_AVX512
    vec_store_part(to, v, count);
#else
    vec_store_n(to, v, count);
#endif
}

/* Stores `cols` results in one row of a plane, or of both planes of a pair. */
PK_INLINE void store_row(strip_kind k, const registers *r, int down, real *to, int64_t other,
                         int cols) {
    const vec even = phase_sum(k, r, down, 0);
    vec low = even, high = VEC_SHUFFLE(even, even, EACH_LANE(HIGH_HALF));
    if (strip_phases(k) == 2) {
        const vec odd = phase_sum(k, r, down, 1);
        low = VEC_SHUFFLE(even, odd, EACH_LANE(ZIP_LOW));
        high = VEC_SHUFFLE(even, odd, EACH_LANE(ZIP_HIGH));
    }
    const bool spills = !k.paired && strip_phases(k) == 2 && cols > LANES;
    store_lanes(to, low, spills ? LANES : cols);
    if (spills) store_lanes(to + LANES, high, cols - LANES);
    if (k.paired) store_lanes(to + other, high, cols);
}

PK_INLINE void compute_block(strip_kind k, const strips_job *j, pk_conv_tile block) {
    const conv_problem *p = j->p;
    const int step = strip_step(k), phases = strip_phases(k);
    const int64_t width = p->w.result, top = block.row * step + strip_origin(k, &p->h);
    const int64_t rows = imin(block.rows * phases, p->h.result - block.row * phases);
    const int64_t first = block.image << k.paired, group = first % p->groups;
    const int64_t count = imin(block.images << k.paired, p->batch * p->groups - first);
    const real *const source = p->source + first * p->source_area;
    real *const result = p->result + first * p->result_area + block.row * phases * width;
    const int64_t bottom = imin((block.row + block.rows) * step, p->h.source);
    /* The next block begins where this one ends. */
    strip_prefetcher next_source = {
        (uintptr_t)(source + (count - 1) * p->source_area + bottom * p->w.source), j->source_pace};
    strip_prefetcher next_result = {
        (uintptr_t)(result + (count - 1) * p->result_area + rows * width), j->result_pace};
    for (int64_t lane = 0; lane < (k.paired ? 1 : p->w.grid); lane += LANES) {
        const strip s = strip_at(k, p, lane);
        const int cols = (int)imin(width - lane * phases, LANES * phases);
        for (int64_t i = 0, next = group; i < count; i += 1 + k.paired) {
            /* A last plane that has no partner is paired with itself. */
            const bool two = k.paired && i + 1 < count;
            const int64_t channel = next;
            if (two && ++next == p->groups) next = 0;
            const int64_t partner = next;
            if (++next == p->groups) next = 0;
            registers r = {0};
            if (!k.backward && p->bias) r.bias = splat_pair(k, p->bias[channel], p->bias[partner]);
            UNROLLED for (int t = 0; t < TAPS; t++) {
                r.weight[t] =
                    splat_pair(k, p->weight[channel * TAPS + t], p->weight[partner * TAPS + t]);
            }
            const real *plane = source + i * p->source_area;
            real *to = result + i * p->result_area + lane * phases;
            const int64_t from_other = two * p->source_area, to_other = two * p->result_area;
            int64_t row = top;
            UNROLLED for (int a = step; a < strip_reach(k); a++) {
                slide(k, &r, &s, plane, from_other, row++);
            }
            for (int64_t left = rows; left > 0; left -= phases, to += phases * width) {
                strip_prefetch(&next_source, step * step);
                strip_prefetch(&next_result, phases * phases);
                UNROLLED for (int a = 0; a < step; a++) slide(k, &r, &s, plane, from_other, row++);
                store_row(k, &r, 0, to, to_other, cols);
                if (phases == 2 && left > 1) store_row(k, &r, 1, to + width, to_other, cols);
            }
        }
    }
}

#define DEFINE_KIND(stride, paired, backward, odd)                                                 \
    static void blocks_##stride##paired##backward##odd(const void *context, int64_t begin,         \
                                                       int64_t end, int worker) {                  \
        (void)worker;                                                                              \
        const strips_job *j = context;                                                             \
        for (int64_t i = begin; i < end; i++)                                                      \
            compute_block((strip_kind){stride, paired, backward, odd}, j,                          \
                          pk_conv_tile_at(j->blocks, i));                                          \
    }
#define LIST_KIND(stride, paired, backward, odd)                                                   \
    [stride - 1][paired][backward + odd] = blocks_##stride##paired##backward##odd,
#define EACH_PRODUCT(f, n) f(1, n, 0, 0) f(1, n, 1, 0) f(2, n, 0, 0) f(2, n, 1, 0) f(2, n, 1, 1)
#define EACH_KIND(f) EACH_PRODUCT(f, 0) EACH_PRODUCT(f, 1)

EACH_KIND(DEFINE_KIND)
static range_task *const kernels[2][2][3] = {EACH_KIND(LIST_KIND)};

bool conv_depthwise3x3_suits(const conv_problem *p) {
    /* AVX2's shuffles and partial stores are too slow for a step of 2 to leave many lanes idle. */
    const bool idle = 3 * p->w.grid < 2 * round_up(p->w.grid, LANES) && p->w.grid >= HALF;
    if (VEC_BYTES == 32 && p->w.step == 2 && idle && p->group_per_lane) return false;
    return PK_CONV_IS_SMALL_DEPTHWISE(*p) && (p->h.padding + p->w.padding) % p->w.stride == 0;
}

void conv_depthwise3x3(const conv_problem *p, int max_threads) {
    const strip_kind k = strip_kind_of(p);
    const int64_t lanes = BLOCK_BYTES / sizeof(real) / (k.stride * k.stride + 1) >> k.paired;
    const strips_job j = {p,
                          pk_conv_cut(ceil_div(p->batch * p->groups, 1 + k.paired), p->h.grid,
                                      p->w.grid, imax(lanes, MIN_BAND_STEPS * p->w.grid), 1),
                          strip_pace(k, p, p->source_area), strip_pace(k, p, p->result_area)};
    const double steps = (double)j.blocks.images * j.blocks.rows * ceil_div(p->w.grid, LANES);
    for_ranges(max_threads, j.blocks.count, 1, steps * TAPS,
               kernels[k.stride - 1][k.paired][k.backward + k.odd_padding], &j);
}
