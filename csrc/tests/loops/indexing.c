/* The kernels that pick by index, and their gradients, which add. */
#include "testing.h"

void check_embedding(int dtype, bool large) {
    int64_t rows = between(1, 50), n = large ? 401 : between(1, 20);
    int64_t width = large ? between(300, 400) : between(1, 37);
    pk_tensor ids = indices(TENSOR(PK_I64, n), 0, rows - 1), table = TENSOR(dtype, rows, width);
    pk_tensor out = TENSOR(dtype, n, width), g = like(out), dtable = like(table);
    double *from = values(table), *gs = values(g), *picked = zeros(n * width);
    double *sums = values(dtable);
    FOR (i, n)
        FOR (j, width) {
            int64_t at = ((int64_t *)ids.data)[i] * width + j;
            picked[i * width + j] = from[at];
            sums[at] += gs[i * width + j];
        }
    launch("embedding", TENSORS(out), TENSORS(ids, table), NO_PARAMS);
    expect(out, picked);
    launch("embedding_grad", TENSORS(dtable), TENSORS(ids, g), NO_PARAMS);
    expect(dtable, sums);
}

void check_gather(int dtype, bool large) {
    int64_t least = large ? 19 : 1, most = large ? 27 : 7, n = between(1, 9);
    int64_t outer = between(least, most), m = between(least, most), inner = between(least, most);
    pk_tensor ids = maybe_transposed(indices(TENSOR(PK_I64, outer, m, inner), -n, n - 1));
    pk_tensor x = maybe_transposed(TENSOR(dtype, outer, n, inner)), dx = like(x);
    pk_tensor out = TENSOR(dtype, outer, m, inner), g = maybe_transposed(like(out));
    double *picks = values(ids), *xs = values(x), *gs = values(g), *sums = values(dx);
    double *picked = zeros(outer * m * inner);
    FOR (o, outer)
        FOR (j, m)
            FOR (i, inner) {
                int64_t to = (o * m + j) * inner + i;
                int64_t from = (o * n + ((int64_t)picks[to] + n) % n) * inner + i;
                picked[to] = xs[from];
                sums[from] += gs[to];
            }
    launch("gather", TENSORS(out), TENSORS(ids, x), NO_PARAMS);
    expect(out, picked);
    launch("gather_grad", TENSORS(dx), TENSORS(ids, g), NO_PARAMS);
    expect(dx, sums);
}
