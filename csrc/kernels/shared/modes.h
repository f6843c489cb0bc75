/* The modes that kernels take as params, for C, CUDA and (through the binding) Python.
 * VALUE(REDUCE, SUM) of MODE(reduce_kind) is PK_REDUCE_SUM, a pk_reduce_kind, in C and CUDA, and
 * ReduceKind.SUM in Python. kernel_table.h says what each value does. */
#ifndef PK_MODES_H
#define PK_MODES_H

// clang-format off
#define PK_MODES(MODE, VALUE)                                                                      \
    MODE(reduce_kind, VALUE(REDUCE, SUM) VALUE(REDUCE, MAX) VALUE(REDUCE, MIN))                    \
    MODE(cumulate_kind, VALUE(CUMULATE, SUM) VALUE(CUMULATE, PRODUCT))                             \
    MODE(softmax_kind, VALUE(SOFTMAX, PLAIN) VALUE(SOFTMAX, LOG) VALUE(SOFTMAX, LOGSUMEXP))        \
    MODE(loss_reduction, VALUE(LOSS, NONE) VALUE(LOSS, SUM) VALUE(LOSS, MEAN))                     \
    MODE(pool_kind, VALUE(POOL, MAX) VALUE(POOL, DIVISOR) VALUE(POOL, INSIDE)                      \
                    VALUE(POOL, PADDED) VALUE(POOL, ADAPTIVE))
// clang-format on

#define PK_MODE_ENUM(name, values) typedef enum { values } pk_##name;
#define PK_MODE_VALUE(prefix, name) PK_##prefix##_##name,
PK_MODES(PK_MODE_ENUM, PK_MODE_VALUE)
#undef PK_MODE_ENUM
#undef PK_MODE_VALUE

#endif
