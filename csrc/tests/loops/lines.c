/* Prefix scans and sorts along the middle axis of (outer, n, inner). */
#include "testing.h"

void check_cumulate(int dtype, bool large) {
    int64_t outer = between(large ? 5 : 1, 7), n = between(large ? 60 : 2, 70);
    int64_t inner = between(large ? 65 : 1, large ? 99 : 3), product = coin(), reverse = coin();
    pk_tensor x = maybe_transposed(TENSOR(dtype, outer, n, inner));
    pk_tensor weights = product ? ABSENT : maybe_absent(TENSOR(dtype, outer, n - 1, inner));
    pk_tensor out = TENSOR(dtype, outer, n, inner);
    double *wanted = values(x), *links = values(weights);
    FOR (o, outer)
        FOR (step, n - 1)
            FOR (i, inner) {
                int64_t link = reverse ? n - 2 - step : step;
                double before = wanted[(o * n + link + reverse) * inner + i];
                double *to = &wanted[(o * n + link + !reverse) * inner + i];
                if (links) before *= links[(o * (n - 1) + link) * inner + i];
                *to = product ? *to * before : *to + before;
            }
    int kind = product ? PK_CUMULATE_PRODUCT : PK_CUMULATE_SUM;
    launch("cumulate", TENSORS(out), TENSORS(x, weights), PARAMS({kind}, {reverse}));
    expect(out, wanted);
}

void check_sort(int dtype, bool large) {
    int64_t outer = large ? 5 : between(1, 2), n = between(large ? 300 : 1, large ? 400 : 200);
    int64_t inner = large ? 3 : between(1, 2), descending = coin();
    int64_t k = large ? between(n / 2, n) : between(1, coin() || n < 3 ? n : 3);
    pk_tensor x = TENSOR(dtype, outer, n, inner), out = TENSOR(PK_I64, outer, k, inner);
    x = maybe_transposed(coin() ? x : indices(TENSOR(PK_I64, outer, n, inner), -20, 20));
    double *xs = values(x), *wanted = zeros(outer * k * inner);
    FOR (o, outer)
        FOR (j, n)
            FOR (i, inner) {
                int64_t place = 0;
                FOR (other, n) {
                    double a = xs[(o * n + other) * inner + i], b = xs[(o * n + j) * inner + i];
                    place += a == b ? other < j : (a < b) != descending;
                }
                if (place < k) wanted[(o * k + place) * inner + i] = j;
            }
    launch("sort", TENSORS(out), TENSORS(x), PARAMS({descending}, {0}));
    expect(out, wanted);
}
