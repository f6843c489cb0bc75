/* Fused attention. Scores exist only as tiles of 64 x 64, in registers and shared memory.
 *
 * A query's sums run over its keys one by one, in order, skipping those that it does not see, and
 * its maximum is found in a pass of its own rather than online. So its bits do not depend on
 * padding, packing or chunking. stats holds each query's maximum and its sum of exponentials. */
#include "dropout.h"
#include "elementary.h"
#include "reductions.cuh"
#include "gemm.cuh"

constexpr int SIZE = ATTENTION_TILE, N = SIZE / SIDE;
typedef Tile<N> Square;

/* (batch, time, heads * dim) */
struct Sequence {
    real *data;
    Index batch_stride, time_stride, length, dim;
};

struct Attention {
    Sequence q, k, v;
    real *stats;
    const unsigned char *mask;
    Index mask_strides[4];
    const Index *key;
    Index heads, causal, stream;
    double p, scale;
};

/* A block has one head, SIZE of its queries or keys from `first`, and SIZE of the result's columns
 * from `first_column`. */
struct Head {
    const Attention &a;
    Index first_column, first, head, batch;
    Index row; /* of its query 0, in (batch, heads, queries) */
    pk_dropout dropout = {};

    DEVICE Head(const Attention &attention, Index length, Index column_tiles) : a(attention) {
        batch = blockIdx.x;
        first_column = pop_index(batch, column_tiles) * SIZE;
        first = pop_index(batch, ceil_div(length, SIZE)) * SIZE;
        row = batch * a.q.length;
        head = pop_index(batch, a.heads);
        if (a.key) dropout = pk_dropout_prepare(a.key[0], a.key[1], a.stream, a.p);
    }

    DEVICE real *at(const Sequence &s, Index time) const {
        return s.data + batch * s.batch_stride + time * s.time_stride + head * s.dim;
    }

    /* Keys from here on are hidden from all of the block's queries. */
    DEVICE Index key_limit() const {
        return a.causal ? imin(a.k.length, first + SIZE + a.k.length - a.q.length) : a.k.length;
    }

    DEVICE bool sees(Index query, Index key) const {
        if (query >= a.q.length || key >= a.k.length) return false;
        if (a.causal && key > query + a.k.length - a.q.length) return false;
        const Index *s = a.mask_strides;
        return !a.mask || a.mask[batch * s[0] + head * s[1] + query * s[2] + key * s[3]];
    }

    DEVICE real dropped(real x, Index query, Index key) const {
        Index i = (row + query) * a.k.length + key;
        return a.key ? x * pk_dropout_factor(dropout, (unsigned)i, (unsigned)(i >> 32)) : x;
    }

    DEVICE real probability(real dot, Index query) const {
        const real *stats = a.stats + 2 * (row + query);
        return pk_exp(dot * (real)a.scale - stats[0]) / stats[1];
    }

    /* The dot products of the block's own times in x with SIZE times of y. */
    DEVICE Square dots(const Sequence &x, const Sequence &y, Index start) const {
        Square tile;
        block_gemm(tile, Strided{at(x, first), x.length - first, x.time_stride, 1},
                   Strided{at(y, start), y.length - start, y.time_stride, 1}, x.dim);
        return tile;
    }

    DEVICE void store(const Sequence &s, const Square &tile) const {
        tile.each([&](int time, int column, int i, int j) {
            if (first + time < s.length && first_column + column < s.dim)
                at(s, first + time)[first_column + column] = tile.at[i][j];
        });
    }
};

/* A tile of weights in shared memory. -0 marks a masked pair: its terms are skipped,
 * since zero times a NaN would be NaN. */
struct Weights {
    real at[SIZE][SIZE + 1];

    /* weight(row, column, i, j) is asked only of pairs for which visible(row, column). */
    template <class Visible, class Weight> DEVICE void set(Visible visible, Weight weight) {
        __syncthreads();
        Square::each([&](int row, int column, int i, int j) {
            at[row][column] = visible(row, column) ? weight(row, column, i, j) + PK_R(0) : -PK_R(0);
        });
        __syncthreads();
    }

    /* Thread t carries the sum of row t. */
    DEVICE void add_row(real &sum) const {
        if (threadIdx.x >= SIZE) return;
        for (int column = 0; column < SIZE; column++) sum += at[threadIdx.x][column];
    }

    /* sums += weights @ the block's columns of s, over SIZE times from `start`. */
    DEVICE void apply(Square &sums, const Head &h, const Sequence &s, Index start) const {
        const Strided values = {h.at(s, start) + h.first_column, s.dim - h.first_column, 1,
                                s.time_stride};
        const int times = imin(s.length - start, SIZE);
        Panel<N> &panel = *shared_panels<N>();
        PanelLoader<N> loader(false);
        for (int time = 0; time < times; time += KC) {
            loader.fetch(values, time, times, 0);
            __syncthreads();
            loader.store(panel);
            __syncthreads();
            PK_UNROLL
            for (int k = 0; k < KC; k++) {
                sums.each([&](int row, int column, int i, int j) {
                    real weight = at[row][time + k];
                    if (pk_to_bits(weight) != PK_SIGN)
                        sums.at[i][j] = pk_fma(weight, panel.at[k][column], sums.at[i][j]);
                });
            }
        }
    }
};

TILED_KERNEL attention_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Sequence out,
                              Index column_tiles) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real totals[SIZE];
    const Head h(a, a.q.length, column_tiles);
    const real scale = a.scale;

    real row_max[N] = {-PK_INF, -PK_INF, -PK_INF, -PK_INF};
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        const Square dots = h.dots(a.q, a.k, start);
        dots.each([&](int query, int key, int i, int j) {
            if (h.sees(h.first + query, start + key))
                row_max[i] = Max<real>::combine(row_max[i], dots.at[i][j] * scale);
        });
    }
    PK_UNROLL
    for (int i = 0; i < N; i++) row_max[i] = warp_reduce<Max<real>>(row_max[i], SIDE);

    Square sums;
    real total = 0;
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        Square terms = h.dots(a.q, a.k, start);
        auto visible = [&](int query, int key) { return h.sees(h.first + query, start + key); };
        weights.set(visible, [&](int, int, int i, int j) {
            return terms.at[i][j] = pk_exp(terms.at[i][j] * scale - row_max[i]);
        });
        weights.add_row(total);
        if (a.key) {
            weights.set(visible, [&](int query, int key, int i, int j) {
                return h.dropped(terms.at[i][j], h.first + query, start + key);
            });
        }
        weights.apply(sums, h, a.v, start);
    }

    if (threadIdx.x < SIZE) totals[threadIdx.x] = total;
    __syncthreads();
    sums.each([&](int query, int column, int i, int j) {
        if (totals[query] != 0) sums.at[i][j] /= totals[query]; /* else it sees no key */
        if (h.first_column + column == 0 && h.first + query < a.q.length) {
            real *stats = a.stats + 2 * (h.row + h.first + query);
            stats[0] = row_max[i];
            stats[1] = totals[query];
        }
    });
    h.store(out, sums);
}

/* Also leaves in `means` each query's mean, under its probabilities, of the gradients g . v. */
TILED_KERNEL attention_query_grad_kernel(const Status *status, BY_VALUE Attention a,
                                         BY_VALUE Sequence g, BY_VALUE Sequence dq, real *means,
                                         Index column_tiles) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real own_means[SIZE];
    const Head h(a, a.q.length, column_tiles);

    /* The weights become weight(probability, dweight, query), for the keys from `start`. */
    auto weigh = [&](Index start, auto weight) {
        const Square dots = h.dots(a.q, a.k, start), dweights = h.dots(g, a.v, start);
        weights.set([&](int query, int key) { return h.sees(h.first + query, start + key); },
                    [&](int query, int key, int i, int j) {
                        return weight(h.probability(dots.at[i][j], h.first + query),
                                      h.dropped(dweights.at[i][j], h.first + query, start + key),
                                      query);
                    });
    };

    real mean = 0;
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        weigh(start, [](real p, real dweight, int) { return p * dweight; });
        weights.add_row(mean);
    }
    if (threadIdx.x < SIZE) {
        own_means[threadIdx.x] = mean;
        Index query = h.first + threadIdx.x;
        if (h.first_column == 0 && query < a.q.length) means[h.row + query] = mean;
    }

    Square sums;
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        weigh(start, [&](real p, real dweight, int query) {
            return p * (dweight - own_means[query]) * (real)a.scale;
        });
        weights.apply(sums, h, a.k, start);
    }
    h.store(dq, sums);
}

TILED_KERNEL attention_key_grad_kernel(const Status *status, BY_VALUE Attention a,
                                       BY_VALUE Sequence g, BY_VALUE Sequence dk,
                                       BY_VALUE Sequence dv, const real *means,
                                       Index column_tiles) {
    if (status->fault) return;
    __shared__ Weights weights;
    const Head h(a, a.k.length, column_tiles);
    const Index earliest = a.causal ? h.first - (a.k.length - a.q.length) : 0;

    Square dk_sums, dv_sums;
    for (Index start = imax(earliest, 0); start < a.q.length; start += SIZE) {
        auto visible = [&](int key, int query) { return h.sees(start + query, h.first + key); };
        Square p = h.dots(a.k, a.q, start);
        weights.set(visible, [&](int key, int query, int i, int j) {
            p.at[i][j] = h.probability(p.at[i][j], start + query);
            return h.dropped(p.at[i][j], start + query, h.first + key);
        });
        weights.apply(dv_sums, h, g, start);

        const Square dweights = h.dots(a.v, g, start);
        weights.set(visible, [&](int key, int query, int i, int j) {
            real dweight = h.dropped(dweights.at[i][j], start + query, h.first + key);
            return p.at[i][j] * (dweight - means[h.row + start + query]) * (real)a.scale;
        });
        weights.apply(dk_sums, h, a.q, start);
    }
    h.store(dk, dk_sums);
    h.store(dv, dv_sums);
}
