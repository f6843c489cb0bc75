/* Fused attention. Scores exist only as tiles of 64 x 64, in registers and shared memory.
 *
 * A query's sums run over its keys one by one, in order, skipping those that it does not see, and
 * its maximum is found in a sweep of its own rather than online. So its bits do not depend on
 * padding, packing or chunking. stats holds each query's maximum and its sum of exponentials. */
#include "dropout.h"
#include "elementary.h"
#include "folds.cuh"
#include "tiles.cuh"

constexpr int N = 4, SIZE = Tile<N>::SIZE;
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
 * from `slab`. */
struct Head {
    const Attention &a;
    Index slab, first, head, batch;
    Index row; /* of its query 0, in (batch, heads, queries) */
    pk_dropout dropout = {};

    DEVICE Head(const Attention &attention, Index length, Index slabs) : a(attention) {
        batch = blockIdx.x;
        slab = peel(batch, slabs) * SIZE;
        first = peel(batch, ceil_div(length, SIZE)) * SIZE;
        row = batch * a.q.length;
        head = peel(batch, a.heads);
        if (a.key) dropout = pk_dropout_prepare(a.key[0], a.key[1], a.stream, a.p);
    }

    DEVICE real *at(const Sequence &s, Index time) const {
        return s.data + batch * s.batch_stride + time * s.time_stride + head * s.dim;
    }

    /* Keys from here on are hidden from all of the block's queries. */
    DEVICE Index key_limit() const {
        return a.causal ? lesser(a.k.length, first + SIZE + a.k.length - a.q.length) : a.k.length;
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
        multiply(tile, Strided{at(x, first), x.length - first, x.time_stride, 1},
                 Strided{at(y, start), y.length - start, y.time_stride, 1}, x.dim);
        return tile;
    }

    DEVICE void store(const Sequence &s, const Square &tile) const {
        tile.each([&](int time, int column, int i, int j) {
            if (first + time < s.length && slab + column < s.dim)
                at(s, first + time)[slab + column] = tile.at[i][j];
        });
    }
};

/* A tile of weights in shared memory. -0 marks a pair that is not seen: its terms are skipped,
 * since zero times a NaN would be NaN. */
struct Weights {
    real at[SIZE][SIZE + 1];

    /* weight(row, column, i, j) is asked only of pairs for which seen(row, column). */
    template <class Seen, class Weight> DEVICE void set(Seen seen, Weight weight) {
        __syncthreads();
        Square::each([&](int row, int column, int i, int j) {
            at[row][column] = seen(row, column) ? weight(row, column, i, j) + PK_R(0) : -PK_R(0);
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
        const Strided values = {h.at(s, start) + h.slab, s.dim - h.slab, 1, s.time_stride};
        const int times = lesser(s.length - start, SIZE);
        Panel<N> &panel = *shared_panels<N>();
        Share<N> share(false);
        for (int time = 0; time < times; time += DEPTH) {
            share.fetch(values, time, times, 0);
            __syncthreads();
            share.store(panel);
            __syncthreads();
            PK_UNROLL
            for (int k = 0; k < DEPTH; k++) {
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
                              Index slabs) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real totals[SIZE];
    const Head h(a, a.q.length, slabs);
    const real scale = a.scale;

    real most[N] = {-PK_INF, -PK_INF, -PK_INF, -PK_INF};
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        const Square dots = h.dots(a.q, a.k, start);
        dots.each([&](int query, int key, int i, int j) {
            if (h.sees(h.first + query, start + key))
                most[i] = Max<real>::join(most[i], dots.at[i][j] * scale);
        });
    }
    PK_UNROLL
    for (int i = 0; i < N; i++) most[i] = warp_fold<Max<real>>(most[i], SIDE);

    Square sums;
    real total = 0;
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        Square terms = h.dots(a.q, a.k, start);
        auto seen = [&](int query, int key) { return h.sees(h.first + query, start + key); };
        weights.set(seen, [&](int, int, int i, int j) {
            return terms.at[i][j] = pk_exp(terms.at[i][j] * scale - most[i]);
        });
        weights.add_row(total);
        if (a.key) {
            weights.set(seen, [&](int query, int key, int i, int j) {
                return h.dropped(terms.at[i][j], h.first + query, start + key);
            });
        }
        weights.apply(sums, h, a.v, start);
    }

    if (threadIdx.x < SIZE) totals[threadIdx.x] = total;
    __syncthreads();
    sums.each([&](int query, int column, int i, int j) {
        if (totals[query] != 0) sums.at[i][j] /= totals[query]; /* else it sees no key */
        if (h.slab + column == 0 && h.first + query < a.q.length) {
            real *stats = a.stats + 2 * (h.row + h.first + query);
            stats[0] = most[i];
            stats[1] = totals[query];
        }
    });
    h.store(out, sums);
}

/* Also leaves in `means` each query's mean, under its probabilities, of the slopes g . v. */
TILED_KERNEL attention_query_grad_kernel(const Status *status, BY_VALUE Attention a,
                                         BY_VALUE Sequence g, BY_VALUE Sequence dq, real *means,
                                         Index slabs) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real own_means[SIZE];
    const Head h(a, a.q.length, slabs);

    /* The weights become weight(probability, slope, query), for the keys from `start`. */
    auto weigh = [&](Index start, auto weight) {
        const Square dots = h.dots(a.q, a.k, start), slopes = h.dots(g, a.v, start);
        weights.set([&](int query, int key) { return h.sees(h.first + query, start + key); },
                    [&](int query, int key, int i, int j) {
                        return weight(h.probability(dots.at[i][j], h.first + query),
                                      h.dropped(slopes.at[i][j], h.first + query, start + key),
                                      query);
                    });
    };

    real mean = 0;
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        weigh(start, [](real p, real slope, int) { return p * slope; });
        weights.add_row(mean);
    }
    if (threadIdx.x < SIZE) {
        own_means[threadIdx.x] = mean;
        Index query = h.first + threadIdx.x;
        if (h.slab == 0 && query < a.q.length) means[h.row + query] = mean;
    }

    Square sums;
    for (Index start = 0; start < h.key_limit(); start += SIZE) {
        weigh(start, [&](real p, real slope, int query) {
            return p * (slope - own_means[query]) * (real)a.scale;
        });
        weights.apply(sums, h, a.k, start);
    }
    h.store(dq, sums);
}

TILED_KERNEL attention_key_grad_kernel(const Status *status, BY_VALUE Attention a,
                                       BY_VALUE Sequence g, BY_VALUE Sequence dk,
                                       BY_VALUE Sequence dv, const real *means, Index slabs) {
    if (status->fault) return;
    __shared__ Weights weights;
    const Head h(a, a.k.length, slabs);
    const Index earliest = a.causal ? h.first - (a.k.length - a.q.length) : 0;

    Square of_k, of_v;
    for (Index start = earliest > 0 ? earliest : 0; start < a.q.length; start += SIZE) {
        auto seen = [&](int key, int query) { return h.sees(start + query, h.first + key); };
        Square p = h.dots(a.k, a.q, start);
        weights.set(seen, [&](int key, int query, int i, int j) {
            p.at[i][j] = h.probability(p.at[i][j], start + query);
            return h.dropped(p.at[i][j], start + query, h.first + key);
        });
        weights.apply(of_v, h, g, start);

        const Square slopes = h.dots(a.v, g, start);
        weights.set(seen, [&](int key, int query, int i, int j) {
            real slope = h.dropped(slopes.at[i][j], start + query, h.first + key);
            return p.at[i][j] * (slope - means[h.row + start + query]) * (real)a.scale;
        });
        weights.apply(of_k, h, a.q, start);
    }
    h.store(dk, of_k);
    h.store(dv, of_v);
}
