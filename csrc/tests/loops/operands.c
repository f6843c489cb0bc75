/* Makes and reads the operands of the checks. */
#include <stdlib.h>

#include "testing.h"

#define PK_REAL_BITS 64
#include "shared/casts.h"
#include "shared/dropout.h"

static void *owned[256];
static size_t n_owned;

static void *allocate(int64_t count, size_t itemsize) {
    void *memory = calloc(count, itemsize);
    if (!memory || n_owned == sizeof owned / sizeof *owned) abort();
    return owned[n_owned++] = memory;
}

void end_case(void) {
    while (n_owned) free(owned[--n_owned]);
}

double *zeros(int64_t count) {
    return allocate(count, sizeof(double));
}

int64_t between(int64_t low, int64_t high) {
    static unsigned long long draws;
    return low + (int64_t)(pk_mix64(draws++) % (uint64_t)(high - low + 1));
}

bool coin(void) {
    return between(0, 1);
}

static int64_t offset_of(const pk_tensor *t, int64_t flat) {
    int64_t at = 0;
    for (int d = t->rank - 1; d >= 0; d--) {
        at += flat % t->shape[d] * t->strides[d];
        flat /= t->shape[d];
    }
    return at;
}

/* A bool is true for the positive half of the numbers that `tensor` draws. */
static void store(const pk_tensor *t, int64_t at, double x) {
    if (t->dtype == PK_BOOL) x = x > 0;
    pk_cast(t->dtype, t->data, at, PK_F64, &x, 0);
}

static double load(const pk_tensor *t, int64_t at) {
    double x = NAN;
    pk_cast(PK_F64, &x, 0, t->dtype, t->data, at);
    return x;
}

pk_tensor tensor(int dtype, int rank, const int64_t *shape) {
    pk_tensor t = {.dtype = dtype, .rank = rank};
    int64_t size = 1;
    for (int d = rank - 1; d >= 0; d--) {
        t.shape[d] = shape[d];
        t.strides[d] = size;
        size *= shape[d];
    }
    t.data = allocate(size, pk_itemsize(dtype));
    FOR (i, size) store(&t, i, (double)between(-9999, 9999) / 10000);
    return t;
}

pk_tensor like(pk_tensor t) {
    return tensor(t.dtype, t.rank, t.shape);
}

pk_tensor indices(pk_tensor t, int64_t low, int64_t high) {
    FOR (i, pk_size(&t)) store(&t, i, (double)between(low, high));
    return t;
}

pk_tensor maybe_absent(pk_tensor t) {
    return coin() ? t : ABSENT;
}

pk_tensor maybe_transposed(pk_tensor t) {
    if (coin())
        FOR (d, t.rank) t.strides[d] = d ? t.strides[d - 1] * t.shape[d - 1] : 1;
    return t;
}

double *values(pk_tensor t) {
    if (!t.data) return NULL;
    int64_t size = pk_size(&t);
    double *result = zeros(size);
    FOR (i, size) result[i] = load(&t, offset_of(&t, i));
    return result;
}

void fill(pk_tensor t, const double *from) {
    FOR (i, pk_size(&t)) store(&t, offset_of(&t, i), from[i]);
}

double *dropout_factors(int64_t count, pk_tensor key, double p, int64_t stream) {
    double *factors = zeros(count);
    const int64_t *words = key.data;
    pk_dropout d =
        words ? pk_dropout_prepare(words[0], words[1], stream, p) : pk_dropout_prepare(0, 0, 0, 0);
    FOR (i, count) factors[i] = pk_dropout_factor(d, (unsigned)i, 0);
    return factors;
}
