/* A convolution's weight gradient. The batch is cut into slabs, whose number depends on the shapes
 * alone. Each has sums of its own, and those are added in order, so threads change no bit. */
#include "conv.h"

/* A large weight has few slabs, and its many panels keep the threads busy instead. */
enum { MOST_SLABS = 64, SUMS_BYTES = 1 << 20 };

typedef struct {
    conv_plan plan;
    real *g, *x, *dweight;
    int threads;
    int64_t slabs, splits;
    int64_t *taps;
    real *sums; /* (teams * panels, slabs, taps, width) */
    void *benches;
    size_t scratch_bytes;
} job;

static job make_job(const pk_call *call) {
    job j = {.plan = conv_make_plan(&call->in[1], &call->in[0], call->out, call->param, false),
             .g = call->in[0].data,
             .x = call->in[1].data,
             .dweight = call->out[0].data,
             .slabs = MOST_SLABS};
    const conv_plan *p = &j.plan;
    int64_t size = p->teams * p->panels * p->taps * p->width;
    while (j.slabs > 1 && (j.slabs > p->pieces || j.slabs * size * sizeof(real) > SUMS_BYTES))
        j.slabs /= 2;
    j.threads = pk_threads_for(call->threads, conv_cycles(p));
    j.splits = conv_splits(p, j.slabs * p->teams, j.threads);
    conv_scratch s = {call->scratch, 0};
    j.taps = conv_take(&s, p->taps, sizeof(int64_t));
    j.sums = conv_take(&s, j.slabs * size, sizeof(real));
    j.benches = conv_take(&s, (int64_t)conv_bench_at(p, NULL, j.threads).used, 1);
    j.scratch_bytes = s.used;
    return j;
}

static real *sums_of(const job *j, int64_t panel, int64_t slab) {
    return j->sums + (panel * j->slabs + slab) * j->plan.taps * j->plan.width;
}

static void sum_slab(void *context, int64_t task, int worker) {
    static const real zeros[CONV_MAX_WIDTH];
    const job *j = context;
    const conv_plan *p = &j->plan;
    int64_t split = task % j->splits, team = task / j->splits % p->teams;
    int64_t slab = task / j->splits / p->teams, first = p->pieces * slab / j->slabs;
    conv_scratch mine = conv_bench_at(p, j->benches, worker);
    conv_bench bench = conv_take_bench(&mine, p);
    for (int64_t index = first; index < p->pieces * (slab + 1) / j->slabs; index++) {
        conv_piece piece = conv_piece_at(p, index);
        conv_pad(p, bench.padded, j->x, piece, team);
        int64_t pixels = conv_list_pixels(p, piece, 0, bench.pixels, bench.places);
        int64_t end = team * p->panels + p->panels * (split + 1) / j->splits;
        for (int64_t panel = team * p->panels + p->panels * split / j->splits; panel < end;
             panel++) {
            for (int64_t n = 0; n < piece.images; n++) {
                planes from = conv_panel_rows(p, panel, j->g, piece, n);
                interleave(bench.cells + n * from.length * p->width, p->width, from);
            }
            conv_multiply(p, (conv_product){.source = bench.padded,
                                            .right = bench.cells,
                                            .rows = j->taps,
                                            .terms = bench.pixels,
                                            .n_rows = p->taps,
                                            .n_terms = pixels,
                                            .cells = sums_of(j, panel, slab),
                                            .start = index == first ? zeros : NULL});
        }
    }
}

static void add_slabs(void *context, int64_t panel, int worker) {
    (void)worker;
    const job *j = context;
    const conv_plan *p = &j->plan;
    real *total = sums_of(j, panel, 0);
    for (int64_t slab = 1; slab < j->slabs; slab++) {
        const real *sums = sums_of(j, panel, slab);
        for (int64_t i = 0; i < p->taps * p->width; i += LANES)
            vec_store(total + i, vec_load(total + i) + vec_load(sums + i));
    }
    deinterleave(conv_panel(p, panel, j->dweight, p->taps), total, p->width);
}

static pk_status conv2d_dw(const pk_call *call) {
    job j = make_job(call);
    const conv_plan *p = &j.plan;
    if (p->batch == 0) {
        memset(j.dweight, 0, (size_t)pk_size(call->out) * sizeof(real));
        return PK_OK;
    }
    conv_list_taps(p, 0, j.taps, NULL);
    pk_parallel(j.threads, j.slabs * p->teams * j.splits, sum_slab, &j);
    pk_parallel(j.threads, p->teams * p->panels, add_slabs, &j);
    return PK_OK;
}

static size_t conv2d_dw_scratch(const pk_call *call) {
    return make_job(call).scratch_bytes;
}

const pk_kernel PK_SYMBOL(conv2d_dw) = {conv2d_dw, conv2d_dw_scratch};
