/* Fused attention. Scores exist only as tiles of 64 x 64, in registers and shared memory.
 *
 * A query's sums run over its keys one by one, in order, skipping those that it does not see, and
 * its maximum is found in a pass of its own rather than online. So its bits do not depend on
 * padding, packing or chunking. stats holds each query's maximum and its sum of exponentials. */
#include "attention.cuh"

TILED_KERNEL attention_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Sequence out,
                              Index column_tiles) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real totals[SIZE];
    const Head h(a, a.q, column_tiles);
    const Range keys = h.seen_keys();

    real row_max[N] = {-PK_INF, -PK_INF, -PK_INF, -PK_INF};
    for (Index start = keys.begin; start < keys.end; start += SIZE) {
        const Square dots = h.dots(a.q, a.k, start);
        const Visible visible = h.visible_keys(start);
        dots.each([&](int query, int key, int i, int j) {
            if (visible(i, j))
                row_max[i] = Max<real>::combine(
                    row_max[i], h.score(dots.at[i][j], h.first + query, start + key));
        });
    }
    PK_UNROLL
    for (int i = 0; i < N; i++) row_max[i] = warp_reduce<Max<real>>(row_max[i], SIDE);

    Square sums;
    real total = 0;
    for (Index start = keys.begin; start < keys.end; start += SIZE) {
        Square terms = h.dots(a.q, a.k, start);
        const Visible visible = h.visible_keys(start);
        weights.set(visible, [&](int query, int key, int i, int j) {
            const real score = h.score(terms.at[i][j], h.first + query, start + key);
            return terms.at[i][j] = pk_exp(score - row_max[i]);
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

/* The same arithmetic where there is a single query, as when sampling a token. A thread has a key
 * while the weights are computed, and then a column of v. */
KERNEL attention_one_query_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Sequence out,
                                  Index column_tiles) {
    if (status->fault) return;
    __shared__ real terms[THREADS], weights[THREADS]; /* a weight is -1 for a hidden key */
    const Head h(a, a.q, column_tiles);
    const Range keys = h.seen_keys();
    auto score = [&](Index key) {
        const real *q = h.at(a.q, 0), *k = h.at(a.k, key);
        real dot = 0;
        for (Index d = 0; d < a.q.dim; d++) dot = pk_fma(q[d], k[d], dot);
        return h.score(dot, 0, key);
    };

    real max = -PK_INF;
    for (Index key = keys.begin + threadIdx.x; key < keys.end; key += THREADS)
        if (h.sees(0, key)) max = Max<real>::combine(max, score(key));
    max = block_reduce<Max<real>>(max);

    const Index column = h.first_column + threadIdx.x;
    const bool has_column = threadIdx.x < SIZE && column < a.v.dim;
    real sum = 0, total = 0;
    for (Index start = keys.begin; start < keys.end; start += THREADS) {
        const Index key = start + threadIdx.x;
        const bool seen = h.sees(0, key);
        const real term = seen ? pk_exp(score(key) - max) : 0;
        __syncthreads();
        terms[threadIdx.x] = term;
        weights[threadIdx.x] = seen ? h.dropped(term, 0, key) : -1;
        __syncthreads();
        for (int i = 0; threadIdx.x < SIZE && i < imin(THREADS, keys.end - start); i++) {
            total += terms[i];
            if (has_column && weights[i] != -1)
                sum = pk_fma(weights[i], h.at(a.v, start + i)[column], sum);
        }
    }
    if (has_column) h.at(out, 0)[column] = total != 0 ? sum / total : sum;
    if (column == 0) a.stats[2 * h.row] = max, a.stats[2 * h.row + 1] = total;
}

/* Also leaves in `means` each query's mean, under its probabilities, of the gradients g . v. */
TILED_KERNEL attention_query_grad_kernel(const Status *status, BY_VALUE Attention a,
                                         BY_VALUE Sequence g, BY_VALUE Sequence dq,
                                         BY_VALUE Pairs<real> dbias, real *means,
                                         Index column_tiles) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real own_means[SIZE];
    const Head h(a, a.q, column_tiles);
    const Range keys = h.seen_keys();

    /* The weights become weight(probability, dweight, query, key), for the keys from `start`. */
    auto weigh = [&](Index start, auto weight) {
        const Square dots = h.dots(a.q, a.k, start), dweights = h.dots(g, a.v, start);
        weights.set(h.visible_keys(start), [&](int query, int key, int i, int j) {
            return weight(h.probability(dots.at[i][j], h.first + query, start + key),
                          h.dropped(dweights.at[i][j], h.first + query, start + key), query,
                          start + key);
        });
    };

    real mean = 0;
    for (Index start = keys.begin; start < keys.end; start += SIZE) {
        weigh(start, [](real p, real dweight, int, Index) { return p * dweight; });
        weights.add_row(mean);
    }
    if (threadIdx.x < SIZE) {
        own_means[threadIdx.x] = mean;
        Index query = h.first + threadIdx.x;
        if (h.first_column == 0 && query < a.q.length) means[h.row + query] = mean;
    }

    /* The barriers in `weigh` put these zeros before the gradients of the pairs that are seen. */
    const bool stores_dbias = dbias.data && h.first_column == 0;
    for (Index query = h.first; stores_dbias && query < imin(h.first + SIZE, a.q.length); query++)
        for (Index key = threadIdx.x; key < a.k.length; key += THREADS) h.at(dbias, query, key) = 0;

    Square sums;
    for (Index start = keys.begin; start < keys.end; start += SIZE) {
        weigh(start, [&](real p, real dweight, int query, Index key) {
            const real dscore = p * (dweight - own_means[query]);
            if (stores_dbias) h.at(dbias, h.first + query, key) = dscore + PK_R(0);
            return dscore * (real)a.scale;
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
    Head h(a, a.k, column_tiles);
    const Index earliest = a.causal ? h.first - (a.k.length - a.q.length) : 0;

    Square dk_sums, dv_sums;
    for (Index member = 0; member < a.k.group; member++) {
        if (member) h.next_in_group();
        for (Index start = imax(earliest, 0); start < a.q.length; start += SIZE) {
            const Visible visible(
                [&](int key, int query) { return h.sees(start + query, h.first + key); });
            Square p = h.dots(a.k, a.q, start);
            weights.set(visible, [&](int key, int query, int i, int j) {
                p.at[i][j] = h.probability(p.at[i][j], start + query, h.first + key);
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
    }
    h.store(dk, dk_sums);
    h.store(dv, dv_sums);
}
