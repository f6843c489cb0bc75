/* Kernels over many tensors at once: gradient sums and norms, and the optimizers. */
#include "casts.h"
#include "sums.cuh"
#include "updates.h"

struct TensorEntry {
    Index first_block, size;
    Index flag; /* accumulate: whether it adds; an optimizer: whether it decays */
    pk_floats source, target;
    Index step_dtype;
    void *step;
    real *master, *first_moment, *second_moment, *largest_second_moment;
};

static_assert(sizeof(TensorEntry) == MULTI_TENSOR_ENTRY_BYTES, "the host pads a list by this size");

struct TensorList {
    Index count;
    TensorEntry entries[MULTI_TENSOR_MAX];
};

/* The last entry that starts at or before this block. An empty tensor has the same first block as
 * the next, and so is never chosen. */
DEVICE const TensorEntry &entry_of_block(const TensorList &list) {
    int low = 0, high = list.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        (list.entries[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    return list.entries[low];
}

template <class Visit> DEVICE void each_in_chunk(const TensorEntry &entry, Visit visit) {
    PK_UNROLL
    for (int turn = 0; turn < MULTI_TENSOR_CHUNK / THREADS; turn++) {
        Index i =
            (blockIdx.x - entry.first_block) * MULTI_TENSOR_CHUNK + turn * THREADS + threadIdx.x;
        if (i < entry.size) visit(i);
    }
}

KERNEL accumulate_kernel(const Status *status, BY_VALUE TensorList list) {
    if (status->fault) return;
    const TensorEntry &entry = entry_of_block(list);
    each_in_chunk(entry, [&](Index i) {
        const real term = pk_get(entry.source, i);
        pk_set(entry.target, i, entry.flag ? pk_get(entry.target, i) + term : term);
    });
}

static_assert(MULTI_TENSOR_CHUNK == PK_SUM_CHUNK, "a block sums one chunk of squares");

KERNEL sum_squares_kernel(const Status *status, BY_VALUE TensorList list, double *partials) {
    if (status->fault) return;
    const TensorEntry &entry = entry_of_block(list);
    const Index start = (blockIdx.x - entry.first_block) * MULTI_TENSOR_CHUNK;
    const double sum = sum_by_lanes(imin(entry.size - start, MULTI_TENSOR_CHUNK), [&](Index i) {
        double x;
        pk_cast(PK_F64, &x, 0, entry.source.dtype, entry.source.data, start + i);
        return x * x;
    });
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

KERNEL add_chunks_kernel(const Status *status, double *total, const double *partials, Index n) {
    if (status->fault) return;
    const double sum = sum_in_order(n, [&](Index i) { return partials[i]; });
    if (threadIdx.x == 0) *total = sum;
}

/* Counting is a launch of its own, since every block of an update reads the count. */
KERNEL count_step_kernel(const Status *status, BY_VALUE TensorList list) {
    if (status->fault) return;
    if (threadIdx.x < list.count)
        pk_raise_count(list.entries[threadIdx.x].step, list.entries[threadIdx.x].step_dtype);
}

/* `rule` takes an element's index, its gradient, and the parameter's value to change. */
template <class Rule> DEVICE void update_chunk(const TensorEntry &entry, Rule rule) {
    each_in_chunk(entry, [&](Index i) {
        real p = pk_get(entry.target, i);
        if (entry.master) p = pk_master_if_current(entry.master[i], p);
        rule(i, pk_get(entry.source, i), &p);
        if (entry.master) entry.master[i] = p;
        pk_set(entry.target, i, p);
    });
}

KERNEL adamw_kernel(const Status *status, BY_VALUE TensorList list, const double *hyper,
                    const double *squares, Index maximize, Index coupled) {
    if (status->fault) return;
    const TensorEntry &entry = entry_of_block(list);
    __shared__ pk_adamw_factors factors; /* two float64 powers: once for the block */
    if (threadIdx.x == 0)
        factors = pk_adamw_prepare(hyper, pk_grad_scale(hyper, squares, maximize), entry.flag,
                                   coupled, pk_read_count(entry.step, entry.step_dtype));
    __syncthreads();
    update_chunk(entry, [&](Index i, real g, real *p) {
        pk_amsgrad_update(factors, g, p, entry.first_moment + i, entry.second_moment + i,
                          entry.largest_second_moment ? entry.largest_second_moment + i : nullptr);
    });
}

KERNEL sgd_kernel(const Status *status, BY_VALUE TensorList list, const double *hyper,
                  const double *squares, Index maximize) {
    if (status->fault) return;
    const TensorEntry &entry = entry_of_block(list);
    const pk_sgd_factors factors =
        pk_sgd_prepare(hyper, pk_grad_scale(hyper, squares, maximize), entry.flag,
                       pk_read_count(entry.step, entry.step_dtype));
    update_chunk(entry, [&](Index i, real g, real *p) {
        pk_sgd_update(factors, g, p, entry.first_moment ? entry.first_moment + i : nullptr);
    });
}
