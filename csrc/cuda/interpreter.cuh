/* Runs an elementwise program. Every thread of a launch takes the same branches, and decodes each
 * step once for several elements. */
#ifndef PK_INTERPRETER_CUH
#define PK_INTERPRETER_CUH

#include "casts.h"
#include "common.cuh"
#include "formula_ids.h"
#include "formula_parts.h"
#include "integer_parts.h"
#include "program.h"

/* Axes are listed from the innermost. Axis 0 is the columns, and a row is one index into all the
 * others. */
struct Operand {
    void *data;
    Index dtype, strides[PK_MAX_RANK];
};

struct Mapping {
    pk_program program;
    Index rank, shape[PK_MAX_RANK];
    Operand ins[PK_MAX_INPUTS], outs[PK_MAX_OUTPUTS];
};

struct Row {
    Index index[PK_MAX_RANK];
    int rank;

    DEVICE Row(const Mapping &mapping, Index row) : rank(mapping.rank) {
        PK_UNROLL
        for (int axis = 1; axis < PK_MAX_RANK; axis++)
            index[axis] = axis + 1 < rank ? pop_index(row, mapping.shape[axis]) : row;
    }

    DEVICE Index start(const Operand &operand) const {
        Index offset = 0;
        PK_UNROLL
        for (int axis = 1; axis < PK_MAX_RANK; axis++) {
            if (axis >= rank) break;
            offset += index[axis] * operand.strides[axis];
        }
        return offset;
    }
};

template <class T> struct alignas(16) Pack {
    T at[MAP_PACK];
};

template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;
template <> constexpr bool is_float<double> = true;

/* A dtype of the table: how to load one element of it as a value, and to store a value as one. */
template <int ID> struct Dtype;
#define DEFINE_DTYPE(id, name, storage, ...)                                                       \
    template <> struct Dtype<id> {                                                                 \
        static DEVICE auto load(const void *data, Index i) {                                       \
            return id##_DECODE(((const storage *)data)[i]);                                        \
        }                                                                                          \
        template <class T> static DEVICE storage encode(T value) {                                 \
            return id##_ENCODE(value, is_float<T>);                                                \
        }                                                                                          \
        template <class T> static DEVICE void store(void *data, Index i, T value) {                \
            ((storage *)data)[i] = encode(value);                                                  \
        }                                                                                          \
    };

PK_DTYPES(DEFINE_DTYPE)
#undef DEFINE_DTYPE

/* The dtype of registers of type T. */
template <class T> using RegisterDtype = Dtype<is_float<T> ? PK_REAL : PK_I64>;

/* Calls use(Dtype<id>()) with the operand's dtype. The host lets no other id through. */
template <class Use> DEVICE void with_dtype(const Operand &operand, Use use) {
#define DTYPE_CASE(id, ...)                                                                        \
    case id: use(Dtype<id>()); break;
    switch ((int)operand.dtype) {
        PK_DTYPES(DTYPE_CASE)
    default: PK_TRAP();
    }
#undef DTYPE_CASE
}

/* The loop of a costly formula is not unrolled, or the module would be four times the size. */
template <int FORMULA, class T, class Compute> DEVICE void fill(Pack<T> &result, Compute compute) {
    if (FORMULA < PK_FIRST_COSTLY_FORMULA) {
        Pack<T> whole;
        PK_UNROLL
        for (int j = 0; j < MAP_PACK; j++) whole.at[j] = compute(j);
        result = whole;
    } else {
#pragma unroll 1
        for (int j = 0; j < MAP_PACK; j++) result.at[j] = compute(j);
    }
}

#define ARGUMENT(name, n) const T name = registers[step.args[n]].at[j];
#define FORMULA_CASE(name, arguments, expression)                                                  \
    case PK_FORMULA_##name:                                                                        \
        fill<PK_FORMULA_##name>(result, [&](int j) { arguments return (T)(expression); });         \
        break;
#define FORMULA1(name, a, e) FORMULA_CASE(name, ARGUMENT(a, 0), e)
#define FORMULA2(name, a, b, e) FORMULA_CASE(name, ARGUMENT(a, 0) ARGUMENT(b, 1), e)
#define FORMULA3(name, a, b, c, e)                                                                 \
    FORMULA_CASE(name, ARGUMENT(a, 0) ARGUMENT(b, 1) ARGUMENT(c, 2), e)
#define FORMULA4(name, a, b, c, d, e)                                                              \
    FORMULA_CASE(name, ARGUMENT(a, 0) ARGUMENT(b, 1) ARGUMENT(c, 2) ARGUMENT(d, 3), e)

DEVICE void run_step(const pk_step &step, const Pack<real> *registers, Pack<real> &result) {
    typedef real T;
    switch (step.formula) {
#include "formulas.h"
    }
}

DEVICE void run_step(const pk_step &step, const Pack<Index> *registers, Pack<Index> &result) {
    typedef Index T;
    switch (step.formula) {
#include "integer_formulas.h"
    }
}

DEVICE real constant(const pk_program &program, int n, real) {
    return (real)program.constants[n].f;
}

DEVICE Index constant(const pk_program &program, int n, Index) {
    return program.constants[n].i;
}

/* Computes columns `column`, `column + spacing`, ... of one row, as far as they exist. It reads
 * them all before it writes any, so an output may be an input. */
template <class T>
DEVICE void run_program(const Mapping &mapping, Index row_number, Index column, Index spacing) {
    const pk_program &program = mapping.program;
    const Row row(mapping, row_number);
    Pack<T> registers[PK_MAX_INPUTS + PK_MAX_CONSTANTS + PK_MAX_STEPS];
    Pack<T> *next = registers;

    for (int n = 0; n < program.n_inputs; n++) {
        const Operand &in = mapping.ins[n];
        Index start = row.start(in);
        Pack<T> pack;
        with_dtype(in, [&](auto dtype) {
            PK_UNROLL
            for (int j = 0; j < MAP_PACK; j++) {
                Index at = column + j * spacing;
                pack.at[j] =
                    at < mapping.shape[0]
                        ? RegisterDtype<T>::encode(dtype.load(in.data, start + at * in.strides[0]))
                        : 1;
            }
        });
        *next++ = pack;
    }
    for (int n = 0; n < program.n_constants; n++) {
        T value = constant(program, n, T());
        *next++ = {{value, value, value, value}};
    }
    for (int n = 0; n < program.n_steps; n++) run_step(program.steps[n], registers, *next++);
    for (int n = 0; n < program.n_outputs; n++) {
        const Operand &out = mapping.outs[n];
        Index start = row.start(out);
        const Pack<T> pack = registers[program.outputs[n]];
        with_dtype(out, [&](auto dtype) {
            PK_UNROLL
            for (int j = 0; j < MAP_PACK; j++) {
                Index at = column + j * spacing;
                if (at < mapping.shape[0])
                    dtype.store(out.data, start + at * out.strides[0], pack.at[j]);
            }
        });
    }
}

#endif
