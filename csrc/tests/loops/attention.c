/* Attention, with and without a causal order, a mask, a bias, shared heads and dropout. */
#include "testing.h"

void check_attention(int dtype, bool large) {
    int64_t batch = between(1, 2), kv_heads = between(large ? 2 : 1, 3), causal = coin();
    int64_t group = between(1, 2), heads = kv_heads * group;
    int64_t queries = large ? between(40, 70) : between(1, 19);
    int64_t keys = large ? between(65, 140) : between(1, 19);
    int64_t dim = between(large ? 9 : 1, 19), vdim = between(1, 19), stream = between(0, 9);
    pk_tensor q = TENSOR(dtype, batch, queries, heads * dim), dq = like(q);
    pk_tensor k = TENSOR(dtype, batch, keys, kv_heads * dim), dk = like(k);
    pk_tensor v = TENSOR(dtype, batch, keys, kv_heads * vdim), dv = like(v);
    pk_tensor out = TENSOR(dtype, batch, queries, heads * vdim), g = like(out);
    pk_tensor mask = maybe_absent(maybe_transposed(TENSOR(PK_BOOL, batch, heads, queries, keys)));
    pk_tensor bias = maybe_absent(TENSOR(dtype, batch, heads, queries, keys));
    pk_tensor dbias = bias.data ? like(bias) : ABSENT;
    pk_tensor key = maybe_absent(indices(TENSOR(PK_I64, 2), 0, 999));
    double p = key.data ? 0.25 : 0, scale = between(1, 4) / 8.0;

    double *qs = values(q), *ks = values(k), *vs = values(v), *gs = values(g);
    double *allowed = values(mask), *outs = zeros(pk_size(&out));
    double *biases = values(bias), *dscores = zeros(batch * heads * queries * keys);
    double *kept = dropout_factors(batch * heads * queries * keys, key, p, stream);
    double *dqs = zeros(pk_size(&q)), *dks = zeros(pk_size(&k)), *dvs = zeros(pk_size(&v));
    double *weights = zeros(keys), *dweights = zeros(keys);
    FOR (b, batch)
        FOR (h, heads)
            FOR (i, queries) {
                int64_t query = (b * queries + i) * heads + h;
                int64_t row = ((b * heads + h) * queries + i) * keys;
                double total = 0, mean_dweight = 0;
                FOR (j, keys) {
                    int64_t other = (b * keys + j) * kv_heads + h / group;
                    bool visible =
                        (!allowed || allowed[row + j]) && (!causal || j <= i + keys - queries);
                    double score = 0, dweight = 0;
                    FOR (d, dim) score += qs[query * dim + d] * ks[other * dim + d];
                    FOR (d, vdim) dweight += gs[query * vdim + d] * vs[other * vdim + d];
                    weights[j] = visible ? exp(score * scale + (biases ? biases[row + j] : 0)) : 0;
                    dweights[j] = dweight * kept[row + j];
                    total += weights[j];
                    mean_dweight += weights[j] * dweights[j];
                }
                if (total == 0) continue; /* a query that sees nothing gives zeros */
                FOR (j, keys) {
                    int64_t other = (b * keys + j) * kv_heads + h / group;
                    double weight = weights[j] / total * kept[row + j];
                    dscores[row + j] = weights[j] / total * (dweights[j] - mean_dweight / total);
                    double dscore = dscores[row + j] * scale;
                    FOR (d, vdim) {
                        outs[query * vdim + d] += weight * vs[other * vdim + d];
                        dvs[other * vdim + d] += weight * gs[query * vdim + d];
                    }
                    FOR (d, dim) {
                        dqs[query * dim + d] += dscore * ks[other * dim + d];
                        dks[other * dim + d] += dscore * qs[query * dim + d];
                    }
                }
            }

    pk_tensor stats = TENSOR(dtype, batch, heads, queries, 2);
    pk_param params[] = {{heads}, {kv_heads}, {causal}, {.f = scale}, {.f = p}, {stream}};
    launch("attention", TENSORS(out, stats), TENSORS(q, k, v, mask, bias, key), 6, params);
    expect(out, outs);
    launch("attention_grad", TENSORS(dq, dk, dv, dbias),
           TENSORS(g, q, k, v, stats, mask, bias, key), 6, params);
    expect(dq, dqs);
    expect(dk, dks);
    expect(dv, dvs);
    expect(dbias, dscores);
}
