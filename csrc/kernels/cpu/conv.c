/* A convolution, and its input's gradient: a convolution of g for each phase of the stride. */
#include "conv.h"

typedef struct {
    conv_plan plan;
    real *source, *weight, *bias, *result;
    int threads;
    int64_t phases, splits;
    /* The taps of all phases, one after another, and each panel's weights in that order. */
    int64_t *taps, *in_weight, *phase_ends;
    real *packed;
    void *benches;
    size_t scratch_bytes;
} job;

static job make_job(const pk_call *call, bool backward) {
    job j = {.plan = conv_make_plan(&call->in[0], call->out, &call->in[1], call->param, backward),
             .source = call->in[0].data,
             .weight = call->in[1].data,
             .bias = backward ? NULL : call->in[2].data,
             .result = call->out[0].data};
    const conv_plan *p = &j.plan;
    j.phases = p->down.phases * p->across.phases;
    j.threads = pk_threads_for(call->threads, conv_cycles(p) / (double)j.phases);
    j.splits = conv_splits(p, p->pieces * p->teams, j.threads);
    conv_scratch s = {call->scratch, 0};
    j.taps = conv_take(&s, p->taps, sizeof(int64_t));
    j.in_weight = conv_take(&s, p->taps, sizeof(int64_t));
    j.phase_ends = conv_take(&s, j.phases, sizeof(int64_t));
    j.packed = conv_take(&s, p->teams * p->panels * p->taps * p->width, sizeof(real));
    j.benches = conv_take(&s, (int64_t)conv_bench_at(p, NULL, j.threads).used, 1);
    j.scratch_bytes = s.used;
    return j;
}

static void pack_weights(void *context, int64_t panel, int worker) {
    (void)worker;
    const job *j = context;
    const conv_plan *p = &j->plan;
    real *to = j->packed + panel * p->taps * p->width;
    if (!p->backward) {
        interleave(to, p->width, conv_panel(p, panel, j->weight, p->taps));
        return;
    }
    /* The weight is (groups, reads, makes, area): conv_panel knows nothing of the second axis. */
    int64_t area = p->taps / p->reads, group = panel / p->panels * p->cell;
    planes from = conv_panel(p, panel, j->weight + group * (p->reads - 1) * p->makes * area, area);
    if (p->cell > 1) from.step *= p->reads;
    for (int64_t k = 0; k < j->phase_ends[j->phases - 1]; k++, to += p->width) {
        const real *first = from.data + j->in_weight[k];
        for (int v = 0; v < p->width; v += LANES) vec_store(to + v, (vec){0});
        for (int64_t lane = 0; lane < from.count; lane++) to[lane] = first[lane * from.step];
    }
}

static void make_panel(const job *j, const conv_bench *bench, conv_piece piece, int64_t panel) {
    const conv_plan *p = &j->plan;
    real bias[CONV_MAX_WIDTH] = {0};
    if (j->bias) interleave(bias, p->width, conv_panel(p, panel, j->bias, 1));
    for (int64_t phase = 0, pixel = 0, tap = 0; phase < j->phases; phase++) {
        conv_multiply(p, (conv_product){.source = bench->padded,
                                        .right = j->packed + (panel * p->taps + tap) * p->width,
                                        .rows = bench->pixels + pixel,
                                        .terms = j->taps + tap,
                                        .n_rows = bench->phase_ends[phase] - pixel,
                                        .n_terms = j->phase_ends[phase] - tap,
                                        .cells = bench->cells,
                                        .places = bench->places + pixel,
                                        .start = bias});
        pixel = bench->phase_ends[phase];
        tap = j->phase_ends[phase];
    }
    for (int64_t n = 0; n < piece.images; n++) {
        planes to = conv_panel_rows(p, panel, j->result, piece, n);
        deinterleave(to, bench->cells + n * to.length * p->width, p->width);
    }
}

static void make_piece(void *context, int64_t task, int worker) {
    const job *j = context;
    const conv_plan *p = &j->plan;
    int64_t split = task % j->splits, team = task / j->splits % p->teams;
    conv_piece piece = conv_piece_at(p, task / j->splits / p->teams);
    conv_scratch mine = conv_bench_at(p, j->benches, worker);
    conv_bench bench = conv_take_bench(&mine, p);
    conv_pad(p, bench.padded, j->source, piece, team);
    for (int64_t phase = 0, end = 0; phase < j->phases; phase++) {
        end += conv_list_pixels(p, piece, phase, bench.pixels + end, bench.places + end);
        bench.phase_ends[phase] = end;
    }
    for (int64_t i = p->panels * split / j->splits; i < p->panels * (split + 1) / j->splits; i++)
        make_panel(j, &bench, piece, team * p->panels + i);
}

static pk_status run(job j) {
    const conv_plan *p = &j.plan;
    for (int64_t phase = 0, end = 0; phase < j.phases; phase++) {
        end += conv_list_taps(p, phase, j.taps + end, j.in_weight + end);
        j.phase_ends[phase] = end;
    }
    pk_parallel(j.threads, p->teams * p->panels, pack_weights, &j);
    pk_parallel(j.threads, p->pieces * p->teams * j.splits, make_piece, &j);
    return PK_OK;
}

static pk_status conv2d(const pk_call *call) {
    return run(make_job(call, false));
}

static size_t conv2d_scratch(const pk_call *call) {
    return make_job(call, false).scratch_bytes;
}

static pk_status conv2d_dx(const pk_call *call) {
    return run(make_job(call, true));
}

static size_t conv2d_dx_scratch(const pk_call *call) {
    return make_job(call, true).scratch_bytes;
}

const pk_kernel PK_SYMBOL(conv2d) = {conv2d, conv2d_scratch};
const pk_kernel PK_SYMBOL(conv2d_dx) = {conv2d_dx, conv2d_dx_scratch};
