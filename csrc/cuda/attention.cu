/* Attention's softmax and its gradient, and all of attention for one query. See attention.cuh. */
#include "attention.cuh"
#include "elementary.h"

constexpr int SPAN = WARP * QUAD; /* the keys that a warp takes at once */

/* Zero for a query that sees no key. */
DEVICE real inverse(real sum) {
    return sum == 0 ? 0 : 1 / sum;
}

DEVICE void store_stats(real *stats, real max, real sum) {
    stats[0] = max + 0, stats[1] = inverse(sum);
}

/* Dropout along one query's keys. */
struct Dropout {
    bool active;
    Index first;
    pk_dropout dropout = {};

    DEVICE Dropout(const Head &h, Index query)
        : active(h.a.key), first((h.row + query) * h.a.keys) {
        if (active) dropout = pk_dropout_prepare(h.a.key[0], h.a.key[1], h.a.stream, h.a.p);
    }

    DEVICE real operator()(real x, Index key) const {
        const Index i = first + key;
        return active ? x * pk_dropout_factor(dropout, (unsigned)i, (unsigned)(i >> 32)) : x;
    }

    /* Hidden pairs keep their mark. */
    DEVICE Quad operator()(Quad x, Index key) const {
        if (!active) return x;
        PK_UNROLL
        for (int j = 0; j < QUAD; j++)
            x.at[j] = mark(!is_hidden(x.at[j]), (*this)(x.at[j], key + j));
        return x;
    }
};

/* Which of a quad's keys a query sees. It adds their bias to the scores. */
struct Visible {
    unsigned bits = 0;

    DEVICE Visible(const Query &query, Index key, Quad &scores) {
        if (query.a.has_mask_or_bias()) {
            PK_UNROLL
            for (int j = 0; j < QUAD; j++) bits |= query.sees(key + j, scores.at[j]) << j;
        } else {
            bits = (1u << imin(imax(query.keys - key, 0), QUAD)) - 1;
        }
    }

    DEVICE bool operator[](int j) const { return bits >> j & 1; }
};

/* A warp's row of a slice's scores. A block's WARPS rows lie in one tile of queries, so all its
 * warps go over the same keys. */
struct ScoreRow {
    Index head, query, offset;
    bool exists;
    TileLine keys;

    DEVICE ScoreRow(const Attention &a, const Slice &slice) {
        Index own_head = blockIdx.x;
        const Index top = pop_index(own_head, ceil_div(slice.queries, WARPS)) * WARPS;
        const Index row = imin(top + warp_id(), slice.queries - 1);
        head = slice.first_head + own_head, query = slice.first_query + row;
        offset = slice.row_offset(own_head, row), exists = top + warp_id() < slice.queries;
        keys = {slice.seen_by(own_head, top / slice.tile), 1, slice.key_tiles, slice.tile, a.keys};
    }

    DEVICE Quad load(const real *scores, Index key) const {
        return vector_at<real, QUAD>(scores + offset + key);
    }

    DEVICE void store(real *scores, Index key, const Quad &quad) const {
        store_vector(scores + offset + key, quad);
    }

    /* visit(key) with the first key of each of this thread's quads. */
    template <class Visit> DEVICE void each_quad(Visit visit) const {
        keys.each_run([&](Index begin, Index end) {
            for (Index key = begin + lane_id() * QUAD; exists && key < end; key += SPAN) visit(key);
        });
    }

    /* The row's sum in the order of the keys, where terms(key) gives a quad's Terms. All threads
     * compute the terms. One warp then adds them, with a row in each of its first lanes. */
    template <class Terms, class Compute> DEVICE real sum_in_order(Compute terms) const {
        __shared__ Terms staged[WARPS][WARP + 1]; /* the padding avoids bank conflicts */
        __shared__ real sums[WARPS];
        real sum = 0;
        keys.each_run([&](Index begin, Index end) {
            for (Index start = begin; start < end; start += SPAN) {
                const int quads = ceil_div(imin(end - start, SPAN), QUAD);
                Terms own = {};
                if (exists && lane_id() < quads) own = terms(start + lane_id() * QUAD);
                __syncthreads();
                staged[warp_id()][lane_id()] = own;
                __syncthreads();
                if (threadIdx.x < WARPS)
                    for (int i = 0; i < quads; i++) sum = staged[threadIdx.x][i].added_to(sum);
            }
        });
        if (threadIdx.x < WARPS) sums[threadIdx.x] = sum;
        __syncthreads();
        return sums[warp_id()];
    }
};

struct Addends {
    Quad x;

    DEVICE real added_to(real sum) const {
        PK_UNROLL
        for (int j = 0; j < QUAD; j++) sum += x.at[j];
        return sum;
    }
};

struct Products {
    Quad x, y;

    DEVICE real added_to(real sum) const {
        PK_UNROLL
        for (int j = 0; j < QUAD; j++) sum = pk_fma(x.at[j], y.at[j], sum);
        return sum;
    }
};

/* The scores become the weights of the values: exp(score - max), after dropout. */
KERNEL attention_softmax_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Slice slice,
                                real *scores) {
    if (status->fault) return;
    const ScoreRow row(a, slice);
    const Head h(a, row.head);
    const Query query(h, row.query);

    real max = -PK_INF;
    row.each_quad([&](Index key) {
        Quad dots = row.load(scores, key);
        const Visible seen(query, key, dots);
        PK_UNROLL
        for (int j = 0; j < QUAD; j++)
            if (seen[j]) max = MaxNumber::combine(max, dots.at[j]);
    });
    max = warp_reduce<MaxNumber>(max);

    const Dropout dropped(h, row.query);
    const real sum = row.sum_in_order<Addends>([&](Index key) {
        Quad terms = row.load(scores, key);
        const Visible seen(query, key, terms);
        PK_UNROLL
        for (int j = 0; j < QUAD; j++) terms.at[j] = mark(seen[j], pk_exp(terms.at[j] - max));
        row.store(scores, key, dropped(terms, key));
        return Addends{terms};
    });
    if (row.exists && lane_id() == 0) store_stats(h.stats(row.query), max, sum);
}

/* The scores become the probabilities after dropout. `grads` has the gradients of those, g . v,
 * and they become the gradients of the scores. */
KERNEL attention_softmax_grad_kernel(const Status *status, BY_VALUE Attention a,
                                     BY_VALUE Slice slice, real *scores, real *grads,
                                     BY_VALUE Pairs<real *> dbias) {
    if (status->fault) return;
    const ScoreRow row(a, slice);
    const Head h(a, row.head);
    const Query query(h, row.query);
    const Dropout dropped(h, row.query);
    const real max = h.stats(row.query)[0], inv_sum = h.stats(row.query)[1];

    /* The barriers of the sum put these zeros before the gradients of the tiles that are seen. */
    real *own_dbias = dbias.data + h.offset(dbias, row.query);
    if (dbias.data && row.exists)
        for (Index key = lane_id(); key < a.keys; key += WARP)
            own_dbias[key * dbias.strides[3]] = 0;

    const real mean = row.sum_in_order<Products>([&](Index key) {
        Quad p = row.load(scores, key), dp = row.load(grads, key);
        const Visible seen(query, key, p);
        PK_UNROLL
        for (int j = 0; j < QUAD; j++) {
            p.at[j] = mark(seen[j], pk_exp(p.at[j] - max) * inv_sum);
            dp.at[j] = mark(seen[j], dp.at[j]);
        }
        dp = dropped(dp, key);
        row.store(scores, key, p);
        if (dropped.active) row.store(grads, key, dp);
        return Products{p, dp};
    });

    row.each_quad([&](Index key) {
        Quad p = row.load(scores, key), dp = row.load(grads, key);
        PK_UNROLL
        for (int j = 0; j < QUAD; j++)
            dp.at[j] = mark(!is_hidden(p.at[j]), p.at[j] * (dp.at[j] - mean));
        row.store(grads, key, dp);
        if (dropped.active) row.store(scores, key, dropped(p, key));
        if (!dbias.data) return;
        PK_UNROLL
        for (int j = 0; j < QUAD; j++)
            if (!is_hidden(dp.at[j])) own_dbias[(key + j) * dbias.strides[3]] = dp.at[j];
    });
}

/* The same arithmetic in one grid where there is a single query, as when sampling a token. A block
 * has a head. A thread has a key while the weights are computed, and then a column of v. */
KERNEL attention_one_query_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Slice slice,
                                  real *scores, BY_VALUE Sequence q, BY_VALUE Sequence k,
                                  BY_VALUE Sequence v, BY_VALUE Sequence out) {
    if (status->fault) return;
    __shared__ real terms[THREADS], weights[THREADS];
    const Head h(a, slice.first_head + blockIdx.x);
    const Query query(h, 0);
    scores += slice.row_offset(blockIdx.x, 0);

    /* The keys outside the range, such as the empty part of a cache, are all hidden. */
    real max = -PK_INF;
    Index begin = a.keys, end = 0;
    for (Index key = threadIdx.x; key < a.keys; key += THREADS) {
        if (!query.sees(key)) continue;
        const pk_floats x = h.at(q, 0), y = h.at(k, key);
        real score = 0;
        for (Index d = 0; d < q.dim; d++)
            score = pk_fma(pk_get(x, d) * (real)q.scale, pk_get(y, d), score);
        query.sees(key, score);
        max = MaxNumber::combine(max, scores[key] = score);
        begin = imin(begin, key), end = key + 1;
    }
    max = block_reduce<MaxNumber>(max);
    begin = block_reduce<Min<Index>>(begin), end = block_reduce<Max<Index>>(end);

    const Dropout dropped(h, 0);
    for (Index left = 0; left < imax(v.dim, 1); left += THREADS) {
        const Index column = left + threadIdx.x;
        real sum = 0, total = 0;
        for (Index start = begin; start < end; start += THREADS) {
            const Index key = start + threadIdx.x;
            const bool seen = query.sees(key);
            const real term = seen ? pk_exp(scores[key] - max) : 0;
            __syncthreads();
            terms[threadIdx.x] = term;
            weights[threadIdx.x] = mark(seen, dropped(term, key));
            __syncthreads();
            const int count = imin(end - start, THREADS);
            if (column >= imax(v.dim, 1)) continue;
            for (int i = 0; i < count; i++) total += terms[i];
            if (column >= v.dim) continue;
            /* A hidden key's value is loaded too, so that no load waits for a branch. */
            const pk_floats values = pk_floats_from(h.at(v, start), column);
            for (int i = 0; i < count; i++) {
                const real next = pk_fma(weights[i], pk_get(values, i * v.time_stride), sum);
                sum = is_hidden(weights[i]) ? sum : next;
            }
        }
        if (column < v.dim) pk_set(h.at(out, 0), column, sum * inverse(total) + 0);
        if (column == 0) store_stats(h.stats(0), max, total);
    }
}
