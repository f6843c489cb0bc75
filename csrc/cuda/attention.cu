/* Fused attention. Scores exist only as tiles of 64 x 64, in registers and shared memory.
 *
 * A query's sums run over its keys one by one, in order, skipping those that it does not see, and
 * its maximum is found in a pass of its own rather than online. So its bits do not depend on
 * padding, packing or chunking. Every rounding, and what stats holds, is as in cpu/attention.c. */
#include "attention.cuh"

TILED_KERNEL attention_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Sequence out,
                              Index column_tiles) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real inv_sums[SIZE];
    const Head h(a, a.q, column_tiles);
    const Range keys = h.seen_keys();

    real row_max[N] = {-PK_INF, -PK_INF, -PK_INF, -PK_INF};
    for (Index start = keys.begin; start < keys.end; start += SIZE) {
        const Square dots = h.dots(a.q, a.k, start);
        const Visible visible = h.visible_keys(start);
        dots.each([&](int query, int key, int i, int j) {
            if (visible(i, j))
                row_max[i] = MaxNumber::combine(
                    row_max[i], h.score(dots.at[i][j], h.first + query, start + key));
        });
    }
    PK_UNROLL
    for (int i = 0; i < N; i++) row_max[i] = warp_reduce<MaxNumber>(row_max[i], SIDE);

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

    if (threadIdx.x < SIZE) inv_sums[threadIdx.x] = inverse(total);
    __syncthreads();
    sums.each([&](int query, int column, int i, int j) {
        sums.at[i][j] *= inv_sums[query];
        if (h.first_column + column == 0 && h.first + query < a.q.length)
            h.store_stats(h.first + query, row_max[i], inv_sums[query]);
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
        const pk_floats q = h.at(a.q, 0), k = h.at(a.k, key);
        real dot = 0;
        for (Index d = 0; d < a.q.dim; d++)
            dot = pk_fma(pk_get(q, d) * (real)a.q.scale, pk_get(k, d), dot);
        return h.score(dot, 0, key);
    };

    real max = -PK_INF;
    for (Index key = keys.begin + threadIdx.x; key < keys.end; key += THREADS)
        if (h.sees(0, key)) max = MaxNumber::combine(max, score(key));
    max = block_reduce<MaxNumber>(max);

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
                sum = pk_fma(weights[i], pk_get(h.at(a.v, start + i), column), sum);
        }
    }
    if (has_column) pk_set(h.at(out, 0), column, sum * inverse(total) + 0);
    if (column == 0) h.store_stats(0, max, inverse(total));
}

/* Also leaves in `means` each query's mean, under its probabilities, of the gradients g . v. */
TILED_KERNEL attention_query_grad_kernel(const Status *status, BY_VALUE Attention a,
                                         BY_VALUE Sequence g, BY_VALUE Sequence dq,
                                         BY_VALUE Pairs<real *> dbias, real *means,
                                         Index column_tiles) {
    if (status->fault) return;
    __shared__ Weights weights;
    __shared__ real own_means[SIZE];
    const Head h(a, a.q, column_tiles);
    const Range keys = h.seen_keys();

    /* The weights become the probabilities of the keys from `start`. */
    Square dweights;
    auto weigh = [&](Index start, Visible visible) {
        const Square dots = h.dots(a.q, a.k, start);
        dweights = h.dots(g, a.v, start);
        weights.set(visible, [&](int query, int key, int i, int j) {
            dweights.at[i][j] = h.dropped(dweights.at[i][j], h.first + query, start + key);
            return h.probability(dots.at[i][j], h.first + query, start + key);
        });
    };

    real mean = 0;
    for (Index start = keys.begin; start < keys.end; start += SIZE) {
        const Visible visible = h.visible_keys(start);
        weigh(start, visible);
        weights.add_row_products(mean, dweights, visible);
    }
    if (threadIdx.x < SIZE) {
        own_means[threadIdx.x] = mean;
        Index query = h.first + threadIdx.x;
        if (h.first_column == 0 && query < a.q.length) means[h.row + query] = mean;
    }

    /* The barriers in `weigh` put these zeros before the gradients of the pairs that are seen. */
    const bool stores_dbias = dbias.data && h.first_column == 0;
    for (Index query = h.first; stores_dbias && query < imin(h.first + SIZE, a.q.length); query++)
        for (Index key = threadIdx.x; key < a.k.length; key += THREADS)
            dbias.data[h.offset(dbias, query, key)] = 0;

    Square sums;
    for (Index start = keys.begin; start < keys.end; start += SIZE) {
        const Visible visible = h.visible_keys(start);
        weigh(start, visible);
        weights.set(visible, [&](int query, int key, int i, int j) {
            const real dscore = weights.at[query][key] * (dweights.at[i][j] - own_means[query]);
            if (stores_dbias)
                dbias.data[h.offset(dbias, h.first + query, start + key)] = dscore + 0;
            return dscore;
        });
        weights.apply(sums, h, a.k, start);
    }
    h.store(dq, sums, (real)a.q.scale);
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
                return p.at[i][j] * (dweight - means[h.row + start + query]);
            });
            weights.apply(dk_sums, h, a.q, start);
        }
    }
    h.store(dk, dk_sums);
    h.store(dv, dv_sums);
}
