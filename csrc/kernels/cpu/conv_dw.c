/* A convolution's weight gradient. The batch is split into a number of parts that depends on the
 * shapes alone. Each has its own partial sums, which are then added in order, so the thread count
 * changes no bit. */
#include "conv.h"

typedef struct {
    conv_plan plan;
    real *g, *x, *dweight;
    int threads;
    int64_t batch_splits, panel_splits;
    int64_t *taps;
    real *partials; /* (group_blocks * panels, batch_splits, taps, nr) */
    void *thread_scratch;
    size_t scratch_bytes;
} conv_dw_job;

static conv_dw_job make_job(const pk_conv2d_dw_args *args) {
    conv_dw_job j = {.g = args->g->data, .x = args->x->data, .dweight = args->dweight->data};
    j.plan = conv_make_plan(args->x, args->g, args->dweight, CONV_PARAMS(args), false);
    const conv_plan *p = &j.plan;
    int64_t size = p->group_blocks * p->panels * p->taps * p->nr;
    j.batch_splits = pk_conv_splits(p->tiles.count, p->groups * p->out_channels, p->taps);
    j.threads = pk_threads_for(args->threads, conv_cycles(p));
    j.panel_splits = conv_panel_splits(p, j.batch_splits * p->group_blocks, j.threads);
    scratch_allocator s = {args->scratch, 0};
    j.taps = scratch_alloc(&s, p->taps, sizeof(int64_t));
    j.partials = scratch_alloc(&s, j.batch_splits * size, sizeof(real));
    j.thread_scratch = scratch_alloc(&s, j.threads, conv_thread_scratch_bytes(p));
    j.scratch_bytes = s.used;
    return j;
}

static real *partial_of(const conv_dw_job *j, int64_t panel, int64_t batch_split) {
    return j->partials + (panel * j->batch_splits + batch_split) * j->plan.taps * j->plan.nr;
}

static void sum_batch_split(void *context, int64_t task, int worker) {
    static const real zeros[CONV_MAX_NR];
    const conv_dw_job *j = context;
    const conv_plan *p = &j->plan;
    int64_t panel_split = task % j->panel_splits;
    int64_t group_block = task / j->panel_splits % p->group_blocks;
    int64_t batch_split = task / j->panel_splits / p->group_blocks;
    int64_t first = p->tiles.count * batch_split / j->batch_splits;
    const conv_thread_scratch scratch = conv_scratch_of_thread(p, j->thread_scratch, worker);
    for (int64_t index = first; index < p->tiles.count * (batch_split + 1) / j->batch_splits;
         index++) {
        pk_conv_tile tile = pk_conv_tile_at(p->tiles, index);
        conv_pad(p, scratch.padded, j->x, tile, group_block);
        int64_t pixels =
            conv_list_pixels(p, tile, 0, scratch.source_offsets, scratch.result_offsets);
        int64_t end = group_block * p->panels + p->panels * (panel_split + 1) / j->panel_splits;
        for (int64_t panel = group_block * p->panels + p->panels * panel_split / j->panel_splits;
             panel < end; panel++) {
            for (int64_t n = 0; n < tile.images; n++) {
                planes from = conv_panel_rows(p, panel, j->g, tile, n);
                interleave(scratch.interleaved + n * from.length * p->nr, p->nr, from);
            }
            conv_gemm(p, (conv_gemm_operands){.a = scratch.padded,
                                              .b = scratch.interleaved,
                                              .a_rows = j->taps,
                                              .a_cols = scratch.source_offsets,
                                              .m = p->taps,
                                              .k = pixels,
                                              .c = partial_of(j, panel, batch_split),
                                              .initial = index == first ? zeros : NULL});
        }
    }
}

static void add_batch_splits(void *context, int64_t panel, int worker) {
    (void)worker;
    const conv_dw_job *j = context;
    const conv_plan *p = &j->plan;
    real *total = partial_of(j, panel, 0);
    for (int64_t batch_split = 1; batch_split < j->batch_splits; batch_split++) {
        const real *partials = partial_of(j, panel, batch_split);
        for (int64_t i = 0; i < p->taps * p->nr; i += LANES)
            vec_store(total + i, vec_load(total + i) + vec_load(partials + i));
    }
    deinterleave(conv_panel(p, panel, j->dweight, p->taps), total, p->nr);
}

static pk_status conv2d_dw(const pk_conv2d_dw_args *args) {
    conv_dw_job j = make_job(args);
    const conv_plan *p = &j.plan;
    if (p->batch == 0) {
        memset(j.dweight, 0, (size_t)pk_size(args->dweight) * sizeof(real));
        return PK_OK;
    }
    conv_list_taps(p, 0, j.taps, NULL);
    pk_parallel(j.threads, j.batch_splits * p->group_blocks * j.panel_splits, sum_batch_split, &j);
    pk_parallel(j.threads, p->group_blocks * p->panels, add_batch_splits, &j);
    return PK_OK;
}

static size_t conv2d_dw_scratch(const pk_conv2d_dw_args *args) {
    return make_job(args).scratch_bytes;
}

PK_KERNEL_WITH_SCRATCH(conv2d_dw, conv2d_dw, conv2d_dw_scratch)
