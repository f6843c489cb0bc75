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
    Index count, chunk; /* of entries, and of elements for each block */
    TensorEntry entries[MULTI_TENSOR_MAX];
};

/* The last entry that starts at or before this block. An empty tensor has the same first block as
 * the next, and so is never chosen. */
DEVICE int entry_of_block(const TensorList &list) {
    int low = 0, high = list.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        (list.entries[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    return low;
}

/* The elements of one tensor that a block has. */
struct Chunk {
    int number;
    const TensorEntry &entry;
    Index start, stop;

    DEVICE explicit Chunk(const TensorList &list)
        : number(entry_of_block(list)), entry(list.entries[number]),
          start((blockIdx.x - entry.first_block) * list.chunk),
          stop(imin(start + list.chunk, entry.size)) {}

    template <class Visit> DEVICE void each(Visit visit) const {
        for (Index i = start + threadIdx.x; i < stop; i += THREADS) visit(i);
    }
};

KERNEL accumulate_kernel(const Status *status, BY_VALUE TensorList list) {
    if (status->fault) return;
    const Chunk chunk(list);
    const TensorEntry &entry = chunk.entry;
    chunk.each([&](Index i) {
        const real term = pk_get(entry.source, i);
        pk_set(entry.target, i, entry.flag ? pk_get(entry.target, i) + term : term);
    });
}

/* The list's chunk is that of the sum's order, PK_SUM_CHUNK. */
KERNEL sum_squares_kernel(const Status *status, BY_VALUE TensorList list, double *partials) {
    if (status->fault) return;
    const Chunk chunk(list);
    const pk_floats &source = chunk.entry.source;
    /* With the dtype as a constant, a thread's loads are in flight together. */
    auto sum_as = [&](int dtype) {
        return sum_by_lanes(chunk.stop - chunk.start, [&](Index i) {
            double x;
            pk_cast(PK_F64, &x, 0, dtype, source.data, chunk.start + i);
            return x * x;
        });
    };
    const double sum = source.dtype == PK_F32    ? sum_as(PK_F32)
                       : source.dtype == PK_BF16 ? sum_as(PK_BF16)
                                                 : sum_as(PK_F64);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

KERNEL add_chunks_kernel(const Status *status, double *total, const double *partials, Index n) {
    if (status->fault) return;
    const double sum = sum_in_order(n, [&](Index i) { return partials[i]; });
    if (threadIdx.x == 0) *total = sum;
}

/* An update is two grids. In the first, a thread counts one tensor's step and works out its
 * factors, which for Adam takes two float64 powers. */
template <class Factors, class Prepare>
DEVICE void count_step(const TensorList &list, Factors *factors, Prepare prepare) {
    static_assert(sizeof(Factors) <= sizeof(TensorEntry), "the host gives each an entry's bytes");
    if (threadIdx.x >= list.count) return;
    const TensorEntry &entry = list.entries[threadIdx.x];
    pk_raise_count(entry.step, entry.step_dtype);
    factors[threadIdx.x] = prepare(entry.flag, pk_read_count(entry.step, entry.step_dtype));
}

/* `rule` takes an element's index, its gradient, and the parameter's value to change. */
template <class Rule> DEVICE void update(const Chunk &chunk, Rule rule) {
    const TensorEntry &entry = chunk.entry;
    chunk.each([&](Index i) {
        real p = pk_get(entry.target, i);
        if (entry.master) p = pk_master_if_current(entry.master[i], p);
        rule(i, pk_get(entry.source, i), &p);
        if (entry.master) entry.master[i] = p;
        pk_set(entry.target, i, p);
    });
}

KERNEL adamw_factors_kernel(const Status *status, BY_VALUE TensorList list,
                            pk_adamw_factors *factors, const double *hyper, const double *squares,
                            Index maximize, Index coupled) {
    if (status->fault) return;
    count_step(list, factors, [&](int decays, Index step) {
        return pk_adamw_prepare(hyper, pk_grad_scale(hyper, squares, maximize), decays, coupled,
                                step);
    });
}

KERNEL adamw_kernel(const Status *status, BY_VALUE TensorList list,
                    const pk_adamw_factors *factors) {
    if (status->fault) return;
    const Chunk chunk(list);
    const TensorEntry &entry = chunk.entry;
    const pk_adamw_factors own = factors[chunk.number];
    update(chunk, [&](Index i, real g, real *p) {
        pk_amsgrad_update(own, g, p, entry.first_moment + i, entry.second_moment + i,
                          entry.largest_second_moment ? entry.largest_second_moment + i : nullptr);
    });
}

KERNEL sgd_factors_kernel(const Status *status, BY_VALUE TensorList list, pk_sgd_factors *factors,
                          const double *hyper, const double *squares, Index maximize) {
    if (status->fault) return;
    count_step(list, factors, [&](int decays, Index step) {
        return pk_sgd_prepare(hyper, pk_grad_scale(hyper, squares, maximize), decays, step);
    });
}

KERNEL sgd_kernel(const Status *status, BY_VALUE TensorList list, const pk_sgd_factors *factors) {
    if (status->fault) return;
    const Chunk chunk(list);
    const pk_sgd_factors own = factors[chunk.number];
    real *buffer = chunk.entry.first_moment;
    update(chunk, [&](Index i, real g, real *p) {
        pk_sgd_update(own, g, p, buffer ? buffer + i : nullptr);
    });
}
