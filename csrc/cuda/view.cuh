#ifndef PK_VIEW_CUH
#define PK_VIEW_CUH

#include "common.cuh"

/* A tensor (outer, n, inner), with any strides. */
template <class T> struct View {
    T *data;
    Index shape[3], strides[3];

    DEVICE Index size() const { return shape[0] * shape[1] * shape[2]; }
    DEVICE T &at(Index outer, Index j, Index inner) const {
        return data[outer * strides[0] + j * strides[1] + inner * strides[2]];
    }
    DEVICE T &at(Index flat) const {
        Index inner = pop_index(flat, shape[2]), j = pop_index(flat, shape[1]);
        return at(flat, j, inner);
    }
};

#endif
