/* A convolution and its input's gradient are one implicit GEMM, whose operands are read through
 * tables of offsets:
 *
 *     c[i][columns[j].c] += sum over k of a[i][terms[k].a] * b[columns[j].b + terms[k].b]
 *
 * Elements of b and c are vectors. `a` is read where it lies, so weights are never packed. b is the
 * part of the source that one tile reads, most often as a zero-padded copy that fits in cache.
 * Strides and dilations appear only in that copy and in the tables.
 *
 *     result    a        b                terms     lanes
 *     y         weight   x                taps      pixels
 *     dx        weight   g                taps      pixels
 *
 * Where the groups have hardly any channels, as in a depthwise convolution, each lane takes a group
 * of its own. Then all operands are interleaved, and the elements of `a` are vectors too.
 * Most 3x3 depthwise layers take no GEMM at all: see depthwise3x3.h. */
#ifndef PK_CONV_H
#define PK_CONV_H

#include "cpu/plane_prefetcher.h"
#include "cpu/scratch.h"
#include "cpu/shuffles.h"
#include "shared/conv_order.h"

/* One spatial axis. Result q * phases + phase, for q below `grid`, reads the source from
 * origin + q * step, and up to `reach` further. Only dx has several phases: with a stride,
 * neighbouring pixels meet different taps of the filter, and those that meet the same ones form a
 * phase. */
typedef struct {
    int64_t taps, stride, padding, dilation;
    int64_t source, result; /* their lengths along this axis */
    int64_t phases, grid, step, origin, reach;
} conv_axis;

/* The taps that one phase meets along an axis. For result q, tap t reads the source at
 * q * step + offset + t * offset_step, and the filter at index + t * index_step. */
typedef struct {
    int64_t count, offset, offset_step, index, index_step;
} conv_taps;

typedef struct {
    conv_taps down, across;
} conv_window;

static inline int64_t conv_area(conv_window w) {
    return w.down.count * w.across.count;
}

typedef struct {
    conv_axis h, w;
    bool backward; /* the result is dx */
    bool group_per_lane;
    int64_t batch, groups;
    int64_t in_channels, out_channels; /* of one group, in the source and in the result */
    int64_t in_step, out_step;         /* between those channels in the weight */
    int64_t source_area, result_area, filter_area;
    real *source, *weight, *bias, *result;
} conv_problem;

#define conv_problem_of PK_SYMBOL(conv_problem_of)
conv_problem conv_problem_of(const pk_tensor *source, const pk_tensor *result,
                             const pk_tensor *weight, window_steps h, window_steps w,
                             bool backward);

static inline int64_t conv_phases(const conv_problem *p) {
    return p->h.phases * p->w.phases;
}

/* The taps that a phase meets. Phases are numbered row by row. */
#define conv_window_of PK_SYMBOL(conv_window_of)
conv_window conv_window_of(const conv_problem *p, int64_t phase);

/* Tap (a, b) of a window: how far from q * step it reads, and its index in the filter. */
typedef struct {
    int64_t row, col, index;
} conv_tap;

static inline conv_tap conv_tap_at(const conv_problem *p, conv_window w, int64_t a, int64_t b) {
    const int64_t filter_row = w.down.index + a * w.down.index_step;
    return (conv_tap){w.down.offset + a * w.down.offset_step,
                      w.across.offset + b * w.across.offset_step,
                      filter_row * p->w.taps + w.across.index + b * w.across.index_step};
}

/* The elements of one image. */
static inline int64_t conv_source_image(const conv_problem *p) {
    return p->groups * p->in_channels * p->source_area;
}

static inline int64_t conv_result_image(const conv_problem *p) {
    return p->groups * p->out_channels * p->result_area;
}

/* A channel's plane in an image, where channels are numbered across all groups. */
static inline real *conv_source_plane(const conv_problem *p, int64_t image, int64_t channel) {
    return p->source + image * conv_source_image(p) + channel * p->source_area;
}

static inline real *conv_result_plane(const conv_problem *p, int64_t image, int64_t channel) {
    return p->result + image * conv_result_image(p) + channel * p->result_area;
}

/* A tile's rows of `count` planes from `channel` on, in its first image. */
static inline planes conv_result_rows(const conv_problem *p, pk_conv_tile tile, int64_t channel,
                                      int64_t count) {
    return (planes){conv_result_plane(p, tile.image, channel) + tile.row * p->w.result,
                    p->result_area, count, imin(tile.rows, p->h.result - tile.row) * p->w.result};
}

/* The vector multiply-adds of the whole product, with its copies counted as some more. */
static inline double conv_work(const conv_problem *p) {
    const double fmas = (double)p->h.grid * p->w.grid * p->groups * p->in_channels *
                        p->out_channels * p->filter_area;
    const double copied = p->group_per_lane ? conv_source_image(p) + conv_result_image(p) : 0;
    return (fmas + TRANSPOSE_WORK * copied) * p->batch / LANES;
}

static inline int conv_threads(const conv_problem *p, int most) {
    const double moved = (double)p->batch * (conv_source_image(p) + conv_result_image(p));
    return pk_threads_for(most, conv_work(p) / 2 + 2 * moved / LANES);
}

typedef struct {
    char *base;
    size_t bytes_each;
} conv_thread_buffers;

/* A CPU prefetches far past the end of a buffer. If that took lines from another core, which
 * rewrites its own small buffers for every tile, two threads could be slower than one. */
static inline conv_thread_buffers conv_alloc_threads(scratch_allocator *s, int threads,
                                                     size_t bytes) {
    enum { GAP_BYTES = 16 << 10 };
    if (threads > 1 && bytes > 0) bytes = round_up(bytes, CACHE_LINE_BYTES) + GAP_BYTES;
    return (conv_thread_buffers){scratch_alloc(s, threads, bytes), bytes};
}

/* How many tasks it takes to keep the threads evenly busy. */
static inline int64_t conv_tasks_wanted(int threads) {
    return threads == 1 ? 1 : 4 * threads;
}

/* How many parts, at least `least`, to divide the rows of each of so many tasks into. Every part
 * copies the source again, so they are the fewest that the threads can share evenly. */
static inline int64_t conv_parts(int64_t rows, int64_t least, int64_t tasks, int threads) {
    const int64_t most = ceil_div(rows, tasks * ceil_div(rows, 4) < threads ? 2 : 4);
    int64_t parts = imin(imax(least, 1), most);
    while (parts < most && tasks * parts % threads && tasks * parts < conv_tasks_wanted(threads))
        parts++;
    return parts;
}

/* Where part `part` begins, if `count` rows of a product are divided evenly into pairs. */
static inline int64_t conv_row_edge(int64_t count, int64_t parts, int64_t part) {
    return imin(ceil_div(count, 2) * part / parts * 2, count);
}

static inline int64_t conv_most_rows(int64_t count, int64_t parts) {
    return imin(ceil_div(ceil_div(count, 2), parts) * 2, count);
}

/* Elements `step` apart in the lanes that have their bit set, and zero in the rest, whose memory is
 * not touched. */
PK_INLINE vec conv_load_lanes(const real *from, int64_t step, uint32_t bits) {
#if VEC_AVX512
    if (step == 1) return PK_BY_TYPE(_mm512_maskz_loadu_ps, _mm512_maskz_loadu_pd)(bits, from);
#endif
    if (step == 1 && (~bits & ((1u << LANES) - 1)) == 0) return vec_load(from);
#if VEC_AVX2
#define LANE_BIT(i) 1 << (i)
    const vec_mask mask = ((vec_mask){EACH_LANE(LANE_BIT)} & (lane_int)bits) != 0;
    if (step == 1) return PK_BY_TYPE(_mm256_maskload_ps, _mm256_maskload_pd)(from, (__m256i)mask);
#endif
    vec v = {0};
    if ((~bits & ((1u << LANES) - 1)) == 0) {
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = from[i * step];
        return v;
    }
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = bits >> i & 1 ? from[i * step] : 0;
    return v;
}

/* The layout of a tile's interleaved and zero-padded source: distances in reals. */
typedef struct {
    int64_t pixel, row, image;
} conv_pitches;

#define conv_pitches_of PK_SYMBOL(conv_pitches_of)
conv_pitches conv_pitches_of(const conv_problem *p, int64_t tile_rows, int64_t pixel);

/* The rows that a tile reads of `count` planes from `channel` on, in its first image. */
#define conv_source_rows PK_SYMBOL(conv_source_rows)
planes conv_source_rows(const conv_problem *p, pk_conv_tile tile, int64_t channel, int64_t count);

/* Zeroes the padding of one image of a tile, and returns where its first source pixel goes. `to`
 * needs a spare vector. */
#define conv_zero_padding PK_SYMBOL(conv_zero_padding)
real *conv_zero_padding(const conv_problem *p, real *to, conv_pitches pitches, pk_conv_tile tile);

/* Copies conv_source_rows to the `corner` that conv_zero_padding returned. A pixel has their
 * channels in order, or with a group in each lane, a vector for each channel of a group. */
static inline void conv_interleave(const conv_problem *p, real *corner, conv_pitches pitches,
                                   planes rows, plane_prefetcher *upcoming) {
    const int64_t vectors = p->group_per_lane ? p->in_channels : 1, cols = p->w.source;
    rows.step *= vectors, rows.count /= vectors;
    for (int64_t v = 0; v < vectors; v++, rows.data += p->source_area)
        interleave_rows(corner + v * LANES, pitches.pixel, &rows, cols,
                        pitches.row - cols * pitches.pixel, upcoming);
}

typedef struct {
    int64_t a, b;
    int64_t mask, ahead; /* if b is masked: its masks, and a line of b to prefetch into L1 */
} conv_term;

/* Except with a group in each lane, the columns of c lie side by side. */
typedef struct {
    int64_t b, c;
} conv_column;

/* A column of c that lies apart from the others. */
typedef struct {
    real *c;
    int64_t c_row;
} conv_target;

/* Where masking a load costs next to nothing, b need not be a copy: the GEMM can read the source
 * where it lies, and mask out the padding. */
#if VEC_AVX512
#define CONV_CAN_MASK 1
#else
#define CONV_CAN_MASK 0
#endif

/* The operands of the product at the top of this file. */
typedef struct {
    const real *a, *b;
    real *c;
    int64_t rows, a_row, c_row; /* how many there are, and the distances between them */
    const conv_column *columns;
    const conv_term *terms;
    int64_t vectors, depth; /* the lengths of those tables */
    /* If not NULL, the columns of b lie side by side too, and masks[terms[k].mask + j] has a bit
     * for each lane that is not padding. */
    const uint16_t *masks;
    const conv_target *targets; /* if not NULL, one for each column, in place of c and c_row */
    bool group_per_lane;
    bool accumulate;            /* adds to c, and not to the bias */
    const real *bias;           /* an element of a's kind for each row, or NULL for zeros */
    plane_prefetcher *upcoming; /* its work counts vector multiply-adds */
    int64_t pace;               /* conv_gemm sets this */
} conv_product;

/* The largest micro-tile. Each row and each vector takes a general register. */
enum { CONV_MR = 6, CONV_NR = VEC_BYTES == 64 ? 4 : 2 };

/* Sums each block of terms from zero, and adds the blocks in order. */
#define conv_gemm PK_SYMBOL(conv_gemm)
void conv_gemm(conv_product product);

/* These compute y or dx, and return the bytes of scratch that they use. Unless `run` is set, they
 * only count those. */
#define conv_dense PK_SYMBOL(conv_dense)
size_t conv_dense(const conv_problem *p, int max_threads, void *scratch, bool run);

#define conv_depthwise PK_SYMBOL(conv_depthwise)
size_t conv_depthwise(const conv_problem *p, int max_threads, void *scratch, bool run);

/* The kernels of depthwise3x3.h: y or dx where they suit, and the weight's gradient. */
#define conv_depthwise3x3_suits PK_SYMBOL(conv_depthwise3x3_suits)
bool conv_depthwise3x3_suits(const conv_problem *p);

#define conv_depthwise3x3 PK_SYMBOL(conv_depthwise3x3)
void conv_depthwise3x3(const conv_problem *p, int max_threads);

#define conv_depthwise3x3_dw PK_SYMBOL(conv_depthwise3x3_dw)
size_t conv_depthwise3x3_dw(const conv_problem *p, int max_threads, void *scratch, bool run);

#endif
