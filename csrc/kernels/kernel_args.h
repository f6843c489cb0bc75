/* Named arguments for the C kernels, made from kernel_table.h. For a kernel such as norm:
 *
 *   static pk_status norm(const pk_norm_args *a) { ... a->x->shape[1], a->eps, a->threads ... }
 *   PK_KERNEL(norm, norm)
 *
 * This is the only code that reads a pk_call by position. */
#ifndef PK_KERNEL_ARGS_H
#define PK_KERNEL_ARGS_H

#include "kernels.h"

/* An argument that repeats. pk_at and pk_flag_at give its items. */
typedef struct {
    const pk_tensor *first;
    int count, stride;
} pk_tensors;

typedef struct {
    const pk_param *first;
    int count, stride;
} pk_flags;

static inline const pk_tensor *pk_at(pk_tensors list, int i) {
    return list.first + i * list.stride;
}

static inline bool pk_flag_at(pk_flags list, int i) {
    return list.first[i * list.stride].i != 0;
}

/* pk_NAME_args has a field for each argument, and pk_call's threads, scratch and fault. No tensor's
 * pointer is NULL: an optional tensor that was left out has no `data`. */
#define KERNEL(name, engines, dtypes, arguments, ...)                                              \
    typedef struct {                                                                               \
        arguments int threads;                                                                     \
        void *scratch;                                                                             \
        pk_fault *fault;                                                                           \
    } pk_##name##_args;
#define TENSOR(group, name, marks) const pk_tensor *name;
#define TENSOR_LIST(group, name, marks) pk_tensors name;
#define PARAM(name, type, c_type, member, mode) c_type name;
#define FLAG_LIST(name) pk_flags name;
#include "kernel_table.h"

/* Walks through a call's outputs, its inputs or its params, in the order of the table. */
typedef struct {
    int single, repeated; /* how many arguments of each sort the kernel's row has in this group */
    int next;             /* the number of arguments taken so far */
    int shift;            /* how far the repeats move the arguments that come after them */
} pk_cursor;

typedef struct {
    pk_cursor out, in, param;
} pk_cursors;

static inline int pk_take(pk_cursor *cursor) {
    return cursor->next++ + cursor->shift;
}

/* The position of a repeated argument's first item, in a group of `length` items. */
static inline int pk_take_list(pk_cursor *cursor, int length) {
    cursor->shift = length - cursor->single - cursor->repeated;
    return cursor->next++;
}

static inline int pk_repeats(const pk_cursor *cursor, int length) {
    return (length - cursor->single) / cursor->repeated;
}

#define KERNEL(name, engines, dtypes, arguments, ...)                                              \
    static inline pk_cursors pk_##name##_cursors(void) {                                           \
        pk_cursors at = {0};                                                                       \
        arguments return at;                                                                       \
    }
#define TENSOR(group, name, marks) at.group.single++;
#define TENSOR_LIST(group, name, marks) at.group.repeated++;
#define PARAM(name, type, c_type, member, mode) at.param.single++;
#define FLAG_LIST(name) at.param.repeated++;
#include "kernel_table.h"

/* pk_NAME_unpack(call). The cursors are constants, so it compiles to a few loads and stores. */
#define KERNEL(name, engines, dtypes, arguments, ...)                                              \
    static inline pk_##name##_args pk_##name##_unpack(const pk_call *call) {                       \
        pk_cursors at = pk_##name##_cursors();                                                     \
        pk_##name##_args args = {                                                                  \
            .threads = call->threads, .scratch = call->scratch, .fault = call->fault};             \
        arguments return args;                                                                     \
    }
#define PK_UNPACK_LIST(group, name)                                                                \
    args.name.first = call->group + pk_take_list(&at.group, call->n_##group);                      \
    args.name.count = pk_repeats(&at.group, call->n_##group);                                      \
    args.name.stride = at.group.repeated;
#define TENSOR(group, name, marks) args.name = &call->group[pk_take(&at.group)];
#define TENSOR_LIST(group, name, marks) PK_UNPACK_LIST(group, name)
#define PARAM(name, type, c_type, member, mode) args.name = call->param[pk_take(&at.param)].member;
#define FLAG_LIST(name) PK_UNPACK_LIST(param, name)
#include "kernel_table.h"
#undef PK_UNPACK_LIST

/* These export `pk_status run(const pk_NAME_args *)` as this build of a kernel, and with it
 * `size_t scratch(const pk_NAME_args *)` if the kernel needs scratch. They need cpu/real.h. */
#define PK_KERNEL(name, run)                                                                       \
    PK_ENTRY_(pk_status, name, run, name##_run_call)                                               \
    const pk_kernel PK_SYMBOL(name) = {name##_run_call, NULL};

#define PK_KERNEL_WITH_SCRATCH(name, run, scratch)                                                 \
    PK_ENTRY_(pk_status, name, run, name##_run_call)                                               \
    PK_ENTRY_(size_t, name, scratch, name##_scratch_call)                                          \
    const pk_kernel PK_SYMBOL(name) = {name##_run_call, name##_scratch_call};

/* The kernel's build for T = int64. Put these under `#if PK_ONCE_PER_ISA`. */
#define PK_INT64_KERNEL(name, run)                                                                 \
    PK_ENTRY_(pk_status, name, run, name##_run_int64_call)                                         \
    const pk_kernel PK_PASTE(name, PK_ISA, int64) = {name##_run_int64_call, NULL};

#define PK_INT64_KERNEL_WITH_SCRATCH(name, run, scratch)                                           \
    PK_ENTRY_(pk_status, name, run, name##_run_int64_call)                                         \
    PK_ENTRY_(size_t, name, scratch, name##_scratch_int64_call)                                    \
    const pk_kernel PK_PASTE(name, PK_ISA, int64) = {name##_run_int64_call,                        \
                                                     name##_scratch_int64_call};

#define PK_ENTRY_(result, name, function, entry)                                                   \
    static result entry(const pk_call *call) {                                                     \
        const pk_##name##_args args = pk_##name##_unpack(call);                                    \
        return function(&args);                                                                    \
    }

#endif
