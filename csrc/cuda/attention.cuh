/* What the kernels of attention.cu share: their arguments, a block's place, and its weights. */
#ifndef PK_ATTENTION_CUH
#define PK_ATTENTION_CUH

#include "dropout.h"
#include "elementary.h"
#include "reductions.cuh"
#include "gemm.cuh"

constexpr int SIZE = ATTENTION_TILE, N = SIZE / SIDE;
typedef Tile<N> Square;

/* (batch, time, heads * dim). Each of its heads serves `group` heads of the queries. */
struct Sequence {
    pk_floats data;
    Index batch_stride, time_stride, length, dim, group;
    double scale; /* multiplies each element that is read: the scale of the scores for q, else 1 */
};

/* (batch, heads, queries, keys), or no data */
template <class Data> struct Pairs {
    Data data;
    Index strides[4];
};

struct Attention {
    Sequence q, k, v;
    real *stats;
    Pairs<const unsigned char *> mask;
    Pairs<pk_floats> bias;
    const Index *key;
    Index heads, causal, stream;
    double p;
};

/* Zero for a query that sees no key. */
DEVICE real inverse(real sum) {
    return sum == 0 ? 0 : 1 / sum;
}

struct Range {
    Index begin, end;
};

/* Which of a thread's pairs in a tile are seen: those for which sees(row, column). The loop stays
 * rolled, since sixteen copies of the test at each use take long to compile. */
struct Visible {
    unsigned bits = 0;

    template <class Sees> DEVICE explicit Visible(Sees sees) {
        _Pragma("unroll 1") for (int pair = 0; pair < N * N; pair++) bits |=
            (unsigned)sees(Square::row(pair / N), Square::column(pair % N)) << pair;
    }

    DEVICE bool operator()(int i, int j) const { return bits >> (i * N + j) & 1; }
};

/* A block has one head of `own`, SIZE of its times from `first`, and SIZE of the result's columns
 * from `first_column`. */
struct Head {
    const Attention &a;
    Index first_column, first, batch;
    Index head; /* of the queries */
    Index row;  /* of its query 0, in (batch, heads, queries) */
    pk_dropout dropout = {};

    DEVICE Head(const Attention &attention, const Sequence &own, Index column_tiles)
        : a(attention) {
        batch = blockIdx.x;
        first_column = pop_index(batch, column_tiles) * SIZE;
        first = pop_index(batch, ceil_div(own.length, SIZE)) * SIZE;
        row = batch * own.group * a.q.length;
        head = pop_index(batch, a.heads / own.group) * own.group;
        if (a.key) dropout = pk_dropout_prepare(a.key[0], a.key[1], a.stream, a.p);
    }

    DEVICE void next_in_group() { head++, row += a.q.length; }

    DEVICE pk_floats at(const Sequence &s, Index time) const {
        const Index own_head = (unsigned)head / (unsigned)s.group;
        return pk_floats_from(s.data,
                              batch * s.batch_stride + time * s.time_stride + own_head * s.dim);
    }

    template <class Data>
    DEVICE Index offset(const Pairs<Data> &pairs, Index query, Index key) const {
        const Index *s = pairs.strides;
        return batch * s[0] + head * s[1] + query * s[2] + key * s[3];
    }

    DEVICE bool has_bias() const { return a.bias.data.data; }

    DEVICE real bias(Index query, Index key) const {
        return pk_get(a.bias.data, offset(a.bias, query, key));
    }

    DEVICE bool sees(Index query, Index key) const {
        if (query >= a.q.length || key >= a.k.length) return false;
        if (a.causal && key > query + a.k.length - a.q.length) return false;
        if (has_bias() && bias(query, key) == -PK_INF) return false;
        return !a.mask.data || a.mask.data[offset(a.mask, query, key)];
    }

    /* The keys outside it, such as the empty part of a cache, are hidden from all of the block's
     * queries. */
    DEVICE Range seen_keys() const {
        const Index last_query = imin(first + SIZE, a.q.length) - 1;
        const Index limit = a.k.length - (a.causal ? a.q.length - 1 - last_query : 0);
        if (!a.mask.data && !has_bias()) return {0, limit};
        /* If the queries share their mask, the last sees all that the others do. */
        const Index first_query = a.mask.strides[2] || a.bias.strides[2] ? first : last_query;
        Range seen = {limit, 0};
        for (Index key = threadIdx.x; key < limit; key += THREADS) {
            Index query = last_query;
            while (query >= first_query && !sees(query, key)) query--;
            if (query >= first_query) seen = {imin(seen.begin, key), key + 1};
        }
        return {block_reduce<Min<Index>>(seen.begin), block_reduce<Max<Index>>(seen.end)};
    }

    /* Of the block's queries against SIZE keys from `start`. */
    DEVICE Visible visible_keys(Index start) const {
        return Visible([&](int query, int key) { return sees(first + query, start + key); });
    }

    DEVICE real score(real dot, Index query, Index key) const {
        return has_bias() ? dot + bias(query, key) : dot;
    }

    DEVICE real dropped(real x, Index query, Index key) const {
        Index i = (row + query) * a.k.length + key;
        return a.key ? x * pk_dropout_factor(dropout, (unsigned)i, (unsigned)(i >> 32)) : x;
    }

    DEVICE real probability(real dot, Index query, Index key) const {
        const real *stats = a.stats + 2 * (row + query);
        return pk_exp(score(dot, query, key) - stats[0]) * stats[1];
    }

    DEVICE void store_stats(Index query, real max, real inv_sum) const {
        a.stats[2 * (row + query)] = max + 0, a.stats[2 * (row + query) + 1] = inv_sum;
    }

    /* The dot products of the block's own times in x with SIZE times of y. */
    DEVICE Square dots(const Sequence &x, const Sequence &y, Index start) const {
        Square tile;
        block_gemm(tile, Strided{at(x, first), x.length - first, x.time_stride, 1, (real)x.scale},
                   Strided{at(y, start), y.length - start, y.time_stride, 1, (real)y.scale}, x.dim);
        return tile;
    }

    /* Adding 0 turns -0 into +0, as on the CPU. */
    DEVICE void store(const Sequence &s, const Square &tile, real scale = 1) const {
        tile.each([&](int time, int column, int i, int j) {
            if (first + time < s.length && first_column + column < s.dim)
                pk_set(at(s, first + time), first_column + column, tile.at[i][j] * scale + 0);
        });
    }
};

/* A tile of weights in shared memory. -0 marks a masked pair: its terms are skipped,
 * since zero times a NaN would be NaN. */
struct Weights {
    real at[SIZE][SIZE + 1];

    /* weight(row, column, i, j) is asked only of pairs that are visible. */
    template <class Weight> DEVICE void set(Visible visible, Weight weight) {
        __syncthreads();
        Square::each([&](int row, int column, int i, int j) {
            at[row][column] = visible(i, j) ? weight(row, column, i, j) + PK_R(0) : -PK_R(0);
        });
        __syncthreads();
    }

    /* Thread t carries the sum of row t. */
    DEVICE void add_row(real &sum) const {
        if (threadIdx.x >= SIZE) return;
        for (int column = 0; column < SIZE; column++) sum += at[threadIdx.x][column];
    }

    /* The same for the products of the weights and `factors`, by fused multiply-adds. The factors
     * pass through a panel, KC columns at a time, as a second tile would not fit shared memory. */
    DEVICE void add_row_products(real &sum, const Square &factors, Visible visible) const {
        Panel<N> &panel = *shared_panels<N>();
        for (int start = 0; start < SIZE; start += KC) {
            __syncthreads();
            factors.each([&](int row, int column, int i, int j) {
                if (column >= start && column < start + KC)
                    panel.at[column - start][row] = visible(i, j) ? factors.at[i][j] : 0;
            });
            __syncthreads();
            for (int k = 0; threadIdx.x < SIZE && k < KC; k++)
                sum = pk_fma(at[threadIdx.x][start + k], panel.at[k][threadIdx.x], sum);
        }
    }

    /* sums += weights @ the block's columns of s, over SIZE times from `start`. */
    DEVICE void apply(Square &sums, const Head &h, const Sequence &s, Index start) const {
        const Strided values = {pk_floats_from(h.at(s, start), h.first_column),
                                s.dim - h.first_column, 1, s.time_stride, (real)s.scale};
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

#endif
