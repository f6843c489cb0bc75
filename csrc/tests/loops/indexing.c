/* The kernels that pick or assign by index, and the gradients of picks, which add. */
#include "testing.h"

void check_embedding(int dtype, bool large) {
    int64_t rows = between(large ? 20 : 1, 50), n = large ? 601 : between(1, 20);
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
    int64_t low = large ? 19 : 1, high = large ? 27 : 7, n = between(1, 9);
    int64_t outer = between(low, high), m = between(low, high), inner = between(low, high);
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
    pk_tensor integers = maybe_transposed(indices(TENSOR(PK_I64, outer, n, inner), -999, 999));
    pk_tensor picked_integers = TENSOR(PK_I64, outer, m, inner);
    double *from_integers = values(integers);
    FOR (i, outer * m * inner) {
        int64_t row = i / (m * inner) * n + ((int64_t)picks[i] + n) % n;
        picked[i] = from_integers[row * inner + i % inner];
    }
    launch("gather", TENSORS(picked_integers), TENSORS(ids, integers), NO_PARAMS);
    expect(picked_integers, picked);
    launch("gather_grad", TENSORS(dx), TENSORS(ids, g), NO_PARAMS);
    expect(dx, sums);
}

void check_scatter(int dtype, bool large) {
    int64_t low = large ? 19 : 1, high = large ? 27 : 7, n = between(1, 9), from_end = coin();
    int64_t outer = between(low, high), m = between(low, high), inner = between(low, high);
    pk_tensor ids = indices(TENSOR(PK_I64, outer, m, inner), from_end ? -n : 0, n - 1);
    if (!large && coin()) ids.strides[2] = 0;
    pk_tensor out = TENSOR(dtype, outer, n, inner);
    pk_tensor x = maybe_transposed(TENSOR(dtype, outer, m, inner));
    double *picks = values(ids), *xs = values(x), *wanted = values(out);
    FOR (i, outer * m * inner) {
        int64_t row = i / (m * inner) * n + ((int64_t)picks[i] + n) % n;
        wanted[row * inner + i % inner] = xs[i];
    }
    launch("scatter", TENSORS(out), TENSORS(ids, x), PARAMS({from_end}));
    expect(out, wanted);
}
