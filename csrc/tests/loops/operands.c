/* Makes and reads the operands of the checks. */
#include <stdlib.h>

#include "testing.h"

#define PK_REAL_BITS 64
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

int64_t between(int64_t least, int64_t most) {
    static unsigned long long draws;
    return least + (int64_t)(pk_mix64(draws++) % (uint64_t)(most - least + 1));
}

bool coin(void) {
    return between(0, 1);
}

static int64_t place(const pk_tensor *t, int64_t flat) {
    int64_t at = 0;
    for (int d = t->rank - 1; d >= 0; d--) {
        at += flat % t->shape[d] * t->strides[d];
        flat /= t->shape[d];
    }
    return at;
}

static void store(const pk_tensor *t, int64_t at, double x) {
    switch (t->dtype) {
    case PK_F32: ((float *)t->data)[at] = (float)x; break;
    case PK_F64: ((double *)t->data)[at] = x; break;
    case PK_I64: ((int64_t *)t->data)[at] = (int64_t)x; break;
    default: ((uint8_t *)t->data)[at] = x > 0;
    }
}

static double load(const pk_tensor *t, int64_t at) {
    switch (t->dtype) {
    case PK_F32: return ((float *)t->data)[at];
    case PK_F64: return ((double *)t->data)[at];
    case PK_I64: return (double)((int64_t *)t->data)[at];
    default: return ((uint8_t *)t->data)[at];
    }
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

pk_tensor indices(pk_tensor t, int64_t least, int64_t most) {
    FOR (i, pk_size(&t)) store(&t, i, (double)between(least, most));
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
    FOR (i, size) result[i] = load(&t, place(&t, i));
    return result;
}

void fill(pk_tensor t, const double *from) {
    FOR (i, pk_size(&t)) store(&t, place(&t, i), from[i]);
}

double *dropout_factors(int64_t count, pk_tensor key, double p, int64_t stream) {
    double *factors = zeros(count);
    const int64_t *words = key.data;
    pk_dropout d =
        words ? pk_dropout_prepare(words[0], words[1], stream, p) : pk_dropout_prepare(0, 0, 0, 0);
    FOR (i, count) factors[i] = pk_dropout_factor(d, (unsigned)i, 0);
    return factors;
}
