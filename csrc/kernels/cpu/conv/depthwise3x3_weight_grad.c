/* The weight's gradient by strips. A lane has the chains of one column of a tile, for every tap. An
 * item is one channel, or a pair of them, in one split. */
#include "depthwise3x3.h"

typedef struct {
    const conv_problem *p;
    pk_conv_tiling tiles;
    int64_t splits, items; /* the items of one split */
    real *partials;        /* (splits, groups, TAPS) */
    uintptr_t x_pace, g_pace;
} dw_job;

/* A strip of one image of a tile. The rows of g slide through `factors`, the newest first. */
typedef struct {
    strip strip;
    const real *x, *g;
    int64_t x_other, g_other; /* the distances to the second plane of a pair */
    int64_t top, rows, width;
    extent gradient;
    lane_set inside;
    vec factors[SIZE], sums[TAPS];
} walk;

/* Multiplies the rows of x that are new in step `i` by each row of g that meets them. Only in the
 * `middle` of a tile are all of those rows sure to exist. */
PK_INLINE void add_step(strip_kind k, walk *w, int64_t i, bool middle) {
    UNROLLED for (int lag = SIZE - 1; lag > 0; lag--) w->factors[lag] = w->factors[lag - 1];
    if (middle || i < w->rows) {
        const real *g = w->g + i * w->width;
        const bool readable = within(w->gradient, g);
        w->factors[0] = load_inside(g, w->inside, readable);
        if (k.paired) {
            const vec second = load_inside(g + w->g_other, w->inside, readable);
            w->factors[0] = VEC_SHUFFLE(w->factors[0], second, EACH_LANE(PAIRED_0));
        }
    }
    UNROLLED for (int n = 0; n < k.stride; n++) {
        if (!middle && n > 0 && i >= w->rows) break;
        vec x[SIZE];
        strip_read(k, x, &w->strip, w->x, w->x_other, w->top + i * k.stride + n);
        UNROLLED for (int a = 0; a < SIZE; a++) {
            const int lag = a / k.stride;
            if (a % k.stride != n || (!middle && (i < lag || i - lag >= w->rows))) continue;
            UNROLLED for (int b = 0; b < SIZE; b++) {
                w->sums[a * SIZE + b] = vec_fma(w->factors[lag], x[b], w->sums[a * SIZE + b]);
            }
        }
    }
}

/* Adds the first `cols` lanes of each tap's sums to its partial sum in order, or to zero if they
 * are the `first`. With `two`, it adds those of the upper half to the next channel's. */
PK_INLINE void add_columns(real *partial, const vec *sums, int cols, bool two, bool first) {
    UNROLLED for (int t = 0; t < TAPS; t += LANES) {
        const int taps = (int)imin(TAPS - t, LANES);
        vec columns[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) columns[i] = i < taps ? sums[t + i] : (vec){0};
        vec_transpose(columns);
        UNROLLED for (int half = 0; half < 2; half++) {
            if (half > two) break;
            real *to = partial + half * TAPS + t;
            vec total = first ? (vec){0} : vec_load_n(to, taps);
            UNROLLED for (int i = 0; i < LANES; i++) {
                if (i >= cols || half * HALF + i >= LANES) break;
                total += columns[half * HALF + i];
            }
            vec_store_n(to, total, taps);
        }
    }
}

PK_INLINE void add_tile(strip_kind k, const dw_job *j, pk_conv_tile tile, int64_t channel,
                        real *partial, bool first) {
    const conv_problem *p = j->p;
    const int lags = (SIZE - 1) / k.stride;
    const bool two = k.paired && channel + 1 < p->groups;
    const int64_t width = p->w.result, top = tile.row * k.stride + strip_origin(k, &p->h);
    /* The same rows of the next item are prefetched. */
    uintptr_t x_ahead = ((p->source_area << k.paired) + top * p->w.source) * sizeof(real);
    uintptr_t g_ahead = (p->result_area << k.paired) * sizeof(real);
    for (int64_t lane = 0; lane < (k.paired ? 1 : width); lane += LANES) {
        walk w = {.strip = strip_at(k, p, lane),
                  .x = conv_source_plane(p, tile.image, channel),
                  .g = conv_result_rows(p, tile, channel, 1).data + lane,
                  .x_other = two * p->source_area,
                  .g_other = two * p->result_area,
                  .top = top,
                  .rows = tile.rows,
                  .width = width,
                  .gradient = extent_of(p->result, p->batch * conv_result_image(p),
                                        LANES + two * p->result_area),
                  .inside = lanes_inside(lane, width)};
        for (int64_t n = 0; n < tile.images; n++) {
            strip_prefetcher next_x = {(uintptr_t)w.x + x_ahead, j->x_pace};
            strip_prefetcher next_g = {(uintptr_t)(w.g - lane) + g_ahead, j->g_pace};
            UNROLLED for (int i = 0; i < lags; i++) {
                strip_prefetch(&next_x, k.stride * k.stride), strip_prefetch(&next_g, 1);
                add_step(k, &w, i, false);
            }
            for (int64_t i = lags; i < tile.rows; i++) {
                strip_prefetch(&next_x, k.stride * k.stride), strip_prefetch(&next_g, 1);
                add_step(k, &w, i, true);
            }
            UNROLLED for (int i = 0; i < lags; i++) {
                if (tile.rows + i >= lags) add_step(k, &w, tile.rows + i, false);
            }
            w.x += conv_source_image(p), w.g += conv_result_image(p);
        }
        x_ahead += tile.rows * j->x_pace, g_ahead += tile.rows * j->g_pace;
        add_columns(partial, w.sums, (int)imin(width - lane, LANES), two, first && lane == 0);
    }
}

/* The channels of a tile follow each other, as they do in memory. */
PK_INLINE void sum_items(strip_kind k, const dw_job *j, int64_t begin, int64_t end) {
    for (int64_t split = begin / j->items; split * j->items < end; split++) {
        const int64_t first = j->tiles.count * split / j->splits, base = split * j->items;
        real *partials = j->partials + split * j->p->groups * TAPS;
        for (int64_t index = first; index < j->tiles.count * (split + 1) / j->splits; index++) {
            const pk_conv_tile tile = pk_conv_tile_at(j->tiles, index);
            for (int64_t item = imax(begin - base, 0); item < imin(end - base, j->items); item++) {
                const int64_t channel = item << k.paired;
                add_tile(k, j, tile, channel, partials + channel * TAPS, index == first);
            }
        }
    }
}

#define DEFINE_KIND(stride, paired)                                                                \
    static void sum_##stride##paired(const void *context, int64_t begin, int64_t end,              \
                                     int worker) {                                                 \
        (void)worker;                                                                              \
        sum_items((strip_kind){stride, paired, false, false}, context, begin, end);                \
    }
DEFINE_KIND(1, 0)
DEFINE_KIND(1, 1)
DEFINE_KIND(2, 0)
DEFINE_KIND(2, 1)
static range_task *const kernels[2][2] = {{sum_10, sum_11}, {sum_20, sum_21}};

/* An item is an element of the weight. */
static void add_splits(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const dw_job *j = context;
    for (int64_t i = begin; i < end; i += LANES) {
        const int lanes = (int)imin(end - i, LANES);
        vec total = vec_load_n(j->partials + i, lanes);
        for (int64_t split = 1; split < j->splits; split++)
            total += vec_load_n(j->partials + split * j->p->groups * TAPS + i, lanes);
        vec_store_n(j->p->weight + i, total, lanes);
    }
}

size_t conv_depthwise3x3_dw(const conv_problem *p, int max_threads, void *scratch, bool run) {
    dw_job j = {.p = p, .tiles = pk_conv_column_tiles(p->batch, p->h.result)};
    j.splits = pk_conv_splits(j.tiles.count, p->groups, TAPS);
    scratch_allocator s = {scratch, 0};
    j.partials =
        j.splits == 1 ? p->weight : scratch_alloc(&s, j.splits * p->groups * TAPS, sizeof(real));
    if (!run) return s.used;

    const strip_kind k = strip_kind_of(p);
    j.items = ceil_div(p->groups, 1 + k.paired);
    j.x_pace = strip_pace(k, p, p->source_area), j.g_pace = strip_pace(k, p, p->result_area);
    const double steps = (double)p->batch * p->h.result * ceil_div(p->w.result, LANES) / j.splits;
    for_ranges(max_threads, j.splits * j.items, 1, steps * TAPS, kernels[k.stride - 1][k.paired],
               &j);
    if (j.splits > 1)
        for_ranges(max_threads, p->groups * TAPS, LINE_REALS, 2.0 * j.splits / LANES, add_splits,
                   &j);
    return s.used;
}
