/* An elementwise program as straight code. A module that includes this is compiled once for each
 * *form*, which is these macros of graph/engines/cuda/forms.py:
 *
 *   INTEGERS      whether values are int64, and not `real`
 *   RANK          the number of axes
 *   INPUTS(X)     X(input, register, dtype, wide, repeated) for each input that is in memory
 *   CONSTANTS(X)  X(constant, register)
 *   STEPS(X)      X(formula, register, and the four registers that it reads)
 *   OUTPUTS(X)    X(output, register, dtype, wide)
 *
 * Addresses, sizes, strides and the values of constants are arguments, and no part of a form. */
#ifndef PK_ELEMENTWISE_CUH
#define PK_ELEMENTWISE_CUH

#include "casts.h"
#include "formulas.cuh"
#include "program.h"
#include "vectors.cuh"

/* Axes are listed from the innermost, so axis 0 is the columns. */
struct Operand {
    void *data;
    Index strides[PK_MAX_RANK];
};

/* One axis of a grid. The host has made its extent's reciprocal, which is exact for any Index. */
struct GridAxis {
    Index extent;
    unsigned long long multiplier;
    Index shift;

    DEVICE Index pop(Index &flat) const {
        const Index outer = __umul64hi(2ull * flat, multiplier) >> shift;
        const Index coordinate = flat - outer * extent;
        flat = outer;
        return coordinate;
    }
};

struct Mapping {
    Value constants[PK_MAX_CONSTANTS];
    GridAxis axes[PK_MAX_RANK];
    Operand ins[PK_MAX_INPUTS], outs[PK_MAX_OUTPUTS];
};

/* The coordinates of a thread or a block, along the axes of its grid. */
struct Position {
    Index at[PK_MAX_RANK];

    DEVICE Position(const Mapping &mapping, Index flat) {
        PK_UNROLL
        for (int axis = 0; axis < RANK; axis++)
            at[axis] = axis + 1 < RANK ? mapping.axes[axis].pop(flat) : flat;
    }

    DEVICE Index offset(const Operand &operand, int first_axis) const {
        Index offset = 0;
        PK_UNROLL
        for (int axis = first_axis; axis < RANK; axis++) offset += at[axis] * operand.strides[axis];
        return offset;
    }
};

template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;
template <> constexpr bool is_float<double> = true;

/* A dtype of the table: what stores an element, and how that becomes a value and back. */
template <int ID> struct Dtype;
#define DEFINE_DTYPE(id, name, storage, ...)                                                       \
    template <> struct Dtype<id> {                                                                 \
        typedef storage Stored;                                                                    \
        static DEVICE auto decode(storage stored) { return id##_DECODE(stored); }                  \
        template <class T> static DEVICE storage encode(T value) {                                 \
            return id##_ENCODE(value, is_float<T>);                                                \
        }                                                                                          \
    };
PK_DTYPES(DEFINE_DTYPE)
#undef DEFINE_DTYPE

typedef Dtype<(INTEGERS ? PK_I64 : PK_REAL)> ValueDtype;

/* Calls use(Dtype<id>()). A form gives the id, so only one case is left in the code. */
template <class Use> DEVICE void with_dtype(int id, Use use) {
#define DTYPE_CASE(id, ...)                                                                        \
    case id: use(Dtype<id>()); break;
    switch (id) { PK_DTYPES(DTYPE_CASE) }
#undef DTYPE_CASE
}

/* N elements of one row, `spacing` columns apart, of which the first `count` exist. A *wide*
 * operand has them side by side and aligned, and has all or none. A *repeated* one has one value
 * for the whole row. */
template <int N> struct Run {
    Position first;
    Index spacing;
    int count;

    template <class Stored> DEVICE Stored *start(const Operand &operand, bool wide) const {
        const Index column = first.at[0] * (wide ? 1 : operand.strides[0]);
        return (Stored *)operand.data + first.offset(operand, 1) + column;
    }

    DEVICE void load(Value *values, const Operand &in, int id, bool wide, bool repeated) const {
        with_dtype(id, [&](auto dtype) {
            typedef typename decltype(dtype)::Stored Stored;
            const Stored *from = start<Stored>(in, wide);
            const Index step = spacing * in.strides[0];
            Vector<Stored, N> stored = {};
            if (wide) {
                if (count > 0) stored = vector_at<Stored, N>(from);
            } else {
                PK_UNROLL
                for (int j = 0; j < N; j++)
                    if (j < count && !(repeated && j)) stored.at[j] = from[j * step];
            }
            PK_UNROLL
            for (int j = 0; j < N; j++)
                values[j] = ValueDtype::encode(dtype.decode(stored.at[repeated ? 0 : j]));
        });
    }

    DEVICE void store(const Value *values, const Operand &out, int id, bool wide) const {
        with_dtype(id, [&](auto dtype) {
            typedef typename decltype(dtype)::Stored Stored;
            Stored *to = start<Stored>(out, wide);
            const Index step = spacing * out.strides[0];
            Vector<Stored, N> stored;
            PK_UNROLL
            for (int j = 0; j < N; j++) stored.at[j] = dtype.encode(values[j]);
            if (wide) {
                if (count > 0) store_vector(to, stored);
            } else {
                PK_UNROLL
                for (int j = 0; j < N; j++)
                    if (j < count) to[j * step] = stored.at[j];
            }
        });
    }
};

/* A program's registers, for the elements of one run. Every index is a constant of the form, so
 * those that are used are the GPU's registers. */
template <int N> struct Registers {
    Value at[PK_MAX_INPUTS + PK_MAX_CONSTANTS + PK_MAX_STEPS][N];

    DEVICE void load(const Mapping &mapping, const Run<N> &run) {
#define LOAD(n, to, dtype, wide, repeated) run.load(at[to], mapping.ins[n], dtype, wide, repeated);
        INPUTS(LOAD)
#undef LOAD
    }

    DEVICE void compute(const Mapping &mapping) {
#define CONSTANT(n, to) at[to][j] = mapping.constants[n];
#define STEP(formula, to, a, b, c, d) at[to][j] = formula(at[a][j], at[b][j], at[c][j], at[d][j]);
        PK_UNROLL
        for (int j = 0; j < N; j++) {
            CONSTANTS(CONSTANT)
            STEPS(STEP)
        }
#undef CONSTANT
#undef STEP
    }

    DEVICE void store(const Mapping &mapping, const Run<N> &run) const {
#define STORE(n, from, dtype, wide) run.store(at[from], mapping.outs[n], dtype, wide);
        OUTPUTS(STORE)
#undef STORE
    }
};

#endif
