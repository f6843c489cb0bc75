/* Kernels over many tensors at once: gradient sums and norms, and the optimizers. */
#include "folds.cuh"
#include "updates.h"

constexpr int GROUP = 48;   /* tensors in a launch, whose arguments must fit 4 KiB */
constexpr int PIECE = 2048; /* elements for a block */

struct Member {
    Index first_block, size;
    Index flag; /* whether it adds, or decays */
    const real *source;
    Index *step;
    real *target, *first_moment, *second_moment, *largest_second_moment;
};

struct Group {
    Index count;
    Member members[GROUP];
};

/* The last member that starts at or before this block: an empty one shares the next one's start. */
DEVICE const Member &own_member(const Group &group) {
    int low = 0, high = group.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        (group.members[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    return group.members[low];
}

template <class Visit> DEVICE void each_in_piece(const Member &member, Visit visit) {
    PK_UNROLL
    for (int turn = 0; turn < PIECE / THREADS; turn++) {
        Index i = (blockIdx.x - member.first_block) * PIECE + turn * THREADS + threadIdx.x;
        if (i < member.size) visit(i);
    }
}

KERNEL accumulate_kernel(const Status *status, BY_VALUE Group group) {
    if (status->fault) return;
    const Member &it = own_member(group);
    each_in_piece(
        it, [&](Index i) { it.target[i] = it.flag ? it.target[i] + it.source[i] : it.source[i]; });
}

KERNEL sum_squares_kernel(const Status *status, BY_VALUE Group group, double *partials) {
    if (status->fault) return;
    const Member &it = own_member(group);
    double sum = 0;
    each_in_piece(it, [&](Index i) { sum = pk_wide_fma(it.source[i], it.source[i], sum); });
    sum = block_fold<Sum<double>>(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

/* A launch of its own, since every block of an update reads the count. */
KERNEL count_step_kernel(const Status *status, BY_VALUE Group group) {
    if (status->fault) return;
    if (threadIdx.x < group.count) *group.members[threadIdx.x].step += 1;
}

KERNEL adamw_kernel(const Status *status, BY_VALUE Group group, const double *hyper,
                    const double *squares, Index maximize) {
    if (status->fault) return;
    const Member &it = own_member(group);
    __shared__ pk_adamw_factors factors; /* two float64 powers: once for the block */
    if (threadIdx.x == 0)
        factors =
            pk_adamw_prepare(hyper, pk_grad_scale(hyper, squares, maximize), it.flag, *it.step);
    __syncthreads();
    each_in_piece(it, [&](Index i) {
        pk_amsgrad_update(factors, it.source[i], it.target + i, it.first_moment + i,
                          it.second_moment + i,
                          it.largest_second_moment ? it.largest_second_moment + i : nullptr);
    });
}

KERNEL sgd_kernel(const Status *status, BY_VALUE Group group, const double *hyper,
                  const double *squares, Index maximize) {
    if (status->fault) return;
    const Member &it = own_member(group);
    const pk_sgd_factors factors =
        pk_sgd_prepare(hyper, pk_grad_scale(hyper, squares, maximize), it.flag, *it.step);
    each_in_piece(it, [&](Index i) {
        pk_sgd_update(factors, it.source[i], it.target + i,
                      it.first_moment ? it.first_moment + i : nullptr);
    });
}
