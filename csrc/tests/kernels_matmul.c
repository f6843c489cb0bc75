/* Seeded products on every ISA against one plain chain of sums. Each operand and the scratch have
 * an allocation of their exact size, so AddressSanitizer sees any access past an edge. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static int64_t draw(int64_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(state >> 33) % limit;
}

static double get(const pk_tensor *t, int64_t i, int64_t j) {
    int64_t at = i * t->strides[0] + j * t->strides[1];
    return t->dtype == PK_F32 ? ((float *)t->data)[at] : ((double *)t->data)[at];
}

static pk_tensor random_matrix(int dtype, int64_t rows, int64_t cols, bool transposed) {
    pk_tensor t = {malloc(rows * cols * pk_itemsize(dtype)), dtype, 2, {rows, cols}, {cols, 1}};
    if (transposed) t.strides[0] = 1, t.strides[1] = rows;
    for (int64_t i = 0; i < rows * cols; i++) {
        double x = (double)draw(2001) / 1000 - 1;
        if (dtype == PK_F32)
            ((float *)t.data)[i] = (float)x;
        else
            ((double *)t.data)[i] = x;
    }
    return t;
}

static double chain(const pk_tensor *in, int64_t i, int64_t j) {
    const bool fused = pk_isa_traits_of(PK_DEFAULT_ISA)->has_fma;
    double sum = 0;
    for (int64_t k = 0; k < in[0].shape[1]; k++) {
        double a = get(&in[0], i, k), b = get(&in[1], k, j);
        if (in->dtype == PK_F32)
            sum = fused ? fmaf(a, b, sum) : (float)a * (float)b + (float)sum;
        else
            sum = fused ? fma(a, b, sum) : a * b + sum;
    }
    return sum;
}

static bool product_is_right(void) {
    int64_t size[3] = {1 + draw(draw(2) ? 6 : 30), 1 + draw(40), 1 + draw(40)};
    if (draw(2)) size[draw(3)] += draw(1100);
    if (draw(8) == 0) size[0] = 13 + draw(60), size[2] = 250 + draw(300);
    if (draw(40) == 0) size[0] = 50 + draw(30), size[1] = 64 + draw(40), size[2] = 520 + draw(200);
    int64_t m = size[0], n = size[1], k = size[2];
    int dtype = draw(2) ? PK_F32 : PK_F64;
    pk_tensor out = random_matrix(dtype, m, n, false), in[2];
    in[0] = random_matrix(dtype, m, k, draw(2));
    in[1] = random_matrix(dtype, k, n, draw(2));
    pk_param no_program = {.program = NULL};
    pk_call call = {&out, in, &no_program, 1, 2, 1, 1 + (int)draw(draw(2) ? 4 : 16), NULL, NULL};
    const pk_kernel *kernel = pk_resolve(PK_KERNEL_matmul, &call);
    bool right = posix_memalign(&call.scratch, 64, kernel->scratch(&call)) == 0 &&
                 kernel->run(&call) == PK_OK;
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) right &= get(&out, i, j) == chain(in, i, j);
    if (!right)
        fprintf(stderr, "%s: wrong at m %d, n %d, k %d\n", pk_isa(), (int)m, (int)n, (int)k);
    free(call.scratch), free(out.data), free(in[0].data), free(in[1].data);
    return right;
}

int main(void) {
    for (int isa = 0; pk_isa_available(isa); isa++) {
        pk_isa_select(pk_isa_available(isa));
        for (int round = 0; round < 150; round++)
            if (!product_is_right()) return 1;
    }
    return 0;
}
