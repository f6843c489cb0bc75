/* The one calling convention of every CPU kernel. kernel_table.h gives each kernel's operands and
 * meaning. A kernel allocates nothing, returns a status, and never aborts. */
#ifndef PK_KERNELS_H
#define PK_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/modes.h"
#include "shared/program.h"

typedef struct {
    const char *name;
    size_t size;
    bool is_float;
    int compute, rank;
} pk_dtype_info;

#define PK_DTYPE_INFO(id, name, storage, is_float, compute, rank)                                  \
    [id] = {#name, sizeof(storage), is_float, compute, rank},
static const pk_dtype_info pk_dtypes[PK_DTYPE_COUNT] = {PK_DTYPES(PK_DTYPE_INFO)};
#undef PK_DTYPE_INFO

/* PK_KERNEL_map and so on: a kernel's id is its place in the table. */
enum {
#define KERNEL(name, ...) PK_KERNEL_##name,
#include "kernel_table.h"
    PK_KERNEL_COUNT
};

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

/* Why a call does not fit the table. It names the kernel and the argument. */
typedef struct {
    char text[256];
} pk_error;

/* Past the end of the table, the name is NULL. */
const char *pk_kernel_name(int id);

/* The ISAs that this build and this CPU can run, best first. Past the end, the name is NULL. An
 * `isa` below is an index into this list, or PK_DEFAULT_ISA. */
const char *pk_isa_available(int index);
enum { PK_DEFAULT_ISA = -1 };

/* What an available ISA's kernels were compiled with. */
typedef struct {
    int vector_bytes;
    bool has_fma; /* without it, a multiply-add rounds twice, so results have other bits */
} pk_isa_traits;
const pk_isa_traits *pk_isa_traits_of(int isa);

/* Set and get the process's default ISA, which starts as the best. */
bool pk_isa_select(const char *name);
const char *pk_isa(void);

/* A kernel's build for an ISA and for T, the dtype that its row shares among its operands. NULL if
 * there is none. */
const pk_kernel *pk_build(int isa, int id, int dtype);

/* Checks a call against the table and returns its build. Returns NULL and says why, if it fails. */
const pk_kernel *pk_resolve_on(int isa, int id, const pk_call *call, pk_error *error);

static inline const pk_kernel *pk_resolve(int id, const pk_call *call) {
    pk_error error;
    return pk_resolve_on(PK_DEFAULT_ISA, id, call, &error);
}

static inline int64_t pk_size(const pk_tensor *t) {
    int64_t size = 1;
    for (int d = 0; d < t->rank; d++) size *= t->shape[d];
    return size;
}

static inline size_t pk_itemsize(int dtype) {
    return pk_dtypes[dtype].size;
}

#endif
