/* Runs kernels, compares their results, and keeps count of which have run. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "signatures.h"
#include "testing.h"

static struct {
    bool ran, threaded;
} coverage[PK_KERNEL_COUNT];
static int latest;

/* The linker's --wrap sends the kernels' calls of pk_parallel here. */
void __real_pk_parallel(int threads, int64_t count, pk_task *run, void *context);
void __wrap_pk_parallel(int threads, int64_t count, pk_task *run, void *context) {
    if (threads > 1 && count > 1) coverage[latest].threaded = true;
    __real_pk_parallel(threads, count, run, context);
}

static void require(bool condition, const char *otherwise) {
    if (condition) return;
    fprintf(stderr, "%s on %s: %s\n", pk_kernel_name(latest), pk_isa(), otherwise);
    exit(1);
}

static void run_on(int threads, pk_call call) {
    pk_fault fault;
    call.threads = threads;
    call.fault = &fault;
    pk_error error;
    const pk_kernel *kernel = pk_resolve_on(PK_DEFAULT_ISA, latest, &call, &error);
    require(kernel, error.text);
    size_t nbytes = kernel->scratch ? kernel->scratch(&call) : 0;
    if (nbytes) {
        require(posix_memalign(&call.scratch, 64, nbytes) == 0, "no memory for its scratch");
        memset(call.scratch, 0xFF, nbytes); /* NaN */
    }
    require(kernel->run(&call) == PK_OK, "it refused a good index");
    free(call.scratch);
}

static size_t nbytes_of(const pk_tensor *t) {
    return (size_t)pk_size(t) * pk_itemsize(t->dtype);
}

void launch(const char *name, int n_out, const pk_tensor *outs, int n_in, const pk_tensor *ins,
            int n_param, const pk_param *params) {
    for (latest = 0; strcmp(pk_kernel_name(latest), name) != 0;) latest++;
    coverage[latest].ran = true;

    pk_tensor copies[n_out];
    FOR (i, n_out) {
        copies[i] = outs[i];
        if (!outs[i].data) continue;
        copies[i].data = memcpy(malloc(nbytes_of(&outs[i])), outs[i].data, nbytes_of(&outs[i]));
    }
    pk_call call = {.in = ins, .param = params, .n_out = n_out, .n_in = n_in, .n_param = n_param};
    call.out = outs;
    run_on(1, call);
    call.out = copies;
    static const int thread_counts[] = {3, 16, 3, 64, 3};
    static int launches;
    run_on(thread_counts[launches++ % 5], call);
    FOR (i, n_out) {
        if (!outs[i].data) continue;
        require(memcmp(outs[i].data, copies[i].data, nbytes_of(&outs[i])) == 0,
                "several threads give other bits than one");
        free(copies[i].data);
    }
}

void expect(pk_tensor got, const double *wanted) {
    if (!got.data) return;
    /* The longest sums here have some thousands of terms of about 1: this is 500 epsilons. */
    double tolerance = got.dtype == PK_F32 ? 6e-5 : got.dtype == PK_F64 ? 1.1e-13 : 0;
    const double *found = values(got);
    FOR (i, pk_size(&got)) {
        if (found[i] == wanted[i]) continue;
        if (fabs(found[i] - wanted[i]) <= tolerance * (1 + fabs(found[i])) && isfinite(found[i]))
            continue;
        fprintf(stderr, "dtype %d, shape", got.dtype);
        FOR (d, got.rank) fprintf(stderr, " %d", (int)got.shape[d]);
        fprintf(stderr, ": element %d is %.17g, not %.17g\n", (int)i, found[i], wanted[i]);
        require(false, "it differs from the plain loops");
    }
}

bool coverage_is_complete(void) {
    bool all = true;
    const char *name;
    for (int id = 0; (name = pk_kernel_name(id)); id++) {
        bool serial = id == PK_KERNEL_arange;
        if (coverage[id].ran ? coverage[id].threaded || serial : !pk_signature_of(id)->primitive)
            continue;
        fprintf(stderr, "no check runs %s%s\n", name,
                coverage[id].ran ? " on several threads" : "");
        all = false;
    }
    memset(coverage, 0, sizeof coverage);
    return all;
}
