/* The one calling convention of every CPU kernel. graph/engines/kernels.py gives each kernel's
 * operands and meaning. A kernel allocates nothing, returns a status, and never aborts. */
#ifndef PK_KERNELS_H
#define PK_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/program.h"

enum { PK_MAX_RANK = 8 };

typedef enum { PK_OK, PK_BAD_INDEX } pk_status;

/* A strided view. Strides count elements, and may be zero or negative. An optional operand that
 * was left out has no data. */
typedef struct {
    void *data;
    int32_t dtype, rank;
    int64_t shape[PK_MAX_RANK], strides[PK_MAX_RANK];
} pk_tensor;

typedef union {
    int64_t i;
    double f;
    const pk_program *program; /* NULL when left out */
} pk_param;

/* What PK_BAD_INDEX is about: the first index, in row-major order, outside [0, limit). */
typedef struct {
    int64_t value, limit;
} pk_fault;

typedef struct {
    const pk_tensor *out, *in;
    const pk_param *param;
    int n_out, n_in, n_param;
    int threads;   /* the most that this call may use; its scratch is sized for them */
    void *scratch; /* 64-byte aligned, uninitialised, of the size that the kernel asked for */
    pk_fault *fault;
} pk_call;

typedef struct {
    pk_status (*run)(const pk_call *call);
    /* Scratch bytes, from shapes, strides, params and threads: never from data, which is then not
     * yet there (only compare it with NULL). NULL for a kernel that needs none. */
    size_t (*scratch)(const pk_call *call);
} pk_kernel;

/* Kernels are numbered in the order of kernel_list.h. Past the end, the name is NULL. */
const char *pk_kernel_name(int id);

/* The build of a kernel for this call's float type, on the selected ISA. */
const pk_kernel *pk_resolve(int id, const pk_call *call);

/* The ISAs that this build and this CPU can run, best first. Past the end, the name is NULL. */
const char *pk_isa_available(int index);
bool pk_isa_select(const char *name);
const char *pk_isa(void);

static inline int64_t pk_size(const pk_tensor *t) {
    int64_t size = 1;
    for (int d = 0; d < t->rank; d++) size *= t->shape[d];
    return size;
}

static inline size_t pk_itemsize(int dtype) {
    return dtype == PK_BOOL ? 1 : dtype == PK_F32 ? 4 : 8;
}

#endif
