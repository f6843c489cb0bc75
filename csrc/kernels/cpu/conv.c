/* A convolution, and its input's gradient: a convolution of g for each phase of the stride. */
#include "conv.h"

typedef struct {
    conv_plan plan;
    real *source, *weight, *bias, *result;
    int threads;
    int64_t phases, panel_splits;
    /* The taps of all phases, one phase after another: their offsets in the padded source and in
     * the weight, and where each phase ends. `packed` has each panel's weights in that order. */
    int64_t *taps, *in_weight, *phase_ends;
    real *packed;
    void *thread_scratch;
    size_t scratch_bytes;
} conv_job;

/* Fills in the rest of a job that has its plan and its operands. */
static conv_job complete_job(conv_job j, int max_threads, void *scratch) {
    const conv_plan *p = &j.plan;
    j.phases = p->h.phases * p->w.phases;
    j.threads = pk_threads_for(max_threads, conv_cycles(p) / (double)j.phases);
    j.panel_splits = conv_panel_splits(p, p->tiles.count * p->group_blocks, j.threads);
    scratch_allocator s = {scratch, 0};
    j.taps = scratch_alloc(&s, p->taps, sizeof(int64_t));
    j.in_weight = scratch_alloc(&s, p->taps, sizeof(int64_t));
    j.phase_ends = scratch_alloc(&s, j.phases, sizeof(int64_t));
    j.packed = scratch_alloc(&s, p->group_blocks * p->panels * p->taps * p->nr, sizeof(real));
    j.thread_scratch = scratch_alloc(&s, j.threads, conv_thread_scratch_bytes(p));
    j.scratch_bytes = s.used;
    return j;
}

static conv_job forward_job(const pk_conv2d_args *args) {
    conv_job j = {.plan = conv_make_plan(args->x, args->y, args->weight, CONV_PARAMS(args), false),
                  .source = args->x->data,
                  .weight = args->weight->data,
                  .bias = args->bias->data,
                  .result = args->y->data};
    return complete_job(j, args->threads, args->scratch);
}

static conv_job backward_job(const pk_conv2d_dx_args *args) {
    conv_job j = {.plan = conv_make_plan(args->g, args->dx, args->weight, CONV_PARAMS(args), true),
                  .source = args->g->data,
                  .weight = args->weight->data,
                  .result = args->dx->data};
    return complete_job(j, args->threads, args->scratch);
}

static void pack_weights(void *context, int64_t panel, int worker) {
    (void)worker;
    const conv_job *j = context;
    const conv_plan *p = &j->plan;
    real *to = j->packed + panel * p->taps * p->nr;
    if (!p->backward) {
        interleave(to, p->nr, conv_panel(p, panel, j->weight, p->taps));
        return;
    }
    /* The weight is (groups, in_channels, out_channels, area). conv_panel takes its array to be
     * (groups, out_channels, area), so the second axis is added to its start and step here. */
    int64_t area = p->taps / p->in_channels, group = panel / p->panels * p->groups_per_block;
    planes from = conv_panel(
        p, panel, j->weight + group * (p->in_channels - 1) * p->out_channels * area, area);
    if (p->groups_per_block > 1) from.step *= p->in_channels;
    for (int64_t k = 0; k < j->phase_ends[j->phases - 1]; k++, to += p->nr) {
        const real *first = from.data + j->in_weight[k];
        for (int v = 0; v < p->nr; v += LANES) vec_store(to + v, (vec){0});
        for (int64_t lane = 0; lane < from.count; lane++) to[lane] = first[lane * from.step];
    }
}

static void compute_panel(const conv_job *j, const conv_thread_scratch *scratch, pk_conv_tile tile,
                          int64_t panel) {
    const conv_plan *p = &j->plan;
    real bias[CONV_MAX_NR] = {0};
    if (j->bias) interleave(bias, p->nr, conv_panel(p, panel, j->bias, 1));
    for (int64_t phase = 0, pixel = 0, tap = 0; phase < j->phases; phase++) {
        conv_gemm(p, (conv_gemm_operands){.a = scratch->padded,
                                          .b = j->packed + (panel * p->taps + tap) * p->nr,
                                          .a_rows = scratch->source_offsets + pixel,
                                          .a_cols = j->taps + tap,
                                          .m = scratch->phase_ends[phase] - pixel,
                                          .k = j->phase_ends[phase] - tap,
                                          .c = scratch->interleaved,
                                          .c_rows = scratch->result_offsets + pixel,
                                          .initial = bias});
        pixel = scratch->phase_ends[phase];
        tap = j->phase_ends[phase];
    }
    for (int64_t n = 0; n < tile.images; n++) {
        planes to = conv_panel_rows(p, panel, j->result, tile, n);
        deinterleave(to, scratch->interleaved + n * to.length * p->nr, p->nr);
    }
}

static void compute_tile(void *context, int64_t task, int worker) {
    const conv_job *j = context;
    const conv_plan *p = &j->plan;
    int64_t panel_split = task % j->panel_splits;
    int64_t group_block = task / j->panel_splits % p->group_blocks;
    pk_conv_tile tile = pk_conv_tile_at(p->tiles, task / j->panel_splits / p->group_blocks);
    const conv_thread_scratch scratch = conv_scratch_of_thread(p, j->thread_scratch, worker);
    conv_pad(p, scratch.padded, j->source, tile, group_block);
    for (int64_t phase = 0, end = 0; phase < j->phases; phase++) {
        end += conv_list_pixels(p, tile, phase, scratch.source_offsets + end,
                                scratch.result_offsets + end);
        scratch.phase_ends[phase] = end;
    }
    for (int64_t i = p->panels * panel_split / j->panel_splits;
         i < p->panels * (panel_split + 1) / j->panel_splits; i++)
        compute_panel(j, &scratch, tile, group_block * p->panels + i);
}

static pk_status run(conv_job j) {
    const conv_plan *p = &j.plan;
    for (int64_t phase = 0, end = 0; phase < j.phases; phase++) {
        end += conv_list_taps(p, phase, j.taps + end, j.in_weight + end);
        j.phase_ends[phase] = end;
    }
    pk_parallel(j.threads, p->group_blocks * p->panels, pack_weights, &j);
    pk_parallel(j.threads, p->tiles.count * p->group_blocks * j.panel_splits, compute_tile, &j);
    return PK_OK;
}

static pk_status conv2d(const pk_conv2d_args *args) {
    return run(forward_job(args));
}

static size_t conv2d_scratch(const pk_conv2d_args *args) {
    return forward_job(args).scratch_bytes;
}

static pk_status conv2d_dx(const pk_conv2d_dx_args *args) {
    return run(backward_job(args));
}

static size_t conv2d_dx_scratch(const pk_conv2d_dx_args *args) {
    return backward_job(args).scratch_bytes;
}

PK_KERNEL_WITH_SCRATCH(conv2d, conv2d, conv2d_scratch)
PK_KERNEL_WITH_SCRATCH(conv2d_dx, conv2d_dx, conv2d_dx_scratch)
