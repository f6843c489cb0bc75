/* y or dx with a pixel in each lane. A tile is a run of pixels, row after row, so any width fills
 * the vectors, and the sums go straight into the result's planes. */
#include "conv.h"

enum {
    UNFOLDED_BYTES = 128 << 10, /* what a tile should unfold for one block of terms */
    RESULT_BYTES = 96 << 10,    /* what a task should compute */
    MAX_VECTORS = 2048 / VEC_BYTES,
    MAX_ROWS_IN_PLACE = 96, /* with more output channels, an aligned copy pays for itself */
};

typedef enum {
    COPY_PER_TAP,
    COPY_PER_COLUMN, /* taps that lie whole strides above each other read one copy, with a halo */
    IN_PLACE,
} source_kind;

typedef struct {
    const conv_problem *p;
    /* Tiles of `pixels` pixels cover each span, which is an image, or the batch if images are too
     * small to fill their vectors. The output channels of a group are divided into `parts`. */
    int64_t span, pixels, tiles_per_span, parts, tasks;
    source_kind kind;
    int64_t halo, pitch, unfolded_size; /* in reals */
    conv_column columns[MAX_VECTORS];
    conv_term *terms; /* for each phase, those of channels 0, 1 and so on */
    int64_t terms_per_phase;
    uint16_t *masks; /* (taps of the filter, vectors of an image) */
    conv_thread_buffers buffers;
} dense_job;

typedef struct {
    int64_t first, count; /* pixels of the grid, numbered across the batch */
    int64_t group, channel, channels;
} dense_task;

/* The last tiles of a span may be shorter, so that none is left with a narrow micro-tile. */
static int64_t tile_edge(const dense_job *j, int64_t tile) {
    const int64_t rest = (j->tiles_per_span - tile) * (CONV_NR - 1) * LANES;
    return imin(imin(tile * j->pixels, imax(round_up(j->span, LANES) - rest, 0)), j->span);
}

static dense_task task_at(const dense_job *j, int64_t index) {
    const conv_problem *p = j->p;
    const int64_t part = index % j->parts, tile = index / j->parts / p->groups;
    const int64_t start = tile_edge(j, tile % j->tiles_per_span);
    const int64_t channel = conv_row_edge(p->out_channels, j->parts, part);
    return (dense_task){tile / j->tiles_per_span * j->span + start,
                        tile_edge(j, tile % j->tiles_per_span + 1) - start,
                        index / j->parts % p->groups, channel,
                        conv_row_edge(p->out_channels, j->parts, part + 1) - channel};
}

/* The most channels that one block of terms reads, with this many taps in each. */
static int64_t block_channels(const conv_problem *p, int64_t taps) {
    const int64_t block = pk_conv_block(p->in_channels * taps);
    return taps ? imin(ceil_div(block - 1, taps) + 1, p->in_channels) : 0;
}

/* The taps down a filter that get copies of their own. */
static conv_taps copied_taps(const conv_problem *p, source_kind kind, conv_taps down) {
    if (kind == COPY_PER_TAP) return down;
    return (conv_taps){imin(p->h.step, p->h.reach + 1), p->h.origin, .offset_step = 1};
}

/* The most copies that one block of terms reads. */
static int64_t block_copies(const conv_problem *p, source_kind kind) {
    int64_t most = 1;
    for (int64_t phase = 0; phase < p->h.phases * p->w.phases; phase++) {
        const conv_taps down = conv_taps_of(p, &p->h, phase / p->w.phases);
        const int64_t across = conv_taps_of(p, &p->w, phase % p->w.phases).count;
        const int64_t copies = copied_taps(p, kind, down).count * across;
        most = imax(most, block_channels(p, down.count * across) * copies);
    }
    return most;
}

/* The pixels of a tile: whole micro-tiles, as many as fit and leave enough tasks. */
static int64_t tile_pixels(const dense_job *j, int64_t copies, int64_t halo, int threads) {
    const conv_problem *p = j->p;
    const int64_t unit = CONV_NR * LANES, total = p->batch * p->h.grid * p->w.grid;
    int64_t most = UNFOLDED_BYTES / (int64_t)sizeof(real) / copies - halo;
    most = imin(most, RESULT_BYTES / (int64_t)sizeof(real) / p->out_channels / p->w.phases);
    most = imin(most, total * p->groups / conv_tasks_wanted(threads) + unit - 1);
    most = imin(imax(most / unit * unit, unit), MAX_VECTORS * LANES);
    return imin(round_up(ceil_div(j->span, ceil_div(j->span, most)), unit),
                round_up(j->span, LANES));
}

static void choose_tiles(dense_job *j, int threads) {
    const conv_problem *p = j->p;
    const int64_t area = p->h.grid * p->w.grid;
    /* A tile that spans images needs a copy for each tap, which costs nothing more with one tap. */
    const int64_t spare = round_up(area, LANES) - area;
    const bool fills = area >= 3 * LANES && spare * (p->filter_area == 1 ? 64 : 15) <= area;
    j->span = fills ? area : p->batch * area;
    const int64_t halo = p->h.reach / p->h.step * p->w.grid;
    const int64_t per_tap = block_copies(p, COPY_PER_TAP);
    const int64_t per_column = block_copies(p, COPY_PER_COLUMN);
    const int64_t pixels = tile_pixels(j, per_column, halo, threads);
    if (CONV_CAN_MASK && j->span == area && p->h.step * p->w.step == 1 &&
        p->w.grid == p->w.source && p->out_channels <= MAX_ROWS_IN_PLACE)
        j->kind = IN_PLACE, j->pixels = tile_pixels(j, 1, 0, threads);
    else if (j->span == area && per_column * (pixels + halo) < per_tap * pixels)
        j->kind = COPY_PER_COLUMN, j->pixels = pixels, j->halo = halo;
    else
        j->kind = COPY_PER_TAP, j->pixels = tile_pixels(j, per_tap, 0, threads);
    /* An odd number of vectors, or the copies could all compete for a few cache sets. */
    j->pitch = ((ceil_div(j->pixels + j->halo, LANES) + 1) | 1) * LANES;
    j->tiles_per_span = ceil_div(j->span, j->pixels);
    const int64_t tiles = p->batch * area / j->span * j->tiles_per_span * p->groups;
    const int64_t bytes = p->out_channels * p->w.phases * j->pixels * (int64_t)sizeof(real);
    j->parts = imax(ceil_div(bytes, RESULT_BYTES), ceil_div(conv_tasks_wanted(threads), tiles));
    j->parts = imin(j->parts, ceil_div(p->out_channels, 4));
    j->tasks = tiles * j->parts;
}

/* Marks the pixels of an image whose neighbour at (down, across) is inside the source. */
static void list_mask(const conv_problem *p, uint16_t *mask, int64_t down, int64_t across) {
    const int64_t cols = p->w.grid;
    memset(mask, 0, (size_t)ceil_div(p->h.grid * cols, LANES) * sizeof *mask);
    for (int64_t row = imax(-down, 0); row < imin(p->h.grid, p->h.source - down); row++) {
        const int64_t end = (row + 1) * cols - imax(across, 0);
        for (int64_t i = row * cols + imax(-across, 0), n; i < end; i += n) {
            n = imin(end - i, LANES - i % LANES);
            mask[i / LANES] |= ((1u << n) - 1) << i % LANES;
        }
    }
}

static void list_terms(const dense_job *j, int64_t phase) {
    const conv_problem *p = j->p;
    const conv_taps down = conv_taps_of(p, &p->h, phase / p->w.phases);
    const conv_taps across = conv_taps_of(p, &p->w, phase % p->w.phases);
    const int64_t taps = down.count * across.count;
    conv_term *terms = j->terms + phase * j->terms_per_phase;
    for (int64_t k = 0; k < taps; k++) {
        const int64_t b = k % across.count;
        const conv_tap tap = conv_tap_at(p, down, across, k / across.count, b);
        const int64_t below = tap.row - p->h.origin;
        terms[k] = (conv_term){tap.index, k * j->pitch, tap.index * ceil_div(j->span, LANES)};
        if (j->kind == COPY_PER_COLUMN)
            terms[k].b =
                (below % p->h.step * across.count + b) * j->pitch + below / p->h.step * p->w.grid;
        if (j->kind == IN_PLACE) {
            terms[k].b = tap.row * p->w.source + tap.col;
            list_mask(p, j->masks + terms[k].mask, tap.row, tap.col);
        }
    }
    const int64_t copies = copied_taps(p, j->kind, down).count * across.count;
    const int64_t next = j->kind == IN_PLACE ? p->source_area : copies * j->pitch;
    for (int64_t k = 0, end = (block_channels(p, taps) - 1) * taps; k < end; k++)
        terms[k + taps] = (conv_term){terms[k].a + p->in_step, terms[k].b + next, terms[k].mask};
}

/* Unfolds each block of terms just before it is multiplied, so that it is still in cache. */
static void compute_phase(const dense_job *j, dense_task t, int64_t phase, real *unfolded,
                          conv_product product) {
    const conv_problem *p = j->p;
    const conv_taps down = conv_taps_of(p, &p->h, phase / p->w.phases);
    const conv_taps across = conv_taps_of(p, &p->w, phase % p->w.phases);
    const int64_t taps = down.count * across.count, depth = p->in_channels * taps;
    const int64_t block = pk_conv_block(depth);
    const real *weight = product.a;
    conv_run run = {.height = p->h.grid, .first = t.first, .count = t.count};
    int64_t image = 0;
    if (j->kind != COPY_PER_TAP) { /* the halo goes on below the image's last row */
        image = t.first / j->span, run.first %= j->span;
        run.height = INT64_MAX, run.count = round_up(t.count, LANES) + j->halo;
    }
    if (depth == 0) conv_gemm(product);
    for (int64_t k = 0, channel = -1; k < depth; k += block, product.accumulate = true) {
        product.depth = imin(block, depth - k);
        const int64_t channels = (k + product.depth - 1) / taps + 1 - k / taps;
        if (k / taps != channel || channels > run.channels) {
            channel = k / taps, run.channels = channels;
            run.planes = conv_source_plane(p, image, t.group * p->in_channels + channel);
            if (j->kind == IN_PLACE)
                product.b = run.planes + run.first, product.masks = j->masks + run.first / LANES;
            else
                conv_unfold(p, unfolded, j->pitch, run, copied_taps(p, j->kind, down), across);
        }
        product.a = weight + channel * p->in_step;
        product.terms = j->terms + phase * j->terms_per_phase + k % taps;
        conv_gemm(product);
    }
}

/* to[i] = from[i % phases][i / phases], where the rows of `from` lie `pitch` apart. */
VEC_INLINE void merge_phases(real *to, int64_t count, const real *from, int64_t phases,
                             int64_t pitch) {
#define ZIP_LANE(i) (i) / 2 + (i) % 2 * LANES
    if (phases > 2) {
        for (int64_t phase = 0; phase < phases; phase++)
            for (int64_t i = phase, q = 0; i < count; i += phases)
                to[i] = from[phase * pitch + q++];
        return;
    }
    for (int64_t i = 0; i < count; i += LANES, from += LANES >> (phases - 1)) {
        vec v = vec_load(from);
        if (phases == 2) v = VEC_SHUFFLE(v, vec_load(from + pitch), EACH_LANE(ZIP_LANE));
        vec_store_n(to + i, v, (int)imin(count - i, LANES));
    }
}

/* Copies the rows of one phase from `staged`, which is (channels, phases across, pixels). */
static void copy_out(const dense_job *j, dense_task t, int64_t row_phase, const real *staged) {
    const conv_problem *p = j->p;
    const int64_t area = p->h.grid * p->w.grid, phases = p->w.phases, pitch = j->pixels;
    struct {
        int64_t to;
        int from, count;
    } rows[MAX_VECTORS * LANES], *end = rows; /* the same in every channel */
    for (int64_t done = 0, n; done < t.count; done += n) {
        const int64_t image = (t.first + done) / area, pixel = (t.first + done) % area;
        const int64_t row = pixel / p->w.grid * p->h.phases + row_phase, col = pixel % p->w.grid;
        const bool flat = p->h.phases * phases == 1;
        n = imin(t.count - done, flat ? area - pixel : p->w.grid - col);
        if (row >= p->h.result) continue;
        end->to = image * conv_result_image(p) + row * p->w.result + col * phases;
        end->from = (int)done;
        end++->count = (int)(flat ? n : imin(n * phases, p->w.result - col * phases));
    }
    real *to = conv_result_plane(p, 0, t.group * p->out_channels + t.channel);
    for (int64_t c = 0; c < t.channels; c++, to += p->result_area, staged += phases * pitch)
        for (int i = 0; i < end - rows; i++)
            merge_phases(to + rows[i].to, rows[i].count, staged + rows[i].from, phases, pitch);
}

/* Prefetches what a task reads of the channels from `begin` to `end`. With channel 0 comes what it
 * writes. */
static void prefetch_task(const dense_job *j, plane_prefetcher *f, dense_task t, int64_t begin,
                          int64_t end) {
    const conv_problem *p = j->p;
    const int64_t area = p->h.grid * p->w.grid, images = ceil_div(t.first % area + t.count, area);
    const int64_t pixel = images > 1 ? 0 : t.first % area, count = images > 1 ? area : t.count;
    const int64_t row = pixel / p->w.grid, col = pixel % p->w.grid;
    const int64_t rows = ceil_div(pixel + count, p->w.grid) - row;
    const pk_conv_tile tile = {t.first / area, images, row * p->h.phases, rows * p->h.phases};
    planes source = conv_source_rows(p, tile, t.group * p->in_channels + begin, end - begin);
    planes result = conv_result_rows(p, tile, t.group * p->out_channels + t.channel, t.channels);
    /* The first row and the last are only partly in the tile. */
    const int64_t unused = rows * p->w.grid - count;
    source.data += col * p->w.step, source.length = imax(source.length - unused * p->w.step, 0);
    result.data += col * p->w.phases, result.length = imax(result.length - unused * p->w.phases, 0);
    prefetch_add(f, source, images, conv_source_image(p));
    if (begin == 0) prefetch_add(f, result, images, conv_result_image(p));
}

static void compute_task(void *context, int64_t index, int worker) {
    const dense_job *j = context;
    const conv_problem *p = j->p;
    const dense_task t = task_at(j, index);
    const int64_t filter = t.group * p->out_channels + t.channel, area = p->h.grid * p->w.grid;
    real *unfolded = (real *)(j->buffers.base + worker * j->buffers.bytes_each);
    real *staged = unfolded + j->unfolded_size;
    /* The next task most often runs on this thread. It prefetches its later blocks itself. */
    const int64_t early = block_channels(p, p->filter_area);
    plane_prefetcher upcoming;
    prefetch_begin(&upcoming, conv_work(p) / (double)j->tasks);
    if (early < p->in_channels) prefetch_task(j, &upcoming, t, early, p->in_channels);
    if (index + 1 < j->tasks) prefetch_task(j, &upcoming, task_at(j, index + 1), 0, early);
    conv_product product = {.a = p->weight +
                                 t.group * p->out_channels * p->in_channels * p->filter_area +
                                 t.channel * p->out_step,
                            .b = unfolded,
                            .rows = t.channels,
                            .a_row = p->out_step,
                            .c_row = p->w.phases * j->pixels,
                            .columns = j->columns,
                            .terms = j->terms,
                            .vectors = ceil_div(t.count, LANES),
                            .bias = p->bias ? p->bias + filter : NULL,
                            .upcoming = &upcoming};
    if (p->h.phases * p->w.phases == 1 && t.count % LANES == 0 &&
        t.first % area + t.count <= area) {
        product.c = conv_result_plane(p, t.first / area, filter) + t.first % area;
        product.c_row = area;
        compute_phase(j, t, 0, unfolded, product);
        return;
    }
    for (int64_t down = 0; down < p->h.phases; down++) {
        for (int64_t across = 0; across < p->w.phases; across++) {
            product.c = staged + across * j->pixels;
            compute_phase(j, t, down * p->w.phases + across, unfolded, product);
        }
        copy_out(j, t, down, staged);
    }
}

size_t conv_dense(const conv_problem *p, int max_threads, void *scratch, bool run) {
    const int64_t phases = p->h.phases * p->w.phases;
    int threads = conv_threads(p, max_threads);
    dense_job j = {.p = p, .terms_per_phase = block_copies(p, COPY_PER_TAP)};
    choose_tiles(&j, threads);
    threads = (int)imin(threads, j.tasks);
    j.unfolded_size = j.kind == IN_PLACE ? 0 : block_copies(p, j.kind) * j.pitch;
    const bool stages = phases > 1 || j.span % LANES || j.span != p->result_area;
    const int64_t rows = conv_most_rows(p->out_channels, j.parts) * p->w.phases;
    const int64_t size = j.unfolded_size + (stages ? rows * j.pixels + LANES : 0);
    scratch_allocator s = {scratch, 0};
    j.buffers = conv_alloc_threads(&s, threads, (size_t)size * sizeof(real));
    j.terms = scratch_alloc(&s, phases * j.terms_per_phase, sizeof(conv_term));
    if (j.kind == IN_PLACE)
        j.masks = scratch_alloc(&s, p->filter_area * ceil_div(j.span, LANES), sizeof(uint16_t));
    if (!run) return s.used;
    for (int v = 0; v < MAX_VECTORS; v++) j.columns[v] = (conv_column){v * LANES, v * LANES};
    for (int64_t phase = 0; phase < phases; phase++) list_terms(&j, phase);
    pk_parallel(threads, j.tasks, compute_task, &j);
    return s.used;
}
