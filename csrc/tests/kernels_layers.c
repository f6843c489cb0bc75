/* Runs the layer and optimizer kernels on odd sizes, with every operand and the scratch in an
 * allocation of its exact size, so that a sanitizer sees any access past an end. Outputs and
 * scratch start as NaN, and none may be left in an output. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static int real_type, threads, failures;
static void *allocations[64];
static int n_allocations;

static void *allocate(size_t bytes, int fill) {
    void *memory;
    if (posix_memalign(&memory, 64, bytes)) exit(2);
    return allocations[n_allocations++] = memset(memory, fill, bytes);
}

static void free_all(void) {
    while (n_allocations) free(allocations[--n_allocations]);
}

static pk_tensor make(int dtype, int fill, int rank, const int64_t *shape) {
    pk_tensor t = {.dtype = dtype, .rank = rank};
    int64_t size = 1;
    for (int d = rank - 1; d >= 0; d--)
        t.shape[d] = shape[d], t.strides[d] = size, size *= shape[d];
    t.data = allocate(size * pk_itemsize(dtype), fill);
    return t;
}

#define COUNT(type, ...) (int)(sizeof((type[]){__VA_ARGS__}) / sizeof(type))
#define MAKE(dtype, fill, ...)                                                                     \
    make(dtype, fill, COUNT(int64_t, __VA_ARGS__), (int64_t[]){__VA_ARGS__})
#define IN(...) MAKE(real_type, 0x3F, __VA_ARGS__) /* a number between 0 and 1 in either type */
#define OUT(...) MAKE(real_type, 0xFF, __VA_ARGS__)
#define TENSORS(...) (pk_tensor[]){__VA_ARGS__}, COUNT(pk_tensor, __VA_ARGS__)
#define PARAMS(...) (pk_param[]){__VA_ARGS__}, COUNT(pk_param, __VA_ARGS__)
static const pk_tensor none;

static bool has_nan(const pk_tensor *t) {
    for (int64_t i = 0; t->data && pk_dtypes[t->dtype].is_float && i < pk_size(t); i++)
        if (isnan(t->dtype == PK_F32 ? ((float *)t->data)[i] : ((double *)t->data)[i])) return true;
    return false;
}

static void run(const char *name, const pk_tensor *out, int n_out, const pk_tensor *in, int n_in,
                const pk_param *param, int n_param) {
    int id = 0;
    while (strcmp(pk_kernel_name(id), name)) id++;
    pk_fault fault;
    pk_call call = {out, in, param, n_out, n_in, n_param, threads, NULL, &fault};
    const pk_kernel *kernel = pk_resolve(id, &call);
    if (kernel->scratch) call.scratch = allocate(kernel->scratch(&call), 0xFF);
    bool good = kernel->run(&call) == PK_OK;
    for (int i = 0; i < n_out; i++) good &= !has_nan(&out[i]);
    if (good) return;
    printf("%s failed on %s, with type %d and %d threads\n", name, pk_isa(), real_type, threads);
    failures++;
}

static pk_tensor indices(int64_t count, int64_t limit) {
    pk_tensor ids = MAKE(PK_I64, 0, count);
    for (int64_t i = 0; i < count; i++) ((int64_t *)ids.data)[i] = limit - 1 - i % limit;
    return ids;
}

static void run_rows(int64_t rows, int64_t n) {
    pk_tensor x = IN(rows, n), weight = IN(n), ids = indices(rows, n), count = MAKE(PK_I64, 0, 1);
    for (int kind = PK_REDUCE_SUM; kind <= PK_REDUCE_MIN; kind++) {
        run("reduce", TENSORS(OUT(1, n)), TENSORS(IN(1, rows, n)), PARAMS({kind}, {.f = 2}));
        run("reduce", TENSORS(OUT(rows, 1)), TENSORS(IN(rows, n, 1)), PARAMS({kind}, {.f = 2}));
    }
    for (int kind = PK_SOFTMAX_PLAIN; kind <= PK_SOFTMAX_LOGSUMEXP; kind++) {
        pk_tensor y = kind == PK_SOFTMAX_LOGSUMEXP ? OUT(rows) : OUT(rows, n);
        run("softmax", TENSORS(y), TENSORS(x), PARAMS({kind}));
        run("softmax_grad", TENSORS(OUT(rows, n)), TENSORS(y, kind == PK_SOFTMAX_LOGSUMEXP ? x : y),
            PARAMS({kind}));
    }
    for (int kind = PK_LOSS_NONE; kind <= PK_LOSS_MEAN; kind++) {
        pk_tensor loss = OUT(kind == PK_LOSS_NONE ? rows : 1), stats = OUT(rows, 2);
        run("cross_entropy", TENSORS(loss, stats, count), TENSORS(x, ids), PARAMS({1}, {kind}));
        run("cross_entropy_grad", TENSORS(OUT(rows, n)), TENSORS(x, ids, stats, count, loss),
            PARAMS({1}, {kind}));
    }
    pk_tensor stats = OUT(rows, 2), table = IN(n, n);
    run("norm", TENSORS(OUT(rows, n), stats), TENSORS(x, weight, weight), PARAMS({.f = 1}, {1}));
    run("norm_grad", TENSORS(OUT(rows, n), OUT(n), OUT(n)), TENSORS(x, x, weight, stats, x),
        PARAMS({1}));
    run("embedding", TENSORS(OUT(rows, n)), TENSORS(ids, table), NULL, 0);
    run("embedding_grad", TENSORS(table), TENSORS(ids, x), NULL, 0);
    run("random_bits", TENSORS(MAKE(PK_I64, 0, rows, n)), TENSORS(indices(2, 9)), PARAMS({0}));
    run("dropout", TENSORS(OUT(rows, n)), TENSORS(x, indices(2, 9)), PARAMS({.f = 0.5}, {0}));
    free_all();
}

static void run_updates(int64_t a, int64_t b) {
    pk_tensor ga = IN(a), gb = IN(b), hyper = MAKE(PK_F64, 0x3F, 6),
              squares = MAKE(PK_F64, 0xFF, 1);
    pk_tensor steps_a = MAKE(PK_I64, 0, 1), steps_b = MAKE(PK_I64, 0, 1);
    run("accumulate", TENSORS(OUT(a), IN(b)), TENSORS(ga, gb), PARAMS({0}, {1}));
    run("sum_squares", TENSORS(squares), TENSORS(ga, gb), NULL, 0);
    run("sgd", TENSORS(IN(a), none, none, steps_a, IN(b), IN(b), OUT(b), steps_b),
        TENSORS(ga, gb, hyper, none), PARAMS({0}, {1}, {0}));
    run("adamw",
        TENSORS(IN(a), IN(a), IN(a), IN(a), none, steps_a, IN(b), none, IN(b), IN(b), none,
                steps_b),
        TENSORS(ga, gb, hyper, squares), PARAMS({0}, {1}, {1}, {0}));
    free_all();
}

static void run_attention(int64_t queries, int64_t keys, int64_t dim, int64_t vdim) {
    const int heads = 2;
    for (int causal = 0; causal < 2; causal++) {
        pk_tensor q = IN(2, queries, heads * dim), k = IN(2, keys, heads * dim);
        pk_tensor v = IN(2, keys, heads * vdim), out = OUT(2, queries, heads * vdim);
        pk_tensor stats = OUT(2, heads, queries, 2), key = causal ? none : indices(2, 9);
        pk_tensor mask = causal ? none : MAKE(PK_BOOL, 1, 2, heads, queries, keys);
        for (int64_t i = 0; mask.data && i < pk_size(&mask); i += 3) ((char *)mask.data)[i] = 0;
        pk_tensor bias = causal ? IN(2, heads, queries, keys) : none;
        pk_tensor dbias = causal ? OUT(2, heads, queries, keys) : none;
        pk_param params[] = {{heads}, {heads}, {causal}, {.f = 0.5}, {.f = 0.25}, {0}};
        run("attention", TENSORS(out, stats), TENSORS(q, k, v, mask, bias, key), params, 6);
        pk_tensor dq = OUT(2, queries, heads * dim), dk = OUT(2, keys, heads * dim);
        run("attention_grad", TENSORS(dq, dk, OUT(2, keys, heads * vdim), dbias),
            TENSORS(out, q, k, v, stats, mask, bias, key), params, 6);
        free_all();
    }
}

static void run_all_sizes(void) {
    const int64_t sizes[] = {0, 1, 3, 8, 17, 33, 70, 259};
    for (int i = 0; i < 8; i++) {
        for (int j = 0; j < 8; j++) {
            if (j) run_rows(sizes[i], sizes[j]);
            run_updates(sizes[i], sizes[j] * 37);
            if (i < 7 && j < 7)
                run_attention(sizes[i], sizes[j], sizes[1 + (i + j) % 5], 1 + 3 * i);
        }
    }
}

int main(void) {
    for (int isa = 0; pk_isa_available(isa); isa++) {
        pk_isa_select(pk_isa_available(isa));
        for (real_type = PK_F32; real_type <= PK_F64; real_type++)
            for (threads = 1; threads <= 3; threads += 2) run_all_sizes();
    }
    return failures != 0;
}
